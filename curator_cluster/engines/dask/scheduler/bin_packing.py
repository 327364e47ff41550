"""Keeps a few tasks on the first nodes. Dask would spread them, and one slow task would then hold a second node."""

from __future__ import annotations

from typing import Any

from distributed import Scheduler

from curator_cluster.engines.dask.scheduler.task_states import is_tied
from curator_cluster.engines.dask.scheduler.task_stats import rank_of

LARGEST_MOVE = 10 * 2**20  # bytes of a task's inputs, above which it stays near them


class BinPacking:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.is_on = self._is_patched = False

    def switch(self, *, is_on: bool) -> None:
        if is_on and not self._is_patched:
            self._patch()
        self.is_on = is_on

    def _patch(self) -> None:
        decide, idle = self.scheduler.decide_worker_non_rootish, self.scheduler.idle

        def decide_worker(ts: Any) -> Any:
            chosen = decide(ts)
            if not (self.is_on and chosen and idle) or rank_of(chosen.name) == "0" or not _is_free_to_move(ts):
                return chosen
            free = (worker for worker in idle.values() if len(worker.processing) < worker.nthreads)
            first = min(free, key=_place, default=chosen)
            return first if _place(first) < _place(chosen) else chosen

        self.scheduler.decide_worker_non_rootish, self._is_patched = decide_worker, True


def _is_free_to_move(ts: Any) -> bool:
    return not is_tied(ts) and sum(other.get_nbytes() for other in ts.dependencies) <= LARGEST_MOVE


def _place(worker: Any) -> int:
    """A worker that the user has added is never given back, so it comes as early as rank 0's."""
    rank = rank_of(worker.name)
    return int(rank) if rank.isdecimal() else 0
