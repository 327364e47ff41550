"""A node's Dask processes, seen from outside: the scheduler on rank 0, and the pool of workers."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import socket
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import curator_cluster
from curator_cluster import plan, text
from curator_cluster.control.channel import Link
from curator_cluster.errors import Problem, how_ended
from curator_cluster.files import Json
from curator_cluster.node.context import Log, Node
from curator_cluster.node.processes import Child
from curator_cluster.plan import environment

# The working directory leaves the path, so that a user's own queue.py cannot shadow Python's.
BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; "
    "from curator_cluster.workers import main; main(sys.argv[1])"
)
ORDERLY_CLOSE = 10  # seconds; after a failure the cluster gets much less


class Helper:
    """A process from `curator_cluster.workers`. It never exits before it is told to."""

    def __init__(self, node: Node, role: str, log: Log, link: Link, far_end: socket.socket) -> None:
        self.node, self.role, self.log, self.link, self.far_end = node, role, log, link, far_end
        self.child: Child | None = None
        self.handlers: dict[str, Callable[[Json], None]] = {
            "forked": lambda message: self._watch(node.processes.adopt(message["pid"]))
        }
        self._first: dict[str, asyncio.Future[Json]] = defaultdict(asyncio.get_running_loop().create_future)
        self._listening = node.start(self._listen())

    @classmethod
    async def prepare(cls, node: Node, role: str, log_path: Path, orders: Json) -> Helper:
        ours, theirs = socket.socketpair()
        helper = cls(node, role, await Log.open(log_path, node.place.attempt), await Link.over(ours), theirs)
        helper.link.send("orders", **orders)
        return helper

    def spawn(self, environ: Mapping[str, str], forks: Helper | None = None) -> None:
        """`forks` is a second helper, which this one starts as a fork of itself."""
        words = [sys.executable, "-c", BOOT, self.role, str(Path(curator_cluster.__file__).parents[1])]
        with self.far_end, forks.far_end if forks else contextlib.nullcontext(), open(os.devnull) as nothing:
            files = {0: nothing.fileno(), 1: self.log.descriptor, 2: self.log.descriptor, 3: self.far_end.fileno()}
            if forks:
                files |= {4: forks.far_end.fileno(), 5: forks.log.descriptor}
            self._watch(self.node.processes.spawn(words, environ, files, shielded=True))

    async def hear(self, op: str) -> Json:
        return await asyncio.shield(self._first[op])

    async def stop(self, ready: str, seconds: float) -> None:
        """One that never got as far as `ready` has nothing to close, and is left to the sweep."""
        if self.child and self._first[ready].done():
            self.link.send("stop")
            await self.node.within(seconds, asyncio.gather(self.child.wait(), asyncio.shield(self._listening)))

    async def _listen(self) -> None:
        while message := await self.link.receive():
            if message["op"] == "failed":
                raise Problem(message["reason"], await self.log.quote() if message.get("quote") else "")
            if not self._first[message["op"]].done():
                self._first[message["op"]].set_result(message)
            if handler := self.handlers.get(message["op"]):
                handler(message)

    def _watch(self, child: Child) -> None:
        async def watch() -> None:
            status = await child.wait()
            if not self.node.ended.done():
                title = f"the {'worker pool' if self.role == 'pool' else self.role} on {self.node.label}"
                hint = ": if memory ran out, ask for more or lower --memory-limit" if status == -9 else ""
                raise Problem(f"{title} {how_ended(status)}{hint}.", await self.log.quote())

        self.child = child
        self.node.start(watch())


class Cluster:
    def __init__(self, node: Node, note: Callable[[str], None]) -> None:
        self.node, self.note = node, note
        self.scheduler: Helper | None = None
        self.pool: Helper | None = None

    async def launch(self, chosen: plan.Plan, on_sample: Callable[[Json], None], warn: Callable[[str], None]) -> None:
        """Start the imports now. They run while the nodes find each other."""
        node, settings = self.node, self.node.settings
        environ = environment.for_servers(node.environ, node.scratch.short)
        environ.update(environment.for_security(settings.protocol, node.scratch.key))
        words = plan.command_line(settings, node.layout.scheduler_file, chosen.device)
        orders = {
            "node": node.label,
            "protocol": settings.protocol,
            "paths": plan.import_paths(words),
            "scratch": str(node.scratch.spill),
            "ports": settings.ports and [settings.ports.low, settings.ports.high],
            "serves_notebook": settings.serves_notebook,
            "client_preload": str(node.layout.attempt.client_preload),
            "gpu": bool(chosen.pools),
            "workers_per_cpu": 1 if chosen.pools else chosen.workers / chosen.grant.cpus,
            "dashboard": settings.serves_notebook if settings.dashboard is None else settings.dashboard,
        }
        pool_orders = {
            "name": f"{node.place.name}-{node.place.rank}",
            "tag": node.scratch.tag,
            "workers": chosen.workers,
            "threads": settings.threads,
            "memory_limit": chosen.memory_limit,
            "fork": chosen.fork,
            "preload": settings.preload,
            "warm_imports": settings.warm_imports,
            "pools": [dataclasses.asdict(pool) for pool in chosen.pools],
            "rmm_async": chosen.rmm_async,
            "rmm_managed_memory": settings.rmm_managed_memory,
            "cudf_spill": settings.cudf_spill,
        }
        forks_scheduler = node.leads and chosen.fork
        pool_orders = {**orders, **pool_orders, "fork_scheduler": forks_scheduler}
        self.pool = await Helper.prepare(node, "pool", node.layout.worker_log(node.place.rank), pool_orders)
        self.pool.handlers["note"] = lambda message: self.note(message["text"])
        if node.leads:
            self.scheduler = await Helper.prepare(node, "scheduler", node.layout.scheduler_log, orders)
            self.scheduler.handlers["sample"] = on_sample
            self.scheduler.handlers["warning"] = lambda message: warn(message["text"])
        self.pool.spawn(environ, forks=self.scheduler if forks_scheduler else None)
        if self.scheduler and not forks_scheduler:
            self.scheduler.spawn({**environ, **environment.for_scheduler(settings, chosen)})

    async def start_scheduler(self, address: str) -> Json:
        assert self.scheduler
        self.scheduler.link.send("start", host=address)
        identity: Json = (await self.scheduler.hear("up"))["identity"]
        return identity

    async def loaded(self) -> Json:
        """What only a process that has imported Dask knows: versions, and the user's configuration."""
        assert self.pool
        return await self.pool.hear("loaded")

    async def start_workers(self, scheduler: str, address: str, spill: Path) -> None:
        """Returns once the scheduler has accepted every one of them."""
        assert self.pool
        self.pool.link.send("start", scheduler=scheduler, host=address, spill=str(spill))
        await self.pool.hear("ready")

    def greet_workers(self) -> None:
        if self.scheduler:
            self.scheduler.link.send("greet")

    def forget(self, rank: int) -> None:
        """Dask would wait minutes for a lost node's workers before it gave their tasks to others."""
        if self.scheduler:
            self.scheduler.link.send("forget", rank=rank)

    async def stop_workers(self, seconds: float) -> None:
        if self.pool:
            await self.pool.stop("ready", seconds)

    async def stop_scheduler(self, seconds: float) -> None:
        if self.scheduler:
            await self.scheduler.stop("up", seconds)


def same_versions(nodes: Mapping[int, Json]) -> None:
    """Pickles do not travel between versions, and the errors that follow name neither."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for facts in nodes.values():
        groups[tuple(facts["versions"].values())].append(facts["name"])
    if len(groups) > 1:
        rows = [(text.some(names), *versions) for versions, names in groups.items()]
        raise Problem(
            "the nodes differ in their Python or Dask version: run the same image or environment on all.",
            text.table([("nodes", *nodes[0]["versions"]), *rows]),
        )
