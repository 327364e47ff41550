"""What a job's samples say that its owner should change."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.control.reports import NoteKind
from curator_cluster.jobdir.state import JobState, Sample

LONG_ENOUGH = 20  # seconds; a shorter job is mostly start-up, and its averages mean nothing


def advise(account: JobState, samples: Sequence[Sample]) -> list[str]:
    nodes = {str(node.rank): node for node in account.nodes or []}
    dask = [sample.dask for sample in samples if sample.dask]
    fills = [(seen.fullest or 0, rank) for sample in dask for rank, seen in sample.nodes.items() if rank in nodes]
    usage = [(nodes[rank], used) for sample in samples for rank, used in sample.usage.items() if rank in nodes]
    advice = []

    killed = account.count(NoteKind.MEMORY_KILL)
    fullest, rank = max(fills, default=(0, ""))
    cure = "Use smaller partitions, fewer workers on each node (--workers), or more memory."
    if killed:
        advice.append(f"Workers were restarted {text.count(killed, 'time')} for passing their memory limit. {cure}")
    elif fullest >= 80:
        limit = text.size(nodes[rank].memory_limit)
        advice.append(f"A worker on {nodes[rank].name} reached {fullest}% of its memory limit of {limit}. {cure}")
    if (spilled := max((sample.spilled for sample in dask), default=0)) > 2**28:
        advice.append(
            f"Up to {text.size(spilled)} was spilled to disk. More memory, or a faster --scratch-dir, would help."
        )
    if dask and not dask[-1].seen and account.scheduler:
        advice.append("The scheduler never ran a task. If the script made its own cluster, use Client() instead.")
    elif usage and samples[-1].time - samples[0].time >= LONG_ENOUGH:
        gpus = [used.gpu_busy for _, used in usage if used.gpu_busy is not None]
        cpus = statistics.mean(used.cpus / node.cpus for node, used in usage)
        if gpus and statistics.mean(gpus) < 20:
            advice.append(
                f"The GPUs were mostly idle ({statistics.mean(gpus):.0f}% busy on average). Check that the script "
                "uses cuDF, give it larger partitions, or ask for fewer GPUs."
            )
        elif not gpus and cpus < 0.25 and not killed and fullest < 80:  # short of memory, fewer nodes would not help
            advice.append(
                f"The CPUs were mostly idle ({cpus:.0%} busy on average). Use more partitions, or fewer nodes."
            )
    return advice
