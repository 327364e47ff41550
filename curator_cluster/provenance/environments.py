"""A Python environment's packages and editable installs, read from its folders with no import and no process."""

from __future__ import annotations

import ast
import contextlib
import glob
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import files, text

METADATA = re.compile(r"([^-]+)-([^-]+)(?:-.*)?\.(?:dist|egg)-info")
NAMED_IN_A_COMMAND = re.compile(r"""([^\s;&|()"'=]+)/bin/(?:activate|python[\d.]*|torchrun)\b""")
FINDER_MAPPING = re.compile(r"^MAPPING\b.*?= (\{.*\})$", re.MULTILINE)  # in the import hook that setuptools writes
OUR_PACKAGE = os.path.realpath(Path(__file__).parents[1])
LARGEST_FILE = 2**20


@dataclass(frozen=True)
class Environment:
    prefix: str
    sites: Sequence[str]  # the folders of its installed packages, in the order of their import

    @classmethod
    def of_path(cls, prefix: str, import_path: Iterable[str]) -> Environment:
        return cls(prefix, [folder for folder in import_path if is_site(folder)])

    @classmethod
    def own(cls) -> Environment:
        return cls.of_path(sys.prefix, sys.path)

    @classmethod
    def named_in(cls, command: str, workdir: str) -> Environment | None:
        """As in `. venv/bin/activate` or `venv/bin/python`."""
        prefixes = NAMED_IN_A_COMMAND.findall(command) + [".venv"] * ("uv run" in command)
        return next(filter(None, (cls._at(os.path.join(workdir, os.path.expanduser(one))) for one in prefixes)), None)

    @classmethod
    def of_command(cls, command: str, workdir: str, environ: Mapping[str, str]) -> Environment:
        """The one that the command names, else that of `python` on its PATH, else ours."""
        program = re.search(r"\bpython[\d.]*|\btorchrun", command)
        on_path = shutil.which(program[0] if program else "python", path=environ.get("PATH"))
        of_path = cls._at(os.path.dirname(os.path.dirname(on_path))) if on_path else None
        return cls.named_in(command, workdir) or of_path or cls.own()

    @classmethod
    def _at(cls, folder: str) -> Environment | None:
        if (prefix := os.path.abspath(folder)) == sys.prefix:
            return cls.own()
        if {"pyvenv.cfg", "conda-meta"}.isdisjoint(files.names_in(Path(prefix))):
            return None
        return cls(prefix, glob.glob(f"{glob.escape(prefix)}/lib/python3*/site-packages")[:1])

    def packages(self, environ: Mapping[str, str]) -> list[str]:
        """Each as NAME==VERSION."""
        versions: dict[str, str] = {}
        for site in (*python_path(environ), *self.sites, *filter(is_site, self._added_folders())):
            for found in filter(None, map(METADATA.fullmatch, sorted(files.names_in(Path(site))))):
                versions.setdefault(re.sub(r"[_.]+", "-", found[1]).lower(), found[2])
        return [f"{name}=={version}" for name, version in sorted(versions.items())]

    def code_folders(self, environ: Mapping[str, str]) -> list[str]:
        """The folders of the user's own from which it imports: those on PYTHONPATH, and editable installs."""
        return [folder for folder in (*python_path(environ), *self._added_folders()) if is_code_folder(folder)]

    def _added_folders(self) -> list[str]:
        found = []
        for path in (Path(site, name) for site in self.sites for name in sorted(files.names_in(Path(site)))):
            if path.suffix == ".pth":
                lines = files.read_start(path, LARGEST_FILE).splitlines()
                found += [str(path.parent / line) for line in lines if line and not line.startswith(("#", "import"))]
            elif path.name.startswith("__editable__") and path.suffix == ".py":
                found += _mapped_folders(files.read_start(path, LARGEST_FILE))
        return found


def _mapped_folders(finder: str) -> list[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        if mapping := FINDER_MAPPING.search(finder):
            targets = map(str, ast.literal_eval(mapping[1]).values())
            return [target if os.path.isdir(target) else os.path.dirname(target) for target in targets]
    return []


def python_path(environ: Mapping[str, str]) -> list[str]:
    return [folder for folder in environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def is_site(folder: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(folder).parts)


def is_code_folder(folder: str) -> bool:
    """This package is not the user's code, even where it is installed as editable."""
    real = os.path.realpath(folder)
    is_ours = real == os.path.dirname(OUR_PACKAGE) or Path(real).is_relative_to(OUR_PACKAGE)
    is_installed = is_site(real) or any(name.endswith(".dist-info") for name in files.names_in(Path(real)))
    return not (is_ours or is_installed)


def changes(before: Sequence[str], now: Sequence[str]) -> str:
    """In words, or empty. A package that is only new changes no result."""
    old, new = (dict(entry.split("==", 1) for entry in listed if "==" in entry) for listed in (before, now))
    changed = [f"{name} {old[name]} -> {new[name]}" for name in old if new.get(name, old[name]) != old[name]]
    gone = [f"{name} {version} -> not installed" for name, version in old.items() if name not in new]
    return text.some([*changed, *gone], 30)
