"""The user's processes on this node: setup, the command, or one command per rank."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import errno
import functools
import os
import signal
import time
from collections.abc import Mapping, Sequence

from curator_cluster import text
from curator_cluster.background import off_loop
from curator_cluster.errors import KILLED_BY_WARNING, Cause, Outcome, Problem, State, command_ended
from curator_cluster.masking import Mask
from curator_cluster.node import time_warning
from curator_cluster.node.context import Node
from curator_cluster.node.log_writer import Log
from curator_cluster.node.processes import ENDING, POLL, Child, find_program
from curator_cluster.plan import environment, variables_for_setup
from curator_cluster.plan.command import shell
from curator_cluster.protocol import timeouts
from curator_cluster.provenance import shell_scripts

LISTENER_POLL = 0.5  # seconds
LONGEST_LINE = 65536  # bytes that wait for their line's end
KILLED_BY_STOP = [status for number in ENDING for status in (-number, 128 + number)]


class Commands:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.running: list[Child] = []
        self._job_variables = set(environment.for_job(node.settings, node.placement, node.layout, node.environ))

    async def run(self, who: str, argv: Sequence[str], added: Mapping[str, str]) -> Outcome:
        """Run on our own input and output."""
        logs, environ = self.node.logs, self.node.environ
        files: dict[int, int] = {}
        await self.node.console.flush()
        with contextlib.ExitStack() as pipes:
            for streams in await off_loop(_streams_to_mask, Mask(environ)):
                pipe = pipes.enter_context(logs.pipe(environ, functools.partial(text.write_all, streams[0])))
                files |= dict.fromkeys(streams, pipe)
            child = await self.spawn(who, argv, added, files)
        status = await self._wait(child)
        if files:
            await logs.catch_up(timeouts.DRAIN_OUTPUT)
        return command_ended(who, status)

    async def run_logged(
        self, who: str, argv: Sequence[str], added: Mapping[str, str], *, log_name: str, prefix: str, stdin: bool
    ) -> Outcome:
        """Run with the output copied to a log, and to ours behind `prefix`."""
        logs, environ, files = self.node.logs, self.node.environ, {}
        log = await logs.open(self.node.layout.log_dir / log_name, self.node.stage.name)
        await self.node.console.flush()
        with contextlib.ExitStack() as pipes:
            for stream in (1, 2):
                files[stream] = pipes.enter_context(logs.pipe(environ, _Copier(log, stream, prefix.encode()).write))
            if not stdin:
                files[0] = pipes.enter_context(open(os.devnull)).fileno()
            child = await self.spawn(who, argv, {"PYTHONUNBUFFERED": "1", **added}, files)
        status = await self._wait(child)
        if not status:  # or our next line could land inside its last
            await logs.catch_up(timeouts.DRAIN_OUTPUT)
        return command_ended(who, status, await logs.quote(log) if status else "")

    async def _wait(self, child: Child) -> int:
        """Slurm may signal every process, and this one last. A shell dies at once, and its program goes on to save."""
        status = await child.wait()
        if status in KILLED_BY_STOP:
            await self.node.tasks.within(self.node.settings.grace_period, _gone([child]))
        deadline = time.monotonic() + (self.node.settings.warn_before or timeouts.SAVE_AFTER_WARNING)
        while status in (-signal.SIGUSR1, KILLED_BY_WARNING) and time.monotonic() < deadline:
            if not await off_loop(time_warning.has_listening_program, child, signal.SIGUSR1):
                break
            await asyncio.sleep(LISTENER_POLL)
        return status

    async def set_up(self) -> None:
        script, placement = self.node.settings.setup, self.node.placement
        if not script:
            return
        outcome = await self.run_logged(
            f"setup on {self.node.label}",
            await off_loop(shell, script),
            await off_loop(variables_for_setup, self.node.settings, placement, self.node.environ),
            log_name=f"setup_{placement.rank}.log",
            prefix=f"[setup {placement.name}] " if placement.size > 1 else "",
            stdin=False,
        )
        if outcome.exit_code:
            raise Problem.of(dataclasses.replace(outcome, cause=Cause.SETUP))
        self.running.clear()  # what it left in the background is not the command, and lasts to the end

    async def spawn(
        self,
        who: str,
        argv: Sequence[str],
        added: Mapping[str, str],
        files: Mapping[int, int],
        *,
        is_pinned: bool = True,
    ) -> Child:
        environ = {**self.node.environ, **added}
        changed = {name for name, value in environ.items() if os.environ.get(name) != value}
        environ = environment.noting(environ, sorted(changed | (self._job_variables & environ.keys())))
        if pin := self.node.pin if is_pinned else None:
            environ = pin.applied(environ, pin.command_role)
        if pin and pin.scripts is not None and argv[-2:-1] == ["-c"]:  # shell text, as all commands of a job file are
            folder = self.node.layout.attempt.code
            argv = [*argv[:-1], await off_loop(shell_scripts.pinned, argv[-1], pin.scripts, folder)]
        try:
            program = await off_loop(find_program, argv[0], environ)
            child = self.node.processes.spawn(program, argv, environ, files)
        except OSError as error:
            code = 127 if error.errno == errno.ENOENT else 126  # as in a shell
            fix = f"; to run a script, put `python` before {argv[0]}" if argv[0].endswith(".py") else ""
            reason = f"{who} could not start: {argv[0]}: {error.strerror}{fix}."
            raise Problem.of(Outcome(State.FAILED, code, reason, cause=Cause.COMMAND)) from None
        self.running.append(child)
        return child

    def signal(self, number: int) -> None:
        self.running = [child for child in self.running if child.signal(number)]

    async def warn(self, number: int) -> None:
        for child in self.running:
            await off_loop(time_warning.send, child, number)

    async def stop(self, outcome: Outcome) -> None:
        """Ask the command to end, and give it the grace period. The sweep takes what is left."""
        if all(child.exited.done() for child in self.running) and outcome.state is not State.INTERRUPTED:
            return
        grace = self.node.settings.grace_period
        self.signal(signal.SIGINT if outcome.exit_code == 128 + signal.SIGINT else signal.SIGTERM)
        if outcome.state is State.FAILED:
            grace = min(grace, timeouts.GRACE_AFTER_FAILURE)
        await self.node.tasks.within(grace, _gone(self.running))
        self.signal(signal.SIGKILL)


async def _gone(children: Sequence[Child]) -> None:
    """A shell dies at once, while the script that it started is still saving its work."""
    while children := [child for child in children if child.signal(0)]:
        await asyncio.sleep(POLL)


def _streams_to_mask(mask: Mask) -> list[list[int]]:
    """The command's streams, grouped by the file that they lead to.

    A terminal is no log. Standard output by itself may be data, so only a job with `secrets` has that masked.
    """
    if not mask.replacements:
        return []
    groups = [[1, 2]] if os.path.sameopenfile(1, 2) else [[1], [2]] if mask.has_declared else [[2]]
    return [streams for streams in groups if not os.isatty(streams[0])]


class _Copier:
    """Copies output to a log and a stream. With a prefix it copies whole lines, so that ranks do not mix."""

    def __init__(self, log: Log, stream: int, prefix: bytes) -> None:
        self.log, self.stream, self.prefix = log, stream, prefix
        self._pending = b""

    def write(self, data: bytes) -> None:
        self.log.write(data)
        if not self.prefix:
            text.write_all(self.stream, data)
        elif data or self._pending:
            lines = (self._pending + (data or b"\n")).splitlines(keepends=True)
            is_unfinished = not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < LONGEST_LINE
            self._pending = lines.pop() if is_unfinished else b""
            text.write_all(self.stream, b"".join(self.prefix + line for line in lines))
