"""The script's requests to a worker or its Nanny, outside any task."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable
from typing import Any

import psutil

from curator_cluster.shards.worker.batch import FUNCTIONS, STARTED_BY
from curator_cluster.shards.worker.transfers import TRANSFERS


def answer(worker: Any) -> None:
    """A worker whose shard holds the GIL cannot."""


def forget(worker: Any, run: str) -> None:
    if code := vars(worker).get(FUNCTIONS, {}).pop(run, None):
        code.unload(worker)
    if transfers := getattr(worker, TRANSFERS, {}).get(run):
        transfers.close()


def restart_worker(nanny: Any, mark: str) -> None:
    """End the worker and every program that it has started. The Nanny starts another."""
    worker = psutil.Process(nanny.pid)
    worker.suspend()  # so that it starts no more, and takes the end of none for a shard's failure
    try:
        _end([*worker.children(), *_marked(mark)])
    finally:
        if own_way := nanny.handlers.get("curator_cluster_kill"):  # after which one of ours reports no crash
            own_way()
        else:
            os.kill(worker.pid, signal.SIGKILL)


def end_programs(worker: Any, thread: int) -> None:
    """Where the worker has to stay: end the programs that one of its threads has started."""
    with open(f"/proc/self/task/{thread}/children") as children:
        pids = set(map(int, children.read().split()))
    _end(child for child in psutil.Process().children() if child.pid in pids)


def _marked(mark: str) -> list[psutil.Process]:
    """A program whose parent has ended is nobody's child, but still has the worker's mark among its variables."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(STARTED_BY) == mark:
                found.append(process)
    return found


def _end(processes: Iterable[psutil.Process]) -> None:
    """Each process is stopped before its children are listed, so none can start another unseen."""
    found = list(processes)
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.suspend()
            found += [child for child in process.children() if child not in found]
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.kill()
