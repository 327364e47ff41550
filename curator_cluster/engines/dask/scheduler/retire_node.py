"""Retires a node's workers: their tasks finish, their results move, and they close.

Dask's `retire_workers` alone would cut the running tasks, restart a shuffle, and fill the other workers' disks.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Collection
from typing import Any

from distributed import Scheduler

from curator_cluster import pauses, text
from curator_cluster.engines.dask import patches
from curator_cluster.engines.dask.scheduler import describe
from curator_cluster.engines.dask.scheduler.pause_workers import ASK_TIMEOUT, FIRST_PAUSE, LONGEST_PAUSE
from curator_cluster.engines.dask.scheduler.task_monitor import TaskMonitor
from curator_cluster.engines.dask.scheduler.task_states import is_tied, refund_retry, set_taking
from curator_cluster.engines.dask.scheduler.task_stats import PENDING, rank_of
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.engine_messages import RestartWorker, Retire, Retired, StayReason

FULL = 0.7  # of a worker's memory limit. From there on, Dask spills.
TIED_TIMEOUT = 3  # seconds for `map_shards` to take back a shard that it has just given to the node
HAND_OVER_STEP = 30
MAX_CUTS = 4  # of one task by the time limits of its nodes, at which it fails
TOO_LONG = f"it was still running at the time limit of {MAX_CUTS} jobs: ask for more time, or split the task"
STIMULUS = "curator-cluster-release"


class Stays(Exception):
    def __init__(self, reason: StayReason, why: str = "") -> None:
        self.reason, self.why = reason, why


def in_shuffles(scheduler: Scheduler) -> set[str]:
    """The workers whose end would restart a shuffle."""
    shuffles = getattr(scheduler.plugins.get("shuffle"), "active_shuffles", {}).values()
    return {address for shuffle in shuffles for address in shuffle.participating_workers}


class NodeRetirement:
    def __init__(self, scheduler: Scheduler, monitor: TaskMonitor, link: Link) -> None:
        self.scheduler, self.monitor, self.link = scheduler, monitor, link
        self._leaving: dict[int, asyncio.Future[None]] = {}
        self._at_time_limit: set[int] = set()
        self._cuts: Counter[object] = Counter()  # by a task's key
        self._handing_over = asyncio.Lock()  # or two nodes would count on the same room

    def begin(self, order: Retire) -> None:
        self._call_off(order.rank)
        if order.is_time_limit:
            self._at_time_limit.add(order.rank)
        self._leaving[order.rank] = asyncio.ensure_future(self._retire(order))

    def node_is_gone(self, rank: int) -> None:
        """Call it before its workers are removed. A task that is too long for any job would run again for ever."""
        self._call_off(rank)
        for worker in self._of(rank) if rank in self._at_time_limit else ():
            for ts in list(worker.processing):
                self._cuts[ts.key] += 1
                if self._cuts[ts.key] >= MAX_CUTS:
                    overdue = RestartWorker(worker.name, overdue=describe.key_in_short(ts.key), why=TOO_LONG)
                    self.monitor.fail_overdue(worker, overdue)
        self._at_time_limit.discard(rank)

    def _call_off(self, rank: int) -> None:
        if leaving := self._leaving.pop(rank, None):
            leaving.cancel()

    def _of(self, rank: int) -> list[Any]:
        return [worker for worker in self.scheduler.workers.values() if rank_of(worker.name) == str(rank)]

    async def _retire(self, order: Retire) -> None:
        answer = Retired(order.rank, StayReason.UNSUPPORTED, "its workers cannot be retired")
        with patches.LEAVING.tried(self.link.send):
            try:
                await asyncio.wait_for(self._leave(order), max(0, order.seconds))
                answer = Retired(order.rank)
            except Stays as stays:
                answer = Retired(order.rank, stays.reason, stays.why)
            except asyncio.TimeoutError:
                late = f"its tasks or shuffles have not ended within {text.duration(order.seconds)}"
                answer = Retired(order.rank, StayReason.TIMEOUT, late)
        if answer.stays and not order.is_forced:
            set_taking(self.scheduler, self._of(order.rank), is_taking=True)
        self.link.send(answer)

    async def _leave(self, order: Retire) -> None:
        waits, tied_since = pauses.growing(FIRST_PAUSE, LONGEST_PAUSE, 1.5), None
        refunded: set[Any] = set()
        while workers := self._of(order.rank):
            is_shuffling = not order.is_forced and self._is_shuffling(workers)
            if order.only_if_idle and (is_shuffling or self._is_at_work(workers)):
                raise Stays(StayReason.NEW_TASK)
            if not order.is_forced:
                self._check_may_leave(workers)
            set_taking(self.scheduler, workers, is_taking=is_shuffling)
            if order.is_forced:  # Slurm may kill it at any moment
                running = {ts for worker in workers for ts in worker.processing}
                refund_retry(running - refunded)
                refunded |= running
            is_drained = not is_shuffling and await self._are_drained(workers)
            if is_drained and not order.is_forced and (tied := self._tied_task()):
                tied_since = tied_since or time.monotonic()
                if time.monotonic() - tied_since > TIED_TIMEOUT:
                    raise Stays(StayReason.TIED_TASK, f"task {describe.key_in_short(tied.key)} can run nowhere else")
            elif order.is_forced and self._only_on(workers) and not self.scheduler.running.difference(workers):
                pass  # a node that can take the results may yet come
            elif is_drained or order.is_forced:
                if not order.is_forced:
                    await self._check_query_engine(workers)
                await self.monitor.refresh(workers if is_drained else [])  # their last account, for the bill
                await self._hand_over(workers, order)
                is_clear = order.is_forced or not (self._is_shuffling(workers) or self._only_on(workers))
                if is_drained and is_clear and not self._is_at_work(workers):
                    await asyncio.shield(asyncio.gather(*map(self._remove, workers)))
                    continue
            await asyncio.sleep(next(waits))

    async def _remove(self, worker: Any) -> None:
        await self.scheduler.remove_worker(worker.address, stimulus_id=STIMULUS, expected=True)

    def _is_shuffling(self, workers: Collection[Any]) -> bool:
        return not in_shuffles(self.scheduler).isdisjoint(worker.address for worker in workers)

    async def _are_drained(self, workers: Collection[Any]) -> bool:
        """The tasks that they were given, and have not started, go to other workers."""
        addresses = [worker.address for worker in workers if worker.processing]
        with contextlib.suppress(asyncio.TimeoutError):  # a task may hold the GIL
            asking = self.scheduler.broadcast(
                msg={"op": "curator_cluster_unstarted"}, workers=addresses, on_error="ignore"
            )
            answers = await asyncio.wait_for(asking, ASK_TIMEOUT)
            for worker in workers:
                unstarted = set(answers.get(worker.address, ()))
                for key in [ts.key for ts in worker.processing if ascii(ts.key) in unstarted]:
                    self.scheduler.stream_handlers["reschedule"](key=key, worker=worker.address, stimulus_id=STIMULUS)
        return not self._is_at_work(workers)

    def _is_at_work(self, workers: Collection[Any]) -> bool:
        return any(map(self.monitor.calls.is_at_work, workers))

    async def _check_query_engine(self, workers: Collection[Any]) -> None:
        """Each query of cudf-polars needs every worker that its engine began with."""
        if not self.monitor.calls.begun:
            return
        with contextlib.suppress(asyncio.TimeoutError):
            question, addresses = {"op": "curator_cluster_has_query_engine"}, [worker.address for worker in workers]
            asking = self.scheduler.broadcast(msg=question, workers=addresses, on_error="ignore")
            if any((await asyncio.wait_for(asking, ASK_TIMEOUT)).values()):
                raise Stays(StayReason.QUERY_ENGINE, "it is part of a DaskEngine of cudf-polars, which is still open")

    def _tied_task(self) -> Any:
        """A task that only the leaving workers may run, if there is one."""
        for ts in self.scheduler.tasks.values():
            is_due = ts.state in PENDING and not ts.processing_on
            if is_tied(ts) and is_due and not ts.loose_restrictions and self.scheduler.valid_workers(ts) == set():
                return ts
        return None

    def _only_on(self, workers: Collection[Any]) -> list[Any]:
        staying = self.scheduler.running.difference(workers)
        return [ts for ts in {ts for worker in workers for ts in worker.has_what} if ts.who_has.isdisjoint(staying)]

    def _check_may_leave(self, workers: Collection[Any]) -> None:
        if any(worker.actors for worker in workers):
            raise Stays(StayReason.ACTOR, "it holds an actor, which cannot be moved")
        results, others = self._only_on(workers), self.scheduler.running.difference(workers)
        size = sum(ts.get_nbytes() for ts in results)
        if not results or any(not other.memory_limit for other in others):
            return
        rooms = [max(0, FULL * other.memory_limit - max(other.memory.process, other.nbytes)) for other in others]
        if not others or size > sum(rooms) or max(ts.get_nbytes() for ts in results) > max(rooms):
            why = f"its results ({text.size(size)}) do not fit into the other nodes' free memory"
            raise Stays(StayReason.NO_ROOM, why)

    async def _hand_over(self, workers: Collection[Any], order: Retire) -> None:
        async with self._handing_over:
            if not order.is_forced:
                self._check_may_leave(workers)
            # Dask refuses a worker that holds an actor, and takes two copies on workers that both leave for safe.
            deadline = time.monotonic() + HAND_OVER_STEP
            while self._only_on(workers) and time.monotonic() < deadline:
                addresses = [worker.address for worker in workers if not worker.actors]
                with contextlib.suppress(asyncio.TimeoutError):
                    retiring = self.scheduler.retire_workers(addresses, remove=False, stimulus_id=STIMULUS)
                    if len(await asyncio.wait_for(retiring, HAND_OVER_STEP)) < len(workers):
                        return
                await asyncio.sleep(FIRST_PAUSE)
