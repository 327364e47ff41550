"""The types of state.json, samples.jsonl and job.json."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypedDict

from curator_cluster.engines import registry
from curator_cluster.files import Json
from curator_cluster.jobdir.bill import Bill, BriefBill
from curator_cluster.protocol.reports import ClusterSample, NodeInfo, NoteKind, Usage
from curator_cluster.protocol.work import Shards, Work
from curator_cluster.records import OMIT_NONE, StringEnum


class Phase(StringEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"


@dataclass(frozen=True)
class Sample:
    time: float = 0
    usage: dict[str, Usage] = field(default_factory=dict)  # by rank
    dask: ClusterSample | None = None  # of either engine; the name is part of the stored format
    dask_age: float = 0  # seconds that the scheduler had been silent by then


@dataclass(frozen=True)
class NotebookInfo:
    host: str = ""
    port: int = 0
    node: str = ""
    proxied: bool = False  # the dashboard is served through it
    base_url: str = "/"
    secure: bool = False


@dataclass(frozen=True)
class NodeSize:
    device: str = "cpu"
    memory: int = 0
    workers: int = 0
    memory_limit: int = 0

    @classmethod
    def of(cls, node: NodeInfo) -> NodeSize:
        return cls(node.device, node.memory, node.workers, node.memory_limit)


@dataclass
class StageState:
    """The time of one set of workers. A stage of a job file has one, and one more for each call of `cc.stage`."""

    name: str = ""  # in the job file, if that has stages
    call: str = ""  # the name that `cc.stage` was given
    workers: str = ""  # as in "8 GPU workers"
    cost: BriefBill = field(default_factory=BriefBill)
    smallest_node: NodeSize | None = field(default=None, metadata=OMIT_NONE)
    # The first one of a job file's stage has these for all of it.
    has_succeeded: bool = False
    work: Work | None = field(default=None, metadata=OMIT_NONE)  # once the next stage has begun


@dataclass
class SizeState:
    """How the job is growing or shrinking."""

    target: int | None = None  # from `scale`, until it is reached; with worker jobs, for good
    least: int | None = None  # these three while it sizes itself
    most: int | None = None
    release_idle: float | None = None
    queued: list[str] = field(default_factory=list)  # the Slurm jobs of the nodes that it has asked for
    reasons: dict[str, str] = field(default_factory=dict)  # why Slurm has not started them, by their ids
    arriving: list[str] = field(default_factory=list)  # names of nodes
    leaving: list[str] = field(default_factory=list)
    refusal: str = ""  # Slurm's answer to the last request, if that failed


@dataclass
class AttemptSnapshot:
    """The job's state, as rank 0 last wrote it. With no `phase`, there is none yet."""

    job_id: str = ""
    attempt: str = ""
    aliases: list[str] = field(default_factory=list)
    platform: str = ""
    size: int = 0
    version: str = ""
    host: str = ""
    mode: str = "dask"
    engine: str = "dask"
    serves: bool = False
    is_scheduler_only: bool = False  # rank 0 has no workers, so it is among neither the nodes nor their bills
    profiles_dir: str = ""  # these three are relative to the log directory
    scheduler_log: str = "scheduler.log"
    done_marker: str = "done.txt"
    deadline: int | None = None
    phase: Phase | None = None
    started: float | None = None
    timeline: list[tuple[float, str]] = field(default_factory=list)
    notes: list[tuple[float, str]] = field(default_factory=list)  # the last ones
    settings: list[tuple[str, str, str]] | None = field(default=None, metadata=OMIT_NONE)
    control: tuple[str, int] | None = field(default=None, metadata=OMIT_NONE)
    nodes: list[NodeInfo] | None = field(default=None, metadata=OMIT_NONE)
    scheduler: str | None = field(default=None, metadata=OMIT_NONE)
    dashboard: int | None = None
    driver_variables: dict[str, str] | None = field(default=None, metadata=OMIT_NONE)  # for Ray, on rank 0
    notebook: NotebookInfo | None = field(default=None, metadata=OMIT_NONE)
    waiting_for: list[str] = field(default_factory=list)
    lost: list[int] = field(default_factory=list)
    last_progress: float | None = None
    sample: Sample = field(default_factory=Sample)
    login: str | None = None
    user: str = ""
    note_counts: dict[str, int] | None = None  # of all notes, by kind
    cluster: str = ""  # these three are Slurm's, which forgets a job soon after its end
    array_size: int = 0
    outputs: list[str] = field(default_factory=list)
    work: Work | None = field(default=None, metadata=OMIT_NONE)
    unfinished: int = 0  # tasks that were still to do when the work stopped
    bill: Bill | None = field(default=None, metadata=OMIT_NONE)
    stages: list[StageState] = field(default_factory=list)
    shards: list[Shards] = field(default_factory=list)
    has_finished_stages: bool = False  # all those of its allocation
    left: list[NodeInfo] = field(default_factory=list)  # in good order. They are no longer among `nodes`.
    sizing: SizeState | None = field(default=None, metadata=OMIT_NONE)
    submitted: float | None = field(default=None, metadata=OMIT_NONE)  # as in job.json, for a job from `submit`
    updated: float | None = field(default=None, metadata=OMIT_NONE)

    @property
    def active_engine(self) -> registry.Engine | None:
        return registry.active(self.mode, self.engine)

    @property
    def works(self) -> list[Work]:
        """The task figures of each scheduler that the attempt has had."""
        return [work for work in (*(stage.work for stage in self.stages), self.work) if work]

    @property
    def all_nodes(self) -> list[NodeInfo]:
        """All nodes, with those that have left."""
        return sorted([*(self.nodes or []), *self.left], key=lambda node: node.rank)

    def count(self, kind: NoteKind) -> int:
        if self.note_counts is not None:
            return self.note_counts.get(kind, 0)
        # The first release kept only the sentences.
        words = {NoteKind.MEMORY_KILL: "passed its memory limit", NoteKind.NODE_LOST: "The job goes on with"}
        return sum(words[kind] in note for _, note in self.notes) if kind in words else 0


class SshHost(TypedDict):
    name: str
    ssh: list[str]  # the command that reaches it


class SkyResult(TypedDict):
    status: int
    stopped: bool
    billing: bool


class Process(TypedDict, total=False):
    pid: int
    pid_age: float  # seconds from the machine's boot to its start, because an id may be used again
    host: str


class Predecessor(TypedDict):
    name: str
    directory: str


class PlannedStage(TypedDict):
    name: str
    allocation: int | None  # counted from 0. None if --from or --to has left it out.


class JobRecord(Process, total=False):
    """job.json. The process at its top is one that outlives the submitter."""

    format: int
    submitted: float
    name: str
    platform: str
    id: str | None
    log_dir: str
    submitter: Process | None  # while it is still sending the job, or waiting to
    after: list[Predecessor]
    in_line_behind: list[str]  # the names of the jobs of its sweep that must end first
    is_deferred: bool  # the submitter is a process of ours, which waits for those jobs
    marker: Json  # of a job that was refused, or ran where no files are shared
    stages: list[PlannedStage]
    # Slurm:
    cluster: str | None
    done_marker: str  # relative to LOGDIR, if the job has one of its own
    script: str
    sent: float
    later: list[JobRecord]  # each allocation after the first, with its `id` and the three keys above
    behind: list[str]  # in one of those: the ids of all before it
    # SSH:
    hosts: list[SshHost]
    python: str
    directory: str
    # Vertex AI:
    project: str | None
    endpoint: str | None
    native: bool
    upload: str | None
    secrets_upload: str | None
    resource: str
    # SkyPilot:
    offset: int
    # The first release had its pollers write these here. Now each has a file of its own.
    log_since: str | None
    log_seen: dict[str, str]
    sky: SkyResult | None


def slurm_ids(record: JobRecord) -> list[str | None]:
    """The id of each allocation. Other platforms have one."""
    return [one.get("id") for one in (record, *record.get("later", []))]
