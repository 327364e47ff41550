"""Helpers for a node's event loop: tasks whose errors are reported, blocking calls in threads, and printing."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from curator_cluster import text
from curator_cluster.errors import Outcome, Problem, cluster_failed
from curator_cluster.protocol import timeouts

T = TypeVar("T")


async def off_loop(function: Callable[..., T], *arguments: object) -> T:
    """Call something that may block, such as a shared file system. A hung call cannot hold up our exit."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: object) -> None:
        if not result.done():
            setter(value)

    def call() -> None:
        reply: tuple[Callable[[Any], None], object]
        try:
            reply = result.set_result, function(*arguments)
        except Exception as error:
            reply = result.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, *reply)

    threading.Thread(target=call, daemon=True).start()
    return await result


class Console:
    """Prints from a thread: a stalled terminal or disk must not stop the pings."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._print, daemon=True).start()

    def say(self, message: str) -> None:
        self._lines.put(message)

    async def flush(self) -> None:
        printed = threading.Event()
        self._lines.put(printed)
        await off_loop(printed.wait, timeouts.FLUSH_OUTPUT)

    def _print(self) -> None:
        while True:
            item = self._lines.get()
            if isinstance(item, str):
                text.say(item)
            else:
                item.set()


class Tasks:
    def __init__(self, label: str, console: Console, on_failure: Callable[[Outcome], None]) -> None:
        self.label, self.console, self.on_failure = label, console, on_failure
        self.hurry = asyncio.Event()  # set by a second Ctrl-C: skip every orderly wait
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` beside the rest. If it raises, that ends the node."""
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def within(self, seconds: float, work: Awaitable[object]) -> None:
        """Wait for a step of the shutdown, but not for long."""

        async def step() -> None:  # a bare gather() would, once cancelled, log that nobody took its result
            await work

        task, hurry = self.start(step()), self.start(self.hurry.wait())
        await asyncio.wait([task, hurry], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        task.cancel()
        hurry.cancel()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Problem):
            self.on_failure(error.outcome)
        elif error:  # printed here, because the job may have its verdict already
            trace = "".join(traceback.format_exception(error))
            self.console.say(trace)
            self.on_failure(cluster_failed(f"curator-cluster itself failed on {self.label}: {error!r}.", trace))


class Inbox:
    """The first message of each kind and generation, for whoever waits for it.

    The rules' own deadlines end each wait.
    """

    def __init__(self) -> None:
        self._newest: dict[type, Any] = {}
        self._changed = asyncio.Event()

    def put(self, message: object) -> None:
        if not self.has(type(message), _generation(message)):
            self._newest[type(message)] = message
            self._changed.set()

    def has(self, kind: type, generation: int = 0) -> bool:
        return kind in self._newest and _generation(self._newest[kind]) >= generation

    async def get(self, kind: type[T], generation: int = 0) -> T:
        """The message of this generation, or of a later one."""
        await self.until(lambda: self.has(kind, generation))
        message: T = self._newest[kind]
        return message

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


def _generation(message: object) -> int:
    return getattr(message, "generation", 0)
