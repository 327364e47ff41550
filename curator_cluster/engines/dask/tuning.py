"""Our changes to Dask's defaults. The user's own Dask configuration beats all of them."""

from __future__ import annotations

import functools
import logging
from typing import Any

import dask
from distributed.comm import CommClosedError

from curator_cluster.files import Json
from curator_cluster.protocol.engine_messages import ServerSpec

MAX_SLACK = 5
COMM_TIMEOUT = 120  # seconds, for a connection
# In a large cluster a connection gets more: all connect at once, and Dask gives each try only a fifth of the time.
WORKERS_A_SECOND = 8


def apply(spec: ServerSpec, *, polls_gpus: bool) -> None:
    shorten_closed_connections()
    # Workers that share a CPU would spend it on watching themselves, so their timers slow down in step.
    tenth = f"{100 * min(MAX_SLACK, max(1, spec.workers_per_cpu)):.0f}ms"
    connect = max(COMM_TIMEOUT, spec.workers_in_all // WORKERS_A_SECOND)
    defaults: Json = {
        "admin": {"tick": {"interval": "500ms"}},  # at 20 ms, the ticks are most of an idle worker's CPU
        # A peer that holds the GIL is slow, not dead. Deaths are the control channel's to find.
        "comm": {"timeouts": {"connect": f"{connect}s", "tcp": f"{COMM_TIMEOUT}s"}},
        "worker": {
            "daemon": False,  # so that tasks may use multiprocessing
            "profile": {"interval": tenth},
            "memory": {"monitor-interval": tenth},
            "use-file-locking": False,  # our scratch is private; each worker would try every other's lock
            "http": {"routes": []},  # the port is closed anyway
        },
    }
    if not spec.dashboard:  # nothing else shows disk traffic, or reads the rest more often
        defaults["admin"]["system-monitor"] = {"disk": False, "interval": "1s"}
    if not polls_gpus:
        defaults["diagnostics"] = {"nvml": False}
    dask.config.update_defaults({"distributed": defaults})
    if spec.protocol == "tls":
        dask.config.set({"distributed.comm.require-encryption": True})


@functools.cache
def shorten_closed_connections() -> None:
    """Dask logs a traceback whenever a peer closes first, as in any orderly stop. One line says as much."""
    make = logging.getLogRecordFactory()

    def record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        made = make(*args, **kwargs)
        error = made.exc_info[1] if made.exc_info else None
        is_late_heartbeat = isinstance(error, RuntimeError) and error.args == ("ConnectionPool is closed",)
        if isinstance(error, CommClosedError) or is_late_heartbeat:
            made.msg, made.args, made.exc_info = f"{made.getMessage()} (the connection is closed)", (), None
        return made

    logging.setLogRecordFactory(record)
