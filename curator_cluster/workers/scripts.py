"""The cluster's side of client_preload.py: the workers follow the script that connected last."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import logging
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import dask
from distributed import Scheduler, WorkerPlugin

from curator_cluster.control.messages import warning
from curator_cluster.workers import patches

FOLLOW_TIMEOUT = 60  # seconds that Client() waits for a busy worker, which then follows later


@dataclass
class ScriptFolders(WorkerPlugin):
    """A plugin, so that a worker which restarts follows too."""

    directory: str
    paths: list[str]
    name = "curator-cluster-script"

    def setup(self, worker: object) -> None:
        sys.path[:] = dict.fromkeys([*self.paths, *sys.path])
        importlib.invalidate_caches()
        try:
            os.chdir(self.directory)
        except OSError as error:
            logging.getLogger("distributed.worker").warning("Cannot follow the script into its directory: %s", error)


class ScriptFollower:
    def __init__(self, scheduler: Scheduler, report: patches.Report, *, changes_directory: bool) -> None:
        self.scheduler, self.report, self.changes_directory = scheduler, report, changes_directory
        self.folders = ScriptFolders(os.getcwd(), [])
        self._following: asyncio.Future[None] | None = None
        scheduler.handlers["curator_cluster_script"] = self.connected

    async def connected(self, directory: str, paths: Sequence[str], python: str, versions: Sequence[object]) -> None:
        ours = [*sys.version_info[:2], dask.__version__]
        if list(versions) != ours:
            describe = "Python {}.{} and Dask {}".format
            message = (
                f"the script runs {describe(*versions)} ({python}), but the workers {describe(*ours)} "
                f"({sys.executable}), so tasks may fail or give wrong results: use one environment for both, "
                "as a job file's `activate` does."
            )
            self.report(warning("script's versions", message))
        directory = directory if self.changes_directory else self.folders.directory
        if directory != self.folders.directory or not set(paths) <= set(sys.path):
            self.folders = ScriptFolders(directory, list(dict.fromkeys([*paths, *self.folders.paths])))
            self.folders.setup(self.scheduler)  # it unpickles the graphs
            self._following = asyncio.ensure_future(self._tell_workers(self.folders))
        if self._following:
            await asyncio.wait([self._following], timeout=FOLLOW_TIMEOUT)

    async def _tell_workers(self, folders: ScriptFolders) -> None:
        with patches.SCRIPT_FOLDERS.tried(self.report), contextlib.suppress(OSError):  # one may be restarting
            await self.scheduler.register_worker_plugin(
                None, plugin=pickle.dumps(folders), name=folders.name, idempotent=False
            )
