"""The job's nodes, each with an id and a state of its own. In the first allocation, a node's id is its rank.

A joiner gets the next free id. It is arriving until it is told to start its workers, and nothing waits for it.
"""

from __future__ import annotations

from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.errors import Outcome
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol.messages import Begin, Stop
from curator_cluster.protocol.reports import NodeInfo, Usage
from curator_cluster.records import StringEnum


class NodeState(StringEnum):
    EXPECTED = "expected"  # it has never said hello
    JOINED = "joined"
    READY = "ready"  # its workers are up
    DRAINING = "draining"  # it has been told to stop
    LEFT = "left"
    LOST = "lost"


ACTIVE = (NodeState.EXPECTED, NodeState.JOINED, NodeState.READY)


@dataclass
class RosterEntry:
    id: int
    label: str
    state: NodeState = NodeState.EXPECTED
    incarnation: str = ""
    info: NodeInfo | None = None
    usage: Usage | None = None
    has_joined: bool = False  # these two hold for one stage
    is_done: bool = False
    notes_received: int = 0
    # Times are in seconds of the job's age, and `connections.py` keeps them.
    heard: float = 0
    closed: float | None = None  # its connection ended, and it has made no other
    signalled: float | None = None  # it got a signal that the rest may get too
    loss: Outcome | None = None  # why it is lost, or is about to be
    is_gone: bool = False  # its process is known to have ended, or to be ending
    is_leaving: bool = False  # its workers are being retired
    release: Stop | None = None  # the order with which it was let go
    # A joiner's:
    is_joiner: bool = False
    is_arriving: bool = False
    begin: Begin | None = None  # the stage that it was last told to join
    slurm_id: str = ""

    @property
    def is_dispensable(self) -> bool:
        """Whether the job goes on without it, whatever its settings."""
        return self.is_joiner or self.is_leaving

    @property
    def is_present(self) -> bool:
        return self.state is NodeState.JOINED or self.state is NodeState.READY


class Roster:
    def __init__(self, placement: Placement) -> None:
        self.nodes = {rank: RosterEntry(rank, placement.name_of(rank)) for rank in range(placement.size)}
        self.nodes[0] = RosterEntry(0, placement.label, NodeState.JOINED)

    def in_state(self, *states: NodeState) -> list[RosterEntry]:
        return [node for node in self.nodes.values() if node.state in states]

    def active(self) -> list[RosterEntry]:
        return [node for node in self.nodes.values() if node.state in ACTIVE and not node.is_arriving]

    def arriving(self) -> list[RosterEntry]:
        return [node for node in self.in_state(*ACTIVE) if node.is_arriving]

    def staying(self) -> list[RosterEntry]:
        """Those that are arriving too."""
        return [node for node in self.in_state(*ACTIVE) if not node.is_leaving]

    def add_joiner(self, name: str, slurm_id: str) -> RosterEntry:
        rank = len(self.nodes)
        self.nodes[rank] = RosterEntry(
            rank, f"{name} (rank {rank})", is_joiner=True, is_arriving=True, slurm_id=slurm_id
        )
        return self.nodes[rank]

    def others_present(self) -> list[RosterEntry]:
        """Those that the coordinator talks to over the network."""
        return [node for node in self.nodes.values() if node.id and node.is_present]

    def infos(self) -> list[NodeInfo]:
        return [node.info for node in self.active() if node.info]

    def begin_stage(self) -> None:
        for node in self.active():
            node.has_joined = node.is_done = False
            node.state = NodeState.JOINED if node.is_present else node.state

    def have_all_joined(self) -> bool:
        return all(node.has_joined or node.is_arriving for node in self.nodes.values() if node.state in ACTIVE)

    def may_run_command(self) -> bool:
        return all(
            node.state is NodeState.READY or node.is_arriving for node in self.nodes.values() if node.state in ACTIVE
        )

    def are_all_done(self) -> bool:
        return all(node.is_done for node in self.nodes.values() if node.state in ACTIVE)

    def lagging(self) -> list[RosterEntry]:
        """The nodes that the start is waiting for."""
        if not self.have_all_joined():
            return [node for node in self.active() if not node.has_joined]
        return [node for node in self.active() if node.state is not NodeState.READY]


def labels(nodes: list[RosterEntry]) -> str:
    return text.some(node.label for node in nodes)
