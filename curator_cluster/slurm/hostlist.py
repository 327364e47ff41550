"""Slurm's host lists: `a,n[01-03,7],rack[0-1]_b[0-2],n[1-4]-ib`."""

from __future__ import annotations

import itertools
import math
import re

from curator_cluster.settings.values import MAX_RANKS

_HOST = re.compile(r"(?:[^\s,\[\]]|\[[0-9,-]+\])+")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def expand(hosts: str) -> list[str]:
    """Raises ValueError for what is not a host list."""
    if _HOST.sub("", hosts).strip(", \t\r\n"):
        raise ValueError(f"{hosts[:80]!r} is not a host list")
    names: list[str] = []
    for host in _HOST.findall(hosts):
        parts = [_numbers(part) if i % 2 else [part] for i, part in enumerate(re.split(r"[\[\]]", host))]
        if len(names) + math.prod(map(len, parts)) > MAX_RANKS:
            raise ValueError(f"a host list names at most {MAX_RANKS} hosts")
        names += map("".join, itertools.product(*parts))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        found = _RANGE.fullmatch(item)
        if not found or not 0 <= int(found[2] or found[1]) - int(found[1]) < MAX_RANKS - len(numbers):
            raise ValueError(f"{item[:80]!r} is not a range of at most {MAX_RANKS} hosts")
        numbers += (str(n).zfill(len(found[1])) for n in range(int(found[1]), int(found[2] or found[1]) + 1))
    return numbers
