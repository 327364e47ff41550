"""Tracks the calls of `client.run`. They are work, though Dask counts them nowhere, and cudf-polars makes no other."""

from __future__ import annotations

import functools
import time
from collections import Counter
from typing import Any

from distributed import Scheduler

from curator_cluster.engines.dask.scheduler.task_stats import TaskStats

BRIEF = 1  # seconds. A shorter call, such as a look at the workers, does not end a node's idle time.
ANSWERING = 15  # seconds since its last heartbeat, within which a worker counts as well when a call begins


class RunCalls:
    def __init__(self, scheduler: Scheduler, stats: TaskStats) -> None:
        self.scheduler, self.stats = scheduler, stats
        self.begun = 0
        self.under_way: Counter[str] = Counter()  # by the worker's address
        self._silenced: Counter[str] = Counter()  # of those, the calls that found their worker well

    def install(self) -> None:
        broadcast = self.scheduler.handlers["broadcast"]

        @functools.wraps(broadcast)
        async def tracked(**request: Any) -> Any:
            if request["msg"].get("op") != "run" or request.get("nanny"):
                return await broadcast(**request)
            known, named, began = self.scheduler.workers, request.get("workers"), time.monotonic()
            called = Counter(known.keys() if named is None else known.keys() & set(named))
            well = Counter(address for address in called if time.time() - known[address].last_seen < ANSWERING)
            self.begun += 1
            self.under_way += called
            self._silenced += well
            try:
                return await broadcast(**request)
            finally:
                self.under_way -= called
                self._silenced -= well
                for address in called if time.monotonic() - began >= BRIEF else ():
                    self.stats.note_work(address)

        self.scheduler.handlers["broadcast"] = tracked

    def is_at_work(self, worker: Any) -> bool:
        """Whether the worker has a task or a call."""
        return bool(worker.processing) or worker.address in self.under_way

    def explains_silence(self, worker: Any) -> bool:
        """A call runs on the worker's event loop, so it holds up the heartbeats."""
        return worker.address in self._silenced and not worker.processing

    def prevent_restarts(self) -> None:
        """Dask would restart a worker whose call lasts longer than its worker-ttl. Call this each second."""
        for worker in filter(None, map(self.scheduler.workers.get, self._silenced)):
            if self.scheduler.worker_ttl and self.explains_silence(worker):
                worker.last_seen = max(worker.last_seen, time.time() - self.scheduler.worker_ttl / 2)
