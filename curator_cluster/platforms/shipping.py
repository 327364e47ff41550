"""What travels to nodes that do not see the submitter's files: our package, and the user's."""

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

from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobfile import JobFile

# What `run` imports on a node, by module: the package that brings it.
NODE_NEEDS = {"click": "click", "cryptography": "cryptography", "psutil": "psutil"}
DASK_NEEDS = {**NODE_NEEDS, "distributed": "dask[distributed]"}
PACKAGE = "curator_cluster.zip"
NOT_SHIPPED = {".git", ".venv", "__pycache__", "curator-jobs"}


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
    """A tar file: the workdir as `work` and the local mounts by number, less what `NOT_SHIPPED` names."""

    def add(archive: tarfile.TarFile, name: str, source: Path) -> None:
        archive.add(source, name, recursive=False)
        if source.is_dir() and not source.is_symlink():
            for entry in sorted(source.iterdir()):
                if entry.name not in NOT_SHIPPED and entry != job.directory and not (entry / "pyvenv.cfg").exists():
                    add(archive, f"{name}/{entry.name}", entry)

    sources = {str(index): Path(mount.source) for index, mount in enumerate(spec.local_mounts)}
    if spec.workdir:
        sources["work"] = spec.workdir
    with tempfile.TemporaryDirectory() as folder:
        if with_package:
            sources[PACKAGE] = Path(folder, PACKAGE)
            sources[PACKAGE].write_bytes(package())
        try:
            with tarfile.open(path := Path(folder, "files.tgz"), "w:gz", compresslevel=1) as archive:
                for name, source in sources.items():
                    add(archive, name, source.resolve())
        except OSError as error:
            raise BadInput(f"cannot pack {error.filename} for the nodes: {error.strerror}.") from None
        yield path
