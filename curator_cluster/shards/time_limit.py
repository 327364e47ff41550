"""Handles the two signals that stop a job: SIGUSR1 before its time limit, and SIGTERM, as at preemption."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ClassVar

from curator_cluster.errors import TRY_AGAIN
from curator_cluster.jobdir.job import INSIDE
from curator_cluster.settings import SETTINGS

LONGEST_GRACE = 300  # seconds for the running shards after SIGTERM, unless the job's grace period is over sooner
JOB_ANSWER = 10  # seconds for the job to end the command, once it has heard that the call has stopped


class OutOfTime(SystemExit):
    """Ends the script with no traceback, and past any `except Exception`, so that its job can be requeued."""

    def __init__(self) -> None:
        super().__init__(TRY_AGAIN)


class Terminated(BaseException):
    """SIGTERM has come. It ends the script once the call has put its files in order."""


@contextlib.contextmanager
def _listening(number: int, heard: Callable[[], None]) -> Iterator[bool]:
    """Yields whether the script has a handler of its own, which is still called. Only the main thread can listen."""
    earlier = signal.getsignal(number)

    def handle(number: int, frame: FrameType | None) -> None:
        heard()
        if callable(earlier):
            earlier(number, frame)

    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    signal.signal(number, handle)
    try:
        yield callable(earlier)
    finally:
        if signal.getsignal(number) is handle:
            signal.signal(number, earlier or signal.SIG_DFL)


class TimeLimit:
    is_near: ClassVar[bool] = False  # the signal comes once, and holds for every later call too

    def __init__(self) -> None:
        self.terminated: float | None = None  # when SIGTERM came
        self._has_own_handler = False
        deadline = os.environ.get(SETTINGS["deadline"].variables[0]) or os.environ.get("SLURM_JOB_END_TIME", "")
        self._deadline = int(deadline) if deadline.isdecimal() else math.inf

    @contextlib.contextmanager
    def taking_warning(self) -> Iterator[None]:
        def warned() -> None:
            TimeLimit.is_near = True

        with _listening(signal.SIGUSR1, warned) as self._has_own_handler:
            try:
                yield
            except Terminated:
                signal.raise_signal(signal.SIGTERM)
                raise

    @contextlib.contextmanager
    def delaying_sigterm(self) -> Iterator[None]:
        """Delays SIGTERM, unless the script has its own use for the signal."""

        def terminated() -> None:
            self.terminated = self.terminated or time.monotonic()

        is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        try:
            with _listening(signal.SIGTERM, terminated) if is_free else contextlib.nullcontext():
                yield
        except Exception:
            if not self.terminated:  # else the cluster is going too, and the error only follows from that
                raise
        if self.terminated:
            raise Terminated

    @property
    def is_stopping(self) -> bool:
        return TimeLimit.is_near or self.terminated is not None

    @property
    def is_up(self) -> bool:
        """Whether even the running shards must be given up. Only in a job do the workers outlast SIGTERM."""
        grace = LONGEST_GRACE if INSIDE in os.environ and not TimeLimit.is_near else 0
        return self.terminated is not None and time.monotonic() - self.terminated >= grace

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.time()

    @property
    def took_warning(self) -> bool:
        """Whether the warning has come, and the script has no handler of its own that heard it too."""
        return TimeLimit.is_near and not self._has_own_handler

    def stop_script(self, tell_job: Callable[[], None], *, is_heard: bool) -> OutOfTime:
        """A shell around the script would go on to its next line. So the job ends the command, with SIGTERM.

        The script outlives that signal, and ends by the exception that is returned, through its `finally` blocks.
        """
        heard: list[int] = []
        expects_signal = is_heard and threading.current_thread() is threading.main_thread()
        if expects_signal:
            signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
        tell_job()
        deadline = time.monotonic() + JOB_ANSWER
        while expects_signal and not heard and time.monotonic() < deadline:
            time.sleep(0.02)
        return OutOfTime()
