"""Dask opens an HTTP port on loopback even with the dashboard off. We close it, and look that it is closed."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

from curator_cluster.workers import patches

LOOPBACK = "127.0.0.1"
ADDRESS = f"{LOOPBACK}:0"  # HTTP knows nothing of the job's certificate
_not_dasks: set[int] = set()


def allow_open_ports() -> None:
    """Those of the user's warm imports, which each forked worker inherits."""
    _not_dasks.update(_listening_on_loopback())


def close(server: Any) -> None:
    with patches.HTTP_PORT.demanded():
        with contextlib.suppress(AttributeError):  # a release may have no such server; the check below decides
            server.http_server.stop()
            server.services.pop("dashboard", None)
        if ports := set(_listening_on_loopback()) - _not_dasks - {server.port}:
            raise OSError(f"port {min(ports)} still listens")


def open_descriptors() -> Iterator[int]:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing includes its own, which is closed by now
            os.fstat(descriptor)
            yield descriptor


def _listening_on_loopback() -> Iterator[int]:
    """From our own descriptors: the machine's table of connections is long on a large node."""
    for descriptor in open_descriptors():
        try:
            probe = socket.socket(fileno=descriptor)
        except OSError:
            continue
        try:
            if probe.family == socket.AF_INET and probe.type == socket.SOCK_STREAM and not _is_connected(probe):
                host, port = probe.getsockname()
                if host == LOOPBACK:
                    yield port
        finally:
            probe.detach()


def _is_connected(probe: socket.socket) -> bool:
    with contextlib.suppress(OSError):  # macOS cannot be asked whether a socket listens, only for its peer
        return not probe.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    with contextlib.suppress(OSError):
        return bool(probe.getpeername())
    return False
