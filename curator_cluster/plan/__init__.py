"""A node's plan: its workers, their GPUs and their memory. `survey` looks at the machine, and `make` is pure."""

from __future__ import annotations

import contextlib
import importlib.util
import resource
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from curator_cluster import text
from curator_cluster.engines.registry import DASK, RAY
from curator_cluster.errors import BadInput, Problem
from curator_cluster.machine import gpus, network, resources
from curator_cluster.machine.placement import Placement
from curator_cluster.plan import engine_settings, ray_node, rmm_pools, scaling, scheduler_limits, unused_resources
from curator_cluster.settings import Settings

MAX_LOOKED_UP = 64  # nodes. Each asks for the address of every other, so in a larger job they stay names.
MIN_WORKER_MEMORY = 256 * 2**20  # a worker that has imported dask.dataframe counts about 150 MiB


@dataclass(frozen=True)
class Machine:
    address: str
    grant: resources.Grant
    gpu_ids: tuple[str, ...]
    gpus: tuple[gpus.Gpu, ...]  # empty unless GPU workers could run
    driver: bool
    installed: frozenset[str]
    not_granted: int = 0  # GPUs that the platform left visible, though it gave us none
    open_files: int = sys.maxsize
    free_shared_memory: int | None = None


@dataclass(frozen=True)
class Plan:
    address: str
    grant: resources.Grant
    device: str
    device_why: str
    gpu_ids: tuple[str, ...]
    workers: int = 0
    memory_limit: int = 0
    pools: tuple[rmm_pools.Pool, ...] = ()
    rmm_async: bool = False
    cudf_spill: bool = False
    fork: bool = False
    warnings: dict[str, str] = field(default_factory=dict)  # by topic: a job shows one node's for each
    ray_memory: ray_node.RayMemory | None = None


def survey(settings: Settings, placement: Placement, environ: Mapping[str, str]) -> Machine:
    importlib.invalidate_caches()  # `setup` may have installed something
    gpus.look_for_driver_again()
    optional = ("dask_cuda", "rmm", "distributed_ucxx", "ucp", "ray")
    installed = frozenset(name for name in optional if importlib.util.find_spec(name))
    ids, not_granted, driver = _gpus(settings, placement, environ)
    usable = driver and settings.active_engine is DASK and "dask_cuda" in installed
    devices = tuple(map(gpus.inspect, ids)) if usable else ()
    address = network.own_address(settings, placement)
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    grant, shared_memory = resources.granted(placement), ray_node.free_shared_memory()
    return Machine(address, grant, ids, devices, driver, installed, not_granted, open_files, shared_memory)


def variables_for_setup(settings: Settings, placement: Placement, environ: Mapping[str, str]) -> dict[str, str]:
    """SkyPilot's. The nodes have not met yet, so the addresses come from the platform."""
    hosts = placement.addresses or placement.names or (placement.name,)
    if len(hosts) <= MAX_LOOKED_UP:
        hosts = tuple(network.resolve(host) or host for host in hosts)
    if not (placement.addresses or placement.is_joiner) and placement.rank < len(hosts):  # its name may be loopback's
        with contextlib.suppress(BadInput):  # `setup` may be what brings the interface up
            hosts = (*hosts[: placement.rank], network.own_address(settings, placement), *hosts[placement.rank + 1 :])
    variables = {
        "SKYPILOT_NUM_NODES": str(placement.size),
        "SKYPILOT_SETUP_NODE_RANK": str(placement.rank),
        "SKYPILOT_SETUP_NODE_IPS": "\n".join(hosts),
        "SKYPILOT_SETUP_NUM_GPUS_PER_NODE": str(len(_gpus(settings, placement, environ)[0])),
    }
    return {name: value for name, value in variables.items() if name not in settings.env_names}


def _gpus(settings: Settings, placement: Placement, environ: Mapping[str, str]) -> tuple[tuple[str, ...], int, bool]:
    """The GPUs to use, how many of the machine's were not granted, and whether there is a driver."""
    wanted = settings.device != "cpu" or not settings.has_cluster
    ids = gpus.granted(environ) if wanted else ()
    not_granted = 0
    if placement.gpu_ids is not None and "CUDA_VISIBLE_DEVICES" not in environ and len(ids) > len(placement.gpu_ids):
        # This site does not hide the devices that are other jobs'. Only a user who insists gets them.
        not_granted = 0 if placement.gpu_ids else len(ids)
        if placement.gpu_ids or not (settings.device == "gpu" or settings.gpus):
            ids = placement.gpu_ids
    ids = ids[: settings.gpus]
    driver = wanted and gpus.has_driver()
    if settings.gpus and not settings.has_cluster and not driver and "CUDA_VISIBLE_DEVICES" not in environ:
        ids = tuple(map(str, range(settings.gpus)))  # nothing contradicts the count, and we use no GPU
    return ids, not_granted, driver


def check(settings: Settings, placement: Placement) -> None:
    """Refuse settings that are wrong on any machine."""
    if settings.errors:
        raise BadInput(" ".join(settings.errors))
    if not settings.has_cluster and settings.serves_notebook:
        raise BadInput(f"{settings.mode} mode needs a command: put one after --, or set SCRIPT_COMMAND.")
    if settings.mode != "per-gpu" and settings.rank_map is not None:
        raise BadInput(f"{settings.named('rank_map')} numbers GPUs, so it needs --mode per-gpu.")
    if settings.min_nodes and not settings.can_resize:
        raise BadInput(f"{settings.named('min_nodes')} needs --mode dask: other modes need every rank.")
    if not placement.is_joiner:
        scaling.check_range(settings, placement.size)
    if settings.sizes_itself and placement.leads and (why := scaling.refusal(settings, placement, needs_slurm=True)):
        raise BadInput(f"{settings.named('max_nodes' if settings.max_nodes else 'release_idle')} is set, but {why}")
    engine_settings.check(settings)
    rmm_pools.is_async(settings)


def check_stages(settings: Settings, placement: Placement, environ: Mapping[str, str]) -> None:
    """Plans every stage at the start, so that the last does not find out after hours that it cannot run here."""
    for name, stage in ((stage.name, stage.settings) for stage in settings.stages):
        if stage.setup:  # it may bring what this stage and the later ones need
            return
        try:
            make(stage, placement, survey(stage, placement, {**environ, **(stage.env or {})}))
        except BadInput as problem:
            raise Problem.of(replace(problem.outcome, reason=f"stage {name}: {problem}", stage=name)) from None
        except Problem:  # a GPU that is busy now may be free by then
            continue


def make(settings: Settings, placement: Placement, machine: Machine) -> Plan:
    check(settings, placement)
    grant, ids = machine.grant, machine.gpu_ids
    if settings.gpus and len(ids) < settings.gpus and (settings.device != "cpu" or not settings.has_cluster):
        raise BadInput(f"{settings.named('gpus')}={settings.gpus}, but {placement.name} was allocated {len(ids)}.")
    warnings = unused_resources.warnings(placement, grant)
    if ids and machine.not_granted:
        warnings["not granted"] = (
            f"using {text.count(len(ids), 'GPU')} that Slurm did not allocate on {placement.name}, and may give to "
            f"another job: ask for them with --gres=gpu:{len(ids)}."
        )
    if not settings.has_cluster:
        if settings.mode == "per-gpu" and not ids:
            raise BadInput(f"per-gpu mode found no GPU on {placement.name}: ask the platform for GPUs, or give --gpus.")
        device = "gpu" if ids else "cpu"
        return Plan(machine.address, grant, device, f"{settings.mode} mode", ids, warnings=warnings)

    device, why = _device(settings, placement, machine)
    on_gpu = device == "gpu"
    shared = left_on_rank_0(grant.memory) if placement.rank == 0 else grant.memory
    if settings.active_engine is RAY:
        unsized = Plan(machine.address, grant, device, why, ids if on_gpu else (), warnings=warnings)
        return _with_ray(settings, placement.name, machine, unsized, shared)
    if settings.protocol == "ucx" and not {"distributed_ucxx", "ucp"} & machine.installed:
        raise BadInput(
            f"{settings.named('protocol')}=ucx needs the package distributed-ucxx, which {placement.name} lacks: "
            "pip install distributed-ucxx-cu12 (or -cu13), or use tls."
        )
    if settings.protocol == "ucx" and settings.named("protocol") == "PROTOCOL":
        raise BadInput(
            "PROTOCOL=ucx would leave the cluster open, as UCX has no TLS: anyone who can reach it could run code as "
            "you. To accept that, set CURATOR_CLUSTER_PROTOCOL=ucx; for TLS, unset PROTOCOL."
        )
    if settings.protocol != "tls":
        warnings["protocol"] = (
            f"{settings.named('protocol')}={settings.protocol} leaves the cluster open: anyone who can reach "
            "it can run code as you. Unset it to use TLS."
        )
    if placement.is_scheduler_only:
        return Plan(machine.address, grant, device, "only the scheduler runs here", (), warnings=warnings)
    workers = len(ids) if on_gpu else settings.workers or max(1, grant.cpus // settings.threads)
    asked = settings.memory_limit
    if on_gpu and settings.named("memory_limit") == "CPU_WORKER_MEMORY_LIMIT":
        asked = None  # NeMo Curator's scripts set it for CPU workers only
    limit = asked.of(grant.memory) if asked else shared // workers

    needed = 2 * workers + (2 if placement.rank == 0 else 0)  # each worker and its Nanny; the scheduler and rank 0
    if settings.ports and len(settings.ports.all) < needed:
        raise BadInput(
            f"{settings.named('ports')}={settings.ports} has {len(settings.ports.all)} ports, but {placement.name} "
            f"needs {needed} for its {text.count(workers, 'worker')}: widen the range, or start fewer workers."
        )

    if not on_gpu and workers * settings.threads > max(2 * grant.cpus, 4):
        warnings["workers"] = (
            f"{workers} workers far outnumber the {text.count(grant.cpus, 'CPU')} allocated on {placement.name}: "
            f"unset {settings.named('workers')} for one per CPU."
        )
    warnings |= scheduler_limits.warnings(settings, placement, workers, machine.open_files, on_gpu)
    if on_gpu:
        warnings |= rmm_pools.warnings(settings, machine.gpus, placement.name, placement.rank == 0)
    if limit * workers > grant.memory:
        warnings["memory limit"] = (
            f"{workers} workers of {text.size(limit)} exceed the {text.size(grant.memory)} allocated on "
            f"{placement.name}, so the kernel may kill them before they spill: lower {settings.named('memory_limit')}."
        )
    if not asked and not on_gpu and limit < MIN_WORKER_MEMORY:
        # Dask counts the pages that forked workers share, so so small a limit would kill idle workers.
        limit = MIN_WORKER_MEMORY
        warnings["little memory"] = (
            f"{workers} workers leave under {text.size(limit)} each of the {text.size(grant.memory)} allocated on "
            f"{placement.name}: ask for more memory or fewer workers."
        )
    return Plan(
        address=machine.address,
        grant=grant,
        device=device,
        device_why=why,
        gpu_ids=ids if on_gpu else (),
        workers=workers,
        memory_limit=limit,
        pools=rmm_pools.size_pools(settings, machine.gpus, placement.name, placement.rank == 0) if on_gpu else (),
        rmm_async=on_gpu and rmm_pools.is_async(settings),
        cudf_spill=on_gpu and settings.cudf_spill and not machine.gpus[0].is_unified,
        fork=not on_gpu and (sys.platform == "linux" if settings.fork is None else settings.fork),
        warnings=warnings,
    )


def _with_ray(settings: Settings, node: str, machine: Machine, plan: Plan, share: int) -> Plan:
    cpus = settings.workers or machine.grant.cpus
    if "ray" not in machine.installed:
        raise BadInput(f"the engine is Ray, which {node} lacks: pip install 'curator-cluster[ray]'.")
    ray_node.check(settings, cpus, node)
    memory = ray_node.memory(settings, share, machine.free_shared_memory, node)
    warnings = plan.warnings | ray_node.warnings(settings, memory, machine.free_shared_memory, node)
    return replace(plan, workers=cpus, ray_memory=memory, warnings=warnings)


def left_on_rank_0(memory: int) -> int:
    """What rank 0 has left for its workers, because it also holds the scheduler and the command."""
    return memory - min(memory // 4, max(2**31, memory // 10))


def _device(settings: Settings, placement: Placement, machine: Machine) -> tuple[str, str]:
    if settings.device == "cpu":
        return "cpu", settings.named("device")
    install = "pip install 'curator-cluster[cuda12]' (or cuda13)"
    missing = {"dask_cuda", "rmm"} - machine.installed if settings.active_engine is DASK else set()
    if machine.not_granted and not machine.gpu_ids:
        return "cpu", f"auto: no GPU is allocated; DEVICE=gpu would take the {machine.not_granted} that the node shows"
    lacks = [
        (not machine.gpu_ids and machine.driver, "no GPU is allocated", "ask for one, as with --gres=gpu:1"),
        (
            not machine.gpu_ids and not machine.driver,
            "no GPU is allocated and no NVIDIA driver is visible",
            "ask for a GPU, and give a container the driver (NVIDIA_VISIBLE_DEVICES=all, or --nv)",
        ),
        ("dask_cuda" in missing, "dask-cuda is not installed", install),
        ("rmm" in missing, "rmm is not installed", install),
        (
            not machine.driver,
            "the NVIDIA driver (libnvidia-ml.so.1) does not load",
            "give a container the driver (NVIDIA_VISIBLE_DEVICES=all, or --nv), or repair the node",
        ),
    ]
    for lacking, what, fix in lacks:
        if lacking and settings.device == "gpu":
            also = "" if "dask_cuda" not in missing or fix == install else " (dask-cuda is missing too)"
            raise BadInput(f"{settings.named('device')}=gpu, but on {placement.name} {what}{also}: {fix}, or use cpu.")
        if lacking:
            return "cpu", f"auto: {what}"
    granted = f"auto: {text.count(len(machine.gpu_ids), 'GPU')} allocated"
    granted += " and dask-cuda is installed" if settings.active_engine is DASK else ""
    return "gpu", settings.origins.get("device", granted) if settings.device == "gpu" else granted
