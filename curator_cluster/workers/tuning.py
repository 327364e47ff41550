"""Where our servers differ from Dask's defaults. The user's own Dask configuration beats all of it."""

from __future__ import annotations

import sys

import dask
import distributed  # noqa: F401 (registers the defaults that we change)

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
    dask.config.update_defaults({"distributed": DEFAULTS})
    if not polls_gpus:
        dask.config.update_defaults({"distributed": {"diagnostics": {"nvml": False}}})
    if orders["protocol"] == "tls":
        dask.config.set({"distributed.comm.require-encryption": True})


def find_user_modules(orders: Json) -> None:
    """Called after our own imports, which a user's file of the same name must not replace."""
    sys.path[:0] = orders["paths"]
