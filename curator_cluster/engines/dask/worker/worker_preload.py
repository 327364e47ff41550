"""The Dask preload that runs first in every worker."""

from __future__ import annotations

import contextlib
from typing import Any

from distributed import Status, Worker, WorkerPlugin

from curator_cluster.engines.dask import patches, tuning
from curator_cluster.engines.dask.patches import http_port, quick_tls
from curator_cluster.engines.dask.worker import script_folders
from curator_cluster.engines.process import set_title, shield
from curator_cluster.errors import Problem

# Dask only logs a preload's failure, and the worker then takes tasks. So a plugin raises the first of these.
_errors: list[Exception] = []
_has_run = _keeps_errors = False


def dask_setup(worker: Worker) -> None:
    global _has_run
    shield()
    set_title("dask-worker")
    tuning.shorten_closed_connections()
    quick_tls.dask_setup(worker)
    try:
        http_port.close(worker)
        # The dashboard would link to that port. The scheduler keeps its entry, without which `dashboard_link` raises.
        getattr(worker, "services", {}).pop("dashboard", None)
    except Problem as problem:
        _errors.append(problem)
    with contextlib.suppress(Exception):  # the scheduler fails the job if a second script comes to depend on it
        script_folders.run_tasks_in_their_folders(worker)
    worker.handlers["curator_cluster_is_drained"] = lambda: (
        worker.status == Status.closing_gracefully and not worker.state.all_running_tasks
    )
    worker.handlers["curator_cluster_unstarted"] = lambda: [
        ascii(key)
        for key, ts in worker.state.tasks.items()
        if worker.status == Status.closing_gracefully and ts.state in ("waiting", "ready", "constrained")
    ]
    worker.handlers["curator_cluster_has_query_engine"] = lambda: any(
        name.startswith("_cudf_polars_mp_context_") for name in vars(worker)
    )
    _has_run = True
    keep_preload_errors(lambda _: None)  # if it does not fit, the pool has said so


def keep_preload_errors(report: patches.Report) -> None:
    global _keeps_errors
    if _keeps_errors:  # a forked worker has it from the pool
        return
    with patches.PRELOAD_ERRORS.tried(report):
        from distributed.preloading import Preload

        start = Preload.start

        async def start_and_keep_error(preload: Any) -> None:
            try:
                await start(preload)
            except Exception as error:
                _errors.append(error)
                raise

        Preload.start, _keeps_errors = start_and_keep_error, True


class PreloadsSucceeded(WorkerPlugin):
    name = "curator-cluster-preloads"

    def setup(self, worker: Worker) -> None:
        if _errors:
            raise _errors[0]
        with patches.HTTP_PORT.required():
            if not _has_run:
                raise RuntimeError("Dask did not run curator-cluster's preload")
