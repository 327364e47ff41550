"""Closes the HTTP port that Dask opens even with the dashboard off, or restricts it to the job's owner."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

from curator_cluster.engines.dask import patches
from curator_cluster.machine import peers

LOOPBACK = "127.0.0.1"
ADDRESS = f"{LOOPBACK}:0"  # HTTP knows nothing of the job's certificate


def close(server: Any) -> None:
    with patches.HTTP_PORT.required():
        try:
            port = server.http_server.port
            server.http_server.stop()
        except AttributeError:  # then any port but the server's own may be the one
            still_open = _listening_on_loopback() - {server.port}
        else:  # the user's own preloads may have opened others
            still_open = _listening_on_loopback() & {port}
        if still_open:
            raise OSError(f"port {min(still_open)} still listens")


def keep_for_owner(scheduler: Any) -> None:
    """Call it before the event loop can accept a connection. Tornado documents this method for subclasses."""
    with patches.DASHBOARD_OWNER.required():
        server = scheduler.http_server
        serve, port = server.handle_stream, server.port

    async def serve_owner(stream: Any, address: tuple[str, int]) -> None:
        if await asyncio.to_thread(peers.is_our_users, address[1], port):
            serve(stream, address)
        else:
            stream.close()

    server.handle_stream = serve_owner


def open_descriptors() -> Iterator[int]:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing includes its own, which is closed by now
            os.fstat(descriptor)
            yield descriptor


def _listening_on_loopback() -> set[int]:
    """From our own descriptors: the machine's table of connections is long on a large node."""
    ports = set()
    for descriptor in open_descriptors():
        try:
            is_blocking, probe = os.get_blocking(descriptor), socket.socket(fileno=descriptor)
        except OSError:
            continue
        if probe.family == socket.AF_INET and probe.type == socket.SOCK_STREAM and not _is_connected(probe):
            host, port = probe.getsockname()
            if host == LOOPBACK:
                ports.add(port)
        os.set_blocking(probe.detach(), is_blocking)  # a default timeout would have changed that
    return ports


def _is_connected(probe: socket.socket) -> bool:
    with contextlib.suppress(OSError):  # macOS cannot be asked whether a socket listens, only for its peer
        return not probe.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    with contextlib.suppress(OSError):
        return bool(probe.getpeername())
    return False
