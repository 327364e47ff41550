"""Gets the stacks of a worker's threads. Python's faulthandler writes them to a pipe, without the GIL."""

from __future__ import annotations

import asyncio
import contextlib
import linecache
import os
import re
from multiprocessing.connection import Connection

from distributed import Nanny

from curator_cluster import masking
from curator_cluster.engines.dask.worker import task_tracker

ANSWER_TIMEOUT = 1  # seconds for a worker that has its GIL to spare
DUMP_TIMEOUT = 2
MAX_FRAMES = 30
PIPE_BYTES = 2**20  # more than a pipe holds
THREAD = re.compile(r"^(?:Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
FRAME = re.compile(r'File "(.*)", line (\S+) in (.*)')
ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")  # a dump has only ASCII
DASKS_OWN = ("/dask/_task_spec.py", "/distributed/worker.py")  # these, and all outside them, only call the task

Frame = tuple[str, str, str]  # the file, the line and the function


async def of_threads(nanny: Nanny, dumps: Connection, main_thread: int) -> dict[int, list[Frame]]:
    """The stacks by thread, outermost frame first. Empty if the worker is frozen."""
    descriptor, loop = dumps.fileno(), asyncio.get_running_loop()
    with contextlib.suppress(BlockingIOError):  # what is left of an earlier dump
        os.read(descriptor, PIPE_BYTES)
    written, is_whole = bytearray(), asyncio.Event()

    def read() -> None:
        written.extend(os.read(descriptor, PIPE_BYTES))
        if f"{main_thread:x}".encode() in written:  # it comes last
            is_whole.set()

    loop.add_reader(descriptor, read)
    try:
        await _ask_for_dump(nanny)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(is_whole.wait(), DUMP_TIMEOUT)
    finally:
        loop.remove_reader(descriptor)
    return parse(written.decode(errors="replace"))


async def _ask_for_dump(nanny: Nanny) -> None:
    """The signal is the second choice: it is safe only while the threads stand still, as when one holds the GIL."""
    try:
        await asyncio.wait_for(nanny.rpc(nanny.worker_address).curator_cluster_dump(), ANSWER_TIMEOUT)
    except (asyncio.TimeoutError, OSError):
        with contextlib.suppress(ProcessLookupError):
            if nanny.pid:
                os.kill(nanny.pid, task_tracker.DUMP_SIGNAL)


def parse(dump: str) -> dict[int, list[Frame]]:
    threads = {}
    for thread, lines in THREAD.findall(dump):
        frames = FRAME.findall(lines)  # innermost first
        own = next((index for index, (file, _, _) in enumerate(frames) if index and file.endswith(DASKS_OWN)), None)
        threads[int(thread, 16)] = frames[:own][:MAX_FRAMES][::-1]
    return threads


def in_words(frame: Frame, script: str | None) -> tuple[str, str]:
    """A frame's place, and its source line if it is the user's own. `script` holds the functions that came by value."""
    file, line, function = frame
    file = (
        script
        if script and file == task_tracker.NO_FILE
        else ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), file)
    )
    is_own = file == script or task_tracker.is_the_users(file)
    source = linecache.getline(file, int(line)).strip() if is_own and line.isdecimal() else ""
    return task_tracker.frame_in_words(file, line, function), masking.short(source, 200)
