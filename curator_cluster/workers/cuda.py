"""GPU workers: dask-cuda's own, with its known faults put right before they start."""

from __future__ import annotations

import functools
import os
import uuid
from typing import Any
from unittest import mock

import dask
import dask_cuda
import distributed.comm
from dask_cuda.plugins import CPUAffinity, RMMSetup
from distributed import Nanny, Worker, WorkerPlugin

from curator_cluster import text
from curator_cluster.errors import Problem
from curator_cluster.files import Json
from curator_cluster.machine import resources


def nannies(orders: Json, scheduler: str, options: Json) -> list[Nanny]:
    pools = orders["pools"]
    dask.config.set({"cudf-spill-warning": False})  # it asks for CUDF_SPILL everywhere, which we have set
    # The lookup raises TypeError for a UUID whose CPUs NVML does not know. Its result is replaced below.
    caller = getattr(dask_cuda, "worker_common", dask_cuda.cuda_worker)
    with mock.patch.object(caller, "get_cpu_affinity", lambda _: []):
        built: list[Nanny] = dask_cuda.CUDAWorker(
            scheduler,
            rmm_async=orders["rmm_async"],
            rmm_managed_memory=orders["rmm_managed_memory"],
            rmm_pool_size=pools[0]["size"] or None,
            device_memory_limit=pools[0]["gpu"]["total"],
            enable_cudf_spill=orders["cudf_spill"],  # left out, it would turn off what CUDF_SPILL turned on
            **options,
        ).nannies
    for nanny, pool in zip(built, pools, strict=True):
        _fit(nanny, pool, orders)
    return built


def _fit(nanny: Nanny, pool: Json, orders: Json) -> None:
    """dask-cuda gives worker i the CPUs and the spill limit of GPU 2i, and all workers one pool size."""
    gpu, arguments = pool["gpu"], nanny.worker_kwargs
    others = [other["gpu"]["uuid"] for other in orders["pools"] if other is not pool]
    title = f"GPU {gpu['id']} of {orders['node']}"
    plugins: list[WorkerPlugin] = [Context(title, others)]
    for plugin in arguments["plugins"]:
        if isinstance(plugin, CPUAffinity):
            plugin.cores = nearest_cpus(gpu["cpus"], resources.allowed_cpus(), len(orders["pools"]))
        elif isinstance(plugin, RMMSetup):
            plugin.initial_pool_size, plugin.maximum_pool_size = pool["size"] or None, pool["maximum"]
            plugin = Pool(plugin, title)
        plugins.append(plugin)
    arguments["plugins"] = plugins  # a list, so that the context is checked first
    if isinstance(arguments["data"], tuple):
        arguments["data"][1]["device_memory_limit"] = pool["spill_at"] or None


def nearest_cpus(near: list[int], allowed: frozenset[int], workers: int) -> list[int]:
    """Never beyond the grant; and all of it, where too little of it lies near the GPU."""
    both = allowed.intersection(near)
    return sorted(both if len(both) >= max(1, len(allowed) // workers) else allowed)


class Context(WorkerPlugin):
    """dask-cuda only logs a missing context, and that worker then takes tasks."""

    name = "curator-cluster-context"

    def __init__(self, title: str, others: list[str]) -> None:
        self.title, self.others = title, others

    def setup(self, worker: Worker) -> None:
        try:
            found = _own_device()
        except Exception as error:
            raise Problem(
                f"{self.title} gave no CUDA context ({str(error).strip()[:200]}): check that it is free, and that the "
                "NVIDIA driver is loaded and new enough for this CUDA."
            ) from None
        if found in self.others:
            raise Problem(
                f"the worker for {self.title} landed on {found}: something used CUDA while it was being "
                f"imported, or CUDA_DEVICE_ORDER={os.environ.get('CUDA_DEVICE_ORDER')} is not PCI_BUS_ID."
            )
        if worker.address.startswith("tls://"):
            _secure_explicit_comms(worker)


class Pool(WorkerPlugin):
    """RMM says "Maximum pool size exceeded" whatever the cause, and names no GPU."""

    name = "curator-cluster-pool"

    def __init__(self, setup: RMMSetup, title: str) -> None:
        self.rmm, self.title = setup, title

    def setup(self, worker: Worker) -> None:
        try:
            self.rmm.setup(worker)
        except MemoryError:
            raise Problem(
                f"{self.title} has no room for a pool of {text.size(self.rmm.initial_pool_size)}, so it is "
                "probably busy: end what is using it, or lower --rmm-pool-size."
            ) from None


def _own_device() -> str | None:
    """Make sure that the first visible GPU has a context here. Returns its UUID, if the driver tells."""
    from cuda.bindings import driver

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0] != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(result[0].name)
        return result[-1]

    checked(driver.cuInit(0))
    if not int(checked(driver.cuCtxGetCurrent())):
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
    status, identity = driver.cuDeviceGetUuid(checked(driver.cuCtxGetDevice()))
    return None if status else f"GPU-{uuid.UUID(bytes=identity.bytes)}"


def _secure_explicit_comms(worker: Worker) -> None:
    """NeMo Curator's fuzzy deduplication shuffles through these two, which dask-cuda calls with no TLS."""
    security, comm = worker.security, distributed.comm
    comm.listen = functools.partial(comm.listen, **security.get_listen_args("worker"))
    comm.connect = functools.partial(comm.connect, **security.get_connection_args("worker"))
