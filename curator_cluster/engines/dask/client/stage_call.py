"""Sends the request of `cc.stage` to the job's scheduler, and waits for the answer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import distributed
from distributed import Client

from curator_cluster import records
from curator_cluster.engines.dask import cudf_spill
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import INSIDE
from curator_cluster.protocol.engine_messages import StageAnswer

NEEDS_A_JOB = (
    "stage() replaces the workers of a curator-cluster job: start the script with `curator-cluster run`, or join a "
    "live job with curator_cluster.connect()."
)


def replace_workers(name: str, settings: dict[str, str]) -> StageAnswer:
    with _jobs_client() as client:
        if not client.run_on_scheduler(lambda dask_scheduler: "curator_cluster_stage" in dask_scheduler.handlers):
            raise BadInput(NEEDS_A_JOB)
        reply = client.sync(client.scheduler.curator_cluster_stage, name=name, settings=settings)
    answer = records.from_json(StageAnswer, {**reply, "warnings": list(reply["warnings"])})
    cudf_spill.follow(answer.cudf_spill)
    return answer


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
