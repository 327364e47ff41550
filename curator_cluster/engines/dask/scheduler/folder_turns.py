"""Orders the tasks of scripts in different folders, so that a task which waits for another is not starved.

A worker stays in a folder while one task of that folder runs, and hands back the tasks of other folders. Left alone,
Dask would send it the same ones again, and never the task that the running one waits for.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from distributed import Scheduler

from curator_cluster.engines.dask.worker.script_folders import FOLDER, WAIT_FOR_FOLDER

FIRST = -math.inf  # in place of the user's priority, which Dask keeps negated
MAX_SEARCHED = 100  # tasks at the head of the queue
STEERED = "curator_cluster_steered"  # an annotation: the task's restriction to some workers is ours


class FolderTurns:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._stock_reschedule = scheduler.stream_handlers["reschedule"]
        scheduler.stream_handlers["reschedule"] = self._reschedule

    def put_first(self, keys: Iterable[Any]) -> None:
        """For the new tasks that a running task has submitted."""
        for ts in (self.scheduler.tasks[key] for key in keys):
            if ts.state == "released" and ts.priority:
                ts.priority = (FIRST, *ts.priority[1:])

    def _reschedule(self, key: Any, worker: str | None = None, *, stimulus_id: str) -> None:
        ts = self.scheduler.tasks.get(key)
        ws = ts.processing_on if ts else None
        if ws and ws.address == worker and any(_folder(other) != _folder(ts) for other in ws.processing):
            self._make_way(ts)
            self._give_slot_to_queue(ts, ws, stimulus_id)
        self._stock_reschedule(key, worker, stimulus_id=stimulus_id)

    def _make_way(self, ts: Any) -> None:
        """It goes first on a worker that is in its folder. If there is none, it goes behind all other tasks."""
        is_restricted = ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions
        holders = {ws.address for ws in self.scheduler.running if _folder(ts) in _folders_held(ws)}
        if holders and (ts.loose_restrictions or not is_restricted):
            _steer(ts, holders)
            return
        if STEERED in (ts.annotations or {}):
            ts.worker_restrictions = None
        self.scheduler.generation += 1
        lowest = max(other.priority[0] for other in ts.processing_on.processing)
        ts.priority = (lowest, self.scheduler.generation, *ts.priority[2:])

    def _give_slot_to_queue(self, ts: Any, ws: Any, stimulus_id: str) -> None:
        """As when a task secedes. Else it would take its own slot again."""
        if ts not in ws.long_running:
            ws.add_to_long_running(ts)
        self.scheduler.check_idle_saturated(ws)
        self.scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)
        # Tasks that Dask never queues may fill all slots, so one that can run there is sent all the same.
        held = _folders_held(ws)
        nearest = list(self.scheduler.queued.peekn(MAX_SEARCHED)) if held else []
        if fitting := next((one for one in nearest if _folder(one) in held), None):
            _steer(fitting, {ws.address})
            self.scheduler.transitions({fitting.key: "released"}, stimulus_id)


def _steer(ts: Any, workers: set[str]) -> None:
    ts.worker_restrictions, ts.loose_restrictions = workers, True
    ts.annotations = {**(ts.annotations or {}), STEERED: True}
    ts.priority = (FIRST, *ts.priority[1:])


def _folder(ts: Any) -> str | None:
    return (ts.annotations or {}).get(FOLDER)


def _folders_held(ws: Any) -> set[str | None]:
    """A task that only waits for its folder counts as executing too, but not for long."""
    return {_folder(ts) for ts, seconds in ws.executing.items() if seconds > 2 * WAIT_FOR_FOLDER}
