"""Runs one stage on a node with no cluster: one command per node, or per GPU."""

from __future__ import annotations

import asyncio
import dataclasses

from curator_cluster.background import off_loop
from curator_cluster.errors import Problem
from curator_cluster.machine import network
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node, describe_node
from curator_cluster.plan import Plan, environment, ranks
from curator_cluster.plan.command import command_line
from curator_cluster.protocol.messages import Done, Joined, Start


async def with_ranks(node: Node, commands: Commands, plan: Plan) -> None:
    settings, placement, control = node.settings, node.placement, node.control
    address = await control.own_address(plan.address)
    processes = len(plan.gpu_ids) if settings.mode == "per-gpu" else 1
    port = settings.master_port or network.free_port(address, settings.ports)
    argv = await off_loop(command_line, settings, node.layout.scheduler_file, plan.device)
    info = dataclasses.replace(describe_node(node, plan, address, plan.warnings), processes=processes, port=port)
    if placement.is_behind_nat and placement.address:
        info = dataclasses.replace(info, address=placement.address)
    await node.code.until_pinned()
    control.report(Joined(info, plan.warnings, generation=node.stage.generation))
    start = await control.inbox.get(Start, node.stage.generation)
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
    control.report(Done(node.stage.generation))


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
