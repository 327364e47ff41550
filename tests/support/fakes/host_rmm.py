"""A worker preload that puts RMM's real pool on host memory, as no fake driver can carry CUDA's runtime.

FAKE_RMM_FULL names a GPU that turns out to have no room, though NVML said that it had. With FAKE_GPUS_LEDGER, NVML
counts each pool as used, and one that does not fit into what is free fails.
"""

import ctypes
import mmap
import os
import pathlib

import rmm
from cuda.bindings import runtime

from curator_cluster.machine import gpus

asked = {}
_blocks = {}


def _allocate(size, *stream):
    gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
    if gpu == os.environ.get("FAKE_RMM_FULL"):
        raise MemoryError
    if ledger := os.environ.get("FAKE_GPUS_LEDGER"):
        if size > gpus.inspect(gpu).free:
            raise MemoryError
        pathlib.Path(ledger, f"{gpu}-{os.getpid()}-{size >> 20}").touch()
    block = mmap.mmap(-1, size)  # its pages cost nothing until they are touched
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    _blocks[address] = block
    return address


def _pool(initial_pool_size=None, maximum_pool_size=None, **options):
    asked.update(options, size=initial_pool_size, maximum=maximum_pool_size)
    host = rmm.mr.CallbackMemoryResource(_allocate, lambda *_: None)
    return rmm.mr.PoolMemoryResource(host, initial_pool_size or 256, maximum_pool_size)


def dask_setup(worker):
    runtime.cudaGetDevice = lambda: (runtime.cudaError_t.cudaSuccess, 0)
    runtime.cudaSetDevice = lambda _: (runtime.cudaError_t.cudaSuccess,)
    rmm.reinitialize = lambda **options: rmm.mr.set_current_device_resource(_pool(**options))
    rmm.mr.CudaAsyncMemoryResource = lambda **options: _pool(**options, asynchronous=True)
    worker.rmm_asked = asked
