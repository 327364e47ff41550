"""From a node's plan to the end of the command: with Dask, or with one command per rank."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from curator_cluster import plan, text
from curator_cluster.errors import Outcome
from curator_cluster.files import Json
from curator_cluster.jobdir import summary
from curator_cluster.machine import network
from curator_cluster.node.cluster import Cluster, same_versions
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node, off_loop
from curator_cluster.node.head import Head
from curator_cluster.node.member import Member
from curator_cluster.node.scratch import Disk
from curator_cluster.plan import environment, ranks

if TYPE_CHECKING:
    Role = Head | Member


async def with_dask(node: Node, role: Role, cluster: Cluster, commands: Commands, chosen: plan.Plan) -> None:
    await cluster.launch(chosen, role.sampled, role.warn)
    address = await role.address(chosen)
    scheduler = await cluster.start_scheduler(address) if node.leads else {}

    def agree(nodes: dict[int, Json]) -> Json:
        same_versions(nodes)
        return {"scheduler": scheduler["address"]}

    loaded = await cluster.loaded()
    facts = {**_describe(node, chosen, address), "versions": loaded["versions"]}
    facts.update(await off_loop(_choose_spill, node, loaded["temporary_directory"], chosen.warnings))
    agreed = await role.meet("joined", facts, agree)
    await cluster.start_workers(agreed["scheduler"], address, Path(facts["scratch"]))
    await role.meet("ready", facts, lambda nodes: {})
    if not isinstance(role, Head):
        return

    cluster.greet_workers()
    scheduler_file = await role.open_to_clients(scheduler)
    added = environment.for_client(scheduler["address"], scheduler_file, node.scratch.key)
    added |= environment.for_dashboard(scheduler["services"].get("dashboard"))
    if await off_loop(role.record.publish_client_preload):
        added |= loaded["client_variables"]
    if node.settings.serves_notebook:
        from curator_cluster.node import notebook  # late: its HTTP client would slow every job's start

        await notebook.serve(node, role, commands, added, address)
        return
    for line in summary.how_to_open_dashboard(role.state):
        node.say(line)
    words = plan.command_line(node.settings, scheduler_file, chosen.device)
    role.command_ended(await commands.run("the command", words, added))


async def with_ranks(node: Node, role: Role, commands: Commands, chosen: plan.Plan) -> None:
    settings, place = node.settings, node.place
    address = await role.address(chosen)
    facts = {
        **_describe(node, chosen, address),
        "processes": len(chosen.gpu_ids) if settings.mode == "per-gpu" else 1,
        "port": settings.master_port or network.free_port(address, settings.ports),
    }
    agreed = await role.meet("joined", facts, functools.partial(_number_ranks, node))
    if isinstance(role, Head):
        await role.running()

    words = plan.command_line(settings, node.layout.scheduler_file, chosen.device)
    defaults = {"TORCHELASTIC_RUN_ID": place.job_id, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if interface := network.interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface  # Gloo's own guess is whatever the host name resolves to
        if settings.interface:
            defaults["NCCL_SOCKET_IFNAME"] = interface
    if facts["processes"] > 1:
        share = str(max(1, chosen.grant.cpus // facts["processes"]))
        threads = node.environ.get("OMP_NUM_THREADS", "")
        defaults |= dict.fromkeys(environment.THREAD_POOLS, threads if threads.isdecimal() else share)
    defaults = {name: node.environ.get(name, value) for name, value in defaults.items()}

    async def run(local: int, rank: int) -> None:
        own = ranks.variables(
            agreed["ranks"], agreed["addresses"], place.rank, local, agreed["port"], len(chosen.gpu_ids)
        )
        who, prefix = f"rank {rank} on {place.name}", f"[rank {rank}] " if rank else ""
        first = place.rank == local == 0
        outcome = await commands.run_logged(who, words, {**defaults, **own}, f"rank_{rank}.log", prefix, first)
        if outcome.exit_code:
            role.command_ended(outcome)
        await commands.demand(outcome)

    await asyncio.gather(*(run(local, rank) for local, rank in enumerate(agreed["ranks"][place.rank])))
    await role.meet("done", {}, lambda nodes: {})
    if node.leads:
        world = sum(map(len, agreed["ranks"]))
        role.command_ended(Outcome("succeeded", 0, f"the command exited with code 0 on {text.count(world, 'rank')}."))


def _number_ranks(node: Node, nodes: dict[int, Json]) -> Json:
    held = ranks.assign([facts["processes"] for facts in nodes.values()], node.settings.rank_map)
    for facts, own in zip(nodes.values(), held, strict=True):
        facts["ranks"] = own
    addresses = [facts["address"] for facts in nodes.values()]
    return {"ranks": held, "addresses": addresses, "port": nodes[ranks.master(held)]["port"]}


def _choose_spill(node: Node, configured: str | None, warnings: Sequence[str]) -> Json:
    folder, doubts = node.scratch.for_spilling(node.settings, configured, node.place.name, node.environ)
    return {"scratch": str(folder), "scratch_free": Disk.under(folder).free, "warnings": [*warnings, *doubts]}


def _describe(node: Node, chosen: plan.Plan, address: str) -> Json:
    return {
        "name": node.place.name,
        "rank": node.place.rank,
        "address": address,
        "device": chosen.device,
        "cpus": chosen.grant.cpus,
        "memory": chosen.grant.memory,
        "workers": chosen.workers,
        "memory_limit": chosen.memory_limit,
        "scratch": str(node.scratch.spill),
        "gpu_ids": chosen.gpu_ids,
        "gpus": [
            {"id": p.gpu.id, "uuid": p.gpu.uuid, "name": p.gpu.name, "memory": p.gpu.total, "pool": p.size}
            for p in chosen.pools
        ],
        "warnings": chosen.warnings,
    }
