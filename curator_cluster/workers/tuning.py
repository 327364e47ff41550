"""Where our servers differ from Dask's defaults. The user's own Dask configuration beats all of it."""

from __future__ import annotations

import functools
import logging
import sys
from typing import Any

import dask
from distributed.comm import CommClosedError

from curator_cluster.files import Json

DEFAULTS: Json = {
    "admin": {"tick": {"interval": "500ms"}},  # at 20 ms, the ticks are most of an idle worker's CPU
    # A peer that holds the GIL is slow, not dead. Deaths are the control channel's to find.
    "comm": {"timeouts": {"connect": "120s", "tcp": "120s"}},
    "worker": {
        "daemon": False,  # so that tasks may use multiprocessing
        "profile": {"interval": "100ms"},
        "http": {"routes": []},  # the port is closed anyway
    },
}


def apply(orders: Json, *, polls_gpus: bool) -> None:
    shorten_closed_connections()
    dask.config.update_defaults({"distributed": DEFAULTS})
    if not polls_gpus:
        dask.config.update_defaults({"distributed": {"diagnostics": {"nvml": False}}})
    if orders["protocol"] == "tls":
        dask.config.set({"distributed.comm.require-encryption": True})


def find_user_modules(orders: Json) -> None:
    """Called after our own imports, which a user's file of the same name must not replace."""
    sys.path[:0] = orders["paths"]


@functools.cache
def shorten_closed_connections() -> None:
    """Dask logs a traceback whenever a peer closes first, as in any orderly stop. One line says as much."""
    make = logging.getLogRecordFactory()

    def record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        made = make(*args, **kwargs)
        if made.exc_info and isinstance(made.exc_info[1], CommClosedError):
            made.msg, made.args, made.exc_info = f"{made.getMessage()} (the connection is closed)", (), None
        return made

    logging.setLogRecordFactory(record)
