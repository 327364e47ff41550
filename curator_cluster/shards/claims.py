"""Keeps two live runs off one shard. The kernel's locks hang on NFS, so a run claims its shards with two files.

RUN.claim    who it is, and its shards. A run that finds this file gone has been taken for dead, and stops.
RUN.beat     keeps changing while the run lives
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import files, records, text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.machine import resources
from curator_cluster.machine.placement import hostname
from curator_cluster.shards.layout import RUNS, Layout
from curator_cluster.shards.worker.locations import is_url

CLAIM, BEAT = ".claim", ".beat"
HEARTBEAT = 1  # seconds
HEARTBEAT_IN_STORE = 3  # Google takes one write a second to an object
HEARTBEAT_STALE_AFTER = 15  # a beat that has not changed for this long is a dead run's
LONG_DEAD = 300  # by the clocks, which may differ: a beat so old need not be watched
FORGOTTEN = 24 * 3600  # a run that is in nobody's way may only be suspended, so its files stay this long

_live_here: set[str] = set()  # the runs of this process


@dataclass(frozen=True)
class Owner:
    host: str = ""
    namespace: str = ""  # containers on one host number their processes apart, and two machines may share a name
    pid: int = 0
    birth: float | None = None
    slurm_job: str = ""
    restart: int = 0

    @classmethod
    def we(cls) -> Owner:
        job, restart = os.environ.get("SLURM_JOB_ID", ""), int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        namespace, pid = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2], os.getpid()
        boot = files.read_start(Path("/proc/sys/kernel/random/boot_id"), 8)
        return cls(hostname(), namespace + boot, pid, resources.birth_of(pid), job, restart)

    def is_requeue_of(self, job: str, restart: int) -> bool:
        return bool(self.slurm_job) and self.slurm_job == job and self.restart > restart


@dataclass(frozen=True)
class Beat:
    time: float = 0
    is_granted: bool = False  # the run has seen that nobody else claims its shards


@dataclass(frozen=True)
class Rival:
    """Another run's claim."""

    run: str
    owner: Owner
    work_folders: list[str] = field(default_factory=list)  # relative to the output
    names: Collection[str] = ()


class Claim:
    def __init__(self, layout: Layout, run: str, names: Collection[str]) -> None:
        self.layout, self.run, self.names, self.owner = layout, run, names, Owner.we()
        self.storage = layout.storage
        self.heartbeat = HEARTBEAT_IN_STORE if is_url(layout.state) else HEARTBEAT
        self.claimed_by_others: set[str] = set()
        self.is_alone = True
        self._is_granted = False
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._keep_beating, daemon=True)
        self._work_folders = [layout.name_of(folder) for folder in layout.work_folders(run)]

    def refuse_if_taken(self) -> None:
        """A first look, before the claim is made. It changes nothing, except that it clears a dead run's claim."""
        for rival in self._rivals():
            beat = self._beat_of(rival)
            if beat and beat.is_granted and any(name in self.names for name in rival.names):
                self._settle_with(rival)

    def __enter__(self) -> Claim:
        _live_here.add(self.run)
        try:
            self._beat()
            claim = {"owner": records.to_json(self.owner), "work_folders": self._work_folders, "names": [*self.names]}
            self.storage.create(self._path(self.run, CLAIM), json.dumps(claim).encode())
            if self.run not in self.live_runs():  # else two runs could miss each other
                raise BadInput(
                    f"{self.layout.state} does not list a file that was just written there, so no run could trust it: "
                    "pass another folder as `state`."
                )
            self._beating.start()
            for rival in self._rivals():
                if any(name in self.names for name in rival.names):
                    self._settle_with(rival)
                elif self._is_surely_dead(rival, FORGOTTEN):
                    self._clear(rival)
                else:
                    self.claimed_by_others.update(rival.names)
                    self.is_alone = False
            self._is_granted = True
            self._beat()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        _live_here.discard(self.run)  # first, in case of a second Ctrl-C
        self._released.set()
        if self._beating.is_alive():
            self._beating.join(HEARTBEAT_STALE_AFTER)
        self._clear(Rival(self.run, self.owner, self._work_folders))

    def check(self) -> None:
        if not self.storage.has_file(self._path(self.run, CLAIM)):
            output = self.layout.output
            raise Problem(f"another run has taken over {output}, as when this one was suspended, so it ends here.")

    def live_runs(self) -> set[str]:
        names = self.storage.names_in(self.layout.in_state(RUNS))
        return {name.removesuffix(CLAIM) for name in names if name.endswith(CLAIM)}

    def _rivals(self) -> Iterator[Rival]:
        for run in sorted(self.live_runs() - {self.run}):
            try:
                claim = json.loads(self.storage.read(self._path(run, CLAIM)))
                yield Rival(run, records.from_json(Owner, claim["owner"]), claim["work_folders"], claim["names"])
            except (FileNotFoundError, ValueError):  # it has just ended, or its machine lost power as it began
                continue

    def _settle_with(self, rival: Rival) -> None:
        """Raises if it lives. Of two runs that begin at the same moment, the one with the lower id goes on."""
        first, deadline = self._beat_of(rival), time.monotonic() + HEARTBEAT_STALE_AFTER
        while self.storage.has_file(self._path(rival.run, CLAIM)) and not self._is_surely_dead(rival, LONG_DEAD):
            is_late = time.monotonic() > deadline  # asked first, as the read may be slow
            beat = self._beat_of(rival)
            first = first or beat
            is_fresh = beat and self._is_on_this_host(rival) and time.time() - beat.time < 3 * self.heartbeat
            if beat and (beat != first or is_fresh) and (beat.is_granted or rival.run < self.run or is_late):
                raise self._taken(rival)
            if is_late:
                self._refuse_if_unreadable(rival)
                break
            time.sleep(HEARTBEAT / 4)
        self._clear(rival)

    def _refuse_if_unreadable(self, rival: Rival) -> None:
        """A beat that cannot be read may well be changing."""
        try:
            self.storage.read(path := self._path(rival.run, BEAT))
        except FileNotFoundError:
            return
        except OSError as error:
            raise Problem(
                f"another run (process {rival.owner.pid} on {rival.owner.host}) has some of these shards, and {path} "
                f"cannot be read ({error.strerror}): if that run has ended, delete this file."
            ) from None

    def _is_on_this_host(self, rival: Rival) -> bool:
        return (rival.owner.host, rival.owner.namespace) == (self.owner.host, self.owner.namespace)

    def _is_surely_dead(self, rival: Rival, silence: float) -> bool:
        owner = rival.owner
        if self.owner.is_requeue_of(owner.slurm_job, owner.restart):
            return True
        if self._is_on_this_host(rival) and owner.pid == self.owner.pid:
            return rival.run not in _live_here  # it could not remove its claim, as on a read-only disk
        if self._is_on_this_host(rival) and not resources.is_running(owner.pid, owner.birth):
            return True
        beat = self._beat_of(rival)
        return bool(beat and time.time() - beat.time > silence)

    def _taken(self, rival: Rival) -> BadInput:
        owner, shared = rival.owner, [name for name in rival.names if name in self.names]
        job = f", in Slurm job {owner.slurm_job}" if owner.slurm_job else ""
        return BadInput(
            f"another run (process {owner.pid} on {owner.host}{job}) is writing to {self.layout.output}, and has "
            f"{len(shared):,} of these shards, such as {text.short(shared[0], 300)}: wait for it, stop it, or give "
            "each run its own inputs."
        )

    def _clear(self, rival: Rival) -> None:
        """Without its work folders, a run that wakes up has nothing to publish."""
        for name in rival.work_folders:
            folder = self.layout.path_of(name)
            if os.path.basename(folder) == f"work-{rival.run}":
                self.storage.remove_folder(folder)
                self.storage.abort_uploads([folder], lambda _: True)
                self.storage.remove_empty_parents(folder, [os.path.dirname(os.path.dirname(folder))])
        for ending in (CLAIM, BEAT):
            self.storage.remove(self._path(rival.run, ending))

    def _beat_of(self, rival: Rival) -> Beat | None:
        """None if it cannot be read just now, as on NFS while it is replaced."""
        try:
            return records.from_json(Beat, json.loads(self.storage.read(self._path(rival.run, BEAT))))
        except (OSError, ValueError):
            return None

    def _beat(self) -> None:
        beat = Beat(time.time(), self._is_granted)
        self.storage.create(self._path(self.run, BEAT), json.dumps(records.to_json(beat)).encode())

    def _keep_beating(self) -> None:
        while not self._released.wait(self.heartbeat):
            with contextlib.suppress(OSError):  # the state's writes will say what is wrong
                self._beat()

    def _path(self, run: str, ending: str) -> str:
        return self.layout.in_state(RUNS, run + ending)
