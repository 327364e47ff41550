"""The calls and assignments of a function as syntax trees, from its bytecode or its source.

From bytecode, only what may spell a file's name is rebuilt: names, attributes, strings, `+`, `/` and calls.
"""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

UNKNOWN = ast.Constant(...)
NAME_LOADS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
NAME_STORES = ("STORE_FAST", "STORE_GLOBAL", "STORE_NAME", "STORE_DEREF")
CALLS = ("CALL", "CALL_FUNCTION", "CALL_METHOD")
CALLS_WITH_KEYWORDS = ("CALL_KW", "CALL_FUNCTION_KW")  # whose names are on the stack
NO_EFFECT = ("PRECALL", "FORMAT_SIMPLE", "RESUME")
# Python 3.10 has an instruction for each operator. Later ones give BINARY_OP a number.
OPERATORS = {0: "BINARY_ADD", 11: "BINARY_TRUE_DIVIDE", 26: "BINARY_SUBSCR"}


class Assignment(NamedTuple):
    name: str  # of a variable or an attribute
    value: ast.expr
    is_local: bool


@dataclass(eq=False)
class Scope:
    """A function, or one statement of a module."""

    name: str = ""  # by which it is called: for `__init__`, that of its class
    parameters: Sequence[str] = ()  # less `self`
    calls: list[ast.Call] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)


def of_bytecode(code: CodeType, steps: Iterable[tuple[str, Any]]) -> Scope:
    scope = Scope(code.co_name, _less_self(code.co_varnames[: code.co_argcount]))
    stack: list[ast.expr] = []
    keywords: tuple[str, ...] = ()

    def pop(count: int) -> list[ast.expr]:
        return [stack.pop() if stack else UNKNOWN for _ in range(count)][::-1]

    for name, argument in steps:
        name = OPERATORS.get(argument, name) if name == "BINARY_OP" else name
        if name in NO_EFFECT or (name == "FORMAT_VALUE" and not argument):
            continue
        if name == "LOAD_CONST":
            stack.append(ast.Constant(argument))
        elif name in NAME_LOADS:
            stack.append(ast.Name(argument, ast.Load()))
        elif name in NAME_STORES:
            scope.assignments.append(Assignment(argument, pop(1)[0], is_local=name == "STORE_FAST"))
        elif name == "STORE_ATTR":
            scope.assignments.append(Assignment(argument, pop(2)[0], is_local=False))
        elif name == "LOAD_ATTR":
            stack.append(ast.Attribute(pop(1)[0], argument, ast.Load()))
        elif name == "BINARY_SUBSCR":
            container, key = pop(2)
            stack.append(ast.Subscript(container, key, ast.Load()))
        elif name in ("BINARY_ADD", "BINARY_TRUE_DIVIDE"):
            left, right = pop(2)
            stack.append(ast.BinOp(left, ast.Add() if name == "BINARY_ADD" else ast.Div(), right))
        elif name == "BUILD_STRING":
            stack.append(ast.JoinedStr(pop(argument)))
        elif name == "KW_NAMES":
            keywords = argument
        elif name in CALLS or name in CALLS_WITH_KEYWORDS:
            if name in CALLS_WITH_KEYWORDS:
                keywords = getattr(pop(1)[0], "value", ())
            scope.calls.append(_call(pop(argument + 1), keywords))
            stack.append(scope.calls[-1])
            keywords = ()
        else:
            number = argument if argument is None or isinstance(argument, int) else 0
            effect = dis.stack_effect(dis.opmap[name], number)
            pop(1 - effect)
            stack += [UNKNOWN] * max(1, effect)
    return scope


def _call(parts: list[ast.expr], keywords: tuple[str, ...]) -> ast.Call:
    function, *arguments = parts
    positional = len(arguments) - len(keywords)
    named = [ast.keyword(name, value) for name, value in zip(keywords, arguments[positional:], strict=True)]
    return ast.Call(function, arguments[:positional], named)


def of_source(top: ast.stmt, owner: str = "") -> Iterator[Scope]:
    """`owner` is the class that it stands in."""
    if isinstance(top, ast.ClassDef):
        yield from (scope for member in top.body for scope in of_source(member, top.name))
        return
    scope = Scope()
    if isinstance(top, ast.FunctionDef | ast.AsyncFunctionDef):
        names = [one.arg for one in (*top.args.posonlyargs, *top.args.args)]
        scope = Scope(owner if top.name == "__init__" else top.name, _less_self(names))
        defaults = zip(reversed(names), reversed(top.args.defaults), strict=False)
        scope.assignments += [Assignment(name, value, is_local=True) for name, value in defaults]
    for node in ast.walk(top):
        match node:
            case ast.Call():
                scope.calls.append(node)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                scope.assignments += _assignments(target, value, is_local=bool(scope.name))
    yield scope


def _assignments(target: ast.expr, value: ast.expr, is_local: bool) -> Iterator[Assignment]:
    match target, value:
        case ast.Name(name), _:
            yield Assignment(name, value, is_local)
        case ast.Attribute(_, name), _:
            yield Assignment(name, value, is_local=False)
        case ast.Tuple(targets), ast.Tuple(values):
            yield from (one for pair in zip(targets, values, strict=False) for one in _assignments(*pair, is_local))


def _less_self(parameters: Sequence[str]) -> list[str]:
    return [name for name in parameters if name not in ("self", "cls")]
