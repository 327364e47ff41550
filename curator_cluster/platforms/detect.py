"""Who am I, how many are we, who leads: each platform's answer, read from its variables.

These live apart from the platforms' `submit` halves because every node runs them as it starts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Mapping

from curator_cluster.errors import BadInput
from curator_cluster.machine import hostlist
from curator_cluster.machine.placement import Placement, hostname, new_id
from curator_cluster.platforms import allocation
from curator_cluster.settings import BATCH_OUTPUTS, BATCH_STARTED, BROKER, SECRETS_UPLOAD, UPLOAD, Settings, values

Environ = Mapping[str, str]

PLACEMENT = "CURATOR_CLUSTER_PLACEMENT"  # from `submit`, as JSON: fields of Placement
CONTROL_PORT = 8785  # beside Dask's usual ports, which SkyPilot's Ray leaves alone
SRUN_LINE = "srun --ntasks-per-node=1 curator-cluster run -- COMMAND"
VERTEX_PORT = 2222
VERTEX_RETRIES = (6, 11, 134, 139)  # Vertex AI answers these exit codes by running the whole job again


def locate(environ: Environ) -> Placement:
    for platform in (submitted, vertex, skypilot, slurm):  # SkyPilot may itself be running on Slurm
        try:
            placement = platform(environ)
            if placement and not 0 <= placement.rank < placement.size:
                raise ValueError(f"rank {placement.rank} of {placement.size}")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"the variables of {platform.__name__} do not describe this node ({error!r})"
            raise BadInput(f"{reason}: unset them to run on this machine alone.") from None
        if placement:
            return placement
    job_id = new_id()
    return Placement("local", job_id, job_id)


def refine(placement: Placement, settings: Settings, environ: Environ) -> Placement:
    """What depends on the settings, or takes a question to the platform."""
    if placement.platform == "skypilot" and placement.leader and settings.ports:
        return dataclasses.replace(placement, leader=(placement.leader[0], settings.ports.low))
    # The controller is the whole site's, so the other ranks ask only if they have a command to warn.
    lacks_deadline = settings.warn_before and settings.mode != "dask" and not (settings.deadline or placement.deadline)
    if placement.platform == "slurm" and not placement.spare and (placement.rank == 0 or lacks_deadline):
        has_broker = bool(placement.step and (environ.get(BROKER) or shutil.which("scontrol")))
        return allocation.ask_controller(dataclasses.replace(placement, has_broker=has_broker), environ)
    return placement


def as_text(placement: Placement) -> str:
    """For `submitted` to read. What is at its default is left out."""
    defaults = vars(Placement("", "", "", name=""))
    return json.dumps({name: value for name, value in vars(placement).items() if value != defaults[name]})


def submitted(environ: Environ) -> Placement | None:
    """On SSH hosts and on this machine, `submit` itself says who is who."""
    if PLACEMENT not in environ:
        return None
    fields = json.loads(environ[PLACEMENT])
    fields.update({name: tuple(value) for name, value in fields.items() if isinstance(value, list)})
    return Placement(**fields)


def slurm(environ: Environ) -> Placement | None:
    given = {name.removeprefix("SLURM_"): value for name, value in environ.items() if name.startswith("SLURM_")}
    if not given.get("JOB_ID"):
        return None
    array = f"{given.get('ARRAY_JOB_ID')}_{given.get('ARRAY_TASK_ID')}"
    job = Placement(
        "slurm",
        given["JOB_ID"],
        attempt=f"{given['JOB_ID']}.{given.get('RESTART_COUNT') or 0}",
        name=environ.get("SLURMD_NODENAME") or hostname(),
        aliases=(array,) if given.get("ARRAY_TASK_ID") else (),
        cluster=given.get("CLUSTER_NAME", ""),
        array_size=_number(given, "ARRAY_TASK_COUNT") if given.get("ARRAY_TASK_ID") else 0,
        outputs=tuple(environ.get(BATCH_OUTPUTS, "").splitlines()),
        neighbour=given.get("LAUNCH_NODE_IPADDR"),
        login=given.get("SUBMIT_HOST"),
        deadline=_number(given, "JOB_END_TIME") or None,
        billed_since=_number(environ, BATCH_STARTED) or None,
    )
    # A batch script has NODEID too, and the shell of `srun --pty` even has a step, but both run once.
    if given.get("STEP_NUM_NODES") and not (given.get("PTY_PORT") and os.isatty(0)):
        return _in_step(job, given, environ.get("CUDA_VISIBLE_DEVICES", ""))
    return _in_shell(job, given, on_node="SLURMD_NODENAME" in environ)  # salloc's shell is on the login node


def _in_step(job: Placement, given: Environ, visible_gpus: str) -> Placement:
    step, size = given.get("STEP_ID", "0"), int(given["STEP_NUM_NODES"])
    names: list[str] = []
    with contextlib.suppress(ValueError):  # names only make messages kinder
        names = hostlist.expand(given.get("STEP_NODELIST", ""))
    holding = allocation.from_variables(given, job.name)
    cpus = _number(given, "CPUS_ON_NODE")
    cpus = min(cpus, holding.cpus or cpus)  # under --hint=nomultithread, only the job's count is of cores
    shares_node = given.get("STEP_NUM_TASKS") != given.get("STEP_NUM_NODES")
    is_bound = "mask_cpu" in given.get("CPU_BIND_TYPE", "")
    warnings = []
    if shares_node and 0 < len(values.names(visible_gpus)) < _number(given, "GPUS_ON_NODE"):
        warnings.append("GPUs that are bound to a node's other tasks are unused: pass --ntasks-per-node=1 to srun.")
    return dataclasses.replace(
        job,
        attempt=f"{job.attempt}.{step}",
        step=step,
        rank=_number(given, "NODEID"),
        size=size,
        names=tuple(names) if len(names) == size else (),
        directory=job.job_id if step == "0" else f"{job.job_id}.{step}",
        cpus=cpus,
        cpu_set=_cpus_of_all_tasks(given.get("CPU_BIND_LIST", "")) if is_bound and shares_node else frozenset(),
        is_bound=is_bound,
        memory=_memory(given, cpus),
        gpu_ids=values.names(given.get("STEP_GPUS", "")),
        job_holds=holding,
        spare=bool(_number(given, "LOCALID")),
        warnings=tuple(warnings),
    )


def _in_shell(job: Placement, given: Environ, on_node: bool) -> Placement:
    job = dataclasses.replace(job, attempt=f"{job.attempt}.shell{os.getpid()}", directory=job.job_id)
    warning = f"not started by srun, so {{}} unused. Use: {SRUN_LINE}".format
    if not on_node:
        return dataclasses.replace(job, warnings=(warning("the allocation is"),))
    if (others := _number(given, "JOB_NUM_NODES") - 1) > 0:
        unused = f"the job's other {others} nodes are" if others > 1 else "the job's other node is"
        job = dataclasses.replace(job, warnings=(warning(unused),))
    cpus = _number(given, "CPUS_ON_NODE")
    gpus = given.get("STEP_GPUS" if given.get("STEP_NUM_NODES") else "JOB_GPUS", "")
    return dataclasses.replace(job, cpus=cpus, memory=_memory(given, cpus), gpu_ids=values.names(gpus))


def _number(given: Environ, name: str) -> int:
    return int(given.get(name) or 0)


def _memory(given: Environ, cpus: int) -> int:
    """In bytes; 0 if Slurm does not say."""
    if given.get("HET_SIZE"):  # these variables are the first component's on every node
        return 0
    megabytes = (
        _number(given, "MEM_PER_NODE")
        or _number(given, "MEM_PER_CPU") * cpus
        or _number(given, "MEM_PER_GPU") * _number(given, "GPUS_ON_NODE")
    )
    return megabytes * 2**20


def _cpus_of_all_tasks(bind_list: str) -> frozenset[int]:
    """From one mask for each task on this node, as in `0x03,0x0C`."""
    masks = re.findall(r"0x[0-9A-Fa-f]+", bind_list)
    if len(masks) < 2:
        return frozenset()
    union = 0
    for mask in masks:
        union |= int(mask, 16)
    return frozenset(cpu for cpu in range(union.bit_length()) if union >> cpu & 1)


def vertex(environ: Environ) -> Placement | None:
    if not environ.get("CLUSTER_SPEC"):
        return None
    spec = json.loads(environ["CLUSTER_SPEC"])
    # With one replica the only pool is "chief", which sorts before "workerpool0" as it should.
    endpoints = {}
    for pool, hosts in sorted(spec["cluster"].items()):
        endpoints.update({f"{pool}-{index}": host for index, host in enumerate(hosts)})
    names = tuple(endpoints)
    rank = names.index(f"{spec['task']['type']}-{int(spec['task'].get('index', 0))}")
    host, colon, port = endpoints[names[0]].rpartition(":")
    if not colon:
        host, port = endpoints[names[0]], VERTEX_PORT
    job_id = _file_name(environ.get("CLOUD_ML_JOB_ID") or host)
    return Placement(
        "vertex",
        job_id,
        attempt=job_id,
        rank=rank,
        size=len(names),
        name=names[rank],
        names=names,
        leader=(host, int((spec.get("open_ports") or [port])[0])),  # only declared ports pass through the name
        address=endpoints[names[rank]].rpartition(":")[0],
        addresses=tuple(endpoint.rpartition(":")[0] or endpoint for endpoint in endpoints.values()),
        upload=environ.get(UPLOAD, ""),
        secrets_upload=environ.get(SECRETS_UPLOAD, ""),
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
        task_id=environ.get("SKYPILOT_TASK_ID", ""),
        leader=(addresses[0], CONTROL_PORT),
        address=addresses[rank],
        prints_marker=True,
    )


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[-120:]
