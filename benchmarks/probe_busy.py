"""The requests of transfers.py, which probe.py's client carries out. Each returns a rate."""

import contextlib
import functools
import sys
import threading
import time

import cloudpickle
import numpy
from distributed import get_worker, wait

cloudpickle.register_pickle_by_value(sys.modules[__name__])
BLOCK, BLOCKS = 16, 8  # MiB, and how many are moved
PATIENCE = 2  # seconds for one block, after which the rest would only take long


def loop(state):
    """Thousands of turns a second."""
    began, turns = time.perf_counter(), 0
    state["loops"] = True
    while state["loops"]:
        turns += 1
    return turns / (time.perf_counter() - began) / 1000


@contextlib.contextmanager
def busy(client, workers):
    def task():
        return loop(vars(get_worker()))

    loops = [client.submit(task, workers=[worker], pure=False) for worker in workers]
    deadline = time.monotonic() + 60
    while workers and not all(client.run(lambda dask_worker: vars(dask_worker).get("loops"), workers=workers).values()):
        assert time.monotonic() < deadline
    try:
        yield loops
    finally:
        client.run(lambda dask_worker: vars(dask_worker).update(loops=False))
        wait(loops)


def blocks_on(client, workers, count):
    blocks = [
        client.submit(numpy.random.bytes, BLOCK * 2**20, workers=[workers[index % len(workers)]], pure=False)
        for index in range(count)
    ]
    wait(blocks)
    return blocks


def rate(move, blocks):
    """One block goes first, so that a launcher which crawls is not given the rest."""
    for part in (blocks[:1], blocks[1:]):
        began = time.perf_counter()
        move(part)
        if (took := time.perf_counter() - began) > PATIENCE:
            break
    return BLOCK * len(part) / took


def replicate(client, *, source_is_busy, target_is_busy):
    source, target = sorted(client.nthreads())
    blocks = blocks_on(client, [source], 1 + BLOCKS)
    with busy(client, [source] * source_is_busy + [target] * target_is_busy):
        return rate(client.replicate, blocks)


into_busy = functools.partial(replicate, source_is_busy=False, target_is_busy=True)
out_of_busy = functools.partial(replicate, source_is_busy=True, target_is_busy=False)
both_busy = functools.partial(replicate, source_is_busy=True, target_is_busy=True)
both_idle = functools.partial(replicate, source_is_busy=False, target_is_busy=False)


def gather_from_busy(client, direct=None):
    workers = sorted(client.nthreads())
    blocks = blocks_on(client, workers, 1 + BLOCKS)
    with busy(client, workers):
        return rate(functools.partial(client.gather, direct=direct), blocks)


relayed_gather_from_busy = functools.partial(gather_from_busy, direct=False)


def gather_to_busy(client):
    blocks, state = blocks_on(client, sorted(client.nthreads()), 1 + BLOCKS), {}
    thread = threading.Thread(target=loop, args=[state])
    thread.start()
    try:
        return rate(client.gather, blocks)
    finally:
        state["loops"] = False
        thread.join()


def shuffle_while_busy(client):
    """16,000 documents of 8 KiB, in 8 partitions."""
    import dask.dataframe as dd
    import pandas as pd

    def shard(index):
        texts = [numpy.random.bytes(4096).hex() for _ in range(2000)]
        return pd.DataFrame({"text": texts, "digest": [hash(text) for text in texts]})

    documents = dd.from_map(shard, range(8), meta=shard(0)[:0]).persist()
    wait(documents)
    with busy(client, sorted(client.nthreads())):
        began = time.perf_counter()
        wait(documents.shuffle("digest").persist())
        return 16000 * 8 / 1024 / (time.perf_counter() - began)


def loop_alone(client):
    with busy(client, sorted(client.nthreads())[1:]) as loops:
        time.sleep(1)  # the period that is measured
    return loops[0].result()


def share_alone(client):
    """All that a worker can take from its task is time on a core. Unlike a rate, this ignores how fast the core is."""

    def task():
        began, used = time.perf_counter(), time.thread_time()
        while (took := time.perf_counter() - began) < 2:
            pass
        return 1000 * (time.thread_time() - used) / took

    return client.submit(task, pure=False).result()


def loop_while_receiving(client):
    source, target = sorted(client.nthreads())
    blocks = blocks_on(client, [source], 1 + BLOCKS)
    with busy(client, [target]) as loops:
        rate(client.replicate, blocks)
    return loops[0].result()
