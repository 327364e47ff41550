"""Our own sections of a job file: `cluster`, and one for each platform."""

from __future__ import annotations

import dataclasses
import functools

from curator_cluster import settings
from curator_cluster.jobfile import task
from curator_cluster.jobfile.document import Item
from curator_cluster.jobfile.model import JobFile
from curator_cluster.settings import values

SBATCH_KEYS = ("partition", "account", "qos", "constraint", "reservation", "nodelist", "exclude", "gres")
PLATFORM_KEYS = {
    "slurm": (
        *SBATCH_KEYS,
        *("time", "gpus", "gpu_type", "cpus", "memory", "options"),
        *("container", "image", "mounts", "python", "warn_before", "requeue"),
    ),
    "ssh": (
        *("hosts", "hosts_file", "user", "key", "port", "jump", "config", "options"),
        *("python", "directory", "control_port", "network"),
    ),
    "vertex": (
        *("project", "regions", "image", "machine_type", "staging", "service_account", "network"),
        *("spot", "flex_start", "timeout", "queue_timeout", "python", "endpoint"),
    ),
    "skypilot": ("python",),
}
ELSEWHERE = {"command": "run", "setup": "setup", "env": "envs", "workdir": "workdir"}


def with_cluster(job: JobFile, section: Item | None) -> JobFile:
    cluster = {}
    items = section.section(settings.SETTINGS) if section else {}
    for name, item in items.items():
        if name in ELSEWHERE:
            job = _moved_up(job, name, item)
        else:
            cluster[name] = _as_text(name, item)
            item.parse(functools.partial(settings.parse, name), cluster[name])
    if "mode" in cluster:
        mode, why = str(settings.parse("mode", cluster.pop("mode"))), "cluster.mode"
    elif "rank_map" in cluster:
        mode, why = "per-gpu", "the file has cluster.rank_map"
    elif section:
        mode, why = "dask", "the file has a cluster section"
    else:
        mode, why = "per-node", "the file has no cluster section, so `run` runs on every node with no Dask"
    job = dataclasses.replace(job, cluster=cluster, cluster_items=items, mode=mode, mode_why=why)
    if "rank_map" in cluster and mode != "per-gpu":
        raise items["rank_map"].error("cluster.rank_map needs `mode: per-gpu`.")
    for name in ("min_nodes", "max_nodes", "release_idle"):
        if name in cluster and not (job.engine and job.engine.can_resize):
            raise items[name].error(f"cluster.{name} needs `mode: dask`.")
    return dataclasses.replace(job, is_plain_task=not section)


def check_engines(job: JobFile) -> None:
    """Refuse a setting that only the other engine has. The file may still hold it for the stages of that engine."""
    wholes = [stage.whole for stage in job.stages] or [job]
    engines = [whole.engine for whole in wholes if whole.engine]
    for whole in wholes:
        for name, value in whole.cluster.items():
            item, is_inherited = whole.cluster_items[name], whole is not job and job.cluster.get(name) == value
            if name == "engine" and whole.own_settings.engine != "dask" and not (whole.engine or is_inherited):
                raise item.error(f"cluster.engine needs a cluster, which {whole.mode} mode lacks: remove one of them.")
            is_for_others = is_inherited and any(name not in engine.lacks for engine in engines)
            if whole.engine and name in whole.engine.lacks and (name == "script_path" or not is_for_others):
                raise item.error(whole.engine.refusal(name, f"cluster.{name}"))


def _moved_up(job: JobFile, name: str, item: Item) -> JobFile:
    """Four settings have a top-level key of their own, which means the same."""
    key = ELSEWHERE[name]
    if getattr(job, key):
        raise item.error(f"cluster.{name} and the top-level `{key}` say the same thing: keep one.")
    if name == "env":
        return dataclasses.replace(job, envs=task.variables(item, {}, {}))
    if name == "workdir":
        return dataclasses.replace(job, workdir=task.local_path(job.path, item, item.text()))
    return dataclasses.replace(job, **{key: item.text()})  # type: ignore[arg-type]


def _as_text(name: str, item: Item) -> str:
    """A list or a mapping, in the spelling that the setting's flag takes."""
    if name == "rank_map" and isinstance(item.value, dict):
        return "".join(seed.text() for seed in item.section(["seed"]).values())
    if name == "rank_map" and isinstance(item.value, list):
        return f"[{','.join(entry.text() for entry in item.value)}]"
    if name == "resources" and isinstance(item.value, dict):
        return ",".join(f"{resource}={amount.text()}" for resource, amount in item.value.items())
    if name == "ports" and isinstance(item.value, list):
        return "-".join(entry.text() for entry in item.value)
    if (settings.SETTINGS[name].is_list or name == "interface") and isinstance(item.value, list):
        return "".join(f"{values.clean(entry.text())}\n" for entry in item.value)
    return item.text()
