"""`logs`: prints a job's logs."""

from __future__ import annotations

import sys
from typing import BinaryIO

from curator_cluster import text
from curator_cluster.jobs import log_reader
from curator_cluster.jobs.lookup.job_ref import JobRef


def printer(stream: BinaryIO, *, headings: bool, lines: int | None = None) -> log_reader.Reader:
    def write(data: bytes) -> None:
        stream.write(data)
        stream.flush()

    return log_reader.Reader(write, headings=headings, lines=lines)


def show(ref: JobRef, *, follow: bool, node: str | None, role: str | None, lines: int | None) -> None:
    status = log_reader.fetch(ref)
    wanted = log_reader.choice(status, role, node)
    reader = printer(sys.stdout.buffer, headings=True, lines=lines)
    if follow and not status.has_ended:
        log_reader.follow(ref, reader, wanted)
    elif chosen := list(filter(wanted, log_reader.of(ref, status))):
        reader.catch_up(chosen)
    else:
        text.say(f"there are no such logs in {ref.job.log_dir}")
