"""Slurm: a batch script that ends in one `srun`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping

from curator_cluster import files, settings
from curator_cluster.errors import BadInput, Outcome, Problem, State, cluster_failed
from curator_cluster.jobdir.job import Job, Layout
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import Placement
from curator_cluster.platforms import base, launcher, shipping
from curator_cluster.platforms.base import PlatformState, PlatformStatus, Request, Sending
from curator_cluster.platforms.slurm import batch_script, options
from curator_cluster.settings import values

HONOURED = ("resources.accelerators", "resources.cpus", "resources.memory")
WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
STOPPED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
ENDED = (*STOPPED, "COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL")


def request(spec: JobFile, job: Job, environ: Mapping[str, str]) -> Request:
    base.needs_run(spec)
    runtime = batch_script.Runtime.of(spec)
    variables = {**spec.variables(), **runtime.variables(spec), **base.places(job, spec.workdir)}
    if spec.option("slurm", "warn_before", values.seconds(1)):
        variables["CURATOR_CLUSTER_WARN_BEFORE"] = spec.sections["slurm"]["warn_before"].text()
    asked = options.of(spec, job, environ)
    on_nodes = settings.resolve({}, {**environ, **spec.envs, **variables})
    layout = Layout.of(on_nodes, Placement("slurm", "", ""), start=spec.workdir)
    script = batch_script.render(spec, job, layout, runtime, asked, variables)

    # The flags go on the command line too, because SBATCH_* variables would beat the script's.
    flags = [options.flag(name, value) for name, value in asked.items()]
    for_sbatch = options.environment(spec, asked, environ)

    def trial() -> str:
        done = base.call(["sbatch", "--test-only", *flags, "--wrap=true"], 60, env=for_sbatch)
        if done.returncode:
            raise BadInput("Slurm would refuse the job:", done.stderr)
        opinion = done.stderr.strip().removeprefix("sbatch: ") or "Slurm would accept the job"
        if runtime.container != "none":
            return opinion
        python = os.path.expanduser(runtime.interpreter)
        return f"{opinion}; {launcher.try_python(spec, python, {**environ, **variables})}"

    def send(_: Sending) -> None:
        path = job.directory / "job.sbatch"
        files.publish(path, script.encode(), mode=0o600)  # envs may hold tokens
        if runtime.brings_package:
            files.publish(job.directory / shipping.PACKAGE, shipping.package())
        done = base.call(["sbatch", "--parsable", *flags, str(path)], 120, env=for_sbatch)
        found = re.search(r"^(\d+)(?:;(\S+))?$", done.stdout, re.MULTILINE)
        if done.returncode or not found:
            raise BadInput(f"Slurm refused the job, whose script is {path}.", done.stderr or done.stdout)
        sys.stderr.write(done.stderr)
        elsewhere = "clusters" in asked or {"SBATCH_CLUSTERS", "SLURM_CLUSTERS"} & for_sbatch.keys()
        job.save({"id": found[1], "cluster": found[2] if elsewhere else None})

    return Request(script, send, _warnings(spec, runtime.container, asked), trial)


def _warnings(spec: JobFile, container: str, asked: options.Options) -> list[str]:
    section = spec.sections.get("slurm", {})
    contained = container != "none"
    honoured = [*HONOURED, "file_mounts", *(["resources.image_id"] if contained else [])]
    warnings = spec.unhonoured("Slurm" if contained else "Slurm with no container", honoured)
    warnings += [
        f"{mount.item.where}Slurm cannot provide file_mounts' {mount.target}: only local paths, in a container."
        for mount in spec.mounts
        if not (contained and mount.is_local)
    ]
    warnings += [
        f"{section[key].where}slurm.{key} is ignored with no container."
        for key in ("image", "mounts")
        if key in section and not contained
    ]
    if spec.gpus and not {"gpu_type", "gres", "constraint", "gpus"} & section.keys():
        warnings.append(
            f"{spec.resources['accelerators'].where}each site has its own names for GPUs, so Slurm is asked for "
            f"{spec.gpus} of any kind. For {spec.accelerator} only, set slurm.gpu_type or slurm.constraint."
        )
    if re.fullmatch(r"\d+:\d+", asked.get("time") or ""):
        warnings.append(f"Slurm reads the time {asked['time']} as minutes and seconds. For hours, add :00.")
    return warnings


def poll(job: Job) -> PlatformStatus:
    return ask(str(job.record["id"]), job.record.get("cluster"))


def ask(job_id: str, cluster: str | None = None) -> PlatformStatus:
    """squeue needs no accounting database, and knows a job until a few minutes after its end."""
    words = ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%r"]
    try:
        done = base.call(words + ([f"--clusters={cluster}"] if cluster else []), 30)
    except Problem as trouble:
        return PlatformStatus(PlatformState.UNKNOWN, str(trouble))
    found = re.search(r"^([A-Z_]+)\|(.*)$", done.stdout, re.MULTILINE)
    if not found:
        forgotten = not done.returncode or "Invalid job id" in done.stderr
        return (
            PlatformStatus(PlatformState.ENDED, "Slurm no longer lists it")
            if forgotten
            else PlatformStatus(PlatformState.UNKNOWN, done.stderr.strip())
        )
    state, reason = found.groups()
    if state not in ENDED:
        why = state if reason == "None" else f"{state} ({reason})"
        return (
            PlatformStatus(PlatformState.QUEUED, why)
            if state in WAITING
            else PlatformStatus(PlatformState.RUNNING, state)
        )
    said = f"Slurm ended the job as {state} before it wrote a marker."
    return PlatformStatus(
        PlatformState.ENDED, state, Outcome(State.INTERRUPTED, 143, said) if state in STOPPED else cluster_failed(said)
    )


def cancel(job: Job) -> None:
    cluster, job_id = job.record.get("cluster"), job.record.get("id") or job.directory.name
    done = base.call(["scancel", *([f"--clusters={cluster}"] if cluster else []), job_id], 60)
    if done.returncode:
        raise Problem("Slurm refused to cancel the job.", done.stderr)
