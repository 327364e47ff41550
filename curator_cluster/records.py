"""Dataclasses to JSON and back, for whatever crosses a process or a file.

A reader skips the fields that it does not know. For one that is missing or damaged it takes the default,
so that releases can meet. Only a field with no default is demanded.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import types
import typing
from typing import Any, TypeVar

from curator_cluster.files import Json

T = TypeVar("T")
# For `field(default=None, metadata=...)`: the key is not written until it has a value.
OMIT_NONE = {"none": "omit"}


class StringEnum(str, enum.Enum):
    """enum.StrEnum, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str(self.value)


def to_json(record: Any) -> Json:
    content = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if value is not None:
            content[field.name] = _plain(value)
        elif field.metadata != OMIT_NONE:
            content[field.name] = None
    return content


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return value.value
    return to_json(value) if dataclasses.is_dataclass(value) else value


def from_json(kind: type[T], content: object) -> T:
    """Raises ValueError if `content` is not such a record."""
    if not isinstance(content, dict):
        raise ValueError(f"{kind.__name__} must be an object")
    given = {}
    for name, annotation, is_required in _fields(kind):  # type: ignore[arg-type]
        try:
            given[name] = _typed(annotation, content[name])
        except (KeyError, ValueError):
            if is_required:
                raise ValueError(f"{kind.__name__} lacks a valid {name}") from None
    return kind(**given)


def valid_keys(kind: Any, content: Json) -> Json:
    """`content` less the keys whose values are not what the TypedDict `kind` says. Unknown keys stay."""
    annotations, kept = _annotations(kind), {}
    for name, value in content.items():
        with contextlib.suppress(ValueError):
            kept[name] = _typed(annotations.get(name, Any), value)
    return kept


_annotations = functools.cache(typing.get_type_hints)


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any, bool]]:
    annotations = _annotations(kind)
    return [
        (field.name, annotations[field.name], field.default is field.default_factory is dataclasses.MISSING)
        for field in dataclasses.fields(kind)
    ]


def _typed(annotation: Any, value: Any) -> Any:
    if annotation is Any or (isinstance(value, dict) and typing.is_typeddict(annotation)):
        return value
    container, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if container in (types.UnionType, typing.Union):  # X | None
        is_none = value is None or (value == {} and dataclasses.is_dataclass(parts[0]))
        return None if is_none else _typed(parts[0], value)
    if container is dict and isinstance(value, dict):
        return {key: _typed(parts[1], item) for key, item in value.items()}
    if container is list and isinstance(value, list):
        return [_typed(parts[0], item) for item in value]
    if container is tuple and isinstance(value, list):
        return tuple(_typed(part, item) for part, item in zip(parts, value, strict=True))
    if container is None and dataclasses.is_dataclass(annotation):
        return from_json(typing.cast(type, annotation), value)
    if container is None and issubclass(annotation, enum.Enum):
        return annotation(value)
    if type(value) is annotation or (annotation is float and type(value) is int):
        return value
    raise ValueError(f"{value!r} is not a {annotation}")
