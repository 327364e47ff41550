"""Turns an allocation of machines into a Dask or RAPIDS cluster."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client

__version__ = "0.1.0"
__all__ = ["__version__", "connect"]


def connect(job: str | os.PathLike[str] | None = None, *, timeout: float = 3600) -> Client:
    """Return a ready `distributed.Client` for a job.

    `job` is a job directory, a scheduler file or a job id. Left out, it is the job that this process
    runs in, else the newest one here. A job that is queued or starting is waited for, up to `timeout`
    seconds. One that has ended raises `curator_cluster.errors.Problem` with the reason.
    """
    from curator_cluster.api import client  # late, so that importing the package costs nothing

    return client.connect(None if job is None else os.fspath(job), timeout)
