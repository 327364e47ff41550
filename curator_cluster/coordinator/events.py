"""What the coordinator's rules are told, and what they ask for."""

from __future__ import annotations

from dataclasses import dataclass

from curator_cluster.control.membership import Tick
from curator_cluster.control.messages import (
    Admission,
    Hello,
    JoinRequest,
    Order,
    RenewRequest,
    Report,
    Scaled,
    ScaleRequest,
)
from curator_cluster.control.service_messages import (
    Drain,
    ForCoordinator,
    Forget,
    Pack,
    RestartWorker,
    Retire,
    StageAnswer,
)
from curator_cluster.errors import Outcome

SPARES = -1  # in place of a node: all further tasks on the nodes, which only wait for the end

# Events. So are a `Hello` or a request on a new connection, a `Tick`, and what the scheduler has `ForCoordinator`.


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


@dataclass
class MarkerFailed:
    trouble: str


@dataclass
class DeadlineChecked:
    deadline: int | None  # None if the job has no limit any more


@dataclass
class SiteChecked:
    can_shrink: bool
    batch_host: str = ""  # which Slurm never takes back


@dataclass
class NodeQueued:
    slurm_id: str  # empty if Slurm has refused
    refusal: str = ""


@dataclass
class QueueListed:
    states: dict[str, str] | None  # of the joiners' jobs, by id. None if Slurm did not answer.


@dataclass
class NodesChecked:
    names: list[str] | None  # of the first allocation as it is now. None if Slurm did not answer.


@dataclass
class GivenBack:
    node: int
    refusal: str = ""


FromSlurm = SiteChecked | NodeQueued | QueueListed | NodesChecked | GivenBack

Event = (
    Tick
    | FromSlurm
    | JoinRequest
    | ScaleRequest
    | RenewRequest
    | DeadlineChecked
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

# Actions.


@dataclass
class Accept:
    """The connection that said hello is this node's from now on."""

    node: int


@dataclass
class Refuse:
    outcome: Outcome


@dataclass
class Send:
    node: int
    order: Order


@dataclass
class Say:
    text: str


@dataclass
class Record:
    """Keep an event for `status` and the report."""

    text: str
    is_milestone: bool = False


@dataclass
class Save:
    """Write state.json now."""


@dataclass
class MarkEarly:
    outcome: Outcome


@dataclass
class OthersGone:
    """The other nodes have left, or have had their time."""


@dataclass
class CheckDeadline:
    """Ask the platform for the time limit again. `DeadlineChecked` must follow."""


@dataclass
class CheckSite:
    """`SiteChecked` must follow."""


@dataclass
class QueueNode:
    """Ask Slurm for one more node like rank 0's. `NodeQueued` must follow."""


@dataclass
class ListQueue:
    """`QueueListed` must follow."""


@dataclass
class CancelJoiner:
    slurm_id: str


@dataclass
class CheckNodes:
    """`NodesChecked` must follow."""


@dataclass
class GiveBack:
    """Take a node out of the first allocation. `GivenBack` must follow."""

    node: int
    name: str


@dataclass
class Loss:
    """From the other rules to `rules.py`, which decides whether the job goes on without these nodes."""

    nodes: list[int]
    outcome: Outcome


ForSlurm = CheckSite | QueueNode | ListQueue | CancelJoiner | CheckNodes | GiveBack
ForScheduler = Forget | Retire | Pack | RestartWorker | Drain | StageAnswer
Reply = Admission | Scaled  # to the request that is being handled
Action = (
    Accept
    | Refuse
    | Reply
    | Send
    | Say
    | Record
    | Save
    | MarkEarly
    | OthersGone
    | CheckDeadline
    | ForScheduler
    | ForSlurm
)
