"""Finds the workers that Ray's memory monitor has killed, or that died by themselves, in the head's table."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ray._raylet import GcsClientOptions, GlobalStateAccessor
from ray.core.generated import common_pb2 as common
from ray.core.generated import gcs_pb2 as tables
from ray.exceptions import RayError

from curator_cluster.protocol.messages import Note
from curator_cluster.protocol.reports import NoteKind

LOOK_EVERY = 2  # seconds at least. The table grows with every worker, so it may take only a fiftieth of the time.
SLOWDOWN = 50
# Ray's words for a worker whose process is gone, by whether its raylet or its caller was the first to notice.
VANISHED = ("connection error", "unrecoverable failure")


class WorkerDeaths:
    def __init__(self, address: str, gcs: Any, report: Callable[[object], None]) -> None:
        self.gcs, self.report = gcs, report
        self.memory_kills: Counter[str] = Counter()  # by the node's name
        self.crashes: Counter[str] = Counter()
        self._tables = GlobalStateAccessor(GcsClientOptions.create(address, gcs.cluster_id.hex(), False, False))
        self._tables.connect()
        self._counted: set[bytes] = set()
        self._looking = threading.Lock()
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def _keep_looking(self) -> None:
        """In a thread of its own, as Ray gives these calls no timeout. The samples show a head that hangs."""
        while True:
            began = time.monotonic()
            self.look()
            time.sleep(max(LOOK_EVERY, SLOWDOWN * (time.monotonic() - began)))

    def look(self) -> None:
        with self._looking, contextlib.suppress(RayError):
            workers = map(tables.WorkerTableData.FromString, self._tables.get_worker_table())
            new = [one for one in workers if _is_lost(one) and one.worker_address.worker_id not in self._counted]
            if not new:
                return
            names = {node.node_id: node.node_name for node in self.gcs.get_all_node_info().values()}
            for worker in new:
                self._counted.add(worker.worker_address.worker_id)
                self._count(worker, names.get(worker.worker_address.node_id, worker.worker_address.ip_address))

    def _count(self, worker: Any, node: str) -> None:
        which = f"a worker on {node} (process {worker.pid})"
        if worker.exit_type == common.NODE_OUT_OF_MEMORY:
            self.memory_kills[node] += 1
            hint = "ask for more memory, or give each task more num_cpus or its `memory`, so that fewer run at once"
            self.report(Note(NoteKind.MEMORY_KILL, f"Ray's memory monitor has killed {which}: {hint}."))
        else:
            self.crashes[node] += 1
            guess = "it has crashed, or the kernel has killed it for its memory"
            self.report(Note(NoteKind.WORKER_CRASH, f"{which} is gone: {guess}."))


def _is_lost(worker: Any) -> bool:
    has_vanished = worker.exit_type == common.SYSTEM_ERROR and any(one in worker.exit_detail for one in VANISHED)
    is_dead_worker = not worker.is_alive and worker.worker_type == common.WORKER
    return is_dead_worker and (has_vanished or worker.exit_type == common.NODE_OUT_OF_MEMORY)
