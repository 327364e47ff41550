"""The coordinator's rules as a whole: `handle(event) -> actions`.

    starting --rank 0 reports `Running`--> running --a verdict--> stopping --`Finished`--> ended

Rank 0's own agent is node 0, and sends and gets the same messages as the others. Each stage of a job file goes from
starting to running again, with a cluster of its own. This file hands each event to the rule that decides it:

    nodes/         the states of a node; whether it is still there, and how it starts, joins, leaves or is lost
    scaling/       how many nodes the job should have
    stages/        which stage is next; how `cc.stage` replaces only the workers
    health/        whether the cluster or its tasks are stuck, or idle
    time_limit.py  when to warn the command
    ending.py      the verdict, and how the nodes stop
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from curator_cluster import text
from curator_cluster.coordinator.rules import events
from curator_cluster.coordinator.rules.actions import EXTRA_TASKS, Accept, Action, Record, Refuse, Save, Say
from curator_cluster.coordinator.rules.clock import Clock
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.ending import Ending
from curator_cluster.coordinator.rules.events import Event
from curator_cluster.coordinator.rules.health.idleness import Idleness
from curator_cluster.coordinator.rules.health.work_watch import WorkWatch
from curator_cluster.coordinator.rules.membership import Tick
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.admission import Admission
from curator_cluster.coordinator.rules.nodes.barriers import Barriers
from curator_cluster.coordinator.rules.nodes.connections import Connections
from curator_cluster.coordinator.rules.nodes.drain import Drain
from curator_cluster.coordinator.rules.nodes.lifetimes import Lifetimes
from curator_cluster.coordinator.rules.nodes.losses import Losses
from curator_cluster.coordinator.rules.nodes.roster import Loss, Roster, RosterEntry
from curator_cluster.coordinator.rules.scaling import demand
from curator_cluster.coordinator.rules.scaling.autoscaler import Autoscaler
from curator_cluster.coordinator.rules.stages.sequence import StageSequence
from curator_cluster.coordinator.rules.stages.worker_swap import WorkerSwap
from curator_cluster.coordinator.rules.time_limit import TimeLimit
from curator_cluster.coordinator.rules.usage_meter import UsageMeter
from curator_cluster.errors import BadInput, Cause, Outcome, Problem, State, cluster_failed, exited_early
from curator_cluster.jobdir.state import Phase
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import engine_messages, messages, timeouts
from curator_cluster.protocol.messages import Begin, Hello, Note, Ping, Stop, Warn, warning
from curator_cluster.protocol.reports import NoteKind
from curator_cluster.protocol.work import Shards
from curator_cluster.settings import Settings

CLOSED_HINT = "its log says why, such as a client's shutdown() or Dask's idle-timeout."
AT_TIME_LIMIT = "the job reached its time limit."
STOPPED = 128 + signal.SIGTERM


class Coordinator:
    def __init__(self, settings: Settings, placement: Placement, log_dir: str = "", billed_before: float = 0) -> None:
        self.job = job = JobContext(settings, settings, placement, Clock(billed_before), Roster(placement))
        self.roster, self.out, self.log_dir = job.roster, job.out, log_dir
        self.usage, self.connections, self.barriers = UsageMeter(job), Connections(job), Barriers(job, 0, log_dir)
        self.time_limit, self.idleness = TimeLimit(job), Idleness(job)
        self.stages = StageSequence(job, self.usage)
        self.watch = WorkWatch(job, self.stages)
        self.swap = WorkerSwap(job, self.stages, self.connections, self.watch)
        self.drain = Drain(job, self.usage)
        self.admission, self.lifetimes = Admission(job, self.swap), Lifetimes(job, self.drain)
        self.autoscaler = Autoscaler(job, self.drain, self.lifetimes)
        self.ending = Ending(job, self.stages, self.watch)
        self.losses = Losses(job, self.connections, self.drain, self.autoscaler, self.ending)
        self._changes_seen = 0

        self._always: dict[type, Callable[[Any], None]] = {
            Tick: self._tick,
            Hello: self._hello,
            events.Received: self._received,
            events.Disconnected: self._disconnected,
            engine_messages.Sampled: self._sampled,
            Shards: self._shards_reported,
            messages.JoinRequest: self._join_requested,
            messages.ScaleRequest: self._scale_requested,
            events.ScaleSettled: lambda event: self.autoscaler.settled(event.answer),
            events.NodeQueued: self._node_queued,
            events.GivenBack: self._given_back,
            events.VerdictFound: lambda event: self.ending.marker_found(event.outcome),
            events.CommandStopped: lambda _: self.ending.stop_others(),
            events.Finished: self._finished,
            events.MarkerFailed: lambda event: self.ending.marker_failed(event.trouble),
        }
        # Once the job has a verdict, these events change nothing.
        self._until_verdict: dict[type, Callable[[Any], None]] = {
            events.NoteFound: self._note_found,
            events.NodesChecked: self._nodes_checked,
            engine_messages.Retired: self.drain.retired,
            engine_messages.Unreachable: self.losses.unreachable,
            engine_messages.RayletDead: self._raylet_dead,
            events.QueueListed: self.autoscaler.requests.listed,
            events.StagesRead: self._stages_read,
            engine_messages.StageRequested: self.swap.requested,
            engine_messages.WorkersPaused: self.swap.workers_paused,
            events.DeadlineChecked: self._deadline_checked,
            events.Holding: self._holding,
            events.NotebookChecked: self._notebook_checked,
            messages.RenewRequest: lambda _: self.idleness.renew_lease(),
            events.StopRequested: lambda request: self._stop_by(request.by),
        }

    def handle(self, event: Event) -> list[Action]:
        if handler := self._always.get(type(event)):
            handler(event)
        elif not self.job.is_ending:
            self._until_verdict[type(event)](event)
        while self.roster.changes != self._changes_seen and not self.job.is_ending:
            self._changes_seen = self.roster.changes
            self._in_turn(self._advance_swap, self._pass_barriers, self._start_joiners)
        return self.out.take()

    @property
    def phase(self) -> Phase:
        return self.job.phase

    @property
    def verdict(self) -> Outcome | None:
        return self.ending.outcome

    @property
    def has_nodes_left_behind(self) -> bool:
        """Whether some node of the first allocation may still be running, frozen or out of reach."""
        return any(node.id and not (node.has_exited or node.joiner) for node in self.roster.nodes.values())

    def _in_turn(self, *rules: Callable[[], None]) -> None:
        """Runs rules in order. Each may end the job, and then the rest do not run."""
        for rule in rules:
            if not self.job.is_ending:
                rule()

    # Connections

    def _hello(self, hello: Hello) -> None:
        stop = self.ending.stop_order
        if hello.is_extra_task:
            self.out.add(Accept(EXTRA_TASKS))
            self.out.send(EXTRA_TASKS, stop or Ping())
            return
        if not (node := self.connections.greet(hello)):
            self.out.add(Refuse(cluster_failed(f"the job has no place for rank {hello.rank}.")))
            return
        self.out.add(Accept(node.id))
        if hello.version != messages.VERSION:
            other = f"{node.label} runs another release of curator-cluster: run the same image or environment on all."
            self.losses.lose([Loss([node], cluster_failed(other))])
        match node.state:
            case states.Lost(outcome):
                self.out.send(node.id, Stop(outcome))
            case states.Stopping(order) | states.Left(order):
                self.out.send(node.id, order if order.is_release else stop or order)
            case _ if stop:
                self.ending.tell_to_stop(node, stop)
            case _:
                self.connections.repeat_orders(node)
        self.losses.rule_out_death(node)

    def _disconnected(self, event: events.Disconnected) -> None:
        node = self.roster.nodes[event.node]
        match node.state:
            case states.Lost(outcome):
                self.roster.move(node, states.Lost(outcome, has_exited=True))
            case states.Stopping(order) if not self.job.is_ending:
                self.drain.has_stopped(node, order, has_exited=True)
            case states.Stopping(order) | states.Left(order):
                self.roster.move(node, states.Left(order, has_exited=True))
                self.ending.check_others_gone()
            case _:
                self.connections.closed(node)

    def _nodes_checked(self, held: events.NodesChecked) -> None:
        taken = self.connections.taken_away(held.names)
        for node in taken:
            self.drain.taken_away(node)
        for node in taken:
            self.losses.rule_out_death(node)

    def _note_found(self, event: events.NoteFound) -> None:
        node = self.roster.nodes.get(event.node)
        if node and isinstance(node.state, states.Lost) and event.outcome:
            self.roster.move(node, states.Lost(node.state.outcome, has_exited=True))
        elif node and node.id and (event.outcome or node.is_in(*states.ABSENT)):
            outcome = event.outcome or exited_early(node.label, event.container_error)
            self.losses.lose([Loss([node], outcome, have_exited=True)])

    # What the nodes report

    def _received(self, event: events.Received) -> None:
        node, report = self.roster.nodes[event.node], event.report
        self.connections.heard(node)
        is_released = isinstance(node.state, states.Stopping | states.Left) and node.state.order.is_release
        if is_released or node.is_in(states.Lost):
            return
        if isinstance(report, messages.Alive):
            self.usage.measured(node, report.usage)
        elif isinstance(report, Note):
            if node.id == 0 or report.number > node.connection.notes_received:
                node.connection.notes_received = report.number
                self.out.note(report)
        elif isinstance(report, messages.CodeDiffers):
            self.ending.code_differs(report)
        elif isinstance(report, messages.Ended):
            self._node_ended(node, report.outcome)
        elif self.job.is_ending:
            return
        elif isinstance(report, messages.Prepared | messages.Switched):
            self.swap.received(node, report)
            self._advance_swap()
        elif isinstance(report, messages.Leaving):
            self.drain.force(node, report.why, timeouts.FORCED_LEAVE)
        elif report.generation == (node.joiner.begin.generation if node.joiner else self.stages.first_generation):
            self._progressed(node, report)

    def _progressed(self, node: RosterEntry, report: messages.Report) -> None:
        """Any report may come twice, and then finds the node in a later state."""
        if isinstance(report, messages.Joined):
            self.barriers.joined(node, report)
        elif isinstance(report, messages.Ready) and node.is_in(states.Starting):
            self.roster.move(node, states.Working())
            self.admission.ready(node)
            if node.joiner:
                self.autoscaler.ready()
        elif isinstance(report, messages.Done) and self.roster.may_move(node, states.Finished):
            self.roster.move(node, states.Finished())
        elif isinstance(report, messages.Running):
            self.job.phase = Phase.RUNNING
            self.stages.command_started()
            self.idleness.renew_lease()
            self.autoscaler.command_started()

    def _node_ended(self, node: RosterEntry, outcome: Outcome) -> None:
        if outcome.cause is Cause.SIGNAL:
            self.stages.signalled()
            if self.job.settings.lease and self.time_limit.has_passed:  # a `cc.Cluster`, whose owner sees only this
                outcome = replace(outcome, reason=AT_TIME_LIMIT)
        if not self.job.is_ending:
            self.losses.node_ended(node, outcome)
        elif outcome.cause is Cause.SIGNAL:
            self.ending.signalled(node, outcome)

    def _sampled(self, event: engine_messages.Sampled) -> None:
        self.usage.loaded(event.loads)
        self.watch.sampled(event)
        self.lifetimes.sampled(self.watch.diagnostics.work)
        self._resize()

    def _raylet_dead(self, event: engine_messages.RayletDead) -> None:
        if event.generation == self.stages.first_generation:
            self.losses.raylet_dead(event)

    def _shards_reported(self, shards: Shards) -> None:
        shards.stage = self.stages.name
        self.stages.count_shards(shards, self.watch.shards.calls.get(shards.output))
        self.watch.diagnostics.shards_reported(shards)
        if not self.job.settings.serves_notebook and (stop := self.watch.shards.stop_for_time_limit()):
            self.ending.begin(stop)

    # What waits for the nodes

    def _advance_swap(self) -> None:
        self.losses.lose(self.swap.advance())

    def _start_joiners(self) -> None:
        self.losses.lose(self.admission.start_joiners(self.barriers.start))

    def _pass_barriers(self) -> None:
        if not self.barriers.start and not self.roster.without_plan():
            try:
                self.connections.broadcast(self.barriers.pass_first())
            except Problem as problem:
                self.ending.begin(problem.outcome)
            self.stages.describe(self.roster.shown or [])
        if not (start := self.barriers.start):
            return
        has_cluster = self.job.settings.has_cluster
        is_done = self.roster.nodes[0].is_in(states.Finished) if has_cluster else self.roster.are_all_finished()
        if is_done and self.stages.name:
            self.stages.succeed()
            self._next_stage()
        elif is_done:
            reason = f"the command exited with code 0 on {text.count(sum(map(len, start.ranks)), 'rank')}."
            self.ending.begin(Outcome(State.SUCCEEDED, 0, reason, cause=Cause.COMMAND), reported_by=0)
        elif has_cluster:
            self.barriers.pass_second_if_ready()

    # Size

    def _join_requested(self, request: messages.JoinRequest) -> None:
        max_nodes = self.autoscaler.range.most if self.autoscaler.range else None
        if self.verdict:
            self.out.add(messages.JoinReply(cluster_failed(f"the job has ended: {self.verdict.reason}")))
        elif why_not := self.admission.refusal(request, max_nodes):
            self.out.add(messages.JoinReply(BadInput(why_not).outcome))
            self.out.note(Note(NoteKind.WARNING, f"warning: {request.name} could not join: {why_not}"))
        else:
            node = self.admission.admit(request)
            self.usage.add(node.id, request.billed)
            self.lifetimes.add(node, request)
            self.autoscaler.joined(node, request.billed)
            self.out.add(messages.JoinReply(node=node.id))

    def _scale_requested(self, request: messages.ScaleRequest) -> None:
        if self.verdict:
            self.out.add(messages.Scaled(cluster_failed(f"the job has ended: {self.verdict.reason}")))
        else:
            self.autoscaler.requested(request)
            self._resize()

    def _given_back(self, answer: events.GivenBack) -> None:
        self.drain.shrinking.answered(answer)
        self._resize()

    def _node_queued(self, answer: events.NodeQueued) -> None:
        self.autoscaler.requests.answered(answer)
        self._resize()

    def _resize(self) -> None:
        if self.autoscaler.has_goal and self.job.phase is Phase.RUNNING and not self.swap.is_under_way:
            sample = self.watch.health.fresh_sample
            self.autoscaler.decide(sample, self._demand(), may_grow=not self.time_limit.is_too_late_to_grow)

    def _demand(self) -> demand.Demand:
        if not (sample := self.watch.health.fresh_sample):
            return demand.Demand()
        guess = demand.UNTRIED_TASK if self.job.placement.is_scheduler_only else 0
        return demand.of(sample, self.watch.diagnostics.work, self.watch.shards.calls.values(), guess)

    # Stages

    def _stages_read(self, event: events.StagesRead) -> None:
        self.stages.skip(event.finished)
        self._next_stage()

    def _next_stage(self) -> None:
        stages, index = self.stages, self.stages.next_index()
        if index is None:
            self.ending.begin(stages.success(), reported_by=0)
            return
        if self.time_limit.is_near and stages.has_finished_any:
            self._end_before(stages.listed[index].name)
            return
        self.drain.stop_all()
        stages.keep_work(stages.first_generation, self.watch.diagnostics.work)
        stages.begin(index)
        self.job.settings, self.job.phase = stages.settings, Phase.STARTING
        for node in self.roster.active():
            if not node.is_in(states.Expected):
                self.roster.move(node, states.Planning())
        self.swap.begin_stage()
        self.admission.begin_stage()
        self.watch.begin_stage()
        self.barriers = Barriers(self.job, stages.first_generation, self.log_dir)
        self.out.add(Say(f"{stages.title} begins"), Record(f"{stages.title} begins", is_milestone=True), Save())
        self.connections.broadcast(Begin(stages.first_generation, index))

    # Time

    def _tick(self, tick: Tick) -> None:
        self.job.clock.advance(tick.seconds, tick.now)
        self.connections.ping()
        self.ending.check_others_gone()
        self._in_turn(
            self.losses.check,
            self._check_time_limit,
            self._check_joiners,
            self.drain.check,
            self.autoscaler.requests.check,
            self._resize,
            self._check_work,
        )

    def _check_joiners(self) -> None:
        self.losses.lose(self.admission.overdue())  # which never ends the job
        self._start_joiners()
        if self.lifetimes.has_any:
            queue_wait = self.autoscaler.requests.queue_wait
            self.lifetimes.check(self.time_limit.deadline, queue_wait, self.watch.health.sample, self._demand())
        if self.autoscaler.worker_jobs and (hopeless := self.autoscaler.worker_jobs.hopeless()):
            self.ending.begin(hopeless)

    def _check_work(self) -> None:
        health, are_workers_starting = self.watch.health, self.job.phase is Phase.STARTING or self.swap.is_under_way
        if are_workers_starting:
            health.forget_idleness()
        if health.is_closed and are_workers_starting:
            self.ending.begin(cluster_failed(f"the scheduler was closed while workers were starting: {CLOSED_HINT}"))
        elif self.job.phase is Phase.STARTING:
            self.losses.lose(self.barriers.overdue())
        elif self.swap.is_under_way:  # so the workers may well be gone, or idle
            self.watch.diagnostics.end_overdue_tasks()
            self.losses.lose(self.swap.overdue())
        elif stall := self.watch.check():
            self.ending.begin(stall)
        if self.job.phase is Phase.RUNNING:
            self._stop_by(self.idleness.check(health))

    def _deadline_checked(self, event: events.DeadlineChecked) -> None:
        self.time_limit.checked(event.deadline)
        self._check_time_limit()

    def _check_time_limit(self) -> None:
        if self.time_limit.has_just_come_near():
            self._warn_command()
        if self.time_limit.must_end:
            self._end_out_of_time(AT_TIME_LIMIT)

    def _warn_command(self) -> None:
        settings = self.job.settings
        if self.job.phase is Phase.STARTING and self.stages.has_finished_any:
            self._end_before(self.stages.name)
        elif self.job.phase is Phase.STARTING:  # so a crash of the command will be no answer to a warning
            late = f"the command had not started, so it gets no SIGUSR1: lower {settings.named('warn_before')}."
            self.out.note(warning("deadline", late))
        elif not settings.serves_notebook:
            self.watch.shards.warned()
            self.connections.broadcast(Warn())

    # The end

    def _end_before(self, stage: str) -> None:
        self._end_out_of_time(f"the time limit is near, so stage {stage} was not started.", stage)

    def _end_out_of_time(self, reason: str, stage: str | None = None) -> None:
        self.ending.begin(
            Outcome(State.INTERRUPTED, STOPPED, reason, out_of_time=True, cause=Cause.TIME_LIMIT, stage=stage)
        )

    def _holding(self, event: events.Holding) -> None:
        self.idleness.has_notebook = event.has_notebook

    def _notebook_checked(self, event: events.NotebookChecked) -> None:
        self._stop_by(self.idleness.notebook_checked(event.idle, self.watch.health))

    def _stop_by(self, what: str) -> None:
        """Nothing happens if `what` is empty."""
        if what and self.job.settings.serves_notebook:
            self.ending.begin(Outcome(State.SUCCEEDED, 0, f"the job was ended by {what}.", cause=Cause.REQUEST))
        elif what:
            reason = f"the command was stopped by {what}."
            self.ending.begin(Outcome(State.INTERRUPTED, STOPPED, reason, cause=Cause.REQUEST))

    def _finished(self, event: events.Finished) -> None:
        self.job.clock.advance(0, event.now)
        self.ending.finish()
