"""From the verdict until the other nodes have stopped.

    a verdict --rank 0's command has stopped--> all are told to `Stop` --they hang up, or time is up--> `OthersGone`

With no Dask there is no cluster to keep for the command, so all are told at once.
"""

from __future__ import annotations

from dataclasses import dataclass

from curator_cluster.coordinator.rules.actions import EXTRA_TASKS, Action, OthersGone, Say, Send
from curator_cluster.coordinator.rules.nodes.roster import NodeState, Roster
from curator_cluster.errors import Cause, Outcome, State, cluster_failed
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import Stop
from curator_cluster.settings import Settings


@dataclass
class SecondaryFailure:
    """A failure that came while some nodes had hung up. If one of those has died, that was the first cause."""

    node: int
    outcome: Outcome
    suspects: set[int]


class Ending:
    def __init__(
        self, verdict: Outcome, reported_by: int | None, roster: Roster, settings: Settings, placement: Placement
    ) -> None:
        self.verdict, self.reported_by = verdict, reported_by
        self.roster, self.settings, self.placement = roster, settings, placement
        self.is_anothers = False  # a node that lost us wrote the marker first
        self._age = 0.0
        self._stop_sent: float | None = None
        self._are_others_gone = False

    @property
    def stop_order(self) -> Stop | None:
        """None for as long as the command keeps its cluster."""
        return None if self._stop_sent is None else Stop(self.verdict, is_verdict=True)

    def may_be_of_a_signal_to(self, node: int) -> bool:
        """Where Slurm signals every process, the command may be gone before its node hears the signal."""
        was_process = self.verdict.cause in (Cause.COMMAND, Cause.SETUP) and self.reported_by == node
        return was_process and self._age <= timeouts.SIGNAL_RACE

    def broadcast_stop(self) -> list[Action]:
        if self._stop_sent is not None:
            return []
        self._stop_sent, stop = self._age, Stop(self.verdict, is_verdict=True)
        connected = [node for node in self.roster.others_present() if node.closed is None]
        for node in connected:
            node.state = NodeState.DRAINING
        return [*(Send(node.id, stop) for node in connected), Send(EXTRA_TASKS, stop), *self.check_others_gone()]

    def tick(self, seconds: float) -> list[OthersGone]:
        self._age += seconds
        return self.check_others_gone()

    def check_others_gone(self) -> list[OthersGone]:
        if self._stop_sent is None or self._are_others_gone:
            return []
        if self.settings.mode == "dask":
            time_to_stop = timeouts.workers_close(self.verdict.exit_code == 0) + timeouts.PING
        else:
            time_to_stop = self.settings.grace_period + 2 * timeouts.PING
        waited = self._age - self._stop_sent
        if waited < time_to_stop and any(node.state is NodeState.DRAINING for node in self.roster.nodes.values()):
            return []
        # Nodes that share no files with us can hear of a failure only by arriving.
        must_be_told = self.placement.leader and self.verdict.state is State.FAILED
        if must_be_told and waited < timeouts.LINGER and self.roster.in_state(NodeState.EXPECTED):
            return []
        self._are_others_gone = True
        return [OthersGone()]

    def marker_failed(self, trouble: str) -> list[Say]:
        if self.verdict.exit_code == 0:  # whoever waits for the marker would wait for ever
            self.verdict = cluster_failed(self.verdict.adding(f", but we {trouble}").reason)
            return []
        if self.verdict.cause is Cause.SETTINGS:  # which names the directory already
            return []
        return [Say(f"warning: {trouble}")]
