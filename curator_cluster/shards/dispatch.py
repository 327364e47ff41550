"""Gives shards to workers, one batch for each thread, and deals with what becomes of them.

Each batch is tied to one worker. Left to itself, Dask would run a shard that kills its worker four times, and
would give up on the shards that waited beside it.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import pickle
import queue
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import Client, Future, KilledWorker

from curator_cluster import files, text
from curator_cluster.errors import BadInput, Problem, in_brief
from curator_cluster.shards import journal, task
from curator_cluster.shards.journal import Journal, Receipts
from curator_cluster.shards.listing import Shard
from curator_cluster.shards.task import Entry

TICK = 0.25  # seconds between two looks at the workers
LONGEST_TICK = 5  # for the rest of a longer one, the job was suspended
LARGEST_BATCH = 500
MOVE_AFTER = 5  # seconds in which a batch has not started
ASK_TIMEOUT = 5  # seconds for a worker or a Nanny to answer
NO_WORKER_TIMEOUT = 3600
DIED = "KilledWorker: its worker died, as when the shard crashes it or memory runs out"

cloudpickle.register_pickle_by_value(task)


@dataclass(eq=False)
class Batch:
    number: int
    worker: Worker
    shards: list[Shard]
    receipts: Path
    future: Future
    is_alone: bool  # its worker runs no other
    has_function: bool
    since: float  # when it was sent; then, when its latest start was first seen
    # From its receipts:
    has_begun: bool = False
    has_nanny: bool = False
    started: int = 0  # how many of its shards have
    ended: int = 0
    starts_until: float = math.inf  # by time.monotonic(): a shard that its receipts lack by then will not start
    is_settled: bool = False  # it is in its last shard, so its receipts need no look until it ends


@dataclass(eq=False)
class Worker:
    address: str
    threads: int = 0  # 0 while it takes no task, as when Dask has paused it
    batches: list[Batch] = field(default_factory=list)
    has_function: bool = False
    is_stuck: bool = False  # a shard hangs there
    is_given_up: bool = False  # and it could not be restarted

    @property
    def is_usable(self) -> bool:
        is_taken = any(batch.is_alone for batch in self.batches)
        return bool(self.threads) and not (self.is_stuck or self.is_given_up or is_taken)


class Dispatcher:
    def __init__(
        self,
        client: Client,
        function: Callable[..., object],
        name: str,
        book: Journal,
        tries: int,
        timeout: float | None,
    ) -> None:
        self.client, self.name, self.journal, self.tries, self.timeout = client, name, book, tries, timeout
        try:
            self._function: bytes = cloudpickle.dumps(function)
        except Exception as error:
            raise BadInput(
                f"{name} cannot be sent to the workers ({in_brief(error)}): make files and locks inside it."
            ) from None
        self._run_batch = _portable(task.run_batch, name)
        self._run, self._numbers = secrets.token_hex(4), itertools.count()
        self._places: dict[str, int] = {}  # of each shard in the order given, which both queues keep
        self._waiting: deque[Shard] = deque()
        self._suspects: deque[Shard] = deque()  # they ran beside others when a worker was lost, and now run alone
        self._failures: Counter[str] = Counter()
        self._failed_on: dict[str, str] = {}
        self._workers: dict[str, Worker] = {}
        self._free_receipts: list[Path] = []
        self._ended: queue.SimpleQueue[Batch] = queue.SimpleQueue()
        self._settled: list[tuple[Shard, Entry]] = []
        self._batch_size = 1
        self._age = self._had_workers = 0.0
        self._looked = time.monotonic()

    def run(self, shards: Sequence[Shard], must_stop: Callable[[], bool]) -> Generator[list[tuple[Shard, Entry]]]:
        """Yields the shards that are done or set aside, with their entries, at least once a tick."""
        self._places = {shard.name: place for place, shard in enumerate(shards)}
        self._waiting.extend(shards)
        demand = self.client.submit(int, key=f"wait_for_workers-{self._run}") if not self.client.nthreads() else None
        try:
            self._look_around()
            while self._batches() or (self._has_work and not must_stop()):
                if not must_stop():
                    self._fill()
                for batch in self._take_ended():
                    if batch in batch.worker.batches:
                        self._batch_ended(batch)
                if time.monotonic() - self._looked >= TICK + len(self._workers) / 2000:
                    self._look_around()
                yield self._record()
        finally:
            del demand  # which has made a cluster that sizes itself ask for a worker
            self._close()

    @property
    def _has_work(self) -> bool:
        return bool(self._waiting or self._suspects)

    def _batches(self) -> list[Batch]:
        return [batch for worker in self._workers.values() for batch in worker.batches]

    def _record(self) -> list[tuple[Shard, Entry]]:
        settled, self._settled = self._settled, []
        if done := [entry for _, entry in settled if "error" not in entry]:
            self.journal.add(done)
        return settled

    def _close(self) -> None:
        """After an interrupt, what has finished is kept, and the rest is called off."""
        with contextlib.suppress(OSError):
            for batch in self._batches():
                self._read(batch)
                self._remove(batch, is_over=False)
            self._record()
            for path in self._free_receipts:
                files.remove(path)
        self._ask(task.forget, self._run, workers=[one.address for one in self._workers.values() if one.has_function])

    # Starting

    def _fill(self) -> None:
        usable = [worker for worker in self._workers.values() if worker.is_usable]
        usable.sort(key=lambda worker: len(worker.batches))
        if self._waiting and (avoided := self._failed_on.get(self._waiting[0].name)):
            usable.sort(key=lambda worker: worker.address == avoided)
        kept_clear, usable = usable[: len(self._suspects)], usable[len(self._suspects) :]
        for worker in kept_clear:
            if not worker.batches:
                self._submit(worker, [self._suspects.popleft()], is_alone=True)
        threads = sum(worker.threads for worker in usable)
        while self._waiting and (usable := [worker for worker in usable if len(worker.batches) < worker.threads]):
            for worker in usable[: len(self._waiting)]:
                is_retry = self._waiting and self._waiting[0].name in self._failures
                size = 1 if is_retry else max(1, min(self._batch_size, len(self._waiting) // threads))
                self._submit(worker, [self._waiting.popleft() for _ in range(size)], is_alone=False)

    def _submit(self, worker: Worker, shards: list[Shard], *, is_alone: bool) -> None:
        number = next(self._numbers)
        if self._free_receipts:
            receipts = self._free_receipts.pop()
        else:
            receipts = self.journal.output / f"{journal.RECEIPTS}{self._run}-{number}"
            receipts.touch()
        order = task.Order(
            run=self._run,
            number=number,
            receipts=str(receipts),
            output=str(self.journal.output),
            entries=list(map(self.journal.entry, shards)),
            function=b"" if worker.has_function else self._function,
            has_timeout=self.timeout is not None,
        )
        sources, key = [shard.source for shard in shards], f"{self.name}-{self._run}{number:024x}"
        future = self.client.submit(self._run_batch, sources, pickle.dumps(order), key=key, workers=[worker.address])
        batch = Batch(
            number, worker, shards, receipts, future, is_alone, has_function=not worker.has_function, since=self._age
        )
        worker.batches.append(batch)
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
        if receipts.batch != batch.number:
            return False
        batch.has_begun, batch.has_nanny = True, receipts.has_nanny
        for shard, entry in zip(batch.shards[batch.ended :], receipts.entries[batch.ended :], strict=False):
            if "error" in entry:
                self._failed(shard, entry, batch)
            else:
                self._settled.append((shard, entry))
        if receipts.started > batch.started:
            batch.since, batch.worker.has_function = self._age, True
            batch.starts_until = min(batch.starts_until, time.monotonic() + task.BATCH_SECONDS)
        batch.started, batch.ended = min(receipts.started, len(batch.shards)), len(receipts.entries)
        if receipts.seconds is None:
            return False
        batch.started = batch.ended  # it may have announced one more, and then found its time up
        fitting = int(task.BATCH_SECONDS * batch.ended / max(receipts.seconds, 1e-6))
        self._batch_size = max(1, min(fitting, 4 * self._batch_size, LARGEST_BATCH))
        return True

    def _batch_ended(self, batch: Batch) -> None:
        if self._read(batch):
            self._remove(batch, is_over=True)
            return
        self._demand_cluster()
        error = batch.future.exception() if batch.future.status == "error" else None
        if isinstance(error, FileNotFoundError) and not batch.has_begun:
            raise BadInput(
                f"the worker {batch.worker.address} does not see {self.journal.output}: choose an output on a file "
                "system that all nodes share, and mount it if this is a container."
            )
        if isinstance(error, OSError):  # with its receipts, as on a full disk
            raise error
        if error and not isinstance(error, KilledWorker):
            raise Problem(f"the worker {batch.worker.address} cannot run {self.name} ({in_brief(error)}).") from error
        if batch.started or batch.has_function or error:  # a new worker has the address of one that died
            self._lose(batch.worker, DIED)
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
            files.remove(batch.receipts)
        self._put_back(batch.shards[batch.started :], is_alone=batch.is_alone)

    def _put_back(self, shards: Sequence[Shard], *, is_alone: bool) -> None:
        for shard in shards:
            bisect.insort(self._suspects if is_alone else self._waiting, shard, key=lambda one: self._places[one.name])

    def _failed(self, shard: Shard, entry: Entry, batch: Batch) -> None:
        self._failures[shard.name] += 1
        self._failed_on[shard.name] = batch.worker.address
        if self._failures[shard.name] >= self.tries:
            self._settled.append((shard, {**entry, "tries": self._failures[shard.name]}))
        else:  # ahead of the later ones, so that a function which fails on every shard is found out early
            self._put_back([shard], is_alone=batch.is_alone)

    def _lose(self, worker: Worker, cause: str) -> None:
        """Of several shards that were running, none is blamed."""
        running = []
        for batch in list(worker.batches):
            is_complete = self._read(batch)
            if batch.has_begun and batch.has_function:  # loading the function may be what kills it
                batch.started = max(1, batch.started)
            if not is_complete and batch.started > batch.ended:
                running.append((batch.shards[batch.ended], batch))
            self._remove(batch, is_over=is_complete)
        worker.has_function = False
        if len(running) == 1:
            self._give_up(*running[0], cause)
        else:
            self._put_back([shard for shard, _ in running], is_alone=True)

    def _give_up(self, shard: Shard, batch: Batch, cause: str) -> None:
        self._failed(shard, {**self.journal.entry(shard), "error": cause}, batch)

    # Time

    def _look_around(self) -> None:
        now = time.monotonic()
        self._age, self._looked = self._age + min(now - self._looked, LONGEST_TICK), now
        self._demand_cluster()
        alive, taking = self.client.nthreads(), self.client.sync(self.client.scheduler.ncores_running)
        for address in self._workers.keys() - alive.keys():
            self._lose(self._workers.pop(address), DIED)
        for address in alive:
            worker = self._workers.setdefault(address, Worker(address))
            worker.threads = taking.get(address, 0)
            for batch in list(worker.batches):
                self._look_at(batch)
            self._check_timeout(worker)
        if any(worker.batches or worker.is_usable for worker in self._workers.values()):
            self._had_workers = self._age
        elif self._age - self._had_workers > NO_WORKER_TIMEOUT:
            raise Problem(f"the cluster has had no worker that takes tasks for {text.duration(NO_WORKER_TIMEOUT)}.")

    def _demand_cluster(self) -> None:
        if self.client.status != "running":
            raise Problem("the client has lost its cluster. What has finished is kept, so run it again.")

    def _look_at(self, batch: Batch) -> None:
        if batch.is_settled:
            return
        is_time_up = time.monotonic() > batch.starts_until  # asked first, so the receipts are read after that time
        if self._read(batch):
            self._remove(batch, is_over=True)
        elif not batch.has_begun and (not batch.worker.threads or self._is_better_elsewhere(batch)):
            self._remove(batch, is_over=False)
            batch.worker.threads = 0  # until the next look
        elif is_time_up:  # so others can have the rest
            self._put_back(batch.shards[batch.started :], is_alone=batch.is_alone)
            batch.shards, batch.is_settled = batch.shards[: batch.started], True

    def _is_better_elsewhere(self, batch: Batch) -> bool:
        """Its worker is busy with someone else's tasks, while another has nothing to do."""
        if self._age - batch.since < MOVE_AFTER or self._has_work:
            return False
        return any(worker.is_usable and not worker.batches for worker in self._workers.values())

    def _check_timeout(self, worker: Worker) -> None:
        """A thread cannot be stopped, so its worker is restarted, once the other shards there have finished."""
        limit = self.timeout
        overdue = [one for one in worker.batches if limit and one.is_settled and self._age - one.since > limit]
        for batch in overdue:
            if self._read(batch):  # it has just ended
                self._remove(batch, is_over=True)
                return
        cause = f"TimeoutError: it ran past the timeout of {text.duration(limit or 0)}"
        if overdue and not overdue[0].has_nanny:
            for batch in overdue:
                self._remove(batch, is_over=False)
                self._give_up(batch.shards[-1], batch, cause)
        elif overdue and len(overdue) == sum(bool(batch.started) for batch in worker.batches):
            self._lose(worker, cause)
            worker.threads = 0
            worker.is_given_up = not self._ask(task.kill, workers=[worker.address], nanny=True)
        worker.is_stuck = any(batch in worker.batches for batch in overdue)

    def _ask(self, function: Callable[..., None], *arguments: object, workers: list[str], nanny: bool = False) -> bool:
        """Returns whether all did it in time."""
        with contextlib.suppress(Exception):
            program = _portable_on_server(function)
            self.client.run(program, *arguments, workers=workers, nanny=nanny, callback_timeout=ASK_TIMEOUT)
            return True
        return False


def _portable(function: Callable[..., None], name: str) -> Callable[[list[str], bytes], None]:
    """A local function travels by value. It has the name of the user's, which `tasks` then shows."""
    program = cloudpickle.dumps(function)

    def run(sources: list[str], order: bytes) -> None:
        pickle.loads(program)(sources, pickle.loads(order))

    run.__name__ = name
    return run


def _portable_on_server(function: Callable[..., None]) -> Callable[..., None]:
    program = cloudpickle.dumps(function)

    def run(*arguments: object, dask_worker: Any) -> None:
        pickle.loads(program)(dask_worker, *arguments)

    return run
