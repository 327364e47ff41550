"""A log that earlier attempts may have written to. Only this attempt's part is quoted."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import files, text
from curator_cluster.control.background import off_loop
from curator_cluster.errors import Problem

QUOTE_TIMEOUT = 2  # seconds; the cause matters more than its log


@dataclass(frozen=True)
class Log:
    path: Path
    descriptor: int
    start: int

    @classmethod
    async def open(cls, path: Path, attempt: str, stage: str = "") -> Log:
        def append() -> Log:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            return cls(path, descriptor, 0).under_heading(attempt, stage)

        try:
            return await off_loop(append)
        except OSError as error:
            raise Problem(f"cannot write {path} ({error.strerror}): free space there, or move LOGDIR.") from None

    def under_heading(self, attempt: str, stage: str) -> Log:
        """Begin a new part. It may block."""
        if os.fstat(self.descriptor).st_size:
            about = f"attempt {attempt}" + (f", stage {stage}" if stage else "")
            text.write_all(self.descriptor, f"\n--- {about}, {time.ctime()} ---\n".encode(errors="replace"))
        return Log(self.path, self.descriptor, os.fstat(self.descriptor).st_size)

    async def quote(self) -> str:
        with contextlib.suppress(asyncio.TimeoutError):
            if lines := await asyncio.wait_for(off_loop(files.tail, self.path, self.start), QUOTE_TIMEOUT):
                return "\n".join([f"the end of {self.path}:", *(f"  | {line}" for line in lines)])
        return ""
