"""A node's workers: stock Nannies in one process, and a watch on what becomes of their workers."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import sys
from typing import Any

import dask
import distributed
from distributed import Nanny, Status

from curator_cluster import __version__, text
from curator_cluster.control import channel
from curator_cluster.errors import Problem, causes, how_ended, in_brief
from curator_cluster.files import Json
from curator_cluster.workers import inside, next_message, scripts, tls, tuning, warm

CRASHES_IN_A_ROW = 3
CLOSE_TIMEOUT = 3  # seconds for a worker to finish its task and tear its plugins down


def main(node: socket.socket, orders: Json) -> None:
    tuning.apply(orders, polls_gpus=orders["gpu"])
    multiprocessing.current_process()._config["semprefix"] = "/" + orders["tag"]  # type: ignore[attr-defined]
    warm.up(orders, node)
    if orders["gpu"]:
        importlib.import_module("curator_cluster.workers.cuda")
    tuning.find_user_modules(orders)
    python = ".".join(map(str, sys.version_info[:2]))
    versions = {"Python": python, "dask": dask.__version__, "distributed": distributed.__version__}
    loaded = {
        "versions": {**versions, "curator-cluster": __version__},
        "temporary_directory": dask.config.get("temporary-directory", None),
        "client_variables": scripts.client_variables(orders["client_preload"]),
    }
    node.sendall(channel.encode("loaded", **loaded))
    gc.freeze()
    gc.enable()
    asyncio.run(_serve(node, orders, next_message(node)))


async def _serve(node: socket.socket, orders: Json, start: Json) -> None:
    link = await channel.Link.over(node)
    watches: list[Watch] = []
    try:
        watches = [Watch(nanny, link, orders) for nanny in _nannies(orders, start)]
        await asyncio.gather(*(watch.start() for watch in watches))
    except Exception as error:
        link.send("failed", **_explain(error, orders))
    else:
        link.send("ready")
    await link.receive()
    await asyncio.gather(*(watch.close() for watch in watches), return_exceptions=True)
    multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]  # unlinks the semaphores
    os._exit(0)


def _nannies(orders: Json, start: Json) -> list[Nanny]:
    preload = [*dask.config.get("distributed.worker.preload"), *orders["preload"]]
    options = {
        "host": start["host"],
        "protocol": orders["protocol"],
        "nthreads": orders["threads"],
        "memory_limit": orders["memory_limit"],
        "local_directory": start["spill"],
        "preload": ["curator_cluster.workers.inside", *preload],
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
        "security": tls.SharedSecurity(),
    }
    if orders["ports"]:  # Dask tries each in turn
        options["port"] = "{}:{}".format(*orders["ports"])
    if orders["gpu"]:
        from curator_cluster.workers import cuda

        nannies = cuda.nannies(orders, start["scheduler"], options)
    else:
        nannies = [Nanny(start["scheduler"], **options) for _ in range(orders["workers"])]
    for index, nanny in enumerate(nannies):
        nanny.name = f"{orders['name']}-{index}"
        nanny.worker_kwargs["plugins"] = [inside.PreloadsSucceeded(), *nanny.worker_kwargs.get("plugins", ())]
        if orders["ports"]:  # not as worker_port, of which dask-cuda gives each worker one fixed port
            nanny.worker_kwargs["port"] = options["port"]
        # Every Nanny would measure this one process and its one event loop, and nothing reads the figures.
        for name in ("monitor", "tick", "ticks"):
            nanny.periodic_callbacks.pop(name, None)
    return nannies


def _explain(error: BaseException, orders: Json) -> Json:
    ours = next((str(cause) for cause in causes(error) if isinstance(cause, Problem)), None)
    reason = ours or f"a worker on {orders['node']} could not start ({in_brief(error)})."
    return {"reason": reason, "quote": not orders["gpu"]}


class Watch:
    """Reports a Nanny's crashes, which Dask only logs.

    A Nanny has no hook for them, and dask-cuda builds its own Nannies, so there is no subclassing.
    Four of its methods are wrapped instead, and only here.
    """

    def __init__(self, nanny: Nanny, link: channel.Link, orders: Json) -> None:
        self.nanny, self.link = nanny, link
        self.title = f"worker {nanny.name} on {orders['node']}"
        self.started = self.asked = self.out_of_memory = False
        self.crashes = 0  # since it was last up
        self.first_crash: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        kill, log_event, instantiate = nanny.kill, nanny.log_event, nanny.instantiate
        on_exit = nanny._on_worker_exit_sync

        async def killing(*args: Any, **kwargs: Any) -> None:
            self.asked = True
            await kill(*args, **kwargs)

        def logging(topic: str, message: Any) -> None:
            log_event(topic, message)
            if topic == "worker-restart-memory":
                self.out_of_memory = True
                with contextlib.suppress(ProcessLookupError):  # it is shielded from the Nanny's SIGTERM
                    os.kill(message["pid"], signal.SIGKILL)

        def exited(status: int) -> None:
            self._exited(status)
            on_exit(status)

        async def instantiating() -> Status:
            try:
                status = await instantiate()
            except Exception as error:
                if self.started and not self.asked:  # the Nanny has closed for good
                    link.send("failed", **_explain(error, orders))
                raise
            if status == Status.running:
                self.crashes = 0
            return status

        nanny.kill, nanny.log_event, nanny.instantiate = killing, logging, instantiating
        nanny._on_worker_exit_sync = exited

    async def start(self) -> None:
        starting = asyncio.ensure_future(self.nanny.start())
        # Some Dask releases wait for ever on a worker that dies before it reports.
        await asyncio.wait([starting, self.first_crash], return_when=asyncio.FIRST_COMPLETED)
        if self.first_crash.done():
            raise Problem(f"{self.title} {how_ended(self.first_crash.result())} while it was starting.")
        starting.result()
        self.started = True

    async def close(self) -> None:
        await self.nanny.close(timeout=CLOSE_TIMEOUT)

    def _exited(self, status: int) -> None:
        asked, out_of_memory = self.asked, self.out_of_memory
        self.asked = self.out_of_memory = False
        if asked or not status or self.nanny.status not in (Status.running, Status.init, Status.starting):
            return
        if not self.started:
            if not self.first_crash.done():
                self.first_crash.set_result(status)
            return
        self.crashes += 1
        if self.crashes > CRASHES_IN_A_ROW:
            reason = f"{self.title} crashes at every start: it last {how_ended(status)}."
            self.link.send("failed", reason=reason, quote=True)
        elif out_of_memory:
            limit = text.size(self.nanny.memory_manager.memory_limit)
            advice = "use smaller partitions, fewer workers or a higher --memory-limit"
            self.link.send("note", text=f"{self.title} passed its memory limit of {limit} and is restarting: {advice}")
        else:
            hint = " (as when the kernel runs out of memory)" if status == -9 else ""
            self.link.send("note", text=f"{self.title} {how_ended(status)}{hint} and is restarting")
