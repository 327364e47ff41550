"""Runs one stage on a node with Dask: from its plan, through the barriers, to the end of the command."""

from __future__ import annotations

import asyncio
import dataclasses

from curator_cluster.background import off_loop
from curator_cluster.engines.dask import variables
from curator_cluster.engines.dask.launch.processes import DaskProcesses
from curator_cluster.engines.dask.launch.replace_workers import WorkerReplacement, agree_to_swaps, end_workers
from curator_cluster.node import rank_0
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node, describe_node
from curator_cluster.node.scratch import Disk
from curator_cluster.plan import Plan
from curator_cluster.plan.command import command_line
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.engine_messages import SchedulerUp, StartWorkers, WorkersUp
from curator_cluster.protocol.messages import Joined, Ready, Run, Start
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.render import cluster_text
from curator_cluster.settings import Settings


class Launcher:
    def __init__(self, node: Node, commands: Commands) -> None:
        self.node, self.commands, self.processes = node, commands, DaskProcesses(node)

    async def run(self, plan: Plan) -> None:
        node, dask = self.node, self.processes
        control, coordinator, generation = node.control, node.coordinator, node.stage.generation
        if node.placement.is_scheduler_only:
            await self._run_only_scheduler(plan)
            return
        await dask.launch(plan)
        if coordinator and node.settings.device == "auto":
            node.console.say(f"using {plan.device.upper()} workers ({plan.device_why})")
        address = await control.own_address(plan.address)
        scheduler = await dask.start_scheduler(address) if coordinator else None

        loaded = await dask.loaded()
        spill, scratch_warnings = await off_loop(
            node.scratch.for_spilling, node.settings, loaded.temporary_directory, node.placement.name, node.environ
        )
        warnings = {**plan.warnings, **scratch_warnings}
        free = (await off_loop(Disk.under, spill)).free

        def describe(settings: Settings, plan: Plan) -> NodeInfo:
            info = describe_node(node, plan, address, {**plan.warnings, **scratch_warnings})
            threads = plan.workers * settings.threads
            return dataclasses.replace(
                info, versions=loaded.versions, threads=threads, scratch=str(spill), scratch_free=free
            )

        await node.code.until_pinned()
        control.report(
            Joined(describe(node.settings, plan), warnings, scheduler.address if scheduler else "", generation)
        )
        start = StartWorkers((await control.inbox.get(Start, generation)).scheduler, address, str(spill))
        await dask.start_workers(start)
        control.report(Ready(generation))
        duties = [WorkerReplacement(node, dask, start, describe).follow_orders()]
        if scheduler:
            duties.append(self._run_command(scheduler, loaded.client_variables, plan, address))
        await asyncio.gather(*duties)

    async def _run_only_scheduler(self, plan: Plan) -> None:
        node, control, generation = self.node, self.node.control, self.node.stage.generation
        await self.processes.launch_only_scheduler(plan)
        address = await control.own_address(plan.address)
        scheduler = await self.processes.start_scheduler(address)
        info = dataclasses.replace(describe_node(node, plan, address, plan.warnings), versions=scheduler.versions)
        await node.code.until_pinned()
        control.report(Joined(info, plan.warnings, scheduler.address, generation))
        await control.inbox.get(Start, generation)
        control.report(Ready(generation))
        await asyncio.gather(agree_to_swaps(node), self._run_command(scheduler, {}, plan, address))

    async def _run_command(
        self, scheduler: SchedulerUp, for_preloads: dict[str, str], plan: Plan, address: str
    ) -> None:
        node, dask, commands, coordinator = self.node, self.processes, self.commands, self.node.coordinator
        assert coordinator
        await node.control.inbox.get(Run, node.stage.generation)
        dask.greet_workers()
        scheduler_file = await coordinator.open_to_clients(scheduler)
        added = variables.for_client(scheduler.address, scheduler_file, node.scratch.key)
        added |= variables.for_dashboard(scheduler.dashboard, node.environ)
        if await off_loop(coordinator.writer.publish_client_preloads):
            added |= for_preloads
        argv = await off_loop(command_line, node.settings, scheduler_file, plan.device)
        await rank_0.run_command(node, commands, argv, added, address, dask.expect_end)

    async def end_stage(self) -> None:
        self.processes.expect_end()
        await end_workers(self.node, self.processes)
        await self.processes.end_scheduler()

    async def stop_workers(self, seconds: float) -> None:
        self.processes.expect_end(self._cause_for_clients())
        if self.processes.pool:
            await self.processes.pool.stop(WorkersUp, seconds)

    async def stop_scheduler(self, seconds: float) -> None:
        if self.processes.scheduler:
            await self.processes.scheduler.stop(
                SchedulerUp, seconds + timeouts.TELL_CLIENTS * bool(self.node.settings.lease)
            )

    def _cause_for_clients(self) -> str:
        """For a `cc.Cluster`, whose owner sees none of the job's output."""
        verdict = self.node.coordinator.rules.verdict if self.node.coordinator and self.node.settings.lease else None
        if not (verdict and verdict.exit_code):
            return ""
        return cluster_text.has_ended(verdict, is_in_slurm_job=self.node.placement.platform == "slurm")
