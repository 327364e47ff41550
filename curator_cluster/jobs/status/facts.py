"""The types of a job's facts, and of the status that follows from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from curator_cluster.errors import Outcome
from curator_cluster.jobdir.attempts import AttemptFiles, Marker
from curator_cluster.jobdir.bill import BriefBill
from curator_cluster.jobdir.state import AttemptSnapshot, JobRecord
from curator_cluster.platforms.base import PlatformState, PlatformStatus
from curator_cluster.records import StringEnum


class Scope(StringEnum):
    """What has to end for the job to have ended."""

    SUBMITTED = "submitted"  # what `submit` sent, which runs one cluster and nothing else
    ALLOCATION = "allocation"  # a Slurm job of the user's own, which may run any number, and more between them
    CLUSTER = "cluster"  # the clusters alone: a plain `run`, one step, or an allocation as seen from inside it


@dataclass(frozen=True)
class Facts:
    now: float
    scope: Scope = Scope.CLUSTER
    platform: PlatformStatus = field(default_factory=lambda: PlatformStatus(PlatformState.ABSENT))
    attempts: Sequence[AttemptFiles] = ()  # oldest first
    alive: frozenset[str] = frozenset()  # attempts whose rank 0 has answered, or whose step Slurm lists
    gone: frozenset[str] = frozenset()  # those that are known to have no process left
    kept: Marker | None = None  # the verdict in job.json
    created: float = 0
    has_files: bool = True  # on a cloud, no attempt ever shows
    is_remote: bool = False  # so the files are only as new as our last fetch
    is_stop_requested: bool = False
    failed_predecessor: str = ""  # a job that this one waited for, and how it ended
    container_error: str = ""  # from its output, if it has ended with no attempt
    damage: Sequence[str] = ()
    # For those who act on the status, or show it:
    job_id: str = ""
    title: str = ""
    record: JobRecord = field(default_factory=JobRecord)
    cluster: str | None = None  # where Slurm has the job, if not in this machine's cluster
    outputs: Sequence[str] = ()


class JobState(StringEnum):
    """A job's state. Each compares equal to its name in lower case."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    STOPPING = "stopping"
    UNKNOWN = "unknown"  # its platform cannot be reached
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    KILLED = "killed"  # it ended with no marker

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class StageStatus:
    """How one stage of a job file stands."""

    name: str
    state: str
    """succeeded, waiting, not run or skipped (by --from or --to). The stage that the job has reached has its state."""
    exit_code: int | None = None
    job_id: str | None = None
    """The platform's id of its allocation."""
    workers: str = ""
    cost: BriefBill = field(default_factory=BriefBill)
    """Over all attempts."""


@dataclass(frozen=True, repr=False)
class JobStatus:
    """How a job, one of its attempts or one element of an array stands."""

    state: JobState
    """queued, starting, running, suspended, stopping or unknown; then succeeded, failed, interrupted or killed."""
    reason: str = ""
    """One sentence: the first cause of its end, or what it waits for."""
    outcome: Outcome | None = None
    has_ended: bool = False
    """Whether it has ended for good: nothing of it runs, and its platform will not run it again."""
    duration: float | None = None
    """The seconds that it has run, over all attempts."""
    time_left: float | None = None
    """The seconds until its time limit, if it has one."""
    finished: float | None = None
    attempts: Mapping[str, JobStatus] = field(default_factory=dict)
    """Each of its clusters, oldest first. On Slurm they are named JOB.RESTART.STEP."""
    elements: Mapping[str, JobStatus] = field(default_factory=dict)
    """Each element, if it is a Slurm array."""
    stages: Sequence[StageStatus] = ()
    """Each stage, if its job file has them."""
    allocations: Sequence[JobStatus] = ()  # if its stages take several
    files: AttemptFiles | None = None  # of the attempt that is live, else of the one that gave the verdict
    facts: Facts = field(default_factory=lambda: Facts(0))

    @property
    def exit_code(self) -> int | None:
        """None until there is a verdict. A job that was killed has 125."""
        return self.outcome.exit_code if self.outcome else None

    @property
    def detail(self) -> str:
        """A log's tail or a table, where the reason has one."""
        return self.outcome.detail if self.outcome else ""

    @property
    def parts(self) -> list[JobStatus]:
        """Itself, and an array's elements."""
        return [self, *self.elements.values()]

    @property
    def all_attempts(self) -> list[AttemptFiles]:
        """The files of each, those of an array's elements included."""
        return list({attempt.name: attempt for part in self.parts for attempt in part.facts.attempts}.values())

    @property
    def snapshot(self) -> AttemptSnapshot:
        return self.files.snapshot if self.files else AttemptSnapshot()

    def __str__(self) -> str:
        return f"{self.state}: {self.reason}" if self.reason else str(self.state)

    def __repr__(self) -> str:
        return f"JobStatus(state={self.state!r}, exit_code={self.exit_code}, reason={self.reason!r})"
