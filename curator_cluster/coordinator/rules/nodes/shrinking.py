"""Gives nodes of the first allocation back to Slurm.

Slurm kills what runs on a node that it takes, so a node is emptied first. To empty none in vain, the nodes stay at work
until Slurm has passed a trial, which changes nothing. Each change needs a new trial: after one, Slurm refuses the next
until its database has caught up, and older releases with no database refuse for good.
"""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import GiveBack
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.events import GivenBack
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.roster import RosterEntry, labels
from curator_cluster.coordinator.rules.usage_meter import UsageMeter
from curator_cluster.protocol.messages import warning

BACK_OFF = (0.5, 1, 1, 2, 4, 15, 60, 300)  # seconds, after each refusal in a row
GATHER = 5  # seconds that an empty node waits for others that are leaving, so that one change takes all
QUIET_REFUSALS = 5  # in a row, that are not worth a warning if Slurm says that they will pass
NO_SHRINKING = "so the nodes of the first allocation stay to the end. Start with few, and let the job grow."


class Shrinking:
    def __init__(self, job: JobContext, usage: UsageMeter) -> None:
        self.job, self.clock, self.out, self.usage = job, job.clock, job.out, usage
        self.has_begun = False
        self.is_allowed: bool | None = None  # None until Slurm has taken or forbidden the trial
        self.batch_host = ""
        self._has_passed_trial = False  # since the last change
        self._emptied: list[RosterEntry] = []  # and still billed
        self._gather_until = 0.0
        self._asked_about: list[RosterEntry] | None = None  # None unless a call is under way
        self._refusals = 0
        self._not_before = 0.0

    @property
    def may_empty_node(self) -> bool:
        return self._has_passed_trial and not self._emptied

    def could_take(self, node: RosterEntry) -> bool:
        return bool(node.id and not node.joiner and node.info and node.info.name != self.batch_host)

    def begin(self) -> None:
        self.has_begun = True
        self.ask_if_due()

    def give_back(self, node: RosterEntry) -> None:
        self._gather_until = self._gather_until if self._emptied else self.clock.age + GATHER
        self._emptied.append(node)
        self.ask_if_due()

    def ask_if_due(self) -> None:
        if self._asked_about is None and self.clock.age >= self._not_before and self._has_question():
            self._asked_about = list(self._emptied)
            self.out.add(GiveBack([node.info.name for node in self._emptied if node.info]))

    def _has_question(self) -> bool:
        roster = self.job.roster
        if self.job.is_ending or not self.has_begun:
            return False
        if self._emptied:
            are_more_leaving = any(map(self.could_take, roster.in_state(states.Draining, states.Stopping)))
            return not are_more_leaving or self.clock.age >= self._gather_until
        # Also after a ban, which may have been a fault that we do not know as a passing one.
        return not self._has_passed_trial and (self.is_allowed is None or any(map(self.could_take, roster.active())))

    def answered(self, answer: GivenBack) -> None:
        nodes, self._asked_about = self._asked_about or [], None
        self._has_passed_trial = not (answer.refusal or nodes)
        if answer.refusal:
            self._refused(answer, nodes)
            return
        self.is_allowed, self.batch_host, self._refusals = True, answer.batch_host, 0
        for node in nodes:
            assert isinstance(node.state, states.Left)
            self._emptied.remove(node)
            self.usage.stop_billing(node.id)
            self.job.roster.move(node, states.Left(node.state.order, has_exited=True))
        self.ask_if_due()

    def _refused(self, answer: GivenBack, nodes: list[RosterEntry]) -> None:
        pause = BACK_OFF[min(self._refusals, len(BACK_OFF) - 1) if answer.will_pass else -1]
        self._refusals, self._not_before = self._refusals + 1, self.clock.age + pause
        if not answer.will_pass:
            self.is_allowed = False
            refused = f"Slurm would not take {labels(nodes)} back" if nodes else "this site forbids a job to shrink"
            self.out.note(warning("no shrinking", f"{refused} ({answer.refusal}), {NO_SHRINKING}"))
        elif self._refusals > QUIET_REFUSALS:
            again = f"It is asked again in {text.duration(pause)}"
            self.out.note(warning("slow shrinking", f"Slurm cannot shrink the job now ({answer.refusal}). {again}."))
