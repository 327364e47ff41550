"""Decides what follows when a node fails or is lost: the job goes on without it, or ends with that cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Save
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.ending import Ending
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.connections import Connections
from curator_cluster.coordinator.rules.nodes.drain import Drain
from curator_cluster.coordinator.rules.nodes.roster import Loss, RosterEntry
from curator_cluster.coordinator.rules.scaling.autoscaler import Autoscaler
from curator_cluster.errors import CLUSTER_FAILED, Cause, Outcome, State, cluster_failed
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.engine_messages import RayletDead, RemoveWorkers, Unreachable
from curator_cluster.protocol.messages import Note, Stop
from curator_cluster.protocol.reports import NoteKind


@dataclass
class SecondaryFailure:
    """A failure that came while some nodes had hung up. If one of those has died, that death is the first cause."""

    node: int
    outcome: Outcome
    suspects: set[int]


class Losses:
    def __init__(
        self, job: JobContext, connections: Connections, drain: Drain, autoscaler: Autoscaler, ending: Ending
    ) -> None:
        self.job, self.roster, self.out = job, job.roster, job.out
        self.connections, self.drain, self.autoscaler, self.ending = connections, drain, autoscaler, ending
        self._min_nodes = job.job_settings.fewest_nodes if job.job_settings.can_resize else None
        self._secondary: SecondaryFailure | None = None
        self._signalled: dict[int, tuple[float, Outcome]] = {}  # by node: when, and by which signal

    def node_ended(self, node: RosterEntry, outcome: Outcome) -> None:
        """A node reports a failure, a signal, or the end of rank 0's command."""
        is_signal, can_go_on = outcome.cause is Cause.SIGNAL, node.id and (self._min_nodes or node.is_dispensable)
        may_be_secondary = outcome.state is State.FAILED and not self._min_nodes
        if is_signal and node.joiner:
            self.drain.stop(node, outcome.reason.removesuffix("."))
        elif is_signal and can_go_on:  # the signal may be on its way to rank 0 too, whose command then keeps all nodes
            self._signalled.setdefault(node.id, (self.job.clock.age, outcome))
        elif can_go_on:
            self.lose([Loss([node], outcome)])
        elif may_be_secondary and (self._secondary or self.connections.hung_up()):
            self._secondary = self._secondary or SecondaryFailure(node.id, outcome, self.connections.hung_up())
        else:
            self.ending.begin(outcome, reported_by=node.id)

    def rule_out_death(self, node: RosterEntry) -> None:
        """This node has dialled again, or was taken away. Once no suspect is left, a failure is its own first cause."""
        if failure := self._secondary:
            failure.suspects.discard(node.id)
            if not failure.suspects:
                self.ending.begin(failure.outcome, reported_by=failure.node)

    def unreachable(self, report: Unreachable) -> None:
        """If it has reached no node at all, the fault lies with the scheduler's machine, and would come again."""
        node = self.roster.nodes[report.rank]
        outcome = cluster_failed(
            f"the scheduler on {self.job.placement.name} cannot reach the workers of {node.label} at {report.address} "
            f"({report.error}): choose an interface that both machines have, give `ports` that the firewall lets "
            "through, or run your Python on a compute node."
        )
        if report.has_reached_others:
            self.lose([Loss([node], outcome)])
        elif node.is_in(*states.ACTIVE):
            for other in self.roster.counted(*states.PRESENT):  # so that no `gather` goes on waiting for them
                self.out.add(RemoveWorkers(other.id))
            self.ending.begin(outcome)

    def raylet_dead(self, report: RayletDead) -> None:
        node, why = self.roster.nodes[report.rank], report.why.removesuffix(".") or "Ray gives no reason"
        self.lose([Loss([node], cluster_failed(f"Ray has lost the raylet on {node.label} ({why})."))])

    def check(self) -> None:
        for rank, (when, outcome) in list(self._signalled.items()):
            if self.job.clock.since(when) > timeouts.PING:
                del self._signalled[rank]
                self.lose([Loss([self.roster.nodes[rank]], outcome)])
        self.lose(self.connections.overdue())

    def lose(self, losses: Iterable[Loss]) -> None:
        for loss in losses:
            nodes = [node for node in loss.nodes if node.is_in(*states.ACTIVE)]
            if nodes and not self.job.is_ending:
                self._lose(dataclasses.replace(loss, nodes=nodes))

    def _lose(self, loss: Loss) -> None:
        outcome, is_needed = loss.outcome, not all(node.is_dispensable for node in loss.nodes)
        for node in (node for node in loss.nodes if node.id):
            self.roster.move(node, states.Lost(outcome, loss.have_exited))
            node.usage = None
            self.out.send(node.id, Stop(outcome))
        left = self.roster.size
        if loss.nodes[0].id == 0 or (is_needed and not self._min_nodes):
            self.ending.begin(outcome)
        elif is_needed and left < (self._min_nodes or 0):
            code = outcome.exit_code if outcome.cause is Cause.SETTINGS else CLUSTER_FAILED
            self.ending.begin(Outcome(State.FAILED, code, outcome.reason, outcome.detail), min_nodes=self._min_nodes)
        else:
            self.out.note(
                Note(NoteKind.NODE_LOST, f"{outcome.reason} The job goes on with {text.count(left, 'node')}.")
            )
            self.out.add(Save())
            for node in loss.nodes:
                self.drain.usage.stop_billing(node.id)
                self.out.add(RemoveWorkers(node.id))
                self.autoscaler.lost(node, outcome)
