"""Reads a node's place in its job from Slurm's variables."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping

from curator_cluster.machine.placement import Holding, Placement, hostname
from curator_cluster.settings import values
from curator_cluster.settings.variables import BATCH_OUTPUTS, BATCH_STARTED, BROKER
from curator_cluster.slurm import hostlist

Environ = Mapping[str, str]
SRUN_LINE = "srun --ntasks-per-node=1 curator-cluster run -- COMMAND"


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
        batch_folder=environ.get(BROKER, ""),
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
    holding = from_variables(given, job.name)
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
        is_whole_task=given.get("TASK_PID") == str(os.getpid()),
        is_extra_task=bool(_number(given, "LOCALID")),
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
    """The CPUs in one mask for each task on this node, as in `0x03,0x0C`."""
    masks = re.findall(r"0x[0-9A-Fa-f]+", bind_list)
    if len(masks) < 2:
        return frozenset()
    union = 0
    for mask in masks:
        union |= int(mask, 16)
    return frozenset(cpu for cpu in range(union.bit_length()) if union >> cpu & 1)


def from_variables(slurm: Mapping[str, str], node: str) -> Holding:
    """`slurm` has Slurm's variables without their prefix."""
    components = [count for name, count in slurm.items() if name.startswith("JOB_NUM_NODES_HET_GROUP_")]
    with contextlib.suppress(ValueError, IndexError):
        if components:  # the other variables describe the first component, on every node
            return Holding(nodes=sum(map(int, components)))
        nodes = hostlist.expand(slurm.get("JOB_NODELIST", ""))
        index = nodes.index(node)
        gpus = slurm.get("JOB_GPUS") if index == 0 else None  # it comes from the batch script's node
        cpus = _repeated(slurm.get("JOB_CPUS_PER_NODE", ""))[index]
        return Holding(len(nodes), cpus, len(gpus.split(",")) if gpus else 0)
    return Holding()


def _repeated(counts: str) -> list[int]:
    """`72(x2),36` is 72, 72, 36."""
    runs = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", counts)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]
