"""Which nodes are in touch. A connection is not a node: one that breaks may be made again, for a while."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import EXTRA_TASKS, CheckNodes, Loss, Send
from curator_cluster.coordinator.rules.nodes.roster import NodeState, Roster, RosterEntry, labels
from curator_cluster.errors import Outcome, cluster_failed
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import Hello, Ping


class Connections:
    def __init__(self, roster: Roster, silence_timeout: float) -> None:
        self.roster, self.silence_timeout = roster, silence_timeout
        self._unexplained: set[int] = set()  # nodes that hung up, while Slurm is asked whether it took them away
        self._age = self._pinged = 0.0

    def greet(self, hello: Hello) -> RosterEntry | None:
        """The node that has dialled. None if the job has no such rank, or another process holds it."""
        node = self.roster.nodes.get(hello.rank)
        if node is None or node.id == 0 or node.incarnation not in ("", hello.incarnation):
            return None
        node.incarnation, node.heard, node.closed = hello.incarnation, self._age, None
        if node.state is NodeState.EXPECTED:
            node.label, node.state = hello.label or node.label, NodeState.JOINED
        return node

    def heard(self, node: RosterEntry) -> None:
        node.heard = self._age

    def closed(self, node: RosterEntry) -> None:
        """A live node dials again at once."""
        node.closed = self._age

    def signalled(self, node: RosterEntry, outcome: Outcome) -> None:
        """The same signal may be on its way to rank 0, and then the command keeps every node. So it is lost later."""
        if node.signalled is None:
            node.signalled, node.loss = self._age, outcome

    def hung_up(self) -> set[int]:
        """The nodes that the job needs, and that may be dead."""
        return {node.id for node in self.roster.others_present() if node.closed is not None and not node.is_dispensable}

    def ask_slurm_about(self, node: RosterEntry) -> list[CheckNodes]:
        is_asking = bool(self._unexplained)
        self._unexplained.add(node.id)
        return [] if is_asking else [CheckNodes()]

    def taken_away(self, held: list[str] | None) -> list[RosterEntry]:
        """`held` is Slurm's answer: the nodes that the first allocation has now."""
        self._unexplained.clear()
        if not held:
            return []
        first = [node for node in self.roster.others_present() if not node.is_joiner]
        return [node for node in first if node.info and node.info.name not in held]

    def backup_writer(self) -> int:
        """The lowest rank that was heard lately, and will stay."""
        for node in self.roster.nodes.values():
            is_fresh = self._age - node.heard < timeouts.REDIAL_AFTER
            if node.id and node.is_present and is_fresh and not node.is_dispensable:
                return node.id
        return 0

    def tick(self, seconds: float) -> list[Send]:
        """Returns the pings that are due."""
        self._age += seconds
        if self._age - self._pinged < timeouts.PING:
            return []
        self._pinged, backup_writer = self._age, self.backup_writer()
        pings = [
            Send(node.id, Ping(backup_writer, node.notes_received, self._age - node.heard))
            for node in self.roster.others_present()
        ]
        return [*pings, Send(EXTRA_TASKS, Ping())]

    def overdue(self) -> list[Loss]:
        losses, silent = [], []
        for node in self.roster.others_present():
            if node.signalled is not None and node.loss and self._age - node.signalled > timeouts.PING:
                losses.append(Loss([node.id], node.loss))
            elif node.closed is not None and self._age - node.closed > timeouts.RECONNECT:
                if node.id not in self._unexplained:
                    node.is_gone = True
                    died = f"{node.label} died: its process was killed, or its node failed."
                    losses.append(Loss([node.id], cluster_failed(died)))
            elif self._age - node.heard > self.silence_timeout:
                silent.append(node)
        if silent:
            lasted = text.duration(self.silence_timeout)
            reason = f"{labels(silent)} fell silent for {lasted}: the node or its network is down."
            losses.append(Loss([node.id for node in silent], cluster_failed(reason)))
        return losses
