"""Lets the job's command fetch results straight from the workers.

By default they pass through the scheduler, which holds them all in memory, and decrypts and encrypts them once more.
Dask's own `direct=True` waits for ever on a frozen worker, as only the scheduler hears that one has been given up.

This is a client's preload, whose Python may not have our package. So it imports nothing of ours.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import warnings
from typing import Any

CHECK_EVERY = 1  # seconds


def dask_setup(client: Any) -> None:
    if client.scheduler.address != os.environ.get("SCHEDULER_ADDRESS"):  # the script has a cluster of its own
        return
    try:
        install(client)
    except Exception as error:
        problem = f"the patch for gathering from workers does not fit ({error!r})"
        warnings.warn(f"curator-cluster: {problem}, so results pass through the scheduler.", stacklevel=1)


def install(client: Any) -> None:
    gather, fetch = client._gather, client._gather_remote
    connections, hang_up = client.rpc.occupied, client.rpc.remove
    signature = inspect.signature(gather)
    signature.bind_partial(direct=True)

    async def gather_directly(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("direct") is None and client.direct_to_workers is None:
            call.arguments["direct"] = True
        return await gather(*call.args, **call.kwargs)

    async def hang_up_on_lost_workers() -> None:
        """Dask then asks the scheduler for their results, and waits until those have been computed again."""
        while True:
            await asyncio.sleep(CHECK_EVERY)
            with contextlib.suppress(OSError):  # the client itself notices a scheduler that is gone
                asked = set(connections) - {client.scheduler.address}
                for address in asked - set(await client.scheduler.ncores(workers=list(asked))):
                    hang_up(address)

    async def fetch_while_watching(*args: Any, **kwargs: Any) -> Any:
        watching = asyncio.ensure_future(hang_up_on_lost_workers())
        try:
            return await fetch(*args, **kwargs)
        finally:
            watching.cancel()

    client._gather, client._gather_remote = gather_directly, fetch_while_watching
