"""The reports of nodes and of the scheduler. They travel in messages, and are kept in state.json."""

from __future__ import annotations

from dataclasses import dataclass, field

from curator_cluster.records import OMIT_NONE, StringEnum


class NoteKind(StringEnum):
    INFO = "info"
    WARNING = "warning"
    NODE_LOST = "node_lost"
    MEMORY_KILL = "memory_kill"
    WORKER_CRASH = "worker_crash"
    TASK_ERROR = "task_error"  # the first of its kind
    STALL = "stall"


@dataclass
class GpuInfo:
    id: str = ""
    uuid: str = ""
    name: str = ""
    memory: int = 0
    pool: int = 0


@dataclass
class NodeInfo:
    name: str = ""
    rank: int = 0
    address: str = ""
    device: str = "cpu"
    cpus: int = 1
    memory: int = 0
    workers: int = 0
    memory_limit: int = 0
    scratch: str = ""
    gpu_ids: list[str] = field(default_factory=list)
    gpus: list[GpuInfo] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gpus_held: int | None = field(default=None, metadata=OMIT_NONE)  # and so paid for, used or not
    slurm_id: str | None = field(default=None, metadata=OMIT_NONE)  # of a joiner's own allocation
    # With a cluster:
    versions: dict[str, str] | None = field(default=None, metadata=OMIT_NONE)
    scratch_free: int | None = field(default=None, metadata=OMIT_NONE)
    threads: int | None = field(default=None, metadata=OMIT_NONE)  # of all its workers
    cudf_spill: bool | None = field(default=None, metadata=OMIT_NONE)  # None for CPU workers
    object_store: int | None = field(default=None, metadata=OMIT_NONE)  # only with Ray, whose `workers` are CPUs
    # With one command for each node or GPU:
    processes: int | None = field(default=None, metadata=OMIT_NONE)
    port: int | None = field(default=None, metadata=OMIT_NONE)  # MASTER_PORT, should rank 0 land here
    ranks: list[int] | None = field(default=None, metadata=OMIT_NONE)

    @property
    def runs_ray(self) -> bool:
        return self.object_store is not None


@dataclass
class Usage:
    cpus: float = 0
    memory: int = 0
    gpu_memory: int | None = field(default=None, metadata=OMIT_NONE)
    gpu_busy: int | None = field(default=None, metadata=OMIT_NONE)  # percent


@dataclass
class NodeSample:
    """One node's workers, as the scheduler sees them."""

    workers: int = 0
    memory: int = 0
    spilled: int = 0
    fullest: int | None = field(default=None, metadata=OMIT_NONE)  # percent of a worker's limit
    idle: float | None = field(default=None, metadata=OMIT_NONE)  # seconds with no task, and no part in a shuffle
    has_worked: bool = False
    has_results: bool = False


@dataclass
class RaySample:
    backlog: float = 0  # seconds for which work has been waiting without a break
    unmet: dict[str, float] = field(default_factory=dict)  # what a waiting task needs, though no node has that much
    memory_kills: dict[str, int] = field(default_factory=dict)  # of workers so far, by the node's name
    crashes: dict[str, int] = field(default_factory=dict)


@dataclass
class ClusterSample:
    """The cluster as its scheduler sees it. With Ray, a worker is a CPU, and no task is counted as done or erred."""

    closed: bool = False
    workers: int = 0
    paused: int = 0
    clients: int = 0
    memory_limit: int = 0
    spilled: int = 0
    seen: int = 0  # tasks that have ever been given to a worker; with Ray, not 0 once a driver has connected
    done: int = 0
    erred: int = 0
    running: int = 0
    waiting: int = 0
    nodes: dict[str, NodeSample] = field(default_factory=dict)  # by rank
    busy: bool = False  # by the scheduler's own account, which covers a graph that it is still unpacking
    queued: int = 0  # of those that wait, the ones that only lack a free thread
    ray: RaySample | None = field(default=None, metadata=OMIT_NONE)
