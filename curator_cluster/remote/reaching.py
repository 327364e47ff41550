"""Checks that one host reaches another: this host's addresses, a listener, and a caller."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence

from curator_cluster.errors import Problem
from curator_cluster.remote.ssh_messages import Peer

TIMEOUT = 3  # seconds


def own_addresses() -> list[str]:
    """The IPv4 ones. That which sshd saw comes first."""
    found = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        found += subprocess.run(["hostname", "-I"], capture_output=True, text=True, timeout=10).stdout.split()
    return [address for address in dict.fromkeys(found) if _is_ipv4(address)]


def _is_ipv4(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).version == 4
    return False


def is_own(host: str) -> bool:
    with contextlib.suppress(OSError, UnicodeError), socket.create_server((host, 0)):
        return True
    return False


@contextlib.contextmanager
def listening(ports: Sequence[int], token: str) -> Iterator[int]:
    """On the first that is free. It tells `token` to whoever calls."""
    for port in ports:
        with contextlib.suppress(OSError):
            server = socket.create_server(("", port), backlog=1024)
            break
    else:
        raise Problem(f"its port {ports[0]} is taken: set ssh.control_port.")
    is_over = threading.Event()

    def answer() -> None:
        while not is_over.is_set():
            with contextlib.suppress(OSError), server.accept()[0] as caller:
                caller.sendall(token.encode())

    server.settimeout(TIMEOUT)
    answering = threading.Thread(target=answer, daemon=True)
    answering.start()
    with server:
        try:
            yield server.getsockname()[1]
        finally:
            is_over.set()
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", server.getsockname()[1]), TIMEOUT).close()  # wakes it
            answering.join(2 * TIMEOUT)


def first_to_answer(peer: Peer) -> int | None:
    for index, address in enumerate(peer.addresses):
        with contextlib.suppress(OSError), socket.create_connection((address, peer.port), TIMEOUT) as connection:
            if connection.recv(len(peer.token)) == peer.token.encode():
                return index
    return None
