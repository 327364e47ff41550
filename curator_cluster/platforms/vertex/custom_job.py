"""A job file as Vertex AI's CustomJobSpec."""

from __future__ import annotations

import base64
import copy
import json
import math
from importlib import resources

from curator_cluster.control import credentials
from curator_cluster.errors import BadInput
from curator_cluster.files import Json
from curator_cluster.jobfile import JobFile, task
from curator_cluster.platforms import accelerators, base, launcher, shipping
from curator_cluster.settings import values

HONOURED = (
    "file_mounts",
    *(f"resources.{key}" for key in ("accelerators", "cpus", "memory", "image_id", "instance_type")),
    *(f"resources.{key}" for key in ("use_spot", "disk_size", "labels")),
)
HYPERDISK = ("a3-ultragpu", "a4", "g4-")  # machines that take no other kind of disk
MOST_VARIABLES = 90  # of Vertex AI's 100


def is_native(spec: JobFile) -> bool:
    """Vertex AI's own file, with no `cluster` section, is sent as it is."""
    return bool(spec.vertex_spec) and spec.mode == "per-node" and spec.mode_why != "cluster.mode" and not spec.activate


def build(spec: JobFile, name: str, archive: str | None) -> Json:
    """`archive` is the gs:// address that the package and the user's files will be uploaded to."""
    result = copy.deepcopy(spec.vertex_spec or {})
    if is_native(spec):
        for pool in result["workerPoolSpecs"]:
            if (given := pool.get("machineSpec", {})).get("acceleratorType"):
                given.update(_machine_of_pool(spec, given))
    else:
        base.needs_run(spec)
        machine = _machine(spec)
        pool = {"machineSpec": machine, "replicaCount": 1, "containerSpec": _container(spec, name, archive)}
        if "disk_size" in spec.resources:
            size = math.ceil(spec.resources["disk_size"].parse(task.memory).number)
            if not 100 <= size <= 64000:
                raise spec.resources["disk_size"].error("Vertex AI takes a disk of 100 to 64000 GB.")
            kind = "hyperdisk-balanced" if machine["machineType"].startswith(HYPERDISK) else "pd-ssd"
            pool["diskSpec"] = {"bootDiskType": kind, "bootDiskSizeGb": size}
        others = (spec.num_nodes or 1) - 1  # the first pool has exactly one replica
        result["workerPoolSpecs"] = [pool, {**pool, "replicaCount": others}] if others else [pool]
    if scheduling := _scheduling(spec):
        result["scheduling"] = {**result.get("scheduling", {}), **scheduling}
    for key, field in (("service_account", "serviceAccount"), ("network", "network")):
        if value := spec.option("vertex", key, values.clean):
            result[field] = value
    return result


def _machine(spec: JobFile) -> Json:
    item = spec.sections.get("vertex", {}).get("machine_type") or spec.resources.get("instance_type")
    name = values.clean(item.text()).lower() if item else None
    entry = None
    if spec.accelerator and spec.gpus:
        entry = spec.resources["accelerators"].parse(
            lambda typed: accelerators.named(typed, spec.gpus), spec.accelerator
        )
    try:
        machine = {"machineType": accelerators.machine(entry, spec.gpus, spec.cpus, spec.memory, name)}
    except ValueError as error:
        raise BadInput(f"{spec.path}: {error}.") from None
    return {**machine, "acceleratorType": entry.vertex, "acceleratorCount": spec.gpus} if entry else machine


def _machine_of_pool(spec: JobFile, given: Json) -> Json:
    """gcloud lets an impossible pair through, and the job then fails in the queue."""
    kind, count = str(given["acceleratorType"]), given.get("acceleratorCount", 0)
    if kind.upper().startswith(("TPU", "ACCELERATOR_TYPE")):
        return {}
    try:
        entry = accelerators.named(kind, count)
        machine = accelerators.machine(entry, count, None, None, str(given.get("machineType", "")).lower())
    except ValueError as error:
        raise BadInput(f"{spec.path}: machineSpec with {kind}: {error}.") from None
    return {"machineType": machine, "acceleratorType": entry.vertex}


def _scheduling(spec: JobFile) -> Json:
    spot = spec.option("vertex", "spot", values.boolean)
    if spot is None and "use_spot" in spec.resources:
        spot = spec.resources["use_spot"].parse(values.boolean)
    scheduling = {"strategy": "SPOT"} if spot else {}
    if spec.option("vertex", "flex_start", values.boolean):
        entry, able = (accelerators.find(spec.accelerator or ""), [e.name for e in accelerators.TABLE if e.flex_start])
        if spot or not entry or not entry.flex_start:
            raise spec.sections["vertex"]["flex_start"].error(
                f"flex start excludes spot, and needs one of {', '.join(able)}."
            )
        scheduling = {"strategy": "FLEX_START"}
        if wait := spec.option("vertex", "queue_timeout", values.seconds(1)):
            scheduling["maxWaitDuration"] = f"{wait:.0f}s"
    if timeout := spec.option("vertex", "timeout", values.seconds(1)):
        scheduling["timeout"] = f"{timeout:.0f}s"
    return scheduling


def _container(spec: JobFile, name: str, archive: str | None) -> Json:
    image = spec.option("vertex", "image", values.clean) or spec.image
    local = spec.local_mounts
    lacks = [] if image else ["an image (resources.image_id: docker:IMAGE, or vertex.image)"]
    if (spec.workdir or local) and not archive:
        what = "workdir" if spec.workdir else "file_mounts"
        lacks.append(f"a bucket to carry its {what} (vertex.staging: gs://BUCKET/FOLDER)")
    if lacks:
        raise BadInput(f"to run on Vertex AI, {spec.path} needs {' and '.join(lacks)}.")

    mounts = []
    for mount in spec.mounts:
        if not mount.is_local and not mount.source.startswith("gs://"):
            raise mount.item.error(f"Vertex AI mounts only gs:// buckets, so {mount.target} needs a gs:// source.")
        source = str(local.index(mount)) if mount.is_local else in_container(mount.source)
        if source != mount.target.rstrip("/"):
            mounts.append((mount.target, source, mount.copy or mount.is_local))

    python = spec.option("vertex", "python", values.clean)
    variables = {**spec.secrets, **spec.variables(without=["base_job_dir"]), **launcher.variables(spec, python)}
    for setting in ("JOB_DIR", "LOG_DIR", "DONE_MARKER", "SECRET_FILE"):
        if value := variables.get(f"CURATOR_CLUSTER_{setting}"):
            variables[f"CURATOR_CLUSTER_{setting}"] = in_container(values.clean(value))
    if (spec.num_nodes or 1) > 1 and "secret_file" not in spec.cluster:
        variables[credentials.SECRET_VARIABLE] = credentials.new_secret()
    # Vertex AI expands $(NAME), and has refused apostrophes and empty values. Those travel in base64.
    safe = [name for name, value in variables.items() if value and not set(value) & set("$'")][:MOST_VARIABLES]
    orders = {
        "name": name,
        "variables": {name: value for name, value in variables.items() if name not in safe},
        "archive": in_container(archive) if archive else None,
        "needs": {} if spec.activate else shipping.needs(spec),  # what `activate` brings is not there yet
        "activated": [*launcher.wrapper(spec), python or "python3"] if spec.activate else None,
        "mounts": mounts,
    }
    packed = base64.b64encode(json.dumps(orders).encode()).decode()
    if len(packed) > 130_000:  # Linux allows 128 KiB for one variable
        raise BadInput(f"{spec.path}: run, setup and envs are over Vertex AI's limit of about 95 KB: use files.")
    env = [{"name": name, "value": variables[name]} for name in safe]
    boot = (resources.files("curator_cluster.remote") / "vertex_boot.py").read_text()
    return {
        "imageUri": image,
        "command": [python or "python3", "-c", boot],
        "env": [*env, {"name": "CURATOR_CLUSTER_PACKED", "value": packed}],
    }


def in_container(path: str) -> str:
    return "/gcs/" + path.removeprefix("gs://").rstrip("/") if path.startswith("gs://") else path
