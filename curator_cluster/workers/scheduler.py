"""Dask's scheduler, and the sample of it that goes to the coordinator each second."""

from __future__ import annotations

import asyncio
import errno
import gc
import importlib.util
import logging
import os
import re
import traceback
from collections import Counter, defaultdict
from typing import Any

import dask
from distributed import Scheduler, SchedulerPlugin, Status

from curator_cluster.control import service_messages as messages
from curator_cluster.control.channel import Link
from curator_cluster.control.reports import DaskSample, NodeSample
from curator_cluster.control.service_messages import ServerSpec
from curator_cluster.errors import Problem, causes, in_brief
from curator_cluster.workers import http_port, patches, scripts, tls, tuning
from curator_cluster.workers.process import AgentSocket

SAMPLE_EVERY = 1  # seconds
PORT_TRIES = 5


class Progress(SchedulerPlugin):
    name = "curator-cluster-progress"

    def __init__(self) -> None:
        self.finished: Counter[str] = Counter()

    def transition(self, key: object, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start == "processing":
            self.finished[finish] += 1


def main(agent: AgentSocket, spec: ServerSpec) -> None:
    tuning.apply(spec, polls_gpus=False)
    if spec.protocol == "tls":
        with patches.WARM_CACHES.tried(agent.send):
            tls.load_system_certificates()  # now, rather than while the first worker waits
    asyncio.run(_serve(agent, spec, agent.receive(messages.StartScheduler).host))


async def _serve(agent: AgentSocket, spec: ServerSpec, host: str) -> None:
    link = await Link.over(agent.socket)
    dashboard = bool(spec.dashboard and importlib.util.find_spec("bokeh"))
    if not dashboard:
        dask.config.set({"distributed.scheduler.http.routes": []})
    for name in ("access", "application", "general"):
        logging.getLogger(f"tornado.{name}").addFilter(_without_token)
    progress = Progress()
    try:
        scheduler = await _start(spec, host, dashboard, progress)
        if not dashboard:
            http_port.close(scheduler)
    except Exception as error:
        traceback.print_exc()
        reason = f"the scheduler on {spec.node} could not start ({in_brief(error)})."
        link.send(messages.Failed(str(error) if isinstance(error, Problem) else reason))
        await link.receive(messages.Close)
        return
    tuning.find_user_modules(spec)
    with patches.SCRIPT_FOLDERS.tried(link.send):
        # Several notebooks share the workers, and none may pull the directory from under another.
        scripts.ScriptFollower(scheduler, link.send, changes_directory=not spec.serves_notebook)
    gc.freeze()
    gc.enable()
    port = scheduler.identity()["services"].get("dashboard") if dashboard else None
    link.send(messages.SchedulerUp(scheduler.id, scheduler.address, port))

    def send_sample() -> bool:
        sample = None
        with patches.SAMPLES.tried(link.send):
            sample = _sample(scheduler, progress)
        link.send(messages.Sampled(sample))
        return sample is not None

    async def keep_sampling() -> None:
        while send_sample():
            await asyncio.sleep(SAMPLE_EVERY)

    background = [asyncio.ensure_future(keep_sampling())]
    while (order := await link.receive(messages.SchedulerOrder)) and not isinstance(order, messages.Close):
        work = _forget(scheduler, order.rank, link) if isinstance(order, messages.Forget) else _greet(scheduler, link)
        background.append(asyncio.ensure_future(work))
    for task in background:
        task.cancel()
    send_sample()
    await link.writer.drain()
    await scheduler.close()
    os._exit(0)  # tearing the interpreter down would only keep the job waiting


async def _start(spec: ServerSpec, host: str, dashboard: bool, progress: Progress) -> Scheduler:
    def on(port: int) -> Scheduler:
        return Scheduler(
            host=host,
            port=port,
            protocol=spec.protocol,
            dashboard=dashboard,
            dashboard_address=http_port.ADDRESS,
            local_directory=spec.scratch,
            plugins=[progress],
            security=tls.SharedSecurity(),
        )

    if not spec.ports:
        return await on(0)
    from curator_cluster.machine.network import free_port  # late: most jobs need none of its imports
    from curator_cluster.settings.values import Ports

    for _ in range(PORT_TRIES):
        try:
            return await on(free_port(host, Ports(*spec.ports)))
        except Exception as error:  # someone may have taken the port since we looked
            if getattr(causes(error)[-1], "errno", None) != errno.EADDRINUSE:
                raise
    raise Problem(f"other programs keep taking the ports of --ports on {spec.node}: widen the range.")


async def _greet(scheduler: Scheduler, link: Link) -> None:
    with patches.WARM_CACHES.tried(link.send):
        await scheduler.broadcast(msg={"op": "ping"}, on_error="ignore")


async def _forget(scheduler: Scheduler, rank: int, link: Link) -> None:
    with patches.LOST_WORKERS.tried(link.send):
        for address, worker in list(scheduler.workers.items()):
            if _rank(worker) == str(rank):
                await scheduler.remove_worker(address, stimulus_id="curator-cluster-node-lost")


def _without_token(record: logging.LogRecord) -> bool:
    """Jupyter's proxy hands the dashboard its address whole, and Tornado logs that after an error."""
    record.msg, record.args = re.sub(r"token=\w+", "token=...", record.getMessage()), ()
    return True


def _rank(worker: Any) -> str:
    """Our workers are named NODE-RANK-INDEX. One that a user added may have any name."""
    parts = str(worker.name).split("-")
    return parts[-2] if len(parts) > 1 else ""


def _sample(scheduler: Scheduler, progress: Progress) -> DaskSample:
    states: Counter[str] = Counter()
    for group in scheduler.task_groups.values():
        states.update(group.states)
    nodes: dict[str, NodeSample] = defaultdict(NodeSample)
    workers = list(scheduler.workers.values())
    for worker in workers:
        node, memory = nodes[_rank(worker)], worker.memory
        node.workers += 1
        node.memory += memory.process
        node.spilled += memory.spilled
        if worker.memory_limit:
            node.fullest = max(node.fullest or 0, round(100 * memory.process / worker.memory_limit))
    return DaskSample(
        closed=scheduler.status in (Status.closing, Status.closed),
        workers=len(workers),
        paused=sum(worker.status == Status.paused for worker in workers),
        clients=len(scheduler.client_comms),
        memory_limit=max((worker.memory_limit or 0 for worker in workers), default=0),
        spilled=sum(node.spilled for node in nodes.values()),
        seen=progress.finished.total() + states["processing"],
        done=progress.finished["memory"],
        erred=progress.finished["erred"],
        running=states["processing"],
        waiting=states["waiting"] + states["queued"] + states["no-worker"],
        nodes=dict(nodes),
        busy=scheduler.check_idle() is None,
    )
