"""Where a worker's threads stand. Python's faulthandler writes that without the GIL, to a pipe of the pool's."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from multiprocessing.connection import Connection

from distributed import Nanny

from curator_cluster.workers import witness

ANSWER_TIMEOUT = 1  # seconds for a worker that has its GIL to spare
DUMP_TIMEOUT = 2
MOST_FRAMES = 30
PIPE_BYTES = 2**20  # more than a pipe holds
THREAD = re.compile(r"^(?:Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
FRAME = re.compile(r'File "(.*)", line (\S+) in (.*)')
DASKS_OWN = ("/dask/_task_spec.py", "/distributed/worker.py")  # these, and all outside them, only call the task


async def of_threads(nanny: Nanny, dumps: Connection, main_thread: int) -> dict[int, list[str]]:
    """By thread, outermost frame first. Empty if the worker is frozen."""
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
                os.kill(nanny.pid, witness.DUMP_SIGNAL)


def parse(dump: str) -> dict[int, list[str]]:
    threads = {}
    for thread, lines in THREAD.findall(dump):
        frames = FRAME.findall(lines)  # innermost first
        own = next((index for index, (file, _, _) in enumerate(frames) if index and file.endswith(DASKS_OWN)), None)
        shown = [witness.frame_in_words(*frame) for frame in frames[:own]]
        threads[int(thread, 16)] = shown[:MOST_FRAMES][::-1]
    return threads
