"""Gives shards to workers, one batch for each thread, and deals with what becomes of them.

Each batch is tied to one worker. Left to itself, Dask would run a shard that kills its worker four times, and
would give up on the shards that waited beside it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import queue
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from distributed import KilledWorker

from curator_cluster import text
from curator_cluster.errors import BadInput, Problem, in_brief
from curator_cluster.shards import storage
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
    private_folder,
    run_batch,
)

TICK = 0.25  # seconds between two looks at the workers
LONGEST_TICK = 5  # for the rest of a longer one, the job was suspended
LARGEST_BATCH = 500
LOOK_AHEAD = 100  # further tries that may wait for a busy node before those behind them have to wait too
MOVE_AFTER = 5  # seconds in which a batch has not started
NO_WORKER_TIMEOUT = 3600
NO_WORKER = f"the cluster has had no worker that takes tasks for {text.duration(NO_WORKER_TIMEOUT)}."
ONLY_BAD_WORKERS_TIMEOUT = 120
DIED = "KilledWorker: its worker died, as when the shard crashes it or memory runs out"
LEFT = "KilledWorker: its node was lost again and again"
CHANGING = "InputChanged: the input keeps changing while it is read"


@dataclass(frozen=True)
class Job:
    """What the workers are to run, and how."""

    name: str
    code: Callable[[str], bytes]  # the pickled `UserCode` for the worker with that address
    layout: Layout
    tries: float
    timeout: float | None


@dataclass
class News:
    finished: list[tuple[Shard, Written]] = field(default_factory=list)
    set_aside: list[tuple[Shard, Failure]] = field(default_factory=list)
    barred: list[str] = field(default_factory=list)  # in words: the nodes and workers that get no more shards


class Dispatcher:
    def __init__(self, cluster: Cluster, job: Job, waiting: Waiting, fitting: Callable[[], float]) -> None:
        """`fitting` gives the size of the largest shard that could still finish."""
        self.cluster, self.job, self.waiting, self.fitting = cluster, job, waiting, fitting
        self.tries = Tries(job.tries)
        self._task = as_task(run_batch, job.name)
        self._work_folders = job.layout.work_folders(cluster.run)
        self._numbers = itertools.count()
        self._suspects: set[str] = set()  # they ran beside others when a worker died, and now run alone
        self._workers: dict[str, Worker] = {}
        self._sent_code: set[str] = set()  # to these workers
        self._node_names: dict[str, str] = {}  # by address
        self._lost_nannies: dict[str, float] = {}  # by node: when one there last gave no answer
        self._free_receipts: list[str] = []
        self._ended: queue.SimpleQueue[Batch] = queue.SimpleQueue()
        self._news = News()
        self._batch_size = 1
        self._age = self._had_workers = 0.0
        self._looked = time.monotonic()

    def run(self, must_stop: Callable[[], bool]) -> Generator[News]:
        """Yields at least once a tick. After `must_stop`, the running shards finish."""
        for folder in self._work_folders:
            storage.make_folder(folder)
        client = self.cluster.client
        demand = client.submit(int, key=f"wait_for_workers-{self.cluster.run}") if not client.nthreads() else None
        try:
            self._look_around()
            while self._batches() or (self.waiting and not must_stop()):
                if not must_stop():
                    self._fill()
                for batch in self._take_ended():
                    if batch in batch.worker.batches:
                        self._batch_ended(batch)
                if self._news.finished and not (self._news.set_aside or must_stop()):
                    self._fill()  # so that no worker waits while those are published
                if time.monotonic() - self._looked >= TICK + len(self._workers) / 2000:
                    self._look_around()
                yield self._take_news()
        finally:
            del demand  # which has made a cluster that sizes itself ask for a worker

    def running(self) -> list[Shard]:
        for batch in self._batches():
            self._read(batch)
        return [batch.running for batch in self._batches() if batch.running]

    def close(self) -> News:
        """Call off what is still running. Returns what has finished meanwhile, as before an interrupt."""
        for batch in self._batches():
            self._read(batch)
            self._remove(batch, is_over=False)
        with contextlib.suppress(Exception):  # the cluster may be gone
            self.cluster.announce_overdue({})
        self.cluster.ask(requests.forget, self.cluster.run, workers=self._sent_code & self._workers.keys())
        return self._take_news()

    def _batches(self) -> list[Batch]:
        return [batch for worker in self._workers.values() for batch in worker.batches]

    def _take_news(self) -> News:
        news, self._news = self._news, News()
        return news

    # Starting

    def _fill(self) -> None:
        in_service = [worker for worker in self._workers.values() if worker.is_in_service]
        free = sorted((worker for worker in in_service if worker.has_free_thread), key=lambda one: len(one.batches))
        self.waiting.advance(time.monotonic())
        self._start_further_tries(in_service, free)
        threads, fitting = sum(worker.threads for worker in in_service), self.fitting()
        while self.waiting.untried and (free := [worker for worker in free if worker.has_free_thread]):
            for worker in free:
                if untried := self.waiting.untried:
                    size = max(1, min(self._batch_size, untried // threads))
                    self._submit(worker, [self.waiting.take(fitting) for _ in range(size)])

    def _start_further_tries(self, in_service: Sequence[Worker], free: list[Worker]) -> None:
        """Takes out of `free` each worker that is full, or that has to run dry for a suspect."""
        places = [worker.place for worker in in_service]
        for shard in self.waiting.due[: LOOK_AHEAD + len(free)]:
            if not free:
                return
            best = set(self.tries.best_places(shard.name, places))
            if not (worker := next((worker for worker in free if worker.place in best), None)):
                continue
            is_suspect = shard.name in self._suspects
            if not (is_suspect and worker.batches):
                self.waiting.due.remove(shard)
                self._submit(worker, [shard], is_alone=is_suspect)
            if is_suspect or not worker.has_free_thread:
                free.remove(worker)

    def _submit(self, worker: Worker, shards: list[Shard], *, is_alone: bool = False) -> None:
        number = next(self._numbers)
        if self._free_receipts:
            receipts = self._free_receipts.pop()
        else:
            receipts = os.path.join(self._work_folders[0], f"{number}.receipts")
            storage.create(receipts, b"")
        order = Order(
            run=self.cluster.run,
            number=number,
            receipts=receipts,
            work_folders=self._work_folders,
            sides=list(self.job.layout.sides),
            inputs=[{"name": shard.name, "stamp": shard.stamp} for shard in shards],
            code=b"" if worker.has_function else self.job.code(worker.address),
            has_timeout=self.job.timeout is not None,
        )
        sources, key = [shard.path for shard in shards], self.cluster.batch_key(self.job.name, number)
        future = self.cluster.client.submit(self._task, sources, pickle.dumps(order), key=key, workers=[worker.address])
        batch = Batch(number, worker, shards, receipts, future, is_alone, not worker.has_function, since=self._age)
        worker.batches.append(batch)
        self._sent_code.add(worker.address)
        future.add_done_callback(lambda _: self._ended.put(batch))

    # Ending

    def _take_ended(self) -> Iterator[Batch]:
        with contextlib.suppress(queue.Empty):
            yield self._ended.get(timeout=TICK)
            while True:
                yield self._ended.get_nowait()

    def _read(self, batch: Batch) -> bool:
        """Take in what is new in its receipts. Returns whether they are complete."""
        receipts = Receipts.read(batch.receipts)
        if not receipts.begun or receipts.begun["batch"] != batch.number:
            return False
        batch.begun = receipts.begun
        self._node_names[batch.worker.place.node] = receipts.begun["node"]
        for shard, outcome in zip(batch.shards[batch.ended :], receipts.outcomes[batch.ended :], strict=False):
            self._try_ended(shard, outcome, batch.worker)
        if receipts.started > batch.started:
            batch.since, batch.worker.has_function = self._age, True
            batch.starts_until = min(batch.starts_until, time.monotonic() + BATCH_SECONDS)
        batch.started, batch.ended = min(receipts.started, len(batch.shards)), len(receipts.outcomes)
        if receipts.seconds is None:
            return False
        batch.started = batch.ended  # it may have announced one more, and then found its time up
        fitting = int(BATCH_SECONDS * batch.ended / max(receipts.seconds, 1e-6))
        self._batch_size = max(1, min(fitting, 4 * self._batch_size, LARGEST_BATCH))
        return True

    def _try_ended(self, shard: Shard, outcome: Outcome, worker: Worker) -> None:
        if "new_stamp" in outcome:
            size, modified, changed = cast(Changed, outcome)["new_stamp"]
            self._failed(shard._replace(stamp=(size, modified, changed)), worker, CHANGING, is_excused=True)
        elif "cause" in outcome:
            raised = cast(Raised, outcome)
            self._failed(shard, worker, raised["cause"], raised["traceback"], is_excused=raised["was_stopped"])
        else:
            self._news.finished.append((shard, outcome))
            for address in self.tries.finished(shard.name, worker.place):
                self._bar(address)

    def _failed(
        self, shard: Shard, worker: Worker, cause: str, traceback: str = "", *, is_excused: bool = False
    ) -> None:
        if (is_excused and self.tries.excuse(shard.name)) or self.tries.failed(shard.name, worker.place):
            self.waiting.try_again(shard, time.monotonic() + pause_before(self.tries.count_all(shard.name)))
        else:
            failure = Failure(cause=cause, tries=self.tries.count(shard.name), traceback=traceback)
            self._news.set_aside.append((shard, failure))

    def _bar(self, address: str) -> None:
        for worker in self._workers.values():
            worker.is_given_up |= self.tries.is_barred(worker.place)
        is_node = address in self._node_names
        self._news.barred.append(f"node {self._node_names[address]} ({address})" if is_node else f"worker {address}")

    def _batch_ended(self, batch: Batch) -> None:
        if self._read(batch):
            self._remove(batch, is_over=True)
            return
        self.cluster.check()
        error = batch.future.exception() if batch.future.status == "error" else None
        if isinstance(error, FileNotFoundError) and str(error.filename).startswith(tuple(self._work_folders)):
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
            self._worker_ended(batch.worker)
        else:
            batch.worker.has_function = False
            self._remove(batch, is_over=True)

    def _remove(self, batch: Batch, *, is_over: bool) -> None:
        """The shards that it has not started wait again."""
        batch.worker.batches.remove(batch)
        batch.future.release()
        if is_over:
            self._free_receipts.append(batch.receipts)
        else:
            storage.remove(batch.receipts)
        self._put_back(batch.shards[batch.started :])

    def _put_back(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            if shard.name in self._suspects or self.tries.count_all(shard.name):
                self.waiting.try_again(shard, 0)
            else:
                self.waiting.put_back(shard)

    def _clear_worker(self, worker: Worker) -> list[tuple[Shard, Batch]]:
        """Take back all its batches. Returns the shards that were running."""
        running = []
        for batch in list(worker.batches):
            is_complete = self._read(batch)
            if batch.begun and batch.has_function:  # loading the function may be what kills it
                batch.started = max(1, batch.started)
            if not is_complete and batch.running:
                running.append((batch.running, batch))
            self._remove(batch, is_over=is_complete)
        worker.has_function = False
        return running

    def _worker_ended(self, worker: Worker) -> None:
        if not (running := self._clear_worker(worker)):
            return
        if self.cluster.was_ended_on_purpose(worker.address) or self._has_lost_node(running[0][1]):
            for shard, _ in running:
                self._failed(shard, worker, LEFT, is_excused=True)
        else:
            self._blame(running, DIED)
        self._discard(running)

    def _has_lost_node(self, batch: Batch) -> bool:
        """A shard can kill its worker, but not the Nanny. One question stands for all workers that a node has lost."""
        node, nanny = batch.worker.place.node, batch.begun and batch.begun["nanny"]
        if self._lost_nannies.get(node, -math.inf) < self._age - TICK:
            if not nanny or self.cluster.is_answering(nanny):
                return False
            self._lost_nannies[node] = self._age
        return True

    def _blame(self, running: Sequence[tuple[Shard, Batch]], cause: str) -> None:
        """Of several shards that were running, none is blamed."""
        if len(running) == 1:
            self._failed(running[0][0], running[0][1].worker, cause)
        else:
            self._suspects.update(shard.name for shard, _ in running)
            self._put_back([shard for shard, _ in running])

    def _discard(self, running: Sequence[tuple[Shard, Batch]]) -> None:
        for (_, batch), work in itertools.product(running, self._work_folders):
            storage.remove(os.path.join(work, private_folder(batch.number, batch.ended)))

    # Time

    def _look_around(self) -> None:
        now = time.monotonic()
        self._age, self._looked = self._age + min(now - self._looked, LONGEST_TICK), now
        threads = self.cluster.threads()
        for address in self._workers.keys() - threads.keys():
            self._worker_ended(self._workers.pop(address))
        for address, count in threads.items():
            if not (worker := self._workers.get(address)):
                worker = self._workers[address] = Worker(address)
                worker.is_given_up = self.tries.is_barred(worker.place)
            worker.threads = count
            for batch in list(worker.batches):
                self._look_at(batch)
        self._check_timeouts()
        if any(worker.batches or worker.is_in_service for worker in self._workers.values()):
            self._had_workers = self._age
        elif self._age - self._had_workers > NO_WORKER_TIMEOUT:
            raise Problem(NO_WORKER)
        elif self._age - self._had_workers > ONLY_BAD_WORKERS_TIMEOUT and self._has_only_barred_workers():
            raise Problem("all workers that are left have failed shards that others finished: run it on other nodes.")

    def _has_only_barred_workers(self) -> bool:
        return bool(self._workers) and all(self.tries.is_barred(worker.place) for worker in self._workers.values())

    def _look_at(self, batch: Batch) -> None:
        if batch.is_in_last_shard:
            return
        is_time_up = time.monotonic() > batch.starts_until  # asked first, so the receipts are read after that time
        if self._read(batch):
            self._remove(batch, is_over=True)
        elif not batch.begun and (not batch.worker.is_in_service or self._is_better_elsewhere(batch)):
            self._remove(batch, is_over=False)
            batch.worker.threads = 0  # until the next look
        elif is_time_up:  # so others can have the rest
            self._put_back(batch.shards[batch.started :])
            batch.shards, batch.is_in_last_shard = batch.shards[: batch.started], True

    def _is_better_elsewhere(self, batch: Batch) -> bool:
        """Its worker is busy with someone else's tasks, while another has nothing to do."""
        if self._age - batch.since < MOVE_AFTER or self.waiting.untried:
            return False
        return any(worker.is_in_service and not worker.batches for worker in self._workers.values())

    def _check_timeouts(self) -> None:
        """A thread cannot be stopped, so its worker is restarted once the other shards there have finished.

        Those may be another call's. So each call announces its overdue batches, and the others send no more there.
        """
        of_others, own = self.cluster.overdue_of_others(), {}
        for worker in self._workers.values():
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
        for batch in [one for one in worker.batches if one.is_in_last_shard and self._age - one.since > limit]:
            if self._read(batch):  # it has just ended
                self._remove(batch, is_over=True)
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
                self._remove(batch, is_over=False)
                self.cluster.ask(requests.end_programs, batch.begun["thread"], workers=[worker.address])
                self._failed(batch.shards[-1], worker, cause)
            return True
        if len(overdue) < sum(bool(batch.started) for batch in worker.batches):
            return False
        own = {batch.future.key for batch in worker.batches}
        others = self.cluster.batches_on(worker.address) - own - overdue_of_others
        if others and self.cluster.ask(requests.answer, workers=[worker.address]):  # or they could never finish
            return False
        running = self._clear_worker(worker)
        self._blame(running, cause)
        worker.threads = 0
        worker.is_given_up |= not self.cluster.restart(worker.address, begun["mark"])
        self._discard(running)
        return True
