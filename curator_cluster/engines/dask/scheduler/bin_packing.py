"""Keeps a few tasks on the first nodes. Dask would spread them, and one slow task would then hold a second node.

Where rank 0 runs only the scheduler, the newest node comes first, because it has the most time left.
"""

from __future__ import annotations

from typing import Any

from distributed import Scheduler

from curator_cluster.engines.dask.scheduler.task_states import is_tied
from curator_cluster.engines.dask.scheduler.task_stats import rank_of

# The bytes of a task's inputs that may have to travel for it, beyond those that Dask's own choice needs:
LARGEST_MOVE = 10 * 2**20
LARGEST_MOVE_ALONE = 256 * 2**20  # if no other task runs, so that the other nodes may go


class BinPacking:
    def __init__(self, scheduler: Scheduler, *, newest_first: bool) -> None:
        self.scheduler, self.newest_first = scheduler, newest_first
        self.is_on = self._is_patched = False

    def switch(self, *, is_on: bool) -> None:
        if is_on and not self._is_patched:
            self._patch()
        self.is_on = is_on

    def _patch(self) -> None:
        """Dask takes a task for "rootish" if it has few inputs and many tasks share its function, even ended ones."""
        scheduler = self.scheduler
        for_any, idle = scheduler.decide_worker_non_rootish, scheduler.idle
        for_rootish, with_free_slot = scheduler.decide_worker_rootish_queuing_enabled, scheduler.idle_task_count

        def decide_for_any(ts: Any) -> Any:
            chosen = for_any(ts)
            if not (self.is_on and chosen) or is_tied(ts):
                return chosen
            first, is_alone = self._first(idle.values(), chosen), len(idle) == len(scheduler.running)
            if first is chosen:
                return chosen
            is_alone = is_alone and not any(worker.processing for worker in idle.values())
            extra = _bytes_to_fetch(ts, first) - _bytes_to_fetch(ts, chosen)
            return first if extra <= (LARGEST_MOVE_ALONE if is_alone else LARGEST_MOVE) else chosen

        def decide_for_rootish() -> Any:
            chosen = for_rootish()
            is_wanted = self.is_on and chosen and len(scheduler.queued) <= 1  # with a queue, every thread has work
            return self._first(with_free_slot, chosen) if is_wanted else chosen

        scheduler.decide_worker_non_rootish = decide_for_any
        scheduler.decide_worker_rootish_queuing_enabled = decide_for_rootish
        self._is_patched = True

    def _first(self, workers: Any, chosen: Any) -> Any:
        """A worker with a free thread on the first node that has one, if that node comes before Dask's choice."""
        if not self.newest_first and self._place(chosen) == 0:
            return chosen
        free = (worker for worker in workers if len(worker.processing) < worker.nthreads)
        first = min(free, key=lambda worker: (self._place(worker), len(worker.processing)), default=chosen)
        return first if self._place(first) < self._place(chosen) else chosen

    def _place(self, worker: Any) -> int:
        """A worker that the user has added is never given back, so it comes as early as rank 0's."""
        rank = rank_of(worker.name)
        return (-int(rank) if self.newest_first else int(rank)) if rank.isdecimal() else 0


def _bytes_to_fetch(ts: Any, worker: Any) -> int:
    return sum(other.get_nbytes() for other in ts.dependencies if worker not in (other.who_has or ()))
