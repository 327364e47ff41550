"""Joining a live job's cluster: `connect`, `env` and `exec`."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from curator_cluster import text
from curator_cluster.api import asking
from curator_cluster.api.facts import Condition, JobStatus, Scope
from curator_cluster.api.search import Search
from curator_cluster.api.target import Target
from curator_cluster.api.watch import Watcher
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobdir.job import INSIDE
from curator_cluster.plan import environment
from curator_cluster.platforms import base
from curator_cluster.workers import quick_tls

if TYPE_CHECKING:
    from distributed import Client, Security

WAIT_TIMEOUT = 3600
APPEARS_WITHIN = 5  # seconds: a job that was started a moment ago has not made its directory yet


def find(name: str | None, timeout: float = WAIT_TIMEOUT) -> Target:
    deadline = time.monotonic() + min(timeout, APPEARS_WITHIN)
    for _ in base.ticks(lambda: os.sep in (name or "") and time.monotonic() < deadline):
        with contextlib.suppress(BadInput):
            return Search(os.environ).find(name)
    return Search(os.environ).find(name)


def ready(target: Target, timeout: float = WAIT_TIMEOUT, say: Callable[[str], None] = text.log.info) -> AttemptFiles:
    """Wait until the job's cluster is up."""
    watcher, began, shown = Watcher([target], slowest_look=2), time.monotonic(), ""
    while True:
        status = watcher.look(with_rank_0=True)[0]
        if live := _cluster_of(target, status):
            break
        now, left = f"job {target.name} is {status}", timeout - (time.monotonic() - began)
        if left <= 0:
            raise Problem(f"after {text.duration(timeout)}, {now.removesuffix('.')}.")
        if now != shown:
            say(now)
            shown = now
        watcher.pause(left)
    key = live.attempt.key
    if str(live.account.scheduler).startswith("tls://") and not os.access(key, os.R_OK):
        why = "belongs to another user" if key.exists() else "keeps its key only on its nodes"
        raise BadInput(f"job {target.name} {why}, so its cluster cannot be joined from here.")
    return live


def _cluster_of(target: Target, status: JobStatus) -> AttemptFiles | None:
    """None if one may still come."""
    may_come_again = target.scope is not Scope.CLUSTER and status.facts.platform.may_requeue
    if status.outcome or (status.state is Condition.STOPPING and not may_come_again):
        raise Problem(f"job {target.name} has ended: {status}")
    parts = {**status.elements, **status.attempts}
    live = {name: part.files for name, part in parts.items() if part.state is Condition.RUNNING and part.files}
    live = {name: files for name, files in live.items() if not files.marker}
    if asking.traits_of(status.facts.record).is_cloud or any(files.account.mode != "dask" for files in live.values()):
        raise BadInput(f"job {target.name} has no Dask cluster that can be reached from here.")
    up = [files for files in live.values() if files.account.scheduler]
    # Of several, the one in the job's own directory is meant.
    own = [files for files in up if files.job == target.job] or up
    if len({files.job for files in own}) > 1:
        names = text.some(files.job.directory.name for files in own)
        raise BadInput(f"job {target.name} has several clusters: name one of {names}.")
    return own[-1] if own and status.state is Condition.RUNNING else None


def connect(name: str | None, timeout: float) -> Client:
    if name is None and INSIDE in os.environ and "DASK_SCHEDULER_ADDRESS" in os.environ:
        from distributed import Client

        return Client(os.environ["DASK_SCHEDULER_ADDRESS"])
    return _client(ready(find(name, timeout), timeout, text.say))


def connect_to(target: Target, timeout: float) -> Client:
    return _client(ready(target, timeout))


def security_for(live: AttemptFiles) -> Security:
    from distributed import Security

    key = str(live.attempt.key)
    if not str(live.account.scheduler).startswith("tls://"):
        return Security()
    quick_tls.dask_setup(None)
    # What is left out here would come from the user's Dask configuration, and not fit our certificate.
    ours = {"tls_ca_file": key, "tls_client_cert": key, "tls_client_key": key, "tls_ciphers": None}
    return Security(require_encryption=True, tls_max_version=None, **ours)


def _client(live: AttemptFiles) -> Client:
    from distributed import Client

    address = str(live.account.scheduler)
    try:
        return Client(address, security=security_for(live))
    except OSError as error:
        raise Problem(f"the scheduler at {address} cannot be reached from here ({error}).") from None


def _variables(live: AttemptFiles, preloads: Sequence[Path] = ()) -> dict[str, str]:
    own = live.attempt.scheduler_file
    added = environment.for_client(str(live.account.scheduler), own, live.attempt.key)
    added |= environment.for_dashboard(live.account.dashboard, environment.without_inherited(os.environ))
    if not own.exists():  # the job runs on other machines, and only its logs are here
        del added["SCHEDULER_FILE"]
    if present := [str(path) for path in (live.attempt.tls_preload, *preloads) if path.exists()]:
        from curator_cluster.workers import client_variables

        added |= client_variables.for_preloads(present)
    return environment.noting(added, added)


def exports(name: str | None) -> str:
    return "\n".join(f"export {key}={shlex.quote(value)}" for key, value in _variables(ready(find(name))).items())


def execute(name: str | None, argv: Sequence[str], *, restart: bool) -> int:
    live = ready(find(name))
    with _client(live) as client:  # which also shows that the scheduler can be reached
        if restart:
            text.log.info("restarting the workers")
            client.restart()
    tells_of_modules = Path(quick_tls.__file__).with_name("client_preload.py")
    added = {**_variables(live, [tells_of_modules]), "JOB_DIR": str(live.job.directory)}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), {**os.environ, **environment.noting(added, added)})
    except OSError as error:
        text.log.info(f"{argv[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
