"""The job's nodes. In the first allocation a node's id is its rank, and a joiner gets the next free one."""

from __future__ import annotations

from dataclasses import dataclass, field

from curator_cluster import text
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.states import ACTIVE, JOINING, PRESENT, NodeState
from curator_cluster.errors import Outcome
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol.messages import Begin
from curator_cluster.protocol.reports import NodeInfo, Usage


@dataclass
class Connection:
    """What connections.py knows of a node. Times are the clock's age."""

    incarnation: str = ""
    heard: float = 0
    closed: float | None = None  # its connection ended, and it has made no other
    notes_received: int = 0


@dataclass
class Joiner:
    slurm_id: str
    begin: Begin  # the stage that it was last told to join
    is_expiring: bool = False  # it still works, but its time limit is so near that another node is to take its place


@dataclass
class RosterEntry:
    id: int
    label: str
    state: NodeState  # only `Roster.move` changes it
    joiner: Joiner | None = None
    info: NodeInfo | None = None
    usage: Usage | None = None
    connection: Connection = field(default_factory=Connection)

    def is_in(self, *kinds: type) -> bool:
        return type(self.state) in kinds

    @property
    def is_dispensable(self) -> bool:
        """Whether the job goes on without it, whatever its settings."""
        return bool(self.joiner) or self.is_in(states.Draining)

    @property
    def is_outgoing(self) -> bool:
        """Whether it must go soon, whatever the job would like."""
        is_forced = isinstance(self.state, states.Draining) and self.state.deadline is not None
        return is_forced or bool(self.joiner and self.joiner.is_expiring)

    @property
    def has_exited(self) -> bool:
        return isinstance(self.state, states.Left | states.Lost) and self.state.has_exited

    @property
    def slurm_id(self) -> str:
        return self.joiner.slurm_id if self.joiner else ""


@dataclass
class Loss:
    """What a rule has found out about some nodes. losses.py decides whether the job goes on without them."""

    nodes: list[RosterEntry]
    outcome: Outcome
    have_exited: bool = False


class Roster:
    def __init__(self, placement: Placement) -> None:
        ranks = range(placement.size)
        self.nodes = {rank: RosterEntry(rank, placement.name_of(rank), states.Expected()) for rank in ranks}
        self.nodes[0] = RosterEntry(0, placement.label, states.Planning())
        self._first_with_workers = int(placement.is_scheduler_only)  # a rank
        self.shown: list[NodeInfo] | None = None  # the nodes that `status` lists: None until all have a plan
        self.changes = 0  # counts the moves, so that whatever waits for the nodes knows when to look again

    def may_move(self, node: RosterEntry, kind: type) -> bool:
        return kind in states.TRANSITIONS[type(node.state)]

    def move(self, node: RosterEntry, state: NodeState) -> None:
        assert self.may_move(node, type(state)), f"{node.label} cannot go from {node.state} to {state}"
        node.state = state
        self.changes += 1

    def add_joiner(self, name: str, joiner: Joiner) -> RosterEntry:
        rank = len(self.nodes)
        self.nodes[rank] = RosterEntry(rank, f"{name} (rank {rank})", states.Admitted(), joiner)
        return self.nodes[rank]

    def in_state(self, *kinds: type) -> list[RosterEntry]:
        return [node for node in self.nodes.values() if type(node.state) in kinds]

    def active(self) -> list[RosterEntry]:
        """The nodes that a barrier waits for."""
        return self.in_state(*(kind for kind in ACTIVE if kind not in JOINING))

    def counted(self, *kinds: type) -> list[RosterEntry]:
        """The nodes in these states that count for the job's size. A rank 0 that runs only the scheduler does not."""
        return [node for node in self.in_state(*kinds) if node.id >= self._first_with_workers]

    @property
    def size(self) -> int:
        return len(self.active()) - self._first_with_workers

    def staying(self) -> list[RosterEntry]:
        """The nodes that are not on their way out, including those that are joining."""
        return [node for node in self.counted(*ACTIVE) if not (node.is_in(states.Draining) or node.is_outgoing)]

    def others_present(self) -> list[RosterEntry]:
        """The nodes that the coordinator talks to over the network."""
        return [node for node in self.in_state(*PRESENT) if node.id]

    def infos(self) -> list[NodeInfo]:
        return [node.info for node in self.active() if node.info and node.id >= self._first_with_workers]

    def typical_node(self) -> NodeInfo | None:
        """The first node that has planned any workers or ranks. Further nodes are expected to be like it."""
        return next(
            (node.info for node in self.nodes.values() if node.info and node.id >= self._first_with_workers), None
        )

    @property
    def has_cudf_spill(self) -> bool:
        return any(info.cudf_spill for info in self.shown or ())

    def hide(self, node: RosterEntry) -> None:
        self.shown = self.shown and [info for info in self.shown if info.rank != node.id]

    def without_plan(self) -> list[RosterEntry]:
        return self.in_state(states.Expected, states.Planning)

    def lagging(self) -> list[RosterEntry]:
        """The nodes that the start is waiting for."""
        return self.without_plan() or self.in_state(states.Starting)

    def are_all_finished(self) -> bool:
        return all(node.is_in(states.Finished) for node in self.in_state(*ACTIVE))


def labels(nodes: list[RosterEntry]) -> str:
    return text.some(node.label for node in nodes)
