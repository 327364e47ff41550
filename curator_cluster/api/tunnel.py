"""Brings the dashboard, which listens only on rank 0's loopback, to this machine's. It travels over the job's TLS."""

from __future__ import annotations

import asyncio
import contextlib
from pathlib import Path

from curator_cluster import text
from curator_cluster.machine import peers
from curator_cluster.machine.network import LOOPBACK
from curator_cluster.protocol import channel, credentials
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.messages import DashboardRequest


async def to_dashboard(control: tuple[str, int], key_file: Path, port: int = 0) -> asyncio.Server:
    tls = credentials.context(key_file, server=False)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.TimeoutError, asyncio.CancelledError):
            ports = writer.get_extra_info("peername")[1], writer.get_extra_info("sockname")[1]
            if await asyncio.to_thread(peers.is_our_users, *ports):
                await Link(reader, writer).splice(channel.dial(control, tls, DashboardRequest()))

    with contextlib.suppress(OSError):
        return await asyncio.start_server(serve, LOOPBACK, port)
    server = await asyncio.start_server(serve, LOOPBACK, 0)
    text.say(f"warning: port {port} is taken, so the dashboard is on port {server.sockets[0].getsockname()[1]}.")
    return server
