"""Plain text for people: sizes, times, tables and messages."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence

PREFIX = "curator-cluster: "

# What the library has to say. The command line shows it; in Python, only the caller's own logging does.
log = logging.getLogger("curator_cluster")
log.addHandler(logging.NullHandler())


def size(count: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"


def duration(seconds: float, in_seconds_below: float = 120) -> str:
    if seconds < in_seconds_below:
        return f"{seconds:.1f}".removesuffix(".0") + " s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(names: Iterable[object], most: int = 8) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def extended(sentence: str, clause: str) -> str:
    return f"{sentence.removesuffix('.')}{clause}."


def resources(amounts: Mapping[str, float]) -> str:
    """Resources as --resources takes them."""
    return ",".join(f"{name}={amount:g}" for name, amount in amounts.items())


def short(words: str, most: int) -> str:
    """Anyone's text as part of one line. What is too long loses its middle, and nothing in it can steer a terminal."""
    if len(words) > most:
        words = f"{words[: most // 2]}...{words[-(most // 2 - 3) :]}"
    if words.isprintable():
        return words
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in " ".join(words.split()))


def table(rows: Sequence[Sequence[object]], widest: int = 40) -> str:
    """A column of None is left out."""
    cells = [[str(cell) for cell in row if cell is not None] for row in rows]
    # One long cell, such as a command, must not push its whole column off the screen.
    widths = [max((len(c) for c in column if len(c) <= widest), default=0) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def say(message: str) -> None:
    """Write to standard error. A closed pipe or a full disk there must not change how a job ends."""
    lines = "".join(f"{PREFIX}{line}\n" for line in message.splitlines())
    write_all(2, lines.encode(errors="replace"))


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage())


def show_log() -> None:
    """For our own programs: say whatever the library logs."""
    log.handlers, log.propagate = [_Saying()], False
    log.setLevel(logging.INFO)


def write_all(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]
