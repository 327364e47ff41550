"""Assigns the ranks in per-node and per-gpu mode, and makes each rank's variables."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.errors import BadInput

# With either of these, Lightning takes it that each GPU has its process already, and starts none.
SIGNS_OF_TORCHRUN = {"TORCHELASTIC_RUN_ID", "LOCAL_RANK"}


def assign(counts: Sequence[int], rank_map: Sequence[int] | int | None) -> list[list[int]]:
    """The ranks on each node, given how many processes each has."""
    world = sum(counts)
    order = list(range(world))
    if isinstance(rank_map, int):
        # Only random() is promised to repeat between Python versions; shuffle() is not.
        generator = random.Random(rank_map)
        order[1:] = sorted(order[1:], key=lambda _: generator.random())
    elif rank_map is not None:
        seen = Counter(rank_map)
        faults = {
            "missing": [rank for rank in order if rank not in seen],
            "repeated": sorted(rank for rank, times in seen.items() if times > 1),
            "out of range": sorted(rank for rank in seen if rank >= world),
        }
        if found := "; ".join(f"{kind}: {text.some(ranks)}" for kind, ranks in faults.items() if ranks):
            raise BadInput(f"rank_map must hold each rank from 0 to {world - 1} once, one per GPU ({found}).")
        order = list(rank_map)
    remaining = iter(order)
    return [[next(remaining) for _ in range(count)] for count in counts]


def variables(
    ranks: Sequence[Sequence[int]], addresses: Sequence[str], node: int, local: int, port: int, gpus: int
) -> dict[str, str]:
    """torchrun's and SkyPilot's variables for one process."""
    rank, world = ranks[node][local], sum(map(len, ranks))
    numbers = {
        "RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_RANK": local,
        "LOCAL_WORLD_SIZE": len(ranks[node]),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": len(ranks),
        "NODE_RANK": node,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world,
        "ROLE_NAME": "default",
        "MASTER_ADDR": addresses[master(ranks)],
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "SKYPILOT_NODE_RANK": node,
        "SKYPILOT_NUM_NODES": len(ranks),
        "SKYPILOT_NODE_IPS": "\n".join(addresses),
        "SKYPILOT_NUM_GPUS_PER_NODE": gpus,
    }
    return {name: str(value) for name, value in numbers.items()}


def master(ranks: Sequence[Sequence[int]]) -> int:
    """The node that holds rank 0."""
    return next(node for node, held in enumerate(ranks) if 0 in held)
