"""A node's private folders, removed when it ends."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import files
from curator_cluster.errors import BadInput
from curator_cluster.job import Layout, absolute
from curator_cluster.settings import Settings

# A Unix socket's path holds about 104 bytes, and multiprocessing adds up to 45 to TMPDIR.
LONGEST_TMPDIR = 56
USUAL_PLACES = ("/tmp", "/var/tmp", "/dev/shm")


@dataclass(frozen=True)
class Scratch:
    spill: Path
    short: Path  # the servers' TMPDIR: the same folder, unless that one's path is too long for a socket

    @classmethod
    def create(cls, settings: Settings, layout: Layout, environ: Mapping[str, str]) -> Scratch:
        given = [environ.get(name, "") for name in ("SLURM_TMPDIR", "TMPDIR")]
        places = [*filter(None, given), *USUAL_PLACES, str(layout.log_dir)]
        if settings.scratch_dir:
            places = [str(absolute(settings.scratch_dir))]
            with contextlib.suppress(OSError):
                os.makedirs(places[0], exist_ok=True)
        spill = _first_writable(places)
        if spill is None:
            raise BadInput(
                f"no scratch folder can be made in {', '.join(places)}: "
                f"set {settings.named('scratch_dir')} to a place on the node that you can write."
            )
        too_long = len(os.fsencode(spill)) > LONGEST_TMPDIR
        return cls(spill, (too_long and _first_writable(list(USUAL_PLACES))) or spill)

    @property
    def key(self) -> Path:
        return self.short / "key.pem"

    @property
    def tag(self) -> str:
        """In the name of each of the workers' semaphores, so that those left by a kill can be told apart."""
        return "mp" + self.short.name.removeprefix("curator")

    def remove(self) -> None:
        for folder in {self.spill, self.short}:
            shutil.rmtree(folder, ignore_errors=True)
        for semaphore in Path("/dev/shm").glob(f"sem.{self.tag}-*"):
            files.remove(semaphore)


def _first_writable(places: list[str]) -> Path | None:
    for place in places:
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix="curator-", dir=place)).absolute()
    return None
