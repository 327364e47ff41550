"""Import once per node, and fork the rest.

The pool imports everything that a worker needs and then forks multiprocessing's fork server, from
which stock Nannies fork their workers. So one import serves all of them, and they share its memory.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import socket
import traceback
from collections.abc import Sequence
from typing import Any

import dask
import distributed.utils
import distributed.versions
import psutil
from distributed import Security

from curator_cluster import text
from curator_cluster.errors import Problem
from curator_cluster.files import Json
from curator_cluster.workers import shield, tuning

# What a worker would otherwise import on its own. Each may be missing.
USUAL = (
    "dask.dataframe",
    "dask.multiprocessing",
    "multiprocessing.popen_forkserver",
    "multiprocessing.synchronize",
    "multiprocessing.queues",
    "tornado.platform.asyncio",
)


class SharedSecurity(Security):
    """Dask builds a new TLS context for every server, and several per worker. One of each kind will do."""

    __slots__ = Security.__slots__

    def get_connection_args(self, role: str) -> Json:
        return dict(_tls_arguments("get_connection_args", role))

    def get_listen_args(self, role: str) -> Json:
        return dict(_tls_arguments("get_listen_args", role))


@functools.cache
def _tls_arguments(method: str, role: str) -> Any:
    return getattr(Security(), method)(role)


def up(orders: Json, private: socket.socket) -> list[str]:
    """Get ready to start workers. Returns warnings. `private` is kept from the workers."""
    multiprocessing.resource_tracker.ensure_running()
    method = "forkserver" if orders["fork"] else "spawn"
    dask.config.set({"distributed.worker.multiprocessing-method": method})
    if orders["gpu"]:
        importlib.import_module("curator_cluster.workers.cuda")
    if not orders["fork"]:
        tuning.find_user_modules(orders)
        return [f"--warm-imports has no effect on {orders['node']}: its workers are not forked."] * bool(
            orders["warm_imports"]
        )

    for name in USUAL:
        with contextlib.suppress(Exception):  # a broken pandas is for the script that needs it to report
            importlib.import_module(name)
    distributed.versions.get_versions()  # cached, and costs each worker dozens of files otherwise
    distributed.utils.get_mp_context()  # its first call overwrites the preload list
    multiprocessing.set_forkserver_preload(["distributed", *USUAL])  # used only if the server is killed
    tuning.find_user_modules(orders)
    warnings = [warning for name in orders["warm_imports"] for warning in _import(name, orders["node"])]
    resident, limit = psutil.Process().memory_info().rss, orders["memory_limit"]
    if limit and resident > limit / 2 and orders["warm_imports"]:
        warnings.append(
            f"imports take {text.size(resident)} of each worker's {text.size(limit)} on {orders['node']}, "
            "as Dask counts shared memory too: raise --memory-limit."
        )
    gc.freeze()  # or each worker's first collection would copy every page
    _fork_the_fork_server(private)
    return warnings


def _import(name: str, node: str) -> list[str]:
    threads = psutil.Process().num_threads()
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise Problem(f"--warm-imports: {name} failed to import on {node} ({error!r}).") from None
    if psutil.Process().num_threads() <= threads:
        return []
    return [
        f"importing {name} started threads on {node}, and forked workers will not have them: "
        "move it from --warm-imports to --preload, or set --fork off."
    ]


def _open_descriptors() -> set[int]:
    def is_open(descriptor: int) -> bool:  # the listing includes its own
        with contextlib.suppress(OSError):
            return bool(os.fstat(descriptor))
        return False

    return set(filter(is_open, map(int, os.listdir("/dev/fd"))))


def _fork_the_fork_server(private: socket.socket) -> None:
    """multiprocessing starts its server as `python -c PROGRAM`, which would import everything again.

    For this one call, the function that starts it runs PROGRAM in a fork of this process instead.
    """
    server = multiprocessing.forkserver._forkserver
    spawn, inherited = multiprocessing.util.spawnv_passfds, _open_descriptors() - {private.fileno()}

    def fork(path: Any, args: Any, passfds: Sequence[int]) -> int:
        multiprocessing.util.spawnv_passfds = spawn
        if pid := os.fork():
            return pid
        try:
            for descriptor in _open_descriptors() - inherited - set(passfds):
                os.close(descriptor)
            type(server).__init__(server)  # we hold its lock, which a task that uses multiprocessing will need
            shield()
            gc.enable()
            exec(args[-1], {})
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    multiprocessing.util.spawnv_passfds = fork
    server.ensure_running()
