"""Who am I, how many are we, who leads: each platform's answer, read from its variables.

These live apart from the platforms' `submit` halves because every node runs them as it starts.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping

from curator_cluster.errors import BadInput
from curator_cluster.placement import Placement, hostname, new_id
from curator_cluster.platforms import hostlist

Environ = Mapping[str, str]

PLACEMENT = "CURATOR_CLUSTER_PLACEMENT"  # from `submit`, as JSON: fields of Placement
CONTROL_PORT = 8785  # beside Dask's usual ports, which SkyPilot's Ray leaves alone
SRUN_LINE = "srun --ntasks-per-node=1 curator-cluster run -- COMMAND"
VERTEX_RETRIES = (6, 11, 134, 139)  # Vertex AI answers these exit codes by running the whole job again


def locate(environ: Environ) -> Placement:
    for platform in (submitted, vertex, skypilot, slurm):  # SkyPilot may itself be running on Slurm
        try:
            place = platform(environ)
            if place and not 0 <= place.rank < place.size:
                raise ValueError(f"rank {place.rank} of {place.size}")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"the variables of {platform.__name__} do not describe this node ({error!r})"
            raise BadInput(f"{reason}: unset them to run on this machine alone.") from None
        if place:
            return place
    job_id = new_id()
    return Placement("local", job_id, job_id)


def submitted(environ: Environ) -> Placement | None:
    """On SSH hosts and on this machine, `submit` itself says who is who."""
    if PLACEMENT not in environ:
        return None
    fields = json.loads(environ[PLACEMENT])
    fields.update({name: tuple(value) for name, value in fields.items() if isinstance(value, list)})
    return Placement(**fields)


def slurm(environ: Environ) -> Placement | None:
    get = {name.removeprefix("SLURM_"): v for name, v in environ.items() if name.startswith("SLURM_")}.get
    if not (job_id := get("JOB_ID")):
        return None
    # A batch script has NODEID too, and the shell of `srun --pty` even has a step, but both run once.
    in_step = get("STEP_NUM_NODES") and not (get("PTY_PORT") and os.isatty(0))
    step = get("STEP_ID", "0") if in_step else f"shell{os.getpid()}"
    size, unused = (int(get("STEP_NUM_NODES", "")), 0) if in_step else (1, int(get("JOB_NUM_NODES") or 1) - 1)
    names: list[str] = []
    with contextlib.suppress(ValueError):  # names only make messages kinder
        names = hostlist.expand(get("STEP_NODELIST", "")) if in_step else []

    cpus = int(get("CPUS_ON_NODE") or 0)
    gpus = int(get("GPUS_ON_NODE") or 0)
    on_node = in_step or "SLURMD_NODENAME" in environ  # salloc's shell is on the login node
    shares = (("MEM_PER_NODE", 1), ("MEM_PER_CPU", cpus), ("MEM_PER_GPU", gpus))
    megabytes = next(filter(None, (int(get(name) or 0) * count for name, count in shares)), 0)
    if get("HET_SIZE"):  # these variables are the first component's on every node
        megabytes = 0
    masks = re.findall(r"0x[0-9A-Fa-f]+", get("CPU_BIND_LIST", "")) if "mask_cpu" in get("CPU_BIND_TYPE", "") else []
    shared = len(masks) > 1 and get("STEP_NUM_TASKS") != get("STEP_NUM_NODES")

    warnings = []
    if unused or not on_node:
        others = f"the job's other {unused} nodes are" if unused > 1 else "the job's other node is"
        warnings.append(
            f"not started by srun, so {others if on_node else 'the allocation is'} unused. Use: {SRUN_LINE}"
        )
    seen = [gpu for gpu in environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if 0 < len(seen) < gpus and get("STEP_NUM_TASKS") != get("STEP_NUM_NODES"):
        warnings.append("GPUs that are bound to a node's other tasks are unused: pass --ntasks-per-node=1 to srun.")
    array = f"{get('ARRAY_JOB_ID')}_{get('ARRAY_TASK_ID')}"
    return Placement(
        "slurm",
        job_id,
        attempt=f"{job_id}.{get('RESTART_COUNT') or 0}.{step}",
        rank=int(get("NODEID") or 0) if in_step else 0,
        size=size,
        name=environ.get("SLURMD_NODENAME") or hostname(),
        names=tuple(names) if len(names) == size else (),
        directory=f"{job_id}.{step}" if in_step and step != "0" else job_id,
        aliases=(array,) if get("ARRAY_TASK_ID") else (),
        neighbour=get("LAUNCH_NODE_IPADDR"),
        login=get("SUBMIT_HOST"),
        cpus=cpus if on_node else None,
        cpu_set=frozenset(c for m in masks if shared for c in range(4 * len(m)) if int(m, 16) >> c & 1),
        memory=megabytes * 2**20 if on_node else None,
        deadline=int(get("JOB_END_TIME") or 0) or None,
        spare=bool(in_step and int(get("LOCALID") or 0)),
        warnings=tuple(warnings),
    )


def vertex(environ: Environ) -> Placement | None:
    if not environ.get("CLUSTER_SPEC"):
        return None
    spec = json.loads(environ["CLUSTER_SPEC"])
    # With one replica the only pool is "chief", which sorts before "workerpool0" as it should.
    members = [(pool, i, host) for pool, hosts in sorted(spec["cluster"].items()) for i, host in enumerate(hosts)]
    own = (spec["task"]["type"], int(spec["task"].get("index", 0)))
    host, _, port = members[0][2].rpartition(":") if ":" in members[0][2] else (members[0][2], "", "2222")
    job_id = _file_name(environ.get("CLOUD_ML_JOB_ID") or host)
    names = tuple(f"{pool}-{index}" for pool, index, _ in members)
    rank = [member[:2] for member in members].index(own)
    return Placement(
        "vertex",
        job_id,
        attempt=job_id,
        rank=rank,
        size=len(members),
        name=names[rank],
        names=names,
        leader=(host, int((spec.get("open_ports") or [port])[0])),  # only declared ports pass through the name
        address=members[rank][2].rpartition(":")[0],
        restarts_failures=True,
        prints_marker=True,
        exit_codes=dict.fromkeys(VERTEX_RETRIES, 1),
    )


def skypilot(environ: Environ) -> Placement | None:
    if "SKYPILOT_NODE_RANK" not in environ:
        return None
    addresses, rank = environ["SKYPILOT_NODE_IPS"].split(), int(environ["SKYPILOT_NODE_RANK"])
    job_id = _file_name(environ.get("SKYPILOT_TASK_ID") or "skypilot")
    return Placement(
        "skypilot",
        job_id,
        attempt=job_id,
        rank=rank,
        size=len(addresses),
        names=tuple(addresses),
        leader=(addresses[0], CONTROL_PORT),
        address=addresses[rank],
        prints_marker=True,
    )


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[-120:]
