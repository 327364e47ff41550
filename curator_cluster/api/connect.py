"""Joining a live job's cluster: `connect`, `env` and `exec`."""

from __future__ import annotations

import os
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from curator_cluster import text
from curator_cluster.engines.dask import variables
from curator_cluster.engines.dask.client import connection
from curator_cluster.engines.dask.client.connection import client_for
from curator_cluster.engines.dask.patches import quick_tls
from curator_cluster.engines.registry import RAY
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobdir.job import INSIDE
from curator_cluster.jobs import remote_command
from curator_cluster.jobs.live import find, ready
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.machine.placement import hostname
from curator_cluster.plan import environment

if TYPE_CHECKING:
    from distributed import Client


def connect(name: str | None, timeout: float) -> Client:
    if name is None and INSIDE in os.environ and "DASK_SCHEDULER_ADDRESS" in os.environ:
        return connection.client_at(os.environ["DASK_SCHEDULER_ADDRESS"])
    return _client(ready(find(name, timeout), timeout, text.say))


def connect_to(ref: JobRef, timeout: float) -> Client:
    return _client(ready(ref, timeout))


def _client(live: AttemptFiles) -> Client:
    if live.snapshot.active_engine is RAY:
        raise BadInput(RAY.refusal("cc.connect"))
    return client_for(live)


def _variables_for_ray(live: AttemptFiles) -> dict[str, str]:
    """They name files in rank 0's scratch, and a driver needs a raylet beside it."""
    added = live.snapshot.driver_variables or {}
    if hostname() != live.snapshot.host or not os.access(added.get("RAY_AUTH_TOKEN_PATH", ""), os.R_OK):
        raise BadInput(
            f"a script can join this Ray cluster only on {live.snapshot.host}, and in the job's container if it has "
            "one: use `curator-cluster exec`, which runs it there."
        )
    return environment.noting(added, added)


def _variables(live: AttemptFiles, preloads: Sequence[Path] = ()) -> dict[str, str]:
    own = live.attempt.scheduler_file
    added = variables.for_client(str(live.snapshot.scheduler), own, live.attempt.key)
    added |= variables.for_dashboard(live.snapshot.dashboard, environment.without_inherited(os.environ))
    if not own.exists():  # the job runs on other machines, and only its logs are here
        del added["SCHEDULER_FILE"]
    if present := [str(path) for path in (live.attempt.tls_preload, *preloads) if path.exists()]:
        from curator_cluster.engines.dask.client import client_variables

        added |= client_variables.for_preloads(present)
    return environment.noting(added, added)


def exports(name: str | None) -> str:
    live = ready(find(name))
    added = _variables_for_ray(live) if live.snapshot.active_engine is RAY else _variables(live)
    return "\n".join(f"export {key}={shlex.quote(value)}" for key, value in added.items())


def execute(name: str | None, argv: Sequence[str], *, restart: bool) -> int:
    live = ready(find(name))
    if live.snapshot.active_engine is RAY:  # which gives each script new workers, so there is nothing to restart
        return remote_command.run(live, argv)
    with client_for(live) as client:  # which also shows that the scheduler can be reached
        if restart:
            text.log.info("restarting the workers")
            client.restart()
    tells_of_modules = Path(quick_tls.__file__).parents[1] / "client" / "script_preload.py"
    added = {**_variables(live, [tells_of_modules]), "JOB_DIR": str(live.job.directory)}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), {**os.environ, **environment.noting(added, added)})
    except OSError as error:
        text.log.info(f"{argv[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
