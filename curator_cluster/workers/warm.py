"""Import once per node, and fork the rest.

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
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask.sizeof
import distributed.http.routing
import distributed.protocol
import distributed.system_monitor
import distributed.utils
import distributed.versions
import psutil

from curator_cluster import text
from curator_cluster.control import channel
from curator_cluster.files import Json
from curator_cluster.workers import set_title, shield, tls, tuning

# What a worker would otherwise import on its own. Each may be missing.
USUAL = (
    "dask.dataframe",
    "dask.multiprocessing",
    "multiprocessing.popen_forkserver",
    "multiprocessing.synchronize",
    "multiprocessing.queues",
    "tornado.platform.asyncio",
)


def up(orders: Json, node: socket.socket) -> None:
    """Choose how workers start, and if they are forked, start their server."""
    multiprocessing.resource_tracker.ensure_running()
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver" if orders["fork"] else "spawn"})
    if not orders["fork"]:
        if orders["warm_imports"]:
            _warn(node, f"--warm-imports has no effect on {orders['node']}: its workers are not forked.")
        return
    # Dask's first look at the context imports pandas, only to overwrite the preload list.
    distributed.utils._forkserver_preload_set = True
    multiprocessing.set_forkserver_preload(["distributed", *USUAL])  # used only if the server is killed

    def prepare() -> None:
        with node:  # the workers must not hold it
            _import_all(orders, node)
        _fill_caches(orders)
        _skip_first_refresh()
        gc.freeze()  # or each worker's first collection would copy every page
        gc.enable()

    _fork_the_fork_server(prepare)


def _import_all(orders: Json, node: socket.socket) -> None:
    for name in USUAL:
        with contextlib.suppress(Exception):  # a broken pandas is for the script that needs it to report
            importlib.import_module(name)
    tuning.find_user_modules(orders)
    for name in orders["warm_imports"]:
        _import_users(name, orders["node"], node)
    resident, limit = psutil.Process().memory_info().rss, orders["memory_limit"]
    if limit and resident > limit / 2 and orders["warm_imports"]:
        taken = f"imports take {text.size(resident)} of each worker's {text.size(limit)} on {orders['node']}"
        _warn(node, f"{taken}, as Dask counts shared memory too: raise --memory-limit.")


def _fill_caches(orders: Json) -> None:
    """Do once what every worker does first. Each page that a worker need not write stays shared."""
    distributed.versions.get_versions()
    dask.config.update({}, dask.config.config)  # its isinstance() calls walk every class that was imported
    dask.sizeof.sizeof({"": [b"", 0.0, (), None]})
    distributed.protocol.loads(distributed.protocol.dumps({"op": [""]}))
    distributed.system_monitor.SystemMonitor(monitor_gil_contention=False)
    distributed.http.routing.RoutingApplication([])
    if orders["protocol"] == "tls":
        tls.rehearse()


def _skip_first_refresh() -> None:
    """Each worker reads Dask's configuration anew, a tenth of its start, only to overwrite it with its Nanny's.

    That matters only if a Nanny plugin has changed a DASK_ variable.
    """

    def variables() -> dict[str, str]:
        return {name: os.environ[name] for name in os.environ if name.startswith("DASK_")}

    def first(*args: Any, **kwargs: Any) -> None:
        dask.config.refresh = refresh
        if args or kwargs or variables() != at_fork:
            refresh(*args, **kwargs)

    refresh, at_fork = dask.config.refresh, variables()
    dask.config.refresh = first


def _import_users(name: str, where: str, node: socket.socket) -> None:
    threads = psutil.Process().num_threads()
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        reason = f"--warm-imports: {name} failed to import on {where} ({error!r})."
        node.sendall(channel.encode("failed", reason=reason, quote=True))
        while True:  # until the sweep: if we left, the Nannies would start another server without the module
            signal.pause()
    if psutil.Process().num_threads() > threads:
        cure = "move it from --warm-imports to --preload, or set --fork off."
        _warn(node, f"importing {name} started threads on {where}, and forked workers will not have them: {cure}")


def _warn(node: socket.socket, message: str) -> None:
    node.sendall(channel.encode("note", text=f"warning: {message}"))


def _fork_the_fork_server(prepare: Callable[[], None]) -> None:
    """multiprocessing starts its server as `python -c PROGRAM [ARGUMENTS]`, which would import `distributed` again.

    For this one call, the function that starts it runs `prepare` and PROGRAM in a fork of this process.
    """
    server = multiprocessing.forkserver._forkserver
    spawn, inherited = multiprocessing.util.spawnv_passfds, set(_open_descriptors())

    def fork(path: Any, args: Any, passfds: Sequence[int]) -> int:
        multiprocessing.util.spawnv_passfds = spawn
        if pid := os.fork():
            return pid
        try:
            for descriptor in set(_open_descriptors()) - inherited - set(passfds):
                os.close(descriptor)
            type(server).__init__(server)  # we hold its lock, which a task that uses multiprocessing will need
            shield()
            set_title("dask-forks")
            prepare()
            program, *sys.argv[1:] = args[args.index("-c") + 1 :]
            exec(program, {})
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    multiprocessing.util.spawnv_passfds = fork
    server.ensure_running()


def _open_descriptors() -> Iterator[int]:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing includes its own, which is closed by now
            os.fstat(descriptor)
            yield descriptor
