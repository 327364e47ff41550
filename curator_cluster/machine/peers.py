"""Checks which user is at the other end of a connection on loopback. A shared machine has other users."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

import psutil

LOOPBACK_IN_PROC = "0100007F"  # 127.0.0.1; an IPv6 socket's address ends with it too


def is_our_users(port: int, our_port: int) -> bool:
    """Whether the connection from `port` to `our_port` is our own user's. It may take a moment on a busy machine."""
    return (_by_socket_table if sys.platform == "linux" else _by_processes)(port, our_port)


def _by_socket_table(port: int, our_port: int) -> bool:
    """The kernel's table also has the sockets of processes that we may not inspect, such as our tunnel's sshd."""
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    ends = (f"{LOOPBACK_IN_PROC}:{port:04X}", f"{LOOPBACK_IN_PROC}:{our_port:04X}")
    return any((row[1][-13:], row[2][-13:]) == ends and row[7] == str(os.getuid()) and row[9] != "0" for row in rows)


def _by_processes(port: int, our_port: int) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            connections = process.net_connections("tcp") if process.uids().real == os.getuid() else []
            if any(one.raddr and (one.laddr.port, one.raddr.port) == (port, our_port) for one in connections):
                return True
    return False
