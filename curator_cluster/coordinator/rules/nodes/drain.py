"""How a node leaves a job that goes on.

    leaving --the scheduler has `Retired` its workers--> told to stop --it hangs up--> left, and given back

One that cannot hand its work over stays, unless it is forced to go.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import CancelJoiner, GiveBack, Save, Send
from curator_cluster.coordinator.rules.events import GivenBack
from curator_cluster.coordinator.rules.nodes.roster import NodeState, Roster, RosterEntry
from curator_cluster.coordinator.rules.usage_meter import UsageMeter
from curator_cluster.errors import Cause, Outcome, State
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.engine_messages import RemoveWorkers, Retire, Retired
from curator_cluster.protocol.messages import Note, Stop, warning
from curator_cluster.protocol.reports import NodeInfo, NoteKind

TRY_AGAIN = 30  # seconds after which a node that had to stay may be released again
NO_SHRINKING = "so the nodes of the first allocation stay to the end. Start with few, and let the job grow."


@dataclass
class Left:
    """Nothing may wait for it any more."""

    node: int


Result = Retire | RemoveWorkers | Send | GiveBack | CancelJoiner | Left | Note | Save


class Drain:
    def __init__(self, roster: Roster, usage: UsageMeter) -> None:
        self.roster, self.usage = roster, usage
        self.left: list[NodeInfo] = []
        self.can_shrink: bool | None = None  # the first allocation. None until Slurm has been asked.
        self.batch_host = ""
        self._why: dict[int, str] = {}
        self._forced: dict[int, float] = {}  # when each must go at the latest
        self._not_before: dict[int, float] = {}
        self._stopping: dict[int, float] = {}  # when each was told to
        self._age = 0.0

    def could_go(self, node: RosterEntry) -> bool:
        """Whether letting it go would end its bill."""
        return node.is_joiner or bool(node.id and self.can_shrink and node.info and node.info.name != self.batch_host)

    def may_try(self, node: RosterEntry) -> bool:
        return self.could_go(node) and self._age >= self._not_before.get(node.id, 0)

    def release(self, node: RosterEntry, why: str, *, only_if_idle: bool = False) -> list[Result]:
        if node.is_arriving:
            return self.let_go(node, why)
        node.is_leaving, self._why[node.id] = True, why
        return [Retire(node.id, timeouts.RELEASE, only_if_idle=only_if_idle)]

    def force(self, node: RosterEntry, why: str, seconds: float) -> list[Result]:
        if node.id in self._forced:
            return []
        if node.state is not NodeState.READY:
            return self.let_go(node, why)
        node.is_leaving, self._why[node.id], self._forced[node.id] = True, why, self._age + seconds
        told = Note(NoteKind.INFO, f"{node.label} takes no more tasks: {why}")
        return [Retire(node.id, seconds, is_forced=True), told]

    def out_of_time(self, node: RosterEntry, left: float) -> list[Result]:
        why = f"its own time limit is {text.duration(max(0, left))} away"
        return self.force(node, why, left - timeouts.TIME_TO_STOP)

    def retired(self, report: Retired) -> list[Result]:
        node = self.roster.nodes[report.rank]
        if not (node.is_leaving and node.is_present) or (report.stays and node.id in self._forced):
            return []
        if not report.stays:
            return self.let_go(node, self._why[node.id])
        node.is_leaving = False
        if not report.why:
            return []
        self._not_before[node.id] = self._age + TRY_AGAIN
        return [Note(NoteKind.INFO, f"{node.label} stays for now: {report.why}", f"{node.id} {report.why[:12]}")]

    def let_go(self, node: RosterEntry, why: str) -> list[Result]:
        outcome = Outcome(State.SUCCEEDED, 0, f"{node.label} has left the job: {why}.", cause=Cause.REQUEST)
        node.state, node.release, node.usage = NodeState.DRAINING, Stop(outcome, is_release=True), None
        self._stopping[node.id] = self._age if node.closed is None else -math.inf  # it has hung up already
        self._forced.pop(node.id, None)
        if node.info:
            self.left.append(node.info)
        told = Note(NoteKind.INFO, f"{outcome.reason} The job has {text.count(len(self.roster.active()), 'node')}.")
        return [Send(node.id, node.release), RemoveWorkers(node.id), Left(node.id), told, Save()]

    def let_all_go(self) -> list[Result]:
        """A stage has ended, and with it all that they had to hand over."""
        leaving = [node for node in self.roster.active() if node.is_leaving]
        return [result for node in leaving for result in self.let_go(node, self._why[node.id])]

    def taken_away(self, node: RosterEntry, why: str) -> list[Result]:
        """It has gone already."""
        found = self.let_go(node, why)
        node.state, node.is_gone = NodeState.LEFT, True
        del self._stopping[node.id]
        self.usage.lost(node.id)
        return found

    def hung_up(self, node: RosterEntry) -> list[Result]:
        if self._stopping.pop(node.id, None) is None:
            return []
        node.state = NodeState.LEFT
        if node.is_joiner or not node.info:
            self.usage.lost(node.id)
            return []
        return [GiveBack(node.id, node.info.name)]

    def given_back(self, answer: GivenBack) -> list[Result]:
        if not answer.refusal:
            self.usage.lost(answer.node)
            self.roster.nodes[answer.node].is_gone = True
            return []
        self.can_shrink = False
        refused = f"Slurm would not take {self.roster.nodes[answer.node].label} back ({answer.refusal})"
        return [warning("no shrinking", f"{refused}, {NO_SHRINKING}")]

    def tick(self, seconds: float) -> list[Result]:
        self._age += seconds
        found: list[Result] = []
        for rank, due in list(self._forced.items()):
            if self._age >= due and self.roster.nodes[rank].is_present:
                found += self.let_go(self.roster.nodes[rank], f"{self._why[rank]}, so its last tasks run again")
        for rank, since in list(self._stopping.items()):
            if self._age - since > timeouts.LEFT:  # it is frozen, or out of reach
                node = self.roster.nodes[rank]
                found += self.hung_up(node)
                if node.slurm_id:
                    found.append(CancelJoiner(node.slurm_id))
        return found
