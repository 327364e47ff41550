"""Dask's scheduler, and the sample of it that goes to rank 0 each second."""

from __future__ import annotations

import asyncio
import errno
import gc
import importlib.util
import logging
import os
import re
import socket
import traceback
from collections import Counter, defaultdict
from typing import Any

import dask
from distributed import Scheduler, SchedulerPlugin, Status

from curator_cluster.control.channel import Link
from curator_cluster.errors import causes, in_brief
from curator_cluster.files import Json
from curator_cluster.machine import network
from curator_cluster.settings.values import Ports
from curator_cluster.workers import next_message, scripts, tls, tuning


class Progress(SchedulerPlugin):
    name = "curator-cluster-progress"

    def __init__(self) -> None:
        self.finished: Counter[str] = Counter()

    def transition(self, key: object, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start == "processing":
            self.finished[finish] += 1


def main(node: socket.socket, orders: Json) -> None:
    tuning.apply(orders, polls_gpus=False)
    if orders["protocol"] == "tls":
        tls.load_system_certificates()  # now, rather than while the first worker waits
    asyncio.run(_serve(node, orders, next_message(node)))


async def _serve(node: socket.socket, orders: Json, start: Json) -> None:
    link = await Link.over(node)
    dashboard = bool(orders["dashboard"] and importlib.util.find_spec("bokeh"))
    if not dashboard:
        dask.config.set({"distributed.scheduler.http.routes": []})
    for name in ("access", "application", "general"):
        logging.getLogger(f"tornado.{name}").addFilter(_without_token)
    progress = Progress()
    try:
        scheduler = await _start(orders, start["host"], dashboard, progress)
    except Exception as error:
        traceback.print_exc()
        link.send("failed", reason=f"the scheduler on {orders['node']} could not start ({in_brief(error)}).")
        await link.receive()
        return
    if not dashboard:
        scheduler.http_server.stop()
    tuning.find_user_modules(orders)
    # Several notebooks share the workers, and none may pull the directory from under another.
    scripts.ScriptFollower(
        scheduler, lambda text: link.send("warning", text=text), changes_directory=not orders["serves_notebook"]
    )
    gc.freeze()
    gc.enable()
    services = {"dashboard": scheduler.http_server.port} if dashboard else {}
    identity = {"type": "Scheduler", "id": scheduler.id, "address": scheduler.address}
    link.send("up", identity={**identity, "services": services, "workers": {}})

    async def report() -> None:
        while True:
            link.send("sample", **_sample(scheduler, progress))
            await asyncio.sleep(1)

    background = [asyncio.ensure_future(report())]
    while (message := await link.receive()) and message["op"] != "stop":
        if message["op"] == "greet":  # opens the connections for client.run() while the script is still importing
            background.append(asyncio.ensure_future(scheduler.broadcast(msg={"op": "ping"}, on_error="ignore")))
        for address, worker in list(scheduler.workers.items()) if message["op"] == "forget" else ():
            if _rank(worker) == str(message["rank"]):
                await scheduler.remove_worker(address, stimulus_id="curator-cluster-node-lost")
    for task in background:
        task.cancel()
    link.send("sample", **_sample(scheduler, progress))
    await link.writer.drain()
    await scheduler.close()
    os._exit(0)  # tearing the interpreter down would only keep the job waiting


async def _start(orders: Json, host: str, dashboard: bool, progress: Progress) -> Scheduler:
    while True:
        port = network.free_port(host, Ports(*orders["ports"])) if orders["ports"] else 0
        try:
            return await Scheduler(
                host=host,
                port=port,
                protocol=orders["protocol"],
                dashboard=dashboard,
                dashboard_address="127.0.0.1:0",  # HTTP knows nothing of the job's certificate
                local_directory=orders["scratch"],
                plugins=[progress],
                security=tls.SharedSecurity(),
            )
        except Exception as error:  # someone may have taken the port since we looked
            if not port or getattr(causes(error)[-1], "errno", None) != errno.EADDRINUSE:
                raise


def _without_token(record: logging.LogRecord) -> bool:
    """Jupyter's proxy hands the dashboard its address whole, and Tornado logs that after an error."""
    record.msg, record.args = re.sub(r"token=\w+", "token=...", record.getMessage()), ()
    return True


def _rank(worker: Any) -> str:
    """Our workers are named NODE-RANK-INDEX. One that a user added may have any name."""
    return "".join(str(worker.name).split("-")[-2:-1])


def _sample(scheduler: Scheduler, progress: Progress) -> Json:
    states: Counter[str] = Counter()
    for group in scheduler.task_groups.values():
        states.update(group.states)
    nodes: dict[str, Counter[str]] = defaultdict(Counter)
    workers = list(scheduler.workers.values())
    for worker in workers:
        node, memory = nodes[_rank(worker)], worker.memory
        node.update(workers=1, memory=memory.process, spilled=memory.spilled)
        if worker.memory_limit:
            node["fullest"] = max(node["fullest"], round(100 * memory.process / worker.memory_limit))
    return {
        "closed": scheduler.status in (Status.closing, Status.closed),
        "workers": len(workers),
        "paused": sum(worker.status == Status.paused for worker in workers),
        "clients": len(scheduler.client_comms),
        "memory_limit": max((worker.memory_limit or 0 for worker in workers), default=0),
        "spilled": sum(node["spilled"] for node in nodes.values()),
        "seen": progress.finished.total() + states["processing"],
        "done": progress.finished["memory"],
        "erred": progress.finished["erred"],
        "running": states["processing"],
        "waiting": states["waiting"] + states["queued"] + states["no-worker"],
        "nodes": nodes,
    }
