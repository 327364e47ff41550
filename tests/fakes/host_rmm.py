"""A worker preload that puts RMM's real pool on host memory, as no fake driver can carry CUDA's runtime.

FAKE_RMM_FULL names a GPU that turns out to have no room, though NVML said that it had.
"""

import ctypes
import mmap
import os

import rmm
from cuda.bindings import runtime

asked = {}
_blocks = {}


def _allocate(size, *stream):
    if os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0] == os.environ.get("FAKE_RMM_FULL"):
        raise MemoryError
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
