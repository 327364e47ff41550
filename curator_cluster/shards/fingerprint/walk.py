"""Follows a function to all that it reaches in the user's own code, and spells each piece as text."""

from __future__ import annotations

import argparse
import contextlib
import enum
import functools
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from curator_cluster.shards.fingerprint import bytecode, sources, variables
from curator_cluster.shards.fingerprint.bytecode import Reading, Use
from curator_cluster.shards.fingerprint.named_files import NamedFiles
from curator_cluster.shards.fingerprint.values import Speller, without_cached
from curator_cluster.shards.recipes import PYTHON
from curator_cluster.shards.worker import content

MAX_FIELDS = 50  # of an object or a dict whose fields are pieces of their own, so that a message can name them
DEEPEST_FIELD = 3
# Of the names with two underscores in a class, only the methods and `SPECIAL_DATA` count.
BOOKKEEPING = ("_abc_impl", "_is_protocol", "__hash__")  # the hash that attrs writes differs in each process
SPECIAL_DATA = ("__slots__", "__match_args__", "__pydantic_fields__")
MISSING = "<not defined>"


class Piece(NamedTuple):
    label: str
    text: str
    shown: str | None = None


class Name(NamedTuple):
    key: str  # which is the same whether the function's module is imported or run
    label: str  # as the user knows it

    def dot(self, attribute: str) -> Name:
        return Name(f"{self.key}.{attribute}", f"{self.label}.{attribute}")


class Walk:
    def __init__(self, function: Callable[..., object]) -> None:
        self.pieces: dict[str, Piece] = {}
        self.not_compared: set[str] = set()
        self.libraries: set[str] = set()
        self.modules: dict[str, ModuleType] = {}  # that a worker would have to import
        self.bindings: dict[tuple[str, str], object] = {}
        self.imported_inside: list[str] = []  # modules that a function imports when it is called
        self.variables: dict[str, str | None] = {}
        self.read_source = functools.cache(sources.read)
        self._speller = Speller(self._name_code)
        self._home = getattr(without_partials(function), "__module__", None)
        self._keys: dict[int, str] = {}  # of the functions, classes and modules that were met, by id
        self._met: list[object] = []  # so that those ids stay theirs
        self._held: set[tuple[str, int]] = set()
        self._waiting: deque[Callable[[], None]] = deque()
        self._names: set[str] = set()  # of all globals and attributes in the code
        self._strings: set[str] = set()
        self._files = NamedFiles()

        self._hold_callable(function)
        while self._waiting:
            self._waiting.popleft()()
        self._add_imported_inside()
        self._add_variables()
        self._add_named_files()

    def _add(self, name: Name, text: str, shown: str | None = None) -> None:
        self.pieces[self._unused(name.key)] = Piece(name.label, text, shown)

    def _unused(self, key: str) -> str:
        while key in self.pieces:
            key += "'"
        return key

    def _name(self, module: object, name: str) -> Name:
        label = name if module in ("__main__", None) else f"{module}.{name}"
        return Name(name if module == self._home else label, label)

    # Values

    def _hold_callable(self, function: object) -> None:
        while isinstance(function, functools.partial):
            for index, value in enumerate(function.args):
                self._hold(Name(f"argument {index + 1}", f"argument {index + 1}"), value)
            for key, value in sorted(function.keywords.items()):
                self._hold(Name(f"argument {key}", key), value)
            function = function.func
        if isinstance(function, MethodType):
            self._hold(Name("self", type(function.__self__).__name__), function.__self__)
            function = function.__func__
        self._hold(
            Name("the function", "the function" if inspect.isroutine(function) else type(function).__name__), function
        )

    def _hold(self, name: Name, value: object, depth: int = 0) -> None:
        if (name.key, id(value)) in self._held:
            return
        self._held.add((name.key, id(value)))
        self._met.append(value)
        self._files.add_value(name.label.rpartition(".")[2], value)
        if isinstance(value, str) and variables.is_held_credential(name.label.rpartition(".")[2]):
            self.not_compared.add(f"{name.label}: a credential does not count")
        elif depth < DEEPEST_FIELD and (fields := _fields_of(value)):
            self._add(name, f"{self._speller.spell(type(value))} {list(fields)}")
            for key, field in fields.items():
                self._hold(name.dot(key), field, depth + 1)
        else:
            self._add(name, self._speller.spell(value), variables.shown(name.label, value))
            self.not_compared.update(f"{name.label}: {remark}" for remark in self._speller.not_compared)
            self._speller.not_compared.clear()

    # Code

    def _name_code(self, code: Any) -> str:
        """A library's counts by its name. The user's is followed."""
        if id(code) in self._keys:
            return self._keys[id(code)]
        self._met.append(code)
        if isinstance(code, ModuleType):
            self._keys[id(code)] = key = f"module {code.__name__}"
            if self._enter(code):  # it is used as a whole
                self._waiting.append(lambda: self._hold_all_of(vars(code)))
            return key
        is_function = isinstance(code, FunctionType)
        module = code.__globals__.get("__name__") if is_function else code.__module__
        namespace = code.__globals__ if is_function else vars(sys.modules.get(module, self))
        if not (sources.is_users_namespace(namespace) if is_function or module in sys.modules else True):
            return self._name_library_code(code, str(module))
        name = self._name(module, code.__qualname__)
        self._keys[id(code)] = key = self._unused(f"def {name.key}")
        name = Name(key, name.label.replace("<locals>.", ""))
        self.pieces[key] = Piece(name.label, "")
        if vars(sys.modules.get(module, self)) is namespace and "<" not in code.__qualname__:
            self._bind(namespace, code.__qualname__.partition(".")[0])
        self._waiting.append(functools.partial(self._add_function if is_function else self._add_class, name, code))
        return key

    def _name_library_code(self, code: Any, module: str) -> str:
        self.libraries.add(module.partition(".")[0])
        key = self._keys[id(code)] = f"{module}:{code.__qualname__}"
        is_named_by_library = code.__module__ == module and "<locals>" not in code.__qualname__
        if (
            isinstance(code, FunctionType) and not is_named_by_library
        ):  # a decorator has made it, from the user's values
            name = Name(key, code.__qualname__)
            held = {**_closure_of(code), "wrapped": getattr(code, "__wrapped__", None)}
            self._waiting.extend(functools.partial(self._hold, name.dot(one), value) for one, value in held.items())
        return key

    def _enter(self, module: ModuleType) -> bool:
        """Returns whether it is the user's."""
        if not sources.is_users_namespace(vars(module)):
            self.libraries.add(module.__name__.partition(".")[0])
            return False
        if module.__name__ != "__main__" and sys.modules.get(module.__name__) is module:
            self.modules[module.__name__] = module
        return True

    def _bind(self, namespace: dict[str, Any], name: str) -> None:
        module = sys.modules.get(namespace.get("__name__", ""))
        if module and vars(module) is namespace and name in namespace and self._enter(module):
            self.bindings[module.__name__, name] = namespace[name]

    def _add_function(self, name: Name, function: FunctionType) -> None:
        reading, namespace = bytecode.read(function.__code__), function.__globals__
        self.pieces[name.key] = Piece(name.label, reading.text)
        self.pieces[PYTHON] = Piece(PYTHON, version := "{}.{}".format(*sys.version_info), version)
        self._note_names(reading, namespace.get("__package__"))
        reading.scopes[0].name = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]
        self._files.add_code(reading.scopes, namespace.get("__file__"))
        if not reading.names.isdisjoint(("globals", "eval")) and namespace.get("__name__") != "__main__":
            self._hold_all_of(namespace)
        closure = _closure_of(function)
        for use in sorted(reading.uses, key=lambda use: not use.is_write):
            if not use.is_global and use.name in closure:
                self._follow(Name(f"{name.key}.{use.name}", use.name), closure[use.name], use)
            elif use.is_global and use.name in namespace and not _is_special(use.name):
                self.bindings[str(namespace.get("__name__")), use.name] = namespace[use.name]
                name_there = self._name(namespace.get("__name__"), use.name)
                self._follow(name_there, namespace[use.name], use, (namespace, use.name))
        code = function.__code__
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        for key, value in {**dict(defaults), **(function.__kwdefaults__ or {}), **vars(function)}.items():
            if not _is_special(key):
                self._hold(Name(f"{name.key}.{key}", key), value)

    def _note_names(self, reading: Reading, package: str | None) -> None:
        self._names |= reading.names
        self._strings |= reading.strings
        for statement in reading.imports:
            self._names.update(statement.names)
            self.imported_inside += sources.modules_of(statement, package)
        if not reading.names.isdisjoint(("import_module", "__import__")):
            named = sorted(words for words in reading.strings if all(map(str.isidentifier, words.split("."))))
            self.imported_inside += [module for words in named for module in sources.with_packages(words)]

    def _follow(self, name: Name, value: Any, use: Use, origin: tuple[dict[str, Any], str] | None = None) -> None:
        """Follows a name. In a module or an object such as `args`, only the attribute that the code names counts."""
        for attribute in use.attributes:
            if isinstance(value, ModuleType) and self._enter(value):
                self._bind(*(origin := (vars(value), attribute)))
                name, value = self._name(value.__name__, attribute), getattr(value, attribute, MISSING)
            elif attribute in (_fields_of(value, most=sys.maxsize) or ()) and not isinstance(value, dict):
                name, value = name.dot(attribute), vars(value)[attribute]
            else:
                break
        if use.is_write and isinstance(value, Path):
            self._speller.written.add(value)
        opaque_before = self._speller.opaque
        self._hold(name, value)
        if origin and self._speller.opaque > opaque_before:
            self._hold_making_of(*origin)

    def _hold_making_of(self, namespace: dict[str, Any], name: str) -> None:
        """A worker gets a model that cannot be pickled by its own import. So the line that makes the model counts."""
        module = str(namespace.get("__name__"))
        source = self.read_source(module)
        for statement in sources.statements(module, source) if source else ():
            if name in statement.stores:
                self._add_statement(module, statement)
                for used in sorted((statement.names - statement.stores) & namespace.keys()):
                    if not _is_special(used):
                        self._hold(self._name(module, used), namespace[used])

    def _hold_all_of(self, namespace: dict[str, Any]) -> None:
        for key in sorted(key for key in namespace if key.isidentifier() and not _is_special(key)):
            self._bind(namespace, key)
            self._hold(self._name(namespace.get("__name__"), key), namespace[key])

    def _add_class(self, name: Name, kind: type) -> None:
        self.pieces[name.key] = Piece(name.label, self._speller.spell([type(kind), *kind.__bases__]))
        members: dict[str, object] = {}
        for key, value in sorted(vars(kind).items()):
            is_method = isinstance(value, FunctionType | staticmethod | classmethod | property)
            is_python_own = _is_special(key) or (issubclass(kind, enum.Enum) and key[0] == key[-1] == "_")
            if "annotate" in key or key in BOOKKEEPING or isinstance(value, MemberDescriptorType):
                continue
            if is_method or key in SPECIAL_DATA or not is_python_own:
                members[key] = value
        if issubclass(kind, enum.Enum):
            members.update({key: member.value for key, member in kind.__members__.items()})
        for key, value in members.items():
            self._hold(name.dot(key), value)

    # What is not in memory

    def _add_imported_inside(self) -> None:
        """Such a module may need a GPU, so it is read and not imported. A definition counts if its name is used."""
        waiting: list[tuple[str, sources.Statement]] = []
        modules: set[str] = set()
        while True:
            for module in sorted(set(self.imported_inside) - modules):
                modules.add(module)
                if source := self.read_source(module):
                    waiting += [(module, statement) for statement in sources.statements(module, source)]
                elif "." not in module:
                    self.libraries.add(module)
            has_all = not self._names.isdisjoint(sources.BY_NAME)
            used = [one for one in waiting if has_all or not one[1].defines or one[1].defines in self._names]
            if not used:
                return
            waiting = [one for one in waiting if one not in used]
            for module, statement in used:
                self._add_statement(module, statement)

    def _add_statement(self, module: str, statement: sources.Statement) -> None:
        label = f"{module}.{statement.assigns}" if statement.assigns else module
        self._add(Name(f"source of {label}", label), statement.text, variables.shown(label, statement.constant))
        self._names |= statement.names
        self._strings |= statement.strings
        self.imported_inside += statement.modules
        source = self.read_source(module)
        self._files.add_code(statement.scopes, source and source["file"])

    def _add_variables(self) -> None:
        """A helper may read the variable that its caller names, so every string in the code is a candidate."""
        if self._names.isdisjoint(variables.READERS):
            return
        for name in sorted(filter(variables.counts, self._strings | self._speller.variable_names)):
            value = self.variables[name] = os.environ.get(name)
            if value is not None:
                self._add(Name(f"${name}", f"${name}"), repr(value), variables.shown(f"${name}", value))
                self._files.add_value(name, value)

    def _add_named_files(self) -> None:
        for path in (path for path in self._files.read() if path not in self._speller.digested):
            self._add(Name(f"file {os.path.basename(path)}", os.path.basename(path)), content.digest_of(path))


def without_partials(function: object) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _closure_of(function: FunctionType) -> dict[str, object]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            closure[name] = cell.cell_contents
    return closure


def _fields_of(value: Any, most: int = MAX_FIELDS) -> dict[str, object] | None:
    """The fields of a value that has nothing else: a small dict, a namespace, or a plain object of the user's."""
    kind = type(value)
    if kind is dict:
        fields = value
    elif kind in (argparse.Namespace, SimpleNamespace):
        fields = dict(sorted(vars(value).items()))
    elif all(map(_is_plain_class, kind.__mro__[:-1])) and hasattr(value, "__dict__") and not isinstance(value, type):
        fields = dict(sorted(without_cached(vars(value), kind).items()))
    else:
        return None
    return (
        fields if len(fields) <= most and all(isinstance(key, str) and key.isidentifier() for key in fields) else None
    )


def _is_plain_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    own_ways: Iterable[str] = ("__reduce__", "__reduce_ex__", "__getstate__", "__slots__")
    return bool(module and sources.is_users_namespace(vars(module))) and vars(kind).keys().isdisjoint(own_ways)
