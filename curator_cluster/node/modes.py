"""From a node's plan to the end of the command: with Dask, or with one command per rank."""

from __future__ import annotations

import asyncio
import dataclasses
import importlib

from curator_cluster.control.background import off_loop
from curator_cluster.control.messages import Done, Ended, Joined, Ready, Run, Start
from curator_cluster.control.reports import GpuInfo, NodeInfo
from curator_cluster.control.service_messages import Loaded, SchedulerUp, StartWorkers
from curator_cluster.errors import Problem
from curator_cluster.jobdir import summary
from curator_cluster.machine import network
from curator_cluster.node.changeover import Changeover
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node
from curator_cluster.node.dask_processes import DaskProcesses
from curator_cluster.node.scratch import Disk
from curator_cluster.plan import Plan, command_line, environment, ranks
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
        info = _describe(node, plan, address, {**plan.warnings, **scratch_warnings})
        threads = plan.workers * settings.threads
        return dataclasses.replace(
            info, versions=loaded.versions, threads=threads, scratch=str(spill), scratch_free=free
        )

    control.report(Joined(describe(node.settings, plan), warnings, scheduler.address if scheduler else "", generation))
    start = StartWorkers((await control.inbox.get(Start, generation)).scheduler, address, str(spill))
    await dask.start_workers(start)
    control.report(Ready(generation))
    duties = [Changeover(node, dask, start, describe).follow_orders()]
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
    added = environment.for_client(scheduler.address, scheduler_file, node.scratch.key)
    added |= environment.for_dashboard(scheduler.dashboard, node.environ)
    if await off_loop(coordinator.writer.publish_client_preloads):
        added |= loaded.client_variables
    argv = await off_loop(command_line, node.settings, scheduler_file, plan.device)
    await coordinator.announce_running()
    if node.settings.serves_notebook:  # imported late: its HTTP client would slow every job's start
        notebook = await off_loop(importlib.import_module, "curator_cluster.node.notebook")
        await notebook.serve(node, coordinator, commands, added, address)
        return
    for line in summary.how_to_open_dashboard(coordinator.snapshot()):
        node.console.say(line)
    outcome = await commands.run("the command", argv, added)
    node.control.report(Done(node.generation) if node.stage and not outcome.exit_code else Ended(outcome))


async def with_ranks(node: Node, commands: Commands, plan: Plan) -> None:
    settings, placement, control = node.settings, node.placement, node.control
    address = await control.own_address(plan.address)
    processes = len(plan.gpu_ids) if settings.mode == "per-gpu" else 1
    port = settings.master_port or network.free_port(address, settings.ports)
    argv = await off_loop(command_line, settings, node.layout.scheduler_file, plan.device)
    info = dataclasses.replace(_describe(node, plan, address, plan.warnings), processes=processes, port=port)
    if placement.is_behind_nat and placement.address:
        info = dataclasses.replace(info, address=placement.address)
    control.report(Joined(info, plan.warnings, generation=node.generation))
    start = await control.inbox.get(Start, node.generation)
    if node.coordinator:
        await node.coordinator.announce_running()
    defaults, left_out = _defaults_for_ranks(node, address, plan.grant.cpus, processes), set(settings.env_names)
    if settings.is_plain_task and len(plan.gpu_ids) > 1:
        left_out |= ranks.SIGNS_OF_TORCHRUN

    async def run(local: int, rank: int) -> None:
        own = ranks.variables(start.ranks, start.addresses, placement.rank, local, start.port, len(plan.gpu_ids))
        outcome = await commands.run_logged(
            f"rank {rank} on {placement.name}",
            argv,
            {name: value for name, value in {**defaults, **own}.items() if name not in left_out},
            log_name=f"rank_{rank}.log",
            prefix=f"[rank {rank}] " if rank else "",
            stdin=placement.rank == local == 0,
        )
        if outcome.exit_code:
            raise Problem.of(outcome)

    await asyncio.gather(*(run(local, rank) for local, rank in enumerate(start.ranks[placement.rank])))
    control.report(Done(node.generation))


def _defaults_for_ranks(node: Node, address: str, cpus: int, processes: int) -> dict[str, str]:
    """The user's own values stay."""
    defaults = {"TORCHELASTIC_RUN_ID": node.placement.job_id, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if interface := network.interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface  # Gloo's own guess is whatever the host name resolves to
        if node.settings.interface:
            defaults["NCCL_SOCKET_IFNAME"] = interface
    if processes > 1:
        threads = node.environ.get("OMP_NUM_THREADS", "")
        share = threads if threads.isdecimal() else str(max(1, cpus // processes))
        defaults |= dict.fromkeys(environment.THREAD_POOLS, share)
    return {name: node.environ.get(name, value) for name, value in defaults.items()}


def _describe(node: Node, plan: Plan, address: str, warnings: dict[str, str]) -> NodeInfo:
    return NodeInfo(
        name=node.placement.name,
        rank=node.placement.rank,
        address=address,
        device=plan.device,
        cpus=plan.grant.cpus,
        memory=plan.grant.memory,
        workers=plan.workers,
        memory_limit=plan.memory_limit,
        scratch=str(node.scratch.spill),
        gpu_ids=list(plan.gpu_ids),
        gpus=[GpuInfo(pool.gpu.id, pool.gpu.uuid, pool.gpu.name, pool.gpu.total, pool.size) for pool in plan.pools],
        warnings=list(warnings.values()),
        slurm_id=node.placement.job_id if node.placement.is_joiner and node.placement.platform == "slurm" else None,
        gpus_held=max(len(plan.gpu_ids), len(node.placement.gpu_ids or ()), node.placement.job_holds.gpus),
    )
