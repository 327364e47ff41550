"""Replaces a node's workers for `cc.stage`: checks the new settings, and switches when the coordinator says so."""

from __future__ import annotations

import asyncio
import dataclasses
import operator
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from curator_cluster import plan as planning
from curator_cluster.background import off_loop
from curator_cluster.engines.dask.launch.processes import DaskProcesses
from curator_cluster.errors import Problem
from curator_cluster.machine import gpus
from curator_cluster.node.context import Node
from curator_cluster.node.service_process import ServiceProcess
from curator_cluster.plan import Plan, environment, rmm_pools
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.engine_messages import Loaded, StartWorkers
from curator_cluster.protocol.messages import Prepare, Prepared, Switch, Switched
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import Settings

POLL = 0.05  # seconds between two questions to the GPU's driver
SCRIPTS_SHARE = 0.02  # of a GPU, which the contexts of the script and the scheduler may have taken since the start


class WorkerReplacement:
    def __init__(
        self, node: Node, dask: DaskProcesses, start: StartWorkers, describe: Callable[[Settings, Plan], NodeInfo]
    ) -> None:
        self.node, self.dask, self.start, self.describe = node, dask, start, describe
        self._settings = node.settings  # of the workers that started last
        self._candidate: ServiceProcess | None = None  # None too where the present pool can start the new workers

    async def follow_orders(self) -> None:
        control, generation = self.node.control, self.node.stage.generation
        while True:
            order = await control.inbox.get(Prepare, generation + 1)
            generation, settings = order.generation, self.node.stage.base_settings.changed(order.settings)
            preparing = self.node.tasks.start(self._prepare(order, settings))
            try:
                switch = await control.inbox.get(Switch, generation)
            finally:
                preparing.cancel()
            if switch.generation == generation and not switch.is_called_off:
                control.report(await self._switch(order, settings))
            if self._candidate:
                await self._candidate.discard()
            self._candidate = None

    async def _prepare(self, order: Prepare, settings: Settings) -> None:
        """A new pool does its imports while the old workers drain and close, unless it must try new modules."""
        node, proven = self.node, self._settings
        assert node.plan
        has_new_modules = (settings.preload, settings.warm_imports) != (proven.preload, proven.warm_imports)
        try:
            plan = await self._plan(settings, free={pool.gpu.uuid: pool.gpu.free for pool in node.plan.pools})
            is_warm_enough = node.plan.workers > 1 or plan.workers == 1  # one worker's pool has imported less
            if has_new_modules or not (self.dask.pool and node.plan.fork and plan.fork and is_warm_enough):
                environ = environment.with_device(node.stage.environ, settings, plan) | environment.for_stage(
                    order.name
                )
                self._candidate = await self.dask.launch_candidate(settings, plan, environ, order.generation)
            if self._candidate and has_new_modules:
                await self._candidate.expect(Loaded)
        except Problem as problem:
            node.control.report(Prepared(order.generation, problem.outcome))
        else:
            node.control.report(Prepared(order.generation))

    async def _plan(self, settings: Settings, free: Mapping[str, int]) -> Plan:
        """`free` is what each GPU will have, at least, once the old workers are gone."""
        node = self.node
        machine = await off_loop(planning.survey, settings, node.placement, node.stage.environ)
        devices = [dataclasses.replace(gpu, free=max(gpu.free, free.get(gpu.uuid, 0))) for gpu in machine.gpus]
        return planning.make(settings, node.placement, dataclasses.replace(machine, gpus=tuple(devices)))

    async def _switch(self, order: Prepare, settings: Settings) -> Switched:
        candidate, self._candidate, plan, generation = self._candidate or self.dask.pool, None, None, order.generation
        assert candidate
        try:
            if candidate is self.dask.pool:
                plan = await self._plan(settings, free={})
                await self.dask.reuse_pool(settings, plan, order.name, generation)
            else:
                await end_workers(self.node, self.dask)
                plan = await self._plan(settings, free={})
            await self.dask.replace_pool(candidate, self.start, plan, generation)
        except Problem as problem:
            self.dask.pool = None
            await _free_gpus(plan.pools if plan else (), candidate.discard)  # some of its workers may have started
            return Switched(generation, problem.outcome)
        self.node.plan, self._settings = plan, settings
        return Switched(generation, info=self.describe(settings, plan), warnings=plan.warnings)


async def agree_to_swaps(node: Node) -> None:
    """For a rank 0 with no workers to replace."""
    generation = node.stage.generation
    while True:
        generation = (await node.control.inbox.get(Prepare, generation + 1)).generation
        node.control.report(Prepared(generation))
        if not (await node.control.inbox.get(Switch, generation)).is_called_off:
            node.control.report(Switched(generation))


async def end_workers(node: Node, dask: DaskProcesses) -> None:
    """Returns once they and all that they started are gone, and their GPU memory is free."""
    await _free_gpus(node.plan.pools if node.plan and dask.pool else (), dask.end_pool)


async def _free_gpus(pools: Sequence[rmm_pools.Pool], end_them: Callable[[], Awaitable[None]]) -> None:
    """If the driver does not count them as free in time, the next plan finds a GPU busy, or takes less of it."""

    def free() -> list[int]:
        return [gpus.inspect(pool.gpu.id).free for pool in pools]

    # The pools are sure to come back. What a model took beside them cannot be told from what the script has taken.
    last = await off_loop(free)
    least = [min(pool.gpu.free, now + pool.size) for pool, now in zip(pools, last, strict=True)]
    as_before = [pool.gpu.free - pool.gpu.total * SCRIPTS_SHARE for pool in pools]
    await end_them()
    began = risen = time.monotonic()
    while time.monotonic() - began < timeouts.GPU_FREE:
        now = await off_loop(free)
        risen, last = time.monotonic() if any(map(operator.gt, now, last)) else risen, now
        has_settled = time.monotonic() - risen > timeouts.GPU_SETTLED
        if all(map(operator.ge, now, least)) and (has_settled or all(map(operator.ge, now, as_before))):
            return
        await asyncio.sleep(POLL)
