"""A node's Dask processes, seen from outside: the scheduler on rank 0, and the pool of workers."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

import curator_cluster
from curator_cluster.control import service_messages as messages
from curator_cluster.control.background import Inbox, off_loop
from curator_cluster.control.channel import Link
from curator_cluster.control.messages import Note
from curator_cluster.control.service_messages import GpuSpec, Loaded, SchedulerUp, ServerSpec, WorkerSpec, WorkersUp
from curator_cluster.errors import Problem, how_ended
from curator_cluster.node.context import Node
from curator_cluster.node.logs import Log
from curator_cluster.node.processes import Child
from curator_cluster.plan import Plan, command_line, environment, import_paths

# The working directory leaves the path, so that a user's own queue.py cannot shadow Python's.
BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; "
    "from curator_cluster.workers import main; main(sys.argv[1])"
)
TITLES = {"pool": "worker pool", "scheduler": "scheduler"}


class ServiceProcess:
    """A process from `curator_cluster.workers`. It never exits before it is told to."""

    def __init__(self, node: Node, role: str, log: Log, link: Link, far_end: socket.socket) -> None:
        self.node, self.role, self.log, self.link, self.far_end = node, role, log, link, far_end
        self.inbox = Inbox()
        self._child: Child | None = None
        self._listening = node.tasks.start(self._listen())

    @classmethod
    async def prepare(cls, node: Node, role: str, log_path: Path, spec: ServerSpec | WorkerSpec) -> ServiceProcess:
        ours, theirs = socket.socketpair()
        service = cls(node, role, await Log.open(log_path, node.placement.attempt), await Link.over(ours), theirs)
        service.link.send(spec)
        return service

    def spawn(self, environ: Mapping[str, str], forks: ServiceProcess | None = None) -> None:
        """`forks` is a second service, which this one starts as a fork of itself."""
        argv = [sys.executable, "-c", BOOT, self.role, str(Path(curator_cluster.__file__).parents[1])]
        with open(os.devnull) as nothing:
            files = {0: nothing.fileno(), 1: self.log.descriptor, 2: self.log.descriptor, 3: self.far_end.fileno()}
            if forks:
                files |= {4: forks.far_end.fileno(), 5: forks.log.descriptor}
            self._watch(self.node.processes.spawn(sys.executable, argv, environ, files, shielded=True))
        self.far_end.close()
        if forks:
            forks.far_end.close()

    async def stop(self, up: type, seconds: float) -> None:
        """One that never reported `up` has nothing to close, and is left to the sweep."""
        if self._child and self.inbox.has(up):
            self.link.send(messages.Close())
            await self.node.tasks.within(seconds, asyncio.gather(self._child.wait(), asyncio.shield(self._listening)))

    async def _listen(self) -> None:
        while message := await self.link.receive(messages.ServiceReport):
            if isinstance(message, messages.Failed):
                raise Problem(message.reason, await self.log.quote() if message.quote_log else "")
            if isinstance(message, messages.Forked):
                self._watch(self.node.processes.adopt(message.pid))
            elif isinstance(message, Note):
                self.node.control.report(message)
            elif isinstance(message, messages.Sampled) and self.node.coordinator:
                self.node.coordinator.handle(message)
            elif isinstance(message, messages.TasksListed) and self.node.coordinator:
                self.node.coordinator.tasks_listed(message)
            else:
                self.inbox.put(message)

    def _watch(self, child: Child) -> None:
        async def watch() -> None:
            status = await child.wait()
            if not self.node.is_stopping:
                hint = ": if memory ran out, ask for more or lower --memory-limit" if status == -signal.SIGKILL else ""
                reason = f"the {TITLES[self.role]} on {self.node.label} {how_ended(status)}{hint}."
                raise Problem(reason, await self.log.quote())

        self._child = child
        self.node.tasks.start(watch())


class DaskProcesses:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.scheduler: ServiceProcess | None = None
        self.pool: ServiceProcess | None = None

    async def launch(self, plan: Plan) -> None:
        """Start the imports now. They run while the nodes find each other."""
        node, settings = self.node, self.node.settings
        environ = environment.for_servers(node.environ, node.scratch.short)
        environ.update(environment.for_security(settings.protocol, node.scratch.key))
        spec = await off_loop(self._worker_spec, plan)
        self.pool = await ServiceProcess.prepare(node, "pool", node.layout.worker_log(node.placement.rank), spec)
        if node.coordinator:
            self.scheduler = await ServiceProcess.prepare(node, "scheduler", node.layout.scheduler_log, spec.server)
            node.coordinator.tell_scheduler = self.scheduler.link.send
        self.pool.spawn(environ, forks=self.scheduler if spec.forks_scheduler else None)
        if self.scheduler and not spec.forks_scheduler:
            self.scheduler.spawn({**environ, **environment.for_scheduler(settings, plan)})

    def _worker_spec(self, plan: Plan) -> WorkerSpec:
        node, settings = self.node, self.node.settings
        server = ServerSpec(
            node=node.label,
            protocol=settings.protocol,
            import_paths=import_paths(command_line(settings, node.layout.scheduler_file, plan.device)),
            scratch=str(node.scratch.spill),
            ports=(settings.ports.low, settings.ports.high) if settings.ports else None,
            workers_per_cpu=1 if plan.pools else plan.workers / plan.grant.cpus,
            dashboard=settings.serves_notebook if settings.dashboard is None else settings.dashboard,
            serves_notebook=settings.serves_notebook,
        )
        gpus = [
            GpuSpec(
                pool.gpu.id, pool.gpu.uuid, pool.gpu.total, list(pool.gpu.cpus), pool.size, pool.maximum, pool.spill_at
            )
            for pool in plan.pools
        ]
        return WorkerSpec(
            server=server,
            name=f"{node.placement.name}-{node.placement.rank}",
            semaphore_tag=node.scratch.tag,
            client_preload=str(node.layout.attempt.client_preload),
            workers=plan.workers,
            threads=settings.threads,
            memory_limit=plan.memory_limit,
            fork=plan.fork,
            forks_scheduler=node.placement.leads and plan.fork,
            preload=list(settings.preload),
            warm_imports=list(settings.warm_imports),
            gpus=gpus,
            rmm_async=plan.rmm_async,
            rmm_managed_memory=settings.rmm_managed_memory,
            cudf_spill=settings.cudf_spill,
            resources=settings.resources or {},
            log_level=settings.log_level,
        )

    async def start_scheduler(self, address: str) -> SchedulerUp:
        assert self.scheduler
        self.scheduler.link.send(messages.StartScheduler(address))
        return await self.scheduler.inbox.get(SchedulerUp)

    async def loaded(self) -> Loaded:
        assert self.pool
        return await self.pool.inbox.get(Loaded)

    async def start_workers(self, scheduler: str, address: str, spill: str) -> None:
        """Returns once the scheduler has accepted every one of them."""
        assert self.pool
        self.pool.link.send(messages.StartWorkers(scheduler, address, spill))
        await self.pool.inbox.get(WorkersUp)

    def greet_workers(self) -> None:
        assert self.scheduler
        self.scheduler.link.send(messages.Greet())

    async def stop_workers(self, seconds: float) -> None:
        if self.scheduler and self.scheduler.inbox.has(SchedulerUp):
            self.scheduler.link.send(messages.Ending())
        if self.pool:
            await self.pool.stop(WorkersUp, seconds)

    async def stop_scheduler(self, seconds: float) -> None:
        if self.scheduler:
            await self.scheduler.stop(SchedulerUp, seconds)
