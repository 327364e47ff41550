"""The script that every launcher runs. It says when it is ready, then does what standard input asks."""

import importlib
import json
import os
import sys
import time
from pathlib import Path

from distributed import Client, wait

EXAMPLES = str(Path(__file__).resolve().parents[1] / "examples")


def load():
    importlib.import_module("dask.dataframe")


def tasks(client):
    """Tasks a second."""
    wait(client.map(abs, range(-200, 0)))
    began = time.perf_counter()
    wait(client.map(abs, range(2000)))
    return 2000 / (time.perf_counter() - began)


def shuffle(client):
    """Seconds for the example's shuffle of 24,000 documents."""
    sys.path.insert(0, EXAMPLES)
    import corpus
    import dask.dataframe as dd
    import pandas as pd

    def shard(index):
        texts = corpus.texts(index)
        return pd.DataFrame({"text": texts, "digest": list(map(corpus.digest, texts))})

    documents = dd.from_map(shard, range(48), meta=shard(0)[:0]).persist()
    wait(documents)
    began = time.perf_counter()
    wait(documents.shuffle("digest").map_partitions(lambda frame: frame.drop_duplicates("digest")).persist())
    return time.perf_counter() - began


def serve(client, workers):
    client.wait_for_workers(workers)
    client.run(load)
    print(json.dumps({"time": time.time(), "pid": os.getpid()}), flush=True)
    while request := sys.stdin.readline().split():
        module, _, name = request[0].rpartition(".")
        measure = getattr(importlib.import_module(module or "__main__"), name)
        print(json.dumps(measure(client, *request[1:])), flush=True)
    client.close()
    print(json.dumps(time.time()), flush=True)


if __name__ == "__main__":
    if sys.argv[2:] == ["SLURMRunner"]:
        from dask_jobqueue.slurm import SLURMRunner

        quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        options = {"scheduler_options": quiet, "worker_options": {**quiet, "nthreads": 1}}
        with SLURMRunner(scheduler_file="scheduler-{job_id}.json", **options) as runner:
            serve(Client(runner), int(sys.argv[1]))
    else:
        serve(Client(scheduler_file=os.environ["SCHEDULER_FILE"]), int(sys.argv[1]))
        os._exit(0)  # what follows the last line is then the launcher's time, not the interpreter's
