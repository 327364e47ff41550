"""SkyPilot's task YAML."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping
from pathlib import Path

from curator_cluster.jobdir.job import absolute
from curator_cluster.jobfile.document import Item
from curator_cluster.jobfile.model import EVERYWHERE, Amount, JobFile, Mount, Section
from curator_cluster.settings import values

# Those of SkyPilot 0.14. The ones that we do not read go to SkyPilot as they are.
KEYS = (
    *EVERYWHERE,
    *("resources", "file_mounts", "config", "volumes", "volume_mounts", "service", "pool", "event_callback"),
    *("managed_secrets", "api_server_access", "inputs", "outputs"),
)
RESOURCE_KEYS = (
    *("accelerators", "cpus", "memory", "image_id", "instance_type", "use_spot", "disk_size", "labels"),
    *("infra", "cloud", "region", "zone", "any_of", "ordered", "ports", "autostop", "job_recovery", "volumes"),
    *("disk_tier", "network_tier", "local_disk", "ephemeral_storage", "accelerator_args", "max_hourly_cost"),
    *("priority", "priority_class"),
)
MOUNT_KEYS = ("source", "mode", "name", "store", "persistent", "type", "config")


def read(path: Path, keys: Section, environ: Mapping[str, str], overrides: Mapping[str, str]) -> JobFile:
    nothing = Item(str(path), 1, "", None)
    resources = keys.get("resources", nothing).section(RESOURCE_KEYS)
    given = {key: item for key, item in keys.items() if key != "resources"}
    given.update({f"resources.{key}": item for key, item in resources.items()})
    task = {key: item.plain() for key, item in keys.items()}
    if resources:
        task["resources"] = {key: item.plain() for key, item in resources.items()}
    for alternatives in ("any_of", "ordered"):  # a platform that cannot choose takes the first
        for first in resources.get(alternatives, nothing).items()[:1]:
            resources = {**resources, **first.section(RESOURCE_KEYS)}

    secrets = variables(keys.get("secrets", nothing), environ, overrides)
    envs = variables(keys.get("envs", nothing), environ, overrides)
    envs.update({name: value for name, value in overrides.items() if name not in secrets})
    accelerator, gpus, choices = _accelerators(resources.get("accelerators", nothing))
    if choices:
        given["a choice of accelerators (the first is taken)"] = resources["accelerators"]
    workdir = keys.get("workdir")
    if workdir and isinstance(workdir.value, dict):
        given["a workdir from git"], workdir = workdir, None
    image = resources.get("image_id", nothing)
    docker = isinstance(image.value, str) and values.clean(image.value).lower().startswith("docker:")
    return JobFile(
        path,
        name=values.clean(keys.get("name", nothing).text()) or path.stem,
        num_nodes=keys["num_nodes"].parse(values.whole(1, values.MOST_RANKS)) if "num_nodes" in keys else None,
        accelerator=accelerator,
        gpus=gpus,
        cpus=resources["cpus"].parse(cpus) if "cpus" in resources else None,
        memory=resources["memory"].parse(memory) if "memory" in resources else None,
        image=values.clean(image.text())[len("docker:") :].removeprefix("//") if docker else None,
        workdir=local_path(path, workdir, _expand(workdir.text(), envs)) if workdir else None,
        envs=envs,
        secrets=secrets,
        mounts=tuple(_mount(path, *entry, envs) for entry in keys.get("file_mounts", nothing).mapping().items()),
        setup=keys.get("setup", nothing).text(),
        run=keys.get("run", nothing).text(),
        resources=resources,
        given=given,
        task=task,
    )


def variables(section: Item, environ: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    """A name with no value takes the submitter's."""
    if section.path == "secrets" and isinstance(section.value, list):
        items = {item.text(): Item(item.file, item.line, item.path, None) for item in section.value}
    else:
        items = section.mapping()
    found = {}
    for name, item in items.items():
        if not values.is_variable_name(name):
            raise item.error(f"{name!r} cannot be a variable's name: use letters, digits and _.")
        if item.value is None and name not in overrides and name not in environ:
            raise item.error(f'{name} has no value: export it, pass --env {name}=VALUE, or write "" for empty.')
        found[name] = overrides.get(name, environ.get(name, "") if item.value is None else item.text())
    return found


def local_path(file: Path, item: Item, typed: str) -> Path:
    """Relative to the current directory, as in SkyPilot; failing that, to the file."""
    typed = values.clean(typed)
    for path in (absolute(typed), absolute(str(file.parent / typed))):
        if path.exists() and (path.is_dir() or not item.path.endswith("workdir")):
            return path
    raise item.error(f"{item.path}: there is no {'folder ' if item.path.endswith('workdir') else ''}{absolute(typed)}.")


def cpus(typed: str) -> Amount:
    found = re.fullmatch(r"(\d{1,5}(?:\.\d+)?)\s*(\+?)", values.clean(typed), re.ASCII)
    if not found or not float(found[1]):
        raise ValueError("use a number of CPUs, such as 16 or 16+")
    return Amount(float(found[1]), bool(found[2]))


def memory(typed: str) -> Amount:
    """A bare number is GiB. SkyPilot and Slurm both take GB for 2^30 bytes."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*(?:([mgt])i?b?)?\s*(\+?)", values.clean(typed).lower(), re.ASCII)
    if not found:
        raise ValueError("use a size, such as 64 (GiB), 64+ or 512MB")
    return Amount(float(found[1]) * 1024 ** ("mgt".index(found[2] or "g") - 1), bool(found[3]))


def _accelerators(item: Item) -> tuple[str | None, int, bool]:
    """`V100`, `V100:2`, `{V100: 2}`, or a list or set of such: the first, and whether there were more."""
    if isinstance(item.value, dict):
        choices = [f"{name}:{count.text()}" if count.value else name for name, count in item.value.items()]
    else:
        choices = [choice.text() for choice in item.items()]
    if not choices:
        return None, 0, False
    name, _, count = values.clean(choices[0]).partition(":")
    return name.strip(), item.parse(values.whole(0, 1024), count or "1"), len(choices) > 1


def _mount(file: Path, target: str, item: Item, envs: Mapping[str, str]) -> Mount:
    keys = item.section(MOUNT_KEYS) if isinstance(item.value, dict) else {"source": item}
    source = keys.get("source")
    typed = _expand(source.text(), envs).strip() if source and not isinstance(source.value, list) else ""
    if typed and "://" not in typed:
        typed = str(local_path(file, item, typed))
    mode = values.clean(keys["mode"].text()).upper() if "mode" in keys else ""
    return Mount(_expand(target, envs), typed, mode == "COPY" or not isinstance(item.value, dict), item)


def _expand(typed: str, envs: Mapping[str, str]) -> str:
    return string.Template(typed).safe_substitute(envs)
