"""`cpus` and `memory` as options of sbatch. Slurm grants no more than is asked for, so a floor needs whole nodes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from curator_cluster import text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobfile import JobFile, resources
from curator_cluster.jobfile.model import Amount
from curator_cluster.slurm import queue


def options(spec: JobFile, given: Collection[str], cluster: str | None) -> tuple[dict[str, str | None], list[str]]:
    """The options, and the hosts that are too small. `given` names the user's own options, which beat these."""
    cpus, memory = spec.option("slurm", "cpus", resources.cpus) or spec.cpus, _memory(spec)
    has_own_cpus = bool({"cpus-per-task", "cpus-per-gpu"} & {*given})
    takes_whole_nodes = (not cpus or cpus.or_more) and not has_own_cpus and "oversubscribe" not in given
    result: dict[str, str | None] = {"exclusive": None} if takes_whole_nodes else {}  # else one CPU on each node
    if cpus:
        is_floor = cpus.or_more and (takes_whole_nodes or has_own_cpus)
        result["mincpus" if is_floor else "cpus-per-task"] = str(math.ceil(cpus.number))
    has_own_memory = bool({"mem", "mem-per-cpu", "mem-per-gpu"} & {*given})
    if has_own_memory or not (memory or takes_whole_nodes):
        return result, []
    if not memory:
        return result | {"mem": "0"}, []  # all of it
    if memory.or_more and takes_whole_nodes and (too_small := _too_small(spec, memory, cluster)) is not None:
        return result | {"mem": "0"}, too_small
    return result | {"mem-per-cpu" if memory.per_cpu else "mem": f"{math.ceil(memory.number * 1024)}M"}, []


def warnings(spec: JobFile, asked: Mapping[str, str | None]) -> list[str]:
    memory = _memory(spec)
    if not memory or not memory.or_more or asked.get("mem") == "0":
        return []
    why = "`sinfo` does not say which nodes have that much" if "exclusive" in asked else "the job shares its nodes"
    return [f"the memory is a minimum, but Slurm is asked for exactly that much, as {why}."]


def _memory(spec: JobFile) -> Amount | None:
    return spec.option("slurm", "memory", resources.memory) or spec.memory


def _too_small(spec: JobFile, memory: Amount, cluster: str | None) -> list[str] | None:
    """sbatch has no floor for memory. None if Slurm does not say what its nodes have."""
    try:
        kinds = list(dict.fromkeys((kind.cpus, kind.mib, kind.hosts) for kind in queue.node_kinds(cluster)))
    except Problem:
        return None
    too_small = [hosts for cpus, mib, hosts in kinds if mib < memory.for_cpus(cpus) * 1024]
    if kinds and len(too_small) == len(kinds):
        cpus, mib, _ = max(kinds, key=lambda kind: kind[1] / memory.for_cpus(kind[0]))
        best = f"{text.size(mib * 2**20)} and {text.count(cpus, 'CPU')}"
        raise BadInput(
            f"{spec.path}: no node has the memory that it asks for, and the nearest has {best}: ask for less."
        )
    return too_small if kinds else None
