"""Advice from a job's figures, beyond the sizes in recommendations.py."""

from __future__ import annotations

from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.jobdir.bill import Bill
from curator_cluster.jobdir.state import AttemptSnapshot, Sample
from curator_cluster.protocol.reports import NoteKind

LONG_ENOUGH = 20  # seconds; a shorter job is mostly start-up, and its averages mean nothing


def advise(snapshot: AttemptSnapshot, samples: Sequence[Sample], bill: Bill) -> list[str]:
    nodes = {node.rank: node for node in snapshot.nodes or [] if node.memory_limit}
    dask = [sample.dask for sample in samples if sample.dask]
    fills = [
        (round(100 * peak / nodes[one.rank].memory_limit), one.rank)
        for one in bill.nodes
        for peak in one.worker_peaks
        if one.rank in nodes
    ]
    advice = []

    killed = snapshot.count(NoteKind.MEMORY_KILL)
    has_one_shape = len(snapshot.stages) <= 1  # else `nodes` describes only the last
    fullest, rank = max(fills * has_one_shape, default=(0, 0))
    hint = "Use smaller partitions, fewer workers on each node (--workers), or more memory."
    is_ray = bool(dask and dask[-1].ray)
    if killed and is_ray:
        advice.append(
            f"Ray killed {text.count(killed, 'worker')} for memory. Ask for more, or run fewer tasks at once."
        )
    elif killed:
        advice.append(f"Workers were restarted {text.count(killed, 'time')} for passing their memory limit. {hint}")
    elif fullest >= 80:
        limit = text.size(nodes[rank].memory_limit)
        advice.append(f"A worker on {nodes[rank].name} reached {fullest}% of its memory limit of {limit}. {hint}")
    if (spilled := max((sample.spilled for sample in dask), default=0)) > 2**28:
        advice.append(
            f"Up to {text.size(spilled)} was spilled to disk. More memory, or a faster --scratch-dir, would help."
        )
    with_cpu_workers = {node.rank for node in snapshot.nodes or [] if node.workers and node.device == "cpu"}
    unused = sum(one.gpus for one in bill.nodes if one.rank in with_cpu_workers and one.gpu_busy_seconds is None)
    if unused:
        advice.append(
            f"The job held {text.count(unused, 'GPU')} on nodes with CPU workers. "
            "Unless the tasks use them by themselves, ask for nodes with none."
        )
    if dask and not dask[-1].seen and snapshot.scheduler and not (snapshot.shards or snapshot.stages):
        finding, call = (
            ("No script connected", "ray.init()") if is_ray else ("The scheduler never ran a task", "Client()")
        )
        advice.append(f"{finding}. If the script made its own cluster, use {call} instead.")
    elif any(node.seconds >= LONG_ENOUGH and node.peak_memory for node in bill.nodes):
        gpus, cpus = bill.gpu_share, bill.cpu_share or 0
        if gpus is not None and gpus < 0.2:
            advice.append(
                f"The GPUs were mostly idle ({gpus:.0%} busy on average). Check that your model or frames are "
                "on the GPU, use larger batches or partitions, or ask for fewer GPUs."
            )
        elif gpus is None and cpus < 0.25 and not killed and fullest < 80:  # short of memory, fewer would not help
            waited = (bill.busy_share or 0) >= 0.5
            more = "--workers" if is_ray else "--threads"
            hint = f"The tasks mostly waited, so try more {more}." if waited else "Use more partitions, or fewer nodes."
            advice.append(f"The CPUs were mostly idle ({cpus:.0%} busy on average). {hint}")
    return advice
