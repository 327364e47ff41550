"""The CPUs and memory that this node was granted: the least of everything that limits it."""

from __future__ import annotations

import contextlib
import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from curator_cluster.machine.placement import Placement


@dataclass(frozen=True)
class Grant:
    cpus: int
    cpus_from: str
    memory: int
    memory_from: str


def granted(placement: Placement, root: Path = Path("/")) -> Grant:
    cpus = [(len(placement.cpu_set or allowed_cpus()), "CPU affinity")]
    memory = [(psutil.virtual_memory().total - _memory_of_devices(root), "the machine")]
    if placement.cpus:
        cpus.append((placement.cpus, placement.platform))
    if placement.memory:
        memory.append((placement.memory, placement.platform))
    if (limit := resource.getrlimit(resource.RLIMIT_RSS)[1]) > 0:  # Slurm sets it even with no variable
        memory.append((limit, "RLIMIT_RSS"))
    for group in _cgroups(root):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cpus.append((math.ceil(quota[0] / quota[1]), "cgroup"))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            memory += [(limit, "cgroup") for limit in _numbers(group / name)]
    return Grant(*min(cpus, key=lambda c: c[0]), *min(memory, key=lambda m: m[0]))


def allowed_cpus() -> frozenset[int]:
    if sys.platform == "linux":
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def raise_open_files() -> int:
    """Each worker costs its Nanny's process eight descriptors, and Slurm copies the login shell's limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, hard, 10240):  # macOS refuses more than the last, whatever its hard limit says
        if soft < wanted <= 65536:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft


def birth_of(pid: int) -> float | None:
    """A live process's start, in seconds from the machine's boot: setting the clock moves both."""
    with contextlib.suppress(psutil.Error, ValueError):
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    return None


def is_running(pid: int, birth: float | None) -> bool:
    """Compares the start time too, because the id may be another process's by now."""
    found = birth_of(pid)
    return found is not None and birth is not None and abs(found - birth) < 1


def _memory_of_devices(root: Path) -> int:
    """The kernel counts the GPUs of a GH200 or GB200 among its NUMA nodes, as nodes with no CPUs."""
    total = 0
    for node in root.glob("sys/devices/system/node/node[0-9]*"):
        with contextlib.suppress(OSError):
            if not (node / "cpulist").read_text().strip():
                total += 1024 * sum(map(int, re.findall(r"MemTotal: +(\d+) kB", (node / "meminfo").read_text())))
    return total


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, where Slurm puts its limits. Dask reads only the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and not {"cpu", "memory"} & set(controllers.split(",")):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / ancestor


def _numbers(*files: Path) -> list[int]:
    """The files' numbers; none if one is missing or says "no limit" (`max`, or -1)."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
