"""Gives each script's tasks that script's directory and modules, as client/script_preload.py reports them.

A script that finds the cluster free gives it its usual working directory, and the front of its import path. One that
comes while others are at work changes nothing for them: its tasks name their own folder, and its paths come last.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import io
import itertools
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
from distributed import Scheduler, SchedulerPlugin

from curator_cluster.engines.dask import patches, user_modules
from curator_cluster.engines.dask.scheduler.folder_turns import FolderTurns
from curator_cluster.engines.dask.worker import task_tracker
from curator_cluster.engines.dask.worker.script_folders import FOLDER, REFUSAL, ScriptFolders, for_all_nodes
from curator_cluster.errors import Problem
from curator_cluster.protocol.engine_messages import CodePinned, Failed, PinCode, ServerSpec
from curator_cluster.protocol.messages import warning

FOLLOW_TIMEOUT = 60  # seconds that Client() waits for a busy worker, which then follows later
WORKERS_CLIENT = "Client-worker-"  # how the id of a task's own client begins


@dataclass
class Script:
    folder: str | None  # in which its tasks run, if that is not the usual one
    modules: dict[str, bytes | None]  # the digest of each, by its path below the folder that it is imported from
    other_python: str  # why none of its tasks may run, if so


class ScriptFollower(SchedulerPlugin):
    name = "curator-cluster-scripts"

    def __init__(self, scheduler: Scheduler, spec: ServerSpec, report: Callable[[object], None]) -> None:
        self.scheduler, self.spec, self.report = scheduler, spec, report
        self.folders = ScriptFolders(os.curdir, list(map(for_all_nodes, spec.import_paths)), [])
        self.newest_file: str | None = None  # of the scripts that have connected
        self._scripts: dict[str, Script] = {}  # by their client's id
        self._modules: dict[str, bytes | None] = {}  # as the workers may have imported them
        self._following: asyncio.Future[None] | None = None
        self._turns: FolderTurns | None = None  # once two scripts have had different folders
        self._is_unused = True
        self._pinning: dict[int, asyncio.Future[bool]] = {}  # by the number of the request
        self._numbers = itertools.count()

    def install(self) -> None:
        self.scheduler.add_plugin(self)
        self.scheduler.handlers["curator_cluster_connected"] = self.connected
        restart = self.scheduler.handlers["restart"]

        async def restart_with_edits(**keys: Any) -> Any:
            await self._pin_code([], takes_edits=True)
            return await restart(**keys)

        self.scheduler.handlers["restart"] = restart_with_edits

    async def _pin_code(self, folders: Sequence[str], *, takes_edits: bool) -> bool:
        """Asks the node's agent, which has a deadline of its own. Returns whether another version is pinned now."""
        if not user_modules.is_pinned():
            return False
        number = next(self._numbers)
        self._pinning[number] = asyncio.get_running_loop().create_future()
        self.report(PinCode(number, list(folders), takes_edits))
        return await self._pinning[number]

    def code_pinned(self, answer: CodePinned) -> None:
        self._pinning.pop(answer.number).set_result(answer.has_changed)

    async def connected(
        self,
        client: str,
        directory: str | None,
        paths: Sequence[str],
        file: str | None,
        modules: Mapping[str, bytes | None],
        module_folders: Sequence[str],
        is_pinned: bool,
        python: str,
        versions: Sequence[object],
    ) -> None:
        takes_edits = not is_pinned and self._is_alone(client)
        has_other_code = await self._pin_code(module_folders, takes_edits=takes_edits)
        if not has_other_code:
            user_modules.load_pinned()  # this process may have started before the code was first pinned
        old, paths = self.folders, list(map(for_all_nodes, paths))
        # The workers of a notebook's job stay in the folder that JupyterLab shows.
        folder = for_all_nodes(directory) if directory and not self.spec.serves_notebook else old.directory
        self._scripts[client] = script = Script(None, dict(modules), self._compare_versions(python, versions))
        if file:
            self.newest_file = file
            linecache.updatecache(file)  # for stacks, as the script is now
        is_known = {*paths} <= {*old.first_paths, *old.last_paths} and not has_other_code

        if not self._is_alone(client):
            script.folder = None if folder == old.directory else folder
            if not is_known:
                self._follow(replace(old, last_paths=_merged(old.last_paths, paths), forgets=False))
        elif not (self._is_unused and is_known and folder == old.directory and not self._refusal(script)):
            self._modules.clear()
            self._follow(ScriptFolders(folder, _merged(paths, old.first_paths), old.last_paths, forgets=True))
        self._is_unused = False
        if self._refusal(script) or script.folder:
            self._keep_apart(script)
        if self._following:
            await asyncio.wait([self._following], timeout=FOLLOW_TIMEOUT)

    def update_graph(self, scheduler: Scheduler, *, client: str, tasks: Iterable[Any], **_: Any) -> None:
        self._is_unused = False
        if self._turns and client.startswith(WORKERS_CLIENT):
            self._turns.put_first(tasks)
        if not (script := self._scripts.get(client)):
            return
        notes = {name: value for name, value in ((FOLDER, script.folder), (REFUSAL, self._refusal(script))) if value}
        for ts in (scheduler.tasks[key] for key in tasks) if notes else ():
            if ts.state == "released":  # else it is another client's too
                ts.annotations = {**(ts.annotations or {}), **notes}

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._scripts.pop(client, None)

    def restart(self, scheduler: Scheduler) -> None:
        """The new workers import all anew. The scheduler, which unpickles the graphs, must do the same."""
        self._modules.clear()
        self._follow(replace(self.folders, forgets=True))

    def _is_alone(self, client: str) -> bool:
        others = (one for one in self.scheduler.client_comms if one != client and not one.startswith(WORKERS_CLIENT))
        return not any(others) and not self.scheduler.tasks

    def _follow(self, folders: ScriptFolders) -> None:
        self.folders = folders
        folders.setup(self.scheduler)
        self._following = asyncio.ensure_future(self._tell_workers(folders))

    async def _tell_workers(self, folders: ScriptFolders) -> None:
        with patches.SCRIPT_FOLDERS.tried(self.report), contextlib.suppress(OSError):  # one may be restarting
            await self.scheduler.register_worker_plugin(
                None, plugin=pickle.dumps(folders), name=folders.name, idempotent=False
            )

    def _refusal(self, script: Script) -> str:
        """A process holds one module of each name."""
        for name, digest in script.modules.items():
            if name not in self._modules:
                self._modules[name] = next(filter(None, (_digest(f"{folder}/{name}") for folder in sys.path)), None)
            if digest and self._modules[name] not in (digest, None) and user_modules.is_snapshot():
                hint = "run it as the job's command, and keep the old value wherever PYTHONPATH is set."
                return f"the workers run the job's snapshot, which has another {name} than this script's: {hint}"
            if digest and self._modules[name] not in (digest, None):
                return (
                    f"the workers hold another {name} than this script's, and another client is using them: connect "
                    "once that has closed, or rename the module. After an edit, client.restart() loads it anew."
                )
        return script.other_python

    def _compare_versions(self, python: str, versions: Sequence[object]) -> str:
        """Functions travel as bytecode, which another Python may misread with no error."""
        ours = [*sys.version_info[:2], dask.__version__]
        if list(versions) == ours:
            return ""
        describe = "Python {}.{} and Dask {}".format
        differ = (
            f"the script runs {describe(*versions)} ({python}), but the workers {describe(*ours)} ({sys.executable})"
        )
        hint = "use one environment for both, as a job file's `activate` does."
        self.report(warning("script's versions", f"{differ}, so tasks may fail: {hint}"))
        return "" if list(versions[:2]) == ours[:2] else f"{differ}: {hint}"

    def _keep_apart(self, script: Script) -> None:
        try:
            with patches.SCRIPTS_APART.required():
                task_tracker.task_runners()
                if script.folder and not self._turns:
                    self._turns = FolderTurns(self.scheduler)
        except Problem as problem:
            self.report(Failed(str(problem), quote_log=False))


def _merged(first: Sequence[str], then: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*first, *then]))


def _digest(file: str) -> bytes | None:
    """Of what an import would read."""
    with contextlib.suppress(OSError), io.open_code(file) as opened:
        return hashlib.sha256(opened.read()).digest()
    return None
