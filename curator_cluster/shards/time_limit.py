"""The warning that a job's time limit is near, which comes as SIGUSR1."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any, ClassVar

TRY_AGAIN = 75  # EX_TEMPFAIL of sysexits.h


class OutOfTime(SystemExit):
    """Ends the script with no traceback, and past any `except Exception`, so that its job can be requeued."""

    def __init__(self) -> None:
        super().__init__(TRY_AGAIN)


class TimeLimit:
    """Takes the signal for as long as it is entered. Python lets only its main thread do so."""

    is_near: ClassVar[bool] = False  # the signal comes once, and holds for every later call too

    def __enter__(self) -> TimeLimit:
        self._can_listen = threading.current_thread() is threading.main_thread()
        self._earlier: Any = signal.getsignal(signal.SIGUSR1)
        if self._can_listen:
            signal.signal(signal.SIGUSR1, self._warned)
        return self

    def __exit__(self, *_: object) -> None:
        if self._can_listen:
            signal.signal(signal.SIGUSR1, self._earlier or signal.SIG_DFL)

    @property
    def is_ours_alone(self) -> bool:
        """Whether the warning has come, and the script has no handler of its own that heard it too."""
        return TimeLimit.is_near and not callable(self._earlier)

    def _warned(self, number: int, frame: FrameType | None) -> None:
        TimeLimit.is_near = True
        if callable(self._earlier):
            self._earlier(number, frame)
