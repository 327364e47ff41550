"""`Cluster`: a job behind the interface that dask-jobqueue's users know. See docs/scaling.md."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import os
import subprocess
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import distributed.deploy
from dask.utils import parse_bytes, parse_timedelta
from distributed import Status, rpc
from distributed.utils import format_dashboard_link

from curator_cluster import jobfile, platforms, text
from curator_cluster.api import job as jobs
from curator_cluster.api import tunnel
from curator_cluster.engines.dask.client import connection
from curator_cluster.engines.registry import DASK
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobfile import JobFile
from curator_cluster.jobs import live
from curator_cluster.jobs.submit import submitter as submitting
from curator_cluster.plan import scaling
from curator_cluster.platforms import base
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import ScaleRequest
from curator_cluster.settings import values

# dask-jobqueue's jobs come and go, so here too the loss of a node does not end the cluster.
DEFAULTS = {"lease": "120", "min_nodes": "1"}
QUEUE_TIMEOUT = 24 * 3600
# dask-jobqueue's arguments, and ours for the same.
INSTEAD = {
    "queue": "slurm={'partition': ...}",
    "account": "slurm={'account': ...}",
    "walltime": "slurm={'time': ...}",
    "cores": "slurm={'cpus': ...}",
    "memory": "slurm={'memory': ...}",
    "job_extra_directives": "slurm={'options': ...}",
    "processes": "cluster={'workers': ...}",
    "interface": "cluster={'interface': ...}",
    "n_workers": "num_nodes=...",
    "local_directory": "cluster={'scratch_dir': ...}",
    "job_script_prologue": "activate=...",
}


@dataclasses.dataclass
class Adapting:
    """What `adapt` returns. The job itself does the adapting."""

    stop: Callable[[], Any]
    periodic_callback: bool = True  # by which Dask's widget knows that it is on


class Cluster(distributed.deploy.Cluster):  # type: ignore[misc]
    """Submit a job with no command, wait until its cluster is up, and end it on `close()`.

    `spec` and `on` are those of `curator_cluster.submit`, and `keys` are a job file's, which beat those of `spec`.
    The job also ends if this Python dies. `job` is its `curator_cluster.Job`.
    """

    def __init__(
        self,
        spec: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        on: str | Sequence[str] | None = None,
        *,
        timeout: float = QUEUE_TIMEOUT,
        asynchronous: bool = False,
        loop: Any = None,
        **keys: Any,
    ) -> None:
        self._submission = _plan(spec, on, keys)
        super().__init__(asynchronous=asynchronous, loop=loop, name=self._submission.job.directory.name)
        self._timeout = timeout
        self._adaptive: Adapting | None = None
        self._lease_holder: subprocess.Popen[bytes] | None = None
        self._tunnel: asyncio.Server | None = None
        self._starting: asyncio.Future[None] | None = None
        if not self.called_from_running_loop:
            self._loop_runner.start()
            try:
                self._submit()  # in the caller's thread, where Ctrl-C reaches it
                self.sync(self._connect)
            except BaseException:
                self.close()
                raise

    def __await__(self) -> Generator[Any, None, Cluster]:
        async def start() -> None:
            try:
                await asyncio.to_thread(self._submit)
                await self._connect()
            except BaseException:
                await self._close()
                raise

        async def started() -> Cluster:
            if self.status == Status.created:
                self._starting = self._starting or asyncio.ensure_future(start())
                await self._starting
            return self

        return started().__await__()

    def _submit(self) -> None:
        self.job = jobs.send(self._submission)
        lease = self._submission.spec.own_settings.lease
        argv = [
            sys.executable,
            "-m",
            "curator_cluster.jobs.lease_holder",
            str(self.job.directory),
            str(os.getpid()),
            str(lease),
        ]
        self._lease_holder = base.detach(argv, self._submission.job, os.environ)
        self._live: AttemptFiles = live.ready(self.job._ref, self._timeout, text.say)

    async def _connect(self) -> None:
        snapshot = self._live.snapshot
        self.security = connection.security_for(self._live)
        self.scheduler_comm = rpc(snapshot.scheduler, connection_args=self.security.get_connection_args("client"))
        await asyncio.wait_for(self._start(), timeouts.HANDSHAKE)
        if snapshot.dashboard and snapshot.control:
            self._tunnel = await tunnel.to_dashboard(snapshot.control, self._live.attempt.key)

    @property
    def dashboard_link(self) -> str:
        """On this machine's loopback, for this user alone. Empty if the nodes lack bokeh."""
        sockets = self._tunnel.sockets if self._tunnel else ()
        return str(format_dashboard_link("127.0.0.1", sockets[0].getsockname()[1])) if sockets else ""

    @property
    def plan(self) -> set[str]:
        return set(self.observed)

    requested = plan

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: str | float | None = None,
        cores: int | None = None,
        *,
        nodes: int | None = None,
    ) -> Any:
        """Go to so many workers, nodes (or `jobs`), cores or bytes, rounded up to whole nodes. The first one stays.

        It returns once Slurm has taken the requests; `wait_for_workers` waits for them. It ends `adapt`.
        """
        wanted = self._nodes(n, nodes if jobs is None else jobs, cores, memory)
        if wanted is None:
            raise BadInput("scale() needs a size: give the number of workers, or nodes=N.")
        return self.sync(self._request, ScaleRequest(wanted))

    def adapt(
        self,
        *,
        minimum: int | None = None,
        maximum: float | None = None,
        release_idle: str | float | None = None,
        interval: str | float | None = None,
        wait_count: int | None = None,
        target_duration: object = None,
        **bounds: Any,
    ) -> Adapting:
        """Let the job size itself between so many workers, in whole nodes.

        `minimum_nodes` and `maximum_nodes` give the bounds too, as do dask-jobqueue's `_jobs`, `_cores` and `_memory`.
        A node goes after `release_idle`; or after `wait_count` times `interval`, if one of those is given.
        `target_duration` is ignored: a node is asked for if it would work for longer than it takes to start.
        """

        def bound(side: str, workers: float | None) -> int | None:
            nodes, jobs, cores, memory = (
                bounds.pop(f"{side}_{unit}", None) for unit in ("nodes", "jobs", "cores", "memory")
            )
            return self._nodes(workers, nodes if jobs is None else jobs, cores, memory)

        least, most = bound("minimum", minimum) or 1, bound("maximum", maximum) or values.MAX_RANKS
        if bounds:
            raise BadInput(f"adapt() has no argument {text.some(bounds)}: see help(curator_cluster.Cluster.adapt).")
        if least > most:
            raise BadInput(f"adapt()'s minimum is {least} nodes, and its maximum only {most}: raise that.")
        if release_idle is None and (interval is not None or wait_count is not None):
            release_idle = parse_timedelta(interval or 1) * (3 if wait_count is None else wait_count)
        idle = None if release_idle is None else values.argument("release_idle", release_idle, values.seconds(0))
        # Dask's callers do not await this, so it blocks for its one question even on an event loop.
        live.scale(self.job._ref, ScaleRequest(least=least, most=most, release_idle=idle))
        self._adaptive = Adapting(self._stop_adapting)
        return self._adaptive

    def _stop_adapting(self) -> None:
        if self._adaptive:
            self._adaptive = None
            live.scale(self.job._ref, ScaleRequest())

    def _request(self, request: ScaleRequest) -> asyncio.Future[None]:
        """A task, because dask-labextension does not await `scale`."""

        async def ask() -> None:
            await asyncio.to_thread(live.scale, self.job._ref, request)
            self._adaptive = None

        return asyncio.ensure_future(ask())

    def _nodes(
        self, workers: float | None, nodes: float | None, cores: float | None, memory: str | float | None
    ) -> int | None:
        """The fewest that have all of this, if each is like the first."""
        if self.status != Status.running:
            raise BadInput(f"the cluster is {self.status.name}, so it cannot be scaled.")
        first = (self._live.attempt.read_state().nodes or self._live.snapshot.nodes or [])[0]
        size = parse_bytes(memory) if isinstance(memory, str) else memory
        amounts = [(workers, first.workers), (nodes, 1), (cores, first.threads or first.cpus), (size, first.memory)]
        if bad := [one for one, _ in amounts if one is not None and not (isinstance(one, int | float) and one >= 0)]:
            raise BadInput(f"{bad[0]!r:.80} is not a size: use a number, 0 or more.")
        needed = [min(amount / each, values.MAX_RANKS) for amount, each in amounts if amount is not None]
        return max(1, math.ceil(max(needed))) if needed else None

    async def _close(self) -> None:
        if self.status == Status.closed:
            return
        self._adaptive = None
        if self._tunnel:
            self._tunnel.close()
        await super()._close()
        if self._lease_holder:
            await asyncio.to_thread(self.job.stop)  # if this raises, the lease holder tries again at our end
            self._lease_holder.terminate()

    def close(self, timeout: float | None = None) -> Any:
        """End the job, and wait until it has ended."""
        closing = super().close(timeout)
        if not self.asynchronous:
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                self._loop_runner.stop()
        return closing


def _plan(spec: Any, on: str | Sequence[str] | None, keys: Mapping[str, Any]) -> submitting.Submission:
    if known := [f"{INSTEAD[key]} in place of {key}" for key in keys if key in INSTEAD]:
        raise BadInput(f"Cluster takes the keys of a job file: write {', and '.join(known)}.")
    read: JobFile = jobfile.laid_over({} if spec is None else spec, {"cluster": {}, **keys}, os.environ)
    if read.stages or read.engine is not DASK:
        raise BadInput("a Cluster is one Dask cluster: leave out `stages` and cluster.mode, and use stage().")
    if read.run or "script_path" in read.cluster:
        text.log.warning(f"a Cluster runs no command, so that of {read.path} is ignored.")
    read = dataclasses.replace(read, run="", cluster={**DEFAULTS, **read.cluster, "script_path": ""})
    names = submitting.choose(read, jobs.as_list(on))
    for name in names:
        if platforms.named(name).TRAITS.is_cloud:
            raise BadInput(f"a Cluster on {scaling.NAMES[name]} could not be reached from here: submit a script.")
    return submitting.plan(read, names)
