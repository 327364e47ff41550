"""The GPUs granted to this node, read from the driver's NVML library. NVML makes no CUDA context."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from curator_cluster.errors import BadInput
from curator_cluster.settings.values import clean

# NVML's numbers.
SUCCESS, NOT_SUPPORTED, NO_SUCH_FUNCTION = 0, 3, 13
EXCLUSIVE_PROCESS = 3

MAX_PROCESSES = 256  # on one GPU


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES has it: an index, or a GPU- or MIG- UUID
    uuid: str
    name: str
    total: int
    free: int
    busy: int | None  # percent
    cpus: tuple[int, ...]  # those nearest to it
    is_unified: bool = False  # it has no memory of its own, as on a GB10, and both sizes are the machine's
    is_exclusive: bool = False  # only one process may use it


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return library if library.nvmlInitWithFlags(0) == SUCCESS else None


def look_for_driver_again() -> None:
    _nvml.cache_clear()


def has_driver() -> bool:
    return _nvml() is not None


def granted(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Ids of the visible devices. Unset means all and empty means none. Of a GPU that MIG splits, only slices work."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return tuple(one for index in range(_number("nvmlDeviceGetCount_v2") or 0) for one in _usable(str(index)))
    ids: list[str] = []
    for entry in map(clean, clean(environ["CUDA_VISIBLE_DEVICES"]).split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break  # as CUDA does, at -1 or Slurm's NoDevFiles
        ids += _usable(entry)[:1]  # CUDA takes the first slice too
    return tuple(ids)


def _usable(device: str) -> list[str]:
    """The device itself, or the UUIDs of those of its MIG slices that we may see."""
    handle, is_split = _handle(device), ctypes.c_uint()
    if handle and not device.startswith("MIG-"):
        _call("nvmlDeviceGetMigMode", handle, ctypes.byref(is_split), ctypes.byref(ctypes.c_uint()))
    if not is_split.value:
        return [device]
    slices = []
    for index in range(_number("nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        one = ctypes.c_void_p()
        if _call("nvmlDeviceGetMigDeviceHandleByIndex", handle, index, ctypes.byref(one)) == SUCCESS:
            slices.append(_text("nvmlDeviceGetUUID", one))
    return slices


def inspect(device: str) -> Gpu:
    """A MIG slice reports its own memory, not its parent's."""
    if not (handle := _handle(device)):
        raise BadInput(f"the NVIDIA driver has no GPU {device}: correct CUDA_VISIBLE_DEVICES.")
    memory, use, mask = (ctypes.c_ulonglong * 3)(), (ctypes.c_uint * 2)(), (ctypes.c_ulong * 32)()
    answer = _call("nvmlDeviceGetMemoryInfo", handle, memory)
    total, free = memory[0], memory[1]
    if answer == NOT_SUPPORTED:
        total = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    elif answer != SUCCESS:
        hint = "if MIG splits it, put a slice's UUID into CUDA_VISIBLE_DEVICES; otherwise see nvidia-smi"
        raise BadInput(f"the NVIDIA driver does not tell the memory of GPU {device} (NVML error {answer}): {hint}.")
    elif _number("nvmlDeviceGetNumaNodeId", handle) is not None and (held := _held_by_processes(handle)) is not None:
        free = max(free, total - held)  # on a GH200 or GB200 the kernel keeps the account, and counts cached files too
    _call("nvmlDeviceGetCpuAffinity", handle, len(mask), mask)
    nearest = sum(word << (64 * index) for index, word in enumerate(mask))
    return Gpu(
        id=device,
        uuid=_text("nvmlDeviceGetUUID", handle) or device,
        name=_text("nvmlDeviceGetName", handle),
        total=total,
        free=free,
        busy=use[0] if _call("nvmlDeviceGetUtilizationRates", handle, use) == SUCCESS else None,
        cpus=tuple(cpu for cpu in range(nearest.bit_length()) if nearest >> cpu & 1),
        is_unified=answer == NOT_SUPPORTED,
        is_exclusive=_number("nvmlDeviceGetComputeMode", handle) == EXCLUSIVE_PROCESS,
    )


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("memory", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2))


def _held_by_processes(handle: ctypes.c_void_p) -> int | None:
    processes = (_Process * MAX_PROCESSES)()
    count = ctypes.c_uint(MAX_PROCESSES)
    answer = _call("nvmlDeviceGetComputeRunningProcesses_v3", handle, ctypes.byref(count), processes)
    return sum(process.memory for process in processes[: count.value]) if answer == SUCCESS else None


def _handle(device: str) -> ctypes.c_void_p | None:
    handle = ctypes.c_void_p()
    if device.isdecimal():
        answer = _call("nvmlDeviceGetHandleByIndex_v2", ctypes.c_uint(int(device)), ctypes.byref(handle))
    else:
        answer = _call("nvmlDeviceGetHandleByUUID", device.encode(), ctypes.byref(handle))
    return handle if answer == SUCCESS else None


def _number(function: str, *arguments: object) -> int | None:
    number = ctypes.c_uint()
    return number.value if _call(function, *arguments, ctypes.byref(number)) == SUCCESS else None


def _text(function: str, handle: ctypes.c_void_p) -> str:
    buffer = ctypes.create_string_buffer(96)
    _call(function, handle, buffer, len(buffer))
    return buffer.value.decode()


def _call(function: str, *arguments: object) -> int:
    called = getattr(_nvml(), function, None)
    return called(*arguments) if called else NO_SUCH_FUNCTION
