"""Reads and changes the scheduler's task and worker states, when workers are stopped on purpose."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from distributed import Scheduler, Status

STIMULUS = "curator-cluster"


def set_taking(scheduler: Scheduler, workers: Collection[Any], *, is_taking: bool) -> None:
    """Sets whether workers take new tasks. `retire_workers` would also move their results, and wait for no task."""
    status = Status.running if is_taking else Status.closing_gracefully
    for worker in workers:
        if worker.status in ((Status.closing_gracefully,) if is_taking else (Status.running, Status.paused)):
            scheduler.handle_worker_status_change(status, worker, STIMULUS)
            order = {"op": "worker-status-change", "status": status.name, "stimulus_id": STIMULUS}
            scheduler.worker_send(worker.address, order)


def refund_retry(tasks: Iterable[Any]) -> None:
    """Dask is about to count their worker's end against their lives."""
    for ts in tasks:
        ts.suspicious -= 1


def is_tied(ts: Any) -> bool:
    """Whether the task names the workers, hosts or resources that it needs."""
    return bool(ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions)
