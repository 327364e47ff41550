"""The variables that make a Dask client run our preloads, on top of the user's own Dask configuration."""

from __future__ import annotations

import os
from collections.abc import Sequence

import dask


def for_preloads(files: Sequence[str]) -> dict[str, str]:
    listed, arguments = (dask.config.get(f"distributed.client.{key}", []) for key in ("preload", "preload-argv"))
    listed, ours = [listed] if isinstance(listed, str) else listed, {os.path.basename(file): file for file in files}
    preloads = [ours.pop(os.path.basename(name), name) for name in listed]  # in place of another job's copy
    variables = {"DASK_DISTRIBUTED__CLIENT__PRELOAD": repr([*preloads, *ours.values()])}
    if arguments and not isinstance(arguments[0], str):  # one list for each preload
        variables["DASK_DISTRIBUTED__CLIENT__PRELOAD_ARGV"] = repr([*arguments, *([] for _ in ours)])

    # Dask announces each preload with several lines. It takes logging from `distributed`, else from the top.
    nested = dask.config.get("distributed", {})
    is_nested = {"logging", "logging-file-config"} & nested.keys()
    section = nested if is_nested else dask.config.config
    levels = section.get("logging") or {}
    if "logging-file-config" not in section and "version" not in levels:
        name = "DASK_DISTRIBUTED__LOGGING" if is_nested else "DASK_LOGGING"
        variables[name] = repr({"distributed.preloading": "warning", "distributed.utils": "warning", **levels})
    return variables
