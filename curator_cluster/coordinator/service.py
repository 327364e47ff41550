"""Runs the coordinator: feeds the rules from timers and files, and carries out their actions."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from curator_cluster import __version__, text
from curator_cluster.background import Inbox, Tasks, off_loop
from curator_cluster.coordinator import next_allocation, slurm_actions
from curator_cluster.coordinator.rules import actions, events
from curator_cluster.coordinator.rules.actions import Action
from curator_cluster.coordinator.rules.events import Event
from curator_cluster.coordinator.rules.job import Coordinator
from curator_cluster.coordinator.rules.membership import Exit, Tick
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.server import ControlServer, Execute
from curator_cluster.errors import BadInput, Cause, Outcome, Problem, State
from curator_cluster.jobdir import job_output, keys
from curator_cluster.jobdir.job import Layout, marker_of
from curator_cluster.jobdir.state import AttemptSnapshot, Phase, Sample
from curator_cluster.jobdir.writer import REPLACED, AttemptWriter
from curator_cluster.machine import network
from curator_cluster.machine.placement import Placement, hostname, user
from curator_cluster.masking import SECRET_ENV
from curator_cluster.protocol import credentials, messages, timeouts
from curator_cluster.protocol.channel import Done
from curator_cluster.protocol.engine_messages import ListTasks, SchedulerUp, TasksListed
from curator_cluster.protocol.messages import JoinReply, Report, Scaled
from curator_cluster.protocol.work import TaskList
from curator_cluster.render import bill_text, cluster_text
from curator_cluster.settings import Settings
from curator_cluster.slurm import container_errors
from curator_cluster.slurm.broker import Broker
from curator_cluster.slurm.worker_jobs import WorkerJobBroker

MAX_NOTES = 200  # the last ones are kept, and all are counted


class CoordinatorService:
    def __init__(self, settings: Settings, placement: Placement, layout: Layout, key_file: Path, tasks: Tasks) -> None:
        self.settings, self.placement, self.layout, self.key_file = settings, placement, layout, key_file
        self.tasks, self.console = tasks, tasks.console
        self.inbox = Inbox()  # of node 0
        billed_before = max(0, time.time() - placement.billed_since) if placement.billed_since else 0
        self.rules = Coordinator(settings, placement, str(layout.log_dir), billed_before)
        self.writer = AttemptWriter(layout, placement)
        self.server = ControlServer(self.handle, self._answer, lambda: self.description.dashboard)
        broker = WorkerJobBroker if placement.is_scheduler_only else Broker
        self.slurm = broker(placement, layout.log_dir, layout.attempt.directory)
        self._notebook_idle: Callable[[], float] | None = None
        self._reply: JoinReply | Scaled = Scaled()
        self._slurm_calls: set[asyncio.Task[None]] = set()
        self.tell_scheduler: Callable[[object], None] = lambda _: None
        self._listings: dict[int, asyncio.Future[TaskList]] = {}
        self._listing_numbers = itertools.count()
        self._notes: deque[tuple[float, str]] = deque(maxlen=MAX_NOTES)
        self._saving = asyncio.Lock()
        self._is_writable = False
        self.directory = ""  # in which the workers run
        self._listening: asyncio.Task[None] | None = None
        # What describes the job. The rules hold what decides it, and `snapshot` joins the two.
        self.description = AttemptSnapshot(
            job_id=placement.job_id,
            attempt=placement.attempt,
            aliases=list(placement.aliases),
            platform=placement.platform,
            size=placement.size,
            version=__version__,
            host=hostname(),
            mode=settings.mode,
            engine=settings.engine,
            serves=settings.serves_notebook,
            is_scheduler_only=placement.is_scheduler_only,
            profiles_dir=os.path.relpath(layout.profiles_dir, layout.log_dir),
            scheduler_log=os.path.relpath(layout.scheduler_log, layout.log_dir),
            done_marker=os.path.relpath(layout.done_marker, layout.log_dir),
            started=time.time(),
            login=placement.login,
            cluster=placement.cluster,
            array_size=placement.array_size,
            outputs=list(placement.outputs),
        )
        tasks.start(self._keep_time())

    def handle(self, event: Event) -> None:
        for action in self.rules.handle(event):
            self._carry_out(action)

    def _carry_out(self, action: Action) -> None:
        match action:
            case actions.Send(0, order):
                self.inbox.put(order)
            case actions.Send(node, order):
                self.server.send(node, order)
            case actions.Accept() | actions.Refuse():
                self.server.answer_hello(action)
            case actions.Say(message):
                self.console.say(message)
            case actions.Record(message, is_milestone):
                (self.description.timeline if is_milestone else self._notes).append((time.time(), message))
            case actions.Save():
                self.tasks.start(self.save())
            case actions.MarkEarly(outcome):
                self.tasks.start(self._mark_early(outcome))
            case actions.OthersGone():
                self.inbox.put(action)
            case actions.CheckDeadline():
                self.tasks.start(self._check_deadline())
            case actions.CheckNotebook():
                self.tasks.start(self._check_notebook())
            case JoinReply() | Scaled():
                self._reply = action
            case _ if isinstance(action, actions.ForSlurm):
                call = self.tasks.start(self._call_slurm(action))
                self._slurm_calls.add(call)
                call.add_done_callback(self._slurm_calls.discard)
            case _:
                self.tell_scheduler(action)

    async def _call_slurm(self, action: actions.ForSlurm) -> None:
        if answer := await off_loop(slurm_actions.carry_out, self.slurm, action):
            self.handle(answer)

    async def _until_slurm_has_answered(self) -> None:
        while calls := [call for call in self._slurm_calls if not call.done()]:
            await asyncio.wait(calls)

    async def _answer(self, request: messages.Request) -> TaskList | JoinReply | Scaled | Done | AttemptSnapshot:
        match request:
            case messages.TasksRequest(with_stacks):
                return await self._list_tasks(with_stacks)
            case messages.JoinRequest():
                return self._admit(request)
            case messages.ScaleRequest():
                return await self._scale(request)
            case messages.RenewRequest():
                self.handle(request)
            case messages.StatusRequest():
                return self.snapshot()
            case messages.StopRequest():
                self.handle(events.StopRequested("`curator-cluster stop`"))
        return Done()

    def _admit(self, request: messages.JoinRequest) -> JoinReply:
        self.handle(request)
        reply, settings = self._reply, self.settings
        assert isinstance(reply, JoinReply)
        if not reply.problem:
            reply.variables = {**settings.variables, SECRET_ENV: os.environ.get(SECRET_ENV, "{}")}
            reply.argv, reply.directory = list(settings.argv), self.directory
        return reply

    async def _scale(self, request: messages.ScaleRequest) -> JoinReply | Scaled:
        """Whoever asks is told of a refusal, unless Slurm is slow."""
        self.handle(request)
        answer = self._reply
        assert isinstance(answer, Scaled)
        if not answer.problem:
            await self.tasks.within(timeouts.SCALE_ANSWER, self._until_slurm_has_answered())
            self.handle(events.ScaleSettled(answer))
            answer = self._reply
        return answer

    async def _list_tasks(self, with_stacks: bool) -> TaskList:
        """Raises `asyncio.TimeoutError` if the scheduler is too busy."""
        number = next(self._listing_numbers)
        self._listings[number] = asyncio.get_running_loop().create_future()
        self.tell_scheduler(ListTasks(number, with_stacks))
        try:
            return await asyncio.wait_for(self._listings[number], timeouts.LIST_TASKS)
        finally:
            del self._listings[number]

    def tasks_listed(self, answer: TasksListed) -> None:
        if (waiting := self._listings.get(answer.number)) and not waiting.done():
            waiting.set_result(answer.found)

    # As node 0's way to the coordinator

    def report(self, report: Report) -> None:
        self.handle(events.Received(0, report))

    async def open(self, read_secret: Callable[[], str]) -> None:
        try:
            await off_loop(self.writer.attempts.set_older_job_aside)
            finished = await off_loop(self.writer.attempts.finished_stages) if self.settings.stages else None
            self.description.submitted = await off_loop(self.writer.attempts.submitted)
            await off_loop(self._claim_directory, self.snapshot())
        finally:  # nodes that share no files with us can hear of a failure only on the port
            if self._is_writable or self.placement.leader:
                self._listening = self.tasks.start(self._listen(read_secret))
        self.tasks.start(self._keep_state())
        self.tasks.start(self._watch_files())
        if finished is not None:
            self.handle(events.StagesRead(finished))

    async def own_address(self, planned: str) -> str:
        assert self._listening
        await asyncio.shield(self._listening)
        return planned

    async def wait_for_others(self) -> None:
        self.handle(events.CommandStopped())
        await self.inbox.get(actions.OthersGone)

    async def close(self) -> Exit:
        self.handle(events.Finished(time.time()))
        is_marked = await self._write_verdict()
        has_joiners = any(node.slurm_id for node in self.rules.roster.nodes.values())
        if has_joiners or self.rules.autoscaler.requests.count or self.placement.is_scheduler_only:
            await self.tasks.within(timeouts.SCONTROL, self._until_slurm_has_answered())
            await self.tasks.within(timeouts.SCONTROL, off_loop(self.slurm.end_joiners))
        verdict, placement = self.rules.verdict, self.placement
        assert verdict
        if self.settings.stages_after and not verdict.exit_code:
            checking = off_loop(next_allocation.mark_if_cancelled, self.slurm, self.layout, self.settings)
            await self.tasks.within(timeouts.SCONTROL, checking)
        if placement.prints_marker or (self._is_writable and not is_marked):
            marker = marker_of(verdict, placement.job_id, placement.attempt, placement.name)
            self.console.say(job_output.MARKER_LINE + json.dumps(marker))
        bill = "" if verdict.cause is Cause.SETTINGS else bill_text.of_one_attempt(self.rules.usage.bill())
        return Exit(verdict.exit_code, verdict, nodes_left_behind=self.rules.has_nodes_left_behind, bill=bill)

    # For rank 0 alone

    async def open_to_clients(self, scheduler: SchedulerUp) -> Path:
        """Returns the scheduler file for the command."""
        usual = self.layout.scheduler_file
        published = await off_loop(self.writer.publish_scheduler, scheduler)
        if published != usual:
            taken = f"another live job uses {usual}, so this one's scheduler file is {published}."
            self.report(messages.warning("scheduler file", taken))
        self.description.scheduler, self.description.dashboard = scheduler.address, scheduler.dashboard
        return published

    def open_to_drivers(self, head: str, dashboard: int | None, variables: dict[str, str], execute: Execute) -> None:
        """The same for Ray, whose drivers must run on this node. `variables` name its files, and hold no secret."""
        self.description.scheduler, self.description.dashboard = head, dashboard
        self.description.driver_variables, self.server.execute = variables, execute

    def hold_cluster(self, notebook_idle: Callable[[], float] | None) -> None:
        """For a job with no command. `notebook_idle` asks JupyterLab, if there is one, how long it has been idle."""
        self._notebook_idle = notebook_idle
        self.handle(events.Holding(has_notebook=notebook_idle is not None))

    def forget_scheduler(self) -> None:
        self.tell_scheduler = lambda _: None
        self.description.scheduler = self.description.dashboard = None
        self.description.driver_variables = self.server.execute = None

    async def announce_running(self) -> None:
        took = text.duration(time.time() - (self.description.started or 0))
        if shown := self.rules.roster.shown:
            self.console.say(cluster_text.nodes(shown))
        if not self.rules.stages.has_finished_any:
            self.console.say(job_output.ready(self.placement.job_id, took, self.layout.log_dir))
        self.report(messages.Running(self.rules.stages.first_generation))
        await self.tasks.within(timeouts.FILE, self.save())

    def snapshot(self) -> AttemptSnapshot:
        rules, nodes = self.rules, self.rules.roster.nodes.values()
        usage = {str(node.id): node.usage for node in nodes if node.usage}
        return dataclasses.replace(
            self.description,
            phase=rules.phase,
            deadline=rules.time_limit.deadline,
            mode=rules.job.settings.mode,
            engine=rules.job.settings.engine,
            timeline=list(self.description.timeline),
            notes=list(self._notes),
            note_counts={str(kind): count for kind, count in rules.out.note_counts.items()},
            nodes=rules.roster.shown,
            waiting_for=[node.label for node in rules.roster.lagging()] if rules.phase is Phase.STARTING else [],
            lost=[node.id for node in nodes if node.is_in(states.Lost)],
            last_progress=rules.watch.health.last_progress,
            sample=Sample(time.time(), usage, rules.watch.health.sample, round(rules.watch.health.unheard, 2)),
            work=rules.watch.diagnostics.work,
            unfinished=rules.watch.diagnostics.unfinished,
            bill=rules.usage.bill(),
            stages=rules.stages.states(),
            has_finished_stages=bool(self.settings.stages and rules.verdict and not rules.verdict.exit_code),
            shards=list(rules.watch.shards.calls.values()),
            left=list(rules.drain.left),
            sizing=rules.autoscaler.state(),
        )

    async def save(self, *, with_sample: bool = False) -> None:
        if not self._is_writable:
            return
        async with self._saving:  # so that no older state lands on a newer one
            trouble = await off_loop(self.writer.update, self.snapshot(), with_sample)
        if trouble:
            self.report(messages.warning("disk", f"{trouble}: logs may be cut short. Free some space there."))

    def _claim_directory(self, first_state: AttemptSnapshot) -> None:
        self.description.user = user()  # a directory service may be slow
        self.writer.make_directories()
        earlier = self.writer.verdict() if self.placement.restarts_failures else None
        if earlier and earlier.state is State.FAILED:
            raise Problem.of(earlier)  # the platform is about to end the job: the command must not run twice
        self.writer.begin(first_state)
        self._is_writable = True

    async def _listen(self, read_secret: Callable[[], str]) -> None:
        placement, secret = self.placement, await off_loop(read_secret)
        try:
            address = await off_loop(network.own_address, self.settings, placement)
        except BadInput:  # the plan reports it, and the others must still be able to hear of that
            address = await off_loop(network.own_address, Settings(), placement)
        key = await off_loop(credentials.derive, secret or credentials.new_secret(), placement.attempt)
        tls = await off_loop(keys.keep, self.key_file, key, True)

        host, ports = address, network.candidate_ports(self.settings.ports)
        if placement.leader and placement.size > 1:
            # The others' name for us may lead to any of our interfaces.
            named = await off_loop(network.resolve, placement.leader[0])
            host, ports = named if named and network.is_loopback(named) else "0.0.0.0", [placement.leader[1]]
        refusal: str | None = "other jobs have claimed them"
        for candidate in ports if len(ports) == 1 else filter(network.claim, ports):
            try:
                port = await self.server.listen(host, candidate, tls)
                break
            except OSError as error:
                refusal = error.strerror
        else:
            where = f"{host}:{ports[0]}" if len(ports) == 1 else f"{host}, on any of --ports {self.settings.ports}"
            raise Problem(f"{placement.label} cannot listen on {where} ({refusal}).")
        if self._is_writable:
            await off_loop(self.writer.share_key, key, placement.size > 1 and not secret)
            self.description.control = (address if host == "0.0.0.0" else host, port)
            await self.save()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(timeouts.TICK)
            self.handle(Tick(timeouts.TICK, time.time()))

    async def _keep_state(self) -> None:
        """Writes state.json, even while the job stops: a changing file shows a cut-off node that rank 0 lives."""
        next_sample = 2.0
        for age in itertools.count(1):
            await asyncio.sleep(1)
            if age >= next_sample:
                next_sample = age + max(2, age / 200)  # samples thin out as the job ages
                await self.save(with_sample=True)
            elif age % timeouts.HEARTBEAT == 0:
                await self.save()

    async def _watch_files(self) -> None:
        while not self.rules.verdict:
            await asyncio.sleep(timeouts.FILE_POLL)
            if self.rules.phase is Phase.STARTING:
                await self._read_exit_notes()
            if await off_loop(self.writer.attempts.is_replaced):
                self.tasks.hurry.set()  # in a grace period, the command would save its work over the next attempt's
                self.report(messages.Ended(REPLACED))
            elif found := await off_loop(self.writer.verdict_of_another):
                self.handle(events.VerdictFound(found))
            elif await off_loop(self.writer.is_marked_by_hand):
                self.handle(events.StopRequested("a done marker made by hand"))

    async def _read_exit_notes(self) -> None:
        notes, error = await off_loop(self.layout.attempt.exit_notes), ""
        if None in notes.values():
            error = await off_loop(container_errors.reason_in_files, self.placement.outputs)
        for rank, outcome in notes.items():
            self.handle(events.NoteFound(rank, outcome, "" if outcome else error))

    async def _check_deadline(self) -> None:
        deadline = await off_loop(slurm_actions.deadline, self.slurm, self.rules.time_limit.deadline)
        self.handle(events.DeadlineChecked(deadline))

    async def _check_notebook(self) -> None:
        assert self._notebook_idle
        self.handle(events.NotebookChecked(await off_loop(self._notebook_idle)))

    async def _mark_early(self, outcome: Outcome) -> None:
        await self.save()  # first, so that whoever sees the marker also sees that the job is still stopping
        if self._is_writable:
            await off_loop(self.writer.mark_early, outcome)

    async def _write_verdict(self) -> bool:
        """Returns whether the marker could be written."""
        verdict = self.rules.verdict
        assert verdict

        def write(state: AttemptSnapshot) -> tuple[Outcome, str]:
            if self._is_writable:
                self.writer.update(state, True)
            return self.writer.finish(verdict)

        try:
            standing, trouble = await asyncio.wait_for(off_loop(write, self.snapshot()), timeouts.FILE)
        except asyncio.TimeoutError:
            standing, trouble = (
                verdict,
                f"cannot write the done marker {self.layout.done_marker} (the file system hangs)",
            )
        if standing is not verdict:
            self.handle(events.VerdictFound(standing))
        elif trouble:
            self.handle(events.MarkerFailed(trouble))
            if self.rules.verdict is not verdict:  # the attempt's own copy must say so too
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(off_loop(self.writer.finish, self.rules.verdict), timeouts.PING)
        return not trouble
