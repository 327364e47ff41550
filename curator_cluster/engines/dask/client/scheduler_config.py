"""Hands this Python's configuration of Dask's scheduler to a scheduler that it starts on the same machine."""

from __future__ import annotations

import json
from collections.abc import Mapping

import dask.config
import distributed  # noqa: F401  # which brings the section's defaults


def as_variables(changes: Mapping[str, object]) -> dict[str, str]:
    """With what `dask.config.set` has changed, as a scheduler inside this process would have it."""
    section = json.loads(json.dumps({**dask.config.get("distributed.scheduler"), **changes}, default=str))
    return {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize({"distributed": {"scheduler": section}})}
