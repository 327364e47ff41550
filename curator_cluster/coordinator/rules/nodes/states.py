"""The states of a node, each with its own data, and the one table of the changes between them.

Expected ---------------> Planning -> Starting -> Working -> Finished     each stage begins at Planning
Admitted -> Arriving ----------------^             |   ^
                                                   v   |
any of these -> Stopping -> Left                  Draining
any of these -> Lost
"""

from __future__ import annotations

from dataclasses import dataclass

from curator_cluster.errors import Outcome
from curator_cluster.protocol.messages import Stop


@dataclass
class Expected:
    """A node of the first allocation that has never said hello."""


@dataclass
class Admitted:
    """A joiner that has been given its rank, and has never said hello."""


@dataclass
class Arriving:
    """A joiner that has said hello. Until it is told to start its workers, nothing waits for it."""

    has_plan: bool = False


@dataclass
class Planning:
    """The node is connected, and has not yet reported its plan for this stage."""


@dataclass
class Starting:
    """The node has reported its plan, and waits for `Start` or starts its workers. With no cluster, it works."""


@dataclass
class Working:
    """The scheduler has accepted its workers."""


@dataclass
class Finished:
    """The node's commands of this stage have all exited with code 0."""


@dataclass
class Draining:
    """The node's workers finish their tasks and hand their results over, and then it leaves."""

    why: str
    deadline: float | None = None  # on the clock's age, if it cannot stay


@dataclass
class Stopping:
    """The node has been told to stop: for good with the job, or alone if the order is a release."""

    order: Stop
    since: float


@dataclass
class Left:
    """The node has hung up after `Stop`, or has had its time to do so."""

    order: Stop
    has_exited: bool


@dataclass
class Lost:
    outcome: Outcome
    has_exited: bool  # else it may be frozen, or out of reach


NodeState = (
    Expected | Admitted | Arriving | Planning | Starting | Working | Finished | Draining | Stopping | Left | Lost
)
ABSENT = (Expected, Admitted)
JOINING = (Admitted, Arriving)
PRESENT = (Arriving, Planning, Starting, Working, Finished, Draining)
ACTIVE = (*ABSENT, *PRESENT)  # still part of the job
WITH_WORKERS = (Working, Draining)

_OUT = (Stopping, Lost)
TRANSITIONS: dict[type, tuple[type, ...]] = {
    Expected: (Planning, *_OUT),
    Admitted: (Arriving, *_OUT),
    Arriving: (Arriving, Starting, *_OUT),
    Planning: (Planning, Starting, *_OUT),
    Starting: (Planning, Working, Finished, *_OUT),
    Working: (Planning, Finished, Draining, *_OUT),
    Finished: (Planning, *_OUT),
    Draining: (Working, Draining, *_OUT),
    Stopping: (Left,),
    Left: (Left,),
    Lost: (Lost,),
}
