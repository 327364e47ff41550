"""Vertex AI's CustomJobSpec, as `gcloud ai custom-jobs create --config` takes it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from curator_cluster.errors import BadInput
from curator_cluster.jobfile.document import Item, bare
from curator_cluster.jobfile.model import JobFile, Mount, Section
from curator_cluster.settings import values

KEYS = (
    *("workerPoolSpecs", "scheduling", "serviceAccount", "network", "reservedIpRanges", "baseOutputDirectory"),
    *("tensorboard", "enableWebAccess", "enableDashboardAccess", "experiment", "experimentRun", "models"),
    *("persistentResourceId", "pscInterfaceConfig", "protectedArtifactLocationId"),
)
POOL_KEYS = (
    "machineSpec",
    "replicaCount",
    "containerSpec",
    "diskSpec",
    "pythonPackageSpec",
    "nfsMounts",
    "lustreMounts",
)
MACHINE_KEYS = (
    *("machineType", "acceleratorType", "acceleratorCount"),
    *("gpuPartitionSize", "tpuTopology", "reservationAffinity"),
)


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

    given = {key: item for key, item in keys.items() if key != "workerPoolSpecs"}
    given.update({key: pools[0][key] for key in POOL_KEYS[4:] if key in pools[0]})
    for item, spec in zip(listed[1:], specs[1:], strict=True):
        if spec and any(spec.get(key) != first.get(key) for key in ("machineSpec", "containerSpec")):
            given["pools that differ"] = item
    resources = {"instance_type": machine["machineType"]} if "machineType" in machine else {}
    if disk := pools[0].get("diskSpec", nothing).section(["bootDiskType", "bootDiskSizeGb"]).get("bootDiskSizeGb"):
        resources["disk_size"] = disk
    if "acceleratorType" in machine:
        resources["accelerators"] = machine["acceleratorType"]
    given.update({f"resources.{key}": item for key, item in resources.items()})

    envs: dict[str, str] = {}
    for entry in container.get("env", []):
        envs[entry["name"]] = expand(entry["value"], envs)
    words = [expand(word, envs) for word in (*container.get("command", ()), *container.get("args", ()))]
    # On Vertex AI every bucket is under /gcs. Elsewhere, those that the file names have to be mounted.
    buckets = dict.fromkeys(re.findall(r"(?<![\w/])/gcs/([a-z0-9][\w.-]*)", " ".join([*words, *envs.values()])))
    return JobFile(
        path,
        name=path.stem,
        num_nodes=sum(spec["replicaCount"] for spec in specs if spec),
        accelerator=machine["acceleratorType"].text() if "acceleratorType" in machine else None,
        gpus=first.get("machineSpec", {}).get("acceleratorCount", 0),
        image=container.get("imageUri"),
        envs=envs,
        mounts=tuple(Mount(f"/gcs/{name}", f"gs://{name}", False, listed[0]) for name in buckets),
        run=shlex.join(words) if container.get("command") else "",
        resources=resources,
        given=given,
        vertex_spec={**{key: item.plain() for key, item in keys.items()}, "workerPoolSpecs": specs},
    )


def expand(value: str, envs: Mapping[str, str]) -> str:
    """Vertex AI's `$(NAME)` and `$$(NAME)`."""
    return re.sub(r"(\$?)\$\((\w+)\)", lambda m: m[0][1:] if m[1] else envs.get(m[2], m[0]), value)


def _pool_spec(pool: Section, overrides: Mapping[str, str]) -> dict[str, Any]:
    if not pool:
        return {}
    spec = {key: item.plain() for key, item in pool.items()}
    spec["replicaCount"] = (
        pool["replicaCount"].parse(values.whole(0, values.MOST_RANKS)) if "replicaCount" in pool else 1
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
        entries = [entry.section(["name", "value"]) for entry in keys["env"].items()] if "env" in keys else []
        envs = {e["name"].text(): e["value"].text() if "value" in e else "" for e in entries if "name" in e}
        envs.update({name: value.replace("$(", "$$(") for name, value in overrides.items()})
        spec["containerSpec"] = container | (
            {"env": [{"name": n, "value": v} for n, v in envs.items()]} if envs else {}
        )
    return spec
