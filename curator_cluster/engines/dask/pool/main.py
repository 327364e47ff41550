"""A node's workers: stock Nannies in one process."""

from __future__ import annotations

import asyncio
import gc
import importlib
import importlib.util
import multiprocessing
import os
import re
import traceback
from pathlib import Path
from typing import Any

import dask
import distributed
from distributed import Nanny

from curator_cluster.engines.dask import log_setup, patches, tuning, user_modules, versions
from curator_cluster.engines.dask.client import client_variables
from curator_cluster.engines.dask.patches import http_port, quick_tls, shared_tls
from curator_cluster.engines.dask.pool import fork_server
from curator_cluster.engines.dask.pool.nanny_monitor import NannyMonitor, failed_to_start
from curator_cluster.engines.dask.pool.worker_monitor import WorkerMonitor
from curator_cluster.engines.dask.worker import task_tracker, worker_preload
from curator_cluster.engines.process import AgentSocket
from curator_cluster.errors import in_brief
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.engine_messages import (
    Close,
    Failed,
    Loaded,
    StartWorkers,
    WorkersDown,
    WorkerSpec,
    WorkersUp,
)


def main(agent: AgentSocket, spec: WorkerSpec) -> None:
    tuning.apply(spec.server, polls_gpus=bool(spec.gpus))
    with patches.SEMAPHORE_NAMES.tried(agent.send):
        config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        del config["semprefix"]  # raises if the key is another by now
        config["semprefix"] = "/" + spec.semaphore_tag
    worker_preload.keep_preload_errors(agent.send)
    with patches.QUICK_TLS.tried(agent.send):
        quick_tls.install()
    fork_server.up(spec, agent)
    if spec.gpus:
        importlib.import_module("curator_cluster.engines.dask.pool.cuda")
    user_modules.add_import_paths(spec.server.import_paths)
    if spec.is_candidate and (missing := _missing_preload(spec)):
        agent.send(Failed(missing))
    for_clients = {}
    with patches.SCRIPT_FOLDERS.tried(agent.send):
        for_clients = client_variables.for_preloads(spec.client_preloads)
    agent.send(Loaded(versions.of_this_process(), dask.config.get("temporary-directory", None), for_clients))
    gc.freeze()
    gc.enable()
    asyncio.run(_serve(agent, spec, agent.receive(StartWorkers)))


def _missing_preload(spec: WorkerSpec) -> str:
    """Dask takes a file, a module's name, a URL or a script's text. The first two are looked for, and not run."""
    for name in spec.preload:
        try:
            if name.endswith(".py") and "://" not in name:
                compile(Path(name).read_bytes(), name, "exec")
            elif re.fullmatch(r"[\w.-]+", name) and not importlib.util.find_spec(name):
                raise ModuleNotFoundError("there is no such module")
        except Exception as error:
            return f"the preload {name} cannot be loaded on {spec.server.node} ({in_brief(error)}): correct it."
    return ""


async def _serve(agent: AgentSocket, spec: WorkerSpec, start: StartWorkers) -> None:
    link = await Link.over(agent.socket)
    while (await _run_workers(link, spec, start)).keeps_pool:  # for the next stage, which is so spared the imports
        link.send(WorkersDown(spec.server.generation))
        spec, start = await link.receive(WorkerSpec), await link.receive(StartWorkers)
        if not (spec and start):
            break
        gc.collect()  # the old Nannies hold pipes and semaphores
        tuning.apply(spec.server, polls_gpus=False)
    with patches.FINALIZERS.tried(link.send):
        multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]  # unlinks the semaphores
    os._exit(0)


async def _run_workers(link: Link, spec: WorkerSpec, start: StartWorkers) -> Close:
    """Returns once they have closed."""
    spec.gpus = start.gpus or spec.gpus
    monitors: list[NannyMonitor] = []
    sees_tasks = is_closing = False
    log_setup.mute_when(lambda: is_closing)
    with patches.RUNNING_TASKS.tried(link.send):
        sees_tasks = bool(task_tracker.task_runners())
    try:
        nannies = _nannies(spec, start, link.send)
        monitor = WorkerMonitor(nannies, spec, start.spill, sees_tasks=sees_tasks)
        monitors = [NannyMonitor(nanny, link, spec, monitor) for nanny in nannies]
        await asyncio.gather(*(monitor.start() for monitor in monitors))
    except Exception as error:
        link.send(failed_to_start(error, spec))
        order = await link.receive(Close)
    else:
        link.send(WorkersUp(spec.server.generation))
        reporting = asyncio.ensure_future(_report(monitor, link))
        order = await link.receive(Close)
        reporting.cancel()
        is_closing = True
        with patches.RUNNING_TASKS.tried(link.send):
            await monitor.close()
    for error_in_closing in await asyncio.gather(*(monitor.close() for monitor in monitors), return_exceptions=True):
        if error_in_closing:
            traceback.print_exception(error_in_closing)
    is_closing = not (order and order.keeps_pool)
    return order or Close()


async def _report(monitor: WorkerMonitor, link: Link) -> None:
    with patches.RUNNING_TASKS.tried(link.send):
        await monitor.keep_reporting()


def _nannies(spec: WorkerSpec, start: StartWorkers, report: patches.Report) -> list[Nanny]:
    options: dict[str, Any] = {
        "host": start.host,
        "protocol": spec.server.protocol,
        "nthreads": spec.threads,
        "memory_limit": spec.memory_limit,
        "local_directory": start.spill,
        "preload": [worker_preload.__name__, *dask.config.get("distributed.worker.preload"), *spec.preload],
        "dashboard": False,
        "dashboard_address": http_port.ADDRESS,
        "security": shared_tls.SharedSecurity(),
        "plugins": [worker_preload.PreloadsSucceeded()],
    }
    if spec.server.ports:  # Dask tries each in turn
        options["port"] = "{}:{}".format(*spec.server.ports)
    if spec.gpus:
        from curator_cluster.engines.dask.pool import cuda

        nannies = cuda.nannies(spec, start.scheduler, options, report)
    else:
        with patches.RMM_METRIC.tried(report):
            metrics = distributed.worker.DEFAULT_METRICS
            if "rmm" in metrics:
                options["metrics"] = {name: metric for name, metric in metrics.items() if name != "rmm"}
        options["env"] = spec.variables
        nannies = [Nanny(start.scheduler, worker_port=options.get("port", 0), **options) for _ in range(spec.workers)]
    for index, nanny in enumerate(nannies):  # the scheduler may still know the workers that these replace
        nanny.name = f"{spec.name}-{index}" + (f".{spec.server.generation}" if spec.is_candidate else "")
        nanny.resources = {**dask.config.get("distributed.worker.resources"), **spec.resources}
    with patches.NANNY_TIMERS.tried(report):
        for nanny in nannies:  # each would measure this one process and its one loop, and nothing reads the figures
            for name in ("monitor", "tick", "ticks"):
                nanny.periodic_callbacks.pop(name, None)
    return nannies
