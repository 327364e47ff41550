"""The connections to a job's hosts, and the requests that go over them while the job runs."""

from __future__ import annotations

import atexit
import base64
import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from curator_cluster import files, text
from curator_cluster.errors import BadInput, Problem, cluster_failed
from curator_cluster.jobdir import attempts, log_file
from curator_cluster.jobdir.job import JobDirectory, absolute
from curator_cluster.jobdir.state import JobRecord
from curator_cluster.platforms import shipping
from curator_cluster.platforms.base import PlatformState, PlatformStatus
from curator_cluster.platforms.ssh import connection
from curator_cluster.protocol.channel import Done
from curator_cluster.remote import ssh_messages as messages

T = TypeVar("T")


class Fleet:
    """Open connections to a job's hosts, by rank."""

    def __init__(self, job: JobDirectory, record: JobRecord) -> None:
        self.job, self.record = job, record
        self.names: list[str] = [host["name"] for host in self.record["hosts"]]
        self.connections: dict[int, connection.Connection] = {}
        self.errors: dict[int, str] = {}
        package = shipping.package()

        def connect(rank: int) -> None:
            ssh = self.record["hosts"][rank]["ssh"]
            self.connections[rank] = connection.Connection(self.names[rank], ssh, self.record["python"], package)
            self.tell(rank, messages.OpenJob(self.record["directory"], rank))

        atexit.register(self.close)
        self.each(connect)

    def each(self, work: Callable[[int], object], ranks: Iterable[int] | None = None) -> None:
        """Do `work` for those of `ranks`, or of all hosts, that are still well. A failure is kept in `errors`."""
        ranks = range(len(self.names)) if ranks is None else ranks

        def attempt(rank: int) -> None:
            try:
                work(rank)
            except Problem as trouble:
                self.errors[rank] = str(trouble)

        with ThreadPoolExecutor(min(len(self.names), 256)) as pool:
            list(pool.map(attempt, [rank for rank in ranks if rank not in self.errors]))

    def ask(self, rank: int, request: messages.Request, reply: type[T], timeout: float = 60) -> T:
        return self.connections[rank].ask(request, reply, timeout)

    def tell(self, rank: int, request: messages.Request, timeout: float = 60) -> None:
        self.ask(rank, request, Done, timeout)

    def force_stop(self, ranks: Iterable[int] | None = None) -> None:
        self.each(lambda rank: self.ask(rank, messages.Stop(is_forced=True), messages.Stopped), ranks)

    def demand(self) -> None:
        if self.errors:
            listed = "\n".join(f"  {self.names[rank]}: {error}" for rank, error in sorted(self.errors.items()))
            bad = text.some(self.names[rank] for rank in sorted(self.errors))
            raise BadInput(f"{len(self.errors)} of {len(self.names)} hosts cannot run the job: {bad}.", listed)

    def close(self) -> None:
        atexit.unregister(self.close)
        for opened in self.connections.values():
            opened.close()


_fleets: dict[Path, Fleet] = {}  # kept between polls: one connection to each host serves the whole command
_turns: dict[Path, threading.Lock] = defaultdict(threading.Lock)  # a connection takes one question at a time


def of(job: JobDirectory, record: JobRecord) -> Fleet:
    if job.directory not in _fleets:
        _fleets[job.directory] = Fleet(job, record)
    return _fleets[job.directory]


def hang_up(job: JobDirectory) -> None:
    """A job that is still attached ends."""
    if fleet := _fleets.pop(job.directory, None):
        fleet.close()


def detach(job: JobDirectory, record: JobRecord) -> None:
    """From here on the job outlives our connections."""
    fleet = of(job, record)
    fleet.each(lambda rank: fleet.tell(rank, messages.Detach()))
    hang_up(job)


def poll(job: JobDirectory, record: JobRecord) -> PlatformStatus:
    with _turns[job.directory]:
        status = _fetch(job, of(job, record))
        if status.state is not PlatformState.RUNNING:
            hang_up(job)
        return status


def _fetch(job: JobDirectory, fleet: Fleet) -> PlatformStatus:
    running: set[int] = set()

    def local(name: str) -> Path:
        return job.output if name == "output_0.log" else job.log_dir / name

    paths = [job.output, *job.log_dir.rglob("*")]
    names = ["output_0.log", *(str(path.relative_to(job.log_dir)) for path in paths[1:])]
    known = messages.Sync({})
    for name in names:
        with contextlib.suppress(OSError):
            known.sizes[name] = local(name).stat().st_size
            if known.sizes[name] > log_file.START:
                with local(name).open("rb") as file:
                    known.shifts[name] = log_file.shift_of(file.fileno())

    stand_ins: dict[Path, bytes] = {}

    def sync(rank: int) -> None:
        reply = fleet.ask(rank, known, messages.Synced, 30)
        if reply.is_running:
            running.add(rank)
        for piece in reply.pieces:
            path, data = local(piece.name), base64.b64decode(piece.data)
            if not absolute(str(path)).is_relative_to(job.directory):
                raise Problem(f"it sent a file outside the job directory: {piece.name!r}")
            path.parent.mkdir(parents=True, exist_ok=True)
            if piece.offset is not None:  # at its offset, so that two commands may fetch at once
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    if piece.is_cut:
                        file.truncate(piece.offset)
                    file.seek(piece.offset)
                    file.write(data)
            elif rank == 0:
                files.publish(path, data)
            else:
                stand_ins[path] = data

    fleet.each(sync)
    if 0 not in running:  # until then, a marker on another host shows only that it lost its way to rank 0
        for path, data in stand_ins.items():
            if 0 in fleet.errors or not path.exists():
                files.publish(path, data)
    found = [attempts.read(job, attempt) for attempt in job.attempts()]
    outcome = next((attempt.marker.outcome for attempt in found if attempt and attempt.marker), None)
    if running and outcome and 0 not in running:  # those that never heard the verdict
        fleet.force_stop(running)
    if running:
        return PlatformStatus(PlatformState.RUNNING)
    if not outcome and 0 in fleet.errors:
        return PlatformStatus(PlatformState.UNKNOWN, f"{fleet.names[0]} cannot be reached: {fleet.errors[0]}")
    for key in job.log_dir.glob("attempts/*/key.pem"):
        files.remove(key)
    gone = cluster_failed(f"the job's processes on {fleet.names[0]} are gone, with no done marker.")
    return PlatformStatus(PlatformState.ENDED, outcome=outcome or gone)


def cancel(job: JobDirectory, record: JobRecord) -> None:
    with _turns[job.directory]:
        fleet = of(job, record)
        with contextlib.suppress(Problem, KeyError):
            if fleet.ask(0, messages.Stop(is_forced=False), messages.Stopped).is_orderly:
                return
        fleet.force_stop()
        if len(fleet.errors) == len(fleet.names):
            hang_up(job)
            raise Problem(f"no host can be reached: {fleet.errors[0]}")
