"""SkyPilot's task YAML."""

from __future__ import annotations

import math
import re
import string
from collections.abc import Mapping
from pathlib import Path

from curator_cluster.jobdir.job import absolute
from curator_cluster.jobfile import resources
from curator_cluster.jobfile.document import Item
from curator_cluster.jobfile.model import EVERYWHERE, JobFile, Mount, Section
from curator_cluster.settings import values

# Those of SkyPilot 0.14. The ones that we do not read go to SkyPilot as they are.
KEYS = (
    *EVERYWHERE,
    *("resources", "file_mounts", "config", "volumes", "volume_mounts", "service", "pool", "event_callback"),
    *("managed_secrets", "api_server_access", "job", "inputs", "outputs"),
)
MOUNT_KEYS = ("source", "mode", "name", "store", "persistent", "type", "config")
GIT_WORKDIR = "a workdir from git"
STORED_SECRET = re.compile(r"secrets:(?:(?:personal|workspace|global)\.)?(.*)")  # one that SkyPilot's server holds


def read(path: Path, keys: Section, environ: Mapping[str, str], overrides: Mapping[str, str]) -> JobFile:
    nothing = Item(str(path), 1, "", None)
    written = resources.section(keys.get("resources", nothing))
    chosen = resources.first_choice(written)
    choices = resources.accelerators(chosen.get("accelerators"))
    accelerator, count = choices[0] if choices else (None, 0)

    known_secrets, stored = secrets(keys.get("secrets", nothing), environ, overrides)
    envs = variables(keys.get("envs", nothing), environ, overrides)
    envs.update({name: value for name, value in overrides.items() if name not in known_secrets})
    mounts = keys.get("file_mounts", nothing).mapping()

    given = {key: item for key, item in keys.items() if key != "resources"}
    given |= {f"resources.{key}": item for key, item in chosen.items()}
    for key in written.keys() & {*resources.ALTERNATIVES}:
        given[f"the choice in resources.{key} (the first is taken)"] = written[key]
    if len(choices) > 1:
        given["a choice of accelerators (the first is taken)"] = chosen["accelerators"]
    if count % 1:
        given["a share of a GPU (a whole one is taken)"] = chosen["accelerators"]
    for target, item in mounts.items():
        given |= {f"file_mounts.{target}.{k}": v for k, v in _mount_keys(item).items() if k not in ("source", "mode")}
    workdir = keys.get("workdir")
    if workdir and isinstance(workdir.value, dict):
        given[GIT_WORKDIR], workdir = workdir, None
    return JobFile(
        path,
        name=values.clean(keys.get("name", nothing).text()) or path.stem,
        num_nodes=keys["num_nodes"].parse(values.whole(1, values.MAX_RANKS)) if "num_nodes" in keys else None,
        accelerator=accelerator,
        gpus=math.ceil(count),
        cpus=chosen["cpus"].parse(resources.cpus) if "cpus" in chosen else None,
        memory=chosen["memory"].parse(resources.memory) if "memory" in chosen else None,
        image=resources.docker_image(chosen.get("image_id")),
        workdir=local_path(path, workdir, _expand(workdir.text(), envs)) if workdir else None,
        envs=envs,
        secrets=known_secrets,
        stored_secrets=stored,
        mounts=tuple(_mount(path, target, item, envs) for target, item in mounts.items()),
        setup=keys.get("setup", nothing).text(),
        run=keys.get("run", nothing).text(),
        resources=chosen,
        given=given,
        task=keys,
    )


def variables(section: Item, environ: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    """A name with no value takes the submitter's."""
    found = {}
    for name, item in section.mapping().items():
        if (value := _value(name, item, environ, overrides)) is None:
            raise item.lacks_value(name)
        found[name] = value
    return found


def secrets(
    section: Item, environ: Mapping[str, str], overrides: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, Item]]:
    """The values that are known here; and those that SkyPilot is to look up, each as the key that asks it to."""
    if isinstance(section.value, list):
        items = {values.clean(item.text()): Item(item.file, item.line, item.path, None) for item in section.value}
    else:
        items = section.mapping()
    known, stored = {}, {}
    for key, item in items.items():
        reference = STORED_SECRET.fullmatch(key)
        name = reference[1] if reference else key
        if (value := _value(name, item, environ, overrides)) is not None:
            known[name] = value
        if value is None or (reference and item.value is None and name not in overrides):
            stored[name] = Item(item.file, item.line, item.path, key)
    return known, stored


def _value(name: str, item: Item, environ: Mapping[str, str], overrides: Mapping[str, str]) -> str | None:
    if not values.is_variable_name(name):
        raise item.error(f"{name!r} cannot be a variable's name: use letters, digits and _.")
    return overrides.get(name, environ.get(name) if item.value is None else item.text())


def local_path(file: Path, item: Item, typed: str) -> Path:
    """Relative to the current directory, as in SkyPilot; failing that, to the file."""
    typed = values.clean(typed)
    for path in (absolute(typed), absolute(str(file.parent / typed))):
        if path.exists() and (path.is_dir() or not item.path.endswith("workdir")):
            return path
    raise item.error(f"{item.path}: there is no {'folder ' if item.path.endswith('workdir') else ''}{absolute(typed)}.")


def _mount_keys(item: Item) -> Section:
    return item.section(MOUNT_KEYS) if isinstance(item.value, dict) else {"source": item}


def _mount(file: Path, target: str, item: Item, envs: Mapping[str, str]) -> Mount:
    keys = _mount_keys(item)
    source = keys.get("source")
    typed = _expand(source.text(), envs).strip() if source and not isinstance(source.value, list) else ""
    if typed and "://" not in typed:
        typed = str(local_path(file, item, typed))
    mode = values.clean(keys["mode"].text()).upper() if "mode" in keys else ""
    bucket = values.clean(_expand(keys["name"].text(), envs)) if "name" in keys else ""
    return Mount(_expand(target, envs), typed, mode == "COPY" or not isinstance(item.value, dict), item, bucket)


def _expand(typed: str, envs: Mapping[str, str]) -> str:
    return string.Template(typed).safe_substitute(envs)
