"""Slurm: a batch script that ends in one `srun`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping

from curator_cluster import settings
from curator_cluster.errors import BadInput
from curator_cluster.jobdir import same_id
from curator_cluster.jobdir.job import JobDirectory, Layout
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import Placement
from curator_cluster.platforms import activation, base
from curator_cluster.platforms.base import Request, Sending, Traits
from curator_cluster.platforms.slurm import batch_script, delivery, options, size
from curator_cluster.settings import paths
from curator_cluster.slurm import sbatch

TRAITS = Traits(slowest_poll=30, has_queue=True)  # the whole site shares one controller
HONOURED = ("resources.accelerators", "resources.cpus", "resources.memory")


def request(spec: JobFile, job: JobDirectory, environ: Mapping[str, str], number: int = 0) -> Request:
    """`number` is that of the allocation, where a job's stages take several."""
    base.needs_run(spec)
    base.needs_no_skypilot(spec)
    runtime = batch_script.Runtime.of(spec)
    variables = {**spec.variables(), **runtime.variables(spec), **base.places(job, spec.workdir)}
    variables |= batch_script.warning_variables(spec)
    asked = options.of(spec, job, environ)
    on_nodes = spec.settings_on_nodes(environ, variables)
    typed = {name: paths.fill_in(path, spec.envs) for name in settings.JOB_FILES if (path := getattr(on_nodes, name))}
    late = {name: path for name, path in typed.items() if paths.has_variables(path)}
    if spec.for_nodes and spec.for_nodes.after and any("SLURM_" in path for path in late.values()):
        raise BadInput(f"{spec.path}: its allocations share their logs, so leave Slurm's variables out of those paths.")
    known = on_nodes.expanded({}, ["job_dir", *settings.JOB_FILES])  # the late ones are at their defaults
    layout = Layout.of(known, Placement("slurm", "", ""), start=spec.workdir)
    script = batch_script.render(spec, job, layout, late, runtime, asked, variables)

    # The flags go on the command line too, because SBATCH_* variables would beat the script's.
    flags = options.flags(asked)
    for_sbatch = options.environment(spec, asked, environ)

    def trial() -> str:
        opinion = sbatch.opinion(flags, for_sbatch)
        if runtime.container != "none":
            return opinion
        python = os.path.expanduser(runtime.interpreter)
        return f"{opinion}; {activation.try_python(spec, python, {**environ, **variables})}"

    def send(sending: Sending) -> None:
        path = job.directory / (f"job-{number + 1}.sbatch" if number else "job.sbatch")
        batch_script.publish(script, path, runtime, is_first=not number)
        sending.note(
            {"cluster": options.clusters(spec, environ), **JobDirectory(layout.job_dir).way_to(layout.log_dir)}
        )
        if layout.done_marker != layout.log_dir / "done.txt":
            sending.note({"done_marker": os.path.relpath(layout.done_marker, layout.log_dir)})
        behind = sending.record.get("behind", [])[-1:]
        chained = options.of(dataclasses.replace(spec, after=tuple(behind)), job, environ) if behind else asked
        delivery.send(path, options.flags(chained), for_sbatch, sending)
        same_id.clear_id(layout.log_dir, str(sending.record["id"]), job.read_record()["submitted"])

    return Request(script, send, warnings_for(spec, runtime.container, asked), trial)


def warnings_for(spec: JobFile, container: str, asked: options.Options) -> list[str]:
    section = spec.sections.get("slurm", {})
    contained = container != "none"
    honoured = [*HONOURED, "file_mounts"]
    if contained:
        honoured.append("resources.image_id")
    warnings = spec.unhonoured("Slurm" if contained else "Slurm with no container", honoured)
    warnings += size.warnings(spec, asked)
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
    if spec.gpus and spec.accelerator and not {"gpu_type", "gres", "constraint", "gpus"} & section.keys():
        warnings.append(
            f"{spec.resources['accelerators'].where}each site has its own names for GPUs, so Slurm is asked for "
            f"{spec.gpus} of any kind. For {spec.accelerator} only, set slurm.gpu_type or slurm.constraint."
        )
    warnings += [
        f"{stage.item.where}stage {stage.name} has GPU workers, but Slurm is asked for no GPU: set its slurm.gpus."
        for stage in spec.stages
        if stage.whole.own_settings.device == "gpu" and not any(name.startswith(("gres", "gpus")) for name in asked)
    ]
    if re.fullmatch(r"\d+:\d+", asked.get("time") or ""):
        warnings.append(f"Slurm reads the time {asked['time']} as minutes and seconds. For hours, add :00.")
    return warnings
