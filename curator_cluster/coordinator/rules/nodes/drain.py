"""Drains a node, so that it can leave a job that goes on.

    Draining --the scheduler has `Retired` its workers--> Stopping --it hangs up--> Left, and given back to Slurm

A node that cannot hand its work over stays, unless it is forced to go.
"""

from __future__ import annotations

import math

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import CancelJoiner, Save
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.roster import RosterEntry
from curator_cluster.coordinator.rules.nodes.shrinking import Shrinking
from curator_cluster.coordinator.rules.usage_meter import UsageMeter
from curator_cluster.errors import Cause, Outcome, State
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.engine_messages import RemoveWorkers, Retire, Retired, StayReason
from curator_cluster.protocol.messages import Stop
from curator_cluster.protocol.reports import NodeInfo

TRY_AGAIN = 30  # seconds after which a node that had to stay may be released again


class Drain:
    def __init__(self, job: JobContext, usage: UsageMeter) -> None:
        self.roster, self.clock, self.out, self.usage = job.roster, job.clock, job.out, usage
        self.left: list[NodeInfo] = []
        self.shrinking = Shrinking(job, usage)
        self._not_before: dict[int, float] = {}

    def could_go(self, node: RosterEntry) -> bool:
        """Whether letting it go would end its bill."""
        return bool(node.joiner or (self.shrinking.is_allowed and self.shrinking.could_take(node)))

    def may_try(self, node: RosterEntry) -> bool:
        is_slurm_ready = bool(node.joiner) or self.shrinking.may_empty_node
        return self.could_go(node) and is_slurm_ready and self.clock.age >= self._not_before.get(node.id, 0)

    def release(self, node: RosterEntry, why: str, *, only_if_idle: bool = False) -> None:
        if node.is_in(*states.JOINING):
            self.stop(node, why)
        else:
            self.roster.move(node, states.Draining(why))
            self.out.add(Retire(node.id, timeouts.RELEASE, only_if_idle=only_if_idle))

    def force(self, node: RosterEntry, why: str, seconds: float, *, is_time_limit: bool = False) -> None:
        """Of two deadlines, the earlier holds."""
        deadline = node.state.deadline if isinstance(node.state, states.Draining) else None
        if not node.is_in(*states.WITH_WORKERS):
            self.stop(node, why)
        elif deadline is None or self.clock.age + seconds < deadline:
            self.roster.move(node, states.Draining(why, self.clock.age + seconds))
            self.out.add(Retire(node.id, seconds, is_forced=True, is_time_limit=is_time_limit))
            self.out.info(f"{node.label} takes no more tasks: {why}")

    def retired(self, report: Retired) -> None:
        node = self.roster.nodes[report.rank]
        if not isinstance(node.state, states.Draining):
            return
        if not report.stays:
            self.stop(node, node.state.why)
        elif node.state.deadline is None:
            self.roster.move(node, states.Working())
            if report.stays is not StayReason.NEW_TASK:
                self._not_before[node.id] = self.clock.age + TRY_AGAIN
                self.out.info(f"{node.label} stays for now: {report.why}", topic=f"{node.id} stays: {report.stays}")

    def stop(self, node: RosterEntry, why: str) -> Stop:
        outcome = Outcome(State.SUCCEEDED, 0, f"{node.label} has left the job: {why}.", cause=Cause.REQUEST)
        order, has_hung_up = Stop(outcome, is_release=True), node.connection.closed is not None
        self.roster.move(node, states.Stopping(order, -math.inf if has_hung_up else self.clock.age))
        self.roster.hide(node)
        node.usage = None
        if node.info:
            self.left.append(node.info)
        self.out.send(node.id, order)
        self.out.add(RemoveWorkers(node.id))
        self.out.info(f"{outcome.reason} The job has {text.count(self.roster.size, 'node')}.")
        self.out.add(Save())
        return order

    def stop_all(self) -> None:
        """A stage has ended, and with it all that the draining nodes had to hand over."""
        for node in self.roster.nodes.values():
            if isinstance(node.state, states.Draining):
                self.stop(node, node.state.why)

    def taken_away(self, node: RosterEntry) -> None:
        order = self.stop(node, "it was taken out of the allocation")
        self.roster.move(node, states.Left(order, has_exited=True))
        self.usage.stop_billing(node.id)

    def has_stopped(self, node: RosterEntry, order: Stop, *, has_exited: bool) -> None:
        self.roster.move(node, states.Left(order, has_exited))
        if node.info and not node.joiner:
            self.shrinking.give_back(node)
        else:
            self.usage.stop_billing(node.id)

    def check(self) -> None:
        self.shrinking.ask_if_due()
        for node in self.roster.in_state(states.Draining, states.Stopping):
            match node.state:
                case states.Draining(why, deadline) if deadline is not None and self.clock.age >= deadline:
                    self.stop(node, f"{why}, so its last tasks run again")
                case states.Stopping(order, since) if self.clock.since(since) > timeouts.LEFT:  # frozen, or cut off
                    self.has_stopped(node, order, has_exited=False)
                    if node.slurm_id:
                        self.out.add(CancelJoiner(node.slurm_id))
