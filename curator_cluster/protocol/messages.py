"""The control channel's messages: one TLS connection from each node to the coordinator on rank 0.

A connection may break at any moment, so each side says again, on the next one, all that still matters.
Every message may therefore arrive twice.

A generation is one set of workers, or of ranks. Each stage makes a new one, with a higher number.

Messages are never changed. They are not declared frozen only because that doubles what each class adds to
every node's start.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from curator_cluster.errors import Outcome
from curator_cluster.protocol.reports import NodeInfo, NoteKind, Usage

VERSION = 5

# From a node.


@dataclass
class Hello:
    """The first message on each connection."""

    rank: int
    label: str = ""
    incarnation: str = ""  # tells a node that dials again from one that the platform started again
    is_extra_task: bool = False
    version: int = VERSION


@dataclass
class Alive:
    usage: Usage | None = None


@dataclass
class Joined:
    """The node has made its plan, and waits for `Start`."""

    info: NodeInfo
    warnings: dict[str, str] = field(default_factory=dict)  # by topic
    scheduler: str = ""  # from rank 0
    generation: int = 0


@dataclass
class Ready:
    """The scheduler has accepted all its workers."""

    generation: int = 0


@dataclass
class Running:
    """From rank 0: the cluster is open to clients, and the command starts."""

    generation: int = 0


@dataclass
class Done:
    """Each of the node's commands has exited with code 0. With Dask, only a stage ends so."""

    generation: int = 0


@dataclass
class Prepared:
    """The node could start the workers that `Prepare` asks for, unless there is a problem."""

    generation: int
    problem: Outcome | None = None


@dataclass
class Switched:
    """The node's old workers are gone. The new ones are ready, unless there is a problem."""

    generation: int
    problem: Outcome | None = None
    info: NodeInfo | None = None
    warnings: dict[str, str] = field(default_factory=dict)


@dataclass
class Leaving:
    """A joiner has been asked to end, and may have time to hand its work over."""

    why: str


@dataclass
class Ended:
    """Something there has ended its part in the job: a failure, a signal, or rank 0's command."""

    outcome: Outcome


@dataclass
class Note:
    kind: NoteKind
    text: str
    topic: str = ""  # of notes with one topic, the job shows the first
    number: int = 0  # a node counts its notes from 1, so that none is lost or counted twice


@dataclass
class CodeDiffers:
    """From rank 0: the files that differ from what was submitted."""

    now: list[str]
    in_any_stage: list[str]


Report = CodeDiffers | Alive | Joined | Ready | Running | Done | Prepared | Switched | Leaving | Ended | Note

# From the coordinator.


@dataclass
class Ping:
    backup_writer: int = 0  # the rank that writes the marker if rank 0 dies
    notes_received: int = 0
    unheard: float = 0  # seconds since the node was last heard. A connection may stall in one direction only.


@dataclass
class Begin:
    """End all of the stage before, and join with this one of the job file's. A joiner always starts so."""

    generation: int
    index: int
    call: str = ""  # for a joiner: the `cc.stage` that is in force
    settings: dict[str, str] = field(default_factory=dict)


@dataclass
class Start:
    """Every node has joined. Start the workers; or, with no Dask, the commands."""

    scheduler: str = ""
    ranks: list[list[int]] = field(default_factory=list)  # on each node
    addresses: list[str] = field(default_factory=list)
    port: int = 0
    generation: int = 0


@dataclass
class Run:
    """To rank 0: every worker is ready."""

    generation: int = 0


@dataclass
class Prepare:
    """For `cc.stage`: get ready to start workers with these settings, but stop nothing."""

    generation: int
    name: str = ""
    settings: dict[str, str] = field(default_factory=dict)


@dataclass
class Switch:
    """Replace the workers with those that were prepared."""

    generation: int
    is_called_off: bool = False


@dataclass
class Warn:
    """The time limit is near: signal the command."""


@dataclass
class Stop:
    outcome: Outcome
    is_verdict: bool = False  # the whole job ends so, not just this node's part
    is_release: bool = False  # the node leaves in good order, and Slurm may take it as soon as it hangs up


Order = Ping | Begin | Start | Run | Prepare | Switch | Warn | Stop

# From the job's owner, in place of `Hello`. Each gets one reply: `Done`, unless it says otherwise.


@dataclass
class StatusRequest:
    """The reply is the attempt's state."""

    OP: ClassVar[str] = "status"


@dataclass
class StopRequest:
    OP: ClassVar[str] = "stop"


@dataclass
class TasksRequest:
    """The reply is a `TaskList`."""

    OP: ClassVar[str] = "tasks"
    with_stacks: bool = False


@dataclass
class JoinRequest:
    """The reply is a `JoinReply`. The node then says `Hello` like any other."""

    OP: ClassVar[str] = "join"
    name: str
    version: int
    slurm_id: str = ""
    billed: float = 0  # seconds for which it has been held
    time_left: float | None = None  # until its own time limit
    warn_before: float | None = None


@dataclass
class JoinReply:
    problem: Outcome | None = None
    node: int = 0
    variables: dict[str, str] = field(default_factory=dict)  # the job's settings, stages and secrets
    argv: list[str] = field(default_factory=list)
    directory: str = ""


@dataclass
class ScaleRequest:
    """The reply is a `Scaled`. With neither `nodes` nor `most`, the job keeps the nodes that it has."""

    OP: ClassVar[str] = "scale"
    nodes: int | None = None
    least: int = 1
    most: int | None = None
    release_idle: float | None = None
    target_duration: float | None = None  # seconds of work for each thread, below which no further node is asked for


@dataclass
class Scaled:
    problem: Outcome | None = None
    told: str = ""


@dataclass
class RenewRequest:
    """The Python that made a `cc.Cluster` lives."""

    OP: ClassVar[str] = "renew"


@dataclass
class DashboardRequest:
    """There is no reply. From then on, the connection leads to Dask's dashboard."""

    OP: ClassVar[str] = "dashboard"


@dataclass
class ExecRequest:
    """Run a command on rank 0. `StreamData` follows in both directions, until `Exited`."""

    OP: ClassVar[str] = "exec"
    argv: list[str]
    directory: str


@dataclass
class StreamData:
    """For stream 0, no data from the caller ends the input, and no data from rank 0 asks for the next piece."""

    stream: int
    data: str = ""  # in Base64


@dataclass
class SendSignal:
    name: str  # the numbers differ between systems


@dataclass
class Exited:
    status: int  # the exit code, or minus the signal


Request = StatusRequest | StopRequest | TasksRequest | JoinRequest | ScaleRequest | RenewRequest
Opening = Hello | Request | DashboardRequest | ExecRequest


def warning(topic: str, text: str) -> Note:
    return Note(NoteKind.WARNING, f"warning: {text}", topic)
