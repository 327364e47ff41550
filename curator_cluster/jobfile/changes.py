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

# Under these, a key is the user's own name, in which letter case and dots count.
OWN_NAMES = ("envs", "secrets", "filemounts", "labels", "env")
# Their values are text whatever they look like: `[ -f x ]` is a command, `[rack1|rack2]` a constraint, and no list.
ALWAYS_TEXT = ("name", "run", "setup", "activate", "workdir", "command", *document.FEATURE_KEYS)


def from_python(content: object, source: str, path: str = "", depth: int = 0) -> Item:
    place = Item(source, 0, path, None)
    if depth > DEEPEST:
        raise place.error(f"this is nested deeper than the limit of {DEEPEST} levels.")
    match content:
        case Mapping():
            items: dict[str, Item] = {}
            for key, value in content.items():
                name = from_python(key, source, path).text()
                item = from_python(value, source, f"{path}.{name}".lstrip("."), depth + 1)
                if items.setdefault(name, item) is not item:
                    raise item.twice(items[name])
            return dataclasses.replace(place, value=items)
        case list() | tuple() | range():
            return dataclasses.replace(place, value=[from_python(one, source, path, depth + 1) for one in content])
        case None | bool():
            return place.holding(str(content).lower(), "null" if content is None else "bool")
        case numbers.Real():
            return place.holding(str(content), "int" if isinstance(content, numbers.Integral) else "float")
        case datetime.timedelta():
            return place.holding(f"{content.total_seconds():.0f}s", "str")
        case str() | os.PathLike():
            return place.holding(os.fsdecode(content), "str")
    raise place.error(f"{path} cannot be a {type(content).__name__}: use text, a number, a list or a mapping.")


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
    return with_key(root, parts, _value(typed, ".".join(parts), is_text))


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


def with_key(section: Item, parts: Sequence[str], value: Item, *, has_own_names: bool = False) -> Item:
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
        entries[int(key)] = with_key(entries[int(key)], rest, value)
        return dataclasses.replace(section, value=entries)
    if isinstance(section.value, str) and section.value:
        raise value.error(f"{section.path} holds one value, so it has no key {key}.")
    keys = dict(section.value) if isinstance(section.value, dict) else {}
    name = key if has_own_names else next((name for name in keys if bare(name) == bare(key)), key)
    missing = Item(value.file, 0, f"{section.path}.{name}".lstrip("."), None)
    keys[name] = with_key(keys.get(name, missing), rest, value, has_own_names=bare(key) in OWN_NAMES)
    return dataclasses.replace(section, value=keys)
