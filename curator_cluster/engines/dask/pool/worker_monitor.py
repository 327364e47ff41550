"""The pool's look at its workers' boards, once a second. The scheduler gets each `Reading` that differs."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
from distributed import Nanny, Status

from curator_cluster.engines.dask.pool import stacks
from curator_cluster.engines.dask.worker.task_slots import Board
from curator_cluster.engines.dask.worker.task_tracker import Witness
from curator_cluster.protocol.engine_messages import WorkerSpec
from curator_cluster.protocol.work import NodeLoad

LOOK_EVERY = 1  # seconds
LONGEST_GAP = 3  # seconds between two looks. For the rest of a longer one, the job was suspended.
SEND_TIMEOUT = 30
LAST_SEND_TIMEOUT = 0.5


@dataclass(frozen=True)
class Run:
    key: Any
    worker: str
    seconds: float
    thread: int
    input: str = ""


@dataclass(frozen=True)
class Death:
    what: str  # as in "passed its memory limit of 4 GiB"
    runs: list[Run]


@dataclass
class Reading:
    node: str  # the workers' name, less their index
    load: NodeLoad
    runs: list[Run] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)  # workers that a signal or a debugger holds
    blocked: list[str] = field(default_factory=list)  # those that wait in the kernel, as for a disk
    deaths: list[Death] = field(default_factory=list)  # since the last reading that arrived
    is_last: bool = False


class Post:
    """One worker's place. It outlasts the worker's restarts."""

    def __init__(self, nanny: Nanny, threads: int) -> None:
        self.nanny, self.board = nanny, Board(threads)
        self.dumps, self.workers_end = multiprocessing.Pipe(duplex=False)
        for end in (self.dumps, self.workers_end):
            os.set_blocking(end.fileno(), False)  # a dump that nobody reads must not hold the worker up
        self.dumping = asyncio.Lock()
        self.peak, self.task_seconds = 0, 0.0
        self._process: psutil.Process | None = None

    def examine(self) -> str | None:
        """Note its memory, and return its state in the kernel."""
        self.peak = max(self.peak, self.board.header.peak)
        with contextlib.suppress(psutil.Error):
            if pid := self.nanny.pid:
                if not self._process or self._process.pid != pid:
                    self._process = psutil.Process(pid)
                self.peak = max(self.peak, self._process.memory_info().rss)
                return self._process.status()
        return None


class Lookout:
    def __init__(self, nannies: list[Nanny], spec: WorkerSpec, scratch: str, *, sees_tasks: bool) -> None:
        self.spec, self.posts = spec, {nanny.name: Post(nanny, spec.threads) for nanny in nannies}
        self._task_seconds, self._looked = 0.0, time.monotonic()
        self._suspensions: deque[tuple[float, float]] = deque(maxlen=1000)  # when each ended, and its length
        self._deaths: list[Death] = []
        self._sent: Reading | None = None
        self._is_urgent = asyncio.Event()
        for post in self.posts.values():
            witness = Witness(post.board, post.workers_end, scratch, spec.log_level, sees_tasks=sees_tasks)
            post.nanny.worker_kwargs["plugins"] = [*post.nanny.worker_kwargs["plugins"], witness]
            post.nanny.handlers.update(curator_cluster_look=self._answer_look, curator_cluster_stacks=self._stacks)

    def look(self) -> Reading:
        now = time.monotonic()
        passed, self._looked = now - self._looked, now
        if passed > LONGEST_GAP:
            self._suspensions.append((now, passed - LONGEST_GAP))
        reading = Reading(self.spec.name, NodeLoad())
        for name, post in self.posts.items():
            total = max(post.task_seconds, post.board.task_seconds(now))
            gained, post.task_seconds = total - post.task_seconds, total
            self._task_seconds += min(gained, self.spec.threads * LONGEST_GAP)
            state = post.examine()
            if state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                reading.stopped.append(name)
            elif state == psutil.STATUS_DISK_SLEEP:
                reading.blocked.append(name)
            reading.runs += self._runs(name, now)
        peaks = [post.peak for post in self.posts.values()]
        reading.load = NodeLoad(round(self._task_seconds, 3), peaks, self.spec.server.generation)
        return reading

    def _runs(self, worker: str, now: float) -> list[Run]:
        runs = []
        for entry in self.posts[worker].board.entries():
            suspended = sum(length for ended, length in self._suspensions if ended - length > entry.started)
            runs.append(Run(entry.key, worker, max(0, now - entry.started - suspended), entry.thread, entry.input))
        return runs

    def worker_ended(self, worker: str, what: str | None) -> None:
        """`what` happened to it, unless it was meant to end."""
        if what and (runs := self._runs(worker, time.monotonic())):
            self._deaths.append(Death(what, runs))
            self._is_urgent.set()
        self.posts[worker].board.clear()

    async def keep_reporting(self) -> None:
        due = 0.0
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._is_urgent.wait(), LOOK_EVERY)
            self._is_urgent.clear()
            reading = self.look()
            if self._deaths or self._looked >= due:
                due = self._looked + await self._send(reading, SEND_TIMEOUT) - LOOK_EVERY / 2

    async def close(self) -> None:
        for post in self.posts.values():
            post.board.header.is_closing = True
        await self._send(replace(self.look(), is_last=True), LAST_SEND_TIMEOUT)

    async def _send(self, reading: Reading, timeout: float) -> float:
        """Returns the seconds after which the scheduler wants the next one."""
        reading.deaths = list(self._deaths)
        nanny = next((post.nanny for post in self.posts.values() if post.nanny.status == Status.running), None)
        if not nanny or reading == self._sent:
            return 0
        try:
            sending = nanny.scheduler.curator_cluster_reading(reading=pickle.dumps(reading))
            pause: float = await asyncio.wait_for(sending, timeout)
        except Exception:  # the scheduler is busy or gone, which is for the coordinator to find
            return 0
        self._sent = reading
        del self._deaths[: len(reading.deaths)]
        return pause

    def _answer_look(self) -> bytes:
        return pickle.dumps(self.look())

    async def _stacks(self, worker: str) -> bytes:
        post = self.posts[worker]
        async with post.dumping:
            return pickle.dumps(await stacks.of_threads(post.nanny, post.dumps, post.board.header.main_thread))
