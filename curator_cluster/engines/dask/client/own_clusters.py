"""Lets `Client(cluster.scheduler_address)` find the key of a cluster that this process has made."""

from __future__ import annotations

from collections.abc import Mapping

import dask.config
from distributed import Security

LOADER = "distributed.client.security-loader"  # Dask calls it for an address that comes with no `security`

_by_address: dict[str, Security] = {}


def add(address: str, security: Security) -> None:
    """A loader of the user's own stays."""
    _by_address[address] = security
    if not dask.config.get(LOADER, None):
        dask.config.set({LOADER: f"{__name__}.{load.__name__}"})


def remove(address: str) -> None:
    _by_address.pop(address, None)


def load(info: Mapping[str, str]) -> Security | None:
    return _by_address.get(info["address"])
