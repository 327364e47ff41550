"""The pauses of every loop that asks again and again: short at first, then ever longer."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator


def growing(first: float, longest: float, factor: float = 1.2) -> Iterator[float]:
    """Seconds, without end."""
    pause = min(first, longest)
    while True:
        yield pause
        pause = min(longest, pause * factor)


def polling(
    wanted: Callable[[], bool] = lambda: True, *, first: float = 0.2, longest: float = 10, timeout: float = math.inf
) -> Iterator[None]:
    """Yields at once, and again after each pause, while `wanted` and until the timeout."""
    deadline = time.monotonic() + timeout
    for pause in growing(first, longest):
        if not wanted() or time.monotonic() >= deadline:
            return
        yield
        if wanted():
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
