"""Samples the CPU and memory that this node's processes use, for `status` and the report."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

import psutil

from curator_cluster.errors import Problem
from curator_cluster.machine import gpus
from curator_cluster.node.processes import descendants
from curator_cluster.protocol.reports import Usage


class Meter:
    def __init__(self) -> None:
        self._when = time.monotonic()
        self._seconds: dict[int, float] = {}

    def read(self, gpu_ids: Sequence[str]) -> Usage:
        """CPUs kept busy since the last reading, and resident memory, in which shared pages count again."""
        seconds, memory = {}, 0
        for process in descendants():
            with contextlib.suppress(psutil.Error):
                seconds[process.pid] = sum(process.cpu_times()[:2])
                memory += process.memory_info().rss
        used = sum(max(0.0, total - self._seconds.get(pid, 0)) for pid, total in seconds.items())
        now = time.monotonic()
        cpus = round(used / max(now - self._when, 0.1), 2)
        self._when, self._seconds = now, seconds
        devices = []
        if gpu_ids and gpus.has_driver():
            with contextlib.suppress(Problem):
                devices = [gpus.inspect(device) for device in gpu_ids]
        busy = [gpu.busy for gpu in devices if gpu.busy is not None]
        return Usage(
            cpus,
            memory,
            gpu_memory=sum(gpu.total - gpu.free for gpu in devices) if devices and not devices[0].is_unified else None,
            gpu_busy=round(sum(busy) / len(busy)) if busy else None,
        )
