"""The rules of a job: `handle(event) -> actions`, with no socket, file or clock.

    starting --rank 0 reports `Running`--> running --a verdict--> stopping --`Finished`--> ended

While starting, the nodes pass two barriers: all have `Joined`, so they get `Start`; all are `Ready`, so
rank 0 gets `Run`. Rank 0's own agent is node 0, and sends and gets the same messages as the others.

Each stage of a job file goes from starting to running again, with a cluster of its own. `cc.stage` replaces only
the workers, by the rules of `changeover.py`. Nodes come and go by those of `arrivals.py`, `departures.py` and
`sizing.py`.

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
from curator_cluster.control import messages, timeouts
from curator_cluster.control.membership import Tick
from curator_cluster.control.messages import Begin, Hello, Note, Order, Ping, Run, Start, Stop, Warn, warning
from curator_cluster.control.reports import NodeInfo, NoteKind
from curator_cluster.control.service_messages import Drained, Forget, Pack, Retired, Sampled, StageRequested
from curator_cluster.control.work import Shards
from curator_cluster.coordinator import changeover, demand, events, start
from curator_cluster.coordinator.arrivals import Arrivals
from curator_cluster.coordinator.changeover import Calls
from curator_cluster.coordinator.departures import Departures, Left
from curator_cluster.coordinator.events import Accept, Action, Event, Record, Refuse, Save, Say, Send
from curator_cluster.coordinator.health import Health
from curator_cluster.coordinator.ledger import Ledger
from curator_cluster.coordinator.notes import Notes
from curator_cluster.coordinator.oversight import Oversight
from curator_cluster.coordinator.roster import ACTIVE, NodeState, Roster, RosterEntry, labels
from curator_cluster.coordinator.shard_calls import ShardCalls
from curator_cluster.coordinator.sizing import Sizing
from curator_cluster.coordinator.stages import StageBook
from curator_cluster.coordinator.time_limit import Moment, TimeLimit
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
from curator_cluster.settings import Settings

SPARES = -1  # stands for all further tasks on the nodes, which only wait for the end
FIRST_REPORT = 5.0  # seconds until a start says what it waits for
LAST_REQUEST = 60  # seconds before the time limit, after which no node is asked for
STOPPED = 128 + signal.SIGTERM


class Coordinator:
    def __init__(self, settings: Settings, placement: Placement, log_dir: str = "", billed_before: float = 0) -> None:
        self.settings, self.placement, self.log_dir = settings, placement, log_dir
        self.phase = Phase.STARTING
        self.verdict: Outcome | None = None
        self.roster, self.health, self.notes = Roster(placement), Health(settings), Notes()
        self.shards, self.ledger = ShardCalls(), Ledger(self.roster, billed_before)
        self.oversight, self.stages = Oversight(settings, self.shards), StageBook(settings, self.ledger)
        self.calls = Calls(self.roster, self.stages)
        self.arrivals, self.departures = (
            Arrivals(self.roster, self.stages, self.calls),
            Departures(self.roster, self.ledger),
        )
        self.sizing = Sizing(settings, placement, self.roster, self.departures)
        self.nodes_at_start: list[NodeInfo] | None = None
        self.time_limit = TimeLimit(settings, placement)

        self._actions: list[Action] = []
        self._min_nodes = settings.fewest_nodes if settings.mode == "dask" else None
        self._scheduler = ""
        self._start: Start | None = None
        self._standing: dict[type, Order] = {}  # the last order of each kind to all, for a node that dials again
        self._stage_ended: float | None = None  # while a signal that comes now may have been its cause
        self._earlier_oversight = self.oversight  # of the stage before
        self._may_run = self._warned = self._are_others_gone = self._is_anothers = False
        self._held: tuple[int, Outcome] | None = None  # a failure that may be the echo of a death
        self._suspects: set[int] = set()  # the nodes that had hung up when it came
        self._verdict_from: int | None = None
        self._unexplained: set[int] = set()  # nodes that hung up, while Slurm is asked whether it took them away
        self._now = 0.0
        self._age = 0.0  # the sum of the ticks. The rest are ages.
        self._pinged = self._ended = self._began = self._renewed = 0.0
        self._start_deadline, self._next_report = settings.start_timeout, FIRST_REPORT
        self._stop_sent: float | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            Tick: self._tick,
            Hello: self._hello,
            events.DeadlineChecked: self._deadline_checked,
            Sampled: self._sampled,
            Shards: lambda shards: self.oversight.shards_reported(shards),
            events.StagesRead: self._stages_read,
            StageRequested: self._stage_requested,
            Drained: lambda report: self._apply(self.calls.drained(report)),
            messages.JoinRequest: self._join_requested,
            messages.ScaleRequest: self._scale_requested,
            messages.RenewRequest: lambda _: self._renew(),
            Retired: lambda report: self._apply(self.departures.retired(report)),
            events.SiteChecked: lambda site: self._resize(self.sizing.site_checked(site)),
            events.NodeQueued: lambda answer: self._resize(self.sizing.requests.answered(answer)),
            events.QueueListed: lambda listing: self._resize(self.sizing.requests.listed(listing)),
            events.GivenBack: lambda answer: self._apply(self.departures.given_back(answer)),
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
    def has_nodes_left_behind(self) -> bool:
        """Whether some node may still be running, frozen or out of reach."""
        return any(node.id and not (node.is_gone or node.is_joiner) for node in self.roster.nodes.values())

    # Connections

    def _hello(self, hello: Hello) -> None:
        node = self.roster.nodes.get(hello.rank)
        if hello.spare:
            self._actions += [Accept(SPARES), Send(SPARES, self._stop_order() or Ping())]
            return
        is_another = node is not None and node.incarnation not in ("", hello.incarnation)
        if node is None or node.id == 0 or is_another:
            self._actions.append(Refuse(cluster_failed(f"the job has no place for rank {hello.rank}.")))
            return
        self._actions.append(Accept(node.id))
        node.incarnation, node.heard, node.closed = hello.incarnation, self._age, None
        if node.state is NodeState.EXPECTED:
            node.label, node.state = hello.label or node.label, NodeState.JOINED
        if hello.version != messages.VERSION:
            cure = "run the same image or environment on all."
            self._lose([node], cluster_failed(f"{node.label} runs another release of curator-cluster: {cure}"))

        if node.state is NodeState.LOST and node.loss:
            self._send(node, Stop(node.loss))
        elif node.release:
            self._send(node, node.release)
        elif stop := self._stop_order():
            node.state = NodeState.DRAINING
            self._send(node, stop)
        else:
            self._send(node, Ping(self._backup_writer(), node.notes_received))
            for order in self.arrivals.orders_for(node, list(self._standing.values())):
                self._send(node, order)
        self._clear_suspect(node)

    def _disconnected(self, event: events.Disconnected) -> None:
        node = self.roster.nodes[event.node]
        if node.is_present:
            node.closed = self._age  # a live node dials again at once
            if self.placement.has_broker and self._start and self.settings.mode == "dask" and not node.is_joiner:
                self._actions += [] if self._unexplained or self.verdict else [events.CheckNodes()]
                self._unexplained.add(node.id)
            return
        node.is_gone = True
        if not self.verdict:
            self._apply(self.departures.hung_up(node))
        if node.state is NodeState.DRAINING:
            node.state = NodeState.LEFT
            self._check_others_gone()

    def _nodes_checked(self, held: events.NodesChecked) -> None:
        self._unexplained.clear()
        for node in self.roster.others_present() if held.names and not self.verdict else []:
            if not node.is_joiner and node.info and node.info.name not in (held.names or []):
                self._apply(self.departures.taken_away(node, "it was taken out of the allocation"))
                self._clear_suspect(node)

    def _note_found(self, event: events.NoteFound) -> None:
        node = self.roster.nodes.get(event.node)
        if node and node.id and (event.outcome or node.state is NodeState.EXPECTED):
            node.is_gone = True
            self._lose([node], event.outcome or exited_early(node.label))

    def _send(self, node: RosterEntry, order: Order) -> None:
        self._actions.append(Send(node.id, order))

    def _broadcast(self, order: Order) -> None:
        self._standing[type(order)] = order
        nodes = (node for node in self.roster.nodes.values() if node.is_present)
        self._actions += [Send(node.id, order) for node in nodes if not (node.is_arriving and type(order) is Start)]

    def _backup_writer(self) -> int:
        heard_lately = (
            node.id
            for node in self.roster.nodes.values()
            if node.id
            and node.is_present
            and not node.is_dispensable
            and self._age - node.heard < timeouts.REDIAL_AFTER
        )
        return next(heard_lately, 0)

    # What the nodes report

    def _received(self, event: events.Received) -> None:
        node, report = self.roster.nodes[event.node], event.report
        node.heard, generation = self._age, node.begin.generation if node.begin else self.stages.first_generation
        if node.state is NodeState.LOST or node.release:
            return
        if isinstance(report, messages.Alive):
            node.usage = report.usage
            if report.usage:
                self.ledger.measured(node.id, report.usage)
        elif isinstance(report, Note):
            if node.id == 0 or report.number > node.notes_received:
                node.notes_received = report.number
                self._note(report)
        elif isinstance(report, messages.Ended):
            self._node_ended(node, report.outcome)
        elif isinstance(report, messages.Leaving):
            self._apply([] if self.verdict else self.departures.force(node, report.why, timeouts.FORCED_LEAVE))
        elif isinstance(report, messages.Prepared | messages.Switched):
            self._apply(self.calls.received(node.id, report))
        elif not self.verdict and report.generation == generation:
            self._progress(node, report)

    def _progress(self, node: RosterEntry, report: messages.Report) -> None:
        if isinstance(report, messages.Joined) and not node.has_joined:
            node.has_joined, node.info, self._scheduler = True, report.info, self._scheduler or report.scheduler
            for topic, warned in report.warnings.items():
                self._note(warning(topic, warned))
        elif isinstance(report, messages.Ready):
            node.state = NodeState.READY
            if self.arrivals.is_first_ready(node):
                assert node.info
                self.nodes_at_start = [*(one for one in self.nodes_at_start or [] if one.rank != node.id), node.info]
                self._apply(self.arrivals.welcome(node.info, node.label))
        elif isinstance(report, messages.Running):
            self.phase, self._stage_ended, self._renewed = Phase.RUNNING, None, self._age
            self.sizing.start_took = self.sizing.start_took or self.ledger.seconds
            self._actions += [Pack(is_on=True)] if self.sizing.range else []
        elif isinstance(report, messages.Done):
            node.is_done = True
        self._pass_barriers()
        self._apply(self.arrivals.advance(self._start))

    def _pass_barriers(self) -> None:
        is_dask = self.settings.mode == "dask"
        if not self._start:
            if self.roster.have_all_joined():
                self._start_nodes(self.roster.infos())
        elif self.stages.name and (self.roster.are_all_done() or (is_dask and self.roster.nodes[0].is_done)):
            self._finish_stage()
        elif not is_dask:
            if self.roster.are_all_done():
                ranks = text.count(sum(map(len, self._start.ranks)), "rank")
                reason = f"the command exited with code 0 on {ranks}."
                self._end(Outcome(State.SUCCEEDED, 0, reason, cause=Cause.COMMAND), reported_by=0)
        elif not self._may_run and self.roster.may_run_command():
            self._may_run = True
            self.nodes_at_start = self.roster.infos()
            run = Run(self.stages.first_generation)
            self._actions += [Record("all workers are ready", is_milestone=True), Send(0, run)]

    def _start_nodes(self, nodes: list[NodeInfo]) -> None:
        try:
            self._start = start.decide(nodes, self.settings, self._scheduler, self.stages.first_generation)
        except Problem as problem:
            self._end(problem.outcome)
            return
        if self.settings.mode != "dask":
            nodes = [dataclasses.replace(node, ranks=held) for node, held in zip(nodes, self._start.ranks, strict=True)]
        elif mixed := start.mixed_devices(nodes):
            self._note(mixed)
        self.nodes_at_start = nodes
        self.stages.describe(nodes)
        self._actions.append(Record("all nodes have joined", is_milestone=True))
        self._broadcast(self._start)

    def _node_ended(self, node: RosterEntry, outcome: Outcome) -> None:
        is_signal = outcome.cause is Cause.SIGNAL
        if is_signal and self._stage_ended is not None and self._age - self._stage_ended <= timeouts.SIGNAL_RACE:
            self.stages.doubt_success()
            self._stage_ended = None
        if self.verdict:
            was_process = self.verdict.cause in (Cause.COMMAND, Cause.SETUP) and self._verdict_from == node.id
            is_close = self._age - self._ended <= timeouts.SIGNAL_RACE and self.phase is Phase.STOPPING
            if is_signal and was_process and is_close:
                self.verdict = self.stages.named(outcome)
        elif node.is_joiner and is_signal:
            self._apply(self.departures.let_go(node, outcome.reason.removesuffix(".")))
        elif node.id and (self._min_nodes or node.is_dispensable):
            if not is_signal:
                self._lose([node], outcome)
            elif node.signalled is None:  # the same signal may be on its way to us; then the command keeps every node
                node.signalled, node.loss = self._age, outcome
        elif outcome.state is State.FAILED and not self._min_nodes and (self._held or self._hung_up()):
            if not self._held:
                self._held, self._suspects = (node.id, outcome), self._hung_up()
        else:
            self._end(outcome, reported_by=node.id)

    def _hung_up(self) -> set[int]:
        return {node.id for node in self.roster.others_present() if node.closed is not None and not node.is_dispensable}

    def _clear_suspect(self, node: RosterEntry) -> None:
        self._suspects.discard(node.id)
        if self._held and not self._suspects:
            self._end(self._held[1], reported_by=self._held[0])

    def _note(self, note: Note) -> None:
        self._actions += self.notes.add(note)

    def _sampled(self, event: Sampled) -> None:
        self.ledger.loaded(event.loads)
        if event.generation != self.stages.first_generation:  # the last word of the stage before
            self.stages.keep_work(event.generation, event.work)
            notes = self._earlier_oversight.sampled(event.work, [])
            for note in notes + self._earlier_oversight.last_warnings(event.sample if event.is_last else None):
                self._note(note)
            return
        self.health.sampled(event.sample, self._now)
        for note in self.oversight.sampled(event.work, self.nodes_at_start or []):
            if not self.verdict:  # which will say it all
                self._note(note)
        self._resize()

    # Size

    def _join_requested(self, request: messages.JoinRequest) -> None:
        most = self.sizing.range.most if self.sizing.range else None
        if self.verdict:
            self._actions.append(messages.Admission(cluster_failed(f"the job has ended: {self.verdict.reason}")))
        elif why_not := self.arrivals.obstacle(request, self.placement, most):
            self._actions.append(messages.Admission(BadInput(why_not).outcome))
            self._note(Note(NoteKind.WARNING, f"warning: {request.name} could not join: {why_not}"))
        else:
            node = self.arrivals.admit(request, self._now)
            self.ledger.add(node.id, request.billed)
            self.sizing.joined(node)
            self._actions.append(messages.Admission(node=node.id))

    def _scale_requested(self, request: messages.ScaleRequest) -> None:
        if self.verdict:
            self._actions.append(messages.Scaled(cluster_failed(f"the job has ended: {self.verdict.reason}")))
            return
        answer = self.sizing.requested(request)
        self._actions.append(answer)
        if not answer.problem:
            self._resize([Note(NoteKind.INFO, answer.told), Pack(is_on=bool(self.sizing.range)), Save()])

    def _resize(self, steps: Iterable[object] = (), seconds: float = 0) -> None:
        self._apply(steps)
        is_wanted = self.sizing.range or self.sizing.target
        if is_wanted and self.phase is Phase.RUNNING and not self.calls.is_under_way:
            sample, limit = self.health.fresh_sample, self.time_limit
            work = demand.of(sample, self.oversight.work, self.shards.calls.values()) if sample else demand.Demand()
            is_late = limit.is_near or (limit.deadline and limit.deadline - self._now < LAST_REQUEST)
            self._apply(self.sizing.decide(seconds, sample, work, may_grow=not is_late))

    def _check_size(self, seconds: float) -> None:
        self._apply(self.arrivals.overdue(seconds))
        self._apply(self.arrivals.advance(self._start))
        for node, left in self.arrivals.near_their_limit(self._now, self.time_limit.deadline):
            self._apply(self.departures.out_of_time(node, left))
        self._apply(self.departures.tick(seconds))
        self._resize(self.sizing.requests.tick(seconds), seconds)

    def _renew(self) -> None:
        self._renewed = self._age

    def _check_lease(self) -> None:
        lease = self.settings.lease
        if lease and self.phase is Phase.RUNNING and self._age - self._renewed > lease:
            self._stop_requested(
                events.StopRequested(f"{text.duration(lease)} of silence from the Python that made it")
            )

    # Stages

    def _stages_read(self, event: events.StagesRead) -> None:
        self.stages.finished_before = event.finished
        if event.finished:
            names = text.some(stage.name for stage in self.stages.listed.here if stage.name in event.finished)
            self._note(Note(NoteKind.INFO, f"skipping what an earlier attempt has finished: {names}"))
        if not self.verdict:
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
        self._apply(step for step in self.departures.let_all_go() if not isinstance(step, Left))
        self._earlier_oversight = self.oversight
        stages.keep_work(stages.first_generation, self.oversight.work)
        stages.begin(index)
        self.roster.begin_stage()
        self.arrivals.begin_stage()
        self.settings, self.phase, self.shards.last = stages.settings, Phase.STARTING, None
        self.health, self.oversight = Health(self.settings), Oversight(self.settings, self.shards, stages.name)
        self._start, self._scheduler, self._may_run, self._standing = None, "", False, {}
        self._began, self._next_report = self._age, self._age + FIRST_REPORT
        self._start_deadline = self._age + self.settings.start_timeout
        self._actions += [Say(f"{stages.title} begins"), Record(f"{stages.title} begins", is_milestone=True), Save()]
        self._broadcast(Begin(stages.first_generation, index))

    def _end_before(self, stage: str) -> None:
        self._end_out_of_time(f"the time limit is near, so stage {stage} was not started.", stage)

    def _stage_requested(self, request: StageRequested) -> None:
        if self.phase is Phase.RUNNING:  # else its scheduler is about to end
            self._apply(self.calls.requested(request))

    def _apply(self, steps: Iterable[Any]) -> None:
        """Carry out what one of the other rules has decided."""
        for step in [] if self.verdict else steps:
            if isinstance(step, Left):
                self.nodes_at_start = [info for info in self.nodes_at_start or [] if info.rank != step.node]
                self._apply(self.calls.advance())
                self._pass_barriers()
            elif isinstance(step, Order):
                self._broadcast(step)
            elif isinstance(step, Note):
                self._note(step)
            elif isinstance(step, changeover.Loss):
                self._lose([self.roster.nodes[step.node]], step.outcome)
            elif isinstance(step, Settings):
                self.settings = self.health.settings = step
                self.nodes_at_start = self.roster.infos()
                self.oversight.workers_replaced(step)
            else:
                self._actions.append(step)

    # Time

    def _tick(self, tick: Tick) -> None:
        self._age += tick.seconds
        self._now = tick.now
        self.ledger.tick(tick.seconds, tick.now)
        if self._age - self._pinged >= timeouts.PING:
            self._pinged = self._age
            self._ping()
        if self.verdict:
            self._check_others_gone()
            return
        self._check_nodes()
        self._check_time_limit()
        self._check_lease()
        self._check_size(tick.seconds)
        if self.phase is Phase.STARTING:
            self._check_start()
        elif self.calls.is_under_way:  # so the workers may well be gone, or idle
            self._apply(self.calls.tick(tick.seconds, self.oversight.work))
            self._actions += self.oversight.overdue(tick.seconds)
        elif stall := self.health.tick(tick.seconds):
            self._end(stall)
        elif not self.verdict:
            self._check_work(tick.seconds)

    def _check_work(self, seconds: float) -> None:
        for found in self.oversight.tick(seconds, self.health.fresh_sample):
            if isinstance(found, Outcome):
                self._end(found)
            elif isinstance(found, Note):
                self._note(found)
            else:
                self._actions.append(found)

    def _ping(self) -> None:
        backup_writer = self._backup_writer()
        for node in self.roster.others_present():
            self._send(node, Ping(backup_writer, node.notes_received, self._age - node.heard))
        self._actions.append(Send(SPARES, Ping()))

    def _check_nodes(self) -> None:
        limit, silent = self.settings.silence_timeout, []
        for node in self.roster.others_present():
            if node.signalled is not None and node.loss and self._age - node.signalled > timeouts.PING:
                self._lose([node], node.loss)
            elif node.closed is not None and self._age - node.closed > timeouts.RECONNECT:
                if node.id in self._unexplained:
                    continue
                node.is_gone = True
                self._lose([node], cluster_failed(f"{node.label} died: its process was killed, or its node failed."))
            elif self._age - node.heard > limit:
                silent.append(node)
        if silent:
            reason = f"{labels(silent)} fell silent for {text.duration(limit)}: the node or its network is down."
            self._lose(silent, cluster_failed(reason))

    def _check_start(self) -> None:
        if self._age < min(self._start_deadline, self._next_report):
            return
        lagging = self.roster.lagging() or [self.roster.nodes[0]]
        absent = [node for node in lagging if node.state is NodeState.EXPECTED]
        if self._age < self._start_deadline:
            self._next_report += min(self._next_report - self._began, 120)
            waiting = f"{labels(absent)} to arrive" if absent else f"{labels(lagging)} to get ready"
            self._actions.append(Say(f"waiting for {waiting} ({self._age - self._began:.0f} s)"))
            return
        limit = self.settings.start_timeout
        self._start_deadline += limit  # for the rest, if the job may go on without these
        within = f"within {text.duration(limit)} ({self.settings.named('start_timeout')})"
        if absent:
            reason = f"{labels(absent)} never arrived {within}: check that the entrypoint starts there."
        else:
            reason = f"{labels(lagging)} did not get ready {within}: see the logs in {self.log_dir}."
        self._lose(absent or lagging, cluster_failed(reason))

    def _check_time_limit(self) -> None:
        for found in [] if self.verdict else self.time_limit.check(self._now):
            if isinstance(found, Note):
                self._note(found)
            elif found is Moment.WARNING:
                self._warn_command()
            elif found is Moment.END:
                self._end_out_of_time("the job reached its time limit.")
            else:
                self._actions.append(events.CheckDeadline())

    def _warn_command(self) -> None:
        if self.phase is Phase.STARTING and self.stages.has_finished_any:
            self._end_before(self.stages.name)
        elif self.phase is Phase.STARTING:  # so a crash of the command will be no answer to a warning
            name = self.settings.named("warn_before")
            self._note(warning("deadline", f"the command had not started, so it gets no SIGUSR1: lower {name}."))
        elif not self.settings.serves_notebook:
            self._warned = True
            self._broadcast(Warn())

    def _end_out_of_time(self, reason: str, stage: str | None = None) -> None:
        self._end(Outcome(State.INTERRUPTED, STOPPED, reason, out_of_time=True, cause=Cause.TIME_LIMIT, stage=stage))

    def _deadline_checked(self, event: events.DeadlineChecked) -> None:
        for note in self.time_limit.checked(event.deadline, self._now):
            self._note(note)
        self._check_time_limit()

    # The end

    def _lose(self, nodes: list[RosterEntry], outcome: Outcome) -> None:
        """End the job, unless it has chosen to go on without these nodes."""
        nodes = [node for node in nodes if node.state in ACTIVE]
        if self.verdict or not nodes:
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
                self.ledger.lost(node.id)
                self._apply([Forget(node.id), *self.sizing.lost(node)])
            self._apply(self.calls.advance())
            self._pass_barriers()

    def _stop_requested(self, request: events.StopRequested) -> None:
        if self.settings.serves_notebook:
            self._end(Outcome(State.SUCCEEDED, 0, f"the job was ended by {request.by}.", cause=Cause.REQUEST))
        else:
            reason = f"the command was stopped by {request.by}."
            self._end(Outcome(State.INTERRUPTED, STOPPED, reason, cause=Cause.REQUEST))

    def _end(self, outcome: Outcome, reported_by: int | None = None) -> None:
        if self.verdict:
            return
        self.phase, self._ended, self._verdict_from = Phase.STOPPING, self._age, reported_by
        explained = self.shards.explained(self._explained(outcome), has_other_progress=self.stages.has_finished_any)
        self.verdict = self.stages.named(explained)
        self.oversight.ending()
        # A command that has failed needs no time to save its work, whatever the job is called for it.
        self._actions += [Record("the job is ending", is_milestone=True), Save(), Send(0, Stop(outcome))]
        if outcome.state is State.INTERRUPTED:  # a SIGKILL may follow at any moment
            self._actions.append(events.MarkEarly(self.oversight.explained(self.verdict, self.nodes_at_start or [])))
        if self.settings.mode != "dask":
            self._broadcast_stop()

    def _explained(self, outcome: Outcome) -> Outcome:
        """A command's failure, with what the job knows of it."""
        if outcome.cause is not Cause.COMMAND or outcome.state is not State.FAILED:
            return outcome
        if kills := self.notes.counts[NoteKind.MEMORY_KILL]:
            outcome = outcome.adding(f", after workers had passed their memory limit {text.count(kills, 'time')}")
        if self._warned and not self.shards.rules_out_time_limit:
            outcome = outcome.adding(" after the warning that the time limit is near")
            outcome = dataclasses.replace(outcome, state=State.INTERRUPTED, out_of_time=True)
        return outcome

    def _verdict_found(self, event: events.VerdictFound) -> None:
        self._end(event.outcome)
        self.verdict, self._is_anothers = event.outcome, True

    def _stop_order(self) -> Stop | None:
        return Stop(self.verdict, is_verdict=True) if self.verdict and self._stop_sent is not None else None

    def _broadcast_stop(self) -> None:
        if not self.verdict or self._stop_sent is not None:
            return
        self._stop_sent, stop = self._age, Stop(self.verdict, is_verdict=True)
        for node in self.roster.others_present():
            if node.closed is None:
                node.state = NodeState.DRAINING
                self._send(node, stop)
        self._actions.append(Send(SPARES, stop))
        self._check_others_gone()

    def _check_others_gone(self) -> None:
        if not self.verdict or self._stop_sent is None or self._are_others_gone:
            return
        if self.settings.mode == "dask":
            time_to_stop = timeouts.workers_close(self.verdict.exit_code == 0) + timeouts.PING
        else:
            time_to_stop = self.settings.grace_period + 2 * timeouts.PING
        waited = self._age - self._stop_sent
        if waited < time_to_stop and any(node.state is NodeState.DRAINING for node in self.roster.nodes.values()):
            return
        # Nodes that share no files with us can hear of a failure only by arriving.
        must_be_told = self.placement.leader and self.verdict.state is State.FAILED
        if must_be_told and waited < timeouts.LINGER and self.roster.in_state(NodeState.EXPECTED):
            return
        self._are_others_gone = True
        self._actions.append(events.OthersGone())

    def _finish(self) -> None:
        assert self.verdict
        for note in [] if self.verdict.exit_code else self.oversight.last_warnings(self.health.sample):
            self._note(note)
        if not self._is_anothers:
            self.verdict = self.oversight.explained(self.verdict, self.nodes_at_start or [])
        self.phase = Phase.ENDED
        self._actions.append(Record("all is stopped", is_milestone=True))

    def _marker_failed(self, event: events.MarkerFailed) -> None:
        assert self.verdict
        if self.verdict.exit_code == 0:  # whoever waits for the marker would wait for ever
            self.verdict = cluster_failed(self.verdict.adding(f", but we {event.trouble}").reason)
        elif self.verdict.cause is not Cause.SETTINGS:  # which names the directory already
            self._actions.append(Say(f"warning: {event.trouble}"))
