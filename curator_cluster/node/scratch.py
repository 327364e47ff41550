"""A node's private folders, removed when it ends."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from curator_cluster import files
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import Layout, absolute
from curator_cluster.settings import Settings, paths
from curator_cluster.settings.variables import HOST_DIRS

# A Unix socket's path holds about 104 bytes, and Jupyter's kernels add 51 to TMPDIR.
LONGEST_TMPDIR = 52
USUAL_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
GIB = 2**30


@dataclass(frozen=True)
class Disk:
    free: int
    total: int
    in_memory: bool

    @classmethod
    def under(cls, folder: str | Path) -> Disk:
        real = Path(os.path.realpath(folder))
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        kind = next((kinds[path] for path in (real, *real.parents) if path in kinds), "")
        usage = shutil.disk_usage(real)
        return cls(usage.free, usage.total, kind in IN_MEMORY)

    @property
    def is_nearly_full(self) -> bool:
        return self.free < GIB or self.free < min(self.total / 20, 20 * GIB)

    def warnings(self, folder: Path, node: str) -> dict[str, str]:
        where = f"scratch in {folder.parent} on {node}"
        hint = "set --scratch-dir to a local disk with room, and mount it if this is a container."
        if self.in_memory:
            return {"scratch in memory": f"{where} is in memory, so spilling frees none: {hint}"}
        if self.is_nearly_full:
            return {"scratch full": f"{where} is nearly full, so there is little room to spill: {hint}"}
        return {}


@dataclass(frozen=True)
class Scratch:
    spill: Path
    short: Path  # the servers' TMPDIR: the same folder, unless that one's path is too long for a socket

    @classmethod
    def create(cls, settings: Settings, layout: Layout, environ: Mapping[str, str], node: str) -> Scratch:
        if settings.scratch_dir:
            places = [_made(settings.scratch_dir, environ)]
        else:
            usual = [*filter(None, [environ.get("SLURM_TMPDIR"), environ.get("TMPDIR")]), *USUAL_PLACES]
            places = [*_best_first([*(_on_host(place, environ) for place in usual), *usual]), str(layout.log_dir)]
        spill = _first_writable(places)
        if spill is None:
            raise BadInput(
                f"no scratch folder can be made in {', '.join(places)} on {node}: "
                f"set {settings.named('scratch_dir')} to a place on the node that you can write."
            )
        if len(os.fsencode(spill)) > LONGEST_TMPDIR:
            return cls(spill, _first_writable(USUAL_PLACES) or spill)
        return cls(spill, spill)

    @property
    def key(self) -> Path:
        return self.short / "key.pem"

    @property
    def tag(self) -> str:
        """A part of the names of the workers' semaphores, by which those left by a kill are found."""
        return "mp" + self.short.name.removeprefix("curator")

    def for_spilling(
        self, settings: Settings, configured: str | None, node: str, environ: Mapping[str, str]
    ) -> tuple[Path, dict[str, str]]:
        """The workers' folder, and warnings. `configured` is Dask's temporary-directory, if it has one."""
        folder, warnings = self.spill, {}
        if configured and not settings.scratch_dir:
            try:
                configured = paths.expand(configured, environ)
            except ValueError as allowed:
                raise BadInput(
                    f"Dask's temporary-directory, {configured}, is not valid on {node}: {allowed}."
                ) from None
            if made := _first_writable([_made(configured, environ)]):
                folder = made
                (self.short / "elsewhere").symlink_to(folder)  # so that the guard finds it too
            else:
                unusable = f"Dask's temporary-directory, {configured}, cannot be written on {node}"
                warnings["spill"] = f"{unusable}, so workers spill in {folder.parent}: correct it, or mount it."
        return folder, warnings | Disk.under(folder).warnings(folder, node)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            shutil.rmtree((self.short / "elsewhere").readlink(), ignore_errors=True)
        for folder in {self.spill, self.short}:
            shutil.rmtree(folder, ignore_errors=True)
        for semaphore in Path("/dev/shm").glob(f"sem.{self.tag}-*"):
            files.remove(semaphore)


def _on_host(place: str, environ: Mapping[str, str]) -> str:
    """In a container, the batch script mounts the host's places for scratch under /host."""
    mounted = filter(None, environ.get(HOST_DIRS, "").split(":"))
    is_mounted = any(Path(place).is_relative_to(folder) and os.path.isdir(f"/host{folder}") for folder in mounted)
    return f"/host{place}" if is_mounted else place


def _made(place: str, environ: Mapping[str, str]) -> str:
    folder = _on_host(str(absolute(place)), environ)
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    return folder


def _best_first(places: Sequence[str]) -> list[str]:
    """Disks with room, then memory, then what is nearly full; each in the order given."""
    disks = {}
    for place in dict.fromkeys(places):
        with contextlib.suppress(OSError):
            disks[place] = Disk.under(place)
    return sorted(disks, key=lambda place: (disks[place].is_nearly_full, disks[place].in_memory))


def _first_writable(places: Sequence[str]) -> Path | None:
    for place in places:
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix="curator-", dir=place)).absolute()
    return None
