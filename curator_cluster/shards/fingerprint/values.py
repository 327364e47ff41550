"""Writes a value as text that is the same in every process, and differs if the value does."""

from __future__ import annotations

import copyreg
import ctypes
import enum
import functools
import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from curator_cluster.shards.fingerprint import sources, variables
from curator_cluster.shards.worker import content

PLAIN = (str, float, bool, complex, type(None), type(...), range)
LONGEST_BYTES = 100  # that are spelled out
SPELLED_AS_CODE = (FunctionType, type, ModuleType)


class Speller:
    def __init__(self, of_code: Callable[[Any], str]) -> None:
        """`of_code` names a function, a class or a module, and sees to what that holds."""
        self.of_code = of_code
        self.not_compared: list[str] = []  # in words, since the caller last emptied this list
        self.opaque = 0  # how many values have counted by their class
        self.written: set[Path] = set()  # files that the function writes, whose content so must not count
        self.digested: set[str] = set()  # the absolute paths of the files that have counted by their content
        self.variable_names: set[str] = set()  # among the strings that were met
        self._open: list[int] = []  # the ids of the values that are being spelled
        self._spelled: dict[int, tuple[object, str]] = {}  # the value is kept, so that its id stays its own
        self._environ = set(os.environ)
        self._script = Path(os.path.abspath(getattr(sys.modules.get("__main__"), "__file__", None) or os.sep))

    def spell(self, value: object) -> str:
        if type(value) is str and value in self._environ:
            self.variable_names.add(value)
        if type(value) in PLAIN:
            return repr(value)
        if type(value) is int:
            return hex(value)
        if isinstance(value, SPELLED_AS_CODE):
            return self.of_code(value)
        if id(value) in self._open:
            return f"cycle({len(self._open) - self._open.index(id(value))})"
        if id(value) not in self._spelled:
            self._open.append(id(value))
            try:
                words = self._spell_new(value)
            except Exception:  # the user's own __reduce__ may raise anything
                words = self._by_class(value)
            finally:
                self._open.pop()
            self._spelled[id(value)] = value, _shortened(words)
        return self._spelled[id(value)][1]

    def _all(self, values: Iterable[object]) -> str:
        return ", ".join(map(self.spell, values))

    def _by_class(self, value: object) -> str:
        self.opaque += 1
        self.not_compared.append(f"a {type(value).__qualname__} counts by its class")
        return f"some {self.spell(type(value))}"

    def _spell_new(self, value: Any) -> str:
        kind = type(value)
        if kind in (bytes, bytearray, memoryview, pickle.PickleBuffer):
            view = pickle.PickleBuffer(value).raw()
            return repr(bytes(view)) if len(view) <= LONGEST_BYTES else hashlib.sha256(view).hexdigest()
        if kind in (list, tuple):
            return f"{kind.__name__}({self._all(value)})"
        if isinstance(value, set | frozenset):  # whose order differs from one process to the next
            return f"{self.spell(kind)}({', '.join(sorted(map(self.spell, value)))})"
        if kind in (dict, MappingProxyType):
            return f"dict({', '.join(self._item(key, item) for key, item in value.items())})"
        if isinstance(value, PurePath):
            return self._path(value)
        if value is os.environ:
            return "os.environ"
        if isinstance(value, re.Pattern):
            return f"re({self._all([value.pattern, int(value.flags)])})"
        if isinstance(value, enum.Enum):
            return f"{self.spell(kind)}({self.spell(value.value)})"
        if (inside := _code_inside(value)) is not None:
            return f"{kind.__qualname__}({self._all(inside)})"
        if name := _name_in_library(value):
            return name
        if (
            kind.__module__.startswith("distributed") and kind.__name__ != "Future"
        ):  # a lock or a queue has a random name
            return self._by_class(value)
        if kind.__module__.startswith("torch") and hasattr(value, "detach"):  # its pickle has memory addresses
            tensor = value.detach().cpu().contiguous()
            if tensor.numel() and not tensor.data_ptr():  # it has no memory of its own
                return self._by_class(value)
            data = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
            return f"tensor({value.dtype}, {tuple(value.shape)}, {hashlib.sha256(data).hexdigest()})"
        return self._as_pickled(value)

    def _item(self, key: object, value: object) -> str:
        is_credential = isinstance(key, str) and isinstance(value, str) and variables.is_held_credential(key)
        return f"{self.spell(key)}: {'credential' if is_credential else self.spell(value)}"

    def _path(self, path: PurePath) -> str:
        if isinstance(path, Path) and path not in self.written and path.absolute() != self._script:
            if path.is_file():
                self.digested.add(os.path.abspath(path))
                return f"file({content.digest_of(str(path))})"
            if path.is_dir():
                self.not_compared.append("a folder counts by its name")
        return f"path({str(path)!r})"

    def _as_pickled(self, value: Any) -> str:
        """What a worker would make its copy from."""
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return f"{getattr(value, '__module__', '')}.{reduced}"
        maker, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(state, dict):
            state = without_cached(state, type(value))
        return (
            f"{self.spell(type(value))}({self._all([maker, arguments, state, list(items or ()), list(pairs or ())])})"
        )


def without_cached(state: dict[Any, Any], kind: type) -> dict[Any, Any]:
    """A cached property is there or not, according to whether the object has been used."""
    cached = {
        key for base in kind.__mro__ for key, one in vars(base).items() if isinstance(one, functools.cached_property)
    }
    return {key: value for key, value in state.items() if key not in cached}


def _name_in_library(value: object) -> str | None:
    """The name of an object that a library makes for itself, such as loguru's logger."""
    for name in sources.with_packages(type(value).__module__):
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        if name == "builtins" or sources.is_users_namespace(namespace):
            return None
        if key := next((key for key, one in list(namespace.items()) if one is value), None):
            return f"{name}:{key}"
    return None


def _code_inside(value: Any) -> list[object] | None:
    """The functions inside a wrapper, such as a method, a property or a cache."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinFunctionType):
        return [value.__qualname__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.cached_property):
        return [value.func]
    is_of_a_library = type(value).__module__.partition(".")[0] in ("functools", "numba")
    is_partial = isinstance(value, functools.partial)
    return [value.__wrapped__] if is_of_a_library and not is_partial and hasattr(value, "__wrapped__") else None


def _shortened(words: str) -> str:
    """Long text as its digest, which bounds a value that is held in many places. Paths stay, as they may move."""
    if len(words) < 1000 or "'/" in words:
        return words
    return hashlib.sha256(variables.without_credentials(words).encode(errors="surrogatepass")).hexdigest()
