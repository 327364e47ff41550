"""Turns the arguments of `Cluster` into the job that it submits. Nothing is sent or written here."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from curator_cluster import jobfile, platforms, text
from curator_cluster.api import job as jobs
from curator_cluster.engines.dask.client import scheduler_config
from curator_cluster.engines.registry import DASK, RAY
from curator_cluster.errors import BadInput
from curator_cluster.jobfile import JobFile, changes
from curator_cluster.jobs.submit import scheduler_here
from curator_cluster.jobs.submit import submitter as submitting
from curator_cluster.jobs.submit.scheduler_here import Extras
from curator_cluster.plan import scaling
from curator_cluster.platforms.slurm.worker_job import WorkerJob
from curator_cluster.protocol.messages import ScaleRequest
from curator_cluster.settings import values

LEASE = "120"
# dask-jobqueue's arguments, and ours for the same.
INSTEAD = {
    "queue": "slurm={'partition': ...}",
    "account": "slurm={'account': ...}",
    "walltime": "slurm={'time': ...}",
    "cores": "slurm={'cpus': ...}",
    "memory": "slurm={'memory': ...}",
    "job_extra_directives": "slurm={'options': ...}",
    "processes": "cluster={'workers': ...}",
    "interface": "cluster={'interface': ...}",
    "n_workers": "num_nodes=...",
    "local_directory": "cluster={'scratch_dir': ...}",
    "job_script_prologue": "activate=...",
}


@dataclass(frozen=True)
class ClusterPlan:
    submission: submitting.Submission
    worker_job: WorkerJob | None = None  # if the scheduler runs here. So do the next three.
    nodes: int = 0  # that are asked for at once
    waits_for_nodes: bool = True
    then_adapts: ScaleRequest | None = None
    name: str | None = None
    dashboard_port: int = 0
    log_level: int = logging.WARNING  # the least at which the job's events are printed by this Python


def of(spec: Any, on: str | Sequence[str] | None, scheduler: str, keys: Mapping[str, Any]) -> ClusterPlan:
    if known := [f"{INSTEAD[key]} in place of {key}" for key in keys if key in INSTEAD]:
        other = "Or use curator_cluster.SLURMCluster, which takes dask-jobqueue's arguments."
        raise BadInput(f"Cluster takes the keys of a job file: write {', and '.join(known)}. {other}")
    if values.argument("scheduler", scheduler, values.choice("job", "here")) == "here":
        return _with_scheduler_here(spec, on, keys)
    read = read_job(spec, keys)
    read = dataclasses.replace(read, cluster={"min_nodes": "1", **read.cluster})  # a lost node does not end it
    try:
        names = submitting.choose(read, jobs.as_list(on))
    except submitting.OnLoginHost as refusal:
        raise BadInput(f"{refusal} Only curator_cluster.SLURMCluster reads a jobqueue.yaml.") from None
    for name in names:
        if platforms.named(name).TRAITS.is_cloud:
            raise BadInput(f"a Cluster on {scaling.NAMES[name]} could not be reached from here: submit a script.")
    return ClusterPlan(submitting.plan(read, names))


def read_job(spec: Any, keys: Mapping[str, Any]) -> JobFile:
    read = jobfile.laid_over({} if spec is None else spec, {"cluster": {}, **keys}, os.environ)
    if read.engine is RAY:
        raise BadInput(RAY.refusal("cc.Cluster"))
    if read.stages or read.engine is not DASK:
        raise BadInput("a Cluster is one Dask cluster: leave out `stages` and cluster.mode, and use stage().")
    if read.run or "script_path" in read.cluster:
        text.log.warning(f"a Cluster runs no command, so that of {read.path} is ignored.")
    settings = {"lease": LEASE, **read.cluster, "script_path": ""}
    assert read.document
    recorded = read.document if "lease" in read.cluster else changes.apply(read.document, f"cluster.lease={LEASE}")
    return dataclasses.replace(read, run="", cluster=settings, document=recorded)


def _with_scheduler_here(spec: Any, on: str | Sequence[str] | None, keys: Mapping[str, Any]) -> ClusterPlan:
    starts_empty = keys.get("num_nodes") == 0  # which no job file may say
    read = read_job(spec, {**keys, "num_nodes": 1} if starts_empty else keys)
    is_named = on or (read.sections and "slurm" not in read.sections)
    if is_named and submitting.choose(read, jobs.as_list(on)) != ["slurm"]:
        raise BadInput('scheduler="here" gets its workers from Slurm: leave it out on any other platform.')
    own = read.own_settings
    nodes = max(0 if starts_empty else read.num_nodes or 0, own.min_nodes or 0)
    if own.max_nodes:
        scaling.check_range(own, nodes)
    most = own.max_nodes or nodes or values.MAX_RANKS
    sizing = ScaleRequest(least=own.min_nodes or 0, most=most, release_idle=own.release_idle)
    submission, worker_job = scheduler_here.plan(read, Extras(variables=scheduler_config.as_variables({})))
    return ClusterPlan(submission, worker_job, nodes, then_adapts=sizing if own.sizes_itself else None)
