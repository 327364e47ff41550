"""Gives shards to workers, one batch for each thread.

Each batch is tied to one worker. Left to itself, Dask would run a shard that kills its worker four times, and
would give up on the shards that waited beside it.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Sequence

from distributed import KilledWorker

from curator_cluster import text
from curator_cluster.errors import BadInput, Problem, in_brief
from curator_cluster.shards.dispatch.batches import Batch, Worker
from curator_cluster.shards.dispatch.in_flight import InFlight, News
from curator_cluster.shards.dispatch.losses import Losses
from curator_cluster.shards.plan import Shard

TICK = 0.25  # seconds between two looks at the workers
LONGEST_TICK = 5  # for the rest of a longer one, the job was suspended
LOOK_AHEAD = 100  # further tries that may wait for a busy node before those behind them have to wait too
MOVE_AFTER = 5  # seconds in which a batch has not started
TAKE_OVER_AFTER = 1  # seconds for which a worker is idle before it gets what another has downloaded ahead
NO_WORKER_TIMEOUT = 3600
NO_WORKER = f"the cluster has had no worker that takes tasks for {text.duration(NO_WORKER_TIMEOUT)}."
ONLY_BAD_WORKERS_TIMEOUT = 120
ONLY_BAD_WORKERS = "all workers that are left have failed shards that others finished: run it on other nodes."


class Dispatcher:
    def __init__(self, sent: InFlight, fitting: Callable[[], float]) -> None:
        """`fitting` gives the size of the largest shard that could still finish."""
        self.sent, self.fitting, self.losses = sent, fitting, Losses(sent)
        self.cluster, self.job, self.waiting, self.tries = sent.cluster, sent.job, sent.waiting, sent.tries
        self._had_workers = 0.0  # the age when it last had one
        self._looked = time.monotonic()
        self._had_work = 0.0  # the age when every worker last had some

    def run(self, must_stop: Callable[[], bool]) -> Generator[News]:
        """Yields at least once a tick. After `must_stop`, the running shards finish."""
        for folder in self.sent.work_folders:
            self.job.layout.storage.make_folder(folder)
        client = self.cluster.client
        demand = client.submit(int, key=f"wait_for_workers-{self.cluster.run}") if not client.nthreads() else None
        try:
            self._look_around()
            while self.sent.is_busy or (self._has_more() and not must_stop()):
                if not must_stop():
                    self._fill()
                for batch in self.sent.take_ended(TICK):
                    if batch in batch.worker.batches:
                        self._batch_ended(batch)
                self.sent.advance()
                if self.sent.news.finished and not (self.sent.news.set_aside or must_stop()):
                    self._fill()  # so that no worker waits while those are published
                if time.monotonic() - self._looked >= TICK + len(self.sent.workers) / 2000:
                    self._look_around()
                yield self.sent.take_news()
        finally:
            del demand  # which has made a cluster that sizes itself ask for a worker

    def _fill(self) -> None:
        in_service = [worker for worker in self.sent.workers.values() if worker.is_in_service]
        free = sorted((worker for worker in in_service if worker.has_free_thread), key=lambda one: len(one.batches))
        self.waiting.advance(time.monotonic())
        self._start_further_tries(in_service, free)
        threads = sum(worker.threads for worker in in_service)
        while free := [one for one in free if one.has_free_thread and (one.reserved or self.waiting.untried)]:
            for index, worker in enumerate(free, 1):
                if shards := worker.reserved.pop(0) if worker.reserved else self._take(threads):
                    has_spare = self.waiting.untried > len(free) - index and len(worker.reserved) < worker.threads
                    self.sent.submit(worker, shards, self._take(threads) if self.sent.reads_ahead and has_spare else [])

    def _has_more(self) -> bool:
        return bool(self.waiting) or any(worker.reserved for worker in self.sent.workers.values())

    def _take(self, threads: int) -> list[Shard]:
        """The next batch."""
        if not (untried := self.waiting.untried):
            return []
        first = self.waiting.take(fitting := self.fitting())
        size = min(self.sent.size_of_batch(first), untried // threads)
        return [first, *(self.waiting.take(fitting) for _ in range(size - 1))]

    def _share_reserved(self) -> None:
        """A reserved batch must not wait for a worker that takes none, nor for a busy one while another is idle."""
        workers = self.sent.workers.values()
        idle = 0 if self.waiting.untried else sum(one.has_free_thread and not one.reserved for one in workers)
        self._had_work = self._had_work if idle else self.sent.age
        for worker in workers:
            if not worker.is_in_service:
                self.sent.release_reserved(worker)
            elif worker.reserved and idle and self.sent.age - self._had_work > TAKE_OVER_AFTER:
                self.sent.release_reserved(worker, 1)
                idle -= 1

    def _start_further_tries(self, in_service: Sequence[Worker], free: list[Worker]) -> None:
        """Takes out of `free` each worker that is full, or that has to run dry for a suspect."""
        places = [worker.place for worker in in_service]
        for shard in self.waiting.due[: LOOK_AHEAD + len(free)]:
            if not free:
                return
            best = set(self.tries.best_places(shard.name, places))
            if not (worker := next((worker for worker in free if worker.place in best), None)):
                continue
            is_suspect = shard.name in self.sent.suspects
            if not (is_suspect and worker.batches):
                self.waiting.due.remove(shard)
                self.sent.submit(worker, [shard], is_alone=is_suspect)
            if is_suspect or not worker.has_free_thread:
                free.remove(worker)

    def _batch_ended(self, batch: Batch) -> None:
        if self.sent.read(batch):
            self.sent.remove(batch, is_over=True)
            return
        self.cluster.check()
        error = batch.future.exception() if batch.future.status == "error" else None
        if isinstance(error, FileNotFoundError) and str(error.filename).startswith(tuple(self.sent.work_folders)):
            unseen = os.path.dirname(os.path.dirname(os.path.dirname(error.filename)))
            raise BadInput(
                f"the worker {batch.worker.address} does not see {unseen}: choose an output on a file system that "
                "all nodes share, and mount it if this is a container."
            )
        if isinstance(error, OSError) and (batch.started or not batch.begun):  # with its receipts, as on a full disk
            raise error
        if error and not isinstance(error, KilledWorker):
            raise Problem(
                f"the worker {batch.worker.address} cannot run {self.job.name} ({in_brief(error)})."
            ) from error
        if batch.started or batch.has_function or error:  # a new worker has the address of one that died
            self.losses.worker_ended(batch.worker)
        else:
            batch.worker.has_function = False
            self.sent.remove(batch, is_over=True)

    def _look_around(self) -> None:
        now = time.monotonic()
        self.sent.age, self._looked = self.sent.age + min(now - self._looked, LONGEST_TICK), now
        threads = self.cluster.threads()
        for address in self.sent.workers.keys() - threads.keys():
            self.losses.worker_ended(self.sent.workers.pop(address))
        for address, count in threads.items():
            if not (worker := self.sent.workers.get(address)):
                worker = self.sent.workers[address] = Worker(address)
                worker.is_given_up = self.tries.is_barred(worker.place)
            worker.threads = count
            for batch in list(worker.batches):
                self._look_at(batch)
        self.losses.check_timeouts()
        self.sent.check_uploads()
        self._share_reserved()
        if any(worker.batches or worker.is_in_service for worker in self.sent.workers.values()):
            self._had_workers = self.sent.age
        elif self.sent.age - self._had_workers > NO_WORKER_TIMEOUT:
            raise Problem(NO_WORKER)
        elif self.sent.age - self._had_workers > ONLY_BAD_WORKERS_TIMEOUT and self._has_only_barred_workers():
            raise Problem(ONLY_BAD_WORKERS)

    def _has_only_barred_workers(self) -> bool:
        return bool(self.sent.workers) and all(
            self.tries.is_barred(worker.place) for worker in self.sent.workers.values()
        )

    def _look_at(self, batch: Batch) -> None:
        if batch.is_in_last_shard:
            return
        is_time_up = time.monotonic() > batch.starts_until  # asked first, so the receipts are read after that time
        if self.sent.read(batch):
            self.sent.remove(batch, is_over=True)
        elif not batch.begun and (not batch.worker.is_in_service or self._is_better_elsewhere(batch)):
            self.sent.remove(batch, is_over=False)
            batch.worker.threads = 0  # until the next look
        elif is_time_up:  # so others can have the rest
            self.sent.take_back(batch, is_over=False)
            batch.shards, batch.is_in_last_shard = batch.shards[: batch.started], True

    def _is_better_elsewhere(self, batch: Batch) -> bool:
        """Whether the batch's worker is busy with someone else's tasks, while another has nothing to do."""
        if self.sent.age - batch.since < MOVE_AFTER or self.waiting.untried:
            return False
        return any(worker.is_in_service and not worker.batches for worker in self.sent.workers.values())
