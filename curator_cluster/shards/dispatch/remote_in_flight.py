"""The batches on the workers, where inputs or outputs lie in a store; see worker/remote_batch.py.

A shard has two more steps here. Before its batch is sent, it is reserved for a worker, which downloads it ahead. After
the function has returned, it is finishing: its input is checked, and its outputs are uploaded.
"""

from __future__ import annotations

import contextlib
import json
import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from curator_cluster.errors import Problem
from curator_cluster.shards.dispatch import stores
from curator_cluster.shards.dispatch.batches import Batch, Worker
from curator_cluster.shards.dispatch.cluster import Cluster, as_task
from curator_cluster.shards.dispatch.in_flight import InFlight, Job, News
from curator_cluster.shards.dispatch.receipts import Receipts
from curator_cluster.shards.dispatch.waiting import Waiting
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.worker.batch import Order, Written
from curator_cluster.shards.worker.remote_batch import Message, RemoteOrder, run_remote_batch
from curator_cluster.shards.worker.transfers import Answer, deadline_for

LARGEST_BATCH, BATCH_BYTES = 32, 2**25  # all of which is downloaded at once
UPLOAD_LOST = "KilledWorker: its worker ended again and again before the outputs were uploaded"


class Finishing(NamedTuple):
    batch: Batch
    shard: Shard
    written: Written
    deadline: float  # as an age


class RemoteInFlight(InFlight):
    reads_ahead = True
    receipts_lag = 1.0

    def __init__(self, cluster: Cluster, job: Job, waiting: Waiting) -> None:
        super().__init__(cluster, job, waiting)
        assert job.setup
        self._setup, self._topic = job.setup, f"curator-cluster-receipts-{cluster.run}"
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._receipts: dict[int, Receipts] = {}  # by batch
        self._finishing: dict[tuple[int, int], Finishing] = {}  # these two by batch and index
        self._finished: dict[tuple[int, int], Answer] = {}
        self._dropped: defaultdict[str, list[str]] = defaultdict(list)  # by worker
        self._unusable = ""
        cluster.client.subscribe_topic(self._topic, self._heard)

    def _heard(self, event: tuple[float, str]) -> None:
        """On the client's thread."""
        self._messages.put(event[1])
        self._ended.put(None)

    @property
    def is_busy(self) -> bool:
        return super().is_busy or bool(self._finishing)

    def size_of_batch(self, first: Shard) -> int:
        return min(self.batch_size, LARGEST_BATCH, BATCH_BYTES // first.weight)

    # Sending

    def _open_receipts(self, number: int) -> str:
        self._receipts[number] = Receipts()
        return self._topic

    def _task_for(
        self, order: Order, worker: Worker, shards: Sequence[Shard], ahead: Sequence[Shard]
    ) -> Callable[..., object]:
        access, announced = self.job.layout.storage.access, [*shards, *ahead]
        still_wanted = {shard.path for shard in announced}
        remote = RemoteOrder(
            setup=self._setup,
            remotes=stores.remotes_of(shards, access),
            ahead=list(stores.remotes_of(ahead, access).values()),
            dropped=[url for url in self._dropped.pop(worker.address, []) if url not in still_wanted],
            is_last=not worker.reserved,
        )
        return as_task(run_remote_batch, self.job.name, order, remote)

    def release_reserved(self, worker: Worker, count: int | None = None) -> None:
        for shards in worker.reserved[:count]:
            self._give_up_copies(worker, shards)
        del worker.reserved[:count]

    def _give_up_copies(self, worker: Worker, shards: Sequence[Shard]) -> None:
        self._dropped[worker.address] += [shard.path for shard in shards]
        self.put_back(shards)

    def take_back(self, batch: Batch, *, is_over: bool) -> None:
        """The worker has downloaded the shards that its batch had no time for, so it gets those next."""
        rest = batch.shards[batch.started :]
        if rest and is_over and batch.started:
            batch.worker.reserved.insert(0, rest)
        else:
            self._give_up_copies(batch.worker, rest)

    # Receipts

    def _receipts_of(self, batch: Batch) -> Receipts:
        self._take_messages()
        return self._receipts[batch.number]

    def _take_messages(self) -> None:
        while not self._messages.empty():
            message: Message = json.loads(self._messages.get())
            number, finish = message["batch"], message.get("finish", {})
            if number in self._receipts:
                self._receipts[number].add(message.get("receipts", ()))
            if "finish" in message:
                self._finished[number, message["index"]] = finish
            if (why := message.get("unusable") or finish.get("unusable")) and not self._unusable:
                batches = [*self.batches(), *(one.batch for one in self._finishing.values())]
                node = next((one.worker.address for one in batches if one.number == number), "")
                self._unusable = f"the worker {node} cannot go on: {why}. What has finished is kept."

    def _close_receipts(self, batch: Batch, *, is_over: bool) -> None:
        del self._receipts[batch.number]
        self._release_if_done(batch)

    def _release_if_done(self, batch: Batch) -> None:
        """A task that waits for its uploads counts as running only while we hold its future."""
        if batch not in batch.worker.finishing and batch not in batch.worker.batches:
            batch.future.release()

    # Finishing

    def _written(self, batch: Batch, index: int, written: Written) -> None:
        sizes = (sum(one.values()) if isinstance(one, dict) else one for of in written["files"] for one in of.values())
        deadline = self.age + deadline_for(sum(sizes))
        self._finishing[batch.number, index] = Finishing(batch, batch.shards[index], written, deadline)
        batch.worker.finishing.append(batch)

    def advance(self) -> None:
        self._take_finished()
        if self._unusable:
            raise Problem(self._unusable)

    def _take_finished(self) -> None:
        self._take_messages()
        for batch in {batch for number, _ in self._finished for batch in self._running(number)}:
            self.read(batch)  # a batch says that a shard is written only when the next one starts
        for key in self._finished.keys() & self._finishing.keys():
            self._end_finishing(key, self._finished.pop(key))

    def _running(self, number: int) -> list[Batch]:
        return [batch for batch in self.batches() if batch.number == number] if number in self._receipts else []

    def _end_finishing(self, key: tuple[int, int], answer: Answer) -> None:
        batch, shard, written, _ = self._finishing.pop(key)
        batch.worker.finishing.remove(batch)
        self._release_if_done(batch)
        if "uploaded" in answer:
            self.finished(shard, {**written, "uploaded": answer["uploaded"]}, batch.worker)
        elif "new_stamp" in answer:
            self.changed(shard, answer["new_stamp"], batch.worker)
        elif "cause" in answer:
            self.failed(shard, batch.worker, answer["cause"], is_excused=answer.get("is_excused", False))

    def check_uploads(self) -> None:
        """A new worker may have the address of one that has died, and knows nothing of its uploads."""
        for key, one in list(self._finishing.items()):
            marks = {batch.begun["mark"] for batch in (one.batch, *one.batch.worker.batches) if batch.begun}
            if len(marks) > 1 or self.age > one.deadline:
                self._end_finishing(key, {"cause": UPLOAD_LOST, "is_excused": True})

    def clear_worker(self, worker: Worker) -> list[tuple[Shard, Batch]]:
        running = super().clear_worker(worker)
        self._take_finished()
        for key in [key for key, one in self._finishing.items() if one.batch.worker is worker]:
            self._end_finishing(key, {"cause": UPLOAD_LOST, "is_excused": True})
        self.release_reserved(worker)
        return running

    def running(self) -> list[Shard]:
        return [*super().running(), *(one.shard for one in self._finishing.values())]

    def close(self) -> News:
        self._take_finished()
        for one in self._finishing.values():
            one.batch.future.release()
        with contextlib.suppress(Exception):  # the cluster may be gone
            self.cluster.client.unsubscribe_topic(self._topic)
        return super().close()
