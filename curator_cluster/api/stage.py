"""`stage`: other workers for the next part of a script. See docs/pipelines.md."""

from __future__ import annotations

import datetime
import os
import warnings
from collections.abc import Iterable, Mapping

from curator_cluster import settings, text
from curator_cluster.engines.dask.client import stage_call
from curator_cluster.engines.registry import RAY
from curator_cluster.errors import BAD_INPUT, BadInput, Problem, suggestion
from curator_cluster.jobdir.job import absolute
from curator_cluster.plan import environment
from curator_cluster.settings import stages


def stage(name: str, **worker_settings: object) -> None:
    """Replace every node's workers, and return when all the new ones are ready.

    The settings are those of `curator-cluster run`, such as `device="gpu"`, `threads=4` or
    `rmm_pool_size="90%"`. What is left out is as the job started with it, whatever the last stage had.
    The scheduler and every `Client` live on. Running tasks finish first.

    Dask recomputes the results that only the old workers had, and a warning says how much that is.
    Raises `curator_cluster.errors.Problem`, with the old workers as they were, if a result cannot be
    recomputed or a setting is not valid.
    """
    try:
        name = stages.stage_name(name if isinstance(name, str) else "")
    except ValueError as allowed:
        raise BadInput(f"the stage's name {name!r:.80} is not valid: {allowed}.") from None
    if environment.is_in_ray_job(os.environ):
        raise BadInput(RAY.refusal("cc.stage"))
    given = {key: _as_text(key, value) for key, value in worker_settings.items()}
    answer = stage_call.replace_workers(name, given)
    for warning in answer.warnings:
        warnings.warn(f"stage {name}: {warning}", stacklevel=2)
    if problem := answer.problem:
        kind = BadInput if problem.exit_code == BAD_INPUT else Problem
        reason = text.extended(problem.reason, f"; {answer.aftermath}") if answer.aftermath else problem.reason
        raise kind(f"stage {name}: {reason}", problem.detail)


def _as_text(key: str, value: object) -> str:
    """A value as the text that its flag takes. None is the setting's default."""
    if key in settings.SETTINGS and key not in stages.OF_WORKERS:
        raise BadInput(f"stage() cannot change {key}, which is not a setting of the workers: start the job with it.")
    if key not in stages.OF_WORKERS:
        raise BadInput(f"stage() has no setting {key}: {suggestion(key, stages.OF_WORKERS)}")
    if isinstance(value, Mapping):
        typed = ",".join(f"{name}={amount}" for name, amount in value.items())
    elif isinstance(value, Iterable) and not isinstance(value, str) and settings.SETTINGS[key].is_list:
        typed = "".join(f"{item}\n" for item in value)
    else:
        typed = "" if value is None else str(value.total_seconds() if isinstance(value, datetime.timedelta) else value)
    try:
        parsed = settings.parse(key, typed) if typed else None
    except ValueError as allowed:
        raise BadInput(f"stage(): {key}={value!r:.80} is not valid: {allowed}.") from None
    if key == "preload" and isinstance(parsed, tuple):  # the script may have changed its directory
        return "".join(f"{absolute(item) if item.endswith('.py') else item}\n" for item in parsed)
    return typed
