"""This machine: `run`, in the background."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Mapping

from curator_cluster import files
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import Job
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms import base, detect, launcher, shipping
from curator_cluster.platforms.base import PlatformState, PlatformStatus, Request, Sending


def request(spec: JobFile, job: Job, environ: Mapping[str, str]) -> Request:
    base.needs_run(spec)
    if (spec.num_nodes or 1) > 1:
        raise BadInput(
            f"{spec.path} asks for {spec.num_nodes} nodes, and this machine is one: "
            "choose a platform with --on slurm, ssh, vertex or skypilot."
        )
    name = job.directory.name
    variables = {
        **spec.variables(),
        **launcher.variables(spec, sees_our_python=True),
        **base.places(job, spec.workdir),
        detect.PLACEMENT: json.dumps({"platform": "local", "job_id": name, "attempt": name}),
    }
    counts = spec.gpus and spec.mode != "dask"
    if counts:
        variables.setdefault("CURATOR_CLUSTER_GPUS", str(spec.gpus))
    words = [sys.executable, "-m", "curator_cluster", "run"]
    package = job.directory / shipping.PACKAGE
    if spec.activate:  # its Python may lack this package
        words = [*launcher.wrapper(spec), "python3", str(package), "run"]

    def trial() -> str:
        return launcher.try_python(spec, "python3" if spec.activate else sys.executable, {**environ, **variables})

    def send(_: Sending) -> None:
        job.save({"id": name})
        if spec.activate:
            files.publish(package, shipping.package())
        base.detach(words, job, {**environ, **spec.secret_variables(), **variables})

    script = "\n".join([*base.exports(variables), f"exec {shlex.join(words)}", ""])
    return Request(script, send, spec.unhonoured("this machine", ["resources.accelerators"] if counts else []), trial)


def poll(job: Job) -> PlatformStatus:
    if job.record.get("host") != hostname():
        return PlatformStatus(PlatformState.UNKNOWN)
    return (
        PlatformStatus(PlatformState.RUNNING)
        if base.detached(job)
        else PlatformStatus(PlatformState.ENDED, "its process is gone")
    )


def cancel(job: Job) -> None:
    if process := base.detached(job):
        process.terminate()
