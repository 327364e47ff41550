"""Speeds up Dask's comparison of each new worker's packages with all others', which takes a minute for 5,000.

It only asks which versions there are, so one worker of each kind gives the same warnings.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import distributed.versions
from distributed import Scheduler, SchedulerPlugin


class DistinctVersions(SchedulerPlugin):
    name = "curator-cluster-versions"

    def __init__(self) -> None:
        self._versions: dict[str, object] = {}  # both are by the versions' text
        self._workers: dict[str, set[str]] = defaultdict(set)

    def install(self, scheduler: Scheduler) -> None:
        compare = distributed.versions.error_message

        def error_message(own: object, workers: object, *args: Any, **kwargs: Any) -> Any:
            return compare(own, self._versions, *args, **kwargs)

        scheduler.add_plugin(self)
        distributed.versions.error_message = error_message

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        versions = scheduler.workers[worker].versions
        self._versions[kind := repr(versions)] = versions
        self._workers[kind].add(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        for kind, workers in list(self._workers.items()):
            workers.discard(worker)
            if not workers:
                del self._versions[kind], self._workers[kind]
