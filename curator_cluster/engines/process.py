"""The basics of an engine's process: the socket to the agent, the name and the signals."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Iterable
from typing import Any

from curator_cluster.protocol import channel

SHIELDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class AgentSocket:
    """For the time before there is an event loop."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)

    def send(self, message: object) -> None:
        self.socket.sendall(channel.pack(message))

    def receive(self, kinds: Any) -> Any:
        """Read one line and not a byte more, so that an event loop can take the socket over afterwards."""
        line = b""
        while not line.endswith(b"\n"):
            waiting = self.socket.recv(65536, socket.MSG_PEEK)
            if not waiting:
                sys.exit("the node is gone")
            up_to_newline = waiting.splitlines(keepends=True)[0]
            line += self.socket.recv(len(up_to_newline))
        return channel.unpack(line, kinds)


def set_title(title: str) -> None:
    """Forks share one command line, so `top` and `ps -e` can tell them apart only by this name."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(title)


def shield(numbers: Iterable[int] = SHIELDED) -> None:
    """Outlive signals meant for the command, which some Slurm sites send to every process.

    A handler, not SIG_IGN, which the programs that tasks start would inherit. A forked child, such as
    one of a task's multiprocessing.Pool, acts as if there were none.
    """
    owner = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() != owner:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    for number in numbers:
        signal.signal(number, handle)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
