"""A pipe for a child's output. A thread masks the secrets in what comes through, and passes the rest on."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import sys
import threading
from collections.abc import Callable

from curator_cluster.masking import Mask, StreamMask

PIPE_SIZE = 2**20  # only in a full pipe can one worker's line land inside another's


class Relay:
    def __init__(self, mask: Mask, write: Callable[[bytes], None]) -> None:
        """`write` may block. Its last call, and no other, has no bytes."""
        self._source, self.descriptor = os.pipe()  # the latter is for the child
        os.set_blocking(self._source, False)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._source, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        self._mask, self._write = StreamMask(mask), write
        self._lock = threading.Lock()
        self.has_ended = False
        threading.Thread(target=self._run, daemon=True).start()

    def close_input(self) -> None:
        """Once the child has its own copy of `descriptor`. The relay then ends with the last process that has one."""
        os.close(self.descriptor)

    def catch_up(self) -> None:
        """Pass on all that has been written so far. It may block."""
        with self._lock, contextlib.suppress(BlockingIOError):
            room = PIPE_SIZE  # a process may write for ever
            while room >= 0 and not self.has_ended:
                piece = os.read(self._source, PIPE_SIZE // 4)
                if data := self._mask.feed(piece) if piece else self._mask.finish():
                    self._write(data)
                if not piece:
                    self._write(b"")
                    self.has_ended = True
                room -= len(piece)

    def _run(self) -> None:
        waiting = select.poll()
        waiting.register(self._source, select.POLLIN)
        while not self.has_ended:
            waiting.poll()
            self.catch_up()
        os.close(self._source)
