"""A job file as Vertex AI's CustomJobSpec."""

from __future__ import annotations

import base64
import copy
import importlib.resources
import json
import math

from curator_cluster.errors import BadInput
from curator_cluster.files import Json
from curator_cluster.jobfile import JobFile, resources, worker_pools
from curator_cluster.platforms import accelerators, activation, base, google, shipping
from curator_cluster.protocol import credentials
from curator_cluster.remote.vertex_boot import BootSpec
from curator_cluster.settings import values
from curator_cluster.settings.variables import SECRETS_UPLOAD, UPLOAD

HONOURED = (
    "file_mounts",
    *(f"resources.{key}" for key in ("accelerators", "cpus", "memory", "image_id", "instance_type")),
    *(f"resources.{key}" for key in ("use_spot", "disk_size", "labels")),
)
HYPERDISK = ("a3-ultragpu", "a4", "g4-")  # machines that take no other kind of disk
SMALLEST_DISK, LARGEST_DISK = 100, 64000  # GB
LONGEST_NAME = 128
CONTAINER, PYTHON_PACKAGE = ("containerSpec", "imageUri"), ("pythonPackageSpec", "executorImageUri")
MAX_VARIABLES = 90  # of Vertex AI's 100


def is_native(spec: JobFile) -> bool:
    """Vertex AI's own file, with no `cluster` section, is sent as it is."""
    return bool(spec.vertex_spec) and spec.is_plain_task and not spec.activate


def secret_variables(spec: JobFile) -> dict[str, str]:
    """What must stay out of the job's specification, which every viewer of the project can read."""
    needs_key = (spec.num_nodes or 1) > 1 and "secret_file" not in spec.cluster
    return spec.secret_variables() | ({credentials.SECRET_VARIABLE: credentials.new_secret()} if needs_key else {})


def build(spec: JobFile, name: str, archive: str | None, secrets_file: str | None) -> Json:
    """The last two are gs:// addresses: of the package with the user's files, and of the `secret_variables`."""
    result = copy.deepcopy(spec.vertex_spec or {})
    pools = result.get("workerPoolSpecs", [])
    if is_native(spec):
        for pool in filter(None, pools):
            _apply_section(spec, pool)
    else:
        base.needs_run(spec)
        base.needs_no_skypilot(spec)
        container, machine = _container(spec, name, archive, secrets_file), _machine(spec)
        pools = pools or [{"replicaCount": spec.num_nodes or 1, **_disk(spec, machine["machineType"])}]
        for pool in filter(None, pools):
            pool |= {"machineSpec": {**pool.get("machineSpec", {}), **machine}, "containerSpec": container}
        if (others := pools[0]["replicaCount"] - 1) > 0:  # the first pool has exactly one replica
            first, second, *rest = pools if len(pools) > 1 else [*pools, {}]
            second = {**(second or first), "replicaCount": second.get("replicaCount", 0) + others}
            pools = [{**first, "replicaCount": 1}, second, *rest]
        result["workerPoolSpecs"] = pools
    if scheduling := _scheduling(spec):
        result["scheduling"] = {**result.get("scheduling", {}), **scheduling}
    for key, field in (("service_account", "serviceAccount"), ("network", "network")):
        if value := spec.option("vertex", key, values.clean):
            result[field] = value
    return result


def around_spec(spec: JobFile) -> Json:
    """The CustomJob's other keys."""
    around: Json = {"displayName": spec.name[:LONGEST_NAME], "labels": google.labels(spec)}
    if "encryptionSpec" in spec.given:
        around["encryptionSpec"] = spec.given["encryptionSpec"].plain()
    return {key: value for key, value in around.items() if value}


def warnings(spec: JobFile) -> list[str]:
    section = spec.sections.get("vertex", {})
    if spec.vertex_spec:
        found = spec.unhonoured("a new job", spec.given.keys() - {*worker_pools.OUTPUT_KEYS})
        unused = [section[key] for key in ("staging", "python") if key in section and is_native(spec)]
        why = "a file with no `cluster` section is sent as it is"
        return found + [f"{item.where}{item.path} is ignored: {why}." for item in unused]
    found = spec.unhonoured("Vertex AI", HONOURED)
    if "disk_size" in spec.resources and _disk_size(spec) < SMALLEST_DISK:
        found.append(f"{spec.resources['disk_size'].where}the disk gets {SMALLEST_DISK} GB, Vertex AI's smallest.")
    return found


def _apply_section(spec: JobFile, pool: Json) -> None:
    """Applies the `vertex` section to a pool of a file that is otherwise sent as it is."""
    if image := spec.option("vertex", "image", values.clean):
        kind, key = PYTHON_PACKAGE if PYTHON_PACKAGE[0] in pool else CONTAINER
        pool.setdefault(kind, {})[key] = image
    if machine := spec.option("vertex", "machine_type", values.clean):
        pool.setdefault("machineSpec", {})["machineType"] = machine.lower()
    if given := pool.get("machineSpec"):
        given.update(_machine_of_pool(spec, given))


def _disk_size(spec: JobFile) -> int:
    return math.ceil(spec.resources["disk_size"].parse(resources.size).number)


def _disk(spec: JobFile, machine: str) -> Json:
    if "disk_size" not in spec.resources:
        return {}
    if _disk_size(spec) > LARGEST_DISK:
        raise spec.resources["disk_size"].error(f"Vertex AI takes a disk of at most {LARGEST_DISK} GB.")
    kind = "hyperdisk-balanced" if machine.startswith(HYPERDISK) else "pd-ssd"
    return {"diskSpec": {"bootDiskType": kind, "bootDiskSizeGb": max(SMALLEST_DISK, _disk_size(spec))}}


def _machine_name(spec: JobFile) -> str | None:
    item = spec.item("vertex", "machine_type") or spec.resources.get("instance_type")
    return values.clean(item.text()).lower() if item else None


def _machine(spec: JobFile) -> Json:
    name = _machine_name(spec)
    entry, count = google.gpus(spec, name)
    try:
        machine = {"machineType": accelerators.machine(entry, count, spec.cpus, spec.memory, name)}
    except ValueError as error:
        raise BadInput(f"{spec.path}: {error}.") from None
    return {**machine, "acceleratorType": entry.vertex, "acceleratorCount": count} if entry else machine


def _machine_of_pool(spec: JobFile, given: Json) -> Json:
    """gcloud lets an impossible pair through, and the job then fails in the queue."""
    name = str(given.get("machineType", "")).lower()
    entry, count = accelerators.built_into(name)
    kind = str(given.get("acceleratorType") or (entry.vertex if entry else ""))
    if not kind or kind.upper().startswith(("TPU", "ACCELERATOR_TYPE")):
        return {}
    count = given.get("acceleratorCount", count)
    try:
        entry = accelerators.named(kind, count)
        machine = accelerators.machine(entry, count, None, None, name)
    except ValueError as error:
        raise BadInput(f"{spec.path}: machineSpec with {kind}: {error}.") from None
    return {"machineType": machine, "acceleratorType": entry.vertex, "acceleratorCount": count}


def _scheduling(spec: JobFile) -> Json:
    spot = spec.option("vertex", "spot", values.boolean)
    if spot is None and "use_spot" in spec.resources:
        spot = spec.resources["use_spot"].parse(values.boolean)
    scheduling = {"strategy": "SPOT"} if spot else {}
    if spot is False and (spec.vertex_spec or {}).get("scheduling", {}).get("strategy") == "SPOT":
        scheduling = {"strategy": "STANDARD"}
    if spec.option("vertex", "flex_start", values.boolean):
        entry, able = google.gpus(spec, _machine_name(spec))[0], [e.name for e in accelerators.TABLE if e.flex_start]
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


def _container(spec: JobFile, name: str, archive: str | None, secrets_file: str | None) -> Json:
    image = spec.option("vertex", "image", values.clean) or spec.image
    local = spec.local_mounts
    lacks = [] if image else ["an image (resources.image_id: docker:IMAGE, or vertex.image)"]
    if not archive and (spec.workdir or local or secret_variables(spec)):
        what = "its workdir" if spec.workdir else "its file_mounts"
        if not (spec.workdir or local):
            what = "its secrets" if spec.secrets else "the key that its nodes share"
            what += " out of sight of the project's viewers"
        lacks.append(f"a bucket to carry {what} (vertex.staging: gs://BUCKET/FOLDER)")
    if lacks:
        raise BadInput(f"to run on Vertex AI, {spec.path} needs {' and '.join(lacks)}.")

    mounts = []
    for mount in spec.mounts:
        if mount.bucket and "://" not in mount.source and not (mount.is_local and mount.copy):
            raise mount.item.error(
                f"only SkyPilot makes and fills the bucket {mount.bucket}, which is to hold {mount.target}. "
                f"Do that with `gcloud storage`, and write {{source: gs://{mount.bucket}, mode: MOUNT}}."
            )
        if not mount.is_local and not mount.source.startswith("gs://"):
            raise mount.item.error(f"Vertex AI mounts only gs:// buckets, so {mount.target} needs a gs:// source.")
        source = str(local.index(mount)) if mount.is_local else in_container(mount.source)
        if source != mount.target.rstrip("/"):
            mounts.append((mount.target, source, mount.copy or mount.is_local))

    python = spec.option("vertex", "python", values.clean)
    variables = {**spec.variables(without=["base_job_dir"]), **activation.variables(spec, python)}
    for setting in ("JOB_DIR", "LOG_DIR", "DONE_MARKER", "SECRET_FILE"):
        if value := variables.get(f"CURATOR_CLUSTER_{setting}"):
            variables[f"CURATOR_CLUSTER_{setting}"] = in_container(values.clean(value))
    if archive:
        variables[UPLOAD] = in_container(archive)
    if secrets_file:
        variables[SECRETS_UPLOAD] = in_container(secrets_file)
    # Vertex AI expands $(NAME), and has refused apostrophes and empty values. Those travel in base64.
    safe = [name for name, value in variables.items() if value and not set(value) & set("$'")][:MAX_VARIABLES]
    boot_spec: BootSpec = {
        "name": name,
        "variables": {name: value for name, value in variables.items() if name not in safe},
        "archive": in_container(archive) if archive else None,
        "secrets_file": in_container(secrets_file) if secrets_file else None,
        "needs": {} if spec.activate else shipping.needs(spec),  # what `activate` brings is not there yet
        "activated": [*activation.wrapper(spec), python or "python3"] if spec.activate else None,
        "mounts": mounts,
    }
    packed = base64.b64encode(json.dumps(boot_spec).encode()).decode()
    if len(packed) > 130_000:  # Linux allows 128 KiB for one variable
        raise BadInput(f"{spec.path}: run, setup and envs are over Vertex AI's limit of about 95 KB: use files.")
    env = [{"name": name, "value": variables[name]} for name in safe]
    boot = (importlib.resources.files("curator_cluster.remote") / "vertex_boot.py").read_text()
    return {
        "imageUri": image,
        "command": [python or "python3", "-c", boot],
        "env": [*env, {"name": "CURATOR_CLUSTER_PACKED", "value": packed}],
    }


def in_container(path: str) -> str:
    return "/gcs/" + path.removeprefix("gs://").rstrip("/") if path.startswith("gs://") else path
