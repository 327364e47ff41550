"""One live run for each output folder. The kernel's locks hang on NFS, so the lock is a file that keeps changing."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import files, records
from curator_cluster.errors import BadInput, Problem
from curator_cluster.machine import resources
from curator_cluster.machine.placement import hostname

LOCK = ".shards.lock-"  # and a number. Of two runs that find a dead one's lock, only one can make the next.
HEARTBEAT = 1  # seconds
STILLNESS = 15  # a lock that has not changed for this long is a dead run's
LONG_DEAD = 300  # by the clocks, which may differ: one so old need not be watched


@dataclass(frozen=True)
class Owner:
    host: str = ""
    namespace: str = ""  # containers on one host number their processes apart
    pid: int = 0
    birth: float | None = None
    slurm_job: str = ""
    restart: int = 0
    seen: float = 0

    @classmethod
    def we(cls) -> Owner:
        job, restart = os.environ.get("SLURM_JOB_ID", ""), int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        namespace, pid = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2], os.getpid()
        return cls(hostname(), namespace, pid, resources.birth_of(pid), job, restart)

    def is_requeue_of(self, job: object, restart: int) -> bool:
        return bool(self.slurm_job) and self.slurm_job == job and self.restart > restart


class Lock:
    def __init__(self, output: Path) -> None:
        self.output, self.owner = output, Owner.we()
        self._is_lost = False
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Lock:
        names = [name.removeprefix(LOCK) for name in files.names_in(self.output) if name.startswith(LOCK)]
        numbers = sorted(int(name) for name in names if name.isdecimal())
        if numbers and (other := self._live_owner(self.output / f"{LOCK}{numbers[-1]}")):
            job = f", in Slurm job {other.slurm_job}" if other.slurm_job else ""
            raise self._taken(f" (process {other.pid} on {other.host}{job})")
        self._path, self._next = (self.output / f"{LOCK}{max(numbers, default=0) + step}" for step in (1, 2))
        try:
            files.publish_json(self._path, self._sign_of_life(), exclusive=True)
        except FileExistsError:
            raise self._taken("") from None
        for number in numbers:
            files.remove(self.output / f"{LOCK}{number}")
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._beating.join(STILLNESS)
        if not self._is_lost:
            files.remove(self._path)

    def check(self) -> None:
        if self._is_lost:
            raise Problem(f"another run has taken over {self.output}, as when this one was suspended, so it ends here.")

    def _taken(self, by: str) -> BadInput:
        return BadInput(f"another run{by} is writing to {self.output}: wait for it, stop it, or choose another output.")

    def _live_owner(self, path: Path) -> Owner | None:
        first, we = _read(path), self.owner
        if not first or we.is_requeue_of(first.slurm_job, first.restart):
            return None
        if (first.host, first.namespace) == (we.host, we.namespace):
            return first if resources.is_running(first.pid, first.birth) else None
        deadline = time.monotonic() + (0 if time.time() - first.seen > LONG_DEAD else STILLNESS)
        while _read(path) == first and time.monotonic() < deadline:
            time.sleep(HEARTBEAT / 4)
        now = _read(path)  # the last read may have begun long before the deadline
        return None if now == first else now

    def _sign_of_life(self) -> files.Json:
        return records.to_json(dataclasses.replace(self.owner, seen=time.time()))

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with contextlib.suppress(OSError, files.Damaged):  # the journal's writes will say what is wrong
                found = records.from_json(Owner, files.load_json(self._path))
                # The second test is for a lock that our last beat put back, just as it was taken.
                if dataclasses.replace(found, seen=0) != self.owner or self._next.exists():
                    self._is_lost = True
                    return
                files.publish_json(self._path, self._sign_of_life())


def _read(path: Path) -> Owner | None:
    content = files.read_json(path)
    return records.from_json(Owner, content) if content else None
