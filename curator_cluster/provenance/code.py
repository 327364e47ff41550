"""Reads the user's code into memory, so that all that is done with it is about one version."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
import stat
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import files, text
from curator_cluster.provenance import environments, git, search
from curator_cluster.provenance.search import is_inside

LARGEST_CONFIGURATION = 2**18
WORD = re.compile(r"""[^\s;&|<>()"'=:,`]+""")
IGNORED = "git ignores it"
MAX_WORDS = 200  # of a command, that are looked up as paths
FILE_NAME = re.compile(rb"[\w.+\x80-\xff-]+")
JOB_FILE = re.compile(rb"""^["']?(run|stages|secrets|worker_?pool_?specs)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
ALWAYS_CONFIGURATION = re.compile(r"pyproject\.toml|setup\.cfg|requirements.*\.txt|environment\.ya?ml")
NAMED_LIKE_SECRETS = re.compile(
    r"(secrets?|credentials?|passwords?)\.\w+|(.*(secret|credential|passw).*|(.*[._-])?(token|keys?|auth))\.(json|txt|ya?ml|toml|ini)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Limit:
    files: int
    size: int

    def __str__(self) -> str:
        return f"{self.files:,} files or {text.size(self.size)}"


LIMIT = Limit(5000, 32 * 2**20)


@dataclass
class Code:
    """A file's name is relative to `workdir` if it lies there, so that it holds on any machine. Else it is absolute."""

    workdir: str
    roots: list[str] = field(default_factory=list)  # the folders that were searched, named like files
    files: dict[str, bytes] = field(default_factory=dict)
    stamps: dict[str, tuple[int, int]] = field(default_factory=dict)
    private: dict[str, str] = field(default_factory=dict)  # files that a colleague must not get, each with the reason
    left_out: dict[str, str] = field(default_factory=dict)  # files and folders, each with the reason
    over_limit: list[str] = field(default_factory=list)  # of those, the programs that the job may well run
    aliases: dict[str, str] = field(default_factory=dict)  # the names that files have in a container, and here
    checkouts: list[git.Checkout] = field(default_factory=list)

    def name_of(self, path: str) -> str:
        return path[len(self.workdir) :].lstrip("/") or "." if is_inside(path, [self.workdir]) else path

    def path_of(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.workdir, name))

    def covers(self, folder: str) -> bool:
        return is_inside(os.path.realpath(folder), map(self.path_of, self.roots))

    def digests(self) -> dict[str, str]:
        return {name: digest_of(content) for name, content in self.files.items()}

    def edited_since(self) -> list[str]:
        """The files that are now gone, or hold something else."""
        touched = (name for name, stamp in self.stamps.items() if stamp_of(self.path_of(name)) != stamp)
        return [name for name in touched if read(self.path_of(name)) != self.files[name]]


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def stamp_of(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_ctime_ns
    return None


def read(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(LIMIT.size + 1)
    return None


def folders_named_in(command: str, workdir: str, environ: Mapping[str, str]) -> list[str]:
    """Those of the programs that a command names, and those that it enters or puts on PYTHONPATH."""
    command = string.Template(command).safe_substitute(environ)

    def path_of(word: str) -> str:
        return os.path.realpath(os.path.join(workdir, os.path.expanduser(word.strip("\"'"))))

    programs = [path_of(word) for word in WORD.findall(command) if word.endswith(search.PROGRAMS)]
    entered = re.findall(r"(?:\bcd +|\bPYTHONPATH=)([^\s;&|)]+)", command)
    folders = [os.path.dirname(path) for path in programs[:MAX_WORDS] if os.path.isfile(path)]
    folders += [path_of(word) for words in entered[:MAX_WORDS] for word in words.split(":")]
    return list(filter(environments.is_code_folder, folders))


def capture(
    workdir: str, folders: Iterable[str], command: str, limit: Limit = LIMIT, known: Collection[str] = ()
) -> Code:
    """The code in `folders`, which may be relative to `workdir`; then what fits of the rest of their repositories.

    `known` names files that have counted as code before.
    """
    code = Code(os.path.realpath(workdir))
    real = (os.path.realpath(os.path.join(code.workdir, folder)) for folder in folders)
    roots = list(filter(os.path.isdir, dict.fromkeys(real)))
    tops = list(dict.fromkeys(filter(None, map(git.top_of, roots))))
    code.roots = list(map(code.name_of, dict.fromkeys([*roots, *tops])))

    programs: list[str] = []
    others: list[str] = []
    visited: set[str] = set()
    not_searched: dict[str, str] = {}
    for root in map(code.path_of, code.roots):
        found = search.search(root, visited, 2 * limit.files)
        programs, others = programs + found.programs, others + found.others
        not_searched |= found.not_searched
    all_found = [*programs, *others, *(folder for folder in not_searched if folder not in tops)]
    for top in tops:
        inside = [[path for path in paths if is_inside(path, [top])] for paths in (roots, all_found)]
        code.checkouts.append(git.inspect(top, *inside))

    ignored = {path for checkout in code.checkouts for path in checkout.ignored}
    answered = [checkout.top for checkout in code.checkouts if not checkout.trouble]
    for root in (root for root in dict.fromkeys([*roots, *tops]) if not is_inside(root, answered)):
        ignored |= git.ignored_by_files(root, all_found)
    for folder, why in not_searched.items():
        code.left_out[f"{code.name_of(folder)}/"] = IGNORED if folder in ignored else why
    needed = dict.fromkeys(path for path in programs if path not in ignored and is_inside(path, roots))
    reader = _Reader(code, limit, ignored)
    code.over_limit = [code.name_of(path) for path in needed if not reader.add(path)]
    for path in _configuration(others, code, command, known):
        reader.add_configuration(path)
    for path in sorted((path for path in programs if path not in needed), key=ignored.__contains__):
        reader.add(path)
    return code


def _configuration(candidates: Sequence[str], code: Code, command: str, known: Collection[str]) -> list[str]:
    """What git tracks, what the code names, and a package's own files. JSON and text are as often data or results."""
    tracked = {path for checkout in code.checkouts for path in checkout.tracked}
    named = (
        names_in([command.encode(errors="replace"), *code.files.values()], search.CONFIGURATION)
        if candidates
        else set()
    )

    def counts(path: str) -> bool:
        folder, name = os.path.split(path)
        is_tracked = path in tracked and not name.endswith((".txt", ".ipynb"))
        is_of_package = code.name_of(f"{folder}/__init__.py") in code.files and folder != code.workdir
        is_named = name in named or code.name_of(path) in known
        return is_tracked or is_of_package or is_named or bool(ALWAYS_CONFIGURATION.fullmatch(name))

    return list(filter(counts, candidates))


def names_in(contents: Iterable[bytes], endings: tuple[str, ...]) -> set[str]:
    """The file names with one of these endings that stand in any of the texts."""
    found = set()
    for content, ending in itertools.product(contents, map(str.encode, endings)):
        for before in content.split(ending)[:-1]:
            stem = FILE_NAME.match(before[:-256:-1])  # read backwards
            found.add(os.fsdecode((stem[0][::-1] if stem else b"") + ending))
    return found


def why_private(path: str, mode: int) -> str:
    """Under a umask that keeps every file from others, the record is as private as the code."""
    if not mode & (stat.S_IRGRP | stat.S_IROTH) and _new_files_are_readable():
        return "only its owner may read it"
    return "it is named like a file of secrets" if NAMED_LIKE_SECRETS.fullmatch(os.path.basename(path)) else ""


@functools.cache
def _new_files_are_readable() -> bool:
    """`os.umask` tells the mask only by changing it, for every thread."""
    umask = re.search(r"^Umask:\s*(\d+)", files.read_start(Path("/proc/self/status"), 4096), re.MULTILINE)
    return not umask or bool(~int(umask[1], 8) & (stat.S_IRGRP | stat.S_IROTH))


class _Reader:
    def __init__(self, code: Code, limit: Limit, ignored: Collection[str]) -> None:
        self.code, self.limit, self.ignored, self.room = code, limit, ignored, limit.size

    def add(self, path: str) -> bool:
        """Returns False if it does not fit. One that has just been deleted is no code."""
        code, name = self.code, self.code.name_of(path)
        try:
            status = os.stat(path) if len(code.files) < self.limit.files else None
        except OSError:
            return True
        if not status or status.st_size > self.room:
            code.left_out[name] = f"over the limit of {self.limit}"
            return False
        if (content := read(path)) is None:
            code.left_out[name] = "it cannot be read"
            return True
        code.files[name], code.stamps[name] = content, (status.st_size, status.st_ctime_ns)
        self.room -= len(content)
        if path in self.ignored:
            code.private[name] = IGNORED
        elif why := why_private(path, status.st_mode):
            code.private[name] = why
        return True

    def add_configuration(self, path: str) -> None:
        """A job file is no code. Its own job has it in the record, less its secrets."""
        if (stamp_of(path) or (0, 0))[0] > LARGEST_CONFIGURATION:
            self.code.left_out[self.code.name_of(path)] = f"data: over {text.size(LARGEST_CONFIGURATION)}"
        elif not _is_job_file(path):
            self.add(path)


def _is_job_file(path: str) -> bool:
    content = (read(path) or b"") if path.endswith((".yaml", ".yml", ".json")) else b""
    return bool(JOB_FILE.search(re.sub(rb"[{,]\s*", b"\n", content) if content.startswith(b"{") else content))
