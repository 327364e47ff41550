"""Sizes and times as Dask reads them, for arguments that have Dask's meaning."""

from __future__ import annotations

import contextlib

from dask.utils import parse_bytes, parse_timedelta

from curator_cluster.errors import BadInput
from curator_cluster.settings import values


def size(typed: str) -> int:
    """A parser for `values.argument`."""
    with contextlib.suppress(ValueError, IndexError):
        if (count := int(parse_bytes(values.clean(typed)))) == 0 or count >= 2**20:
            return count
    raise ValueError("use a size with its unit, such as '24GB' or '24GiB'")


def seconds(name: str, value: object) -> float:
    with contextlib.suppress(ValueError, KeyError, TypeError, IndexError):
        if (count := float(parse_timedelta(value))) >= 0:
            return count
    raise BadInput(f"{name}={value!r:.80} is not valid: use seconds, or a time such as '500ms' or '2m'.")
