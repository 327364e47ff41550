"""The capabilities of each engine. To add an engine, give it a folder and a record here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    name: str
    launcher: str  # the module whose class `Launcher` starts it on a node; see node/context.py
    packages: Mapping[str, str]  # that a node needs for it, by the module that each brings
    can_resize: bool  # nodes may join, leave and be lost while it runs


DASK = Engine("dask", "curator_cluster.engines.dask.launch.launcher", {"distributed": "dask[distributed]"}, True)


def of_mode(mode: str) -> Engine | None:
    """None for the modes that run the command on every node, with no cluster."""
    return DASK if mode == "dask" else None
