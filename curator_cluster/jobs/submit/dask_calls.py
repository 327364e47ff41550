"""Finds, before a Ray job is queued, a script that is sure to call what needs Dask.

One script may serve both engines, so a call under a condition does not count. That one is refused when it is made.
"""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from curator_cluster.engines.registry import RAY
from curator_cluster.errors import BadInput
from curator_cluster.jobfile import JobFile
from curator_cluster.settings import shell_text

NEED_DASK = {"curator_cluster.map_shards": "map_shards", "curator_cluster.stage": "cc.stage"}
NEED_NO_CLUSTER = {"client", "dry_run", None}  # keywords of map_shards. None is `**options`, which may hold either.
PLAIN_STATEMENTS = (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return)
MAY_NOT_RUN = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def check(spec: JobFile) -> None:
    for whole in spec.chosen_wholes:
        for script in shell_text.python_scripts(whole.run) if whole.engine is RAY else ():
            if found := first_in(Path(whole.workdir or os.getcwd(), script)):
                raise BadInput(f"{script}, line {found[0]}: {RAY.refusal(found[1])}")


def first_in(script: Path) -> tuple[int, str] | None:
    """The line and the name. A script that cannot be read here is left to the nodes."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
    imported = dict(_imports(tree))
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list}
    for call in _sure_calls(tree.body, functions):
        first, dot, rest = ast.unparse(call.func).partition(".")
        if (rest or first).endswith(("Client", "client", "Cluster", "connect")):  # it may make a Dask cluster itself
            return None
        name = NEED_DASK.get(imported.get(first, "") + dot + rest)
        if name and not (name == "map_shards" and NEED_NO_CLUSTER & {keyword.arg for keyword in call.keywords}):
            return call.lineno, name
    return None


def _imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Each local name, with what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((alias.asname or alias.name, module + alias.name) for alias in node.names)


def _sure_calls(body: Sequence[ast.stmt], functions: dict[str, ast.FunctionDef]) -> Iterator[ast.Call]:
    """It takes each function out of `functions` as it enters it."""
    for statement in body:
        is_main = isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
        if isinstance(statement, ast.If | ast.With) and (is_main or isinstance(statement, ast.With)):
            yield from _sure_calls(statement.body, functions)
        elif isinstance(statement, PLAIN_STATEMENTS):
            for call in _calls_in(statement):
                yield call
                if function := functions.pop(ast.unparse(call.func), None):
                    yield from _sure_calls(function.body, functions)
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef) and any(map(_leaves, ast.walk(statement))):
            return


def _calls_in(node: ast.AST) -> Iterator[ast.Call]:
    for child in (child for child in ast.iter_child_nodes(node) if not isinstance(child, MAY_NOT_RUN)):
        yield from _calls_in(child)
        if isinstance(child, ast.Call):
            yield child


def _leaves(node: ast.AST) -> bool:
    is_exit = isinstance(node, ast.Call) and ast.unparse(node.func) in ("exit", "sys.exit")
    return (
        is_exit or isinstance(node, ast.Return) or (isinstance(node, ast.Raise) and "SystemExit" in ast.unparse(node))
    )
