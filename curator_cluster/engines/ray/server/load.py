"""Turns Ray's account of its resources into the sample that the coordinator's rules read. It imports no Ray.

The rules count in threads. Here a thread is a CPU, and any other resource counts as the same share of a node's CPUs:
a task that takes one of eight GPUs counts as an eighth of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from curator_cluster.protocol.reports import ClusterSample, NodeSample, RaySample

Resources = Mapping[str, float]
Requests = Sequence[tuple[Resources, int]]  # each with how many tasks or actors make it
ROUNDING = 1e-6
ON_EVERY_NODE = "node:__internal_implicit_resource_"  # each node has one of these, though it lists none


@dataclass(frozen=True)
class RayNode:
    rank: int
    total: Resources
    available: Resources
    idle: float | None  # seconds, by Ray's own account: it runs nothing, and holds no object

    @property
    def reserved(self) -> float:
        """In CPUs."""
        return self.in_cpus({name: amount - self.available.get(name, 0) for name, amount in self.total.items()})

    def in_cpus(self, request: Resources) -> float:
        shares = (amount / self.total[name] for name, amount in request.items() if _is_work(name) and amount > 0)
        return max(shares, default=0) * self.total.get("CPU", 0)

    def could_hold(self, request: Resources) -> bool:
        return all(amount <= self.total.get(name, name.startswith(ON_EVERY_NODE)) for name, amount in request.items())


def _is_work(resource: str) -> bool:
    """Objects are no work, a node's name only places a task, and a placement group has reserved the plain resource."""
    return resource != "object_store_memory" and not resource.startswith("node:") and "_group_" not in resource


def sample(nodes: Sequence[RayNode], waiting: Requests, requested: Requests) -> ClusterSample:
    """`requested` is what scripts have asked the cluster to have in all, as Ray Data does."""
    cpus, running = sum(node.total.get("CPU", 0) for node in nodes), _whole(sum(node.reserved for node in nodes))
    wanted, queued = _in_cpus(requested, nodes), _in_cpus(waiting, nodes)
    can_spare = cpus - max((node.total.get("CPU", 0) for node in nodes), default=0) >= wanted
    unmet = (request for request, _ in waiting if not any(node.could_hold(request) for node in nodes))
    return ClusterSample(
        workers=int(cpus),
        running=running,
        waiting=sum(count for _, count in waiting),
        queued=max(queued, wanted - running if wanted > cpus else 0),
        nodes={str(node.rank): _of_node(node, may_go=can_spare or not wanted) for node in nodes},
        ray=RaySample(unmet=dict(next((one for one in unmet if all("_group_" not in name for name in one)), {}))),
    )


def _of_node(node: RayNode, may_go: bool) -> NodeSample:
    stored = node.total.get("object_store_memory", 0) - node.available.get("object_store_memory", 0)
    return NodeSample(
        workers=int(node.total.get("CPU", 0)),
        memory=int(stored),
        idle=node.idle if may_go else None,
        has_worked=node.idle is None,
        has_results=stored > 0,
    )


def _in_cpus(requests: Requests, nodes: Iterable[RayNode]) -> int:
    """Of those that a further node could serve."""
    total = 0.0
    for request, count in requests:
        holder = next((node for node in nodes if node.could_hold(request)), None)
        if holder and not any(name.startswith("node:") for name in request):
            total += count * holder.in_cpus(request)
    return _whole(total)


def _whole(cpus: float) -> int:
    return math.ceil(cpus - ROUNDING)
