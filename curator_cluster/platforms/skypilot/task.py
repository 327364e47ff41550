"""A job file as the task that `sky launch` gets."""

from __future__ import annotations

import dataclasses
import shlex

from curator_cluster import files
from curator_cluster.errors import BadInput
from curator_cluster.files import Json
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobfile import JobFile, resources
from curator_cluster.jobfile.document import Item
from curator_cluster.jobfile.model import Section
from curator_cluster.platforms import accelerators, activation, base, google, shipping
from curator_cluster.platforms.skypilot.output import SETUP_FAILED, STARTED
from curator_cluster.protocol import credentials
from curator_cluster.provenance import history
from curator_cluster.settings import values
from curator_cluster.settings.variables import ACTIVATE

REMOTE_PACKAGE = f"~/.curator-cluster/{shipping.PACKAGE}"
REMOTE_WORKDIR = "~/sky_workdir"
# Keys that `sky launch` takes and does nothing with, by the command that they are for.
FOR_OTHER_COMMANDS = {
    "service": "sky serve up",
    "pool": "sky jobs pool apply",
    "event_callback": "sky jobs launch",
    "job": "sky jobs launch",
    "job_recovery": "sky jobs launch",
}
# Printed in two parts, so that SkyPilot's echo of the script is not taken for the event.
SETUP = """\
printf '%s%s\\n' {started}
{exports}(
{activate}{setup}
)
status=$?
if [ $status -ne 0 ]; then echo {failed} $status; exit $status; fi
"""
# The machines are new, so what `activate` needs may come only from the setup.
TRY_ACTIVATE = f'if (eval "${ACTIVATE}") >/dev/null 2>&1; then eval "${ACTIVATE}"; fi\n'
INSTALL = """\
{python} -c {imports} 2>/dev/null || {python} -m pip install --quiet {packages}
"""
RUN = """\
if [ -f {package} ]; then exec {python} {package} run; fi
exec {python} -m curator_cluster run
"""


def build(spec: JobFile, job: JobDirectory) -> tuple[Json, list[str]]:
    """The task, and warnings of what it leaves out."""
    warnings: list[str] = []
    task = _from_vertex(spec, warnings) if spec.vertex_spec else _from_task(spec, warnings)
    task |= {"name": spec.slug, "num_nodes": spec.num_nodes, "envs": dict(spec.envs), **_scripts(spec)}
    if spec.workdir:
        task["workdir"] = str(spec.workdir)
    task["file_mounts"][REMOTE_PACKAGE] = str(job.directory / shipping.PACKAGE)
    task["secrets"] = {name: value for name, value in spec.secrets.items() if name not in spec.stored_secrets}
    task["secrets"] |= {item.text(): None for item in spec.stored_secrets.values()}
    if (spec.num_nodes or 1) > 1:
        task["secrets"][credentials.SECRET_VARIABLE] = credentials.new_secret()
    return {key: value for key, value in task.items() if value not in ({}, None)}, warnings


def mounts_of_code(spec: JobFile, job: JobDirectory) -> dict[str, str]:
    """The digests and the snapshot, which are there only once the job has its directory."""
    folder = job.directory / history.FOLDER
    names = files.names_in(folder) if spec.workdir else []
    return {f"{REMOTE_WORKDIR}/{history.SHIPPED}/{name}": str(folder / name) for name in names}


def _scripts(spec: JobFile) -> Json:
    """SkyPilot runs the setup itself: it may be what installs Python."""
    named_python = spec.option("skypilot", "python", values.clean)
    python = " ".join([*map(shlex.quote, activation.wrapper(spec)), shipping.quoted(named_python or "python3")])
    variables = activation.variables(dataclasses.replace(spec, envs={}), named_python)  # SkyPilot sets the envs
    needs = shipping.needs(spec, after_setup=True)
    setup = SETUP.format(
        started=shlex.join([STARTED[:8], STARTED[8:]]),
        exports="".join(f"{line}\n" for line in base.exports(variables)),
        activate=TRY_ACTIVATE if spec.activate else "",
        setup=f"eval {shlex.quote(spec.setup)}",
        failed=shlex.quote(SETUP_FAILED),
    ) + INSTALL.format(
        python=python, imports=shlex.quote(f"import {', '.join(needs)}"), packages=shlex.join(needs.values())
    )
    variables = {**spec.variables(without=["setup", "env", "base_job_dir"]), **variables}
    run = "\n".join(base.exports(variables)) + "\n" + RUN.format(python=python, package=REMOTE_PACKAGE)
    return {"setup": setup, "run": run}


def _from_task(spec: JobFile, warnings: list[str]) -> Json:
    task = _plain(spec.task, warnings)
    if "resources" in spec.task:
        task["resources"] = _resources(spec.task["resources"], warnings)
    task["file_mounts"] = mounts = task.get("file_mounts") or {}
    for target, mount in zip(list(mounts), spec.mounts, strict=True):  # a path may be relative to the file
        if mount.is_local:
            mounts[target] = (
                mount.source if isinstance(mounts[target], str) else mounts[target] | {"source": mount.source}
            )
    return task


def _plain(keys: Section, warnings: list[str]) -> Json:
    for key in (key for key in keys if key in FOR_OTHER_COMMANDS):
        item, command = keys[key], FOR_OTHER_COMMANDS[key]
        warnings.append(
            f"{item.where}{item.path} is for `{command}`, and this job uses `sky launch`, so it is ignored."
        )
    return {key: item.plain() for key, item in keys.items() if key not in FOR_OTHER_COMMANDS}


def _resources(item: Item, warnings: list[str]) -> Json:
    """With SkyPilot's own spellings, in each alternative too."""
    keys = resources.section(item)
    result = _plain(keys, warnings)
    for key in keys.keys() & {*resources.ALTERNATIVES}:
        result[key] = [_resources(alternative, warnings) for alternative in keys[key].items()]
    if image := resources.docker_image(keys.get("image_id")):
        result["image_id"] = f"docker:{image}"
    choices = resources.accelerators(keys.get("accelerators"))
    if len(choices) == 1 and (entry := accelerators.find(choices[0][0])):
        result["accelerators"] = f"{entry.name}:{choices[0][1]:g}"
    if "autostop" in keys and str(result["autostop"]).lower().startswith(("false", "-")):
        del result["autostop"]
        why = "it would leave the cluster billing if this machine went away"
        warnings.append(f"{keys['autostop'].where}{keys['autostop'].path} is ignored: {why}.")
    return result


def _from_vertex(spec: JobFile, warnings: list[str]) -> Json:
    if not spec.image:
        raise BadInput(f"to run on SkyPilot, {spec.path} needs an image: give containerSpec.imageUri.")
    asked: Json = {key: item.plain() for key, item in spec.resources.items() if key != "accelerators"}
    machine = values.clean(str(asked.pop("instance_type", ""))).lower()
    entry, count = google.gpus(spec, machine)
    if entry:
        asked["accelerators"] = f"{entry.name}:{count}"
    if known := accelerators.MACHINES.get(machine):  # by its size, so that SkyPilot may take an equal one that has room
        asked |= {"cpus": f"{known.cpus}+", "memory": f"{int(known.memory)}+"}
    elif machine:
        asked["instance_type"] = machine
    if labels := google.labels(spec):
        asked["labels"] = labels
    places = [f"gcp/{region}" for region in google.regions(spec)] or ["gcp"]
    if len(places) == 1:
        asked["infra"] = places[0]
    else:
        asked["ordered"] = [{"infra": place} for place in places]

    honoured = ["file_mounts", *(key for key in spec.given if key.startswith("resources."))]
    strategy = (
        spec.given["scheduling.strategy"].parse(values.clean).upper() if "scheduling.strategy" in spec.given else ""
    )
    if strategy in ("SPOT", "STANDARD", "ON_DEMAND"):
        honoured.append("scheduling.strategy")
    is_spot = spec.option("vertex", "spot", values.boolean)
    if is_spot or (is_spot is None and strategy == "SPOT"):
        asked["use_spot"] = True
    warnings += spec.unhonoured("SkyPilot", honoured)
    if project := spec.option("vertex", "project", values.clean):
        warnings.append(
            f"a SkyPilot task cannot name a project. The job runs in {project} only if that is the gcp.project_id of "
            "your SkyPilot workspace, or else the default project of SkyPilot's server."
        )
    if (spec.num_nodes or 1) > 1:
        warnings.append("SkyPilot sets no CLUSTER_SPEC: the command gets RANK, WORLD_SIZE and MASTER_ADDR.")
    mounts = {mount.target: {"source": mount.source, "mode": "MOUNT"} for mount in spec.mounts}
    return {"name": spec.slug, "resources": asked, "file_mounts": mounts}
