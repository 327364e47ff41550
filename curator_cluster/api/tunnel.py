"""Brings the dashboard, which listens only on rank 0's loopback, to this machine's. It travels over the job's TLS."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from pathlib import Path

from curator_cluster.control import channel, credentials, timeouts
from curator_cluster.control.channel import Link
from curator_cluster.control.messages import DashboardRequest
from curator_cluster.machine.network import LOOPBACK


async def to_dashboard(control: tuple[str, int], key_file: Path) -> asyncio.Server:
    tls = credentials.context(key_file, server=False)

    async def dial() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        dialling = asyncio.open_connection(*control, ssl=tls, server_hostname="")
        reader, writer = await asyncio.wait_for(dialling, timeouts.HANDSHAKE)
        writer.write(channel.pack(DashboardRequest()))
        return reader, writer

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.TimeoutError, asyncio.CancelledError):
            if _is_our_users(writer.get_extra_info("peername")[1], writer.get_extra_info("sockname")[1]):
                await Link(reader, writer).splice(dial())

    return await asyncio.start_server(serve, LOOPBACK, 0)


def _is_our_users(port: int, our_port: int) -> bool:
    """A login node has many users, and the dashboard shows tasks and logs. Only Linux tells whose a socket is."""
    if sys.platform != "linux":
        return True
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    ends = (f"0100007F:{port:04X}", f"0100007F:{our_port:04X}")
    return any((row[1][-13:], row[2][-13:]) == ends and row[7] == str(os.getuid()) and row[9] != "0" for row in rows)
