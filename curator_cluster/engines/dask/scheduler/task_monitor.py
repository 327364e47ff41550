"""Collects the pools' reports of running tasks, and restarts a worker when the coordinator says so."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import pickle
import time
from collections.abc import Callable, Iterable
from typing import Any

from distributed import Scheduler, Status
from distributed.core import error_message

from curator_cluster import text
from curator_cluster.engines.dask.pool import stacks
from curator_cluster.engines.dask.pool.worker_monitor import NodeReport, Run
from curator_cluster.engines.dask.scheduler import describe
from curator_cluster.engines.dask.scheduler.client_scripts import ScriptFollower
from curator_cluster.engines.dask.scheduler.run_calls import RunCalls
from curator_cluster.engines.dask.scheduler.task_states import refund_retry
from curator_cluster.engines.dask.scheduler.task_stats import TaskStats, node_of, rank_of
from curator_cluster.engines.dask.worker.task_tracker import Raised
from curator_cluster.protocol.engine_messages import RestartWorker
from curator_cluster.protocol.work import NodeLoad, TaskInfo, TaskList, Trouble, TroubledWorker, Unrunnable, Work

MAX_OLDEST = 20
MAX_LISTED = 500
MAX_STACKS = 50
MAX_TROUBLED = 50
MAX_EXAMINED = 100  # of the tasks that have no worker
REPORTS_PER_SECOND = 50  # from all nodes together
LOOK_TIMEOUT = 2  # seconds
STACKS_TIMEOUT = 5
HAND_OVER_TIMEOUT = 20
KILL_TIMEOUT = 5
STIMULUS = "curator-cluster-restart"


class TaskMonitor:
    def __init__(
        self, scheduler: Scheduler, stats: TaskStats, scripts: ScriptFollower, on_news: Callable[[], None]
    ) -> None:
        self.scheduler, self.stats, self.scripts, self.on_news = scheduler, stats, scripts, on_news
        self.calls = RunCalls(scheduler, stats)
        self._node_reports: dict[str, NodeReport] = {}
        self._restarting: set[str] = set()
        self._has_other_cluster = False
        scheduler.handlers["curator_cluster_node_report"] = self._take_report
        scheduler.handlers["curator_cluster_other_cluster"] = self._note_other_cluster

    def _take_report(self, node_report: bytes) -> float:
        taken: NodeReport = pickle.loads(node_report)
        self._node_reports[taken.node] = taken
        for death in taken.deaths:
            self.stats.note_death(death)
        if taken.is_last:  # the next workers' first reading will replace it
            self.on_news()
        return len(self._node_reports) / REPORTS_PER_SECOND

    def _note_other_cluster(self) -> None:
        self._has_other_cluster = True

    def _worker(self, name: str) -> Any:
        return self.scheduler.workers.get(self.scheduler.aliases.get(name))

    def _runs(self) -> list[Run]:
        """Less those of a node that has been lost since its last reading."""
        return [
            run for node_report in self._node_reports.values() for run in node_report.runs if self._worker(run.worker)
        ]

    def _describe(self, run: Run) -> TaskInfo:
        return self.stats.describe(run.key, run.worker, run.seconds, run.input)

    # Each second

    def loads(self) -> dict[str, NodeLoad]:
        return {rank_of(f"{node}-0"): node_report.load for node, node_report in self._node_reports.items()}

    def work(self) -> Work:
        runs = self._runs()
        # A reading is a second old. The next task has probably taken the thread of one that has ended, so that counts.
        going_on = (run for run in runs if not self.stats.has_ended(run.key))
        return Work(
            kinds=self.stats.kinds(),
            threads=self.scheduler.total_nthreads,
            running=len(runs),
            oldest=[self._describe(run) for run in _oldest(going_on, MAX_OLDEST)],
            slowest=self.stats.slowest(),
            errors=self.stats.errors.all(),
            troubled=self._troubled(runs),
            unrunnable=self._unrunnable(),
            full_disks=sorted(self.stats.full_disks),
            has_other_cluster=self._has_other_cluster,
        )

    def is_silent(self, worker: Any) -> bool:
        return bool(time.time() - worker.last_seen > _longest_silence(len(self.scheduler.workers)))

    def _troubled(self, runs: list[Run]) -> list[TroubledWorker]:
        stopped = {name for node_report in self._node_reports.values() for name in node_report.stopped}
        blocked = {name for node_report in self._node_reports.values() for name in node_report.blocked}
        found: list[TroubledWorker] = []
        for worker in self.scheduler.workers.values():
            name, is_silent = str(worker.name), self.is_silent(worker)
            if name in stopped or (is_silent and name in blocked):
                trouble = Trouble.FROZEN
            elif is_silent and self.calls.explains_silence(worker):
                continue
            elif is_silent or worker.status == Status.paused:
                trouble = Trouble.SILENT if is_silent else Trouble.PAUSED
            else:
                continue
            if name not in self._restarting and len(found) < MAX_TROUBLED:
                own = [self._describe(run) for run in _oldest((run for run in runs if run.worker == name), 1)]
                memory = (worker.memory.process, worker.memory_limit or 0, worker.memory.spilled)
                found.append(TroubledWorker(name, node_of(name), trouble, *memory, own[0] if own else None))
        return found

    def _unrunnable(self) -> Unrunnable | None:
        workers, examined = list(self.scheduler.workers.values()), set()
        for ts in itertools.islice(self.scheduler.unrunnable, MAX_EXAMINED if workers else 0):
            resources = dict(ts.resource_restrictions or {})
            named = frozenset(ts.worker_restrictions or ()) | frozenset(ts.host_restrictions or ())
            if (wish := (tuple(resources.items()), named)) in examined:
                continue
            examined.add(wish)
            hosts = {self.scheduler.coerce_hostname(host) for host in ts.host_restrictions or ()}
            allowed = [one for one in workers if not named or {one.address, one.name} & named or one.host in hosts]
            if not any(all(one.resources.get(name, 0) >= need for name, need in resources.items()) for one in allowed):
                return Unrunnable(
                    self.stats.describe(ts.key, "", 0),
                    {text.short(str(name), 60): float(need) for name, need in resources.items()},
                    sorted(text.short(str(name), 100) for name in named)[:MAX_OLDEST],
                    {str(name): float(max(one.resources.get(name, 0) for one in workers)) for name in resources},
                )
        return None

    # On request

    async def refresh(self, workers: Iterable[Any]) -> None:
        """Get a reading from each of their nodes now."""
        one_of_each = {str(worker.name).rpartition("-")[0]: worker for worker in workers}
        ours = [worker for worker in one_of_each.values() if rank_of(worker.name).isdecimal()]
        looks = (self._ask_nanny(worker, "curator_cluster_look", LOOK_TIMEOUT) for worker in ours)
        self._node_reports.update(
            {node_report.node: node_report for node_report in await asyncio.gather(*looks) if node_report}
        )

    async def list_tasks(self, *, with_stacks: bool) -> TaskList:
        await self.refresh(self.scheduler.workers.values())
        runs = self._runs()
        listed = [(run, self._describe(run)) for run in _oldest(runs, MAX_LISTED)]

        async def add_stacks(name: str) -> None:
            dumped = await self._ask_nanny(self._worker(name), "curator_cluster_stacks", STACKS_TIMEOUT, worker=name)
            for run, task in listed[:MAX_STACKS]:
                if run.worker == name and dumped:
                    script = describe.script_of(self.scheduler.tasks.get(run.key)) or self.scripts.newest_file
                    frames = [stacks.in_words(frame, script) for frame in dumped.get(run.thread, [])]
                    task.stack, task.source = [place for place, _ in frames], [line for _, line in frames]

        if with_stacks:
            await asyncio.gather(*map(add_stacks, {run.worker for run, _ in listed[:MAX_STACKS]}))
        return TaskList([task for _, task in listed], len(runs))

    async def _ask_nanny(self, worker: Any, /, question: str, timeout: float, **arguments: object) -> Any:
        """None if it does not answer in time, or is not one of ours."""
        with contextlib.suppress(Exception):
            asking = getattr(self.scheduler.rpc(worker.nanny), question)(**arguments)
            return pickle.loads(await asyncio.wait_for(asking, timeout))
        return None

    async def restart(self, order: RestartWorker) -> None:
        """A thread cannot be stopped, so this is also how a task is ended."""
        worker = self._worker(order.worker)
        if not worker or (order.overdue and not self.fail_overdue(worker, order)) or order.worker in self._restarting:
            return
        self._restarting.add(order.worker)
        try:
            if order.can_hand_over:
                retiring = self.scheduler.retire_workers([worker.address], remove=False, stimulus_id=STIMULUS)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(retiring, HAND_OVER_TIMEOUT)
            refund_retry(worker.processing)
            await self._ask_nanny(worker, "curator_cluster_kill", KILL_TIMEOUT)
            if self._worker(order.worker) is worker:  # one that hangs in the kernel outlasts even SIGKILL
                await self.scheduler.remove_worker(worker.address, stimulus_id=STIMULUS, close=False)
        finally:
            self._restarting.discard(order.worker)

    def fail_overdue(self, worker: Any, order: RestartWorker) -> bool:
        """Returns whether the task was still running."""
        runs = [run for run in self._runs() if run.worker == order.worker]
        run = next((run for run in runs if describe.key_in_short(run.key) == order.overdue), None)
        ts = self.scheduler.tasks.get(run.key) if run else None
        if run and ts and ts.processing_on is worker:
            self.stats.expect(Raised(ascii(run.key), "TimeoutError", order.why))
            error = error_message(TimeoutError(f"{self._describe(run).title}: {order.why}"))
            ran = [{"action": "compute", "start": 0, "stop": run.seconds}]
            self.scheduler.handle_task_erred(
                run.key, STIMULUS, worker=worker.address, run_id=ts.run_id, startstops=ran, **error
            )
            return True
        return bool(run) and not (ts and ts.state == "memory")  # a cancelled task still holds its thread


def _oldest(runs: Iterable[Run], most: int) -> list[Run]:
    return heapq.nlargest(most, runs, key=lambda run: run.seconds)


def _longest_silence(workers: int) -> float:
    """Dask spaces a worker's heartbeats by 0.5 s, and by more than 1 s for each 200 workers."""
    return 3 * (1 + workers / 100)
