"""Has the workers take the digests of inputs whose size is as recorded, and whose time or place is not."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Iterator, Sequence

from distributed import Future

from curator_cluster.errors import Problem, in_brief
from curator_cluster.shards.dispatch import stores
from curator_cluster.shards.dispatch.cluster import Cluster, as_task
from curator_cluster.shards.dispatch.dispatcher import NO_WORKER, NO_WORKER_TIMEOUT, TICK
from curator_cluster.shards.layout import Layout
from curator_cluster.shards.plan import Identity, Shard
from curator_cluster.shards.worker import requests
from curator_cluster.shards.worker.transfers import identify_anywhere

MAX_FILES, MAX_BYTES = 500, 2**28  # of one task


def take(
    cluster: Cluster, shards: Sequence[Shard], layout: Layout, must_stop: Callable[[], bool]
) -> dict[str, Identity | None]:
    """The digests, by the name of the output. After `must_stop`, some are lacking."""
    groups, setup = list(_groups(shards)), stores.setup_of(f"{cluster.run}-comparing", layout, shards, is_writing=False)
    found: dict[str, Identity | None] = {}
    futures = []
    for group in groups:
        task = as_task(identify_anywhere, "compare_inputs", stores.remotes_of(group, layout.storage.access), setup)
        futures.append(cluster.client.submit(task, [shard.path for shard in group], pure=False))
    waiting = dict(zip(futures, groups, strict=True))
    ended: queue.SimpleQueue[Future] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    had_workers = time.monotonic()
    try:
        while waiting and not must_stop():
            try:
                future = ended.get(timeout=TICK)
            except queue.Empty:
                had_workers = time.monotonic() if cluster.threads() else had_workers
                if time.monotonic() - had_workers > NO_WORKER_TIMEOUT:
                    raise Problem(NO_WORKER) from None
                continue
            try:
                answers = future.result(NO_WORKER_TIMEOUT)
            except Exception as error:
                raise Problem(f"the workers cannot compare the inputs ({in_brief(error)}).") from error
            for shard, answer in zip(waiting.pop(future), answers, strict=True):
                if "unusable" in answer:
                    raise Problem(f"the workers cannot compare the inputs: {answer['unusable']}.")
                found[shard.name] = answer.get("identity")
    finally:
        for future in futures:
            future.release()
        if setup:
            cluster.ask(requests.forget, setup["run"], workers=None)
    return found


def _groups(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    group: list[Shard] = []
    size = 0
    for shard in shards:
        group.append(shard)
        size += shard.size
        if len(group) == MAX_FILES or size >= MAX_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
