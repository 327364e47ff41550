"""Joining a live job's cluster: `connect`, `env` and `exec`."""

from __future__ import annotations

import importlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from curator_cluster import plan, text
from curator_cluster.api import status
from curator_cluster.api.status import Condition
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import INSIDE, Attempt, Job
from curator_cluster.plan import environment
from curator_cluster.platforms import base

if TYPE_CHECKING:
    from distributed import Client

WAIT_TIMEOUT = 3600
APPEARS_WITHIN = 5  # seconds: a job that was started a moment ago has not made its directory yet


def ready(name: str | None, timeout: float = WAIT_TIMEOUT) -> tuple[Job, Attempt, str]:
    """Wait until the job's cluster is up. The last item is its scheduler's address."""
    began, shown = time.monotonic(), ""
    for _ in base.ticks(longest=3):
        waited = time.monotonic() - began
        try:
            job = status.locate(name, os.environ)
        except BadInput:
            if name and os.sep in name and waited < min(timeout, APPEARS_WITHIN):
                continue
            raise
        job_status, title = status.read_status(job), f"job {job.directory.name}"
        if job_status.outcome or job_status.state is Condition.STOPPING:
            raise Problem(f"{title} has ended: {job_status}")
        if job.record.get("platform") in ("vertex", "skypilot") or job_status.account.mode != "dask":
            raise BadInput(f"{title} has no Dask cluster that can be reached from here.")
        attempt, address = job.attempt(), job_status.account.scheduler
        if attempt and address and job_status.state is Condition.RUNNING:
            break
        now = f"{title} is {job_status}"
        if waited > timeout:
            raise Problem(f"after {text.duration(timeout)}, {now}.")
        if now != shown:
            text.say(now)
            shown = now
    assert attempt and address
    if address.startswith("tls://") and not os.access(attempt.key, os.R_OK):
        why = "belongs to another user" if attempt.key.exists() else "keeps its key only on its nodes"
        raise BadInput(f"{title} {why}, so its cluster cannot be joined from here.")
    return job, attempt, address


def connect(name: str | None, timeout: float) -> Client:
    if name is None and INSIDE in os.environ and "DASK_SCHEDULER_ADDRESS" in os.environ:
        from distributed import Client

        return Client(os.environ["DASK_SCHEDULER_ADDRESS"])
    return _client(*ready(name, timeout)[1:])


def _client(attempt: Attempt, address: str) -> Client:
    from distributed import Client, Security

    key = str(attempt.key)
    tls = address.startswith("tls://")
    # What is left out here would come from the user's Dask configuration, and not fit our certificate.
    ours = {"tls_ca_file": key, "tls_client_cert": key, "tls_client_key": key, "tls_ciphers": None}
    security = Security(require_encryption=True, tls_max_version=None, **ours) if tls else None
    try:
        return Client(address, security=security)
    except OSError as error:
        raise Problem(f"the scheduler at {address} cannot be reached from here ({error}).") from None


def _variables(job: Job, attempt: Attempt, address: str) -> dict[str, str]:
    own = attempt.scheduler_file
    added = environment.for_client(address, own, attempt.key)
    added |= environment.for_dashboard(job.state().dashboard, environment.without_inherited(os.environ))
    if not own.exists():  # the job runs on other machines, and only its logs are here
        del added["SCHEDULER_FILE"]
    return environment.noting(added, added)


def exports(name: str | None) -> str:
    return "\n".join(f"export {key}={shlex.quote(value)}" for key, value in _variables(*ready(name)).items())


def execute(name: str | None, words: Sequence[str], *, restart: bool) -> int:
    job, attempt, address = ready(name)
    paths = plan.import_paths(list(words))
    with _client(attempt, address) as client:
        if restart:
            text.say("restarting the workers")
            client.restart()

        def find_modules() -> None:  # a local function, so that it travels by value
            sys.path[:0] = [path for path in paths if path not in sys.path]
            importlib.invalidate_caches()

        def forget_modules() -> None:
            """The scheduler unpickles graphs, so it holds the user's modules too."""
            for key, module in list(sys.modules.items()):
                file = vars(module).get("__file__") if module else None
                if any(file in (f"{path}/{key}.py", f"{path}/{key}/__init__.py") for path in paths):
                    del sys.modules[key]

        client.run(find_modules, nanny=True)  # a worker that restarts takes its Nanny's path
        client.run(find_modules)
        client.run_on_scheduler(find_modules)
        if restart:
            client.run_on_scheduler(forget_modules)
    added = {**_variables(job, attempt, address), "JOB_DIR": str(job.directory)}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(words[0], list(words), {**os.environ, **environment.noting(added, added)})
    except OSError as error:
        text.say(f"{words[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
