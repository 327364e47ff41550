"""The user's own modules in the scheduler and the workers: where they are found, and when they are imported anew."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
import time
from collections.abc import Sequence
from importlib.machinery import PathFinder

NEVER_FORGOTTEN = ("curator_cluster", "dask", "distributed")
HOOK = "curator_cluster_pinned_code"  # provenance/hook, in a process that is held to pinned code

_last_of_our_imports = ""
_checked = time.time()


def add_import_paths(folders: Sequence[str]) -> None:
    """Called after our own imports, which a user's file of the same name must not replace."""
    global _last_of_our_imports
    _last_of_our_imports = next(reversed(sys.modules))
    sys.path[:0] = folders


def is_pinned() -> bool:
    return HOOK in sys.modules


def is_snapshot() -> bool:
    return is_pinned() and bool(sys.modules[HOOK].pin.is_snapshot)


def load_pinned() -> list[str]:
    """Takes the version that is pinned by now. Returns the real paths of the files in which it differs."""
    return list(sys.modules[HOOK].pin.load()) if is_pinned() else []


def forget_outdated(folders: Sequence[str], pinned_anew: Sequence[str] = ()) -> None:
    """If one has been edited, or its name now leads to another file, all go: they hold each other's functions."""
    global _checked
    since, _checked = _checked, time.time()
    own = {}
    for name in _imported_after_ours():
        file, stem = getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), name.replace(".", os.sep)
        is_own = any(file in (f"{folder}/{stem}.py", f"{folder}/{stem}/__init__.py") for folder in folders)
        if is_own and name.partition(".")[0] not in NEVER_FORGOTTEN:
            own[name] = str(file)
    if own:
        importlib.invalidate_caches()  # the listings of their packages

    def is_outdated(name: str, file: str) -> bool:
        if not os.path.exists(file) or os.stat(file).st_ctime > since or os.path.realpath(file) in pinned_anew:
            return True
        spec = None if "." in name else PathFinder.find_spec(name)
        return bool(spec and spec.origin != file)

    if any(is_outdated(name, file) for name, file in own.items()):
        for name in own:
            sys.modules.pop(name, None)


def _imported_after_ours() -> list[str]:
    """A look at the earlier modules would make each forked worker copy 6 MiB that it shares with the others."""
    return list(itertools.takewhile(_last_of_our_imports.__ne__, reversed(sys.modules)))
