"""Turns the arguments of `Cluster.scale` and `Cluster.adapt` into numbers of nodes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from curator_cluster import text
from curator_cluster.engines.dask.client import dask_values
from curator_cluster.errors import BadInput
from curator_cluster.protocol.messages import ScaleRequest
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import values

ENDINGS = {"workers": "", "nodes": "_nodes", "jobs": "_jobs", "cores": "_cores", "memory": "_memory"}  # of a bound
TIMES = ("release_idle", "interval", "wait_count", "target_duration")


def for_scale(node: NodeInfo, amounts: Mapping[str, Any]) -> int:
    """The fewest nodes like `node` that have all the amounts, which are given by their unit."""
    if not (needed := _in_nodes(node, amounts)):
        raise BadInput("scale() needs a size: give the number of workers, or nodes=N.")
    return math.ceil(max(needed.values()))


def for_adapt(node: NodeInfo, fewest: int, options: Mapping[str, Any]) -> ScaleRequest:
    """`fewest` is the number of nodes that the cluster always keeps."""
    known = {*TIMES, *(side + ending for side in ("minimum", "maximum") for ending in ENDINGS.values())}
    if unknown := [name for name in options if name not in known]:
        raise BadInput(f"adapt() has no argument {text.some(unknown)}: see help(curator_cluster.Cluster.adapt).")
    lower, upper = (
        _in_nodes(node, {unit: options.get(side + ending) for unit, ending in ENDINGS.items()})
        for side in ("minimum", "maximum")
    )
    least = max([fewest, *map(math.ceil, lower.values())])
    # As in dask-jobqueue, a part of a node counts as one for workers, and as none for cores or memory.
    rounded = [math.ceil(nodes) if unit == "workers" else math.floor(nodes) for unit, nodes in upper.items()]
    most = max(fewest, min(rounded, default=values.MAX_RANKS))
    if least > most or (not most and all(upper.values())):
        needs = f"its minimum needs {least}" if least else "a task needs one"
        raise BadInput(f"adapt()'s maximum allows {text.count(most, 'node')}, and {needs}: raise the maximum.")
    duration = options.get("target_duration")
    worth = None if duration is None else dask_values.seconds("target_duration", duration)
    return ScaleRequest(None if most else 0, least, most, _release_idle(options), worth)


def _release_idle(options: Mapping[str, Any]) -> float | None:
    idle, interval, count = options.get("release_idle"), options.get("interval"), options.get("wait_count")
    if idle is None and (interval is not None or count is not None):
        times = values.argument("wait_count", 3 if count is None else count, values.whole(0, 10**6))
        idle = dask_values.seconds("interval", interval or 1) * times
    return None if idle is None else values.argument("release_idle", idle, values.seconds(0))


def _in_nodes(node: NodeInfo, amounts: Mapping[str, Any]) -> dict[str, float]:
    """Each amount that is given, as a number of nodes that may have a fraction."""
    given = {unit: amount for unit, amount in amounts.items() if amount is not None}
    if isinstance(given.get("memory"), str):
        given["memory"] = values.argument("memory", given["memory"], dask_values.size)
    if bad := [one for one in given.values() if not (isinstance(one, numbers.Real) and float(one) >= 0)]:
        raise BadInput(f"{bad[0]!r:.80} is not a size: use a number, 0 or more.")
    if "memory" in given and not node.memory:
        raise BadInput("the memory of a node is not known until one has joined: give workers or nodes.")
    each = {"workers": node.workers, "cores": node.threads or node.cpus, "memory": node.memory}
    return {unit: min(amount / each.get(unit, 1), values.MAX_RANKS) for unit, amount in given.items()}
