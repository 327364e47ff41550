"""The Dask preload that runs first in every worker."""

from __future__ import annotations

import os

from distributed import Worker

from curator_cluster.workers import shield


def dask_setup(worker: Worker) -> None:
    shield()
    # Dask opens an HTTP port even with the dashboard off, and it would answer anyone on this node.
    worker.http_server.stop()
    worker.services.pop("dashboard", None)
    if os.environ.get("DEVICE") == "cpu":
        worker.metrics.pop("rmm", None)  # with rmm installed, each heartbeat would touch CUDA
