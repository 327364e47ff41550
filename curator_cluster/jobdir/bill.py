"""A job's bill: the resources that it has held and used, as counters that only grow."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace

from curator_cluster.protocol.reports import Usage
from curator_cluster.records import OMIT_NONE


@dataclass
class NodeBill:
    rank: int = 0
    name: str = ""
    seconds: float = 0  # that it was in the job
    cpus: int = 0
    gpus: int = 0
    threads: int = 0  # of its workers
    task_seconds: float = 0
    cpu_seconds: float = 0
    gpu_busy_seconds: float | None = None  # as a mean over its GPUs. None if they were never measured.
    peak_memory: int = 0  # of all its processes, in which shared pages count again
    worker_peaks: list[int] = field(default_factory=list)
    thread_seconds: float | None = field(default=None, metadata=OMIT_NONE)  # if `threads` has not always held

    @property
    def capacity(self) -> float:
        """The seconds of tasks that its workers could have run."""
        return self.seconds * self.threads if self.thread_seconds is None else self.thread_seconds

    def plus(self, later: NodeBill) -> NodeBill:
        gpu_busy = [seconds for seconds in (self.gpu_busy_seconds, later.gpu_busy_seconds) if seconds is not None]
        return replace(
            later,
            seconds=self.seconds + later.seconds,
            gpus=max(self.gpus, later.gpus),
            task_seconds=self.task_seconds + later.task_seconds,
            cpu_seconds=self.cpu_seconds + later.cpu_seconds,
            gpu_busy_seconds=sum(gpu_busy) if gpu_busy else None,
            peak_memory=max(self.peak_memory, later.peak_memory),
            worker_peaks=list(map(max, itertools.zip_longest(self.worker_peaks, later.worker_peaks, fillvalue=0))),
            thread_seconds=self.capacity + later.capacity,
        )

    def add(self, usage: Usage, seconds: float) -> None:
        """A reading, which stands for so many seconds."""
        self.cpu_seconds += usage.cpus * seconds
        self.peak_memory = max(self.peak_memory, usage.memory)
        if usage.gpu_busy is not None:
            self.gpu_busy_seconds = (self.gpu_busy_seconds or 0) + usage.gpu_busy / 100 * seconds


@dataclass
class BriefBill:
    """A bill without its nodes, as kept for each stage."""

    seconds: float = 0
    node_seconds: float = 0
    gpu_seconds: float = 0
    task_seconds: float = 0
    thread_seconds: float = 0
    worker_peak: int = 0
    shards_done: int = 0  # by `map_shards`, less those that it has skipped
    bytes_done: int = 0  # of their inputs

    def per_second(self, amount: int) -> float | None:
        return amount / self.seconds if self.shards_done and self.seconds else None

    @property
    def busy_share(self) -> float | None:
        return _share(self.task_seconds, self.thread_seconds)

    def plus(self, other: BriefBill) -> BriefBill:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return BriefBill(**{**sums, "worker_peak": max(self.worker_peak, other.worker_peak)})


@dataclass
class Bill:
    nodes: list[NodeBill] = field(default_factory=list)

    @property
    def node_seconds(self) -> float:
        return sum(node.seconds for node in self.nodes)

    @property
    def gpu_seconds(self) -> float:
        return sum(node.seconds * node.gpus for node in self.nodes)

    @property
    def task_seconds(self) -> float:
        return sum(node.task_seconds for node in self.nodes)

    @property
    def busy_share(self) -> float | None:
        """The time that tasks ran, over the time that the workers' threads could have run them."""
        return _share(self.task_seconds, sum(node.capacity for node in self.nodes))

    @property
    def cpu_share(self) -> float | None:
        return _share(
            sum(node.cpu_seconds for node in self.nodes), sum(node.seconds * node.cpus for node in self.nodes)
        )

    @property
    def gpu_share(self) -> float | None:
        measured = [node for node in self.nodes if node.gpu_busy_seconds is not None]
        busy = sum((node.gpu_busy_seconds or 0) * node.gpus for node in measured)
        return _share(busy, sum(node.seconds * node.gpus for node in measured))

    def in_brief(self) -> BriefBill:
        return BriefBill(
            seconds=max((node.seconds for node in self.nodes), default=0),
            node_seconds=self.node_seconds,
            gpu_seconds=self.gpu_seconds,
            task_seconds=self.task_seconds,
            thread_seconds=sum(node.capacity for node in self.nodes),
            worker_peak=max((peak for node in self.nodes for peak in node.worker_peaks), default=0),
        )


def _share(used: float, held: float) -> float | None:
    return min(1, used / held) if held else None
