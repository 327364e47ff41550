"""The coordinator's sockets. It turns connections into events, and knows no rule."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Awaitable, Callable

from curator_cluster.coordinator.rules.actions import EXTRA_TASKS, Accept, Action, Refuse
from curator_cluster.coordinator.rules.events import Disconnected, Event, Received
from curator_cluster.protocol import channel, timeouts
from curator_cluster.protocol.channel import LONGEST_LINE, Link
from curator_cluster.protocol.messages import (
    DashboardRequest,
    ExecRequest,
    Hello,
    Opening,
    Order,
    Report,
    Request,
    Stop,
)

Execute = Callable[[ExecRequest, Link], Awaitable[None]]


class ControlServer:
    def __init__(
        self,
        handle: Callable[[Event], None],
        answer: Callable[[Request], Awaitable[object]],
        dashboard: Callable[[], int | None],
    ) -> None:
        self.handle, self.answer, self.dashboard = handle, answer, dashboard
        self.execute: Execute | None = None  # while the cluster's engine runs the commands of `exec` here
        self._links: dict[int, Link] = {}
        self._extra_tasks: set[Link] = set()
        self._greeting: Link | None = None  # the connection whose hello is being handled
        self._server: asyncio.Server | None = None

    async def listen(self, host: str, port: int, tls: ssl.SSLContext) -> int:
        """Listens until the process ends: a port that is closed means that rank 0 is gone."""
        self._server = await asyncio.start_server(
            self._serve, host, port, ssl=tls, ssl_handshake_timeout=timeouts.HANDSHAKE, backlog=4096, limit=LONGEST_LINE
        )
        return int(self._server.sockets[0].getsockname()[1])

    def answer_hello(self, answer: Action) -> None:
        assert self._greeting
        if isinstance(answer, Refuse):
            self._greeting.send(Stop(answer.outcome))
        elif isinstance(answer, Accept) and answer.node == EXTRA_TASKS:
            self._extra_tasks.add(self._greeting)
        elif isinstance(answer, Accept):
            if earlier := self._links.get(answer.node):
                earlier.abort()
            self._links[answer.node] = self._greeting

    def send(self, node: int, order: Order) -> None:
        if node == EXTRA_TASKS:
            for extra_task in self._extra_tasks:
                extra_task.send(order)
        elif link := self._links.get(node):
            link.send(order)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        try:
            first = await asyncio.wait_for(link.receive(Opening), timeouts.HANDSHAKE)
            if isinstance(first, Hello):
                await self._follow(first, link)
            elif isinstance(first, DashboardRequest):
                if port := self.dashboard():
                    await link.splice(asyncio.open_connection("127.0.0.1", port))
            elif isinstance(first, ExecRequest):
                if self.execute:
                    await self.execute(first, link)
            elif first:
                link.write(channel.pack(await self.answer(first), op="reply"))
        except (asyncio.TimeoutError, asyncio.CancelledError):
            pass  # before Python 3.13, asyncio logs a traceback for a cancelled handler
        finally:
            link.close()

    async def _follow(self, hello: Hello, link: Link) -> None:
        self._greeting = link
        self.handle(hello)
        while link in self._extra_tasks or self._links.get(hello.rank) is link:
            report = await link.receive(Report)
            if self._links.get(hello.rank) is not link:  # an extra task, or a connection that a newer one has replaced
                if not report:
                    self._extra_tasks.discard(link)
            elif report:
                self.handle(Received(hello.rank, report))
            else:
                del self._links[hello.rank]
                self.handle(Disconnected(hello.rank))
