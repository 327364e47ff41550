"""Finds the files that the user's code reads by a name that it holds or spells, as in `open(args.blocklist)`.

Not every string that names a file can count: a log that the function appends to would be a change at each run.
"""

from __future__ import annotations

import ast
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from curator_cluster.shards.fingerprint import variables
from curator_cluster.shards.fingerprint.bytecode import WRITING_METHODS, WRITING_MODE
from curator_cluster.shards.fingerprint.calls import Scope

# Functions, by their names. A reader has the file as its first argument, and a writer as any.
READER = re.compile(r"open|(read|load|scan)\w*|from_file|from_pretrained|genfromtxt|InferenceSession|Model", re.I)
WRITER = re.compile(r"(download|save|dump|write|to_)\w*|urlretrieve", re.I)
READING_METHODS = ("open", "read_text", "read_bytes")  # of a Path
FOLDER_READER = "from_pretrained"  # others, such as `load_from_disk`, also keep their caches there
JOINS = ("Path", "join", "str", "fspath", "abspath", "realpath", "expanduser")
JOINING_METHODS = ("joinpath", "absolute", "resolve", "expanduser")
LOOKUPS = ("get", "getenv")
CHANGE_BY_THEMSELVES = ("/proc/", "/sys/")
LONGEST_PATH, MAX_CANDIDATES = 4096, 100
PASSES = 4  # so many assignments and helpers may lie between a name and its use, in any order


class NamedFiles:
    """A global or an attribute stands for every text that the code has under that name, in any module or object."""

    def __init__(self) -> None:
        self._scopes: list[Scope] = []
        self._texts: defaultdict[tuple[Scope | None, str], set[str]] = defaultdict(set)  # None: not a local

    def add_code(self, scopes: Sequence[Scope], file: object) -> None:
        self._scopes += scopes
        for scope in scopes if isinstance(file, str) else ():
            self._texts[scope, "__file__"] = {str(file)}

    def add_value(self, name: str, value: object) -> None:
        if isinstance(value, str | PurePath) and len(str(value)) < LONGEST_PATH:
            self._texts[None, name].add(str(value))

    def read(self) -> list[str]:
        """The absolute paths of the files that the code reads."""
        for _ in range(PASSES):
            self._assign()
        found: list[str] = []
        left_out: set[str] = set()
        for scope in self._scopes:
            left_out.update(map(_absolute, self._texts[scope, "__file__"]))
            for call in scope.calls:
                left_out.update(self._paths(_written_by(call), scope))
                found += [path for path in self._paths(_read_by(call), scope) if _counts(path, _name_of(call.func))]
        return [path for path in dict.fromkeys(found) if path not in left_out]

    def _assign(self) -> None:
        """A helper's parameter stands for all that its callers give it."""
        helpers = {scope.name: scope for scope in self._scopes if scope.name}
        for scope in self._scopes:
            for name, value, is_local in scope.assignments:
                self._texts[scope if is_local else None, name] |= self._values(value, scope)
            for call in scope.calls:
                if helper := helpers.get(_name_of(call.func)):
                    by_keyword = [(str(one.arg), one.value) for one in call.keywords]
                    for name, value in [*zip(helper.parameters, call.args, strict=False), *by_keyword]:
                        self._texts[helper, name] |= self._values(value, scope)

    def _paths(self, expressions: Sequence[ast.expr], scope: Scope) -> list[str]:
        return [_absolute(text) for one in expressions for text in sorted(self._values(one, scope))]

    def _values(self, expression: ast.expr, scope: Scope) -> set[str]:
        """Each text that an expression may evaluate to."""

        def combined(parts: Sequence[ast.expr]) -> Iterator[tuple[str, ...]]:
            choices = itertools.product(*(sorted(self._values(part, scope)) for part in parts))
            first = itertools.islice(choices, MAX_CANDIDATES)
            return (texts for texts in first if texts and sum(map(len, texts)) < LONGEST_PATH)

        match expression:
            case ast.Constant(str(text)):
                return {text}
            case ast.Name(name):
                return self._texts[scope, name] | self._texts[None, name]
            case ast.Attribute(inner, "parent") | ast.Call(ast.Attribute(_, "dirname") | ast.Name("dirname"), [inner]):
                return set(map(os.path.dirname, self._values(inner, scope)))
            case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
                return set(self._texts[None, name])
            case ast.FormattedValue(inner):
                return self._values(inner, scope)
            case ast.JoinedStr(parts):
                return set(map("".join, combined(parts)))
            case ast.BinOp(left, ast.Add(), right):
                return set(map("".join, combined([left, right])))
            case ast.BinOp(left, ast.Div(), right):
                return set(itertools.starmap(os.path.join, combined([left, right])))
            case ast.Call(ast.Attribute(inner, "with_name"), [new_name]):
                return {os.path.join(os.path.dirname(path), new) for path, new in combined([inner, new_name])}
            case ast.Call(function, [ast.Constant(str(key)), *default]) if _name_of(function) in LOOKUPS:
                return set(self._texts[None, key] or map("".join, combined(default)))
            case ast.Call(function, [_, *_] as parts) if _name_of(function) in JOINS:
                return set(itertools.starmap(os.path.join, combined(parts)))
            case ast.Call(ast.Attribute(inner, method), parts) if method in JOINING_METHODS:
                return set(itertools.starmap(os.path.join, combined([inner, *parts])))
        return set()


def _name_of(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _owner(call: ast.Call, methods: Sequence[str]) -> list[ast.expr]:
    """The object whose method it calls, if that is one of these."""
    return [call.func.value] if isinstance(call.func, ast.Attribute) and call.func.attr in methods else []


def _read_by(call: ast.Call) -> list[ast.expr]:
    return [*_owner(call, READING_METHODS), *_arguments(call)[:1]] if READER.fullmatch(_name_of(call.func)) else []


def _written_by(call: ast.Call) -> list[ast.expr]:
    if _name_of(call.func) == "open":
        texts = [one.value for one in _arguments(call) if isinstance(one, ast.Constant) and isinstance(one.value, str)]
        return _read_by(call) if any(map(WRITING_MODE.fullmatch, texts)) else []
    return _owner(call, WRITING_METHODS) or (_arguments(call) if WRITER.fullmatch(_name_of(call.func)) else [])


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if path and path.isprintable() else ""


def _counts(path: str, reader: str) -> bool:
    is_there = os.path.isfile(path) or (reader == FOLDER_READER and os.path.isdir(path))
    is_credential = variables.is_credential(Path(path).stem.lstrip("."))
    return is_there and os.access(path, os.R_OK) and not is_credential and not path.startswith(CHANGE_BY_THEMSELVES)
