"""Makes the script's or the scheduler's cuDF spill as that of new GPU workers does. All three must agree."""

from __future__ import annotations

import os
import sys


def follow(is_on: bool | None) -> None:
    """None stands for CPU workers, and changes nothing."""
    if is_on is not None:
        os.environ["CUDF_SPILL"] = "on" if is_on else "off"
        if cudf := sys.modules.get("cudf"):  # which has read the variable already
            cudf.set_option("spill", is_on)
