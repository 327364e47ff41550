"""Sets a worker's working directory and import path for each connected script.

A process has one working directory. While tasks of one folder run, those of another wait or go back to the scheduler.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import dask
import distributed
from distributed import Reschedule, Worker, WorkerPlugin

from curator_cluster.engines.dask import user_modules
from curator_cluster.engines.dask.worker import task_tracker
from curator_cluster.errors import Problem

# Annotations of a task: where it runs, if that is not the usual folder; and why it may not run at all.
FOLDER, REFUSAL = "curator_cluster_folder", "curator_cluster_refusal"
START = os.getcwd()  # the job's working directory, whose path may differ from node to node
NOWHERE = "/proc"  # for a folder that this node lacks. Not even root can make a file there, so none goes astray.
WAIT_FOR_FOLDER = 1  # seconds. After that the thread is freed, as the tasks that hold the folder may need it.


class WorkingDirectory:
    """Folders are named as in `ScriptFolders`. None stands for the usual one."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._usual = os.curdir
        self._folder: str | None = None
        self._tasks = 0  # that run in `_folder`
        self._afterwards: str | None = None  # where to go once they have ended

    def set_usual(self, folder: str) -> None:
        with self._changed:
            if folder != self._usual and self._tasks:  # they were cancelled, and still run
                self._folder, self._afterwards = self._folder or self._usual, folder
            elif folder != self._usual:
                _change_directory(folder)
            self._usual = folder

    def enter(self, folder: str | None, timeout: float) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._tasks or self._folder == folder, timeout):
                return False
            if folder and not self._tasks:
                self._afterwards = self._usual
                _change_directory(folder)
            self._folder = folder
            self._tasks += 1
            return True

    def leave(self) -> None:
        with self._changed:
            self._tasks -= 1
            if not self._tasks:
                if self._afterwards:
                    _change_directory(self._afterwards)
                self._afterwards = None
                self._changed.notify_all()


_working_directory = WorkingDirectory()


@dataclass
class ScriptFolders(WorkerPlugin):
    """A plugin, so that a worker which restarts follows too. A folder inside `START` is named relative to it."""

    directory: str  # the usual working directory
    first_paths: list[str]  # of the script that found the cluster free
    last_paths: list[str]  # of those that came beside it, which must hide none of its modules
    forgets: bool = False  # modules that are out of date, as no task needs them any more
    name = "curator-cluster-script"

    def setup(self, worker: object) -> None:
        first, last = list(map(_on_this_node, self.first_paths)), list(map(_on_this_node, self.last_paths))
        sys.path[:] = dict.fromkeys([*first, *sys.path, *last])
        for folder in (*first, *last):
            sys.path_importer_cache.pop(folder, None)  # its listing may be out of date
        pinned_anew = user_modules.load_pinned()
        if self.forgets:
            user_modules.forget_outdated([*first, *last], pinned_anew)
        _working_directory.set_usual(self.directory)


def for_all_nodes(folder: str) -> str:
    return os.path.relpath(folder, START) if os.path.commonpath([folder, START]) == START else folder


def _on_this_node(folder: str) -> str:
    return os.path.normpath(os.path.join(START, folder))


def _change_directory(folder: str) -> None:
    try:
        os.chdir(_on_this_node(folder))
    except OSError as error:
        _warn_once(f"Cannot enter the script's directory, so the relative paths of its tasks will fail: {error}")
        os.chdir(NOWHERE)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("distributed.worker").warning(message)


def run_tasks_in_their_folders(worker: Worker) -> None:
    """Raises if Dask runs its tasks in another way by now."""
    run, run_async = task_tracker.task_runners()

    @contextlib.contextmanager
    def turn(key: object, timeout: float) -> Iterator[Exception | None]:
        """Gives what the task must raise in place of running, if it cannot."""
        annotations = getattr(worker.state.tasks.get(key), "annotations", None) or {}
        folder = annotations.get(FOLDER)
        if REFUSAL in annotations:
            yield Problem(annotations[REFUSAL])
        elif not _working_directory.enter(folder, timeout):
            yield Reschedule()
        else:
            try:
                with dask.annotate(**{FOLDER: folder}) if folder else contextlib.nullcontext():  # for its own tasks
                    yield None
            finally:
                _working_directory.leave()

    @functools.wraps(run)
    def run_task(task: Any, data: Any, state: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        with turn(key, WAIT_FOR_FOLDER) as refusal:
            return run(_raising(refusal) if refusal else task, data, state, key, *args, **kwargs)

    @functools.wraps(run_async)
    async def run_task_async(task: Any, *args: Any, **kwargs: Any) -> Any:
        with turn(task.key, 0) as refusal:
            if isinstance(refusal, Reschedule):
                await asyncio.sleep(WAIT_FOR_FOLDER)  # the event loop cannot wait on the lock
            return await run_async(_raising(refusal) if refusal else task, *args, **kwargs)

    distributed.worker._run_task, distributed.worker._run_task_async = run_task, run_task_async


def _raising(error: Exception) -> Callable[[object], None]:
    def task(data: object) -> None:
        raise error

    return task
