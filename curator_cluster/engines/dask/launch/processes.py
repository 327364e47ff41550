"""Starts and stops a node's Dask processes: the scheduler on rank 0, and the pool of workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from curator_cluster.background import off_loop
from curator_cluster.engines.dask import variables
from curator_cluster.node.context import Node
from curator_cluster.node.service_process import Program, ServiceProcess
from curator_cluster.plan import Plan, environment, scheduler_limits
from curator_cluster.plan.command import command_line, import_paths
from curator_cluster.protocol import engine_messages as messages
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.engine_messages import GpuSpec, Loaded, SchedulerUp, ServerSpec, WorkerSpec, WorkersUp
from curator_cluster.provenance.pinning import Role
from curator_cluster.settings import Settings
from curator_cluster.settings.variables import STAGE

MEMORY_HINT = "ask for more or lower --memory-limit"
POOL = Program("curator_cluster.engines.dask.program", "pool", "worker pool", MEMORY_HINT)
SCHEDULER = Program("curator_cluster.engines.dask.program", "scheduler", "scheduler", MEMORY_HINT)


class DaskProcesses:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.scheduler: ServiceProcess | None = None
        self.pool: ServiceProcess | None = None

    async def launch(self, plan: Plan) -> None:
        """Start the imports now. They run while the nodes find each other."""
        node, settings = self.node, self.node.settings
        environ, spec = (
            self._environ(node.environ),
            await off_loop(self._worker_spec, settings, plan, node.stage.generation),
        )
        self.pool = await self._prepare_pool(spec, node.stage.name)
        if node.coordinator:
            log = node.layout.scheduler_log
            self.scheduler = await ServiceProcess.prepare(node, SCHEDULER, log, spec.server, node.stage.name)
        self.pool.spawn(environ, forks=self.scheduler if spec.forks_scheduler else None)
        if self.scheduler and not spec.forks_scheduler:
            self.scheduler.spawn({**environ, **variables.for_scheduler(settings, plan)})

    async def launch_only_scheduler(self, plan: Plan) -> None:
        node = self.node
        spec = (await off_loop(self._worker_spec, node.settings, plan, node.stage.generation)).server
        self.scheduler = await ServiceProcess.prepare(node, SCHEDULER, node.layout.scheduler_log, spec, "")
        self.scheduler.spawn(self._environ(node.environ))

    async def launch_candidate(
        self, settings: Settings, plan: Plan, environ: Mapping[str, str], generation: int
    ) -> ServiceProcess:
        """A pool that may replace the present one."""
        spec = await off_loop(self._worker_spec, settings, plan, generation)
        spec.forks_scheduler, spec.is_candidate = False, True
        pool = await self._prepare_pool(spec, environ.get(STAGE, ""))
        pool.is_dispensable = True
        pool.spawn(self._environ(environ))
        return pool

    async def reuse_pool(self, settings: Settings, plan: Plan, stage: str, generation: int) -> None:
        """Make the present pool a candidate: its fork server has done the imports that the new workers need."""
        pool, self.pool = self.pool, None
        assert pool
        spec = await off_loop(self._worker_spec, settings, plan, generation)
        spec.is_candidate, spec.variables = True, environment.for_stage(stage)
        await pool.close_workers((await pool.inbox.get(WorkersUp)).generation)
        pool.log = await self.node.logs.open(self.node.layout.worker_log(self.node.placement.rank), stage)
        pool.link.send(spec)

    async def replace_pool(
        self, candidate: ServiceProcess, start: messages.StartWorkers, plan: Plan, generation: int
    ) -> None:
        candidate.link.send(dataclasses.replace(start, gpus=_gpu_specs(plan)))
        await candidate.expect(WorkersUp, generation)
        self.pool, candidate.is_dispensable = candidate, False

    def _environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        node = self.node
        security = variables.for_security(node.settings.protocol, node.scratch.key)
        environ = node.pin.applied(environ, Role.SERVER) if node.pin else environ
        return variables.for_servers(environ, node.scratch.short) | security

    async def _prepare_pool(self, spec: WorkerSpec, stage: str) -> ServiceProcess:
        node = self.node
        return await ServiceProcess.prepare(node, POOL, node.layout.worker_log(node.placement.rank), spec, stage)

    def _worker_spec(self, settings: Settings, plan: Plan, generation: int) -> WorkerSpec:
        node, jobs = self.node, self.node.placement.worker_jobs
        argv = command_line(settings, node.layout.scheduler_file, plan.device)
        server = ServerSpec(
            node=node.label,
            protocol=settings.protocol,
            import_paths=jobs.import_paths if jobs else import_paths(argv),
            scratch=str(node.scratch.spill),
            ports=(settings.ports.low, settings.ports.high) if settings.ports else None,
            workers_per_cpu=1 if plan.pools else plan.workers / plan.grant.cpus,
            workers_in_all=plan.workers * scheduler_limits.max_nodes(settings, node.placement),
            dashboard=settings.shows_dashboard,
            serves_notebook=settings.serves_notebook,
            generation=generation,
            is_scheduler_only=node.placement.is_scheduler_only,
        )
        return WorkerSpec(
            server=server,
            name=f"{node.placement.name}-{node.placement.rank}",
            semaphore_tag=node.scratch.tag,
            client_preloads=list(map(str, node.layout.attempt.client_preloads.values())),
            workers=plan.workers,
            threads=settings.threads,
            memory_limit=plan.memory_limit,
            fork=plan.fork,
            forks_scheduler=node.placement.leads and plan.fork,
            preload=list(settings.preload),
            warm_imports=list(settings.warm_imports),
            gpus=_gpu_specs(plan),
            rmm_async=plan.rmm_async,
            rmm_managed_memory=settings.rmm_managed_memory,
            limits_cudf=bool(settings.device_memory_limit),
            cudf_spill=plan.cudf_spill,
            resources=settings.resources or {},
            log_level=settings.log_level,
        )

    async def start_scheduler(self, address: str) -> SchedulerUp:
        """The scheduler's first order. Before it there are no workers, so no other order would have an effect."""
        assert self.scheduler and self.node.coordinator
        self.scheduler.link.send(messages.StartScheduler(address))
        self.node.coordinator.tell_scheduler = self.scheduler.link.send
        return await self.scheduler.inbox.get(SchedulerUp)

    async def loaded(self) -> Loaded:
        assert self.pool
        return await self.pool.inbox.get(Loaded)

    async def start_workers(self, start: messages.StartWorkers) -> None:
        """Returns once the scheduler has accepted every one of them."""
        assert self.pool
        self.pool.link.send(start)
        await self.pool.inbox.get(WorkersUp)

    def greet_workers(self) -> None:
        assert self.scheduler
        self.scheduler.link.send(messages.Greet())

    def expect_end(self, for_clients: str = "") -> None:
        if self.scheduler and self.scheduler.inbox.has(SchedulerUp):
            self.scheduler.link.send(messages.Ending(for_clients))

    async def end_pool(self) -> None:
        """Ends the pool while the job goes on, as `end_scheduler` does the scheduler."""
        pool, self.pool = self.pool, None
        if pool:
            await pool.discard(WorkersUp, timeouts.WORKERS_CLOSE)

    async def end_scheduler(self) -> None:
        scheduler, self.scheduler = self.scheduler, None
        if scheduler and self.node.coordinator:
            self.node.coordinator.forget_scheduler()
            seconds = timeouts.WORKERS_CLOSE
            await scheduler.discard(SchedulerUp, seconds + timeouts.SCHEDULER_CLOSE, workers_timeout=seconds)


def _gpu_specs(plan: Plan) -> list[GpuSpec]:
    return [
        GpuSpec(
            id=one.gpu.id,
            uuid=one.gpu.uuid,
            memory=None if one.gpu.is_unified else one.gpu.total,
            cpus=list(one.gpu.cpus),
            pool=one.size,
            maximum_pool=one.maximum,
            spill_at=one.spill_at,
        )
        for one in plan.pools
    ]
