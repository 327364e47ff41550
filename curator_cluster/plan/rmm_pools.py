"""Computes each GPU worker's memory pool, in bytes.

dask-cuda takes every fraction of NVML device 0, visible or not, and of the parent of a MIG slice. So
fractions become bytes here, each of its own device, and dask-cuda never sees one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.machine.gpus import Gpu
from curator_cluster.settings import Settings

SHARE_OF_FREE = 0.85
SHARE_BESIDE_SCRIPT = 0.70  # the script's own context lands on rank 0's first GPU
SHARE_BEFORE_SPILL = 0.80


@dataclass(frozen=True)
class Pool:
    gpu: Gpu
    size: int  # 0: no pool
    maximum: int | None
    spill_at: int  # 0: never


def is_async(settings: Settings) -> bool:
    if settings.rmm_async and settings.rmm_managed_memory:
        raise BadInput("RMM cannot use --rmm-async and --rmm-managed-memory together: turn one off.")
    if settings.rmm_async is not None:
        return settings.rmm_async
    return settings.prefers_rmm_async and not settings.rmm_managed_memory


def size_pools(settings: Settings, gpus: Sequence[Gpu], node: str, leads: bool) -> tuple[Pool, ...]:
    if len({gpu.uuid for gpu in gpus}) < len(gpus):
        raise BadInput(f"CUDA_VISIBLE_DEVICES names a GPU of {node} twice: list each one once.")
    shares = [SHARE_BESIDE_SCRIPT if leads else SHARE_OF_FREE] + [SHARE_OF_FREE] * (len(gpus) - 1)
    return tuple(_pool(settings, gpu, share, node) for gpu, share in zip(gpus, shares, strict=True))


def _pool(settings: Settings, gpu: Gpu, share: float, node: str) -> Pool:
    asked, name = settings.rmm_pool_size, settings.named("rmm_pool_size")
    where = f"GPU {gpu.id} of {node}"
    maximum = settings.rmm_maximum_pool_size.of(gpu.total) if settings.rmm_maximum_pool_size else 0
    default = 0 if gpu.is_unified else min(int(gpu.free * share), maximum or gpu.free)  # a pool would starve the host
    size = asked.of(gpu.total) if asked else default
    if not settings.rmm_managed_memory:  # managed memory may exceed the GPU
        fitting = int(gpu.free * SHARE_OF_FREE)
        fits = f"{fitting // 2**30}GiB" if fitting >= 2**31 else f"{max(1, fitting // 2**20)}MiB"
        busy = gpu.free < gpu.total / 2
        if size > gpu.total or (size > gpu.free and not busy):
            raise BadInput(
                f"{name} asks for a pool of {text.size(size)}, but {where} has {text.size(gpu.total)} "
                f"({text.size(gpu.free)} free): use {fits}, or leave it unset."
            )
        if busy and (size > gpu.free or not asked):
            raise Problem(
                f"{where} is busy, with only {text.size(gpu.free)} of {text.size(gpu.total)} free: "
                f"end what is using it, or share it with {name}={fits}."
            )
    if maximum and size > maximum:
        raise BadInput(
            f"{name} ({text.size(size)}) is above {settings.named('rmm_maximum_pool_size')} "
            f"({text.size(maximum)}): lower the first or raise the second."
        )
    limit = settings.device_memory_limit
    spill_at = limit.of(gpu.total) if limit else int((maximum or gpu.total) * SHARE_BEFORE_SPILL)
    size, maximum = size // 256 * 256, maximum // 256 * 256  # RMM's alignment
    return Pool(gpu, size, maximum or None, 0 if gpu.is_unified else spill_at)


def warnings(settings: Settings, gpus: Sequence[Gpu], node: str, leads: bool) -> dict[str, str]:
    found = {}
    if leads and gpus[0].is_exclusive:
        found["exclusive mode"] = (
            f"GPU {gpus[0].id} of {node} is in exclusive-process mode, and a worker holds it. So cuDF will fail in "
            "the script and the scheduler, where dask-cuDF calls it too: keep cuDF inside tasks, as with map_shards, "
            "or start CUDA MPS (nvidia-cuda-mps-control -d) in `setup`."
        )
    if settings.device_memory_limit and gpus[0].is_unified:
        found["unified memory"] = (
            f"{settings.named('device_memory_limit')} is ignored, as the GPU of {node} shares the host's memory: "
            "--memory-limit covers both."
        )
    return found
