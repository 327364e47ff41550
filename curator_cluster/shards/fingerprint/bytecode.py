"""Reads one function's bytecode: what it does, without its comments, docstring and line numbers, and what it names.

The source file will not do. It may have been edited since it was imported, and a notebook's cell has none.
"""

from __future__ import annotations

import bisect
import dis
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from curator_cluster.shards.fingerprint import calls

# These depend on how the source is laid out, or on what else stands in its file.
LAYOUT_ONLY = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
SAME_AS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_BORROW": "LOAD_FAST", "LOAD_FAST_CHECK": "LOAD_FAST"}
OF_A_CLASS_BODY = ("__doc__", "__firstlineno__")
FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
WRITING_METHODS = ("write_text", "write_bytes", "touch", "unlink")
WRITING_MODE = re.compile(r"[wax][bt]?\+?")


class Step(NamedTuple):
    name: str
    argument: object


class Use(NamedTuple):
    """One place that names a global or a closure's variable, as `rules.MIN_WORDS` names `rules`."""

    name: str
    is_global: bool
    attributes: tuple[str, ...]
    is_write: bool  # if it is a path, that file is written here


class Import(NamedTuple):
    module: str
    level: int  # the dots before it
    names: tuple[str, ...]


@dataclass
class Reading:
    text: str = ""
    uses: list[Use] = field(default_factory=list)
    imports: list[Import] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # of every global and attribute
    scopes: list[calls.Scope] = field(default_factory=list)  # its own, then those inside it


def read(code: CodeType) -> Reading:
    reading = Reading()
    reading.text = _describe(code, reading, set(code.co_freevars))
    return reading


def _describe(code: CodeType, reading: Reading, closure: set[str]) -> str:
    """With the functions, classes and comprehensions inside it. `closure` has the outermost function's variables."""

    def constant(value: object) -> str:
        if isinstance(value, CodeType):
            return _describe(value, reading, closure & set(value.co_freevars))
        if isinstance(value, tuple | frozenset):
            items = list(map(constant, value))
            return f"({', '.join(items)})" if isinstance(value, tuple) else f"{{{', '.join(sorted(items))}}}"
        if isinstance(value, str):
            reading.strings.add(value)
        return hex(value) if type(value) is int else repr(value)

    steps, handlers = _steps(code)
    reading.names.update(code.co_names)
    reading.uses += _uses(steps, closure)
    reading.scopes.append(calls.of_bytecode(code, steps))
    for index, step in enumerate(steps):
        if step.name == "IMPORT_NAME":
            level, names = steps[index - 2].argument, steps[index - 1].argument
            assert isinstance(level, int)
            reading.imports.append(Import(str(step.argument), level, names if isinstance(names, tuple) else ()))
    words = [f"{name} {constant(value) if name in ('LOAD_CONST', 'KW_NAMES') else value}" for name, value in steps]
    counts = (code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount)
    return f"code({code.co_varnames[: sum(counts[1:])]} {counts} {code.co_flags & FLAGS} {'; '.join(words)} {handlers})"


def _steps(code: CodeType) -> tuple[list[Step], list[tuple[int, ...]]]:
    """The code's instructions, and its table of exception handlers. Both count instructions, not bytes."""
    bytecode = dis.Bytecode(code)
    kept = [one for one in bytecode if one.opname not in LAYOUT_ONLY]
    dropped = {
        one.offset
        for value, store in itertools.pairwise(kept)
        for one in (value, store)
        if store.opname == "STORE_NAME" and store.argval in OF_A_CLASS_BODY
    }
    parts = [(one, step) for one in kept if one.offset not in dropped for step in _split(one, code)]
    offsets = [one.offset for one, _ in parts]

    def place(offset: int) -> int:
        return bisect.bisect_left(offsets, offset)

    jumps = {*dis.hasjrel, *dis.hasjabs}
    steps = [Step(step.name, place(one.argval)) if one.opcode in jumps else step for one, step in parts]
    entries = getattr(bytecode, "exception_entries", ())  # since Python 3.11
    spans = [(place(one.start), place(one.end), place(one.target)) for one in entries]
    return steps, [(index, target) for start, end, target in spans for index in range(start, end)]


def _split(one: dis.Instruction, code: CodeType) -> list[Step]:
    """Python 3.13 joins two instructions into one if they stand on the same line."""
    if one.opcode in dis.hasconst:
        return [Step(one.opname, code.co_consts[one.arg or 0])]
    if isinstance(one.argval, tuple) and "FAST" in one.opname:
        names = re.findall("LOAD_FAST|STORE_FAST", one.opname)
        return [Step(name, argument) for name, argument in zip(names, one.argval, strict=True)]
    return [Step(SAME_AS.get(one.opname, one.opname), one.argval if isinstance(one.argval, str) else one.arg)]


def _uses(steps: Sequence[Step], closure: set[str]) -> Iterator[Use]:
    for index, (kind, name) in enumerate(steps):
        if kind in GLOBALS or (kind in CELLS and name in closure):
            end = index + 1
            while steps[end].name == "LOAD_ATTR":
                end += 1
            attributes = tuple(str(step.argument) for step in steps[index + 1 : end])
            is_opened = attributes[-1:] == ("open",) or (index and steps[index - 1].argument == "open")
            has_writing_mode = steps[end].name == "LOAD_CONST" and WRITING_MODE.fullmatch(str(steps[end].argument))
            is_write = (is_opened and has_writing_mode) or (attributes and attributes[-1] in WRITING_METHODS)
            yield Use(str(name), kind in GLOBALS, attributes, bool(is_write))
