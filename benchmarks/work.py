"""What it costs to watch the tasks: tasks a second, the scheduler's memory, and the job's directory.

    python benchmarks/work.py [--only speed|size]

Each part starts a job, which runs this file again as its script.
"""

import argparse
import asyncio
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
import uuid
from pathlib import Path

PAIRS, TASKS_A_ROUND = 150, 400
CHECKPOINTS, BATCH = (100_000, 1_000_000), 5000


def load(path):
    if path.endswith("999.jsonl"):
        raise ValueError(f"{path} is corrupt")


def switch_worker(is_on):
    import distributed.worker as module

    ours = vars(module).setdefault("watched", module._run_task)
    module._run_task = ours if is_on else ours.__wrapped__


def switch_pool(is_on):
    from curator_cluster.engines.dask.pool import worker_monitor

    look = vars(worker_monitor).setdefault("watched", worker_monitor.WorkerMonitor.look)
    worker_monitor.WorkerMonitor.look = look if is_on else lambda self: self._sent or look(self)


def switch_scheduler(is_on, dask_scheduler):
    from curator_cluster.engines.dask.scheduler import task_monitor, task_stats

    name = task_stats.TaskStats.name
    plugin, work = vars(task_monitor).setdefault(
        "watched", (dask_scheduler.plugins.get(name), task_monitor.TaskMonitor.work)
    )
    dask_scheduler.plugins.pop(name, None)
    if is_on:
        dask_scheduler.plugins[name] = plugin
    task_monitor.TaskMonitor.work = work if is_on else lambda self: task_monitor.Work()


async def until_empty(dask_scheduler):
    """In one call, because Dask logs each."""
    deadline = time.monotonic() + 120
    while dask_scheduler.tasks:
        assert time.monotonic() < deadline, "the scheduler keeps its tasks"
        await asyncio.sleep(0.005)


def run_batch(client, first, count):
    from distributed import wait

    began = time.perf_counter()
    # Keys as a DataFrame has them. For plain ones, Dask itself keeps a group of each task for good.
    numbers, name = range(first, first + count), f"load-{uuid.uuid4().hex}"
    futures = client.map(load, [f"/data/{n}.jsonl" for n in numbers], key=[(name, n) for n in numbers])
    wait(futures)
    seconds = time.perf_counter() - began
    del futures
    client.run_on_scheduler(until_empty)
    return count / seconds


def speed(client):
    """The machine's speed drifts, so one job turns all the watching off and on again, in pairs of rounds."""
    rates = {True: [], False: []}
    run_batch(client, 0, TASKS_A_ROUND)
    for pair in range(PAIRS):
        for is_on in (True, False) if pair % 2 else (False, True):
            client.run(switch_worker, is_on)
            client.run(switch_pool, is_on, nanny=True)
            client.run_on_scheduler(switch_scheduler, is_on)
            rates[is_on].append(run_batch(client, 0, TASKS_A_ROUND))
    ratios = [watched / plain for watched, plain in zip(rates[True], rates[False], strict=True)]
    error = 1.96 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"tasks a second: {statistics.median(rates[False]):.0f} without, {statistics.median(rates[True]):.0f} with")
    print(f"ratio of a pair: median {statistics.median(ratios):.3f}, mean {statistics.mean(ratios):.3f} +- {error:.3f}")


def scheduler_memory(dask_scheduler):
    """The bytes of all that our objects hold, and the process's resident memory."""
    import psutil

    monitor = dask_scheduler.handlers["curator_cluster_node_report"].__self__
    events = dask_scheduler.get_events("curator-cluster")
    seen, waiting, total = {id(dask_scheduler)}, [monitor, events], 0
    while waiting:
        one = waiting.pop()
        if id(one) not in seen and not isinstance(one, type | types.FunctionType | types.MethodType | types.ModuleType):
            seen.add(id(one))
            total += sys.getsizeof(one)
            waiting += gc.get_referents(one)
    return total, psutil.Process().memory_info().rss


def size(client):
    print("tasks | ours in the scheduler, KiB | the whole scheduler, MiB | state.json, KiB | samples, KiB | logs, KiB")
    for first in range(0, CHECKPOINTS[-1], BATCH):
        run_batch(client, first, BATCH)
        if first + BATCH in CHECKPOINTS:
            ours, resident = client.run_on_scheduler(scheduler_memory)
            folder = Path(os.environ["JOB_DIR"])
            kept = [
                sum(path.stat().st_size for path in folder.rglob(name)) for name in ("state.json", "*.jsonl", "*.log")
            ]
            print(
                f"{first + BATCH:,}",
                ours // 2**10,
                resident // 2**20,
                *(one // 2**10 for one in kept),
                sep=" | ",
                flush=True,
            )


def main():
    parts = {"speed": speed, "size": size}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--inside", choices=parts, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        from distributed import Client

        parts[arguments.inside](Client())
        return
    for part in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            run = [sys.executable, "-m", "curator_cluster", "run", "--workers", "2", "--"]
            subprocess.run([*run, sys.executable, os.path.abspath(__file__), "--inside", part], cwd=folder, check=True)


if __name__ == "__main__":
    main()
