"""Shared memory in which a worker notes what it runs, for its node's pool to read.

A worker cannot be asked when it matters most: while a task holds the GIL, or once a task has killed it. Shared
memory needs no answer, and costs a task two writes to memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import time
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import Any

KEY_BYTES = 1000
SPARE_SLOTS = 8  # for tasks that have left the thread pool, and for coroutines


class Header(ctypes.Structure):
    _fields_ = (
        ("main_thread", ctypes.c_uint64),
        ("peak", ctypes.c_uint64),  # resident bytes, as of its last task's end
        ("is_closing", ctypes.c_bool),  # the one field that the pool writes while the worker lives
    )


class Slot(ctypes.Structure):
    _fields_ = (
        ("finished", ctypes.c_double),  # the seconds of all tasks that have left this slot
        ("started", ctypes.c_double),  # by time.monotonic(), which all processes share. 0 if it is free.
        ("thread", ctypes.c_uint64),
        ("key", ctypes.c_ubyte * KEY_BYTES),  # pickled
        ("input", ctypes.c_char * KEY_BYTES),  # the file that it is at, if it reads several and says so
    )


@dataclass(frozen=True)
class Entry:
    key: Any
    started: float
    thread: int
    input: str = ""


class TaskSlots:
    """One worker's slots, one for each running task. They can be pickled only as an argument of a new process."""

    def __init__(self, threads: int) -> None:
        self.header: Any = RawValue(Header)
        self.slots: Any = RawArray(Slot, threads + SPARE_SLOTS)

    def entries(self) -> list[Entry]:
        found = []
        for slot in self.slots:
            started, key = slot.started, bytes(slot.key) if slot.started else b""
            if started and started == slot.started:  # else the next task may have half written its key
                with contextlib.suppress(Exception):
                    found.append(Entry(pickle.loads(key), started, slot.thread, os.fsdecode(slot.input)))
        return found

    def task_seconds(self, now: float) -> float:
        """The time of finished and running tasks. It may miss a task that is just ending, but never doubles it."""
        total = 0.0
        for slot in self.slots:
            finished, started = slot.finished, slot.started
            total += finished + (max(0, now - started) if started else 0)
        return total

    def clear(self) -> None:
        """Frees the slots of a worker that has died."""
        for slot in self.slots:
            if slot.started:
                leave(slot)


def enter(slot: Slot, key: object, thread: int) -> None:
    pickled = pickle.dumps(key)
    if len(pickled) > KEY_BYTES:
        pickled = pickle.dumps(str(key)[: KEY_BYTES // 5])
    ctypes.memmove(slot.key, pickled, len(pickled))
    slot.input, slot.thread, slot.started = b"", thread, time.monotonic()


def note_input(slot: Slot, path: str) -> None:
    slot.input = os.fsencode(path)[-KEY_BYTES:]


def leave(slot: Slot) -> None:
    started, slot.started = slot.started, 0
    slot.finished += time.monotonic() - started
