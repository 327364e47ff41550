"""Gives a worker the function as it was fingerprinted, whatever the worker has imported before.

For the time of a call, the user's modules are imported anew, from the source that the script has sent. Unpickling the
function then lays the script's own functions and values over those that the import has made.
"""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, TypedDict

LOCK = "curator_cluster_loading"  # attributes of the worker
OWN_VARIABLES = "curator_cluster_variables"  # the values that it had before a call set others
AS_IMPORTED = "__as_imported__"  # of a module: its names before anything was laid over them


class Source(TypedDict):
    text: bytes
    file: str | None  # a namespace package has none
    folders: list[str] | None  # of a package


class UserCode:
    """The user's modules as they were sent, and their finder and loader."""

    def __init__(self, pickled: bytes, sources: dict[str, Source], variables: dict[str, str | None]) -> None:
        self.pickled, self.sources, self.variables = pickled, sources, variables
        self._function: Callable[..., object] | None = None
        self._displaced: dict[str, ModuleType] = {}

    def load(self, worker: Any) -> Callable[..., object]:
        with vars(worker).setdefault(LOCK, threading.Lock()):
            self._set_variables(worker, self.variables)  # each time, as another call may have set others
            if self._function is None:
                packages = {name.partition(".")[0] for name in self.sources}
                stale = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
                self._displaced |= {name: sys.modules.pop(name) for name in stale if not _is_compiled(name)}
                sys.meta_path.insert(0, self)
                self._function, bindings = pickle.loads(self.pickled)
                for module, name, value in bindings:
                    setattr(module, name, value)
            return self._function

    def unload(self, worker: Any) -> None:
        self._set_variables(worker, dict.fromkeys(self.variables))
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        for name in self.sources:
            if getattr(sys.modules.get(name), "__loader__", None) is self:
                del sys.modules[name]
        sent = {name for finder in sys.meta_path for name in getattr(finder, "sources", ())}  # by other live calls
        for name, module in self._displaced.items():
            if name not in sent and AS_IMPORTED not in vars(module):
                sys.modules.setdefault(name, module)

    def _set_variables(self, worker: Any, variables: dict[str, str | None]) -> None:
        """None stands for the worker's own value."""
        own = vars(worker).setdefault(OWN_VARIABLES, {})
        for name, value in variables.items():
            if value is not None:
                own.setdefault(name, os.environ.get(name))
            elif name in own:
                value = own.pop(name)
            else:
                continue
            if value is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != value:
                os.environ[name] = value

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (source := self.sources.get(name)):
            return None
        spec = ModuleSpec(name, self, origin=source["file"])  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = source["folders"], bool(source["file"])
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        for name in list(sys.modules):
            if name.rpartition(".")[0] == module.__name__ and _is_compiled(name):
                setattr(module, name.rpartition(".")[2], sys.modules[name])
        exec(compile(source["text"], source["file"] or "", "exec", dont_inherit=True), vars(module))
        setattr(module, AS_IMPORTED, dict(vars(module)))

    def get_resource_reader(self, name: str) -> Any:
        """Lets `importlib.resources` find a package's data."""
        return SourceFileLoader(name, self.sources[name]["file"] or "").get_resource_reader()


def _is_compiled(module: str) -> bool:
    """An extension cannot be loaded twice."""
    return isinstance(getattr(sys.modules.get(module), "__loader__", None), ExtensionFileLoader)


def as_imported(module: str, name: str) -> object:
    """For a value that cannot be pickled."""
    namespace = vars(importlib.import_module(module))
    return namespace.get(AS_IMPORTED, namespace)[name]


def cached(function: Callable[..., object], maxsize: int | None, typed: bool) -> object:
    return functools.lru_cache(maxsize, typed)(function)
