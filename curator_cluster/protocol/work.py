"""The scheduler's figures on the user's tasks. Every list here is bounded, however many tasks a job runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from curator_cluster import text
from curator_cluster.records import StringEnum

MAX_SLOWEST = 20  # tasks, of one attempt or of a whole job
MAX_FAILED_SHARDS = 20
MAX_COUNTERS = 50
SAMPLED_SHARDS = 16
SHARDS_TOPIC = "curator-cluster-shards"  # of Dask's events that hold a `Shards`


@dataclass
class TaskInfo:
    """One run of a task. All its text is printable and short."""

    key: str = ""
    kind: str = ""  # Dask's name for all tasks like it
    function: str = ""
    inputs: list[str] = field(default_factory=list)  # the files that it reads, or that its data came from
    arguments: str = ""
    node: str = ""
    worker: str = ""
    seconds: float = 0  # that it has run
    stack: list[str] = field(default_factory=list)  # outermost first, and only on request
    source: list[str] = field(default_factory=list)  # the line of each frame; empty where the code is not the user's

    @property
    def title(self) -> str:
        if self.inputs:
            return f"{self.function} on {text.some(self.inputs, 3)}"
        if self.arguments:
            return f"{self.function}({self.arguments})"
        return self.key if self.key.startswith(self.function) else f"{self.function} {self.key}"


@dataclass
class Kind:
    name: str = ""
    done: int = 0  # a task that must be computed again no longer counts
    failed: int = 0
    pending: int = 0  # waiting or running
    runs: int = 0
    seconds: float = 0  # of all runs
    longest: float = 0

    @property
    def total(self) -> int:
        return self.done + self.failed + self.pending


class Fate(StringEnum):
    RAISED = "raised"
    KILLED_WORKER = "killed_worker"  # it was running when its worker died
    GIVEN_UP = "given_up"  # too many workers died while it was theirs, but none was seen to run it


@dataclass
class Failure:
    task: TaskInfo = field(default_factory=TaskInfo)
    message: str = ""
    times: int = 1


@dataclass
class ErrorGroup:
    """The tasks of one function that failed in one way."""

    function: str = ""
    error: str = ""  # the exception's type, or what happened to the worker
    where: str = ""  # the innermost line of the user's own code, if there is one
    fate: Fate = Fate.RAISED
    count: int = 0
    examples: list[Failure] = field(default_factory=list)  # the first ones

    @property
    def name(self) -> tuple[str, str, str]:
        return self.function, self.error, self.where


class Trouble(StringEnum):
    PAUSED = "paused"  # by Dask, for its memory
    FROZEN = "frozen"  # the kernel does not run it
    SILENT = "silent"  # it runs, but does not answer


@dataclass
class TroubledWorker:
    name: str = ""
    node: str = ""
    trouble: Trouble = Trouble.SILENT
    memory: int = 0
    memory_limit: int = 0
    spilled: int = 0
    task: TaskInfo | None = None  # the oldest that it runs


@dataclass
class Unrunnable:
    """Tasks that ask for what no worker has."""

    task: TaskInfo = field(default_factory=TaskInfo)
    resources: dict[str, float] = field(default_factory=dict)
    workers: list[str] = field(default_factory=list)
    most_offered: dict[str, float] = field(default_factory=dict)  # of each of `resources`, by any one worker


@dataclass
class Work:
    kinds: list[Kind] = field(default_factory=list)
    threads: int = 0
    running: int = 0  # on a thread now. Dask's own count has those that wait on a worker too.
    oldest: list[TaskInfo] = field(default_factory=list)  # of those
    slowest: list[TaskInfo] = field(default_factory=list)  # of those that have finished
    errors: list[ErrorGroup] = field(default_factory=list)  # the group that grew last comes last
    troubled: list[TroubledWorker] = field(default_factory=list)
    unrunnable: Unrunnable | None = None
    full_disks: list[int] = field(default_factory=list)  # the ranks whose scratch disk has refused a write
    has_other_cluster: bool = False  # the command has made a Client for another scheduler

    @property
    def done(self) -> int:
        return sum(kind.done for kind in self.kinds)

    @property
    def failed(self) -> int:
        return sum(kind.failed for kind in self.kinds)

    @property
    def pending(self) -> int:
        return sum(kind.pending for kind in self.kinds)


@dataclass
class NodeLoad:
    """What one node's workers have done since they started."""

    task_seconds: float = 0
    worker_peaks: list[int] = field(default_factory=list)  # resident bytes, by the worker's index
    generation: int = 0


class ShardsState(StringEnum):
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"  # the call has raised
    OUT_OF_TIME = "out_of_time"
    INTERRUPTED = "interrupted"  # by SIGTERM
    ABANDONED = "abandoned"  # its client has gone without a word


@dataclass
class Shards:
    """What one call of `map_shards` reports."""

    function: str = ""
    output: str = ""
    total: int = 0
    done: int = 0  # in this call
    skipped: int = 0
    failed: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)  # the first inputs, each with its cause
    state: ShardsState = ShardsState.RUNNING
    took_warning: bool = False  # of the time limit, so the rest of the script knows nothing of it
    client: str = ""  # its id in Dask
    deferred: int = 0  # by `limit`
    compared: int = 0  # skipped, once the workers had found that only the input's time or place was new
    bytes_done: int = 0  # of the inputs that this call has finished or set aside
    bytes_left: int = 0
    counters: dict[str, float] = field(default_factory=dict)  # the first ones
    barred: list[str] = field(default_factory=list)  # the nodes and workers that fail what others finish
    stage: str = ""  # of the job file, which the coordinator adds
    sample: list[int] = field(default_factory=list)  # the least checksums of its shards' names, to tell calls apart

    @property
    def left(self) -> int:
        return self.total - self.done - self.skipped - self.failed - self.deferred


@dataclass
class TaskList:
    tasks: list[TaskInfo] = field(default_factory=list)  # oldest first
    running: int = 0  # of which `tasks` may be only the first
