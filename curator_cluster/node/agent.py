"""A node's life: join the coordinator, start the workers, run the command, and stop in order."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import os
import signal

from curator_cluster import plan as planning
from curator_cluster import text
from curator_cluster.background import off_loop
from curator_cluster.engines.dask.launch import launcher, replace_workers
from curator_cluster.engines.dask.launch.processes import DaskProcesses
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
from curator_cluster.node.context import Node
from curator_cluster.node.usage import Meter
from curator_cluster.plan import environment, settings_table
from curator_cluster.protocol import credentials, timeouts
from curator_cluster.protocol.messages import Alive, Begin, Leaving, Start, Stop, Warn, warning
from curator_cluster.settings import (
    ACTIVATED,
    BATCH_STARTED,
    BROKER,
    ENV_NAMES,
    PLAIN_TASK,
    SECRETS_UPLOAD,
    STAGES,
    UPLOAD,
    shell_text,
    values,
)
from curator_cluster.settings.stages import Stage
from curator_cluster.slurm import step


class NodeAgent:
    def __init__(self, node: Node, early_problem: Problem | None = None) -> None:
        """`early_problem` was met before there was a way to report it."""
        self.node, self.early_problem = node, early_problem
        self.dask = DaskProcesses(node)
        self.commands = Commands(node)
        self._interrupts = 0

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
            await self._stop_in_order(stop.outcome)
        finally:
            await self._sweep()
            if stop and stop.is_release:
                await node.tasks.within(timeouts.LEFT, off_loop(node.scratch.remove))
            ending = await node.control.close()
            if ending.nodes_left_behind:
                await node.tasks.within(timeouts.SCONTROL, off_loop(step.cut_short, node.control.writer))
            if ending.outcome:
                node.console.say(f"{ending.outcome} {ending.bill}".rstrip())
            await node.console.flush()
        return ending.code

    async def _work(self) -> None:
        node, settings, placement = self.node, self.node.settings, self.node.placement
        secret = node.environ.pop(credentials.SECRET_VARIABLE, "")  # so that no child sees it
        activated = node.environ.pop(ACTIVATED, None)
        node.environ.pop(BATCH_STARTED, None)  # a step that the command starts has not been billed since then
        for name in (STAGES, BROKER, PLAIN_TASK, ENV_NAMES, UPLOAD, SECRETS_UPLOAD):
            node.environ.pop(name, None)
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
        await self.commands.set_up()
        node.tasks.start(self._measure())
        node.tasks.start(self._pass_on_warning())
        await (self._run_stages() if settings.stages or placement.is_joiner else self._run())

    async def _run_stages(self) -> None:
        """Nothing of one stage lasts into the next, just as if each had an allocation of its own."""
        node, job, environ = self.node, self.node.settings, self.node.environ
        if not node.placement.is_joiner:  # which may well help with the stages that it can run
            await off_loop(planning.check_stages, job, node.placement, environ)
        from_setup = await off_loop(processes.descendants)

        async def run() -> None:
            await self.commands.set_up()
            await self._run()

        begin = await node.control.inbox.get(Begin)
        while True:
            stage = job.stages.here[begin.index] if job.stages else Stage("")
            node.stage_settings = job.of_stage(begin.index) if job.stages else dataclasses.replace(job, setup=None)
            node.settings = node.stage_settings.changed(begin.settings)
            node.stage, node.generation = stage.name, begin.generation
            own = values.variables(stage.settings.get("env") or "{}")
            node.environ = {**environ, **own, **environment.for_stage(begin.call or stage.name)}
            running = node.tasks.start(run())
            try:
                begin = await node.control.inbox.get(Begin, begin.generation + 1)
            finally:
                running.cancel()
            self.dask.expect_end()
            await replace_workers.end_workers(node, self.dask)
            await self.dask.end_scheduler()
            await processes.end_all(lambda: processes.all_but(from_setup))
            self.commands.running.clear()

    async def _run(self) -> None:
        node, settings, placement = self.node, self.node.settings, self.node.placement
        plan = planning.make(settings, placement, await off_loop(planning.survey, settings, placement, node.environ))
        node.plan, node.stage_environ = plan, node.environ
        node.environ = environment.with_device(node.environ, settings, plan)
        if node.coordinator:
            mask, rows = Mask(node.environ), await off_loop(settings_table.rows, settings, placement, node.layout, plan)
            node.coordinator.description.settings = [(name, mask.apply(value), why) for name, value, why in rows]
        if settings.mode == "dask":
            await launcher.with_dask(node, self.dask, self.commands, plan)
        else:
            await run_ranks.with_ranks(node, self.commands, plan)

    async def _stop_in_order(self, outcome: Outcome) -> None:
        """With Dask: the command first, while it still has its cluster; then the workers, then the scheduler."""
        node = self.node
        if node.settings.mode == "dask":
            await self.commands.stop(outcome)
            own_part = self.dask.stop_workers(timeouts.workers_close(outcome.exit_code == 0))
        else:
            own_part = self.commands.stop(outcome)
        others = node.tasks.within(node.settings.grace_period + timeouts.VERDICT, node.control.wait_for_others())
        await asyncio.gather(own_part, others)
        await self.dask.stop_scheduler(timeouts.SCHEDULER_CLOSE)

    async def _sweep(self) -> None:
        self.node.processes.kill_groups()
        if stuck := processes.sweep():
            self.node.console.say(f"warning: processes {text.some(stuck)} on {self.node.label} would not die")
        await self.node.logs.catch_up(timeouts.DRAIN_OUTPUT)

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
            commands = "\n".join(stage.command or "" for stage in settings.by_stage().values())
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
            self.node.environ["PWD"] = os.getcwd()

    async def _pass_on_warning(self) -> None:
        await self.node.control.inbox.get(Warn)
        await self.commands.warn(signal.SIGUSR1)

    async def _measure(self) -> None:
        meter = Meter()
        while True:
            await asyncio.sleep(timeouts.MEASURE)
            in_use = self.node.plan.gpu_ids if self.node.plan else ()
            self.node.control.report(Alive(await off_loop(meter.read, in_use)))
