"""Packs the function for the workers, with the user's modules as they were fingerprinted; see worker/user_code.py."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import distributed

from curator_cluster.errors import BadInput, in_brief
from curator_cluster.shards.fingerprint import Fingerprint
from curator_cluster.shards.worker.user_code import UserCode, as_imported, cached

LOCKS: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}
CACHED_FUNCTION = type(functools.cache(print))

_registering = threading.Lock()  # cloudpickle's list of modules is the whole process's

Reduction = tuple[Callable[..., object], tuple[object, ...]]


class Sender:
    def __init__(self, function: Callable[..., object], taken: Fingerprint) -> None:
        self.function, self.taken = function, taken
        self._code = self._pack(taken.modules)

    def code_for(self, worker: str) -> bytes:
        """A worker in this very process has the script's own modules."""
        is_here = any(one.address_safe == worker for one in distributed.Worker._instances)
        return self._code_for_this_process if is_here else self._code

    @functools.cached_property
    def _code_for_this_process(self) -> bytes:
        return self._pack({})

    def _pack(self, modules: Mapping[str, ModuleType]) -> bytes:
        bindings = [(module, name, value) for module, name, value in self.taken.bindings if module in modules]
        substitutes: dict[int, Reduction] = {
            id(value): (LOCKS[type(value)], ()) for _, _, value in self.taken.bindings if type(value) in LOCKS
        }
        content = self.function, [(modules[module], name, value) for module, name, value in bindings]
        with _by_value(modules):
            try:
                pickled = _dumps(content, modules, substitutes)
            except Exception:
                # What cannot be pickled is left to the worker's import. Data comes first, as code fails by its data.
                for module, name, value in sorted(bindings, key=lambda binding: _rank(binding[2])):
                    try:
                        _dumps(value, modules, substitutes)
                    except Exception:
                        substitutes[id(value)] = (as_imported, (module, name))
                pickled = self._dumps_or_refuse(content, modules, substitutes)
        sources = self.taken.sources if modules or not self.taken.modules else self.taken.sources_not_imported
        return bytes(cloudpickle.dumps(UserCode(pickled, sources, self.taken.variables)))

    def _dumps_or_refuse(
        self, content: object, modules: Mapping[str, ModuleType], others: dict[int, Reduction]
    ) -> bytes:
        try:
            return _dumps(content, modules, others)
        except Exception as error:
            raise BadInput(
                f"{self.taken.name} cannot be sent to the workers ({in_brief(error)}): make files and locks inside it."
            ) from None


def _rank(value: object) -> int:
    return 2 if isinstance(value, FunctionType | CACHED_FUNCTION) else 1 if isinstance(value, type) else 0


@contextlib.contextmanager
def _by_value(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    with _registering, contextlib.ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        yield


class _Namespace:
    """Stands for the globals of a module's functions, so that they share the worker's module."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def __reduce__(self) -> Reduction:
        return vars, (self.module,)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, modules: Mapping[str, ModuleType], substitutes: dict[int, Reduction]) -> None:
        super().__init__(file)
        self.modules, self.substitutes = modules, substitutes
        self.globals_ref.update({id(vars(module)): _Namespace(module) for module in modules.values()})

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.substitutes:
            return self.substitutes[id(value)]
        if isinstance(value, ModuleType) and value.__name__ != "__main__" and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CACHED_FUNCTION) and value.__module__ in (*self.modules, "__main__"):  # else sent by name
            parameters = value.cache_parameters()
            return cached, (value.__wrapped__, parameters["maxsize"], parameters["typed"])
        if isinstance(value, functools.cached_property):  # which holds a lock before Python 3.12
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


def _dumps(content: object, modules: Mapping[str, ModuleType], substitutes: dict[int, Reduction]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, modules, substitutes).dump(content)
    return file.getvalue()
