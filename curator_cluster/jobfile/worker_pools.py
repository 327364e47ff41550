"""Vertex AI's CustomJobSpec, as `gcloud ai custom-jobs create --config` takes it, or a whole CustomJob."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from curator_cluster.errors import BadInput
from curator_cluster.jobfile.document import Item, bare
from curator_cluster.jobfile.model import JobFile, Mount, Section
from curator_cluster.settings import values

SPEC_KEYS = (
    *("workerPoolSpecs", "scheduling", "serviceAccount", "network", "reservedIpRanges", "baseOutputDirectory"),
    *("tensorboard", "enableWebAccess", "enableDashboardAccess", "experiment", "experimentRun", "models"),
    *("persistentResourceId", "pscInterfaceConfig", "protectedArtifactLocationId"),
)
OUTPUT_KEYS = (  # those that `gcloud ai custom-jobs describe` adds
    *("state", "error", "createTime", "startTime", "endTime", "updateTime"),
    *("webAccessUris", "satisfiesPzs", "satisfiesPzi"),
)
KEYS = (*SPEC_KEYS, "name", "displayName", "labels", "encryptionSpec", *OUTPUT_KEYS)
POOL_KEYS = (
    "machineSpec",
    "replicaCount",
    "containerSpec",
    "diskSpec",
    "pythonPackageSpec",
    "nfsMounts",
    "lustreMounts",
)
DISK_KEYS = ("bootDiskType", "bootDiskSizeGb")
MACHINE_KEYS = (
    *("machineType", "acceleratorType", "acceleratorCount"),
    *("gpuPartitionSize", "tpuTopology", "reservationAffinity"),
)
SCHEDULING_KEYS = ("timeout", "restartJobOnWorkerRestart", "strategy", "disableRetries", "maxWaitDuration")


def unwrapped(root: Item) -> Item:
    """A CustomJob, with the keys of its `jobSpec` beside its own."""
    keys: Section = {}
    for key, item in root.mapping().items():
        for name, inner in (item.mapping() if bare(key) == "jobspec" else {key: item}).items():
            if name in keys:
                raise inner.twice(keys[name])
            keys[name] = inner
    return dataclasses.replace(root, value=keys)


def fits(root: Item) -> bool:
    return any(bare(key) == "workerpoolspecs" for key in root.mapping())


def read(path: Path, keys: Section, environ: Mapping[str, str], overrides: Mapping[str, str]) -> JobFile:
    nothing = Item(str(path), 1, "", None)
    listed = keys.get("workerPoolSpecs", nothing).items()  # Google's own pages write one pool as a mapping
    pools = [item.section(POOL_KEYS) for item in listed]
    if not pools or not pools[0]:
        raise BadInput(f"{path}: workerPoolSpecs needs a first pool, with a machineSpec and a containerSpec.")
    specs = [_pool_spec(pool, overrides) for pool in pools]
    first = specs[0]
    machine = pools[0].get("machineSpec", nothing).section(MACHINE_KEYS)
    container = first.get("containerSpec", {})

    names = [values.clean(keys[key].text()) for key in ("name", "displayName") if key in keys]
    given = {key: item for key, item in keys.items() if key not in ("workerPoolSpecs", "displayName", "labels")}
    scheduling = given.pop("scheduling", nothing).section(SCHEDULING_KEYS)
    given |= {f"scheduling.{key}": item for key, item in scheduling.items()}
    for pool in pools:
        given |= _beyond_resources(pool, nothing)
    for item, spec in zip(listed[1:], specs[1:], strict=True):
        if spec and any(spec.get(key) != first.get(key) for key in ("machineSpec", "containerSpec")):
            given["pools that differ"] = item
        if spec and spec.get("diskSpec") != first.get("diskSpec"):
            given["a diskSpec that differs from the first pool's"] = item
    resources = {"instance_type": machine["machineType"]} if "machineType" in machine else {}
    if "labels" in keys:
        resources["labels"] = keys["labels"]
    if "imageUri" in container:
        resources["image_id"] = dataclasses.replace(pools[0]["containerSpec"], value=f"docker:{container['imageUri']}")
    if disk := pools[0].get("diskSpec", nothing).section(DISK_KEYS).get("bootDiskSizeGb"):
        resources["disk_size"] = disk
    kind = machine["acceleratorType"].text() if "acceleratorType" in machine else ""
    kind = "" if kind.upper().endswith("UNSPECIFIED") else kind
    if gpus := first.get("machineSpec", {}).get("acceleratorCount", 1 if kind else 0):
        resources["accelerators"] = machine.get("acceleratorType") or machine["acceleratorCount"]
    given.update({f"resources.{key}": item for key, item in resources.items()})

    envs: dict[str, str] = {}
    for entry in container.get("env", []):
        envs[entry["name"]] = expand(entry["value"], envs)
    argv = [expand(word, envs) for word in (*container.get("command", ()), *container.get("args", ()))]
    # On Vertex AI every bucket is under /gcs. Elsewhere, those that the file names have to be mounted.
    buckets = dict.fromkeys(re.findall(r"(?<![\w/])/gcs/([a-z0-9][\w.-]*)", " ".join([*argv, *envs.values()])))
    if buckets:
        given["file_mounts"] = listed[0]
    spec = {key: item.plain() for key, item in keys.items() if key in SPEC_KEYS} | {"workerPoolSpecs": specs}
    if scheduling:
        spec["scheduling"] = {key: item.plain() for key, item in scheduling.items()}
    return JobFile(
        path,
        name=next((name for name in names if name and not name.startswith("projects/")), path.stem),
        num_nodes=sum(spec["replicaCount"] for spec in specs if spec),
        accelerator=kind or None,
        gpus=gpus,
        image=container.get("imageUri"),
        envs=envs,
        mounts=tuple(Mount(f"/gcs/{name}", f"gs://{name}", False, listed[0]) for name in buckets),
        run=shlex.join(argv) if container.get("command") else "",
        resources=resources,
        given=given,
        vertex_spec=spec,
    )


def _beyond_resources(pool: Section, nothing: Item) -> Section:
    """What a pool asks for that a task has no key for."""
    machine, disk = pool.get("machineSpec", nothing).section(MACHINE_KEYS), pool.get("diskSpec", nothing)
    keys = {**pool, **machine, **disk.section(DISK_KEYS)}
    return {key: keys[key] for key in (*POOL_KEYS[4:], *MACHINE_KEYS[3:], "bootDiskType") if key in keys}


def expand(value: str, envs: Mapping[str, str]) -> str:
    """Vertex AI's `$(NAME)` and `$$(NAME)`."""
    return re.sub(r"(\$?)\$\((\w+)\)", lambda m: m[0][1:] if m[1] else envs.get(m[2], m[0]), value)


def _pool_spec(pool: Section, overrides: Mapping[str, str]) -> dict[str, Any]:
    if not pool:
        return {}
    spec = {key: item.plain() for key, item in pool.items()}
    spec["replicaCount"] = (
        pool["replicaCount"].parse(values.whole(0, values.MAX_RANKS)) if "replicaCount" in pool else 1
    )
    if "machineSpec" in pool:
        machine = pool["machineSpec"].section(MACHINE_KEYS)
        spec["machineSpec"] = {key: item.plain() for key, item in machine.items()}
        if "acceleratorCount" in machine:
            spec["machineSpec"]["acceleratorCount"] = machine["acceleratorCount"].parse(values.whole(0, 1024))
    if "containerSpec" in pool:
        keys = pool["containerSpec"].section(["imageUri", "command", "args", "env"])
        container: dict[str, Any] = {"imageUri": keys["imageUri"].text().strip()} if "imageUri" in keys else {}
        container.update(
            {key: [word.text() for word in keys[key].items()] for key in ("command", "args") if key in keys}
        )
        spec["containerSpec"] = container | _env(keys, overrides)
    if "pythonPackageSpec" in pool:
        keys = pool["pythonPackageSpec"].section(["executorImageUri", "packageUris", "pythonModule", "args", "env"])
        lists = {key: [word.text() for word in keys[key].items()] for key in ("packageUris", "args") if key in keys}
        spec["pythonPackageSpec"] = {key: item.plain() for key, item in keys.items()} | lists | _env(keys, overrides)
    return spec


def _env(keys: Section, overrides: Mapping[str, str]) -> dict[str, Any]:
    entries = [entry.section(["name", "value"]) for entry in keys["env"].items()] if "env" in keys else []
    envs = {e["name"].text(): e["value"].text() if "value" in e else "" for e in entries if "name" in e}
    envs.update({name: value.replace("$(", "$$(") for name, value in overrides.items()})
    return {"env": [{"name": name, "value": value} for name, value in envs.items()]} if envs else {}
