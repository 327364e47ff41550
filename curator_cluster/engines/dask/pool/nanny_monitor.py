"""Reports a Nanny's crashes, which Dask only logs.

A Nanny has no hook for them, and dask-cuda builds its own Nannies, so there is no subclassing. Four of its
methods are wrapped instead, and only here.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import signal
from typing import Any

from distributed import Nanny, Status

from curator_cluster import text
from curator_cluster.engines.dask import patches
from curator_cluster.engines.dask.pool.worker_monitor import WorkerMonitor
from curator_cluster.errors import Problem, causes, how_ended, in_brief, memory_advice
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.engine_messages import Failed, WorkerSpec
from curator_cluster.protocol.messages import Note
from curator_cluster.protocol.reports import NoteKind

CRASHES_IN_A_ROW = 3
CLOSE_TIMEOUT = 3  # seconds for a worker to finish its task and tear its plugins down


def failed_to_start(error: BaseException, spec: WorkerSpec) -> Failed:
    ours = next((str(cause) for cause in causes(error) if isinstance(cause, Problem)), None)
    reason = ours or f"a worker on {spec.server.node} could not start ({in_brief(error)})."
    return Failed(reason, quote_log=not spec.gpus)


class NannyMonitor:
    def __init__(self, nanny: Nanny, link: Link, spec: WorkerSpec, monitor: WorkerMonitor) -> None:
        self.nanny, self.link, self.spec, self.monitor = nanny, link, spec, monitor
        self.title = f"worker {nanny.name} on {spec.server.node}"
        self.has_started = self.was_asked = self.is_out_of_memory = False
        self.crashes = 0  # since it was last up
        self.first_crash: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        nanny.handlers["curator_cluster_kill"] = self._kill
        with patches.CRASH_REPORTS.tried(link.send):
            self._wrap(nanny)

    def _kill(self) -> bytes:
        """The Nanny then starts another, as after a crash. Its own way would first wait for the worker to close."""
        if pid := self.nanny.pid:
            self.was_asked = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return pickle.dumps(None)

    def _wrap(self, nanny: Nanny) -> None:
        kill, log_event, instantiate = nanny.kill, nanny.log_event, nanny.instantiate
        on_exit = nanny._on_worker_exit_sync

        async def killing(*args: Any, **kwargs: Any) -> None:
            self.was_asked = True
            await kill(*args, **kwargs)

        def logging(topic: str, message: Any) -> None:
            log_event(topic, message)
            if topic == "worker-restart-memory":
                self.is_out_of_memory = True
                self.monitor.handles[nanny.name].examine()  # its peak
                # It is shielded from the Nanny's SIGTERM, and would grow until the Nanny's SIGKILL.
                with contextlib.suppress(ProcessLookupError, KeyError):
                    os.kill(message["pid"], signal.SIGKILL)

        def exited(status: int, *args: Any, **kwargs: Any) -> None:
            with patches.CRASH_REPORTS.tried(self.link.send):
                self._exited(status)
            on_exit(status, *args, **kwargs)

        async def instantiating(*args: Any, **kwargs: Any) -> Status:
            try:
                status = await instantiate(*args, **kwargs)
            except Exception as error:
                if self.has_started and not self.was_asked:  # the Nanny has closed for good
                    self.link.send(failed_to_start(error, self.spec))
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
        self.has_started = True

    async def close(self) -> None:
        """A worker that has begun to close by itself first calls its Nanny, whose own close stops listening."""
        try:
            if self.nanny.status == Status.running:
                self.nanny.close_gracefully()
                await self.nanny.kill(timeout=CLOSE_TIMEOUT, reason="nanny-close")
        finally:
            await self.nanny.close(timeout=CLOSE_TIMEOUT)

    def _exited(self, status: int) -> None:
        was_asked, is_out_of_memory = self.was_asked, self.is_out_of_memory
        self.was_asked = self.is_out_of_memory = False
        is_meant = was_asked or self.nanny.status not in (Status.running, Status.init, Status.starting)
        passed = f"passed its memory limit of {text.size(self.spec.memory_limit)}"
        hint = " (as when the kernel runs out of memory)" if status == -signal.SIGKILL else ""
        what = passed if is_out_of_memory else how_ended(status) + hint
        self.monitor.worker_ended(self.nanny.name, None if is_meant else what)
        if is_meant or not status:
            return
        if not self.has_started:
            if not self.first_crash.done():
                self.first_crash.set_result(status)
            return
        self.crashes += 1
        if self.crashes > CRASHES_IN_A_ROW:
            self.link.send(Failed(f"{self.title} crashes at every start: it last {how_ended(status)}.", quote_log=True))
        elif is_out_of_memory:
            usual = "use smaller partitions, fewer workers or a higher --memory-limit"
            advice = memory_advice(usual, cudf_spill=self.spec.cudf_spill)
            self.link.send(Note(NoteKind.MEMORY_KILL, f"{self.title} {what} and is restarting: {advice}"))
        elif status == -signal.SIGKILL and self.spec.cudf_spill:
            advice = memory_advice("use smaller partitions, fewer workers or more memory", cudf_spill=True)
            self.link.send(Note(NoteKind.WORKER_CRASH, f"{self.title} {what} and is restarting: {advice}"))
        else:
            self.link.send(Note(NoteKind.WORKER_CRASH, f"{self.title} {what} and is restarting"))
