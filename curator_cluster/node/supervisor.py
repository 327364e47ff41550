"""A node's life: join rank 0, start the workers, run the command, stop in order, write the marker."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import signal
import time

from curator_cluster import plan, text
from curator_cluster.errors import BadInput, Outcome, cluster_failed, command_ended, interrupted
from curator_cluster.jobdir.job import absolute
from curator_cluster.node import modes, processes, rendezvous
from curator_cluster.node.cluster import ORDERLY_CLOSE, Cluster
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node, off_loop
from curator_cluster.node.head import Head
from curator_cluster.node.member import Member
from curator_cluster.node.usage import Meter
from curator_cluster.plan import environment
from curator_cluster.settings import ACTIVATED

SIGNAL_RACE = 0.5  # seconds: where Slurm signals every process, the command may be gone before we hear
TIME_TO_STOP = 8  # seconds before the time limit, beyond the grace period, at which a warned job ends


class Supervisor:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.role = Head(node) if node.leads else Member(node)
        self.cluster = Cluster(node, self.role.note)
        self.commands = Commands(node)
        self._overruled: Outcome | None = None
        self._interrupts = 0
        self._warned = False

    async def live(self, signals: int) -> int:
        """Returns this node's exit code. `signals` is the guard's pipe."""
        loop = asyncio.get_running_loop()
        loop.add_reader(signals, self._from_guard, signals)
        loop.add_signal_handler(signal.SIGTERM, self._on_signal, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGCHLD])

        work = self.node.start(self._work())
        outcome = await self.node.ended
        work.cancel()
        outcome = await self.role.settle(outcome)
        await self._stop(outcome)
        code = await self.role.conclude(self._in_hindsight(outcome))
        await self.node.flush()
        return code

    async def _work(self) -> None:
        node, settings, place = self.node, self.node.settings, self.node.place
        await self.role.prepare()
        plan.check(settings, place)
        self.role.join(rendezvous.read_secret(node))
        if place.spare:
            return
        if code := int(node.environ.pop(ACTIVATED, 0)):
            await self.commands.demand(command_ended(f"activate on {node.label}", code))
        await off_loop(self.role.record.make_directories)
        self._enter_workdir()
        self._watch_deadline()
        await self.commands.set_up()

        chosen = plan.make(settings, place, await off_loop(plan.survey, settings, place, node.environ))
        node.environ = environment.with_device(node.environ, settings, chosen)
        node.start(self._measure(chosen))
        if settings.mode == "dask":
            if isinstance(self.role, Head):
                self.role.leader.on_lost = self.cluster.forget
            await modes.with_dask(node, self.role, self.cluster, self.commands, chosen)
        else:
            await modes.with_ranks(node, self.role, self.commands, chosen)

    async def _stop(self, outcome: Outcome) -> None:
        """The command first, while it still has its cluster; then the workers, then the scheduler."""
        seconds = ORDERLY_CLOSE if outcome.exit_code == 0 else 1.5
        if self.node.settings.mode == "dask":
            await self.commands.stop(outcome)
            self.role.dismiss(outcome)
            await asyncio.gather(self.cluster.stop_workers(seconds), self.role.wait_for_others(seconds + 1))
            await self.cluster.stop_scheduler(1)
        else:
            self.role.dismiss(outcome)
            grace = self.node.settings.grace_period
            await asyncio.gather(self.commands.stop(outcome), self.role.wait_for_others(grace + 2))
        self.node.processes.kill_groups()
        if stuck := processes.sweep():
            self.node.say(f"warning: processes {text.some(stuck)} on {self.node.label} would not die")
        await self.commands.drain()

    def _in_hindsight(self, outcome: Outcome) -> Outcome:
        outcome = self._overruled or outcome
        if self._warned and outcome.exit_code and outcome.state == "failed" and outcome.exit_code != 125:
            reason = f"{outcome.reason[:-1]} after the warning that the time limit is near."
            return dataclasses.replace(outcome, state="interrupted", reason=reason, out_of_time=True)
        return outcome

    def _from_guard(self, signals: int) -> None:
        received = os.read(signals, 64)
        for number in received:
            self._on_signal(number)
        if not received:
            asyncio.get_running_loop().remove_reader(signals)
            self.node.end(cluster_failed(f"the entrypoint of {self.node.label} was killed."))

    def _on_signal(self, number: int) -> None:
        if number in processes.WARNING:
            self.commands.signal(number)
            return
        outcome = interrupted(number, self.node.label)
        if self.role.command_end and time.monotonic() - self.role.command_end < SIGNAL_RACE:
            self._overruled = outcome
        self._interrupts += number == signal.SIGINT  # only Ctrl-C counts: preemption sends SIGTERM twice
        if self._interrupts > 1 or number == signal.SIGQUIT:
            self.node.hurry.set()
        elif number == signal.SIGINT and self.node.leads:
            self.node.say("stopping; press Ctrl-C again to stop at once")
        self.node.end(outcome)

    def _enter_workdir(self) -> None:
        settings = self.node.settings
        name = "base_dir" if settings.serves_notebook and not settings.workdir else "workdir"
        if given := getattr(settings, name):  # the kernels run in BASE_DIR, so the workers must too
            try:
                os.chdir(absolute(given))
            except OSError as error:
                reason = f"{settings.named(name)}={given!r} cannot be entered on {self.node.place.name}"
                raise BadInput(f"{reason} ({error.strerror}): create it, or mount it.") from None
            self.node.environ["PWD"] = os.getcwd()

    def _watch_deadline(self) -> None:
        node, settings = self.node, self.node.settings
        deadline = settings.deadline or node.place.deadline
        if not settings.warn_before or not deadline:
            if settings.warn_before and isinstance(self.role, Head):
                self.role.warn("--warn-before has no effect: the job's time limit is unknown. Give --deadline.")
            return

        def warn() -> None:
            self._warned = not node.ended.done() and not settings.serves_notebook
            if self._warned:
                self.commands.signal(signal.SIGUSR1)
            if node.leads:
                self.role.note(f"the time limit is {text.duration(max(0, deadline - time.time()))} away")

        loop, left = asyncio.get_running_loop(), deadline - time.time()
        loop.call_later(left - settings.warn_before, warn)
        if node.leads:  # end in good order, while there is still time to requeue
            late = Outcome("interrupted", 128 + signal.SIGTERM, "the job reached its time limit.", out_of_time=True)
            margin = min(settings.grace_period + TIME_TO_STOP, settings.warn_before / 2)
            loop.call_later(left - margin, node.end, late)

    async def _measure(self, chosen: plan.Plan) -> None:
        meter = Meter()
        while True:
            await asyncio.sleep(2)
            self.role.used(await off_loop(meter.read, chosen.gpu_ids))
