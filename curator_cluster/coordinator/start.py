"""What the nodes must agree on before anything starts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.control.messages import Note, Start, warning
from curator_cluster.control.reports import NodeInfo
from curator_cluster.errors import Problem
from curator_cluster.plan import ranks
from curator_cluster.settings import Settings


def decide(nodes: Sequence[NodeInfo], settings: Settings, scheduler: str, generation: int) -> Start:
    """Raises Problem if these nodes cannot work together."""
    if settings.mode == "dask":
        demand_same_versions(nodes)
        return Start(scheduler=scheduler, generation=generation)
    held = ranks.assign([node.processes or 0 for node in nodes], settings.rank_map)
    addresses, port = [node.address for node in nodes], nodes[ranks.master(held)].port or 0
    return Start(ranks=held, addresses=addresses, port=port, generation=generation)


def demand_same_versions(nodes: Sequence[NodeInfo]) -> None:
    """Pickles do not travel between versions, and the errors that follow name neither."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for node in nodes:
        groups[tuple((node.versions or {}).values())].append(node.name)
    if len(groups) > 1:
        rows = [(text.some(names), *versions) for versions, names in groups.items()]
        raise Problem(
            "the nodes differ in their Python or Dask version: run the same image or environment on all.",
            text.table([("nodes", *(nodes[0].versions or {})), *rows]),
        )


def mixed_devices(nodes: Sequence[NodeInfo]) -> Note | None:
    on_cpu = [node.name for node in nodes if node.device == "cpu"]
    if len(on_cpu) in (0, len(nodes)):
        return None
    cure = "set DEVICE to have one kind."
    return warning("mixed devices", f"{text.some(on_cpu)} started CPU workers beside other nodes' GPU workers: {cure}")
