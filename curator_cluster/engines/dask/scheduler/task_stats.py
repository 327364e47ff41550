"""The scheduler plugin that counts tasks by kind, and keeps the slowest and those that failed."""

from __future__ import annotations

import functools
import heapq
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from curator_cluster import masking, records, text
from curator_cluster.engines.dask import patches
from curator_cluster.engines.dask.pool.worker_monitor import Death
from curator_cluster.engines.dask.scheduler import describe
from curator_cluster.engines.dask.scheduler.error_groups import ErrorGroups
from curator_cluster.engines.dask.worker import task_tracker
from curator_cluster.engines.dask.worker.task_tracker import Raised
from curator_cluster.protocol.work import (
    MAX_SLOWEST,
    SHARDS_TOPIC,
    ErrorGroup,
    Failure,
    Fate,
    Kind,
    Shards,
    ShardsState,
    TaskInfo,
)

MAX_KINDS = 100
OTHER_KINDS = "(others)"
MAX_RAISED = 1000  # that wait for their task's end. That of a cancelled task never comes.
PENDING = ("waiting", "queued", "no-worker", "processing")


@functools.lru_cache(2**14)
def rank_of(worker: object) -> str:
    """Our workers are named NODE-RANK-INDEX. One that a user added may have any name."""
    parts = str(worker).split("-")
    return parts[-2] if len(parts) > 2 else ""


def node_of(worker: object) -> str:
    return text.short(str(worker).rsplit("-", 2)[0], 100)


class TaskStats(SchedulerPlugin):
    name = "curator-cluster-progress"

    def __init__(self, report: Callable[[object], None]) -> None:
        self.report = report
        self.finished: Counter[str] = Counter()  # runs, by the state that they led to
        self.errors = ErrorGroups()
        self.full_disks: set[int] = set()
        self.last_active: dict[str, float] = {}  # by worker: when it came, or last ended a task
        self.have_worked: set[str] = set()
        self.is_job_ending = False
        self._kinds: dict[str, Kind] = {}
        self._slowest: list[tuple[float, int, TaskInfo]] = []  # a heap
        self._order = itertools.count()
        self._raised: dict[str, Raised] = {}
        self._inputs: dict[str, str] = {}  # of tasks that are about to end
        self._calls: dict[str, Shards] = {}  # of `map_shards` that are running, by output
        self._undone: set[object] = set()  # tasks that were done, and are being computed again
        self._discarded: set[object] = set()  # results that went with the workers at the job's end: they stay done
        self._ended: dict[object, None] = {}  # the last slow tasks to end
        self._can_describe = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.last_active[worker] = time.monotonic()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.last_active.pop(worker, None)
        self.have_worked.discard(worker)

    def note_work(self, worker: str) -> None:
        if worker in self.last_active:
            self.last_active[worker] = time.monotonic()
            self.have_worked.add(worker)

    def transition(self, key: object, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start == "processing":
            self.finished[finish] += 1
            self.note_work(kwargs.get("worker", ""))
            if finish == "memory":
                kind = self._ran(key, kwargs)
                if key not in self._discarded:
                    kind.done += 1
                self._undone.discard(key)
            elif finish == "erred":
                self._ran(key, kwargs).failed += 1
                self._failed(key, kwargs)
        elif finish == "waiting":
            ts = self.scheduler.tasks[key]
            if ts.nbytes >= 0 and key not in self._undone:  # only a result has a size
                self._lost(key, ts.prefix.name)
        elif finish == "forgotten" and self._undone:
            self._undone.discard(key)

    def _lost(self, key: object, name: str) -> None:
        if self.is_job_ending:
            self._discarded.add(key)
        else:
            self._undone.add(key)
            kind = self._kind(name)
            kind.done = max(0, kind.done - 1)

    def _kind(self, name: str) -> Kind:
        if name not in self._kinds:
            name = name if len(self._kinds) < MAX_KINDS else OTHER_KINDS
            if name not in self._kinds:
                self._kinds[name] = Kind(masking.short(name, 60))
        return self._kinds[name]

    def _ran(self, key: object, ending: dict[str, Any]) -> Kind:
        kind, seconds = self._kind(self.scheduler.tasks[key].prefix.name), _seconds(ending)
        kind.runs += 1
        kind.seconds += seconds
        if seconds > kind.longest:
            kind.longest = seconds
        if seconds > task_tracker.SLOW_INPUT:
            _keep(self._ended, key, None)
        known_input = self._inputs.pop(ascii(key), "") if self._inputs else ""
        is_full = len(self._slowest) == MAX_SLOWEST
        if seconds > (self._slowest[0][0] if is_full else 0):
            task = self.describe(key, self._name_of(ending.get("worker")), seconds, known_input)
            entry = (seconds, next(self._order), task)
            if is_full:
                heapq.heappop(self._slowest)
            heapq.heappush(self._slowest, entry)
        return kind

    def _failed(self, key: object, ending: dict[str, Any]) -> None:
        task = self.describe(key, self._name_of(ending.get("worker")), _seconds(ending))
        if not ending.get("exception_text"):  # the scheduler's own KilledWorker
            deaths = text.count(self.scheduler.tasks[key].suspicious, "worker")
            self.errors.add(ErrorGroup(task.function, "KilledWorker", fate=Fate.GIVEN_UP), Failure(task, deaths))
            return
        error, _, rest = (
            masking.own().apply(ending["exception_text"])[:400].partition("(")
        )  # it failed outside its function
        raised = self._raised.pop(ascii(key), None) or Raised(error=error, message=rest.removesuffix(")"))
        failure = Failure(task, masking.short(raised.message, 300))
        self.errors.add(ErrorGroup(task.function, text.short(raised.error, 80), raised.where), failure)

    def has_ended(self, key: object) -> bool:
        """The scheduler's own state cannot tell: it forgets a cancelled task too, and that still holds its thread."""
        ts = self.scheduler.tasks.get(key)
        return key in self._ended and not (ts and ts.state == "processing")

    def _name_of(self, address: object) -> str:
        worker = self.scheduler.workers.get(address)
        return str(worker.name) if worker else ""

    def log_event(self, topic: str, message: Any) -> None:
        if topic == task_tracker.TOPIC:
            raised = records.from_json(Raised, message)
            if raised.is_scratch_full and (rank := rank_of(self._name_of(message.get("worker")))).isdecimal():
                self.full_disks.add(int(rank))
            self.expect(raised)
        elif topic == task_tracker.INPUT_TOPIC:
            slow = records.from_json(task_tracker.SlowInput, message)
            _keep(self._inputs, slow.key, slow.input)
        elif topic == SHARDS_TOPIC:  # passed on at once: the script's exit code may follow
            shards = records.from_json(Shards, json.loads(message))
            self._calls.pop(shards.output, None)
            if shards.state is ShardsState.RUNNING:
                self._calls[shards.output] = shards
            self.report(shards)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for shards in [call for call in self._calls.values() if call.client == client]:
            self.report(replace(self._calls.pop(shards.output), state=ShardsState.ABANDONED))

    def expect(self, raised: Raised) -> None:
        _keep(self._raised, raised.key, raised)

    def note_death(self, death: Death) -> None:
        for run in death.runs:
            task = self.describe(run.key, run.worker, run.seconds, run.input)
            if known := self.errors.recall(task.key):  # Dask may have forgotten the task since
                task = replace(known, node=task.node, worker=task.worker, seconds=task.seconds)
            self.errors.add(ErrorGroup(task.function, death.what, fate=Fate.KILLED_WORKER), Failure(task))

    def describe(self, key: object, worker: str, seconds: float, known_input: str = "") -> TaskInfo:
        name = describe.key_in_short(key)
        task = TaskInfo(key=name, function=name)
        if self._can_describe and (ts := self.scheduler.tasks.get(key)):
            self._can_describe = False
            with patches.TASK_INPUTS.tried(self.report):
                task, self._can_describe = describe.task(ts, self.scheduler.tasks), True
        if known_input:
            task.inputs = [masking.short(known_input, 300)]
        return replace(task, node=node_of(worker), worker=text.short(worker, 120), seconds=round(seconds, 3))

    def states(self) -> dict[str, Counter[str]]:
        """How many tasks of each kind are in each of Dask's states."""
        # By prefix and not by group, of which client.map makes one for each task.
        states = {name: Counter(prefix.states) for name, prefix in self.scheduler.task_prefixes.items()}
        for key in self._discarded:
            if ts := self.scheduler.tasks.get(key):
                states[ts.prefix.name][ts.state] -= 1
        return states

    def kinds(self) -> list[Kind]:
        for kind in self._kinds.values():
            kind.pending = 0
        for name, states in self.states().items():
            if pending := sum(states[state] for state in PENDING):
                self._kind(name).pending += pending
        return list(self._kinds.values())

    def slowest(self) -> list[TaskInfo]:
        return [task for _, _, task in sorted(self._slowest, reverse=True)]


def _keep(waiting: dict[Any, Any], key: object, news: object) -> None:
    waiting[key] = news
    if len(waiting) > MAX_RAISED:
        del waiting[next(iter(waiting))]


def _seconds(ending: dict[str, Any]) -> float:
    for part in ending.get("startstops") or ():
        if part["action"] == "compute":
            return float(part["stop"] - part["start"])
    return 0
