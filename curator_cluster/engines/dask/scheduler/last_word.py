"""Tells the clients why the job ends, so that their futures raise with that cause."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

from distributed import Client, Scheduler

from curator_cluster import pauses
from curator_cluster.engines.dask import patches
from curator_cluster.protocol import timeouts

FIRST_PAUSE = 0.05  # seconds


async def cancel_futures(scheduler: Scheduler, why: str, report: Callable[[object], None]) -> None:
    """Returns once the clients have let go of those futures. A closed connection would put Dask's words over ours."""
    deadline = time.monotonic() + timeouts.TELL_CLIENTS
    with patches.CAUSE_FOR_CLIENTS.tried(report):
        if "msg" not in inspect.signature(Client._handle_cancelled_keys).parameters:  # as in older releases
            return
        # It is said again, because a client whose `gather` fails meanwhile resets those futures.
        for pause in pauses.growing(FIRST_PAUSE, timeouts.TELL_CLIENTS, 2):
            held = {name: keys for name, client in scheduler.clients.items() if (keys := _keys_of(client))}
            if not held or time.monotonic() > deadline:
                return
            for name, keys in held.items():
                scheduler.client_send(name, {"op": "cancelled-keys", "keys": keys, "reason": "job-ended", "msg": why})
            await asyncio.sleep(min(pause, max(0, deadline - time.monotonic())))


def _keys_of(client: Any) -> list[Any]:
    return [ts.key for ts in client.wants_what if ts.state != "erred"]
