"""The actions that the coordinator's rules ask for. service.py carries each out."""

from __future__ import annotations

from dataclasses import dataclass

from curator_cluster.errors import Outcome
from curator_cluster.protocol.engine_messages import (
    BinPack,
    PauseWorkers,
    RemoveWorkers,
    RestartWorker,
    Retire,
    StageAnswer,
)
from curator_cluster.protocol.messages import (
    JoinReply,
    Order,
    Scaled,
)

EXTRA_TASKS = -1  # in place of a node: all further tasks on the nodes, which only wait for the end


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
class CheckNotebook:
    """Ask JupyterLab how long it has been idle. `NotebookChecked` must follow."""


@dataclass
class QueueNode:
    """Ask Slurm for one more node: a worker job, or else one like rank 0's. `NodeQueued` must follow."""


@dataclass
class ListQueue:
    """`QueueListed` must follow."""

    slurm_ids: list[str]  # those that are awaited


@dataclass
class CancelJoiner:
    slurm_id: str


@dataclass
class CheckNodes:
    """`NodesChecked` must follow."""


@dataclass
class GiveBack:
    """Take these nodes out of the first allocation; with none, only try to. `GivenBack` must follow."""

    names: list[str]


ForSlurm = QueueNode | ListQueue | CancelJoiner | CheckNodes | GiveBack
ForScheduler = RemoveWorkers | Retire | BinPack | RestartWorker | PauseWorkers | StageAnswer
Reply = JoinReply | Scaled  # to the request that is being handled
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
    | CheckNotebook
    | ForScheduler
    | ForSlurm
)
