"""GPU workers: dask-cuda's own, with its known faults put right before they start."""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
from typing import Any
from unittest import mock

import dask
import dask_cuda
import distributed.comm
from distributed import Nanny, Worker, WorkerPlugin

from curator_cluster import text
from curator_cluster.engines.dask import patches
from curator_cluster.engines.dask.worker.cudf_frames import ReadCudfFormat
from curator_cluster.errors import Problem
from curator_cluster.machine import resources
from curator_cluster.protocol.engine_messages import GpuSpec, WorkerSpec


def nannies(spec: WorkerSpec, scheduler: str, options: dict[str, Any], report: patches.Report) -> list[Nanny]:
    options = dict(options)
    our_plugins = options.pop("plugins")  # dask-cuda takes none
    dask.config.set({"cudf-spill-warning": False})  # it asks for CUDF_SPILL everywhere, which we have set
    with contextlib.ExitStack() as patched:
        caller = getattr(dask_cuda, "worker_common", dask_cuda.cuda_worker)
        # From 25.08 it asks NVML for the memory of a MIG slice's parent, which only an administrator may.
        has_memory = spec.gpus[0].memory is not None
        patched.enter_context(
            mock.patch.object(caller, "has_device_memory_resource", lambda *_: has_memory, create=True)
        )
        with patches.CPU_AFFINITY.tried(report):
            # The lookup raises TypeError for a UUID whose CPUs NVML does not know. Its result is replaced below.
            patched.enter_context(
                mock.patch.object(caller, "get_cpu_affinity", lambda _: sorted(resources.allowed_cpus()))
            )
        built: list[Nanny] = dask_cuda.CUDAWorker(
            scheduler,
            rmm_async=spec.rmm_async,
            rmm_managed_memory=spec.rmm_managed_memory,
            rmm_pool_size=spec.gpus[0].pool or None,
            device_memory_limit=spec.gpus[0].memory,
            enable_cudf_spill=spec.cudf_spill,  # left out, it would turn off what CUDF_SPILL turned on
            **options,
        ).nannies
    # dask-cuda gives worker i the CPUs and the spill limit of GPU 2i, and all workers one pool size.
    for nanny, gpu in zip(built, spec.gpus, strict=True):
        title = f"GPU {gpu.id} of {spec.server.node}"
        with patches.GPU_SIZES.required():
            arguments = nanny.worker_kwargs
            plugins = _with_own_sizes(arguments, gpu, title)
        with patches.CPU_AFFINITY.tried(report):
            affinity = _only(plugins, dask_cuda.plugins.CPUAffinity)
            _replace(affinity, cores=nearest_cpus(gpu.cpus, resources.allowed_cpus(), len(spec.gpus)))
        others = [other.uuid for other in spec.gpus if other is not gpu]
        arguments["plugins"] = [*our_plugins, Context(title, others), *plugins]  # a list: the context is checked first
        if spec.cudf_spill:  # dask-cuda then leaves cuDF's frames to cuDF
            arguments["plugins"].append(ReadCudfFormat())
        if spec.cudf_spill and spec.limits_cudf and gpu.spill_at:
            nanny.env["CUDF_SPILL_DEVICE_LIMIT"] = str(gpu.spill_at)
        if "port" in options:  # not as worker_port, of which dask-cuda gives each worker one fixed port
            arguments["port"] = options["port"]
    return built


def _with_own_sizes(arguments: dict[str, Any], gpu: GpuSpec, title: str) -> list[WorkerPlugin]:
    """Returns the worker's plugins."""
    setup = _only(arguments["plugins"], dask_cuda.plugins.RMMSetup)
    _replace(setup, initial_pool_size=gpu.pool or None, maximum_pool_size=gpu.maximum_pool)
    if isinstance(arguments["data"], tuple):  # a class that spills, and its arguments
        del arguments["data"][1]["device_memory_limit"]  # raises if it has another name by now
        arguments["data"][1]["device_memory_limit"] = gpu.spill_at or None
    return [Pool(setup, title) if plugin is setup else plugin for plugin in arguments["plugins"]]


def _only(plugins: list[WorkerPlugin], kind: type) -> WorkerPlugin:
    (plugin,) = [plugin for plugin in plugins if isinstance(plugin, kind)]
    return plugin


def _replace(plugin: WorkerPlugin, **fields: object) -> None:
    """Setting a field that it does not have would change nothing, and say nothing."""
    for name, value in fields.items():
        getattr(plugin, name)
        setattr(plugin, name, value)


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

    def __init__(self, setup: WorkerPlugin, title: str) -> None:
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
