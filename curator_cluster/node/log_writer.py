"""The logs of a node's children. All their output passes through here, so that it is masked and limited."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from curator_cluster.background import off_loop
from curator_cluster.errors import Problem
from curator_cluster.jobdir.log_file import LogFile
from curator_cluster.jobdir.writer import AttemptWriter
from curator_cluster.masking import Mask
from curator_cluster.node.relay import Relay

QUOTE_TIMEOUT = 2  # seconds; the cause matters more than its log
QUOTED_BYTES, QUOTED_LINES = 32768, 8
CHECK_EVERY = 5  # seconds between a busy log's looks for a later attempt


class Log:
    """A file that earlier attempts and stages may have written to. Only the newest part is quoted."""

    def __init__(self, path: Path, limit: int, writer: AttemptWriter) -> None:
        self.path, self._writer = path, writer
        self._file = LogFile(path, limit)
        self._recent = b""
        self._lock = threading.Lock()

    def begin_part(self, stage: str) -> None:
        """Starts the part of a new attempt or stage. It may block, like `write`."""
        if self._file.size:
            about = f"attempt {self._writer.placement.attempt}" + (f", stage {stage}" if stage else "")
            self.write(f"\n--- {about}, {time.ctime()} ---\n".encode(errors="replace"))
        self._recent = b""

    def write(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._recent = (self._recent + data)[-QUOTED_BYTES:]
            own_folder = self._writer.layout.attempt.directory
            if self.path.parent != own_folder and self._writer.attempts.is_replaced(CHECK_EVERY):
                shared, self._file = self._file, LogFile(own_folder / self.path.name, self._file.limit)
                self.path = own_folder / self.path.name
                shared.close()
            self._file.append(data)

    def last_lines(self) -> list[str]:
        """Less Dask's routine chatter."""
        lines = self._recent.decode(errors="replace").splitlines()
        return [line[:300] for line in lines if line.strip() and " - INFO - " not in line][-QUOTED_LINES:]


class Logs:
    def __init__(self, writer: AttemptWriter, limit: int) -> None:
        self._writer, self._limit = writer, limit
        self._logs: dict[Path, Log] = {}
        self._relays: list[Relay] = []

    async def open(self, path: Path, stage: str = "") -> Log:
        try:
            if path not in self._logs:
                self._logs[path] = await off_loop(Log, path, self._limit, self._writer)
        except OSError as error:
            raise Problem(f"cannot write {path} ({error.strerror}): free space there, or move LOGDIR.") from None
        await self.catch_up(QUOTE_TIMEOUT)
        await off_loop(self._logs[path].begin_part, stage)
        return self._logs[path]

    @contextlib.contextmanager
    def pipe(self, environ: Mapping[str, str], write: Callable[[bytes], None]) -> Iterator[int]:
        """A descriptor that leads to `write`, for a child that the block starts with these variables."""
        relay = Relay(Mask(environ), write)
        self._relays = [*(one for one in self._relays if not one.has_ended), relay]
        try:
            yield relay.descriptor
        finally:
            relay.close_input()

    async def catch_up(self, seconds: float) -> None:
        """Wait until what the children have written so far has been passed on."""
        if live := [relay for relay in self._relays if not relay.has_ended]:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(_catch_up(live), seconds)

    async def quote(self, log: Log) -> str:
        await self.catch_up(QUOTE_TIMEOUT)
        lines = log.last_lines()
        return "\n".join([f"the end of {log.path}:", *(f"  | {line}" for line in lines)]) if lines else ""


async def _catch_up(relays: Iterable[Relay]) -> None:
    """A bare gather() would, once `wait_for` is cancelled, log that nobody took its result."""
    await asyncio.gather(*(off_loop(relay.catch_up) for relay in relays))
