"""The worker plugin that notes each running task in its task slot, and reports why a task failed."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import functools
import inspect
import logging
import os
import resource
import shutil
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

import distributed
from distributed import Status, Worker, WorkerPlugin

from curator_cluster import masking, records, text
from curator_cluster.engines.dask import log_setup
from curator_cluster.engines.dask.worker import task_slots
from curator_cluster.engines.dask.worker.task_slots import TaskSlots

TOPIC = "curator-cluster"  # of our events, which hold a `Raised`
INPUT_TOPIC = "curator-cluster-input"  # of those that hold a `SlowInput`
SLOW_INPUT = 0.2  # seconds
NO_FILE = "<dynamic-code>"  # what cloudpickle calls the file of a script's function; only its globals keep the name
DUMP_SIGNAL = signal.SIGWINCH  # nothing else gives it a meaning here, and by default it does no harm
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
FULL = 2**24  # free bytes, below which a disk counts as full
WRITE_TO_SCRATCH = ("/partd/", "/zict/", "/distributed/shuffle/")


@dataclass
class Raised:
    """Dask sends an exception's repr, which lacks an OSError's file and holds a UnicodeError's whole input."""

    key: str = ""
    error: str = ""
    message: str = ""
    where: str = ""
    is_scratch_full: bool = False


@dataclass
class SlowInput:
    """The input on which a slow task has spent its time."""

    key: str
    input: str


def task_runners() -> tuple[Any, Any]:
    """Raises if Dask runs its tasks in another way by now."""
    run, run_async = distributed.worker._run_task, distributed.worker._run_task_async
    if list(inspect.signature(run).parameters).index("key") != 3:
        raise RuntimeError("_run_task takes other arguments")
    return run, run_async


class TaskTracker(WorkerPlugin):
    name = "curator-cluster-task-tracker"

    def __init__(
        self, own_slots: TaskSlots, dumps: Connection, scratch: str, log_level: str, *, sees_tasks: bool
    ) -> None:
        self.task_slots, self.dumps, self.scratch = own_slots, dumps, scratch
        self.log_level, self.sees_tasks = log_level, sees_tasks

    def setup(self, worker: Worker) -> None:
        self.worker, self.header = worker, self.task_slots.header
        self.free = list(reversed(self.task_slots.slots))
        self.header.main_thread = threading.get_ident()
        log_setup.show_tasks_logging(str(worker.name), self.log_level)
        log_setup.mute_when(lambda: self.header.is_closing)
        log_setup.drop_false_alarm(lambda: worker.status == Status.closed)
        logging.getLogger("distributed.spill").addFilter(self._notice_failed_spill)

        os.set_inheritable(self.dumps.fileno(), False)
        faulthandler.enable(2)
        faulthandler.register(DUMP_SIGNAL, self.dumps.fileno())
        worker.handlers["curator_cluster_dump"] = lambda: faulthandler.dump_traceback(self.dumps.fileno())
        worker.curator_cluster_note_input = self._note_input  # for `map_shards`, whose task may have several
        if self.sees_tasks:
            self._wrap(*task_runners())

    def _wrap(self, run: Callable[..., Any], run_async: Callable[..., Any]) -> None:
        # There is no `finally`: these raise only for sys.exit(), and the slot must then show which task called it.
        @functools.wraps(run)
        def run_task(task: Any, data: Any, state: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
            slot = self._enter(key)
            return self._leave(slot, key, run(task, data, state, key, *args, **kwargs))

        @functools.wraps(run_async)
        async def run_task_async(task: Any, *args: Any, **kwargs: Any) -> Any:
            slot = self._enter(task.key)
            return self._leave(slot, task.key, await run_async(task, *args, **kwargs))

        distributed.worker._run_task, distributed.worker._run_task_async = run_task, run_task_async

    def _enter(self, key: object) -> task_slots.Slot | None:
        try:
            slot: task_slots.Slot = self.free.pop()
        except IndexError:  # it runs unseen
            return None
        task_slots.enter(slot, key, threading.get_ident())
        return slot

    def _note_input(self, path: str) -> None:
        for slot in self.task_slots.slots:
            if slot.started and slot.thread == threading.get_ident():
                task_slots.note_input(slot, path)

    def _leave(self, slot: task_slots.Slot | None, key: object, result: dict[str, Any]) -> dict[str, Any]:
        if slot is not None:
            if slot.input and time.monotonic() - slot.started > SLOW_INPUT:
                slow = SlowInput(ascii(key), masking.short(os.fsdecode(slot.input), 300))
                self.worker.log_event(INPUT_TOPIC, records.to_json(slow))
            task_slots.leave(slot)
            self.free.append(slot)
        self.header.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
        if "actual_exception" in result:
            with contextlib.suppress(Exception):  # the exception's __str__ is the user's code
                self._tell(_describe(key, result["actual_exception"], self.scratch))
        return result

    def _notice_failed_spill(self, record: logging.LogRecord) -> bool:
        """Dask keeps the data in memory, and only logs this."""
        if record.exc_info and _is_out_of_space(record.exc_info[1]):
            self._tell(Raised(is_scratch_full=True))
        return True

    def _tell(self, raised: Raised) -> None:
        """Sends the error to the scheduler, on the same stream as the task's end and ahead of it."""
        self.worker.log_event(TOPIC, records.to_json(raised))


def _describe(key: object, error: BaseException, scratch: str) -> Raised:
    own = [
        frame_in_words(_file_of(frame), line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == "__main__" or is_the_users(frame.f_code.co_filename)
    ]
    return Raised(
        key=ascii(key),
        error=text.short(type(error).__name__, 80),
        message=masking.short(str(error), 300),
        where=own[-1] if own else "",
        is_scratch_full=any(_has_filled(scratch, cause) for cause in _chain(error)),
    )


def _file_of(frame: FrameType) -> str:
    file = frame.f_code.co_filename
    return str(frame.f_globals.get("__file__", file)) if file == NO_FILE else file


def frame_in_words(file: str, line: object, function: str) -> str:
    place = f"line {line}" if file == NO_FILE else f"{file}:{line}"
    return text.short(f"{place} in {function}", 300)


def is_the_users(file: str) -> bool:
    is_installed = "site-packages/" in file or "dist-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))
    return file.endswith(".py") and not is_installed


def _chain(error: BaseException) -> Iterator[BaseException]:
    """An exception and its first few causes. A chain may be a ring."""
    for _ in range(10):
        yield error
        if not (behind := error.__cause__ or error.__context__):
            return
        error = behind


def _is_out_of_space(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _has_filled(scratch: str, error: BaseException) -> bool:
    """A task may as well have filled the disk of its output."""
    if type(error).__name__ == "P2POutOfDiskError":
        return True
    if not _is_out_of_space(error):
        return False
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return (
        str(getattr(error, "filename", "")).startswith(scratch)
        or any(library in file for file in files for library in WRITE_TO_SCRATCH)
        or shutil.disk_usage(scratch).free < FULL
    )
