"""Tells the job around the script why `map_shards` has raised. The job itself sees only the script's exit code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from curator_cluster import files, masking
from curator_cluster.errors import Problem
from curator_cluster.settings.variables import SHARDS_ERROR
from curator_cluster.shards.result import ShardsFailed

LONGEST = 1000  # characters


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """The file holds only the error of the latest call, as the script has evidently caught any earlier one."""
    if SHARDS_ERROR not in os.environ:
        yield
        return
    path = Path(os.environ[SHARDS_ERROR])
    files.remove(path)
    try:
        yield
    except ShardsFailed:  # the job has been told of each failed shard
        raise
    except Problem as problem:
        with contextlib.suppress(OSError):
            path.write_text(masking.short(problem.outcome.reason, LONGEST), encoding="utf-8")
        raise
