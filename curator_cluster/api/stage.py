"""`stage`: other workers for the next part of a script. See docs/pipelines.md."""

from __future__ import annotations

import contextlib
import datetime
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping

import distributed
from distributed import Client

from curator_cluster import records, settings
from curator_cluster.errors import BadInput, Problem, suggestion
from curator_cluster.jobdir.job import INSIDE, absolute
from curator_cluster.protocol.engine_messages import StageAnswer
from curator_cluster.settings import stages

NEEDS_A_JOB = (
    "stage() replaces the workers of a curator-cluster job: start the script with `curator-cluster run`, or join a "
    "live job with curator_cluster.connect()."
)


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
    given = {key: _as_text(key, value) for key, value in worker_settings.items()}
    with _jobs_client() as client:
        if not client.run_on_scheduler(lambda dask_scheduler: "curator_cluster_stage" in dask_scheduler.handlers):
            raise BadInput(NEEDS_A_JOB)
        reply = client.sync(client.scheduler.curator_cluster_stage, name=name, settings=given)
    answer = records.from_json(StageAnswer, {**reply, "warnings": list(reply["warnings"])})
    for warning in answer.warnings:
        warnings.warn(f"stage {name}: {warning}", stacklevel=2)
    if problem := answer.problem:
        kind = BadInput if answer.is_bad_input else Problem
        raise kind(f"stage {name}: {problem.reason}", problem.detail)


def _as_text(key: str, value: object) -> str:
    """As its flag takes it. None is the setting's default."""
    if key in settings.SETTINGS and key not in stages.OF_WORKERS:
        raise BadInput(f"stage() cannot change {key}, which is no setting of the workers: start the job with it.")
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


@contextlib.contextmanager
def _jobs_client() -> Iterator[Client]:
    with contextlib.suppress(ValueError):
        distributed.get_worker()
        raise BadInput("stage() waits for running tasks, so a task cannot call it: call it from the script.")
    try:
        current = Client.current()
    except ValueError:
        current = None
    address = os.environ.get("SCHEDULER_ADDRESS") if INSIDE in os.environ or not current else None
    if current and not current.asynchronous and address in (None, current.scheduler.address):
        yield current
    elif address:
        with Client(address, set_as_default=False) as client:
            yield client
    else:
        raise BadInput(NEEDS_A_JOB)
