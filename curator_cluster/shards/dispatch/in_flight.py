"""The batches that are on the workers: sends them, reads their receipts, and takes them back."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from curator_cluster.shards.dispatch.batches import Batch, Worker
from curator_cluster.shards.dispatch.cluster import Cluster, as_task
from curator_cluster.shards.dispatch.receipts import Receipts
from curator_cluster.shards.dispatch.tries import Tries
from curator_cluster.shards.dispatch.waiting import Waiting, pause_before
from curator_cluster.shards.layout import Layout
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.record import Failure
from curator_cluster.shards.worker import requests
from curator_cluster.shards.worker.batch import (
    BATCH_SECONDS,
    Changed,
    Order,
    Outcome,
    Raised,
    Written,
    run_batch,
)
from curator_cluster.shards.worker.transfers import Setup

LARGEST_BATCH = 500
CHANGING = "InputChanged: the input keeps changing while it is read"


@dataclass(frozen=True)
class Job:
    """What the workers are to run, and how."""

    name: str
    code: Callable[[str], bytes]  # the pickled `UserCode` for the worker with that address
    layout: Layout
    tries: float
    timeout: float | None
    setup: Setup | None  # for the transfers, if the workers use a store


@dataclass
class News:
    finished: list[tuple[Shard, Written]] = field(default_factory=list)
    set_aside: list[tuple[Shard, Failure]] = field(default_factory=list)
    barred: list[str] = field(default_factory=list)  # in words: the nodes and workers that get no more shards


class InFlight:
    """For workers that see the same files as the script. remote_in_flight.py adapts it to stores."""

    reads_ahead = False
    receipts_lag = 0.0  # seconds in which a receipt that is written may not be readable yet

    def __init__(self, cluster: Cluster, job: Job, waiting: Waiting) -> None:
        self.cluster, self.job, self.waiting = cluster, job, waiting
        self.tries, self.news = Tries(job.tries), News()
        self.workers: dict[str, Worker] = {}
        self.suspects: set[str] = set()  # they ran beside others when a worker died, and now run alone
        self.work_folders = job.layout.work_folders(cluster.run)
        self.batch_size = 1  # as many shards as a worker does in `BATCH_SECONDS`
        self.age = 0.0  # seconds since the start, less any suspension
        self._numbers = itertools.count()
        self._sent_code: set[str] = set()  # to these workers
        self._node_names: dict[str, str] = {}  # by address
        self._free_receipts: list[str] = []
        self._ended: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()  # None only wakes the dispatcher

    def batches(self) -> list[Batch]:
        return [batch for worker in self.workers.values() for batch in worker.batches]

    @property
    def is_busy(self) -> bool:
        return any(worker.batches for worker in self.workers.values())

    def size_of_batch(self, first: Shard) -> int:
        return self.batch_size

    def advance(self) -> None:
        """Takes in what has happened outside the batches."""

    def check_uploads(self) -> None:
        """Gives up those that will never end."""

    def release_reserved(self, worker: Worker, count: int | None = None) -> None:
        """That many of its reserved batches, or all, wait for any worker again."""

    def take_news(self) -> News:
        news, self.news = self.news, News()
        return news

    def submit(
        self, worker: Worker, shards: list[Shard], ahead: Sequence[Shard] = (), *, is_alone: bool = False
    ) -> None:
        """`ahead` is reserved as the worker's next batch."""
        number = next(self._numbers)
        receipts = self._open_receipts(number)
        worker.reserved += [list(ahead)] if ahead else []
        order = Order(
            run=self.cluster.run,
            number=number,
            receipts=receipts,
            work_folders=self.work_folders,
            sides=list(self.job.layout.sides),
            inputs=[{"name": shard.name, "stamp": shard.stamp} for shard in shards],
            code=b"" if worker.has_function else self.job.code(worker.address),
            has_timeout=self.job.timeout is not None,
        )
        sources, key = [shard.path for shard in shards], self.cluster.batch_key(self.job.name, number)
        task = self._task_for(order, worker, shards, ahead)
        future = self.cluster.client.submit(task, sources, key=key, workers=[worker.address])
        batch = Batch(number, worker, shards, receipts, future, is_alone, not worker.has_function, since=self.age)
        worker.batches.append(batch)
        self._sent_code.add(worker.address)
        future.add_done_callback(lambda _: self._ended.put(batch))

    def _task_for(
        self, order: Order, worker: Worker, shards: Sequence[Shard], ahead: Sequence[Shard]
    ) -> Callable[..., object]:
        return as_task(run_batch, self.job.name, order)

    def _open_receipts(self, number: int) -> str:
        if self._free_receipts:
            return self._free_receipts.pop()
        self.job.layout.storage.create(receipts := os.path.join(self.work_folders[0], f"{number}.receipts"), b"")
        return receipts

    def _receipts_of(self, batch: Batch) -> Receipts:
        return Receipts.read(batch.receipts)

    def _close_receipts(self, batch: Batch, *, is_over: bool) -> None:
        batch.future.release()
        if is_over:
            self._free_receipts.append(batch.receipts)
        else:
            self.job.layout.storage.remove(batch.receipts)

    def take_ended(self, timeout: float) -> list[Batch]:
        ended = []
        with contextlib.suppress(queue.Empty):
            ended.append(self._ended.get(timeout=timeout))
            while True:
                ended.append(self._ended.get_nowait())
        return list(filter(None, ended))

    def read(self, batch: Batch) -> bool:
        """Take in what is new in its receipts. Returns whether they are complete."""
        receipts = self._receipts_of(batch)
        if not receipts.begun or receipts.begun["batch"] != batch.number:
            return False
        batch.begun = receipts.begun
        self._node_names[batch.worker.place.node] = receipts.begun["node"]
        for index in range(batch.ended, min(len(batch.shards), len(receipts.outcomes))):
            self._try_ended(batch, index, receipts.outcomes[index])
        if receipts.started > batch.started:
            batch.since, batch.worker.has_function = self.age, True
            batch.starts_until = min(batch.starts_until, time.monotonic() + BATCH_SECONDS + self.receipts_lag)
        batch.started, batch.ended = min(receipts.started, len(batch.shards)), len(receipts.outcomes)
        if receipts.seconds is None:
            return False
        batch.started = batch.ended  # it may have announced one more, and then found its time up
        fitting = int(BATCH_SECONDS * batch.ended / max(receipts.seconds, 1e-6))
        self.batch_size = max(1, min(fitting, 4 * self.batch_size, LARGEST_BATCH))
        return True

    def _try_ended(self, batch: Batch, index: int, outcome: Outcome) -> None:
        shard, worker = batch.shards[index], batch.worker
        if "new_stamp" in outcome:
            self.changed(shard, cast(Changed, outcome)["new_stamp"], worker)
        elif "cause" in outcome:
            raised = cast(Raised, outcome)
            self.failed(shard, worker, raised["cause"], raised["traceback"], is_excused=raised["is_excused"])
        else:
            self._written(batch, index, outcome)

    def _written(self, batch: Batch, index: int, written: Written) -> None:
        self.finished(batch.shards[index], written, batch.worker)

    def finished(self, shard: Shard, written: Written, worker: Worker) -> None:
        self.news.finished.append((shard, written))
        for address in self.tries.finished(shard.name, worker.place):
            self._bar(address)

    def changed(self, shard: Shard, new_stamp: Sequence[int], worker: Worker) -> None:
        size, modified, changed = new_stamp
        self.failed(shard._replace(stamp=(size, modified, changed)), worker, CHANGING, is_excused=True)

    def failed(
        self, shard: Shard, worker: Worker, cause: str, traceback: str = "", *, is_excused: bool = False
    ) -> None:
        if (is_excused and self.tries.refund_retry(shard.name)) or self.tries.failed(shard.name, worker.place):
            self.waiting.try_again(shard, time.monotonic() + pause_before(self.tries.count_all(shard.name)))
        else:
            failure = Failure(cause=cause, tries=self.tries.count(shard.name), traceback=traceback)
            self.news.set_aside.append((shard, failure))

    def _bar(self, address: str) -> None:
        for worker in self.workers.values():
            worker.is_given_up |= self.tries.is_barred(worker.place)
        is_node = address in self._node_names
        self.news.barred.append(f"node {self._node_names[address]} ({address})" if is_node else f"worker {address}")

    def remove(self, batch: Batch, *, is_over: bool) -> None:
        """The shards that it has not started wait again."""
        batch.worker.batches.remove(batch)
        self._close_receipts(batch, is_over=is_over)
        self.take_back(batch, is_over=is_over)

    def take_back(self, batch: Batch, *, is_over: bool) -> None:
        self.put_back(batch.shards[batch.started :])

    def put_back(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            if shard.name in self.suspects or self.tries.count_all(shard.name):
                self.waiting.try_again(shard, 0)
            else:
                self.waiting.put_back(shard)

    def clear_worker(self, worker: Worker) -> list[tuple[Shard, Batch]]:
        """Take back all its batches. Returns the shards that were running."""
        running = []
        for batch in list(worker.batches):
            is_complete = self.read(batch)
            if batch.begun and batch.has_function:  # loading the function may be what kills it
                batch.started = max(1, batch.started)
            if not is_complete and batch.running:
                running.append((batch.running, batch))
            self.remove(batch, is_over=is_complete)
        worker.has_function = False
        return running

    def running(self) -> list[Shard]:
        for batch in self.batches():
            self.read(batch)
        return [batch.running for batch in self.batches() if batch.running]

    def close(self) -> News:
        """Call off what is still running. Returns what has finished meanwhile, as before an interrupt."""
        for batch in self.batches():
            self.read(batch)
            self.remove(batch, is_over=False)
        with contextlib.suppress(Exception):  # the cluster may be gone
            self.cluster.announce_overdue({})
        self.cluster.ask(requests.forget, self.cluster.run, workers=self._sent_code & self.workers.keys())
        return self.take_news()
