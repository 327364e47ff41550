"""Runs one stage on a node with Ray: from its plan, through the barriers, to the end of the command."""

from __future__ import annotations

import dataclasses
import functools
import shutil
from collections.abc import Mapping
from pathlib import Path

from curator_cluster.background import off_loop
from curator_cluster.engines.ray import kept_logs
from curator_cluster.engines.ray.launch import credentials, variables
from curator_cluster.errors import Problem
from curator_cluster.masking import Mask
from curator_cluster.node import rank_0, remote_command
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node, describe_node
from curator_cluster.node.scratch import Disk
from curator_cluster.node.service_process import Program, ServiceProcess
from curator_cluster.plan import Plan
from curator_cluster.plan.command import command_line
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.engine_messages import Ending, Loaded, RaySpec, SchedulerUp, StartWorkers, WorkersUp
from curator_cluster.protocol.messages import Joined, Ready, Run, Start, Stop
from curator_cluster.provenance.pinning import Role

PROGRAM = Program("curator_cluster.engines.ray.server.program", "node", "parent of Ray's processes", "ask for more")
SESSION = "session"  # Ray's own name for this folder is so long that its sockets would not fit under a usual TMPDIR


class Launcher:
    def __init__(self, node: Node, commands: Commands) -> None:
        self.node, self.commands = node, commands
        self.process: ServiceProcess | None = None
        self.temporary, self.spill = node.scratch.short / "ray", node.scratch.spill / "ray-spill"

    async def run(self, plan: Plan) -> None:
        node = self.node
        control, coordinator, generation = node.control, node.coordinator, node.stage.generation
        if coordinator and node.settings.device == "auto":
            node.console.say(f"using Ray with {'' if plan.gpu_ids else 'no '}GPUs ({plan.device_why})")
        address = await control.own_address(plan.address)
        shared = variables.for_all(node.settings, await off_loop(self._prepare_scratch, address), address)
        node.environ = variables.without_other_cluster(node.environ)
        process = await self._start(plan, address, shared)
        loaded = await process.inbox.get(Loaded)
        head = await process.inbox.get(SchedulerUp) if coordinator else None

        disk = await off_loop(Disk.under, self.spill)
        warnings = plan.warnings | disk.warnings(node.scratch.spill, node.placement.name)
        info = dataclasses.replace(
            describe_node(node, plan, address, warnings),
            versions=loaded.versions,
            threads=plan.workers,
            scratch_free=disk.free,
        )
        await node.code.until_pinned()
        control.report(Joined(info, warnings, head.address if head else "", generation))
        start = await control.inbox.get(Start, generation)
        process.link.send(StartWorkers(start.scheduler, address, str(self.spill)))
        up = await process.inbox.get(WorkersUp)
        control.report(Ready(generation))
        if head:
            await self._run_command(plan, shared | variables.for_driver(head.address), up.dashboard, address)

    def _prepare_scratch(self, address: str) -> credentials.Credentials:
        try:
            self.spill.mkdir(exist_ok=True)
            self.temporary.mkdir(exist_ok=True)
            return credentials.write(self.node.scratch.key, address, self.temporary)
        except OSError as error:
            raise Problem(f"cannot write to {self.node.scratch.spill} ({error.strerror}): set --scratch-dir.") from None

    async def _start(self, plan: Plan, address: str, shared: Mapping[str, str]) -> ServiceProcess:
        node, settings, memory = self.node, self.node.settings, plan.ray_memory
        assert memory
        spec = RaySpec(
            node=node.label,
            name=node.placement.name,
            rank=node.placement.rank,
            generation=node.stage.generation,
            address=address,
            ports=(settings.ports.low, settings.ports.high) if settings.ports else None,
            cpus=plan.workers,
            gpus=len(plan.gpu_ids),
            resources=settings.resources or {},
            memory=memory.for_tasks,
            object_store=memory.object_store,
            is_store_on_disk=memory.is_store_on_disk,
            temporary=str(self.temporary),
            session=SESSION,
            spill=str(self.spill),
        )
        log = node.layout.worker_log(node.placement.rank)
        self.process = await ServiceProcess.prepare(node, PROGRAM, log, spec, node.stage.name)
        environ = node.pin.applied(node.environ, Role.SERVER) if node.pin else node.environ
        self.process.spawn(variables.for_servers(settings, environ, self.temporary) | dict(shared))
        if node.coordinator:
            node.coordinator.tell_scheduler = self.process.link.send
        return self.process

    async def _run_command(self, plan: Plan, added: dict[str, str], dashboard: int | None, address: str) -> None:
        node, coordinator = self.node, self.node.coordinator
        assert coordinator
        await node.control.inbox.get(Run, node.stage.generation)
        for_exec = added | variables.for_live_code() if node.pin else added
        coordinator.open_to_drivers(
            added["RAY_ADDRESS"],
            dashboard if node.settings.shows_dashboard else None,
            for_exec,
            functools.partial(remote_command.serve, node, self.commands, for_exec),
        )
        argv = await off_loop(command_line, node.settings, node.layout.scheduler_file, plan.device)
        await rank_0.run_command(node, self.commands, argv, added, address, self._expect_end)

    def _expect_end(self) -> None:
        if self.process and self.node.coordinator:
            self.process.link.send(Ending())

    async def end_stage(self) -> None:
        if not self.process:
            return
        if self.node.coordinator:
            self.node.coordinator.forget_scheduler()
        await self._end()
        for folder in (self.temporary, self.spill):
            await off_loop(functools.partial(shutil.rmtree, folder, ignore_errors=True))

    async def stop_workers(self, seconds: float) -> None:
        """On rank 0, the raylet stays for as long as the head does."""
        self._expect_end()
        stop = await self.node.control.inbox.get(Stop)
        if self.process and stop.outcome.exit_code:
            await self.node.tasks.within(seconds, self._keep_logs(self.process))

    async def stop_scheduler(self, seconds: float) -> None:
        await self._end()

    async def _end(self) -> None:
        """The head gives its last sample. Nothing of Ray's has state to save, so all is then killed."""
        process, self.process = self.process, None
        if process:
            await process.discard(SchedulerUp, timeouts.LAST_RAY_SAMPLE)

    async def _keep_logs(self, process: ServiceProcess) -> None:
        node, folder, mask = self.node, Path(self.temporary, SESSION, "logs"), Mask(self.node.environ)
        await off_loop(lambda: process.log.write(kept_logs.of_node(folder, mask)))
        if node.coordinator:
            log = await node.logs.open(node.layout.scheduler_log, node.stage.name)
            await off_loop(lambda: log.write(kept_logs.of_head(folder, mask)))
