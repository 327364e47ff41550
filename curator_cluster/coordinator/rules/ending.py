"""Ends a job: from the first cause until the other nodes have stopped.

    a verdict --rank 0's command has stopped--> all are told to `Stop` --they hang up, or time is up--> `OthersGone`

With no cluster to keep for the command, all are told at once. The first cause gives the verdict, and later ones are
dropped. Three things may still correct it: the signal that killed a command, a marker that another node wrote first,
and a marker that cannot be written.
"""

from __future__ import annotations

from dataclasses import replace

from curator_cluster.coordinator.rules.actions import EXTRA_TASKS, MarkEarly, OthersGone, Record, Save, Say
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.health.work_watch import WorkWatch
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.roster import RosterEntry
from curator_cluster.coordinator.rules.stages.sequence import StageSequence
from curator_cluster.errors import Cause, Outcome, State
from curator_cluster.jobdir.state import Phase
from curator_cluster.jobdir.verdict import Verdict
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import CodeDiffers, Stop, warning
from curator_cluster.protocol.reports import NoteKind
from curator_cluster.render import verdict_text


class Ending:
    def __init__(self, job: JobContext, stages: StageSequence, watch: WorkWatch) -> None:
        self.job, self.roster, self.clock, self.out = job, job.roster, job.clock, job.out
        self.stages, self.watch = stages, watch
        self.outcome: Outcome | None = None  # the verdict in words
        self._verdict: Verdict | None = None  # None too if another node's marker stands in its place
        self._reported_by: int | None = None
        self._began = 0.0
        self._stop_sent: float | None = None
        self._are_others_gone = False
        self._other_code: list[str] = []

    def begin(self, cause: Outcome, reported_by: int | None = None, min_nodes: int | None = None) -> None:
        if self.job.is_ending:
            return
        self.job.phase, self._began, self._reported_by = Phase.STOPPING, self.clock.age, reported_by
        self.watch.diagnostics.note_running_tasks()
        verdict = replace(self._in_stage(self._judged(cause)), min_nodes=min_nodes, code_differs=self._other_code)
        self._decide(verdict)
        self.out.add(Record("the job is ending", is_milestone=True), Save())
        self.out.send(0, Stop(cause))  # a command that has failed needs no time to save, whatever the job's state
        if cause.state is State.INTERRUPTED:  # a SIGKILL may follow at any moment
            self.out.add(MarkEarly(verdict_text.outcome_of(replace(verdict, tasks=self.watch.evidence()))))
        if not self.job.settings.has_cluster:
            self.stop_others()

    def _judged(self, cause: Outcome) -> Verdict:
        shards, verdict = self.watch.shards, Verdict(cause)
        if cause.cause is Cause.COMMAND and cause.state is State.FAILED:
            verdict = replace(verdict, memory_kills=self.out.note_counts[NoteKind.MEMORY_KILL])
            if shards.is_answer_to_warning(cause):
                cause = replace(cause, state=State.INTERRUPTED, out_of_time=True)
                verdict = replace(verdict, cause=cause, follows_warning=True)
        if cause.exit_code and shards.unfinished:
            verdict = replace(verdict, unfinished_shards=shards.unfinished)
            if cause.out_of_time and not (shards.has_finished_any or self.stages.has_finished_any):
                verdict = replace(verdict, cause=replace(cause, out_of_time=False), made_no_progress=True)
        return verdict

    def _in_stage(self, verdict: Verdict) -> Verdict:
        if not self.stages.name or not verdict.cause.exit_code:
            return verdict
        stage = "" if verdict.cause.stage else self.stages.doubted or self.stages.name
        return replace(verdict, stage=stage, last_succeeded=self.stages.last_succeeded)

    def _decide(self, verdict: Verdict) -> None:
        self._verdict = replace(verdict, code_differs=self._other_code)
        self.outcome = verdict_text.outcome_of(self._verdict)

    def code_differs(self, report: CodeDiffers) -> None:
        """The verdict says it again, because a long output hides a line from its start."""
        self._other_code = report.in_any_stage
        if report.now:
            words = f"stage {self.stages.name}: " * bool(self.stages.name) + verdict_text.other_code(report.now)
            self.out.note(warning(words, f"{words}."))

    # What may still correct the verdict

    def signalled(self, node: RosterEntry, signal: Outcome) -> None:
        """Where Slurm signals every process, the command may be gone before its node hears the signal."""
        was_process = self._verdict and self._verdict.cause.cause in (Cause.COMMAND, Cause.SETUP)
        is_soon = self.job.phase is Phase.STOPPING and self.clock.since(self._began) <= timeouts.SIGNAL_RACE
        is_about_later_stage = self._verdict and self.stages.doubted not in ("", self._verdict.stage)
        if (was_process and is_soon and self._reported_by == node.id) or is_about_later_stage:
            self._decide(self._in_stage(Verdict(signal)))

    def marker_found(self, outcome: Outcome) -> None:
        self.begin(outcome)
        self._verdict, self.outcome = None, outcome

    def marker_failed(self, trouble: str) -> None:
        assert self.outcome
        if not self.outcome.exit_code:  # whoever waits for the marker would wait for ever
            self._decide(replace(self._verdict or Verdict(self.outcome), marker_trouble=trouble))
        elif self.outcome.cause is not Cause.SETTINGS:  # which names the directory already
            self.out.add(Say(f"warning: {trouble}"))

    # The other nodes

    @property
    def stop_order(self) -> Stop | None:
        """None for as long as the command keeps its cluster."""
        return Stop(self.outcome, is_verdict=True) if self.outcome and self._stop_sent is not None else None

    def stop_others(self) -> None:
        if not self.outcome or self._stop_sent is not None:
            return
        self._stop_sent, order = self.clock.age, Stop(self.outcome, is_verdict=True)
        for node in self.roster.others_present():
            if node.connection.closed is None:
                self.tell_to_stop(node, order)
        self.out.send(EXTRA_TASKS, order)
        self.check_others_gone()

    def tell_to_stop(self, node: RosterEntry, order: Stop) -> None:
        self.roster.move(node, states.Stopping(order, self.clock.age))
        self.out.send(node.id, order)

    def check_others_gone(self) -> None:
        if not self.outcome or self._stop_sent is None or self._are_others_gone:
            return
        if self.job.settings.has_cluster:
            time_to_stop = timeouts.workers_close(self.outcome.exit_code == 0) + timeouts.PING
        else:
            time_to_stop = self.job.settings.grace_period + 2 * timeouts.PING
        waited = self.clock.since(self._stop_sent)
        if waited < time_to_stop and self.roster.in_state(states.Stopping):
            return
        # Nodes that share no files with us can hear of a failure only by arriving.
        must_be_told = self.job.placement.leader and self.outcome.state is State.FAILED
        if must_be_told and waited < timeouts.LINGER and self.roster.in_state(*states.ABSENT):
            return
        self._are_others_gone = True
        self.out.add(OthersGone())

    def finish(self) -> None:
        """All on rank 0 has stopped, so the scheduler has given its last account of the tasks."""
        assert self.outcome
        if not self.outcome.exit_code:
            self.watch.warn_at_success()
        if self._verdict:
            self._decide(replace(self._verdict, tasks=self.watch.evidence()))
        self.job.phase = Phase.ENDED
        self.out.add(Record("all is stopped", is_milestone=True))
