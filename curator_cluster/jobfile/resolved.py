"""A job file as it was resolved, for the record: whole paths, the values of all variables, and no secrets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from curator_cluster.jobdir.job import absolute
from curator_cluster.jobfile import changes, task
from curator_cluster.jobfile.document import YAML_TAG, Item, bare
from curator_cluster.jobfile.model import JobFile
from curator_cluster.provenance.redaction import Redactor
from curator_cluster.settings import values

PATHS = (("ssh", "key"), ("ssh", "config"), ("ssh", "hosts_file"), ("slurm", "image"))
OF_VARIABLES = ("envs", "env")


def of(spec: JobFile, workdir: Path | None) -> Item:
    """`workdir` is where the job runs, if that is on this file system."""
    assert spec.document
    root = _set(spec.document, ["name"], spec.name) if not spec.vertex_spec else spec.document
    for key, item in spec.sections.get("vertex", {}).items():  # with those of --project and --region
        root = changes.with_key(root, ["vertex", key], item)
    if spec.vertex_spec:
        return _set(root, ["workerPoolSpecs"], spec.vertex_spec["workerPoolSpecs"])
    root = _with_paths(_with_variables(root, spec, all_of_them=True), spec)
    if workdir and not spec.workdir:
        root = _set(root, ["workdir"], workdir)
    for name in secrets.value if (secrets := _at(root, "secrets")) and isinstance(secrets.value, dict) else ():
        root = _set(root, ["secrets", name], None)
    if spec.stages and (listed := _at(root, "stages")):
        entries = [
            _with_paths(_with_variables(stage.item, stage.whole, all_of_them=False), stage.whole)
            for stage in spec.stages
        ]
        root = changes.with_key(root, ["stages"], dataclasses.replace(listed, value=entries))
    return root


def _set(root: Item, keys: list[str], value: object) -> Item:
    return changes.with_key(root, keys, changes.from_python(value, root.file, ".".join(keys)))


def _at(item: Item | None, *keys: str) -> Item | None:
    for key in keys:
        inner = item.value if item and isinstance(item.value, dict) else {}
        item = next((one for name, one in inner.items() if bare(name) == bare(key)), None)
    return item


def _with_variables(keys: Item, whole: JobFile, *, all_of_them: bool) -> Item:
    place = ["cluster", "env"] if _at(keys, "cluster", "env") else ["envs"]
    written = _at(keys, *place)
    for name, value in whole.envs.items():
        if all_of_them or (written and name in written.mapping()):
            keys = _set(keys, [*place, name], value)
    return keys


def _with_paths(keys: Item, whole: JobFile) -> Item:
    """One with a variable stays as it is, so that --env still moves it."""

    def is_fixed(item: Item | None) -> bool:
        return bool(item and isinstance(item.value, str) and item.value and "$" not in item.value)

    for place in (["workdir"], ["cluster", "workdir"]):
        keys = _set(keys, place, whole.workdir) if is_fixed(_at(keys, *place)) else keys
    for section, key in PATHS:
        if (item := _at(keys, section, key)) and is_fixed(item):
            if key == "hosts_file":
                keys = _set(keys, [section, key], task.local_path(whole.path, item, item.text()))
            elif (path := absolute(values.clean(item.text()))).exists():
                keys = _set(keys, [section, key], path)
    if (mounts := _at(keys, "slurm", "mounts")) and mounts.value:
        keys = _set(keys, ["slurm", "mounts"], list(map(_whole_mount, whole.options("slurm", "mounts", values.names))))
    written, sources = _at(keys, "file_mounts"), {mount.item.path: mount.source for mount in whole.local_mounts}
    for target, item in written.mapping().items() if written else ():
        place = ["file_mounts", target, *["source"] * isinstance(item.value, dict)]
        if item.path in sources and is_fixed(_at(item, *place[2:])):
            keys = _set(keys, place, sources[item.path])
    return keys


def _whole_mount(entry: str) -> str:
    source, colon, rest = entry.partition(":")
    return f"{absolute(source)}{colon}{rest}" if source.startswith(".") else entry


def with_texts(item: Item, change: Callable[[str, str, bool], str], name: str = "", parent: str = "") -> Item:
    """`change` gets each value's key, its text, and whether it is a variable's."""
    if isinstance(item.value, list):
        return dataclasses.replace(item, value=[with_texts(one, change, name, parent) for one in item.value])
    if isinstance(item.value, dict):
        variable = item.value.get("name") if name == "env" else None  # Vertex AI's {name: ..., value: ...}
        keys = {"value": variable.text()} if variable else {}
        inner = {key: with_texts(one, change, keys.get(key, key), name) for key, one in item.value.items()}
        return dataclasses.replace(item, value=inner)
    changed = item.value and change(name, item.value, bare(parent) in OF_VARIABLES)
    return item if changed == item.value else dataclasses.replace(item, value=changed, tag="str")


def masked(root: Item, redactor: Redactor) -> Item:
    def of_variables(name: str, value: str, is_variable: bool) -> str:
        return redactor.of_value(name, value, is_variable=True) if is_variable else value

    def of_the_rest(name: str, value: str, is_variable: bool) -> str:
        is_a_name = bare(name) in ("name", "secrets") and not is_variable
        return value if is_a_name else redactor.of_value(name, value, is_variable=False)

    return with_texts(with_texts(root, of_variables), of_the_rest)  # so a variable's value is known wherever it stands


def as_yaml(root: Item) -> str:
    """Each value keeps the spelling that it was given in."""

    def node(item: Item) -> yaml.Node:
        if isinstance(item.value, dict):
            pairs = [(yaml.ScalarNode(YAML_TAG + "str", key), node(one)) for key, one in item.value.items()]
            return yaml.MappingNode(YAML_TAG + "map", pairs, flow_style=False)
        if isinstance(item.value, list):
            return yaml.SequenceNode(YAML_TAG + "seq", list(map(node, item.value)), flow_style=False)
        if item.value is None:
            return yaml.ScalarNode(YAML_TAG + "null", "null")
        return yaml.ScalarNode(YAML_TAG + item.tag, item.value, style="|" if "\n" in item.value else None)

    return str(yaml.serialize(node(root), Dumper=yaml.SafeDumper, allow_unicode=True, width=10**6))


def by_key(item: Item, path: str = "") -> Iterator[tuple[str, str]]:
    """Each value, with its key as --set takes it."""
    if isinstance(item.value, dict):
        for key, inner in item.value.items():
            is_own_name = bare(path.rpartition(".")[2]) in changes.OWN_NAMES
            yield from by_key(inner, f"{path}.{key if is_own_name else key.strip().lower()}".lstrip("."))
    elif isinstance(item.value, list):
        for index, inner in enumerate(item.value):
            named = _at(inner, "name")
            yield from by_key(inner, f"{path}.{named.text() if named else index}")
    elif item.value is not None:
        yield path, item.value
