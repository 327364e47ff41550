"""Keys that come from no file: a mapping in Python, and `--set KEY=VALUE`. They get the same checks."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import numbers
import os
from collections.abc import Mapping, Sequence

import yaml

from curator_cluster.errors import BadInput
from curator_cluster.jobfile import document
from curator_cluster.jobfile.document import DEEPEST, YAML_TAG, Item, bare
from curator_cluster.settings import values

NOWHERE = yaml.Mark("", 0, -1, 0, None, 0)  # line 0, as an Item counts
# Under these, a key is the user's own name, in which letter case and dots count.
OWN_NAMES = ("envs", "secrets", "filemounts", "labels", "env")
# Their values are text whatever they look like: `[ -f x ]` is a command, `[rack1|rack2]` a constraint, and no list.
ALWAYS_TEXT = ("name", "run", "setup", "activate", "workdir", "command", *document.FEATURE_KEYS)


def from_python(content: object, source: str, path: str = "") -> Item:
    return document.from_node(_node(content, Item(source, 0, path, None), 0), source, path)


def _node(value: object, place: Item, depth: int) -> yaml.Node:
    def under(key: object) -> Item:
        return dataclasses.replace(place, path=f"{place.path}.{key}".lstrip("."))

    if depth > DEEPEST:
        raise place.error(f"this is nested deeper than the limit of {DEEPEST} levels.")
    if isinstance(value, Mapping):
        pairs = [(_node(key, place, depth + 1), _node(item, under(key), depth + 1)) for key, item in value.items()]
        return yaml.MappingNode(YAML_TAG + "map", pairs, NOWHERE)
    if isinstance(value, list | tuple | range):
        return yaml.SequenceNode(YAML_TAG + "seq", [_node(item, place, depth + 1) for item in value], NOWHERE)
    if value is None or isinstance(value, bool):
        tag, typed = "null" if value is None else "bool", str(value).lower()
    elif isinstance(value, numbers.Real):
        tag, typed = "int" if isinstance(value, numbers.Integral) else "float", str(value)
    elif isinstance(value, datetime.timedelta):
        tag, typed = "str", f"{value.total_seconds():.0f}s"
    elif isinstance(value, str | os.PathLike):
        tag, typed = "str", os.fsdecode(value)
    else:
        raise place.error(f"{place.path} cannot be a {type(value).__name__}: use text, a number, a list or a mapping.")
    return yaml.ScalarNode(YAML_TAG + tag, typed, NOWHERE)


def apply(root: Item, entry: str) -> Item:
    """`root` with one key set, as in `slurm.time=2h`. The sections on the way are made if they are missing."""
    key, equals, typed = entry.partition("=")
    parts = values.clean(key).split(".")
    own = next((index for index, part in enumerate(parts[:-1]) if bare(part) in OWN_NAMES), None)
    if own is not None:
        parts[own + 1 :] = [".".join(parts[own + 1 :])]
    if not equals or not all(parts) or len(parts) > DEEPEST:
        raise BadInput(f"--set {entry[:40]!r} is not valid: use KEY=VALUE, as in slurm.time=2h.")
    is_text = bare(parts[-1]) in ALWAYS_TEXT if own is None else bare(parts[own]) != "filemounts"
    return _with(root, parts, _value(typed, ".".join(parts), is_text), has_own_names=False)


def _value(typed: str, path: str, is_text: bool) -> Item:
    """Text stays as it was typed. `[a, b]` and `{a: b}` are a list and a mapping, as in the file."""
    as_text = from_python(typed, "--set", path)
    if is_text:
        return as_text
    if typed.lstrip().startswith(("[", "{")):
        with contextlib.suppress(BadInput):
            return _moved(document.load(typed, "--set"), path)
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, typed, (True, False)).removeprefix(YAML_TAG)
    return dataclasses.replace(as_text, tag=tag, value=None if tag == "null" else typed)


def _moved(item: Item, path: str) -> Item:
    value = item.value
    if isinstance(value, dict):
        value = {key: _moved(inner, f"{path}.{key}") for key, inner in value.items()}
    elif isinstance(value, list):
        value = [_moved(inner, path) for inner in value]
    return dataclasses.replace(item, line=0, path=path, value=value)


def _with(section: Item, parts: Sequence[str], value: Item, *, has_own_names: bool) -> Item:
    if not parts:
        return value
    key, rest = parts[0], parts[1:]
    if isinstance(section.value, list):
        names = [entry.value.get("name") if isinstance(entry.value, dict) else None for entry in section.value]
        key = next((str(index) for index, name in enumerate(names) if name and name.value == key), key)
        if not key.isdecimal() or int(key) >= len(section.value):
            raise value.error(
                f"{section.path} is a list in {section.file}: set it whole, as in [a, b], or name an entry by its "
                "number from 0, or a stage by its name."
            )
        entries = list(section.value)
        entries[int(key)] = _with(entries[int(key)], rest, value, has_own_names=False)
        return dataclasses.replace(section, value=entries)
    if isinstance(section.value, str) and section.value:
        raise value.error(f"{section.path} holds one value, so it has no key {key}.")
    keys = dict(section.value) if isinstance(section.value, dict) else {}
    name = key if has_own_names else next((name for name in keys if bare(name) == bare(key)), key)
    missing = Item(value.file, 0, f"{section.path}.{name}".lstrip("."), None)
    keys[name] = _with(keys.get(name, missing), rest, value, has_own_names=bare(key) in OWN_NAMES)
    return dataclasses.replace(section, value=keys)
