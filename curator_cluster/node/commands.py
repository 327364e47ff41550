"""The user's processes on this node: setup, the command, or one command per rank."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import errno
import os
import signal
import time
from collections.abc import Mapping, Sequence

from curator_cluster import text
from curator_cluster.control import timeouts
from curator_cluster.control.background import off_loop
from curator_cluster.errors import KILLED_BY_WARNING, Cause, Outcome, Problem, State, command_ended
from curator_cluster.node import warning
from curator_cluster.node.context import Node
from curator_cluster.node.logs import Log
from curator_cluster.node.processes import POLL, Child, find_program
from curator_cluster.plan import environment, shell, variables_for_setup

LISTENER_POLL = 0.5  # seconds
LAST_WORDS = 0.05  # seconds for a failed command's output to reach its log; its peers will fail next


class Commands:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.running: list[Child] = []
        self._copying: list[asyncio.Task[None]] = []
        self._job_variables = set(environment.for_job(node.settings, node.placement, node.layout, node.environ))

    async def run(self, who: str, argv: Sequence[str], added: Mapping[str, str]) -> Outcome:
        """Run on our own input and output."""
        await self.node.console.flush()
        child = await self.spawn(who, argv, added, {})
        return command_ended(who, await self._wait(child))

    async def run_logged(
        self, who: str, argv: Sequence[str], added: Mapping[str, str], *, log_name: str, prefix: str, stdin: bool
    ) -> Outcome:
        """Run with the output copied to a log, and to ours behind `prefix`."""
        log = await Log.open(self.node.layout.log_dir / log_name, self.node.placement.attempt, self.node.stage)
        await self.node.console.flush()
        files, copying = {}, []
        with contextlib.ExitStack() as our_copies:
            for stream in (1, 2):
                source, files[stream] = os.pipe()
                our_copies.callback(os.close, files[stream])
                copying.append(self.node.tasks.start(off_loop(_copy, source, log.descriptor, stream, prefix.encode())))
            if not stdin:
                files[0] = our_copies.enter_context(open(os.devnull)).fileno()
            self._copying += copying
            child = await self.spawn(who, argv, {"PYTHONUNBUFFERED": "1", **added}, files)
        status = await self._wait(child)
        if status == 0:
            return command_ended(who, 0)
        await asyncio.wait(copying, timeout=LAST_WORDS)
        return command_ended(who, status, await log.quote())

    async def _wait(self, child: Child) -> int:
        """Slurm may send its own warning to every process. A shell dies of it, and its program goes on to save."""
        status = await child.wait()
        deadline = time.monotonic() + (self.node.settings.warn_before or timeouts.SAVE_AFTER_WARNING)
        while status in (-signal.SIGUSR1, KILLED_BY_WARNING) and time.monotonic() < deadline:
            if not await off_loop(warning.has_listening_program, child, signal.SIGUSR1):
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

    async def spawn(self, who: str, argv: Sequence[str], added: Mapping[str, str], files: Mapping[int, int]) -> Child:
        environ = {**self.node.environ, **added}
        changed = {name for name, value in environ.items() if os.environ.get(name) != value}
        environ = environment.noting(environ, sorted(changed | (self._job_variables & environ.keys())))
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
            await off_loop(warning.send, child, number)

    async def stop(self, outcome: Outcome) -> None:
        """Ask the command to end, and give it the grace period. The sweep takes what is left."""
        if all(child.exited.done() for child in self.running) and outcome.state is not State.INTERRUPTED:
            return
        grace = self.node.settings.grace_period
        self.signal(signal.SIGINT if outcome.exit_code == 128 + signal.SIGINT else signal.SIGTERM)
        if outcome.state is State.FAILED:
            grace = min(grace, timeouts.GRACE_AFTER_FAILURE)
        await self.node.tasks.within(grace, self._gone())
        self.signal(signal.SIGKILL)

    async def drain(self) -> None:
        if self._copying:
            await self.node.tasks.within(timeouts.DRAIN_OUTPUT, asyncio.wait(self._copying))

    async def _gone(self) -> None:
        """A shell dies at once, while the script that it started is still saving its work."""
        while self.running:
            await asyncio.sleep(POLL)
            self.signal(0)


def _copy(source: int, log: int, stream: int, prefix: bytes) -> None:
    """With a prefix, whole lines only, so that ranks do not write into each other's."""
    pending = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(source, 65536):
            text.write_all(log, chunk)
            lines = (pending + chunk).splitlines(keepends=True) if prefix else [chunk]
            unfinished = prefix and not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < 65536
            pending = lines.pop() if unfinished else b""
            text.write_all(stream, b"".join(prefix + line for line in lines))
    if pending:
        text.write_all(stream, prefix + pending + b"\n")
    os.close(source)
