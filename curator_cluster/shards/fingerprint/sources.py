"""Tells the user's modules from libraries, and reads their files without importing them."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import io
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from curator_cluster.shards.fingerprint import calls
from curator_cluster.shards.fingerprint.bytecode import Import
from curator_cluster.shards.worker.user_code import Source

NEVER_THE_USERS = ("curator_cluster", "dask", "distributed", "cloudpickle")  # even if installed as editable
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
BY_NAME = frozenset({"getattr", "globals", "vars", "eval", "*"})  # code that has one of these may use any name


@functools.cache
def _is_the_users(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return not is_installed and not Path(os.path.realpath(path)).is_relative_to(
        os.path.realpath(sysconfig.get_path("stdlib"))
    )


def is_the_users(name: str | None, file: object, folders: Iterable[str] | None = None) -> bool:
    """Whether a module of this name and file is. The script or the notebook always is, and so is generated code."""
    if name == "__main__":
        return True
    if (name or "").partition(".")[0] in (*NEVER_THE_USERS, *sys.builtin_module_names):
        return False
    if isinstance(file, str):
        return file.endswith(".py") and _is_the_users(file)
    return any(map(_is_the_users, folders)) if folders else name not in sys.modules


def is_users_namespace(namespace: dict[str, object]) -> bool:
    name, folders = namespace.get("__name__"), namespace.get("__path__")
    return is_the_users(str(name), namespace.get("__file__"), folders if isinstance(folders, Iterable) else None)


def read(name: str) -> Source | None:
    """None unless it is a module of the user's."""
    spec = _spec_of(name) if name != "__main__" else None
    if not spec:
        return None
    file = spec.origin if spec.has_location else None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if not (file or folders) or not is_the_users(name, file, folders):
        return None
    text = b""
    if file:
        # As an import reads it, so from a job's pinned code. It may have been deleted since it was imported.
        with contextlib.suppress(OSError), io.open_code(file) as opened:
            text = opened.read()
    return {"text": text, "file": file, "folders": folders}


def _spec_of(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package = name.rpartition(".")[0]
    with contextlib.suppress(ImportError, ValueError, KeyError):
        if not package:
            return importlib.util.find_spec(name)
        if (parent := _spec_of(package)) and parent.submodule_search_locations:  # find_spec would import the package
            return PathFinder.find_spec(name.rpartition(".")[2], list(parent.submodule_search_locations))
    return None


def modules_of(statement: Import, package: str | None) -> list[str]:
    """Every module that the statement may import: the packages above it, and each name after `import` too."""
    try:
        module = importlib.util.resolve_name("." * statement.level + statement.module, package)
    except ImportError:
        return []
    return [*with_packages(module), *(f"{module}.{name}" for name in statement.names)]


def with_packages(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def with_their_imports(names: Iterable[str], read_source: Callable[[str], Source | None]) -> dict[str, Source]:
    found: dict[str, Source] = {}
    waiting = [module for name in names for module in with_packages(name)]
    for name in waiting:
        if name not in found and (source := read_source(name)):
            found[name] = source
            waiting += [module for statement in statements(name, source) for module in statement.modules]
    return found


@dataclass
class Statement:
    """One at the top level of a module."""

    text: str  # with no comment and no docstring
    defines: str | None = None  # set if nothing else comes of it, so that it counts only if that name is used
    assigns: str | None = None
    constant: object = ...  # that it assigns
    names: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)  # the names that it assigns, also under an `if` or a `with`
    strings: set[str] = field(default_factory=set)
    modules: list[str] = field(default_factory=list)  # that it may import
    scopes: list[calls.Scope] = field(default_factory=list)


def statements(module: str, source: Source) -> Iterator[Statement]:
    try:
        tree = ast.parse(source["text"])
    except (SyntaxError, ValueError):  # the worker's import will say so
        yield Statement(repr(source["text"]))
        return
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    package = module if source["folders"] is not None else module.rpartition(".")[0]
    for node in tree.body:
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse):
            yield _statement(node, package)


def _statement(top: ast.stmt, package: str) -> Statement:
    statement = Statement(ast.unparse(top), scopes=list(calls.of_source(top)))
    if isinstance(top, DEFINITIONS):
        statement.assigns = top.name
        may_register = top.decorator_list or (isinstance(top, ast.ClassDef) and top.bases)
        statement.defines = None if may_register else top.name
    elif isinstance(top, ast.Assign) and len(top.targets) == 1 and isinstance(top.targets[0], ast.Name):
        statement.assigns = top.targets[0].id
        if isinstance(top.value, ast.Constant):
            statement.defines, statement.constant = statement.assigns, top.value.value
    for node in ast.walk(top):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and not isinstance(top, DEFINITIONS):
            statement.stores.add(node.id)
        if isinstance(node, ast.Name | ast.Attribute):
            statement.names.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            statement.strings.add(node.value)
        elif isinstance(node, ast.Import):
            statement.modules += [module for alias in node.names for module in with_packages(alias.name)]
        elif isinstance(node, ast.ImportFrom):
            names = tuple(alias.name for alias in node.names)
            statement.names.update(names)
            statement.modules += modules_of(Import(node.module or "", node.level, names), package)
    return statement
