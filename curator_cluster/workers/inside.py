"""The Dask preload that runs first in every worker."""

from __future__ import annotations

import os
from typing import Any

from distributed import Worker, WorkerPlugin

from curator_cluster.workers import set_title, shield, tuning

_preload_errors: list[Exception] = []


def dask_setup(worker: Worker) -> None:
    shield()
    set_title("dask-worker")
    tuning.shorten_closed_connections()
    # Dask opens an HTTP port even with the dashboard off, and it would answer anyone on this node.
    worker.http_server.stop()
    worker.services.pop("dashboard", None)
    if os.environ.get("DEVICE") == "cpu":
        worker.metrics.pop("rmm", None)  # with rmm installed, each heartbeat would touch CUDA
    for preload in worker.preloads:
        _keep_error(preload)


def _keep_error(preload: Any) -> None:
    start = preload.start

    async def starting() -> None:
        try:
            await start()
        except Exception as error:
            _preload_errors.append(error)
            raise

    preload.start = starting


class PreloadsSucceeded(WorkerPlugin):
    """Dask only logs a preload's failure, and the worker then takes tasks without what it was to set up."""

    name = "curator-cluster-preloads"

    def setup(self, worker: Worker) -> None:
        if _preload_errors:
            raise _preload_errors[0]
