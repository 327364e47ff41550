"""Turns an allocation of machines into a Dask or RAPIDS cluster."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client

    from curator_cluster.api.job import Job, JobStatus, open_job, submit
    from curator_cluster.errors import Problem

__version__ = "0.1.0"
__all__ = ["Job", "JobStatus", "Problem", "__version__", "connect", "open_job", "submit"]


def __getattr__(name: str) -> object:
    """The API is imported at its first use, because every node imports this package and needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from curator_cluster.api import job

    return getattr(job, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def connect(job: str | os.PathLike[str] | None = None, *, timeout: float = 3600) -> Client:
    """Return a ready `distributed.Client` for a job.

    `job` is a job directory, a scheduler file or a job id. Left out, it is the job that this process
    runs in, else the newest one here. A job that is queued or starting is waited for, up to `timeout`
    seconds. One that has ended raises `curator_cluster.errors.Problem` with the reason.
    """
    from curator_cluster.api import client  # late, so that importing the package costs nothing

    return client.connect(None if job is None else os.fspath(job), timeout)
