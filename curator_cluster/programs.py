"""Runs another program to its end, with a deadline and a plain error."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from typing import Any

from curator_cluster import text
from curator_cluster.errors import BadInput, Problem


def call(argv: Sequence[str], timeout: float, **options: Any) -> subprocess.CompletedProcess[str]:
    options.setdefault("stdin", subprocess.DEVNULL)
    try:
        return subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=timeout, **options)
    except FileNotFoundError:
        raise BadInput(
            f"there is no `{argv[0]}` on PATH here: install it, or submit from a machine that has it."
        ) from None
    except subprocess.TimeoutExpired:
        raise Problem(f"`{argv[0]}` gave no answer in {text.duration(timeout)}.") from None
