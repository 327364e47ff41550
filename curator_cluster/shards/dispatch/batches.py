"""The dispatcher's records of each worker, and of the batches that it has sent there."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from distributed import Future
from distributed.comm import get_address_host

from curator_cluster.shards.dispatch.tries import Place
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.worker.batch import Begun


@dataclass(eq=False)
class Batch:
    number: int
    worker: Worker
    shards: list[Shard]
    receipts: str
    future: Future
    is_alone: bool  # its worker runs no other
    has_function: bool
    since: float  # when it was sent; then, when its latest start was first seen
    # From its receipts:
    begun: Begun | None = None
    started: int = 0  # how many of its shards have
    ended: int = 0
    starts_until: float = math.inf  # by time.monotonic(): a shard that its receipts lack by then will not start
    is_in_last_shard: bool = False  # so its receipts need no look until it ends

    @property
    def running(self) -> Shard | None:
        return self.shards[self.ended] if self.started > self.ended else None


@dataclass(eq=False)
class Worker:
    address: str
    threads: int = 0  # 0 while it takes no task, as when Dask has paused it
    batches: list[Batch] = field(default_factory=list)
    # These two only where inputs or outputs lie in a store:
    reserved: list[list[Shard]] = field(default_factory=list)  # its next batches, which it downloads ahead
    finishing: list[Batch] = field(default_factory=list)  # once for each shard whose outputs it is uploading
    has_function: bool = False
    is_stuck: bool = False  # a shard hangs there, of this call or of another
    is_given_up: bool = False  # it could not be restarted, or it fails what others finish
    place: Place = field(init=False)

    def __post_init__(self) -> None:
        self.place = Place(get_address_host(self.address), self.address)

    @property
    def is_in_service(self) -> bool:
        return bool(self.threads) and not (self.is_stuck or self.is_given_up)

    @property
    def has_free_thread(self) -> bool:
        is_taken = any(batch.is_alone for batch in self.batches)
        is_behind = len(set(self.finishing)) > self.threads  # more outputs would fill its scratch folder
        return self.is_in_service and not (is_taken or is_behind) and len(self.batches) < self.threads
