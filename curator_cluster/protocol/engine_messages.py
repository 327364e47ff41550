"""The messages between a node's agent and its engine's processes, over a socket pair. The first is a spec."""

from __future__ import annotations

from dataclasses import dataclass, field

from curator_cluster.errors import Outcome
from curator_cluster.protocol.messages import Note
from curator_cluster.protocol.reports import ClusterSample
from curator_cluster.protocol.work import NodeLoad, Shards, TaskList, Work
from curator_cluster.records import StringEnum

# From the agent.


@dataclass
class ServerSpec:
    """What the scheduler and the workers share. It is the scheduler's whole spec."""

    node: str
    protocol: str
    import_paths: list[str]
    scratch: str
    ports: tuple[int, int] | None
    workers_per_cpu: float
    workers_in_all: int  # if the job had all the nodes that it may have, and each were like this one
    dashboard: bool
    serves_notebook: bool
    generation: int = 0
    is_scheduler_only: bool = False  # rank 0 has no workers, and stands outside the allocations


@dataclass
class GpuSpec:
    id: str
    uuid: str
    memory: int | None  # None if it shares the host's
    cpus: list[int]  # those nearest to it
    pool: int  # 0: none
    maximum_pool: int | None
    spill_at: int


@dataclass
class WorkerSpec:
    server: ServerSpec
    name: str  # of the workers, less their index
    semaphore_tag: str
    client_preloads: list[str]
    workers: int
    threads: int
    memory_limit: int
    fork: bool
    forks_scheduler: bool
    preload: list[str]
    warm_imports: list[str]
    gpus: list[GpuSpec]
    rmm_async: bool
    rmm_managed_memory: bool
    limits_cudf: bool  # the user has set `spill_at`, so cuDF does not wait until the GPU is full
    cudf_spill: bool
    resources: dict[str, float]
    log_level: str
    is_candidate: bool = False  # it is to replace other workers, so it checks all that it can before it is `Loaded`
    variables: dict[str, str] = field(default_factory=dict)  # for CPU workers, beyond those of the pool


@dataclass
class RaySpec:
    node: str
    name: str
    rank: int
    generation: int
    address: str
    ports: tuple[int, int] | None
    cpus: int
    gpus: int
    resources: dict[str, float]
    memory: int  # for tasks
    object_store: int
    is_store_on_disk: bool
    temporary: str  # for sockets and logs
    session: str  # the name of their folder in it
    spill: str


@dataclass
class StartScheduler:
    host: str


@dataclass
class StartWorkers:
    scheduler: str
    host: str
    spill: str
    gpus: list[GpuSpec] | None = None  # in place of the spec's, as they are now that the old workers are gone


@dataclass
class Greet:
    """Open the connections for client.run() while the script is still importing."""


@dataclass
class RemoveWorkers:
    """Dask would wait minutes for a lost node's workers before it gave their tasks to others."""

    rank: int


@dataclass
class Retire:
    """Let a node's tasks finish, move its results to the others, and close its workers. `Retired` follows."""

    rank: int
    seconds: float  # after which it stays
    is_forced: bool = False  # it cannot stay, so what can be saved is saved first
    only_if_idle: bool = False
    is_time_limit: bool = False  # its own, which the node that takes its place will have too


@dataclass
class BinPack:
    """Fill the first nodes before the last, so that those can be given back."""

    is_on: bool


@dataclass
class RestartWorker:
    """The worker's tasks run again elsewhere, and Dask does not count that as a death against them."""

    worker: str
    can_hand_over: bool = False  # it answers, so its results can move to other workers first
    overdue: str = ""  # the key of a task that fails instead
    why: str = ""  # the message of that task's TimeoutError


@dataclass
class ListTasks:
    number: int
    with_stacks: bool = False


@dataclass
class PauseWorkers:
    """Give the workers no more tasks, and wait for those that run."""

    generation: int


class Aftermath(StringEnum):
    """What a call of `cc.stage` that has failed leaves."""

    KEPT = "the old workers are as they were"
    RESTORED = "workers like the old ones have been started"


@dataclass
class StageAnswer:
    """The end of a call of `cc.stage`."""

    problem: Outcome | None = None
    aftermath: Aftermath | None = None
    warnings: list[str] = field(default_factory=list)
    cudf_spill: bool | None = None  # of the new workers, if they have GPUs


@dataclass
class Ending:
    """The workers are about to close. That is no news for the log, and no task may start or run again for it."""

    for_clients: str = ""  # why their tasks will not finish, if they are to be told


@dataclass
class Close:
    workers_timeout: float = 0  # for the scheduler: seconds in which the other nodes' workers may leave first
    keeps_pool: bool = False  # for the pool: only its workers close, and another spec follows


@dataclass
class CodePinned:
    """The answer to `PinCode`."""

    number: int
    has_changed: bool


SchedulerOrder = (
    CodePinned
    | Greet
    | RemoveWorkers
    | Retire
    | BinPack
    | RestartWorker
    | ListTasks
    | PauseWorkers
    | StageAnswer
    | Ending
    | Close
)

# From the processes.


@dataclass
class Forked:
    pid: int


@dataclass
class Loaded:
    """What only a process that has imported the engine knows: versions, and the user's configuration."""

    versions: dict[str, str]
    temporary_directory: str | None = None
    client_variables: dict[str, str] = field(default_factory=dict)


@dataclass
class SchedulerUp:
    id: str
    address: str
    dashboard: int | None = None  # its port
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class WorkersUp:
    generation: int = 0
    dashboard: int | None = None  # the port of Ray's, which starts after the head


@dataclass
class WorkersDown:
    generation: int = 0


@dataclass
class Sampled:
    sample: ClusterSample | None  # None: it answers, but cannot be read
    work: Work | None = None
    loads: dict[str, NodeLoad] = field(default_factory=dict)  # by rank
    generation: int = 0  # in which the scheduler started
    is_last: bool = False


@dataclass
class StageRequested:
    name: str
    settings: dict[str, str] = field(default_factory=dict)


@dataclass
class WorkersPaused:
    generation: int
    results: int = 0  # that only these workers have
    size: int = 0
    problem: str = ""


class StayReason(StringEnum):
    NEW_TASK = "new task"  # it was idle, and has been given one meanwhile
    NOT_IDLE = "not idle"  # by Ray's account
    ACTOR = "actor"
    QUERY_ENGINE = "query engine"
    NO_ROOM = "no room"
    TIED_TASK = "tied task"
    TIMEOUT = "timeout"
    UNSUPPORTED = "unsupported"


@dataclass
class Retired:
    rank: int
    stays: StayReason | None = None
    why: str = ""  # that reason in words


@dataclass
class Unreachable:
    """The scheduler cannot connect to this node's workers, so it could fetch none of their results."""

    rank: int
    address: str
    error: str
    has_reached_others: bool


@dataclass
class RayletDead:
    """Ray has given this node up, though its agent may live."""

    rank: int
    why: str  # in Ray's words
    generation: int = 0


@dataclass
class TasksListed:
    number: int  # that of the request
    found: TaskList


@dataclass
class PinCode:
    """A script has connected, whose modules lie in these folders."""

    number: int
    folders: list[str]
    takes_edits: bool  # it runs the live folder, and no other script is at work


@dataclass
class Failed:
    reason: str
    quote_log: bool = False


ForCoordinator = Sampled | Shards | StageRequested | WorkersPaused | Retired | Unreachable | RayletDead
ServiceReport = (
    Forked | Loaded | SchedulerUp | WorkersUp | WorkersDown | ForCoordinator | TasksListed | PinCode | Failed | Note
)
