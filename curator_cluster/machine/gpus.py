"""The GPUs granted to this node, read from the driver's NVML library. NVML makes no CUDA context."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from curator_cluster.errors import BadInput
from curator_cluster.settings.values import clean


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES has it: an index, or a GPU- or MIG- UUID
    uuid: str
    name: str
    total: int
    free: int
    busy: int | None  # percent
    cpus: tuple[int, ...]  # those nearest to it


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return library if library.nvmlInitWithFlags(0) == 0 else None


def look_for_driver_again() -> None:
    _nvml.cache_clear()


def has_driver() -> bool:
    return _nvml() is not None


def granted(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Ids of the visible devices. Unset means all and empty means none."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        count = ctypes.c_uint()
        _call("nvmlDeviceGetCount_v2", ctypes.byref(count))
        return tuple(str(index) for index in range(count.value))
    ids = []
    for entry in map(clean, clean(environ["CUDA_VISIBLE_DEVICES"]).split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break  # as CUDA does, at -1 or Slurm's NoDevFiles
        ids.append(entry)
    return tuple(ids)


def inspect(device: str) -> Gpu:
    """A MIG slice reports its own memory, not its parent's."""
    handle = ctypes.c_void_p()
    if device.isdecimal():
        found = _call("nvmlDeviceGetHandleByIndex_v2", ctypes.c_uint(int(device)), ctypes.byref(handle))
    else:
        found = _call("nvmlDeviceGetHandleByUUID", device.encode(), ctypes.byref(handle))
    if not found:
        raise BadInput(f"the NVIDIA driver has no GPU {device}: correct CUDA_VISIBLE_DEVICES.")
    name, uuid = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    memory, use, mask = (ctypes.c_ulonglong * 3)(), (ctypes.c_uint * 2)(), (ctypes.c_ulong * 32)()
    _call("nvmlDeviceGetName", handle, name, len(name))
    _call("nvmlDeviceGetUUID", handle, uuid, len(uuid))
    _call("nvmlDeviceGetMemoryInfo", handle, memory)
    _call("nvmlDeviceGetCpuAffinity", handle, len(mask), mask)
    busy = use[0] if _call("nvmlDeviceGetUtilizationRates", handle, use) else None
    nearest = sum(word << (64 * index) for index, word in enumerate(mask))
    cpus = tuple(cpu for cpu in range(nearest.bit_length()) if nearest >> cpu & 1)
    return Gpu(device, uuid.value.decode() or device, name.value.decode(), memory[0], memory[1], busy, cpus)


def _call(function: str, *arguments: object) -> bool:
    library = _nvml()
    return library is not None and hasattr(library, function) and getattr(library, function)(*arguments) == 0
