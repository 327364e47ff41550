"""Decides who is to blame when a worker ends, and ends the workers on which a shard has passed its timeout."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.shards.dispatch.batches import Batch, Worker
from curator_cluster.shards.dispatch.in_flight import InFlight
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.worker import requests
from curator_cluster.shards.worker.batch import (
    private_folder,
)
from curator_cluster.shards.worker.locations import is_url

DIED = "KilledWorker: its worker died, as when the shard crashes it or memory runs out"
LEFT = "KilledWorker: its node was lost again and again"
SAME_MOMENT = 1  # seconds within which the workers of one node count as lost together


class Losses:
    def __init__(self, sent: InFlight) -> None:
        self.sent, self.cluster, self.job = sent, sent.cluster, sent.job
        self._lost_nannies: dict[str, float] = {}  # by node: when one there last gave no answer

    def worker_ended(self, worker: Worker) -> None:
        if not (running := self.sent.clear_worker(worker)):
            return
        if self.cluster.was_ended_on_purpose(worker.address) or self._has_lost_node(running[0][1]):
            for shard, _ in running:
                self.sent.failed(shard, worker, LEFT, is_excused=True)
        else:
            self._blame(running, DIED)
        self._discard(running)

    def _has_lost_node(self, batch: Batch) -> bool:
        """A shard can kill its worker, but not the Nanny. One question stands for all workers that a node has lost."""
        node, nanny = batch.worker.place.node, batch.begun and batch.begun["nanny"]
        if self._lost_nannies.get(node, -math.inf) < self.sent.age - SAME_MOMENT:
            if not nanny or self.cluster.is_answering(nanny):
                return False
            self._lost_nannies[node] = self.sent.age
        return True

    def _blame(self, running: Sequence[tuple[Shard, Batch]], cause: str) -> None:
        """Blames the one shard that was running. If several were, they are only suspects."""
        if len(running) == 1:
            self.sent.failed(running[0][0], running[0][1].worker, cause)
        else:
            self.sent.suspects.update(shard.name for shard, _ in running)
            self.sent.put_back([shard for shard, _ in running])

    def _discard(self, running: Sequence[tuple[Shard, Batch]]) -> None:
        for (_, batch), work in itertools.product(running, itertools.filterfalse(is_url, self.sent.work_folders)):
            self.job.layout.storage.remove_folder(os.path.join(work, private_folder(batch.number, batch.ended)))

    def check_timeouts(self) -> None:
        """A thread cannot be stopped, so its worker is restarted once the other shards there have finished.

        Those may be another call's. So each call announces its overdue batches, and the others send no more there.
        """
        of_others, own = self.cluster.overdue_of_others(), {}
        for worker in self.sent.workers.values():
            overdue = self._overdue_on(worker)
            if overdue and self._end_overdue(worker, overdue, of_others.get(worker.address, set())):
                overdue = []
            if overdue:
                own[worker.address] = [batch.future.key for batch in overdue]
            worker.is_stuck = bool(overdue) or worker.address in of_others
        self.cluster.announce_overdue(own)

    def _overdue_on(self, worker: Worker) -> list[Batch]:
        limit = self.job.timeout or math.inf
        overdue = []
        for batch in [one for one in worker.batches if one.is_in_last_shard and self.sent.age - one.since > limit]:
            if self.sent.read(batch):  # it has just ended
                self.sent.remove(batch, is_over=True)
            else:
                overdue.append(batch)
        return overdue

    def _end_overdue(self, worker: Worker, overdue: Sequence[Batch], overdue_of_others: set[str]) -> bool:
        """Returns False if they have to wait for other shards."""
        cause = f"TimeoutError: it ran past the timeout of {text.duration(self.job.timeout or 0)}"
        begun = overdue[0].begun
        assert begun
        if not begun["nanny"]:
            for batch in overdue:
                assert batch.begun
                self.sent.remove(batch, is_over=False)
                self.cluster.ask(requests.end_programs, batch.begun["thread"], workers=[worker.address])
                self.sent.failed(batch.shards[-1], worker, cause)
            return True
        if len(overdue) < sum(bool(batch.started) for batch in worker.batches):
            return False
        own = {batch.future.key for batch in worker.batches}
        others = self.cluster.batches_on(worker.address) - own - overdue_of_others
        if others and self.cluster.ask(requests.answer, workers=[worker.address]):  # or they could never finish
            return False
        running = self.sent.clear_worker(worker)
        self._blame(running, cause)
        worker.threads = 0
        worker.is_given_up |= not self.cluster.restart(worker.address, begun["mark"])
        self._discard(running)
        return True
