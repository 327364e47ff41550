"""Where a job can run.

`detect` serves `run`. For `submit`, each platform is one module that answers `base.Platform`; the
other modules here are their parts.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from curator_cluster.platforms.base import Platform

NAMES = ("local", "slurm", "ssh", "vertex", "skypilot")


def named(name: str) -> Platform:
    """Imported late, because `run` and the SSH agent come through this package and need none of them."""
    return cast("Platform", importlib.import_module(f"{__name__}.{NAMES[NAMES.index(name)]}"))
