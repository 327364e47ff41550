"""The job's output, as `sky` streams it. `offset` is where this launch's part of the file begins."""

from __future__ import annotations

import array
import contextlib
import io
import re
import zlib
from typing import IO

from curator_cluster import files, text
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.masking import Mask, StreamMask

STARTED = "curator-cluster: the nodes are up"  # the first line that a node prints
SETUP_FAILED = "curator-cluster: setup exited with code"
CHUNK = 2**20  # bytes that are read at once


def end(job: JobDirectory, offset: int) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", files.read_end(job.output, CHUNK, offset))


def has_started(job: JobDirectory, offset: int) -> bool:
    words, seen = STARTED.encode(), b""
    with contextlib.suppress(FileNotFoundError), job.output.open("rb") as file:
        file.seek(offset)
        while words not in seen and (chunk := file.read(CHUNK)):
            seen = seen[-len(words) :] + chunk
    return words in seen


class Relay:
    """Copies streams to one descriptor. Each repeats the nodes' log from its start, and only new lines are wanted."""

    def __init__(self, descriptor: int, mask: Mask) -> None:
        """SkyPilot runs `setup` by itself, so no node of ours has masked that part."""
        self.descriptor, self._mask = descriptor, StreamMask(mask)
        self._checksums = array.array("I")  # of the lines from STARTED on

    def copy(self, stream: IO[bytes]) -> None:
        number = None
        with io.TextIOWrapper(stream, "latin-1", newline="") as lines:  # any bytes, and CR ends a line too
            while line := lines.readline(CHUNK):
                if number is not None:
                    number += 1
                elif STARTED in line:
                    number = 0
                if number is None or self._is_new(number, zlib.crc32(line.encode("latin-1"))):
                    text.write_all(self.descriptor, self._mask.feed(line.encode("latin-1")))
        text.write_all(self.descriptor, self._mask.finish())

    def _is_new(self, number: int, checksum: int) -> bool:
        """A stream that breaks off ends with lines of `sky`'s own, so their number alone does not tell."""
        if number < len(self._checksums) and self._checksums[number] == checksum:
            return False
        self._checksums[number : number + 1] = array.array("I", [checksum])
        return True
