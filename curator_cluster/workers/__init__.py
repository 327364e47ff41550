"""The processes that import Dask's servers: the scheduler, and each node's pool of workers.

The node starts them through `main`, with a socket on descriptor 3 that carries JSON lines. They exit
only when it says `stop`, so to the node any other exit is a failure.
"""

from __future__ import annotations

import contextlib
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
    set_title(f"dask-{role}")
    gc.disable()  # imports make no garbage worth finding, and looking costs a fifth of their time
    node = socket.socket(fileno=3)
    node.set_inheritable(False)
    orders = next_message(node)
    module = importlib.import_module(f"curator_cluster.workers.{role}")
    if orders.get("fork_scheduler"):
        _fork_scheduler(node)
    module.main(node, orders)


def _fork_scheduler(pool_link: socket.socket) -> None:
    """Spare the scheduler its own import of Dask. Its socket is on descriptor 4, and its log on 5.

    It is forked twice, so that the node adopts it and learns how it ends.
    """
    if between := os.fork():
        os.waitpid(between, 0)
        os.closerange(4, 6)
        return
    if scheduler := os.fork():
        os.setpgid(scheduler, scheduler)
        os.write(4, json.dumps({"op": "forked", "pid": scheduler}).encode() + b"\n")
        os._exit(0)
    pool_link.detach()
    for source, target in ((4, 3), (5, 1), (5, 2)):
        os.dup2(source, target)
    os.closerange(4, 6)
    main("scheduler")
    os._exit(0)


def set_title(title: str) -> None:
    """Forks share one command line, so `top` and `ps -e` can tell them apart only by this name."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(title)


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
