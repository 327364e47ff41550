"""This machine: `run`, in the background."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping

from curator_cluster import files
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory, Layout
from curator_cluster.jobdir.state import JobRecord
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import Placement, hostname
from curator_cluster.platforms import activation, base, detect, shipping
from curator_cluster.platforms.base import PlatformState, PlatformStatus, Request, Sending, Traits
from curator_cluster.settings.variables import PLACEMENT

TRAITS = Traits(slowest_poll=2)


def request(
    spec: JobFile, job: JobDirectory, environ: Mapping[str, str], placement: Placement | None = None
) -> Request:
    """`placement` is given for a rank 0 that runs only the scheduler."""
    base.needs_run(spec)
    base.needs_no_skypilot(spec)
    if (spec.num_nodes or 1) > 1:
        raise BadInput(
            f"{spec.path} asks for {spec.num_nodes} nodes, and this machine is one: "
            "choose a platform with --on slurm, ssh, vertex or skypilot."
        )
    name = job.directory.name
    placement = placement or Placement("local", name, attempt=name)
    variables = {
        **spec.variables(),
        **activation.variables(spec, sees_our_python=True),
        **base.places(job, spec.workdir),
        PLACEMENT: detect.as_text(placement),
    }
    counts = spec.gpus and not spec.engine
    if counts:
        base.needs_gpus(spec, "this machine")
        variables.setdefault("CURATOR_CLUSTER_GPUS", str(spec.gpus))
    argv = [sys.executable, "-m", "curator_cluster", "run"]
    package = job.directory / shipping.PACKAGE
    if spec.activate:  # its Python may lack this package
        argv = [*activation.wrapper(spec), "python3", str(package), "run"]

    def trial() -> str:
        return activation.try_python(spec, "python3" if spec.activate else sys.executable, {**environ, **variables})

    def send(sending: Sending) -> None:
        layout = Layout.of(spec.settings_on_nodes(environ, variables).expanded(environ), placement, spec.workdir)
        if spec.activate:
            files.publish(package, shipping.package())
        child = base.detach(argv, job, {**environ, **spec.secret_variables(), **variables})
        sending.note({"id": name, **base.identify(child.pid), **JobDirectory(layout.job_dir).way_to(layout.log_dir)})

    script = "\n".join([*base.exports(variables), f"exec {shlex.join(argv)}", ""])
    return Request(script, send, spec.unhonoured("this machine", ["resources.accelerators"] if counts else []), trial)


def poll(job: JobDirectory, record: JobRecord) -> PlatformStatus:
    if record.get("host") != hostname():
        return PlatformStatus(PlatformState.ABSENT)
    if base.running(record):
        return PlatformStatus(PlatformState.RUNNING)
    return PlatformStatus(PlatformState.ENDED, "its process is gone")


def cancel(job: JobDirectory, record: JobRecord) -> None:
    base.terminate(record)
