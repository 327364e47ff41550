"""What travels to nodes that do not see the submitter's files: our package, and the user's."""

from __future__ import annotations

import contextlib
import io
import shlex
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from curator_cluster import text
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import ignoring

# What `run` imports on a node, by module: the package that brings it.
NODE_NEEDS = {"click": "click", "cryptography": "cryptography", "psutil": "psutil"}
DASK_NEEDS = {**NODE_NEEDS, "distributed": "dask[distributed]"}
PACKAGE = "curator_cluster.zip"


def needs(spec: JobFile) -> dict[str, str]:
    """What a node must have before we start there. Dask may still come from `setup`."""
    return DASK_NEEDS if spec.mode == "dask" and not spec.setup else NODE_NEEDS


def quoted(program: str) -> str:
    """For a shell on the node, which alone knows where `~` is."""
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
                for entry in ignoring.walk(source, job.directory):
                    archive.add(entry.path, name / entry.path.relative_to(source), recursive=False)
        yield path


def warnings(spec: JobFile, job: JobDirectory) -> list[str]:
    """SkyPilot would leave out what .gitignore names. A job may need it, as the first release copied it."""
    found = []
    for source in _sources(spec).values():
        sizes: Counter[str] = Counter()
        with _reading():
            for entry in ignoring.walk(source, job.directory):
                if entry.git_ignores and not entry.path.is_dir():
                    sizes[text.short(str(entry.git_ignores.relative_to(source)), 80)] += entry.path.lstat().st_size
        if sizes:
            named = text.some(f"{name} ({text.size(size)})" for name, size in sizes.most_common())
            found.append(
                f"{text.size(sizes.total())} that .gitignore names are copied from {source}: {named}. "
                "List them in .skyignore to leave them out, or with a leading ! to copy them with no warning."
            )
    return found


def as_comments(spec: JobFile) -> str:
    """For a dry run."""
    copies = [(str(spec.workdir), ".")] if spec.workdir else []
    copies += [(mount.source, mount.target) for mount in spec.local_mounts]
    return "".join(f"# with a copy of {source!r} as {target!r}\n" for source, target in copies)


def _sources(spec: JobFile) -> dict[str, Path]:
    sources = {str(index): Path(mount.source).resolve() for index, mount in enumerate(spec.local_mounts)}
    return sources | ({"work": spec.workdir.resolve()} if spec.workdir else {})


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot pack {error.filename} for the nodes: {error.strerror}.") from None
