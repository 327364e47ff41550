"""The events that the coordinator's rules handle."""

from __future__ import annotations

from dataclasses import dataclass, field

from curator_cluster.coordinator.rules.membership import Tick
from curator_cluster.errors import Outcome
from curator_cluster.protocol.engine_messages import (
    ForCoordinator,
)
from curator_cluster.protocol.messages import (
    Hello,
    JoinRequest,
    RenewRequest,
    Report,
    Scaled,
    ScaleRequest,
)

# Further events are a `Hello` or a request on a new connection, a `Tick`, and what the scheduler has `ForCoordinator`.


@dataclass
class Received:
    node: int
    report: Report


@dataclass
class Disconnected:
    node: int


@dataclass
class NoteFound:
    """A node ended before it could join, and says so in the attempt's directory."""

    node: int
    outcome: Outcome | None  # None if only Slurm's epilog could say so
    container_error: str = ""  # from the job's output, in that case


@dataclass
class StagesRead:
    """The first stage of a job file may begin."""

    finished: set[str]  # by earlier attempts


@dataclass
class StopRequested:
    by: str


@dataclass
class VerdictFound:
    """Another node lost us and wrote the marker, as when rank 0 was frozen. The first verdict stays."""

    outcome: Outcome


@dataclass
class CommandStopped:
    """Rank 0's command no longer needs its cluster."""


@dataclass
class Finished:
    """All on rank 0 has stopped."""

    now: float = 0  # by the wall clock


@dataclass
class MarkerFailed:
    trouble: str


@dataclass
class DeadlineChecked:
    deadline: int | None  # None if the job has no limit any more


@dataclass
class Holding:
    """A job with no command holds its cluster from now on."""

    has_notebook: bool


@dataclass
class NotebookChecked:
    idle: float  # seconds


@dataclass
class ScaleSettled:
    """Slurm has answered all that followed from a `ScaleRequest`, or has had its time. A new `Scaled` follows."""

    answer: Scaled  # the first one


@dataclass
class NodeQueued:
    slurm_id: str  # empty if Slurm has refused
    refusal: str = ""
    may_pass: bool = False  # the refusal, with no change by the user


@dataclass
class QueueListed:
    states: dict[str, str] | None  # of the joiners' jobs, by id. None if Slurm did not answer.
    reasons: dict[str, str] = field(default_factory=dict)  # for which some are still queued
    never_starting: set[str] = field(default_factory=set)  # those whose reason cannot pass
    last_words: dict[str, str] = field(default_factory=dict)  # the end of the output of those that have ended


@dataclass
class NodesChecked:
    names: list[str] | None  # of the first allocation as it is now. None if Slurm did not answer.


@dataclass
class GivenBack:
    refusal: str = ""
    will_pass: bool = False  # Slurm is only busy, or out of reach
    batch_host: str = ""  # which Slurm never takes back


FromSlurm = NodeQueued | QueueListed | NodesChecked | GivenBack

Event = (
    Tick
    | FromSlurm
    | JoinRequest
    | ScaleRequest
    | RenewRequest
    | DeadlineChecked
    | Holding
    | NotebookChecked
    | ScaleSettled
    | Hello
    | ForCoordinator
    | StagesRead
    | Received
    | Disconnected
    | NoteFound
    | StopRequested
    | VerdictFound
    | CommandStopped
    | Finished
    | MarkerFailed
)
