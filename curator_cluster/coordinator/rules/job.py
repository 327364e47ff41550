"""The rules of a job: `handle(event) -> actions`, with no socket, file or clock.

    starting --rank 0 reports `Running`--> running --a verdict--> stopping --`Finished`--> ended

Rank 0's own agent is node 0, and sends and gets the same messages as the others. Each stage of a job file goes
from starting to running again, with a cluster of its own. This file has what decides between the phases. It asks:

    connections.py                        whether a node is still there
    start.py                              whether all have joined, and are ready
    stages.py, changeover.py              which stage is next; how `cc.stage` replaces only the workers
    arrivals.py, departures.py, sizing.py how nodes come and go
    health.py, oversight.py               whether the cluster or its tasks are stuck
    time_limit.py                         when to warn the command
    ending.py                             how the nodes stop, once there is a verdict

The first cause gives the verdict, in `_end`, and its echoes are dropped. Three things may still correct
it: the signal that killed a command, a marker that another node wrote first, and one that cannot be written.
What the tasks did is added last, once the scheduler has given its final account.

Time is the sum of the ticks, so a job that is suspended as a whole notices nothing.
"""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Callable, Iterable
from typing import Any

from curator_cluster import text
from curator_cluster.coordinator.rules import actions, events
from curator_cluster.coordinator.rules.actions import EXTRA_TASKS, Accept, Action, Loss, Record, Refuse, Save, Say, Send
from curator_cluster.coordinator.rules.ending import Ending, SecondaryFailure
from curator_cluster.coordinator.rules.events import Event
from curator_cluster.coordinator.rules.health.cluster_health import ClusterHealth
from curator_cluster.coordinator.rules.health.shard_calls import ShardCalls
from curator_cluster.coordinator.rules.health.task_diagnostics import TaskDiagnostics
from curator_cluster.coordinator.rules.membership import Tick
from curator_cluster.coordinator.rules.nodes import barriers
from curator_cluster.coordinator.rules.nodes.admission import Admission
from curator_cluster.coordinator.rules.nodes.connections import Connections
from curator_cluster.coordinator.rules.nodes.drain import Drain, Left
from curator_cluster.coordinator.rules.nodes.roster import ACTIVE, NodeState, Roster, RosterEntry
from curator_cluster.coordinator.rules.notes import Notes
from curator_cluster.coordinator.rules.scaling import demand
from curator_cluster.coordinator.rules.scaling.autoscaler import Autoscaler
from curator_cluster.coordinator.rules.stages.sequence import StageSequence
from curator_cluster.coordinator.rules.stages.worker_swap import WorkerSwap
from curator_cluster.coordinator.rules.time_limit import Moment, TimeLimit
from curator_cluster.coordinator.rules.usage_meter import UsageMeter
from curator_cluster.errors import (
    CLUSTER_FAILED,
    BadInput,
    Cause,
    Outcome,
    Problem,
    State,
    cluster_failed,
    exited_early,
)
from curator_cluster.jobdir.state import Phase
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import messages, timeouts
from curator_cluster.protocol.engine_messages import (
    BinPack,
    RemoveWorkers,
    Retired,
    Sampled,
    StageRequested,
    WorkersPaused,
)
from curator_cluster.protocol.messages import Begin, Hello, Note, Order, Ping, Start, Stop, Warn, warning
from curator_cluster.protocol.reports import NodeInfo, NoteKind
from curator_cluster.protocol.work import Shards
from curator_cluster.settings import Settings

LAST_REQUEST = 60  # seconds before the time limit, after which no node is asked for
CLOSED_HINT = "its log says why, such as a client's shutdown() or Dask's idle-timeout."
STOPPED = 128 + signal.SIGTERM


class Coordinator:
    def __init__(self, settings: Settings, placement: Placement, log_dir: str = "", billed_before: float = 0) -> None:
        self.settings, self.placement, self.log_dir = settings, placement, log_dir
        self.phase = Phase.STARTING
        self.node_infos: list[NodeInfo] | None = None  # those that the job shows: None until all have joined
        self.roster = Roster(placement)
        self.connections = Connections(self.roster, settings.silence_timeout)
        self.barriers = barriers.Barriers(self.roster, settings, 0, log_dir)
        self.usage = UsageMeter(self.roster, billed_before)
        self.stages = StageSequence(settings, self.usage)
        self.calls = WorkerSwap(self.roster, self.stages)
        self.admission = Admission(self.roster, self.stages, self.calls)
        self.drain = Drain(self.roster, self.usage)
        self.sizing = Autoscaler(settings, placement, self.roster, self.drain)
        self.health, self.notes, self.shards = ClusterHealth(settings), Notes(), ShardCalls()
        self.diagnostics = self._earlier_diagnostics = TaskDiagnostics(
            settings, self.shards
        )  # of this stage, and the last
        self.time_limit = TimeLimit(settings, placement)
        self.ending: Ending | None = None
        self._echo: SecondaryFailure | None = None
        self._min_nodes = settings.fewest_nodes if settings.mode == "dask" else None
        self._standing: dict[type, Order] = {}  # the last order of each kind to all, for a node that dials again
        self._has_warned = False
        self._now = 0.0  # by the wall clock
        self._age = self._renewed = 0.0  # the sum of the ticks; and that when the lease was last renewed
        self._stage_ended: float | None = None  # its age then, while a signal that comes now may have been the cause
        self._actions: list[Action] = []
        self._handlers: dict[type, Callable[[Any], None]] = {
            Tick: self._tick,
            Hello: self._hello,
            events.DeadlineChecked: self._deadline_checked,
            Sampled: self._sampled,
            Shards: self._shards_reported,
            events.StagesRead: self._stages_read,
            StageRequested: self._stage_requested,
            WorkersPaused: lambda report: self._apply(self.calls.drained(report)),
            messages.JoinRequest: self._join_requested,
            messages.ScaleRequest: self._scale_requested,
            messages.RenewRequest: lambda _: self._renew(),
            Retired: lambda report: self._apply(self.drain.retired(report)),
            events.SiteChecked: lambda site: self._resize(self.sizing.site_checked(site)),
            events.NodeQueued: lambda answer: self._resize(self.sizing.requests.answered(answer)),
            events.QueueListed: lambda listing: self._resize(self.sizing.requests.listed(listing)),
            events.GivenBack: lambda answer: self._apply(self.drain.given_back(answer)),
            events.NodesChecked: self._nodes_checked,
            events.Received: self._received,
            events.Disconnected: self._disconnected,
            events.NoteFound: self._note_found,
            events.StopRequested: self._stop_requested,
            events.VerdictFound: self._verdict_found,
            events.CommandStopped: lambda _: self._broadcast_stop(),
            events.Finished: lambda _: self._finish(),
            events.MarkerFailed: self._marker_failed,
        }

    def handle(self, event: Event) -> list[Action]:
        self._handlers[type(event)](event)
        actions, self._actions = self._actions, []
        return actions

    @property
    def verdict(self) -> Outcome | None:
        return self.ending.verdict if self.ending else None

    @property
    def has_nodes_left_behind(self) -> bool:
        """Whether some node may still be running, frozen or out of reach."""
        return any(node.id and not (node.is_gone or node.is_joiner) for node in self.roster.nodes.values())

    def _apply(self, steps: Iterable[Any]) -> None:
        """Carry out what one of the other rules has decided, unless the job is ending."""
        if self.ending:
            return
        for step in steps:
            if isinstance(step, Order):
                self._broadcast(step)
            elif isinstance(step, Note):
                self._note(step)
            elif isinstance(step, Outcome):
                self._end(step)
            elif isinstance(step, Loss):
                self._lose([self.roster.nodes[rank] for rank in step.nodes], step.outcome)
            elif isinstance(step, Left):
                self._unlist(step.node)
                self._go_on_with_fewer()
            elif isinstance(step, Settings):  # of the workers that `cc.stage` has just started
                self.settings = self.health.settings = step
                self.node_infos = self.roster.infos()
                self.diagnostics.workers_replaced(step)
            else:
                self._actions.append(step)

    def _send(self, node: RosterEntry, order: Order) -> None:
        self._actions.append(Send(node.id, order))

    def _broadcast(self, order: Order) -> None:
        self._standing[type(order)] = order
        nodes = (node for node in self.roster.nodes.values() if node.is_present)
        self._actions += [Send(node.id, order) for node in nodes if not (node.is_arriving and type(order) is Start)]

    def _note(self, *notes: Note) -> None:
        for note in notes:
            self._actions += self.notes.add(note)

    def _unlist(self, rank: int) -> list[NodeInfo]:
        self.node_infos = [info for info in self.node_infos or [] if info.rank != rank]
        return self.node_infos

    # Connections

    def _hello(self, hello: Hello) -> None:
        stop = self.ending.stop_order if self.ending else None
        if hello.is_extra_task:
            self._actions += [Accept(EXTRA_TASKS), Send(EXTRA_TASKS, stop or Ping())]
            return
        if not (node := self.connections.greet(hello)):
            self._actions.append(Refuse(cluster_failed(f"the job has no place for rank {hello.rank}.")))
            return
        self._actions.append(Accept(node.id))
        if hello.version != messages.VERSION:
            hint = "run the same image or environment on all."
            self._lose([node], cluster_failed(f"{node.label} runs another release of curator-cluster: {hint}"))
        if node.state is NodeState.LOST and node.loss:
            self._send(node, Stop(node.loss))
        elif node.release:
            self._send(node, node.release)
        elif stop:
            node.state = NodeState.DRAINING
            self._send(node, stop)
        else:
            self._send(node, Ping(self.connections.backup_writer(), node.notes_received))
            for order in self.admission.orders_for(node, list(self._standing.values())):
                self._send(node, order)
        self._clear_suspect(node)

    def _disconnected(self, event: events.Disconnected) -> None:
        node = self.roster.nodes[event.node]
        if node.is_present:
            self.connections.closed(node)
            may_shrink = self.placement.has_broker and self.barriers.start and self.settings.mode == "dask"
            if may_shrink and not node.is_joiner:
                self._apply(self.connections.ask_slurm_about(node))
            return
        node.is_gone = True
        if not self.ending:
            self._apply(self.drain.hung_up(node))
        if node.state is NodeState.DRAINING:
            node.state = NodeState.LEFT
            if self.ending:
                self._actions += self.ending.check_others_gone()

    def _nodes_checked(self, held: events.NodesChecked) -> None:
        if self.ending:
            return
        for node in self.connections.taken_away(held.names):
            self._apply(self.drain.taken_away(node, "it was taken out of the allocation"))
            self._clear_suspect(node)

    def _note_found(self, event: events.NoteFound) -> None:
        node = self.roster.nodes.get(event.node)
        if node and node.id and (event.outcome or node.state is NodeState.EXPECTED):
            node.is_gone = True
            self._lose([node], event.outcome or exited_early(node.label))

    # What the nodes report

    def _received(self, event: events.Received) -> None:
        node, report = self.roster.nodes[event.node], event.report
        self.connections.heard(node)
        if node.state is NodeState.LOST or node.release:
            return
        if isinstance(report, messages.Alive):
            node.usage = report.usage
            if report.usage:
                self.usage.measured(node.id, report.usage)
        elif isinstance(report, Note):
            if node.id == 0 or report.number > node.notes_received:
                node.notes_received = report.number
                self._note(report)
        elif isinstance(report, messages.Ended):
            self._node_ended(node, report.outcome)
        elif isinstance(report, messages.Prepared | messages.Switched):
            self._apply(self.calls.received(node.id, report))
        elif self.ending:
            return
        elif isinstance(report, messages.Leaving):
            self._apply(self.drain.force(node, report.why, timeouts.FORCED_LEAVE))
        elif report.generation == (node.begin.generation if node.begin else self.stages.first_generation):
            self._progress(node, report)

    def _progress(self, node: RosterEntry, report: messages.Report) -> None:
        if isinstance(report, messages.Joined) and not node.has_joined:
            self._note(*self.barriers.joined(node, report))
        elif isinstance(report, messages.Ready):
            node.state = NodeState.READY
            if self.admission.is_first_ready(node):
                assert node.info
                self.node_infos = [*self._unlist(node.id), node.info]
                self._apply(self.admission.welcome(node.info, node.label))
        elif isinstance(report, messages.Running):
            self.phase, self._stage_ended, self._renewed = Phase.RUNNING, None, self._age
            self.sizing.start_took = self.sizing.start_took or self.usage.seconds
            if self.sizing.range:
                self._actions.append(BinPack(is_on=True))
        elif isinstance(report, messages.Done):
            node.is_done = True
        self._pass_barriers()
        self._apply(self.admission.advance(self.barriers.start))

    def _pass_barriers(self) -> None:
        is_dask, started = self.settings.mode == "dask", self.barriers.start
        if not started:
            if self.roster.have_all_joined():
                self._start_nodes()
        elif self.stages.name and (self.roster.are_all_done() or (is_dask and self.roster.nodes[0].is_done)):
            self._finish_stage()
        elif not is_dask:
            if self.roster.are_all_done():
                ranks = text.count(sum(map(len, started.ranks)), "rank")
                reason = f"the command exited with code 0 on {ranks}."
                self._end(Outcome(State.SUCCEEDED, 0, reason, cause=Cause.COMMAND), reported_by=0)
        elif run := self.barriers.pass_second():
            self.node_infos = self.roster.infos()
            self._actions += [Record("all workers are ready", is_milestone=True), Send(0, run)]

    def _start_nodes(self) -> None:
        try:
            order, self.node_infos = self.barriers.pass_first()
        except Problem as problem:
            self._end(problem.outcome)
            return
        if self.settings.mode == "dask":
            self._note(*barriers.mixed_devices(self.node_infos))
        self.stages.describe(self.node_infos)
        self._actions.append(Record("all nodes have joined", is_milestone=True))
        self._broadcast(order)

    def _node_ended(self, node: RosterEntry, outcome: Outcome) -> None:
        is_signal = outcome.cause is Cause.SIGNAL
        if is_signal and self._stage_ended is not None and self._age - self._stage_ended <= timeouts.SIGNAL_RACE:
            self.stages.doubt_success()
            self._stage_ended = None
        can_spare_it = node.id and (self._min_nodes or node.is_dispensable)
        may_be_echo = outcome.state is State.FAILED and not self._min_nodes
        if self.ending:
            if is_signal and self.phase is Phase.STOPPING and self.ending.may_be_of_a_signal_to(node.id):
                self.ending.verdict = self.stages.named(outcome)
        elif is_signal and node.is_joiner:
            self._apply(self.drain.let_go(node, outcome.reason.removesuffix(".")))
        elif is_signal and can_spare_it:
            self.connections.signalled(node, outcome)
        elif can_spare_it:
            self._lose([node], outcome)
        elif may_be_echo and (self._echo or self.connections.hung_up()):
            self._echo = self._echo or SecondaryFailure(node.id, outcome, self.connections.hung_up())
        else:
            self._end(outcome, reported_by=node.id)

    def _clear_suspect(self, node: RosterEntry) -> None:
        """It has not died. If none has, the failure was no echo."""
        if echo := self._echo:
            echo.suspects.discard(node.id)
            if not echo.suspects:
                self._end(echo.outcome, reported_by=echo.node)

    def _sampled(self, event: Sampled) -> None:
        self.usage.loaded(event.loads)
        if event.generation != self.stages.first_generation:  # the last word of the stage before
            self.stages.keep_work(event.generation, event.work)
            self._note(*self._earlier_diagnostics.sampled(event.work, []))
            self._note(*self._earlier_diagnostics.last_warnings(event.sample if event.is_last else None))
            return
        self.health.sampled(event.sample, self._now)
        self._resize(self.diagnostics.sampled(event.work, self.node_infos or []))

    def _shards_reported(self, shards: Shards) -> None:
        self.diagnostics.shards_reported(shards)
        if not self.settings.serves_notebook and (stop := self.shards.stop_for_time_limit()):
            self._end(stop)

    # Size

    def _join_requested(self, request: messages.JoinRequest) -> None:
        most = self.sizing.range.most if self.sizing.range else None
        if self.verdict:
            self._actions.append(messages.JoinReply(cluster_failed(f"the job has ended: {self.verdict.reason}")))
        elif why_not := self.admission.refusal(request, self.placement, most):
            self._actions.append(messages.JoinReply(BadInput(why_not).outcome))
            self._note(Note(NoteKind.WARNING, f"warning: {request.name} could not join: {why_not}"))
        else:
            node = self.admission.admit(request, self._now)
            self.usage.add(node.id, request.billed)
            self.sizing.joined(node)
            self._actions.append(messages.JoinReply(node=node.id))

    def _scale_requested(self, request: messages.ScaleRequest) -> None:
        if self.verdict:
            self._actions.append(messages.Scaled(cluster_failed(f"the job has ended: {self.verdict.reason}")))
            return
        answer = self.sizing.requested(request)
        self._actions.append(answer)
        if not answer.problem:
            self._resize([Note(NoteKind.INFO, answer.told), BinPack(is_on=bool(self.sizing.range)), Save()])

    def _resize(self, steps: Iterable[object] = (), seconds: float = 0) -> None:
        self._apply(steps)
        is_wanted = self.sizing.range or self.sizing.target
        if is_wanted and self.phase is Phase.RUNNING and not self.calls.is_under_way:
            sample, limit = self.health.fresh_sample, self.time_limit
            work = demand.of(sample, self.diagnostics.work, self.shards.calls.values()) if sample else demand.Demand()
            is_late = limit.is_near or (limit.deadline and limit.deadline - self._now < LAST_REQUEST)
            self._apply(self.sizing.decide(seconds, sample, work, may_grow=not is_late))

    def _check_size(self, seconds: float) -> None:
        self._apply(self.admission.overdue(seconds))
        self._apply(self.admission.advance(self.barriers.start))
        for node, left in self.admission.near_their_limit(self._now, self.time_limit.deadline):
            self._apply(self.drain.out_of_time(node, left))
        self._apply(self.drain.tick(seconds))
        self._resize(self.sizing.requests.tick(seconds), seconds)

    def _renew(self) -> None:
        self._renewed = self._age

    def _check_lease(self) -> None:
        lease = self.settings.lease
        if lease and self.phase is Phase.RUNNING and self._age - self._renewed > lease:
            silence = f"{text.duration(lease)} of silence from the Python that made it"
            self._stop_requested(events.StopRequested(silence))

    # Stages

    def _stages_read(self, event: events.StagesRead) -> None:
        self.stages.finished_before = event.finished
        if event.finished:
            names = text.some(stage.name for stage in self.stages.listed.here if stage.name in event.finished)
            self._note(Note(NoteKind.INFO, f"skipping what an earlier attempt has finished: {names}"))
        if not self.ending:
            self._next_stage()

    def _finish_stage(self) -> None:
        self.stages.succeed()
        self._stage_ended = self._age
        self._actions.append(Say(f"{self.stages.title} has succeeded"))
        self._next_stage()

    def _next_stage(self) -> None:
        stages, index = self.stages, self.stages.next_index()
        if index is None:
            self._end(stages.success(), reported_by=0)
            return
        if self.time_limit.is_near and stages.has_finished_any:
            self._end_before(stages.listed.here[index].name)
            return
        self.calls.forget()
        self._apply(step for step in self.drain.let_all_go() if not isinstance(step, Left))
        self._earlier_diagnostics = self.diagnostics
        stages.keep_work(stages.first_generation, self.diagnostics.work)
        stages.begin(index)
        self.roster.begin_stage()
        self.admission.begin_stage()
        self.settings, self.phase, self.shards.last = stages.settings, Phase.STARTING, None
        self.health, self.diagnostics = (
            ClusterHealth(self.settings),
            TaskDiagnostics(self.settings, self.shards, stages.name),
        )
        self.barriers = barriers.Barriers(self.roster, self.settings, stages.first_generation, self.log_dir)
        self._standing = {}
        self._actions += [Say(f"{stages.title} begins"), Record(f"{stages.title} begins", is_milestone=True), Save()]
        self._broadcast(Begin(stages.first_generation, index))

    def _end_before(self, stage: str) -> None:
        self._end_out_of_time(f"the time limit is near, so stage {stage} was not started.", stage)

    def _stage_requested(self, request: StageRequested) -> None:
        if self.phase is Phase.RUNNING:  # else its scheduler is about to end
            self._apply(self.calls.requested(request))

    # Time

    def _tick(self, tick: Tick) -> None:
        self._age += tick.seconds
        self._now = tick.now
        self.usage.tick(tick.seconds, tick.now)
        self._actions += self.connections.tick(tick.seconds)
        if self.ending:
            self._actions += self.ending.tick(tick.seconds)
            return
        self._apply(self.connections.overdue())
        self._check_time_limit()
        self._check_lease()
        self._check_size(tick.seconds)
        if self.health.is_closed and (self.phase is Phase.STARTING or self.calls.is_under_way):
            self._end(cluster_failed(f"the scheduler was closed while workers were starting: {CLOSED_HINT}"))
        elif self.phase is Phase.STARTING:
            self._apply(self.barriers.tick(tick.seconds))
        elif self.calls.is_under_way:  # so the workers may well be gone, or idle
            self._apply(self.calls.tick(tick.seconds, self.diagnostics.work))
            self._apply(self.diagnostics.overdue(tick.seconds))
        elif stall := self.health.tick(tick.seconds):
            self._end(stall)
        else:
            self._apply(self.diagnostics.tick(tick.seconds, self.health.fresh_sample))

    def _check_time_limit(self) -> None:
        if self.ending:
            return
        for found in self.time_limit.check(self._now):
            if found is Moment.WARNING:
                self._warn_command()
            elif found is Moment.END:
                self._end_out_of_time("the job reached its time limit.")
            else:
                self._apply([found])

    def _warn_command(self) -> None:
        if self.phase is Phase.STARTING and self.stages.has_finished_any:
            self._end_before(self.stages.name)
        elif self.phase is Phase.STARTING:  # so a crash of the command will be no answer to a warning
            name = self.settings.named("warn_before")
            self._note(warning("deadline", f"the command had not started, so it gets no SIGUSR1: lower {name}."))
        elif not self.settings.serves_notebook:
            self._has_warned = True
            self.shards.warned()
            self._broadcast(Warn())

    def _end_out_of_time(self, reason: str, stage: str | None = None) -> None:
        self._end(Outcome(State.INTERRUPTED, STOPPED, reason, out_of_time=True, cause=Cause.TIME_LIMIT, stage=stage))

    def _deadline_checked(self, event: events.DeadlineChecked) -> None:
        self._note(*self.time_limit.checked(event.deadline, self._now))
        self._check_time_limit()

    # The end

    def _lose(self, nodes: list[RosterEntry], outcome: Outcome) -> None:
        """End the job, unless it has chosen to go on without these nodes."""
        nodes = [node for node in nodes if node.state in ACTIVE]
        if self.ending or not nodes:
            return
        for node in nodes:
            if node.id:
                node.state, node.loss, node.usage = NodeState.LOST, outcome, None
                self._send(node, Stop(outcome))
        left = len(self.roster.active())
        is_needed = not all(node.is_dispensable for node in nodes)
        if nodes[0].id == 0 or (is_needed and not self._min_nodes):
            self._end(outcome)
        elif is_needed and left < (self._min_nodes or 0):
            code = outcome.exit_code if outcome.cause is Cause.SETTINGS else CLUSTER_FAILED
            too_few = outcome.adding(f"; that leaves fewer than the {self._min_nodes} nodes of --min-nodes")
            self._end(Outcome(State.FAILED, code, too_few.reason, outcome.detail))
        else:
            self._note(Note(NoteKind.NODE_LOST, f"{outcome.reason} The job goes on with {text.count(left, 'node')}."))
            self._actions.append(Save())
            for node in nodes:
                self.usage.lost(node.id)
                self._apply([RemoveWorkers(node.id), *self.sizing.lost(node)])
            self._go_on_with_fewer()

    def _go_on_with_fewer(self) -> None:
        """Whatever was waiting for a node that is out of the job need wait no longer."""
        self._apply(self.calls.advance())
        self._pass_barriers()

    def _stop_requested(self, request: events.StopRequested) -> None:
        if self.settings.serves_notebook:
            self._end(Outcome(State.SUCCEEDED, 0, f"the job was ended by {request.by}.", cause=Cause.REQUEST))
        else:
            reason = f"the command was stopped by {request.by}."
            self._end(Outcome(State.INTERRUPTED, STOPPED, reason, cause=Cause.REQUEST))

    def _end(self, outcome: Outcome, reported_by: int | None = None) -> None:
        if self.ending:
            return
        explained = self.shards.explained(self._explained(outcome), has_other_progress=self.stages.has_finished_any)
        verdict = self.stages.named(explained)
        self.phase, self.ending = (
            Phase.STOPPING,
            Ending(verdict, reported_by, self.roster, self.settings, self.placement),
        )
        self.diagnostics.ending()
        # A command that has failed needs no time to save its work, whatever the job is called for it.
        self._actions += [Record("the job is ending", is_milestone=True), Save(), Send(0, Stop(outcome))]
        if outcome.state is State.INTERRUPTED:  # a SIGKILL may follow at any moment
            self._actions.append(actions.MarkEarly(self.diagnostics.explained(verdict, self.node_infos or [])))
        if self.settings.mode != "dask":
            self._broadcast_stop()

    def _explained(self, outcome: Outcome) -> Outcome:
        """A command's failure, with what the job knows of it."""
        if outcome.cause is not Cause.COMMAND or outcome.state is not State.FAILED:
            return outcome
        if kills := self.notes.counts[NoteKind.MEMORY_KILL]:
            outcome = outcome.adding(f", after workers had passed their memory limit {text.count(kills, 'time')}")
        if (self._has_warned and not self.shards.rules_out_time_limit) or self.shards.is_death_by_warning(outcome):
            outcome = outcome.adding(" after the warning that the time limit is near")
            outcome = dataclasses.replace(outcome, state=State.INTERRUPTED, out_of_time=True)
        return outcome

    def _verdict_found(self, event: events.VerdictFound) -> None:
        self._end(event.outcome)
        assert self.ending
        self.ending.verdict, self.ending.is_anothers = event.outcome, True

    def _broadcast_stop(self) -> None:
        if self.ending:
            self._actions += self.ending.broadcast_stop()

    def _finish(self) -> None:
        assert self.ending
        if not self.ending.verdict.exit_code:
            self._note(*self.diagnostics.last_warnings(self.health.sample))
        if not self.ending.is_anothers:
            verdict = self.shards.with_set_aside(self.ending.verdict)
            self.ending.verdict = self.diagnostics.explained(verdict, self.node_infos or [])
        self.phase = Phase.ENDED
        self._actions.append(Record("all is stopped", is_milestone=True))

    def _marker_failed(self, event: events.MarkerFailed) -> None:
        assert self.ending
        self._actions += self.ending.marker_failed(event.trouble)
