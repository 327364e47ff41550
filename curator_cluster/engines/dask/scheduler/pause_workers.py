"""Pauses the workers for `cc.stage`: lets their running tasks finish, and counts the results that will be lost."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Collection, Iterator
from typing import Any

from distributed import Scheduler

from curator_cluster import pauses, records, text
from curator_cluster.engines.dask import cudf_spill, patches
from curator_cluster.engines.dask.scheduler import describe
from curator_cluster.engines.dask.scheduler.run_calls import RunCalls
from curator_cluster.engines.dask.scheduler.task_states import refund_retry, set_taking
from curator_cluster.engines.dask.scheduler.task_stats import rank_of
from curator_cluster.errors import Problem, cluster_failed
from curator_cluster.files import Json
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.engine_messages import PauseWorkers, StageAnswer, StageRequested, WorkersPaused

RELEASE_TIMEOUT = 1  # seconds. A future that the script has just dropped is released over another connection.
ASK_TIMEOUT = 10
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.5
STIMULUS = "curator-cluster-stage"


class WorkerPause:
    def __init__(self, scheduler: Scheduler, calls: RunCalls, link: Link) -> None:
        self.scheduler, self.calls, self.link = scheduler, calls, link
        self._answer: asyncio.Future[StageAnswer] | None = None
        self._draining: asyncio.Future[None] | None = None
        self._drained: list[Any] = []
        scheduler.handlers["curator_cluster_stage"] = self._request

    async def _request(self, name: str, settings: dict[str, str]) -> Json:
        """The coordinator's deadlines end the wait."""
        if self._answer:
            return _refusal("another call of stage() is under way: make one at a time.")
        self._answer = asyncio.get_running_loop().create_future()
        try:
            with patches.STAGES.required():
                if problem := await self._find_irreplaceable():
                    return _refusal(problem)
            os.environ.setdefault("RAPIDS_NO_INITIALIZE", "1")  # the graphs that we unpickle may now import cuDF
            self.link.send(StageRequested(name, settings))
            return records.to_json(await self._answer)
        except Problem as misfit:
            return _refusal(str(misfit))
        finally:
            self._answer = None

    def drain(self, order: PauseWorkers) -> None:
        self._draining = asyncio.ensure_future(self._drain(order))

    async def finish(self, answer: StageAnswer) -> None:
        if self._draining:
            self._draining.cancel()
        try:
            cudf_spill.follow(answer.cudf_spill)
            for worker in self._drained:
                if self.scheduler.workers.get(worker.address) is worker:  # it was killed, and Dask has yet to notice
                    await self.scheduler.remove_worker(worker.address, stimulus_id=STIMULUS, expected=True)
            self._drained = []
            set_taking(self.scheduler, self._ours(), is_taking=True)
        finally:
            if self._answer:
                self._answer.set_result(answer)

    def _ours(self) -> list[Any]:
        """A worker that the user has added stays."""
        return [worker for worker in self.scheduler.workers.values() if rank_of(worker.name).isdecimal()]

    async def _drain(self, order: PauseWorkers) -> None:
        try:
            with patches.STAGES.required():
                await self._wait_for_tasks()
                if problem := await self._find_irreplaceable():
                    raise Problem(problem)
                self._drained = self._ours()
                refund_retry(ts for worker in self._drained for ts in worker.processing)
                lost = list(_only_on(self._drained))
                self.link.send(WorkersPaused(order.generation, len(lost), sum(ts.get_nbytes() for ts in lost)))
        except Problem as problem:
            self.link.send(WorkersPaused(order.generation, problem=str(problem)))

    async def _wait_for_tasks(self) -> None:
        waits = pauses.growing(FIRST_PAUSE, LONGEST_PAUSE, 1.5)
        while True:
            workers = self._ours()
            # A task that has left its thread may be waiting for others, which must then be able to start.
            has_subtasks = any(worker.long_running for worker in workers)
            set_taking(self.scheduler, workers, is_taking=has_subtasks)
            if not has_subtasks and await self._are_drained(workers) and not self.calls.under_way:
                return
            await asyncio.sleep(next(waits))

    async def _are_drained(self, workers: Collection[Any]) -> bool:
        question, addresses = {"op": "curator_cluster_is_drained"}, [worker.address for worker in workers]
        try:  # a task may hold the GIL, or a node may be about to be lost
            asking = self.scheduler.broadcast(msg=question, workers=addresses, on_error="return")
            answers = await asyncio.wait_for(asking, ASK_TIMEOUT)
        except asyncio.TimeoutError:
            return False
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return all(answers.get(worker.address) is True for worker in self._ours())

    async def _find_irreplaceable(self) -> str:
        deadline = time.monotonic() + RELEASE_TIMEOUT
        while (found := _irreplaceable(self._ours())) and time.monotonic() < deadline:
            await asyncio.sleep(RELEASE_TIMEOUT / 10)
        if not found:
            return ""
        keys = text.some(sorted(describe.key_in_short(ts.key) for ts in found), 3)
        return (
            f"{text.count(len(found), 'result')} in the workers cannot be recomputed ({keys}), because each is "
            "scattered data or an actor, or depends on one: save what you need, delete those futures, and call "
            "stage() again."
        )


def _refusal(reason: str) -> Json:
    return records.to_json(StageAnswer(cluster_failed(reason)))


def _only_on(workers: Collection[Any]) -> Iterator[Any]:
    leaving = set(workers)
    return (ts for ts in {ts for worker in workers for ts in worker.has_what} if ts.who_has <= leaving)


def _irreplaceable(workers: Collection[Any]) -> list[Any]:
    """The tasks that cannot be run again, among the results that would be lost and their released inputs."""
    needed = list(_only_on(workers))
    seen = set(needed)
    for ts in needed:
        released = [other for other in ts.dependencies if other not in seen and not other.who_has]
        seen.update(released)
        needed += released
    return [ts for ts in needed if ts.run_spec is None or ts.actor or ts.has_lost_dependencies]
