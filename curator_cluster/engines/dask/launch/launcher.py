"""One stage on a node with Dask: from its plan, through the barriers, to the end of the command."""

from __future__ import annotations

import asyncio
import dataclasses
import importlib

from curator_cluster.background import off_loop
from curator_cluster.engines.dask import variables
from curator_cluster.engines.dask.launch.processes import DaskProcesses
from curator_cluster.engines.dask.launch.replace_workers import WorkerReplacement
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node
from curator_cluster.node.run_ranks import describe_node
from curator_cluster.node.scratch import Disk
from curator_cluster.plan import Plan
from curator_cluster.plan.command import command_line
from curator_cluster.protocol.engine_messages import Loaded, SchedulerUp, StartWorkers
from curator_cluster.protocol.messages import Done, Ended, Joined, Ready, Run, Start
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.render import cluster_text
from curator_cluster.settings import Settings


async def with_dask(node: Node, dask: DaskProcesses, commands: Commands, plan: Plan) -> None:
    control, coordinator, generation = node.control, node.coordinator, node.generation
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

    control.report(Joined(describe(node.settings, plan), warnings, scheduler.address if scheduler else "", generation))
    start = StartWorkers((await control.inbox.get(Start, generation)).scheduler, address, str(spill))
    await dask.start_workers(start)
    control.report(Ready(generation))
    duties = [WorkerReplacement(node, dask, start, describe).follow_orders()]
    if scheduler:
        duties.append(_run_command(node, dask, commands, scheduler, loaded, plan, address))
    await asyncio.gather(*duties)


async def _run_command(
    node: Node,
    dask: DaskProcesses,
    commands: Commands,
    scheduler: SchedulerUp,
    loaded: Loaded,
    plan: Plan,
    address: str,
) -> None:
    coordinator = node.coordinator
    assert coordinator
    await node.control.inbox.get(Run, node.generation)
    dask.greet_workers()
    scheduler_file = await coordinator.open_to_clients(scheduler)
    added = variables.for_client(scheduler.address, scheduler_file, node.scratch.key)
    added |= variables.for_dashboard(scheduler.dashboard, node.environ)
    if await off_loop(coordinator.writer.publish_client_preloads):
        added |= loaded.client_variables
    argv = await off_loop(command_line, node.settings, scheduler_file, plan.device)
    await coordinator.announce_running()
    if node.settings.serves_notebook:  # imported late: its HTTP client would slow every job's start
        notebook = await off_loop(importlib.import_module, "curator_cluster.node.notebook")
        await notebook.serve(node, coordinator, commands, added, address)
        return
    for line in cluster_text.how_to_open_dashboard(coordinator.snapshot()):
        node.console.say(line)
    outcome = await commands.run("the command", argv, added)
    node.control.report(Done(node.generation) if node.stage and not outcome.exit_code else Ended(outcome))
