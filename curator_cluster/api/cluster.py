"""`Cluster`: a job behind the interface of Dask's own clusters. See docs/cluster.md."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from typing import Any, NoReturn

import distributed.deploy
from distributed import Security, Status, rpc
from distributed.comm import CommClosedError
from distributed.utils import format_dashboard_link

from curator_cluster import pauses, text
from curator_cluster.api import cluster_plan, cluster_size, tunnel
from curator_cluster.api import job as jobs
from curator_cluster.api.cluster_plan import ClusterPlan
from curator_cluster.api.cluster_watch import ClusterWatch
from curator_cluster.engines.dask.client import connection, own_clusters
from curator_cluster.errors import BadInput, Problem, in_brief
from curator_cluster.jobdir.state import AttemptSnapshot
from curator_cluster.jobs import live
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms import base
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import ScaleRequest, StatusRequest
from curator_cluster.protocol.reports import NodeInfo

QUEUE_TIMEOUT = 24 * 3600
LOOK_EVERY = 2  # seconds between two looks at the job's files
ASK_EVERY = 30  # at most, between two questions to the platform once the connection has broken
CAUSE_TIMEOUT = 60  # seconds after a broken connection, in which the job's end may still explain that
HERE = 'With scheduler="here", the scheduler runs beside this Python, and the Slurm jobs run only workers.'


@dataclasses.dataclass
class Adapting:
    """What `adapt` returns. The job itself does the adapting."""

    stop: Callable[[], Any]
    minimum: int  # these two count workers
    maximum: int
    periodic_callback: bool = True  # by which Dask's widget knows that it is on


class Cluster(distributed.deploy.Cluster):  # type: ignore[misc]
    """Submit a job with no command, wait until its cluster is up, and end it on `close()`.

    `spec` and `on` are those of `curator_cluster.submit`, and `keys` are a job file's, which beat those of `spec`.
    With `scheduler="job"` the scheduler runs on the job's first node. With `scheduler="here"` it runs on this machine,
    and each node is a Slurm job of its own, which is replaced when it ends.
    The job also ends if this Python dies. `job` is its `curator_cluster.Job`.
    """

    def __init__(
        self,
        spec: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        on: str | Sequence[str] | None = None,
        *,
        scheduler: str = "job",
        timeout: float = QUEUE_TIMEOUT,
        asynchronous: bool = False,
        loop: Any = None,
        **keys: Any,
    ) -> None:
        self._open(cluster_plan.of(spec, on, scheduler, keys), timeout, asynchronous, loop)

    def _open(self, plan: ClusterPlan, timeout: float, asynchronous: bool, loop: Any) -> None:
        super().__init__(asynchronous=asynchronous, loop=loop, name=plan.name or plan.submission.job.directory.name)
        self._plan, self._timeout = plan, timeout
        self._adaptive: Adapting | None = None
        self._lease_holder: subprocess.Popen[bytes] | None = None
        self._tunnel: asyncio.Server | None = None
        self._security: Security | None = None
        self._starting: asyncio.Future[None] | None = None
        self._watching: asyncio.Future[None] | None = None
        self._scaling: asyncio.Future[None] | None = None
        self._has_ended = asyncio.Event()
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
            if self._starting:
                await self._starting
            return self

        return started().__await__()

    def _submit(self) -> None:
        submission = self._plan.submission
        self.job = jobs.send(submission)
        holder = [sys.executable, "-m", "curator_cluster.jobs.lease_holder", str(self.job.directory)]
        lease = submission.spec.own_settings.lease
        self._lease_holder = base.detach([*holder, str(os.getpid()), str(lease)], submission.job, os.environ)
        ready = live.ready(self.job._ref, self._timeout, text.log.debug if self._plan.worker_job else text.say)
        self._watch = ClusterWatch(self.job, ready, self._plan.log_level)
        try:
            live.ask(ready, StatusRequest(), AttemptSnapshot)
        except live.OutOfReach as problem:
            raise Problem(f"{problem} {HERE}" if ready.step else str(problem)) from None
        if self._plan.nodes:
            self._ask(ScaleRequest(self._plan.nodes))

    async def _connect(self) -> None:
        plan, ready = self._plan, self._watch.live
        self._security = connection.security_for(ready)
        self.scheduler_comm = rpc(
            ready.snapshot.scheduler, connection_args=self._security.get_connection_args("client")
        )
        try:
            await asyncio.wait_for(self._start(), timeouts.HANDSHAKE)
        except (OSError, asyncio.TimeoutError) as error:
            silent = f"the scheduler at {ready.snapshot.scheduler} does not answer {hostname()} ({in_brief(error)})"
            raise Problem(f"{silent}: give `ports` that the firewall lets through.") from None
        own_clusters.add(self.scheduler_address, self._security)
        self._watching = asyncio.ensure_future(self._keep_watching())
        if ready.snapshot.dashboard and ready.snapshot.control:
            self._tunnel = await tunnel.to_dashboard(ready.snapshot.control, ready.attempt.key, plan.dashboard_port)
        if plan.nodes and plan.waits_for_nodes:
            await self._unless_it_ends(self._wait_for_nodes(plan.nodes))
        if plan.then_adapts:
            await asyncio.to_thread(self._adapt, plan.then_adapts)

    async def _wait_for_nodes(self, count: int) -> None:
        deadline = asyncio.get_running_loop().time() + self._timeout
        while len((await asyncio.to_thread(self._watch.live.attempt.read_state)).nodes or ()) < count:
            if asyncio.get_running_loop().time() > deadline:
                raise Problem(
                    f"after {text.duration(self._timeout)}, the {text.count(count, 'node')} had not all joined."
                )
            await asyncio.sleep(timeouts.TICK)

    # Its end

    @property
    def _is_connected(self) -> bool:
        return not self._watch_worker_status_task.done()

    async def _keep_watching(self) -> None:
        """A job that Slurm has requeued would bill again for a cluster that nobody holds, so it is stopped."""
        waits = pauses.growing(timeouts.TICK, ASK_EVERY, 1.5)
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down, and starts no more threads
            while not await asyncio.to_thread(self._watch.look, is_connected=self._is_connected):
                if self._is_connected:
                    await asyncio.wait([self._watch_worker_status_task], timeout=LOOK_EVERY)
                else:
                    await asyncio.sleep(next(waits))
            self.status = Status.failed
            self._has_ended.set()
            with contextlib.suppress(Problem):  # `close` tries again
                await asyncio.to_thread(self.job.stop)

    def _check(self) -> None:
        """Raises why it has ended, if that was not by `close`."""
        if self.status in (Status.running, Status.failed) and (
            why := self._watch.look(is_connected=self._is_connected)
        ):
            raise Problem.of(why.outcome)
        if self.status != Status.running:
            hint = ": await it first" if self.status == Status.created else ""
            raise BadInput(f"the cluster is {self.status.name}{hint}.")

    async def _unless_it_ends(self, work: Awaitable[Any]) -> Any:
        """For whatever would wait for ever on a scheduler that is gone, or fail with a broken connection."""
        working, ended = asyncio.ensure_future(work), asyncio.ensure_future(self._has_ended.wait())
        try:
            await asyncio.wait([working, ended], return_when=asyncio.FIRST_COMPLETED)
            if working.done() and isinstance(working.exception(), CommClosedError):
                await asyncio.wait([ended], timeout=CAUSE_TIMEOUT)
            if self._watch.ending:
                raise Problem.of(self._watch.ending.outcome)
            return working.result()
        finally:
            working.cancel()
            ended.cancel()

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | None = None) -> None:
        await self._unless_it_ends(super()._wait_for_workers(n_workers, timeout))

    async def _get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        await asyncio.to_thread(self._check)
        self._cluster_manager_logs = list(self._watch.events)
        return await self._unless_it_ends(super()._get_logs(cluster, scheduler, workers))

    @property
    def security(self) -> Security | None:
        """`Client(cluster)` reads this first, so here it learns why a cluster has ended."""
        if self.status in (Status.running, Status.failed):
            self._check()
        return self._security

    async def _close(self) -> None:
        if self.status == Status.closed:
            return
        self._adaptive = None
        if self._watching:
            self._watching.cancel()
            with contextlib.suppress(Problem, RuntimeError):  # an error of its end may be why we are closing
                await asyncio.to_thread(self._watch.look, is_connected=self._is_connected)
            self._watch.log_level = math.inf  # the end that follows is no news
        if self._tunnel:
            self._tunnel.close()
        own_clusters.remove(self.scheduler_address)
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

    # What it shows

    @property
    def dashboard_link(self) -> str:
        """On this machine's loopback, for this user alone. Empty if the scheduler's Python lacks bokeh."""
        sockets = self._tunnel.sockets if self._tunnel else ()
        return str(format_dashboard_link("127.0.0.1", sockets[0].getsockname()[1])) if sockets else ""

    @property
    def scheduler(self) -> NoReturn:
        raise AttributeError(
            "the scheduler runs in a process of its own: use scheduler_info or Client.run_on_scheduler."
        )

    @property
    def plan(self) -> set[str]:
        return set(self.observed)

    requested = plan

    def job_script(self) -> str:
        """The text that is sent to the platform: on Slurm, the batch script."""
        return next(iter(self._plan.submission.requests.values())).text

    # Its size

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = None,
        memory: str | float | None = None,
        cores: int | None = None,
        *,
        nodes: int | None = None,
    ) -> Any:
        """Go to so many workers, nodes (or `jobs`), cores or bytes, rounded up to whole nodes.

        It returns once Slurm has taken the requests; `wait_for_workers` waits for them. It ends `adapt`.
        A node that holds the scheduler stays.
        """
        self._check()
        amounts = {"workers": n, "nodes": nodes, "jobs": jobs, "cores": cores, "memory": memory}
        wanted = cluster_size.for_scale(self._typical_node(), amounts)
        if wanted < self._fewest_nodes:
            text.say(f"warning: the first node holds the scheduler, so it stays and is billed until close(). {HERE}")
        return self.sync(self._request, ScaleRequest(max(self._fewest_nodes, wanted)))

    def adapt(self, *, minimum: int | None = None, maximum: float | None = None, **options: Any) -> Adapting:
        """Let the job size itself between so many workers, in whole nodes.

        `minimum_nodes` and `maximum_nodes` give the bounds too, as do dask-jobqueue's `_jobs`, `_cores` and `_memory`.
        A node goes after `release_idle`; or after `wait_count` times `interval`, if one of those is given.
        A node is asked for if each of its threads would have work for `target_duration`: by default, for as long as a
        node takes to start.
        """
        self._check()
        options |= {"minimum": minimum, "maximum": maximum}
        # Dask's callers do not await this, so it blocks for its one question even on an event loop.
        return self._adapt(cluster_size.for_adapt(self._typical_node(), self._fewest_nodes, options))

    def _adapt(self, request: ScaleRequest) -> Adapting:
        self._ask(request)
        workers = self._typical_node().workers
        self._adaptive = Adapting(self._stop_adapting, request.least * workers, (request.most or 0) * workers)
        return self._adaptive

    def _stop_adapting(self) -> None:
        if self._adaptive:
            self._adaptive = None
            self._ask(ScaleRequest())

    def _request(self, request: ScaleRequest) -> asyncio.Future[None]:
        """A task, because dask-labextension does not await `scale`. So its requests must not overtake each other."""
        earlier = self._scaling

        async def ask() -> None:
            if earlier:
                await asyncio.wait([earlier])
            await asyncio.to_thread(self._ask, request)

        self._adaptive, self._scaling = None, asyncio.ensure_future(ask())
        return self._scaling

    def _ask(self, request: ScaleRequest) -> None:
        try:
            live.scale(self.job._ref, request)
        except Problem as problem:
            if problem.exit_code == BadInput.exit_code or not self._watch.live.step:
                raise
            asker = f"The job asks from its first node, {self._watch.live.snapshot.host}"
            raise Problem(f'{problem} {asker}. With scheduler="here", this machine asks.') from None

    @property
    def _fewest_nodes(self) -> int:
        return 0 if self._plan.worker_job else 1

    def _typical_node(self) -> NodeInfo:
        """The first that has come, or else what a worker job is expected to bring."""
        if nodes := self._watch.live.snapshot.nodes or self._watch.live.snapshot.left:
            return nodes[0]
        assert self._plan.worker_job
        return self._plan.worker_job.node
