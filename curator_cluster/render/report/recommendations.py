"""Recommends what to ask for next time: lines for the job file, each with its reason."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from curator_cluster import plan, text
from curator_cluster.jobdir.state import AttemptSnapshot, NodeSize
from curator_cluster.jobs.cost import Cost
from curator_cluster.protocol.reports import NoteKind

GIB = 2**30
BUSY_ENOUGH, BUSY_AIM = 0.5, 0.8
FILL_AIM = 0.7  # of a worker's limit. Dask pauses a worker at 0.8.
TIME_MARGIN = 1.25


@dataclass(frozen=True)
class Line:
    key: str  # as `submit --set` takes it, below its stage
    value: int | str
    reason: str
    stage: str = ""  # none: for all that share the allocation


def lines(cost: Cost, snapshot: AttemptSnapshot, *, has_succeeded: bool) -> list[Line]:
    """For one allocation. `cost` covers the attempts that together did its work, and `snapshot` is of the last."""
    if not snapshot.nodes or not cost.total.node_seconds:
        return []
    node = NodeSize.of(min(snapshot.nodes, key=lambda node: node.memory))
    nodes = _nodes(cost, len(snapshot.nodes))
    if len(cost.stages) > 1:
        sizes, workers_share = _for_each_stage(cost, snapshot)
    else:
        peak = max((peak for one in cost.total.nodes for peak in one.worker_peaks), default=0)
        sizes = _workers_and_memory(cost, snapshot, node, peak) if node.workers else _memory_of_ranks(cost, node)
        workers_share = _workers_share(sizes, node)
    shrinks_to = int(nodes.value) / len(snapshot.nodes) * workers_share
    if snapshot.platform != "slurm" and not snapshot.is_scheduler_only:  # a `slurm` section would send the job there
        sizes = [_as_resources(line) if line.key == "slurm.memory" else line for line in sizes]
    if snapshot.serves:
        return [nodes, *sizes]
    return [nodes, *sizes, _time(cost, snapshot, shrinks_to, has_succeeded)]


def _workers_share(sizes: Sequence[Line], node: NodeSize) -> float:
    """Of those that the node had."""
    return next((int(line.value) / node.workers for line in sizes if line.key == "cluster.workers"), 1)


def _for_each_stage(cost: Cost, snapshot: AttemptSnapshot) -> tuple[list[Line], float]:
    """Each stage's workers, and the memory of the one that needs most. Those of `cc.stage` are set in the script."""
    found, memories, share = [], [], 1.0
    for stage in sorted(cost.stages, key=lambda stage: stage.cost.worker_peak):
        if not (node := stage.smallest_node):
            continue
        own = _workers_and_memory(cost, snapshot, node, stage.cost.worker_peak) if node.workers else []
        *workers, memory = own or _memory_of_ranks(cost, node) or [Line("", "", "")]
        if stage.name and not stage.call:
            found += [dataclasses.replace(line, stage=stage.name) for line in workers]
            share = min(share, _workers_share(workers, node))
        title = stage.call or stage.name or "the first"
        memories += [dataclasses.replace(memory, reason=f"in stage {title}, {memory.reason}")] if memory.key else []
    return [*found, *sorted(memories, key=lambda line: int(str(line.value).removesuffix("GB")))[-1:]], share


def _nodes(cost: Cost, now: int) -> Line:
    share = cost.total.busy_share
    if share is None:
        return Line("num_nodes", now, "as now: with no cluster, the command decides how it uses them")
    busy = f"workers were {share:.0%} busy"
    if share >= BUSY_ENOUGH:
        more = ", so more nodes would probably finish sooner" if share >= BUSY_AIM else ""
        return Line("num_nodes", now, f"as now: {busy}{more}")
    fewer = max(1, math.ceil(now * share / BUSY_AIM))
    if fewer == now:
        return Line("num_nodes", now, f"as now: {busy}, but the work would not fit on fewer")
    return Line("num_nodes", fewer, f"{busy} on {now}, so {fewer} would do the work for less")


def _workers_and_memory(cost: Cost, snapshot: AttemptSnapshot, node: NodeSize, peak: int) -> list[Line]:
    if not peak:
        return []
    fills = (
        one.cost.worker_peak / one.smallest_node.memory_limit
        for one in cost.stages
        if one.smallest_node and one.smallest_node.memory_limit
    )
    is_fullest = not node.memory_limit or peak / node.memory_limit >= max(fills, default=0)
    if snapshot.count(NoteKind.MEMORY_KILL) and is_fullest:  # it wanted more than its peak shows
        need = 2 * max(peak, node.memory_limit)
        why = f"a worker was killed at its limit of {text.size(node.memory_limit)}, so each gets {text.size(need)}"
    else:
        need = max(int(peak / FILL_AIM), plan.MIN_WORKER_MEMORY)
        why = f"the fullest worker reached {text.size(peak)}, so each gets {text.size(need)}"

    found, workers = [], node.workers
    if node.device == "cpu":  # GPU workers are one for each GPU
        workers = max(1, min(workers, plan.left_on_rank_0(node.memory) // need))
        fit = f"{'as now: they' if workers == node.workers else 'only so many'} fit into the {text.size(node.memory)}"
        found.append(Line("cluster.workers", workers, f"{fit} that a node had"))
    if any(name == "memory-limit" and not origin.startswith("default") for name, _, origin in snapshot.settings or []):
        found.append(Line("cluster.memory_limit", f"{math.ceil(need / 2**20)}MiB", why))
    rest = max(one.peak_memory - sum(one.worker_peaks) for one in cost.total.nodes)
    least = math.ceil((workers * need + max(0, rest)) / GIB)
    enough = next(size for size in itertools.count(least) if plan.left_on_rank_0(size * GIB) >= workers * need)
    return [*found, Line("slurm.memory", f"{enough}GB", f"{why}; the rest is for the scheduler and the script")]


def _memory_of_ranks(cost: Cost, node: NodeSize) -> list[Line]:
    peak = max(one.peak_memory for one in cost.total.nodes)
    why = f"the fullest node was seen at {text.size(peak)} of its {text.size(node.memory)}"
    return [Line("slurm.memory", f"{math.ceil(peak / FILL_AIM / GIB)}GB", why)] if peak else []


def _as_resources(memory: Line) -> Line:
    return Line("resources.memory", f"{memory.value}+", memory.reason)


def _time(cost: Cost, snapshot: AttemptSnapshot, shrinks_to: float, has_succeeded: bool) -> Line:
    took = sum(max((node.seconds for node in bill.nodes), default=0) for bill in cost.bills.values())
    share = cost.total.busy_share or 0
    expected = took * (1 - share + share / shrinks_to)  # only the time in tasks grows
    why = f"it took {text.duration(took)}" + (f" in {len(cost.bills)} attempts" if len(cost.bills) > 1 else "")
    if not has_succeeded:
        work = snapshot.work
        part = work.done / (work.done + work.failed + snapshot.unfinished) if work and work.done else 0
        expected /= part or 0.5
        why += f" for {part:.0%} of its tasks" if part else " and did not finish, so this is a guess"
    if shrinks_to < 1:
        why += f", and would take about {text.duration(expected)} on fewer workers"
    minutes = 5 * math.ceil(expected * TIME_MARGIN / 300)
    return Line("slurm.time", f"{minutes}m", f"{why}; a quarter is added, and it is rounded up")
