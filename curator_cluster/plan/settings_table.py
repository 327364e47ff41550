"""Each setting's value on a node, and where it came from: the table of `run --dry-run` and of the report."""

from __future__ import annotations

import shlex

from curator_cluster import text
from curator_cluster.engines import registry
from curator_cluster.jobdir.job import Layout
from curator_cluster.machine import network
from curator_cluster.machine.placement import Placement
from curator_cluster.plan import Plan
from curator_cluster.settings import SETTINGS, Settings


def rows(settings: Settings, placement: Placement, layout: Layout, plan: Plan) -> list[tuple[str, str, str]]:
    """Each setting's name, its value on this node, and where that came from."""
    grant = plan.grant
    decided: dict[str, tuple[object, str]] = {
        **{name: (path, "default") for name, path in layout.paths().items()},
        "device": (plan.device, plan.device_why),
        "interface": (f"{network.interface_of(plan.address)} ({plan.address})", "default"),
    }
    if settings.argv:
        decided["command"] = (shlex.join(settings.argv), "the command line")
    if settings.env:
        decided["env"] = (", ".join(settings.env), "")  # names only: the values may be tokens
    if settings.resources:
        decided["resources"] = (text.resources(settings.resources), "")
    memory = f"default: a share of {text.size(grant.memory)}, by {grant.memory_from}"
    if plan.ray_memory:
        decided["workers"] = (plan.workers, f"default: the CPUs, by {grant.cpus_from}")
        decided["object_store_memory"] = (text.size(plan.ray_memory.object_store), memory)
    elif settings.has_cluster:
        each = "GPU" if plan.pools else f"CPU; {grant.cpus} by {grant.cpus_from}"
        decided["workers"] = (plan.workers, f"default: one per {each}")
        decided["memory_limit"] = (text.size(plan.memory_limit) if plan.memory_limit else "none", memory)
        decided["fork"] = (plan.fork, "default")
    if plan.pools:
        sizes = ", ".join(f"GPU {pool.gpu.id}: {text.size(pool.size)}" for pool in plan.pools)
        decided["rmm_pool_size"] = (sizes, f"default: {SETTINGS['rmm_pool_size'].shown_default}")
        decided["cudf_spill"] = (plan.cudf_spill, "default")
        decided["rmm_async"] = (plan.rmm_async, f"default: {SETTINGS['rmm_async'].shown_default}")
    listed = [("node", f"{placement.name}, rank {placement.rank} of {placement.size}", placement.platform)]
    for name, declared in SETTINGS.items():
        if name in registry.BY_NAME[settings.engine].lacks:
            continue
        given = getattr(settings, name) if name in settings.origins else declared.shown_default
        value, why = decided.get(name, (given, "default"))
        if name != "device" and not (name == "command" and settings.argv):
            why = settings.origins.get(name, why)
        shown = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        listed.append((declared.flag[2:], shown.lower() if isinstance(value, bool) else shown, why))
    return listed
