"""Judges the scheduler's samples: is the cluster stuck, or idle? Time is counted in ticks of a second."""

from __future__ import annotations

import time

from curator_cluster import text
from curator_cluster.errors import Outcome, cluster_failed
from curator_cluster.files import Json
from curator_cluster.settings import Settings

SCHEDULER_PATIENCE = 10  # times the stall timeout: a large graph can block the scheduler for minutes


class Health:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.sample: Json = {}
        self.last_progress: float | None = None
        self.idle = 0
        self._stalled = self._unheard = 0

    def sampled(self, sample: Json) -> None:
        before, self.sample, self._unheard = self.sample, sample, 0
        if sample["done"] != before.get("done", 0):
            self.last_progress, self._stalled, self.idle = time.time(), 0, 0
        if sample["spilled"] != before.get("spilled", 0):  # paused workers that still spill may recover
            self._stalled = 0

    def tick(self) -> Outcome | None:
        sample, limit = self.sample, self.settings.stall_timeout
        if not sample:
            return None
        self._unheard += 1
        pending = sample["waiting"] + sample["running"]
        self.idle = 0 if pending else self.idle + 1
        if sample["closed"]:
            return None
        if self._unheard > max(SCHEDULER_PATIENCE * limit, 10):
            return cluster_failed(
                f"the scheduler has not answered for {text.duration(self._unheard)}: submit smaller graphs, "
                f"or raise {self.settings.named('stall_timeout')}."
            )
        if self._unheard > 2:  # an old sample says nothing about now
            return None
        gone = not sample["workers"] and (pending or sample["clients"])
        paused = sample["workers"] and sample["paused"] == sample["workers"] and pending
        self._stalled = self._stalled + 1 if gone or paused else 0
        if self._stalled <= limit:
            return None
        waited = f"{text.duration(limit)} ({self.settings.named('stall_timeout')})"
        if gone:
            return cluster_failed(f"all workers have been gone for {waited}: see the worker logs for why.")
        return cluster_failed(
            f"all workers have been paused for {waited}, with their memory near its limit of "
            f"{text.size(sample['memory_limit'])}: use smaller partitions, fewer workers or more memory."
        )
