"""Tracks which nodes are connected, and repeats a node's orders when it dials again."""

from __future__ import annotations

import dataclasses

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import EXTRA_TASKS, CheckNodes
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.roster import Loss, RosterEntry, labels
from curator_cluster.errors import cluster_failed
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import Begin, Hello, Order, Ping, Start


class Connections:
    def __init__(self, job: JobContext) -> None:
        self.job, self.roster, self.clock, self.out = job, job.roster, job.clock, job.out
        self._standing: dict[type, Order] = {}  # the last order of each kind to all, for a node that dials again
        self._unexplained: set[int] = set()  # nodes that hung up, while Slurm is asked whether it took them away
        self._pinged = 0.0

    def greet(self, hello: Hello) -> RosterEntry | None:
        """The node that has dialled. None if the job has no such rank, or another process holds it."""
        node = self.roster.nodes.get(hello.rank)
        if node is None or node.id == 0 or node.connection.incarnation not in ("", hello.incarnation):
            return None
        node.connection.incarnation, node.connection.closed = hello.incarnation, None
        self.heard(node)
        if node.is_in(*states.ABSENT):
            node.label = hello.label or node.label
            self.roster.move(node, states.Arriving() if node.joiner else states.Planning())
        return node

    def heard(self, node: RosterEntry) -> None:
        node.connection.heard = self.clock.age

    def broadcast(self, order: Order) -> None:
        """A `Begin` ends all orders before it."""
        self._standing = {**({} if isinstance(order, Begin) else self._standing), type(order): order}
        for node in self.roster.in_state(*states.PRESENT):
            if not (isinstance(order, Start) and node.is_in(states.Arriving)):
                self.out.send(node.id, order)

    def repeat_orders(self, node: RosterEntry) -> None:
        """A joiner has a `Begin` and a `Start` of its own."""
        self.out.send(node.id, Ping(self._backup_writer(), node.connection.notes_received))
        orders = list(self._standing.values())
        if node.joiner:
            begin, start = node.joiner.begin, self._standing.get(Start)
            orders = [begin, *(order for order in orders if not isinstance(order, Begin | Start))]
            if isinstance(start, Start) and not node.is_in(states.Arriving):
                orders.insert(1, dataclasses.replace(start, generation=begin.generation))
        for order in orders:
            self.out.send(node.id, order)

    def closed(self, node: RosterEntry) -> None:
        """A live node dials again at once. But the user may have taken this one out of the allocation."""
        node.connection.closed = self.clock.age
        may_shrink = self.job.placement.has_broker and Start in self._standing and self.job.settings.can_resize
        if may_shrink and not (node.joiner or self.job.is_ending):
            if not self._unexplained:
                self.out.add(CheckNodes())
            self._unexplained.add(node.id)

    def taken_away(self, held: list[str] | None) -> list[RosterEntry]:
        """`held` is Slurm's answer: the nodes that the first allocation has now."""
        self._unexplained.clear()
        first = [node for node in self.roster.others_present() if not node.joiner]
        return [node for node in first if held and node.info and node.info.name not in held]

    def hung_up(self) -> set[int]:
        """The nodes that the job needs, and that may be dead."""
        needed = (node for node in self.roster.others_present() if not node.is_dispensable)
        return {node.id for node in needed if node.connection.closed is not None}

    def ping(self) -> None:
        if self.clock.since(self._pinged) < timeouts.PING:
            return
        self._pinged, backup_writer = self.clock.age, self._backup_writer()
        for node in self.roster.others_present():
            unheard = self.clock.since(node.connection.heard)
            self.out.send(node.id, Ping(backup_writer, node.connection.notes_received, unheard))
        self.out.send(EXTRA_TASKS, Ping())

    def overdue(self) -> list[Loss]:
        losses, silent, limit = [], [], self.job.job_settings.silence_timeout
        for node in self.roster.others_present():
            closed = node.connection.closed
            if closed is not None and self.clock.since(closed) > timeouts.RECONNECT:
                if node.id not in self._unexplained:
                    died = f"{node.label} died: its process was killed, or its node failed."
                    losses.append(Loss([node], cluster_failed(died), have_exited=True))
            elif self.clock.since(node.connection.heard) > limit:
                silent.append(node)
        if silent:
            reason = f"{labels(silent)} fell silent for {text.duration(limit)}: the node or its network is down."
            losses.append(Loss(silent, cluster_failed(reason)))
        return losses

    def _backup_writer(self) -> int:
        """The lowest rank that was heard lately and will stay. It writes the marker if rank 0 dies."""
        for node in self.roster.nodes.values():
            is_fresh = self.clock.since(node.connection.heard) < timeouts.REDIAL_AFTER
            if node.id and is_fresh and node.is_in(*states.PRESENT) and not node.is_dispensable:
                return node.id
        return 0
