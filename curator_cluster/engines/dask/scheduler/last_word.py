"""Tells the clients why the job ends, so that their unfinished futures raise with that cause."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable

from distributed import Client, Scheduler

from curator_cluster.engines.dask import patches
from curator_cluster.protocol import timeouts

POLL = 0.05  # seconds


async def cancel_futures(scheduler: Scheduler, why: str, report: Callable[[object], None]) -> None:
    """Returns once the clients have let go of those futures. A closed connection would put Dask's words over ours."""
    with patches.CAUSE_FOR_CLIENTS.tried(report):
        if "msg" not in inspect.signature(Client._handle_cancelled_keys).parameters:  # as in older releases
            return
        told = []
        for name, client in scheduler.clients.items():
            if unfinished := [ts for ts in client.wants_what if ts.state not in ("memory", "erred")]:
                keys = [ts.key for ts in unfinished]
                scheduler.client_send(name, {"op": "cancelled-keys", "keys": keys, "reason": "job-ended", "msg": why})
                told += unfinished
        deadline = time.monotonic() + timeouts.TELL_CLIENTS
        while any(ts.who_wants for ts in told) and time.monotonic() < deadline:
            await asyncio.sleep(POLL)
