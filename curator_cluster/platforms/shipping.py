"""Packs our package and the user's files, for nodes that do not see the submitter's."""

from __future__ import annotations

import contextlib
import io
import shlex
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from curator_cluster import text
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import ignoring
from curator_cluster.provenance import history

# What `run` imports on a node, by module: the package that brings it.
NODE_NEEDS = {"click": "click", "cryptography": "cryptography", "psutil": "psutil"}
PACKAGE = "curator_cluster.zip"


def needs(spec: JobFile, *, after_setup: bool = False) -> dict[str, str]:
    """What a node must have before we start there. The engine may still come from `setup`."""
    engines = spec.engines if after_setup or not spec.setup else []
    return {**NODE_NEEDS, **{module: package for engine in engines for module, package in engine.packages.items()}}


def quoted(program: str) -> str:
    """A path, quoted for a shell on the node, which alone knows where `~` is."""
    return "~/" + shlex.quote(program[2:]) if program.startswith("~/") else shlex.quote(program)


def package() -> bytes:
    """This very package as a zip file, which Python can import from, or run."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        folders = [("curator_cluster", resources.files("curator_cluster"))]
        for name, folder in folders:
            for entry in folder.iterdir():
                if entry.name.endswith((".py", ".sh", ".html")):
                    archive.writestr(f"{name}/{entry.name}", entry.read_bytes())
                elif entry.is_dir() and entry.name != "__pycache__":
                    folders.append((f"{name}/{entry.name}", entry))
        archive.writestr("__main__.py", archive.read("curator_cluster/__main__.py"))
    return buffer.getvalue()


@contextlib.contextmanager
def packed(spec: JobFile, job: JobDirectory, *, with_package: bool) -> Iterator[Path]:
    """A tar file: the workdir as `work` and the local mounts by number, less what is ignored."""
    sources = _sources(spec)
    with tempfile.TemporaryDirectory() as folder:
        if with_package:
            sources[PACKAGE] = Path(folder, PACKAGE)
            sources[PACKAGE].write_bytes(package())
        path = Path(folder, "files.tgz")
        with _reading(), tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for name, source in sources.items():
                ignored = []
                for entry in ignoring.walk(source, job.directory, is_workdir=name == "work"):
                    if entry.is_ignored:
                        ignored.append(entry.path)
                    else:
                        archive.add(entry.path, name / entry.path.relative_to(source), recursive=False)
                if ignored:
                    text.log.info(f"not copying what git or .skyignore names in {source}: {_in_words(ignored, source)}")
            if spec.workdir and (job.directory / history.FOLDER).is_dir():
                archive.add(job.directory / history.FOLDER, f"work/{history.SHIPPED}")
        yield path


def as_comments(spec: JobFile, job: JobDirectory) -> str:
    """What would be copied, as comments for a dry run."""
    targets = {"work": ".", **{str(index): mount.target for index, mount in enumerate(spec.local_mounts)}}
    lines = []
    for name, source in _sources(spec).items():
        with _reading():
            entries = ignoring.walk(source, job.directory, is_workdir=name == "work")
            ignored = [entry.path for entry in entries if entry.is_ignored]
        less = f", less {_in_words(ignored, source)}" if ignored else ""
        lines.append(f"# with a copy of {str(source)!r} as {targets[name]!r}{less}\n")
    return "".join(lines)


def _in_words(ignored: list[Path], source: Path) -> str:
    return text.some(text.short(str(path.relative_to(source)), 80) for path in ignored)


def _sources(spec: JobFile) -> dict[str, Path]:
    sources = {str(index): Path(mount.source).resolve() for index, mount in enumerate(spec.local_mounts)}
    return sources | ({"work": spec.workdir.resolve()} if spec.workdir else {})


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot pack {error.filename} for the nodes: {error.strerror}.") from None
