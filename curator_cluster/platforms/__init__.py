"""The platforms on which a job can run.

`detect` serves `run`. For `submit`, each platform is one module that answers `base.Platform`. The
larger ones are packages, whose parts nothing else imports.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from curator_cluster.platforms.base import Platform

NAMES = ("local", "slurm", "ssh", "vertex", "skypilot")


def named(name: str) -> Platform:
    """Imported late, because `run` comes through this package and needs none of them."""
    return cast("Platform", importlib.import_module(f"{__name__}.{NAMES[NAMES.index(name)]}"))
