"""Runs the command of `curator-cluster exec` on rank 0, for an engine whose drivers must be on a node of the job."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import os
import signal
import socket
from collections.abc import Mapping

from curator_cluster.background import off_loop
from curator_cluster.masking import Mask
from curator_cluster.node import processes
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node
from curator_cluster.node.processes import Child
from curator_cluster.node.relay import Relay
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.messages import ExecRequest, Exited, SendSignal, StreamData

IN_FOLDER = ["sh", "-c", 'cd "$1" && shift && exec "$@"', "curator-cluster exec"]


async def serve(node: Node, commands: Commands, added: Mapping[str, str], request: ExecRequest, link: Link) -> None:
    """The command, with all that it has started, lasts no longer than the connection."""
    directory = request.directory
    if not await off_loop(os.path.isdir, directory):
        directory = await off_loop(os.getcwd)
        moved = f"curator-cluster: {node.placement.name} lacks this folder, so the command runs in {directory}\n"
        await _send(link, 2, os.fsencode(moved))

    def pass_on(stream: int, data: bytes) -> None:
        asyncio.run_coroutine_threadsafe(_send(link, stream, data), node.loop).result()

    ours, theirs = socket.socketpair()
    # Not among the node's logs: a caller that reads slowly must hold up nobody else.
    relays = {stream: Relay(Mask({}), functools.partial(pass_on, stream)) for stream in (1, 2)}
    with theirs, contextlib.ExitStack() as pipes:
        for relay in relays.values():
            pipes.callback(relay.close_input)
        files = {0: theirs.fileno(), **{stream: relay.descriptor for stream, relay in relays.items()}}
        argv = [*IN_FOLDER, directory, *request.argv]
        child = await commands.spawn("the command of exec", argv, added, files, is_pinned=False)
    stdin = await Link.over(ours)
    listening, waiting = asyncio.ensure_future(_listen(link, child, stdin)), asyncio.ensure_future(child.wait())
    try:
        await asyncio.wait([listening, waiting], return_when=asyncio.FIRST_COMPLETED)
        await processes.end_all(functools.partial(processes.in_group, child.pid))
        for relay in relays.values():
            await asyncio.wait_for(off_loop(relay.catch_up), timeouts.EXEC_OUTPUT)
        if waiting.done():
            link.send(Exited(waiting.result()))
    finally:
        listening.cancel()
        waiting.cancel()
        stdin.abort()


async def _send(link: Link, stream: int, data: bytes) -> None:
    link.send(StreamData(stream, base64.b64encode(data).decode()))
    with contextlib.suppress(OSError):
        await link.writer.drain()


async def _listen(link: Link, child: Child, stdin: Link) -> None:
    """Input is confirmed piece by piece, so a command that reads none holds up no signal behind it."""

    async def feed(data: bytes) -> None:
        with contextlib.suppress(OSError):
            if data:
                stdin.write(data)
                await stdin.writer.drain()
                link.send(StreamData(0))
            else:
                stdin.writer.write_eof()

    feeding: asyncio.Future[None] | None = None
    try:
        while message := await link.receive(StreamData | SendSignal):
            if isinstance(message, SendSignal):
                child.signal(signal.Signals[message.name])
            else:
                feeding = asyncio.ensure_future(feed(base64.b64decode(message.data)))
    finally:
        if feeding:
            feeding.cancel()
