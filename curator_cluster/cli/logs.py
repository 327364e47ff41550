"""`logs`: printing them."""

from __future__ import annotations

import sys
from typing import BinaryIO

from curator_cluster import text
from curator_cluster.api import logs
from curator_cluster.api.target import Target


def printer(stream: BinaryIO, *, headings: bool, lines: int | None = None) -> logs.Reader:
    def write(data: bytes) -> None:
        stream.write(data)
        stream.flush()

    return logs.Reader(write, headings=headings, lines=lines)


def show(target: Target, *, follow: bool, node: str | None, role: str | None, lines: int | None) -> None:
    status = logs.fetch(target)
    wanted = logs.choice(status, role, node)
    reader = printer(sys.stdout.buffer, headings=True, lines=lines)
    if follow and not status.has_ended:
        logs.follow(target, reader, wanted)
    elif chosen := list(filter(wanted, logs.of(target, status))):
        reader.catch_up(chosen)
    else:
        text.say(f"there are no such logs in {target.job.log_dir}")
