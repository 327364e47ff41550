"""Turns an allocation of machines into a Dask, RAPIDS or Ray cluster."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client

    from curator_cluster.api.cluster import Cluster
    from curator_cluster.api.job import Job, JobStatus, open_job, report, submit
    from curator_cluster.api.jobqueue.cluster import SLURMCluster
    from curator_cluster.api.stage import stage
    from curator_cluster.errors import Problem
    from curator_cluster.shards.call import map_shards
    from curator_cluster.shards.result import FailedShard, PendingShard, ShardResult, ShardsFailed

__version__ = "0.3.0"
__all__ = [
    "Cluster",
    "FailedShard",
    "Job",
    "JobStatus",
    "PendingShard",
    "Problem",
    "SLURMCluster",
    "ShardResult",
    "ShardsFailed",
    "__version__",
    "connect",
    "map_shards",
    "open_job",
    "report",
    "stage",
    "submit",
]
_MODULES = {
    **dict.fromkeys(["Job", "JobStatus", "open_job", "report", "submit"], "api.job"),
    **dict.fromkeys(["FailedShard", "PendingShard", "ShardResult", "ShardsFailed"], "shards.result"),
    "map_shards": "shards.call",
    "Cluster": "api.cluster",
    "SLURMCluster": "api.jobqueue.cluster",
    "Problem": "errors",
    "stage": "api.stage",
}


def __getattr__(name: str) -> object:
    """The API is imported at its first use, because every node imports this package and needs none of it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def connect(job: str | os.PathLike[str] | None = None, *, timeout: float = 3600) -> Client:
    """Return a ready `distributed.Client` for a job.

    `job` is a job directory, a scheduler file or a job id. Left out, it is the job that this process
    runs in, else the newest one here. A job that is queued or starting is waited for, up to `timeout`
    seconds. One that has ended raises `curator_cluster.errors.Problem` with the reason.
    """
    from curator_cluster.api import connect  # late, so that importing the package costs nothing

    return connect.connect(None if job is None else os.fspath(job), timeout)
