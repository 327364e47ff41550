"""Describes a task for its user: its function, the files that it reads, and its arguments in short.

This runs in the scheduler, on the user's objects. So it looks at a bounded number of them, and calls none of
their code, not even `repr`.
"""

from __future__ import annotations

import functools
import itertools
import re
import types
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from curator_cluster import masking, text
from curator_cluster.engines.dask.worker.task_tracker import NO_FILE
from curator_cluster.masking import HIDDEN, SECRET_NAME
from curator_cluster.protocol.work import TaskInfo

MAX_OBJECTS = 400  # of one task
MAX_ITEMS = 20  # of one list or mapping
MAX_UPSTREAM = 30  # tasks in which to look for a file
WIDEST = 4  # a task that has more dependencies, as after a shuffle, has no input of its own
MAX_INPUTS = 10  # Dask reads several small files in one task
MAX_ARGUMENTS = 6
LONGEST_PATH = 1000
LONGEST_TEXT = 20_000  # of an argument, in which to look for a secret

LIBRARIES = {
    *("_operator", "builtins", "functools", "operator", "cytoolz", "tlz", "toolz", "fsspec"),
    *("dask", "dask_cudf", "dask_expr", "distributed", "cudf", "numpy", "pandas", "pyarrow"),
}
FILE_HOLDERS = ("FragmentWrapper",)  # a library's objects in which to look for a path, besides OpenFile
PATH = re.compile(r"(/|\.\.?/|~/|\w+://).+|[^\s]+/[^\s]+|([^/\s]+|.*/.*)\.[A-Za-z]\w{0,9}")


def task(ts: Any, tasks: Mapping[Any, Any]) -> TaskInfo:
    """`ts` is one of the scheduler's `tasks`."""
    spec = ts.run_spec
    info = TaskInfo(key=key_in_short(ts.key), kind=masking.short(ts.prefix.name, 60))
    called = getattr(spec, "func", None)
    parts = list(_parts(spec))
    users = dict.fromkeys(_name(part) for part in parts if _is_users_function(part))
    readers = [name for part in parts if callable(part) and (name := _name(part)).startswith("read_")]
    is_plain_call = _name(called) == ts.prefix.name or _is_users_function(called)
    # Dask fuses several functions into one task, and then its name for the task may be any of them, or its own.
    fused = " + ".join(itertools.islice(users, 3)) or next(iter(readers), info.kind)
    info.function = _name(called) if is_plain_call else fused
    info.inputs = [masking.short(path, 300) for path in _inputs(ts, tasks)[:MAX_INPUTS]]
    if is_plain_call:
        info.arguments = _arguments(spec)
    return info


def script_of(ts: Any) -> str | None:
    """The file of a function of the task that came by value. Its code has lost that name, and its globals keep it."""
    functions = (part for part in _parts(getattr(ts, "run_spec", None)) if isinstance(part, types.FunctionType))
    files = (one.__globals__.get("__file__") for one in functions if one.__code__.co_filename == NO_FILE)
    return next((file for file in files if isinstance(file, str)), None)


def key_in_short(key: object) -> str:
    return masking.short(str(key), 200)


def _library(thing: object) -> str:
    module = getattr(thing, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_users_function(thing: object) -> bool:
    if isinstance(thing, types.FunctionType | types.MethodType):
        return _library(thing) not in LIBRARIES
    return callable(thing) and _library(type(thing)) not in LIBRARIES


def _name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    is_named = isinstance(function, types.FunctionType | types.MethodType | types.BuiltinFunctionType | type)
    named: Any = function if is_named else type(function)
    return text.short(getattr(named, "__name__", "?"), 60)


def _parts(spec: object) -> Iterator[object]:
    """What a task is made of, the nearest first."""
    queue: deque[object] = deque([spec])
    for _ in range(MAX_OBJECTS):
        if not queue:
            return
        yield (part := queue.popleft())
        queue.extend(_inside(part))


def _inside(part: Any) -> list[object]:
    kind = type(part)
    if kind.__module__ == "dask._task_spec":
        if kind.__name__ == "DataNode":
            return [part.value]
        return [part.func, *part.args[:MAX_ITEMS], part.kwargs] if hasattr(part, "args") else []
    if isinstance(part, functools.partial):
        return [part.func, *part.args[:MAX_ITEMS], part.keywords]
    if isinstance(part, dict):
        named = itertools.islice(dict.items(part), MAX_ITEMS)
        return [value for name, value in named if not (isinstance(name, str) and SECRET_NAME.search(name))]
    if isinstance(part, list | tuple):
        return list(itertools.islice(part, MAX_ITEMS))
    if _library(kind) == "fsspec" and kind.__name__ == "OpenFile":
        return [part.path] if "r" in part.mode else []
    if _library(kind) == "pyarrow" and kind.__name__.endswith("FileFragment"):
        return [part.path]
    is_users_data = _library(kind) not in LIBRARIES and not callable(part) and not isinstance(part, PurePath)
    if (is_users_data or kind.__name__ in FILE_HOLDERS) and kind.__dictoffset__:
        return [object.__getattribute__(part, "__dict__")]
    return []


def _as_path(part: object) -> str | None:
    if isinstance(part, PurePath):
        return str(part)
    is_path = isinstance(part, str) and len(part) <= LONGEST_PATH and PATH.fullmatch(part)
    return str(part) if is_path else None


def _paths(spec: object) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_as_path, _parts(spec)))))


def _own_paths(ts: Any, tasks: Mapping[Any, Any]) -> list[str]:
    """Less those that each task of its kind is given, such as a model or the folder of the output."""
    paths = _paths(ts.run_spec)
    if paths and isinstance(ts.key, tuple) and isinstance(ts.key[-1], int):
        for other in (ts.key[-1] - 1, ts.key[-1] + 1):
            if sibling := tasks.get((*ts.key[:-1], other)):
                shared = _paths(sibling.run_spec)
                return [path for path in paths if path not in shared]
    elif paths and _is_users_function(getattr(ts.run_spec, "func", None)):  # client.map gives those by keyword
        return _paths(ts.run_spec.args) or ([] if ts.dependencies else paths)
    return paths


def _inputs(ts: Any, tasks: Mapping[Any, Any]) -> list[str]:
    lineage = [ts]
    for one in lineage:
        if paths := _own_paths(one, tasks):
            return paths
        if len(one.dependencies) <= WIDEST and len(lineage) < MAX_UPSTREAM:
            lineage += sorted(one.dependencies, key=lambda other: str(other.key))
    # Blocks of one file share its name with their siblings.
    return next(filter(None, (_paths(one.run_spec) for one in reversed(lineage))), [])


def _arguments(spec: Any) -> str:
    code = spec.func.__code__ if isinstance(spec.func, types.FunctionType) else None
    names = code.co_varnames[: code.co_argcount] if code else ()
    positional = zip(itertools.chain(names, itertools.repeat("")), spec.args[: MAX_ARGUMENTS + 1], strict=False)
    shown = [_in_short(name, value) for name, value in positional]
    shown += [f"{name}={_in_short(name, value)}" for name, value in itertools.islice(spec.kwargs.items(), MAX_ITEMS)]
    if len(shown) > MAX_ARGUMENTS:
        shown = [*shown[:MAX_ARGUMENTS], HIDDEN]
    return text.short(", ".join(shown), 400)


def _in_short(name: str, value: Any) -> str:
    kind = type(value)
    if SECRET_NAME.search(name):
        return HIDDEN
    if kind.__module__ == "dask._task_spec":
        if kind.__name__ == "DataNode":
            return _in_short(name, value.value)
        return f"<{kind.__name__.lower()}>" if kind.__name__ in ("List", "Tuple", "Set", "Dict") else "<result>"
    if path := _as_path(value):
        return repr(masking.short(path, 200))
    if kind is str:
        return repr(masking.short(value[:LONGEST_TEXT], 40))
    if value is None or kind in (bool, float) or (kind is int and abs(value) < 10**30):
        return repr(value)
    return f"<{kind.__name__} of {len(value)}>" if kind in (list, tuple, set, dict, bytes) else f"<{kind.__name__}>"
