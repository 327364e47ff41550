"""Reads the workers' task slots once a second, and sends the scheduler each `NodeReport` that differs."""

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
from curator_cluster.engines.dask.worker.task_slots import TaskSlots
from curator_cluster.engines.dask.worker.task_tracker import TaskTracker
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
class NodeReport:
    node: str  # the workers' name, less their index
    load: NodeLoad
    runs: list[Run] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)  # workers that a signal or a debugger holds
    blocked: list[str] = field(default_factory=list)  # those that wait in the kernel, as for a disk
    deaths: list[Death] = field(default_factory=list)  # since the last reading that arrived
    is_last: bool = False


class WorkerHandle:
    """What the pool keeps for one worker. It outlasts the worker's restarts."""

    def __init__(self, nanny: Nanny, threads: int) -> None:
        self.nanny, self.task_slots = nanny, TaskSlots(threads)
        self.dumps, self.workers_end = multiprocessing.Pipe(duplex=False)
        for end in (self.dumps, self.workers_end):
            os.set_blocking(end.fileno(), False)  # a dump that nobody reads must not hold the worker up
        self.dumping = asyncio.Lock()
        self.peak, self.task_seconds = 0, 0.0
        self._process: psutil.Process | None = None

    def examine(self) -> str | None:
        """Note its memory, and return its state in the kernel."""
        self.peak = max(self.peak, self.task_slots.header.peak)
        with contextlib.suppress(psutil.Error):
            if pid := self.nanny.pid:
                if not self._process or self._process.pid != pid:
                    self._process = psutil.Process(pid)
                self.peak = max(self.peak, self._process.memory_info().rss)
                return self._process.status()
        return None


class WorkerMonitor:
    def __init__(self, nannies: list[Nanny], spec: WorkerSpec, scratch: str, *, sees_tasks: bool) -> None:
        self.spec, self.handles = spec, {nanny.name: WorkerHandle(nanny, spec.threads) for nanny in nannies}
        self._task_seconds, self._looked = 0.0, time.monotonic()
        self._suspensions: deque[tuple[float, float]] = deque(maxlen=1000)  # when each ended, and its length
        self._deaths: list[Death] = []
        self._sent: NodeReport | None = None
        self._is_urgent = asyncio.Event()
        for handle in self.handles.values():
            tracker = TaskTracker(handle.task_slots, handle.workers_end, scratch, spec.log_level, sees_tasks=sees_tasks)
            handle.nanny.worker_kwargs["plugins"] = [*handle.nanny.worker_kwargs["plugins"], tracker]
            handle.nanny.handlers.update(curator_cluster_look=self._answer_look, curator_cluster_stacks=self._stacks)

    def look(self) -> NodeReport:
        now = time.monotonic()
        passed, self._looked = now - self._looked, now
        if passed > LONGEST_GAP:
            self._suspensions.append((now, passed - LONGEST_GAP))
        node_report = NodeReport(self.spec.name, NodeLoad())
        for name, handle in self.handles.items():
            total = max(handle.task_seconds, handle.task_slots.task_seconds(now))
            gained, handle.task_seconds = total - handle.task_seconds, total
            self._task_seconds += min(gained, self.spec.threads * LONGEST_GAP)
            state = handle.examine()
            if state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                node_report.stopped.append(name)
            elif state == psutil.STATUS_DISK_SLEEP:
                node_report.blocked.append(name)
            node_report.runs += self._runs(name, now)
        peaks = [handle.peak for handle in self.handles.values()]
        node_report.load = NodeLoad(round(self._task_seconds, 3), peaks, self.spec.server.generation)
        return node_report

    def _runs(self, worker: str, now: float) -> list[Run]:
        runs = []
        for entry in self.handles[worker].task_slots.entries():
            suspended = sum(length for ended, length in self._suspensions if ended - length > entry.started)
            runs.append(Run(entry.key, worker, max(0, now - entry.started - suspended), entry.thread, entry.input))
        return runs

    def worker_ended(self, worker: str, what: str | None) -> None:
        """`what` happened to it, unless it was meant to end."""
        if what and (runs := self._runs(worker, time.monotonic())):
            self._deaths.append(Death(what, runs))
            self._is_urgent.set()
        self.handles[worker].task_slots.clear()

    async def keep_reporting(self) -> None:
        due = 0.0
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._is_urgent.wait(), LOOK_EVERY)
            self._is_urgent.clear()
            node_report = self.look()
            if self._deaths or self._looked >= due:
                due = self._looked + await self._send(node_report, SEND_TIMEOUT) - LOOK_EVERY / 2

    async def close(self) -> None:
        for handle in self.handles.values():
            handle.task_slots.header.is_closing = True
        await self._send(replace(self.look(), is_last=True), LAST_SEND_TIMEOUT)

    async def _send(self, node_report: NodeReport, timeout: float) -> float:
        """Returns the seconds after which the scheduler wants the next one."""
        node_report.deaths = list(self._deaths)
        nanny = next((handle.nanny for handle in self.handles.values() if handle.nanny.status == Status.running), None)
        if not nanny or node_report == self._sent:
            return 0
        try:
            sending = nanny.scheduler.curator_cluster_node_report(node_report=pickle.dumps(node_report))
            pause: float = await asyncio.wait_for(sending, timeout)
        except Exception:  # the scheduler is busy or gone, which is for the coordinator to find
            return 0
        self._sent = node_report
        del self._deaths[: len(node_report.deaths)]
        return pause

    def _answer_look(self) -> bytes:
        return pickle.dumps(self.look())

    async def _stacks(self, worker: str) -> bytes:
        handle = self.handles[worker]
        async with handle.dumping:
            return pickle.dumps(
                await stacks.of_threads(handle.nanny, handle.dumps, handle.task_slots.header.main_thread)
            )
