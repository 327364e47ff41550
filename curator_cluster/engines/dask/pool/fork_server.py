"""Imports Dask once per node, and forks the workers from that process.

The pool, which has imported `distributed`, forks multiprocessing's fork server. That imports the data
stack while the pool sets up its Nannies, and the Nannies fork their workers from it. So one import
serves all of them, and they share its memory.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import dask
import distributed
import psutil

from curator_cluster import text
from curator_cluster.engines.dask import patches, user_modules
from curator_cluster.engines.dask.patches import http_port, shared_tls
from curator_cluster.engines.process import AgentSocket, set_title, shield
from curator_cluster.errors import in_brief
from curator_cluster.protocol.engine_messages import Failed, WorkerSpec
from curator_cluster.protocol.messages import warning

# What a worker would otherwise import on its own. Each may be missing.
DATA_STACK = "dask.dataframe"  # half of a node's start. One worker shares it with none, and may never need it.
USUAL = (
    "dask.multiprocessing",
    "multiprocessing.popen_forkserver",
    "multiprocessing.synchronize",
    "multiprocessing.queues",
    "tornado.platform.asyncio",
)


def up(spec: WorkerSpec, agent: AgentSocket) -> None:
    """Choose how workers start, and if they are forked, start their server."""
    multiprocessing.resource_tracker.ensure_running()
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver" if spec.fork else "spawn"})
    is_warm = False
    if spec.fork:
        with patches.PRELOAD_LIST.tried(agent.send):
            # Dask's first look at the context imports pandas, only to overwrite the preload list.
            if not distributed.utils._forkserver_preload_set:
                distributed.utils._forkserver_preload_set = True
        multiprocessing.set_forkserver_preload(["distributed", *_usual(spec)])  # for a stock server, as after a kill
        with patches.FORK_SERVER.tried(agent.send):
            imported, importing = multiprocessing.Pipe(duplex=False)
            with imported, importing:
                _fork_the_fork_server(lambda: _warm_up(spec, agent, imported, importing))
                importing.close()
                if spec.is_candidate and spec.warm_imports:  # one that fails must do so before the old workers end
                    imported.poll(None)  # the coordinator's deadline ends this
            is_warm = True
    if spec.warm_imports and not is_warm:
        message = f"--warm-imports has no effect on {spec.server.node}: its workers are not forked."
        agent.send(warning("warm imports", message))


def _usual(spec: WorkerSpec) -> tuple[str, ...]:
    return (DATA_STACK, *USUAL) if spec.workers > 1 else USUAL


def _warm_up(spec: WorkerSpec, agent: AgentSocket, *pipe: Connection) -> None:
    """Runs in the fork server, before it serves. It closes `pipe` once it is done."""
    for name in _usual(spec):
        with contextlib.suppress(Exception):  # a broken pandas is for the script that needs it to report
            importlib.import_module(name)
    user_modules.add_import_paths(spec.server.import_paths)
    for name in spec.warm_imports:
        _import_users_module(name, spec.server.node, agent)
    resident, limit = psutil.Process().memory_info().rss, spec.memory_limit
    if spec.warm_imports and limit and resident > limit / 2:
        taken = f"imports take {text.size(resident)} of each worker's {text.size(limit)} on {spec.server.node}"
        agent.send(warning("import size", f"{taken}, as Dask counts shared memory too: raise --memory-limit."))
    with patches.WARM_CACHES.tried(agent.send):
        _fill_caches(spec)
        _skip_first_refresh()
    agent.socket.close()  # the workers must not hold it
    for end in pipe:
        end.close()
    gc.freeze()  # or each worker's first collection would copy every page
    gc.enable()


def _import_users_module(name: str, node: str, agent: AgentSocket) -> None:
    threads = psutil.Process().num_threads()
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        agent.send(Failed(f"--warm-imports: {name} failed to import on {node} ({in_brief(error)}).", quote_log=True))
        while True:  # until the sweep: if we left, the Nannies would start another server without the module
            signal.pause()
    if psutil.Process().num_threads() > threads:
        started = f"importing {name} started threads on {node}, and forked workers will not have them"
        agent.send(
            warning(f"threads of {name}", f"{started}: move it from --warm-imports to --preload, or set --fork off.")
        )


def _fill_caches(spec: WorkerSpec) -> None:
    """Do once what every worker does first. Each page that a worker need not write stays shared."""
    from dask.sizeof import sizeof
    from distributed.http.routing import RoutingApplication
    from distributed.protocol import dumps, loads
    from distributed.system_monitor import SystemMonitor
    from distributed.versions import get_versions

    get_versions()
    dask.config.update({}, dask.config.config)  # its isinstance() calls walk every class that was imported
    sizeof({"": [b"", 0.0, (), None]})
    loads(dumps({"op": [""]}))
    SystemMonitor(monitor_gil_contention=False)
    RoutingApplication([])
    if spec.server.protocol == "tls":
        shared_tls.rehearse()


def _skip_first_refresh() -> None:
    """Each worker reads Dask's configuration anew, a tenth of its start, only to overwrite it with its Nanny's.

    That matters only if a Nanny plugin has changed a DASK_ variable.
    """
    refresh, variables_at_fork = dask.config.refresh, _dask_variables()

    def first_refresh(*args: Any, **kwargs: Any) -> None:
        dask.config.refresh = refresh
        if args or kwargs or _dask_variables() != variables_at_fork:
            refresh(*args, **kwargs)

    dask.config.refresh = first_refresh


def _dask_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("DASK_")}


def _fork_the_fork_server(warm_up: Callable[[], None]) -> None:
    """multiprocessing starts its server as `python -c PROGRAM [ARGUMENTS]`, which would import `distributed` again.

    For this one call, we replace the function that starts it with one that runs PROGRAM in a fork of this process.
    """
    server, stock_spawn = multiprocessing.forkserver._forkserver, multiprocessing.util.spawnv_passfds
    inherited = set(http_port.open_descriptors())
    forked: list[int] = []

    def fork(path: Any, args: Any, passfds: Sequence[int]) -> int:
        multiprocessing.util.spawnv_passfds = stock_spawn
        program, *arguments = args[args.index("-c") + 1 :]
        pid = os.fork()
        if pid == 0:
            _become_fork_server(server, {*inherited, *passfds}, warm_up, program, arguments)
        forked.append(pid)
        return pid

    multiprocessing.util.spawnv_passfds = fork
    try:
        server.ensure_running()
    finally:
        multiprocessing.util.spawnv_passfds = stock_spawn
    if not forked:
        raise RuntimeError("multiprocessing started its server in another way")


def _become_fork_server(
    server: Any, kept: set[int], warm_up: Callable[[], None], program: str, arguments: list[str]
) -> None:
    try:
        for descriptor in set(http_port.open_descriptors()) - kept:
            os.close(descriptor)
        type(server).__init__(server)  # we hold its lock, which a task that uses multiprocessing will need
        shield()
        set_title("dask-forks")
        warm_up()
        sys.argv[1:] = arguments
        exec(program, {})
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
