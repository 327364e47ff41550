"""Checks that the scheduler can connect to each node that joins.

A worker opens its own connection to the scheduler, so it gets tasks even where the way back is closed, as it often is
from a login host. The first `result()` would then hang.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable

from distributed import Scheduler, SchedulerPlugin
from distributed.comm.addressing import get_address_host_port

from curator_cluster.engines.dask.scheduler.task_stats import rank_of
from curator_cluster.errors import in_brief
from curator_cluster.protocol.engine_messages import Unreachable

TRIES = 2
PAUSE = 1  # seconds after each that fails. A node that was killed has lost its workers by then.
TIMEOUT = 10  # seconds for each. The node's kernel answers, however busy its workers are.


class WorkerReach(SchedulerPlugin):
    name = "curator-cluster-reach"

    def __init__(self, report: Callable[[object], None]) -> None:
        self.report = report
        self._checks: dict[str, asyncio.Future[None]] = {}  # by rank
        self._has_reached_any = False

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = scheduler.workers[worker]
        if (rank := rank_of(state.name)).isdecimal() and rank not in self._checks and state.nanny:
            self._checks[rank] = asyncio.ensure_future(self._check(scheduler, int(rank), worker, state.nanny))

    async def _check(self, scheduler: Scheduler, rank: int, worker: str, nanny: str) -> None:
        """The Nanny is tried, because its port stays while a worker restarts."""
        host, port = get_address_host_port(nanny)
        for _ in range(TRIES):
            try:
                (await asyncio.to_thread(socket.create_connection, (host, port), TIMEOUT)).close()
                self._has_reached_any = True
                return
            except OSError as error:
                failure = in_brief(error)
            await asyncio.sleep(PAUSE)
        if worker in scheduler.workers:
            self.report(Unreachable(rank, f"{host}:{port}", failure, self._has_reached_any))
