"""Runs another program to its end, with a deadline and a plain error."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

from curator_cluster import text
from curator_cluster.errors import BadInput, Problem

_reaping = threading.Lock()
_reaped: dict[int, tuple[float, int]] = {}  # by process id: when `reap` took its status, and that status


def call(argv: Sequence[str], timeout: float, **options: Any) -> subprocess.CompletedProcess[str]:
    options.setdefault("stdin", subprocess.DEVNULL)
    try:
        return run(argv, timeout, text=True, errors="replace", **options)
    except FileNotFoundError:
        raise BadInput(
            f"there is no `{argv[0]}` on PATH here: install it, or submit from a machine that has it."
        ) from None
    except subprocess.TimeoutExpired:
        raise Problem(f"`{argv[0]}` gave no answer in {text.duration(timeout)}.") from None


def run(
    argv: Sequence[str], timeout: float, given: bytes | None = None, **options: Any
) -> subprocess.CompletedProcess[Any]:
    """`subprocess.run`, which would report 0 for a child whose status `reap` has taken."""
    began = time.monotonic()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as child:
        try:
            stdout, stderr = child.communicate(given, timeout)
        finally:
            child.kill()
    with _reaping:
        when, status = _reaped.pop(child.pid, (0, 0))
    return subprocess.CompletedProcess(argv, status if when >= began else child.returncode, stdout, stderr)


def reap() -> list[tuple[int, int]]:
    """For a process that adopts orphans: the id and the status of each child that has ended, whoever started it."""
    ended = []
    with _reaping, contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
            _reaped[child[0]] = time.monotonic(), ended[-1][1]
    return ended
