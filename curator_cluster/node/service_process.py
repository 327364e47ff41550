"""An engine's process, as the agent sees it: started with a socket that carries protocol/engine_messages.py."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import curator_cluster
from curator_cluster.background import Inbox, off_loop
from curator_cluster.errors import Problem, how_ended
from curator_cluster.node import processes
from curator_cluster.node.context import Node
from curator_cluster.node.log_writer import Log
from curator_cluster.node.processes import Child
from curator_cluster.protocol import engine_messages as messages
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.engine_messages import WorkersUp
from curator_cluster.protocol.messages import Note

# The working directory leaves the path, so that a user's own queue.py cannot shadow Python's.
BOOT = "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; from {} import main; main(sys.argv[1])"


@dataclass(frozen=True)
class Program:
    module: str  # whose `main` takes the role
    role: str
    title: str  # for messages
    memory_hint: str


class ServiceProcess:
    """The process never exits before it is told to.

    Its failure ends the node, unless it is dispensable: a pool that is being tried, or one that has been replaced.
    """

    def __init__(self, node: Node, program: Program, log: Log, link: Link, far_end: socket.socket) -> None:
        self.node, self.program, self.log, self.link, self.far_end = node, program, log, link, far_end
        self.inbox = Inbox()
        self.is_dispensable = False
        self._child: Child | None = None
        self._listening = node.tasks.start(self._listen())

    @classmethod
    async def prepare(cls, node: Node, program: Program, log_path: Path, spec: object, stage: str) -> ServiceProcess:
        log = await node.logs.open(log_path, stage)
        ours, theirs = socket.socketpair()
        service = cls(node, program, log, await Link.over(ours), theirs)
        service.link.send(spec)
        return service

    def spawn(self, environ: Mapping[str, str], forks: ServiceProcess | None = None) -> None:
        """`forks` is a second service, which this one starts as a fork of itself."""
        package_parent = str(Path(curator_cluster.__file__).parents[1])
        argv = [sys.executable, "-c", BOOT.format(self.program.module), self.program.role, package_parent]
        with open(os.devnull) as nothing, contextlib.ExitStack() as pipes:
            output = pipes.enter_context(self.node.logs.pipe(environ, self.log.write))
            files = {0: nothing.fileno(), 1: output, 2: output, 3: self.far_end.fileno()}
            if forks:
                forks_output = pipes.enter_context(self.node.logs.pipe(environ, forks.log.write))
                files |= {4: forks.far_end.fileno(), 5: forks_output}
            self._watch(self.node.processes.spawn(sys.executable, argv, environ, files, shielded=True))
        self.far_end.close()
        if forks:
            forks.far_end.close()

    async def expect(self, kind: type, generation: int = 0) -> None:
        """Raises `Problem` if it fails first. For one that is dispensable."""
        await self.inbox.until(lambda: self.inbox.has(kind, generation) or self.inbox.has(Problem))
        if self.inbox.has(Problem):
            raise await self.inbox.get(Problem)

    async def stop(self, up: type, seconds: float, workers_timeout: float = 0) -> None:
        """Closes the process. A process that never reported `up` has nothing to close, and is left to the sweep."""
        if self._child and self.inbox.has(up):
            self.link.send(messages.Close(workers_timeout))
            await self.node.tasks.within(seconds, asyncio.gather(self._child.wait(), asyncio.shield(self._listening)))

    async def discard(self, up: type = WorkersUp, seconds: float = 0, workers_timeout: float = 0) -> None:
        """End it while the job goes on, with all that it has started."""
        assert self._child
        self.is_dispensable, group = True, self._child.pid
        family = await off_loop(processes.in_group, group)  # now, before a task's helper has lost its parent
        await self.stop(up, seconds, workers_timeout)
        await processes.end_all(lambda: processes.in_group(group, family))
        self.link.abort()

    async def close_workers(self, generation: int) -> None:
        """End a pool's workers, with all that they have started. It stays, and so do its own children."""
        assert self._child
        self.is_dispensable, group = True, self._child.pid
        family = await off_loop(processes.in_group, group)
        own = await off_loop(processes.with_children, group)
        self.link.send(messages.Close(keeps_pool=True))
        try:
            await asyncio.wait_for(self.expect(messages.WorkersDown, generation), timeouts.WORKERS_CLOSE)
        except asyncio.TimeoutError:
            raise Problem(f"the workers on {self.node.label} did not close in time.") from None
        await processes.end_all(lambda: [one for one in processes.in_group(group, family) if one not in own])

    async def _fail(self, reason: str, *, quote_log: bool = True) -> None:
        problem = Problem(reason, await self.node.logs.quote(self.log) if quote_log else "")
        if not self.is_dispensable:
            raise problem
        self.inbox.put(problem)

    async def _listen(self) -> None:
        while message := await self.link.receive(messages.ServiceReport):
            if isinstance(message, messages.Failed):
                await self._fail(message.reason, quote_log=message.quote_log)
            elif isinstance(message, messages.Forked):
                self._watch(self.node.processes.adopt(message.pid))
            elif isinstance(message, Note):
                self.node.control.report(message)
            elif isinstance(message, messages.ForCoordinator) and self.node.coordinator:
                self.node.coordinator.handle(message)
            elif isinstance(message, messages.TasksListed) and self.node.coordinator:
                self.node.coordinator.tasks_listed(message)
            elif isinstance(message, messages.PinCode):
                self.node.tasks.start(self._pin_code(message))
            else:
                self.inbox.put(message)

    async def _pin_code(self, request: messages.PinCode) -> None:
        has_changed = await self.node.code.follow(request.folders, request.takes_edits)
        self.link.send(messages.CodePinned(request.number, has_changed))

    def _watch(self, child: Child) -> None:
        async def watch() -> None:
            status = await child.wait()
            if not self.node.is_stopping:
                hint = f": if memory ran out, {self.program.memory_hint}" if status == -signal.SIGKILL else ""
                await self._fail(f"the {self.program.title} on {self.node.label} {how_ended(status)}{hint}.")

        self._child = child
        self.node.tasks.start(watch())
