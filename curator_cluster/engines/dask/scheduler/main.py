"""Dask's scheduler, and the sample of it that goes to the coordinator each second."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import gc
import importlib.util
import logging
import os
import re
import time
import traceback
from collections import Counter, defaultdict

import dask
from distributed import Scheduler, Status

from curator_cluster.engines.dask import log_setup, patches, tuning, user_modules, versions
from curator_cluster.engines.dask.patches import http_port, quick_tls, shared_tls
from curator_cluster.engines.dask.patches.versions import DistinctVersions
from curator_cluster.engines.dask.scheduler import client_scripts, last_word
from curator_cluster.engines.dask.scheduler.bin_packing import BinPacking
from curator_cluster.engines.dask.scheduler.pause_workers import WorkerPause
from curator_cluster.engines.dask.scheduler.reach_workers import WorkerReach
from curator_cluster.engines.dask.scheduler.retire_node import NodeRetirement, in_shuffles
from curator_cluster.engines.dask.scheduler.task_monitor import TaskMonitor
from curator_cluster.engines.dask.scheduler.task_states import set_taking
from curator_cluster.engines.dask.scheduler.task_stats import TaskStats, rank_of
from curator_cluster.engines.process import AgentSocket
from curator_cluster.errors import Problem, causes, in_brief
from curator_cluster.protocol import engine_messages as messages
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.engine_messages import ServerSpec
from curator_cluster.protocol.reports import ClusterSample, NodeSample

SAMPLE_EVERY = 1  # seconds
SAMPLE_WHILE_SIZING = 0.25  # and a millisecond for each worker
MIN_PAUSE = 0.1  # between two samples, however much is new
PORT_TRIES = 5
MAX_GREETED = 500  # Dask keeps 512 connections, so more would be made only to be closed


def main(agent: AgentSocket, spec: ServerSpec) -> None:
    tuning.apply(spec, polls_gpus=False)
    if spec.protocol == "tls":
        with patches.WARM_CACHES.tried(agent.send):
            shared_tls.load_system_certificates()  # now, rather than while the first worker waits
        with patches.QUICK_TLS.tried(agent.send):
            quick_tls.install()
    asyncio.run(_serve(agent, spec, agent.receive(messages.StartScheduler).host))


async def _serve(agent: AgentSocket, spec: ServerSpec, host: str) -> None:
    link = await Link.over(agent.socket)
    dashboard = bool(spec.dashboard and importlib.util.find_spec("bokeh"))
    if not dashboard:
        dask.config.set({"distributed.scheduler.http.routes": []})
    for name in ("access", "application", "general"):
        logging.getLogger(f"tornado.{name}").addFilter(_without_token)
    stats = TaskStats(link.send)
    try:
        scheduler = await _start(spec, host, dashboard, stats)
        if not dashboard:
            http_port.close(scheduler)
    except Exception as error:
        traceback.print_exc()
        reason = f"the scheduler on {spec.node} could not start ({in_brief(error)})."
        link.send(messages.Failed(str(error) if isinstance(error, Problem) else reason))
        await link.receive(messages.Close)
        return
    user_modules.add_import_paths(spec.import_paths)
    with patches.VERSIONS.tried(link.send):
        DistinctVersions().install(scheduler)
    follower = client_scripts.ScriptFollower(scheduler, spec, link.send)
    with patches.SCRIPT_FOLDERS.tried(link.send):
        follower.install()
    if spec.is_scheduler_only:
        scheduler.add_plugin(WorkerReach(link.send))
    gc.freeze()
    gc.enable()
    port = scheduler.identity()["services"].get("dashboard") if dashboard else None
    link.send(messages.SchedulerUp(scheduler.id, scheduler.address, port, versions.of_this_process()))

    is_news = asyncio.Event()
    monitor = TaskMonitor(scheduler, stats, follower, is_news.set)
    worker_pause = WorkerPause(scheduler, monitor.calls, link)
    retirement, packing = (
        NodeRetirement(scheduler, monitor, link),
        BinPacking(scheduler, newest_first=spec.is_scheduler_only),
    )
    with patches.RUN_CALLS.tried(link.send):
        monitor.calls.install()
    stats.errors.on_new_group = is_news.set  # the command may be about to end of it
    can_account = True

    def send_sample(*, is_last: bool = False) -> bool:
        nonlocal can_account
        sampled = messages.Sampled(None, generation=spec.generation, is_last=is_last)
        with patches.SAMPLES.tried(link.send):
            monitor.calls.prevent_restarts()
            sampled.sample = _sample(monitor)
        if can_account:
            with patches.WORK.tried(link.send):
                sampled.work, sampled.loads = monitor.work(), monitor.loads()
            can_account = sampled.work is not None
        link.send(sampled)
        return sampled.sample is not None

    async def keep_sampling() -> None:
        while send_sample():
            await asyncio.sleep(MIN_PAUSE)
            period = SAMPLE_WHILE_SIZING + len(scheduler.workers) / 1000 if packing.is_on else SAMPLE_EVERY
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(is_news.wait(), min(SAMPLE_EVERY, period) - MIN_PAUSE)
            is_news.clear()

    background = {asyncio.ensure_future(keep_sampling())}
    telling = []
    while (order := await link.receive(messages.SchedulerOrder)) and not isinstance(order, messages.Close):
        if isinstance(order, messages.Ending) and order.for_clients:
            telling.append(asyncio.ensure_future(last_word.cancel_futures(scheduler, order.for_clients, link.send)))
        task = asyncio.ensure_future(_obey(order, monitor, worker_pause, retirement, packing, link))
        background.add(task)
        task.add_done_callback(background.discard)
    await asyncio.gather(*telling)
    deadline = time.monotonic() + (order.workers_timeout if order else 0)
    while scheduler.workers and time.monotonic() < deadline:
        await asyncio.sleep(MIN_PAUSE / 10)
    for task in background:
        task.cancel()
    send_sample(is_last=True)
    await link.writer.drain()
    await scheduler.close()
    os._exit(0)  # tearing the interpreter down would only keep the job waiting


async def _start(spec: ServerSpec, host: str, dashboard: bool, stats: TaskStats) -> Scheduler:
    def on(port: int) -> Scheduler:
        scheduler = Scheduler(
            host=host,
            port=port,
            protocol=spec.protocol,
            dashboard=dashboard,
            dashboard_address=http_port.ADDRESS,
            local_directory=spec.scratch,
            plugins=[stats],
            security=shared_tls.SharedSecurity(),
        )
        if dashboard:
            http_port.keep_for_owner(scheduler)
        return scheduler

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


async def _obey(
    order: messages.SchedulerOrder,
    monitor: TaskMonitor,
    worker_pause: WorkerPause,
    retirement: NodeRetirement,
    packing: BinPacking,
    link: Link,
) -> None:
    scheduler = monitor.scheduler
    match order:
        case messages.Greet() if len(scheduler.workers) <= MAX_GREETED:
            with patches.WARM_CACHES.tried(link.send):
                await scheduler.broadcast(msg={"op": "ping"}, on_error="ignore")
        case messages.CodePinned():
            monitor.scripts.code_pinned(order)
        case messages.Retire():
            retirement.begin(order)
        case messages.BinPack(is_on):
            with patches.PACKING.tried(link.send):
                packing.switch(is_on=is_on)
            monitor.on_news()
        case messages.RemoveWorkers(rank):
            with patches.LEAVING.tried(link.send):
                retirement.node_is_gone(rank)
            with patches.LOST_WORKERS.tried(link.send):
                for address, worker in list(scheduler.workers.items()):
                    if rank_of(worker.name) == str(rank):
                        await scheduler.remove_worker(address, stimulus_id="curator-cluster-node-lost")
        case messages.RestartWorker():
            with patches.RESTARTS.tried(link.send):
                await monitor.restart(order)
        case messages.ListTasks(number, with_stacks):
            with patches.WORK.tried(link.send):
                link.send(messages.TasksListed(number, await monitor.list_tasks(with_stacks=with_stacks)))
        case messages.PauseWorkers():
            worker_pause.drain(order)
        case messages.StageAnswer():
            await worker_pause.finish(order)
        case messages.Ending():
            log_setup.mute_when(lambda: True)
            monitor.stats.is_job_ending = True
            with patches.LEAVING.tried(link.send):  # or the last workers would compute the first ones' results again
                set_taking(scheduler, list(scheduler.workers.values()), is_taking=False)


def _without_token(record: logging.LogRecord) -> bool:
    """Jupyter's proxy hands the dashboard its address whole, and Tornado logs that after an error."""
    record.msg, record.args = re.sub(r"token=\w+", "token=...", record.getMessage()), ()
    return True


def _sample(monitor: TaskMonitor) -> ClusterSample:
    scheduler, stats, calls = monitor.scheduler, monitor.stats, monitor.calls
    states: Counter[str] = Counter()
    for of_kind in stats.states().values():
        states.update(of_kind)
    nodes: dict[str, NodeSample] = defaultdict(NodeSample)
    workers, now, shuffling = list(scheduler.workers.values()), time.monotonic(), in_shuffles(scheduler)
    for worker in workers:
        node, memory = nodes[rank_of(worker.name)], worker.memory
        is_at_work = calls.is_at_work(worker) or monitor.is_silent(worker)
        is_busy = is_at_work or worker.address in shuffling or (node.workers and node.idle is None)
        idle = round(now - stats.last_active.get(worker.address, now), 2)
        node.idle = None if is_busy else min(idle, idle if node.idle is None else node.idle)
        node.has_worked |= bool(worker.processing) or worker.address in stats.have_worked
        node.has_results |= bool(worker.has_what)
        node.workers += 1
        node.memory += memory.process
        node.spilled += memory.spilled
        if worker.memory_limit:
            node.fullest = max(node.fullest or 0, round(100 * memory.process / worker.memory_limit))
    return ClusterSample(
        closed=scheduler.status in (Status.closing, Status.closed),
        workers=len(workers),
        paused=sum(worker.status == Status.paused for worker in workers),
        clients=len(scheduler.client_comms),
        memory_limit=max((worker.memory_limit or 0 for worker in workers), default=0),
        spilled=sum(node.spilled for node in nodes.values()),
        seen=stats.finished.total() + states["processing"] + calls.begun,
        done=stats.finished["memory"],
        erred=stats.finished["erred"],
        running=states["processing"],
        waiting=states["waiting"] + states["queued"] + states["no-worker"],
        nodes=dict(nodes),
        queued=states["queued"] + (0 if scheduler.running else states["no-worker"]),
        busy=scheduler.check_idle() is None or bool(calls.under_way),
    )
