"""What the parts of a node share: who we are, and the one way to end the job."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from curator_cluster import files, text
from curator_cluster.errors import Outcome, Problem, cluster_failed
from curator_cluster.jobdir.job import Layout
from curator_cluster.machine.placement import Placement
from curator_cluster.node.processes import Processes
from curator_cluster.node.scratch import Scratch
from curator_cluster.settings import Settings

T = TypeVar("T")


class Node:
    def __init__(
        self, settings: Settings, place: Placement, layout: Layout, scratch: Scratch, environ: dict[str, str]
    ) -> None:
        self.settings, self.place, self.layout, self.scratch = settings, place, layout, scratch
        self.environ = environ
        self.leads = place.rank == 0 and not place.spare
        self.label = f"{place.name} (rank {place.rank})"
        self.processes = Processes()
        self.ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.hurry = asyncio.Event()  # set by a second Ctrl-C: skip every orderly wait
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._print, daemon=True).start()

    def end(self, outcome: Outcome) -> None:
        """The first cause wins; its echoes are dropped."""
        if not self.ended.done():
            self.ended.set_result(outcome)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` beside the rest. If it raises, that ends the job."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def within(self, seconds: float, work: Awaitable[object]) -> bool:
        """Wait for a step of the shutdown, but not for long. True if it finished."""

        async def step() -> None:  # a bare gather() would, once cancelled, log that nobody took its result
            await work

        task, hurry = asyncio.ensure_future(step()), asyncio.ensure_future(self.hurry.wait())
        await asyncio.wait([task, hurry], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        hurry.cancel()
        return not task.cancel() and not task.cancelled() and not task.exception()

    def say(self, message: str) -> None:
        """Printing happens in a thread: a stalled terminal or disk must not stop the pings."""
        self._lines.put(message)

    async def flush(self) -> None:
        printed = threading.Event()
        self._lines.put(printed)
        await off_loop(printed.wait, 5)

    def _print(self) -> None:
        while True:
            item = self._lines.get()
            text.say(item) if isinstance(item, str) else item.set()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Problem):
            self.end(error.outcome)
        elif error:
            trace = "".join(traceback.format_exception(error))
            self.end(cluster_failed(f"curator-cluster itself failed on {self.label}: {error!r}.", trace))


@dataclass(frozen=True)
class Log:
    """A log that earlier attempts may have written to. Only this attempt's part is quoted."""

    path: Path
    descriptor: int
    start: int

    @classmethod
    async def open(cls, path: Path, attempt: str) -> Log:
        def append() -> Log:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            if os.fstat(descriptor).st_size:
                text.write_all(descriptor, f"\n--- attempt {attempt}, {time.ctime()} ---\n".encode())
            return cls(path, descriptor, os.fstat(descriptor).st_size)

        try:
            return await off_loop(append)
        except OSError as error:
            raise Problem(f"cannot write {path} ({error.strerror}): free space there, or move LOGDIR.") from None

    async def quote(self) -> str:
        with contextlib.suppress(asyncio.TimeoutError):
            if lines := await asyncio.wait_for(off_loop(files.tail, self.path, self.start), 2):
                return "\n".join([f"the end of {self.path}:", *(f"  | {line}" for line in lines)])
        return ""


async def off_loop(function: Callable[..., T], *arguments: object) -> T:
    """Call something that may block, such as a shared file system. A hung call cannot hold up our exit."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if result.done() else setter(value))

    def call() -> None:
        try:
            settle(result.set_result, function(*arguments))
        except Exception as error:
            settle(result.set_exception, error)

    threading.Thread(target=call, daemon=True).start()
    return await result
