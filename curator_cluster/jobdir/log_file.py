"""A log file with a size limit. At the limit it keeps its start and its end, with a note between them.

The note has a fixed place and width, so that whoever follows the file can tell how far the end has moved.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from curator_cluster import text

START = 2**20  # bytes that are never cut
NOTE = "\n--- {:>19,} bytes were cut here, to keep this log within --log-limit ---\n"
NOTE_SIZE = len(NOTE.format(0))
NOTE_PATTERN = re.compile(rb"\n--- +([\d,]+) bytes were cut here")


class LogFile:
    def __init__(self, path: Path, limit: int) -> None:
        """A `limit` of 0 is none."""
        self.limit = limit
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self.size = os.fstat(self.descriptor).st_size

    def append(self, data: bytes) -> None:
        """A full disk loses the data, and fails nothing."""
        with contextlib.suppress(OSError):
            if self.limit and self.size + len(data) > self.limit:
                self._cut()
        text.write_all(self.descriptor, data)
        with contextlib.suppress(OSError):  # a pipe has no position
            self.size = os.lseek(self.descriptor, 0, os.SEEK_CUR)

    def close(self) -> None:
        os.close(self.descriptor)

    def _cut(self) -> None:
        """Cuts the file in place, since another attempt or step may have the file open, and the disk may be full."""
        size, kept = os.fstat(self.descriptor).st_size, (self.limit - START) // 2
        if size <= START + NOTE_SIZE + kept:
            return
        end = os.pread(self.descriptor, kept, size - kept)
        end = end[end.find(b"\n", 0, 4096) + 1 :]
        cut = size + shift_of(self.descriptor) - START - len(end)
        os.ftruncate(self.descriptor, START)
        text.write_all(self.descriptor, NOTE.format(cut).encode() + end)


def shift_of(descriptor: int) -> int:
    """How much earlier the bytes after the note stand than they would in a log that was never cut."""
    found = NOTE_PATTERN.match(os.pread(descriptor, NOTE_SIZE, START))
    return int(found[1].replace(b",", b"")) - NOTE_SIZE if found else 0
