"""The user's processes on this node: setup, the command, or one command per rank."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import signal
from collections.abc import Mapping, Sequence

from curator_cluster import plan, text
from curator_cluster.errors import Outcome, command_ended
from curator_cluster.node.context import Log, Node, off_loop
from curator_cluster.node.processes import POLL, Child
from curator_cluster.plan import environment

GRACE_AFTER_FAILURE = 1.5  # seconds: with no cluster left there is little to save


class Commands:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.running: list[Child] = []
        self._copying: list[asyncio.Task[None]] = []

    async def run(self, who: str, words: Sequence[str], added: Mapping[str, str]) -> Outcome:
        """Run on our own input and output."""
        await self.node.flush()
        child = self.spawn(who, words, added, {})
        return child if isinstance(child, Outcome) else command_ended(who, await child.wait())

    async def run_logged(
        self, who: str, words: Sequence[str], added: Mapping[str, str], log_name: str, prefix: str, stdin: bool
    ) -> Outcome:
        """Run with the output copied to a log, and to ours behind `prefix`."""
        log = await Log.open(self.node.layout.log_dir / log_name, self.node.place.attempt)
        await self.node.flush()
        pipes = {stream: os.pipe() for stream in (1, 2)}
        with open(os.devnull) as nothing:
            files = {stream: pipe[1] for stream, pipe in pipes.items()} | ({} if stdin else {0: nothing.fileno()})
            child = self.spawn(who, words, {"PYTHONUNBUFFERED": "1", **added}, files)
        copying = []
        for stream, (source, sink) in pipes.items():
            os.close(sink)
            copying.append(self.node.start(off_loop(_copy, source, log.descriptor, stream, prefix.encode())))
        self._copying += copying
        if isinstance(child, Outcome):
            return child
        if (status := await child.wait()) == 0:
            return command_ended(who, 0)
        # Its peers will fail next, so report at once; but let its last words reach the log first.
        await asyncio.wait(copying, timeout=0.05)
        return command_ended(who, status, await log.quote())

    async def set_up(self) -> None:
        if script := self.node.settings.setup:
            place = self.node.place
            prefix = f"[setup {place.name}] " if place.size > 1 else ""
            added = {"SKYPILOT_SETUP_NODE_RANK": str(place.rank), "SKYPILOT_NUM_NODES": str(place.size)}
            who, log = f"setup on {self.node.label}", f"setup_{place.rank}.log"
            await self.demand(await self.run_logged(who, plan.shell(script), added, log, prefix, stdin=False))
            self.running.clear()  # what it left in the background is not the command, and lasts to the end

    async def demand(self, outcome: Outcome) -> None:
        """Go on only after a success."""
        if outcome.exit_code:
            self.node.end(outcome)
            await asyncio.Future()

    def spawn(
        self, who: str, words: Sequence[str], added: Mapping[str, str], files: Mapping[int, int]
    ) -> Child | Outcome:
        environ = {**self.node.environ, **added}
        node = self.node
        own = environment.for_job(node.settings, node.place, node.layout, environ).keys()
        environ = environment.noting(environ, (n for n, v in environ.items() if n in own or os.environ.get(n) != v))
        try:
            child = self.node.processes.spawn(words, environ, files)
        except OSError as error:  # 127 and 126, as in a shell
            missing = error.errno == errno.ENOENT
            fix = f"; to run a script, put `python` before {words[0]}" if words[0].endswith(".py") else ""
            reason = f"{who} could not start: {words[0]}: {error.strerror}{fix}."
            return Outcome("failed", 127 if missing else 126, reason)
        self.running.append(child)
        return child

    def signal(self, number: int) -> None:
        self.running = [child for child in self.running if child.signal(number)]

    async def stop(self, outcome: Outcome) -> None:
        """Ask the command to end, and give it the grace period. The sweep takes what is left."""
        if all(child.exited.done() for child in self.running) and outcome.state != "interrupted":
            return
        grace = self.node.settings.grace_period
        self.signal(signal.SIGINT if outcome.exit_code == 128 + signal.SIGINT else signal.SIGTERM)
        await self.node.within(min(grace, GRACE_AFTER_FAILURE) if outcome.state == "failed" else grace, self._gone())
        self.signal(signal.SIGKILL)

    async def drain(self) -> None:
        if self._copying:
            await self.node.within(5, asyncio.wait(self._copying))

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
    text.write_all(stream, prefix + pending + b"\n" if pending else b"")
    os.close(source)
