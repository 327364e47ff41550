"""The size of a Ray node: its object store, the memory of its tasks, and its ports."""

from __future__ import annotations

import shutil
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.errors import BadInput
from curator_cluster.settings import Settings
from curator_cluster.settings.values import Ports

SHARED_MEMORY = "/dev/shm"
STORE_SHARE, LARGEST_STORE, SMALLEST_STORE = 0.3, 200 * 10**9, 75 * 2**20  # all three are Ray's own
USABLE_SHARED_MEMORY = 0.9  # of what is free. PyTorch and NCCL need some too.
LITTLE_SHARED_MEMORY = 2**28  # as in a container with Docker's default. A larger store on disk serves better.
SERVER_PORTS = 16  # the head takes nine, and may find some in use
SPARE_WORKER_PORTS = 16  # for drivers, workers that spill, and actors that take no CPU


@dataclass(frozen=True)
class RayMemory:
    object_store: int
    is_store_on_disk: bool
    for_tasks: int  # the resource `memory`, by which Ray places the tasks that ask for some


def free_shared_memory() -> int | None:
    """None on a system with no such folder, where Ray keeps its store in a file."""
    try:
        return shutil.disk_usage(SHARED_MEMORY).free
    except OSError:
        return None


def memory(settings: Settings, share: int, free_shared: int | None, node: str) -> RayMemory:
    """`share` is the part of the grant that Ray may fill."""
    asked, usable = settings.object_store_memory, int((free_shared or 0) * USABLE_SHARED_MEMORY)
    if not asked:
        wanted = max(SMALLEST_STORE, min(int(share * STORE_SHARE), LARGEST_STORE))
        is_on_disk = usable < min(wanted, LITTLE_SHARED_MEMORY)
        store = wanted if is_on_disk else min(wanted, usable)
        return RayMemory(store, is_on_disk, max(0, share - store))
    store = asked.of(share)
    given = f"{settings.named('object_store_memory')}={asked}"
    if store < SMALLEST_STORE:
        raise BadInput(f"{given} is less than the {text.size(SMALLEST_STORE)} that Ray needs: raise it.")
    if store >= share:
        raise BadInput(f"{given} leaves the tasks none of the {text.size(share)} that Ray has on {node}: lower it.")
    if free_shared is not None and store > free_shared:
        raise BadInput(
            f"{given} is more than the {text.size(free_shared)} that {SHARED_MEMORY} has free on {node}: lower it, "
            "or give a container more with --shm-size."
        )
    return RayMemory(store, free_shared is None, share - store)


def check(settings: Settings, cpus: int, node: str) -> None:
    if taken := {"CPU", "GPU", "memory", "object_store_memory"} & {*(settings.resources or ())}:
        raise BadInput(f"{settings.named('resources')} names {min(taken)}, which Ray counts by itself: leave it out.")
    if settings.ports and len(settings.ports.all) < (needed := ports_needed(cpus)):
        raise BadInput(
            f"{settings.named('ports')}={settings.ports} has {len(settings.ports.all)} ports, but Ray needs {needed} "
            f"for {text.count(cpus, 'CPU')} on {node}: widen the range."
        )


def warnings(settings: Settings, planned: RayMemory, free_shared: int | None, node: str) -> dict[str, str]:
    found = {}
    if planned.is_store_on_disk and free_shared is not None:
        found["shared memory"] = (
            f"{SHARED_MEMORY} has only {text.size(free_shared)} free on {node}, so Ray's object store is a file in "
            "scratch, which is slower: free some, or give a container more with --shm-size."
        )
    if settings.protocol != "tls":
        found["protocol"] = (
            f"{settings.named('protocol')}={settings.protocol} sends Ray's token and your data over the network in "
            "the clear. Unset it to use TLS."
        )
    return found


def ports_needed(cpus: int) -> int:
    """A worker that waits for other tasks gives its CPU to a further worker."""
    return SERVER_PORTS + 2 * cpus + SPARE_WORKER_PORTS


def split_ports(ports: Ports, cpus: int) -> tuple[Ports, Ports]:
    """The range for Ray's servers, and that for its workers. What is spare lets several jobs share a node."""
    first_of_workers = ports.low + SERVER_PORTS + (len(ports.all) - ports_needed(cpus)) // 4
    return Ports(ports.low, first_of_workers - 1), Ports(first_of_workers, ports.high)
