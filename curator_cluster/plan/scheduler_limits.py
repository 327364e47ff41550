"""Warns of more workers than one scheduler can serve. docs/benchmarks.md#many-workers has the measurements."""

from __future__ import annotations

import math

from curator_cluster.machine.placement import Placement
from curator_cluster.settings import Settings

MAX_WORKERS = 2000
FILES_EACH = 4  # at most, of the scheduler's: a worker's two connections, its Nanny's, and one to the worker


def max_nodes(settings: Settings, placement: Placement) -> int:
    return max(placement.size, settings.max_nodes or 0)


def warnings(settings: Settings, placement: Placement, workers: int, open_files: int, on_gpu: bool) -> dict[str, str]:
    """Rank 0 gives them, as if every node had as many `workers` as it has."""
    if placement.rank:
        return {}
    nodes, found = max_nodes(settings, placement), {}
    in_words = f"{nodes * workers:,} workers ({nodes:,} nodes of {workers})" if nodes > 1 else f"{workers:,} workers"
    if nodes * workers > MAX_WORKERS and workers > 1 and not on_gpu:
        merged = math.ceil(workers / max(1, MAX_WORKERS // nodes))
        found["many workers"] = (
            f"{in_words} are more than one scheduler serves well, which is about {MAX_WORKERS:,}: start fewer and "
            f"larger ones, as with --workers {workers // merged} --threads {settings.threads * merged}."
        )
    if (needed := FILES_EACH * nodes * workers) > open_files:
        found["open files"] = (
            f"the scheduler may open {open_files:,} files on {placement.name}, and {in_words} can take {needed:,}: "
            "have the site raise `ulimit -Hn`, or start fewer and larger workers."
        )
    return found
