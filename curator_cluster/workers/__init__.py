"""The processes that import Dask's servers: the scheduler, and each node's pool of workers.

The node starts them through `main`, with a socket on descriptor 3 that carries JSON lines. They exit
only when it says `stop`, so to the node any other exit is a failure.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import socket
import sys
from typing import Any

SHIELDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def main(role: str) -> None:
    shield()
    gc.disable()  # imports make no garbage worth finding, and looking costs a fifth of their time
    node = socket.socket(fileno=3)
    node.set_inheritable(False)
    importlib.import_module(f"curator_cluster.workers.{role}").main(node, next_message(node))


def next_message(node: socket.socket) -> dict[str, Any]:
    """Read one line and not a byte more, so that an event loop can take the socket over afterwards."""
    line = b""
    while not line.endswith(b"\n"):
        waiting = node.recv(65536, socket.MSG_PEEK) or sys.exit("the node is gone")
        line += node.recv(waiting.find(b"\n") + 1 or len(waiting))
    message: dict[str, Any] = json.loads(line)
    return message


def shield() -> None:
    """Outlive signals meant for the command, which some Slurm sites send to every process.

    A handler, not SIG_IGN, which the programs that tasks start would inherit. A forked child, such as
    one of a task's multiprocessing.Pool, acts as if there were none.
    """
    owner = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() != owner:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    for number in SHIELDED:
        signal.signal(number, handle)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
