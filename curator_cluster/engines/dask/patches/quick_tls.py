"""Keeps TLS quick in a process where another thread runs Python.

Python decrypts one record of 16 KiB for each call, and gives the GIL up for it. A busy thread then keeps the GIL for a
whole switch interval, 5 ms, which leaves 3 MiB/s. So we read all records that have arrived in one go. During a large
read or write, which never blocks, we ask for the GIL back almost at once.

This is also a preload for the clients of a job, whose Python may not have our package. So it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable

RECORD = 2**14  # bytes, the most that TLS puts into one
SHORT_INTERVAL = 10e-6  # seconds. A much shorter wait ends before it sleeps, and starves a task on the same core.
ROUNDING = 0.5e-6  # Python cuts an interval down to whole microseconds, so restoring one could shorten it
# Linux lets a timed wait last 50 microseconds longer, unless the thread asks for less.
PR_SET_TIMERSLACK, FINEST_SLACK, USUAL_SLACK = 29, ctypes.c_ulong(1), ctypes.c_ulong(0)


def dask_setup(client: object) -> None:
    with contextlib.suppress(Exception):  # if it does not fit, the job's servers have said so
        install()


def install() -> None:
    from tornado.iostream import SSLIOStream

    read_record: Callable[..., int | None] = SSLIOStream.read_from_fd
    write: Callable[..., int] = SSLIOStream.write_to_fd
    if read_record.__name__ == "read_records":  # the job's copy of this file may meet the package's
        return
    hurry = Hurry()

    def read_records(self: SSLIOStream, buf: bytearray | memoryview) -> int | None:
        if len(buf) <= RECORD or not isinstance(buf, memoryview):  # only `read_into` knows that more is to come
            return read_record(self, buf)
        with hurry:
            if filled := read_record(self, buf):
                # An error, even "nothing more yet", must not cost what was read. Tornado's next call meets it again.
                with contextlib.suppress(OSError):
                    while filled < len(buf) and (count := self.socket.read(RECORD, buf[filled:])):
                        filled += count
            return filled

    def write_records(self: SSLIOStream, data: memoryview) -> int:
        if len(data) <= RECORD:
            return write(self, data)
        with hurry:
            return write(self, data)

    SSLIOStream.read_from_fd, SSLIOStream.write_to_fd = read_records, write_records


class Hurry:
    """The interval is the whole process's, which may have several event loops. The last one out restores it."""

    def __init__(self) -> None:
        self._lock, self._inside, self._usual = threading.Lock(), 0, 0.0
        self._prctl = ctypes.PyDLL(None).prctl if sys.platform == "linux" else lambda *_: 0  # PyDLL keeps the GIL
        os.register_at_fork(after_in_child=self._start_afresh)

    def __enter__(self) -> None:
        self._prctl(PR_SET_TIMERSLACK, FINEST_SLACK)
        with self._lock:
            if not self._inside:
                self._usual = sys.getswitchinterval()
            self._inside += 1
            sys.setswitchinterval(SHORT_INTERVAL + ROUNDING)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._inside == 1:
                self._restore()
            self._inside -= 1
        self._prctl(PR_SET_TIMERSLACK, USUAL_SLACK)

    def _restore(self) -> None:
        if abs(sys.getswitchinterval() - SHORT_INTERVAL) < ROUNDING:  # else a task has set its own meanwhile
            sys.setswitchinterval(self._usual + ROUNDING)

    def _start_afresh(self) -> None:
        """A task may fork while the event loop is inside."""
        if self._inside:
            self._restore()
        self._lock, self._inside = threading.Lock(), 0
