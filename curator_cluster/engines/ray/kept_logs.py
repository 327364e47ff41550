"""Copies the ends of Ray's own logs, which go with the node's scratch, into the job's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from curator_cluster.masking import Mask

OF_HEAD = ("gcs_server.out", "gcs_server.err", "dashboard.log", "dashboard.err")
OF_NODE = ("dashboard_agent.log", "runtime_env_agent.log", "raylet.out", "raylet.err")
KEPT_BYTES = 2**16  # of each
KEPT_WORKERS = 20  # those that wrote last


def of_head(folder: Path, mask: Mask) -> bytes:
    return _ends([folder / name for name in OF_HEAD], mask)


def of_node(folder: Path, mask: Mask) -> bytes:
    of_workers: list[Path] = []
    with contextlib.suppress(OSError):
        of_workers = sorted(folder.glob("worker-*.err"), key=os.path.getmtime)[-KEPT_WORKERS:]
    return _ends([*(folder / name for name in OF_NODE), *of_workers], mask)


def _ends(paths: Sequence[Path], mask: Mask) -> bytes:
    parts = (f"\n--- the end of Ray's {path.name} ---\n{end}" for path in paths if (end := end_of(path)).strip())
    return mask.apply("".join(parts)).encode()


def end_of(path: Path) -> str:
    """Whole lines only: the mask would miss a secret that is cut in two."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.seek(max(0, path.stat().st_size - KEPT_BYTES)):
            file.readline()
        return file.read(KEPT_BYTES).decode(errors="replace")
    return ""
