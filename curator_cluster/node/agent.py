"""A node's agent: joins the coordinator, starts the workers, runs the command, and stops in order."""

from __future__ import annotations

import asyncio
import functools
import os
import signal
from collections.abc import Callable, Mapping

from curator_cluster import plan as planning
from curator_cluster import text
from curator_cluster.background import off_loop
from curator_cluster.errors import (
    BadInput,
    Cause,
    Outcome,
    Problem,
    cluster_failed,
    command_ended,
    interrupted,
    signal_name,
)
from curator_cluster.jobdir import keys
from curator_cluster.jobdir.job import absolute
from curator_cluster.masking import Mask
from curator_cluster.node import guard, processes, run_ranks
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Launcher, Node
from curator_cluster.node.stage_code import StageCode
from curator_cluster.node.usage import Meter
from curator_cluster.plan import settings_table
from curator_cluster.protocol import credentials, timeouts
from curator_cluster.protocol.messages import Alive, Begin, Leaving, Start, Stop, Warn, warning
from curator_cluster.provenance.redaction import Redactor
from curator_cluster.settings import shell_text
from curator_cluster.settings.variables import (
    ACTIVATED,
    BATCH_STARTED,
    BROKER,
    ENV_NAMES,
    PLAIN_TASK,
    SECRETS_UPLOAD,
    SNAPSHOT,
    STAGES,
    UPLOAD,
)
from curator_cluster.slurm import scontrol

MakeLauncher = Callable[[Node, Commands], Launcher]


class NodeAgent:
    def __init__(self, node: Node, launchers: Mapping[str, MakeLauncher], early_problem: Problem | None) -> None:
        """`launchers` are by the name of their engine. `early_problem` was met before there was a way to report it."""
        self.node, self.early_problem = node, early_problem
        self.commands = Commands(node)
        self.launchers = {name: make(node, self.commands) for name, make in launchers.items()}
        self._interrupts = 0
        self._code: StageCode | None = None

    async def run(self, signals: int) -> int:
        """Returns this node's exit code. `signals` is the guard's pipe."""
        node, loop = self.node, asyncio.get_running_loop()
        loop.add_reader(signals, self._from_guard, signals)
        loop.add_signal_handler(signal.SIGTERM, self._on_signal, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGCHLD])

        work = node.tasks.start(self._work())
        stop = None
        try:
            stop = await node.control.inbox.get(Stop)
            guard.die_after(node.settings.grace_period + timeouts.LAST_RESORT + timeouts.LEFT * stop.is_release)
            work.cancel()
            await asyncio.gather(self._stop_in_order(stop.outcome), self._finish_record())
        finally:
            await self._sweep()
            if stop and stop.is_release:
                await node.tasks.within(timeouts.LEFT, off_loop(node.scratch.remove))
            ending = await node.control.close()
            if ending.nodes_left_behind:
                await node.tasks.within(timeouts.SCONTROL, off_loop(self._cut_step_short))
            if ending.outcome:
                node.console.say(f"{ending.outcome} {ending.bill}".rstrip())
            await node.console.flush()
        return ending.code

    async def _work(self) -> None:
        node, settings, placement = self.node, self.node.settings, self.node.placement
        secret = node.job_environ.pop(credentials.SECRET_VARIABLE, "")  # so that no child sees it
        activated = node.job_environ.pop(ACTIVATED, None)
        node.job_environ.pop(BATCH_STARTED, None)  # a step that the command starts has not been billed since then
        for name in (STAGES, SNAPSHOT, BROKER, PLAIN_TASK, ENV_NAMES, UPLOAD, SECRETS_UPLOAD):
            node.job_environ.pop(name, None)
        await node.control.open(functools.partial(keys.read_secret, settings, placement, secret))
        if placement.is_extra_task:
            return
        if self.early_problem:
            raise self.early_problem
        if node.coordinator:
            self._warn_of_settings(has_activated=activated is not None)
        planning.check(settings, placement)
        if activated not in (None, "0"):
            raise Problem.of(command_ended(f"activate on {node.label}", int(activated), cause=Cause.SETUP))
        await off_loop(self._enter_workdir)
        if node.coordinator:
            node.coordinator.directory = await off_loop(os.getcwd)
        await self._set_up()
        node.tasks.start(self._measure())
        node.tasks.start(self._pass_on_warning())
        await (self._run_stages() if settings.stages or placement.is_joiner else self._run())

    async def _run_stages(self) -> None:
        """Nothing of one stage lasts into the next, just as if each had an allocation of its own."""
        node = self.node
        if not node.placement.is_joiner:  # which may well help with the stages that it can run
            await off_loop(planning.check_stages, node.job_settings, node.placement, node.job_environ)
        from_setup = await off_loop(processes.descendants)

        async def run() -> None:
            await self._set_up()
            await self._run()

        begin = await node.control.inbox.get(Begin)
        while True:
            node.begin_stage(begin)
            running = node.tasks.start(run())
            try:
                begin = await node.control.inbox.get(Begin, begin.generation + 1)
            finally:
                running.cancel()
            await self._finish_record()
            for launcher in self.launchers.values():
                await launcher.end_stage()
            await processes.end_all(lambda: processes.all_but(from_setup))
            self.commands.running.clear()

    async def _set_up(self) -> None:
        self.node.code = self._code = StageCode(self.node, await off_loop(os.getcwd))
        await self._code.pin_snapshot()
        await self.commands.set_up()

    async def _finish_record(self) -> None:
        if self._code:
            await self._code.finish()

    async def _run(self) -> None:
        node, settings, placement = self.node, self.node.settings, self.node.placement
        assert self._code
        self._code.begin()
        plan = planning.make(settings, placement, await off_loop(planning.survey, settings, placement, node.environ))
        node.use(plan)
        if node.coordinator:
            mask, rows = Mask(node.environ), await off_loop(settings_table.rows, settings, placement, node.layout, plan)
            redact = Redactor(node.environ, {}, settings.env_names).of_text
            node.coordinator.description.settings = [
                (name, redact(mask.apply(value)), why) for name, value, why in rows
            ]
        if settings.has_cluster:
            await self.launchers[settings.engine].run(plan)
        else:
            await run_ranks.with_ranks(node, self.commands, plan)

    async def _stop_in_order(self, outcome: Outcome) -> None:
        """With a cluster: the command first, while it still has that; then the workers, then the scheduler."""
        node, engine = self.node, self.node.settings.active_engine
        if engine:
            await self.commands.stop(outcome)
            own_part = self.launchers[engine.name].stop_workers(timeouts.workers_close(outcome.exit_code == 0))
        else:
            own_part = self.commands.stop(outcome)
        others = node.tasks.within(node.settings.grace_period + timeouts.VERDICT, node.control.wait_for_others())
        await asyncio.gather(own_part, others)
        for launcher in self.launchers.values():
            await launcher.stop_scheduler(timeouts.SCHEDULER_CLOSE)

    async def _sweep(self) -> None:
        self.node.processes.kill_groups()
        if stuck := processes.sweep():
            self.node.console.say(f"warning: processes {text.some(stuck)} on {self.node.label} would not die")
        await self.node.logs.catch_up(timeouts.DRAIN_OUTPUT)

    def _cut_step_short(self) -> None:
        """A container has no scontrol. There, the batch script's task epilog does the same."""
        if self.node.control.writer.ask_epilog_to_cut_step():
            scontrol.cut_step_short(self.node.placement, os.environ)

    def _from_guard(self, signals: int) -> None:
        received = os.read(signals, 64)
        for number in received:
            self._on_signal(number)
        if not received:
            asyncio.get_running_loop().remove_reader(signals)
            self.node.end(cluster_failed(f"the entrypoint of {self.node.label} was killed."))

    def _on_signal(self, number: int) -> None:
        if number in processes.WARNING:
            self.node.tasks.start(self.commands.warn(number))
            return
        if number == signal.SIGINT:  # only Ctrl-C counts: preemption sends SIGTERM twice
            self._interrupts += 1
        if self._interrupts > 1 or number == signal.SIGQUIT:
            self.node.tasks.hurry.set()
        elif self.node.placement.is_joiner and self.node.control.inbox.has(Start):
            if number == signal.SIGINT:
                self.node.console.say("leaving once the running tasks are done; press Ctrl-C again to leave at once")
            self.node.control.report(Leaving(f"it received {signal_name(number)}"))
            return
        elif number == signal.SIGINT and self.node.coordinator:
            self.node.console.say("stopping; press Ctrl-C again to stop at once")
        self.node.end(interrupted(number, self.node.label))

    def _warn_of_settings(self, has_activated: bool) -> None:
        settings = self.node.settings
        found = [*self.node.placement.warnings, *settings.warnings]
        if not has_activated:
            commands = "\n".join(stage.settings.command or "" for stage in settings.each_stage)
            found += shell_text.lost_activation(settings.setup or "", commands)
        for index, message in enumerate(found):
            self.node.control.report(warning(f"settings {index}", message))

    def _enter_workdir(self) -> None:
        settings = self.node.settings
        name = "base_dir" if settings.serves_notebook and not settings.workdir else "workdir"
        if given := getattr(settings, name):  # the kernels run in BASE_DIR, so the workers must too
            try:
                os.chdir(absolute(given))
            except OSError as error:
                reason = f"{settings.named(name)}={given!r} cannot be entered on {self.node.placement.name}"
                hint = (
                    "mount it, or give another --workdir" if self.node.placement.is_joiner else "create it, or mount it"
                )
                raise BadInput(f"{reason} ({error.strerror}): {hint}.") from None
            self.node.job_environ["PWD"] = os.getcwd()

    async def _pass_on_warning(self) -> None:
        await self.node.control.inbox.get(Warn)
        await self.commands.warn(signal.SIGUSR1)

    async def _measure(self) -> None:
        meter = Meter()
        while True:
            await asyncio.sleep(timeouts.MEASURE)
            in_use = self.node.plan.gpu_ids if self.node.plan else ()
            self.node.control.report(Alive(await off_loop(meter.read, in_use)))
