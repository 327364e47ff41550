"""`map_shards` on a bucket: a first run beside datatrove, and a rerun beside a plain listing.

    python benchmarks/buckets.py [--only first|rerun]

It needs `pip install datatrove orjson regex xxhash`, and micromamba for MinIO. A proxy adds 20 ms to each request.
The text is the docstrings of the installed Dask.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import fsspec
from reruns import ROOT, documents, run_parts

sys.path.insert(0, str(ROOT / "tests"))
from support import stores
from support.harness import until

DELAY, PATIENCE = 0.02, 3600
SHARDS, SHARD_BYTES, ROUNDS = 16, 50 * 10**6, 3
OBJECTS = 100_000

STEPS = """
import json, corpus
def filter(text):
    return corpus.is_good(text, 20)
def parse(text):
    return len(text) > 100
def keep(lines, kept, is_good):
    for line in lines:
        if is_good(json.loads(line)["text"]):
            kept.write(line)
"""
OURS = """
import functools, sys, curator_cluster as cc, steps
def clean(source, target, is_good):
    with source.open("rb") as lines, target.open("wb") as kept:
        steps.keep(lines, kept, is_good)
cc.map_shards(functools.partial(clean, is_good=getattr(steps, sys.argv[1])), "s3://bench/raw", "s3://bench/out")
"""
DATATROVE = """
import functools, sys, steps
from datatrove.executor import LocalPipelineExecutor
from datatrove.io import get_datafolder
from datatrove.pipeline.filters import LambdaFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
def same_loop(documents, rank, world_size, is_good):
    raw, out = get_datafolder("s3://bench/raw"), get_datafolder("s3://bench/out")
    for name in raw.get_shard(rank, world_size):
        with raw.open(name, "rt") as lines, out.open(name, "wt") as kept:
            steps.keep(lines, kept, is_good)
    yield from ()
def has_good_text(document, is_good):
    return is_good(document.text)
if __name__ == "__main__":
    is_good, workers, way, tasks = getattr(steps, sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    own_filter = LambdaFilter(functools.partial(has_good_text, is_good=is_good))
    own = [JsonlReader("s3://bench/raw"), own_filter, JsonlWriter("s3://bench/out", compression=None)]
    pipeline = own if way == "own" else [functools.partial(same_loop, is_good=is_good)]
    LocalPipelineExecutor(pipeline, tasks=tasks, workers=workers, logging_dir="s3://bench/logs").run()
"""


@contextlib.contextmanager
def bucket():
    """Yields a client with no delay, and the variables that lead through the proxy."""
    with stores.serving("MinIO") as port:
        front = stores.free_port()
        words = [sys.executable, ROOT / "tests/support/proxy.py", front, port, DELAY]
        with subprocess.Popen(list(map(str, words))) as proxy:
            try:
                options = stores.options_for("MinIO", f"http://127.0.0.1:{port}")
                direct = fsspec.filesystem("s3", use_listings_cache=False, **options)
                until(lambda: stores.is_listening(front))
                direct.mkdir("bench")
                yield direct, port, {**os.environ, **stores.variables_for(f"http://127.0.0.1:{front}")}
            finally:
                proxy.kill()


def timed(words, environ):
    began = time.perf_counter()
    done = subprocess.run(list(map(str, words)), env=environ, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - began, done.stdout


def on_workers(count):
    return [sys.executable, "-m", "curator_cluster", "run", "--workers", count, "--", sys.executable]


def first(home):
    os.chdir(home)
    shutil.copy(ROOT / "examples/corpus.py", ".")
    for name, source in {"steps.py": STEPS, "ours.py": OURS, "peer.py": DATATROVE}.items():
        Path(name).write_text(source)
    text = "".join(documents()).encode()
    data = (text * (SHARD_BYTES // len(text) + 1))[:SHARD_BYTES].rpartition(b"\n")[0] + b"\n"
    print("| Function | Workers | `map_shards`, MB/s | datatrove's own steps | datatrove with our loop |")
    print("|---|---|---|---|---|")
    with bucket() as (direct, _, environ):
        for index in range(SHARDS):
            direct.pipe_file(f"bench/raw/{index:02}.jsonl", data)

        def rate(words):
            seconds, _ = timed(words, environ)
            assert len([key for key in direct.find("bench/out") if key.endswith(".jsonl")]) == SHARDS
            direct.rm([*direct.find("bench/out"), *direct.find("bench/logs")])
            return SHARDS * len(data) / seconds / 1e6

        for function, workers in (("filter", 1), ("filter", 2), ("parse", 1), ("parse", 2)):
            peer = [sys.executable, "peer.py", function, workers]
            ways = [[*on_workers(workers), "ours.py", function], [*peer, "own", SHARDS], [*peer, "loop", SHARDS]]
            ours, *peers = map(statistics.median, zip(*([*map(rate, ways)] for _ in range(ROUNDS)), strict=True))
            cells = " | ".join(f"{one:.1f} ({one / ours:.2f}x)" for one in peers)
            print(f"| {function} | {workers} | {ours:.1f} | {cells} |", flush=True)


RERUN = """
import shutil, sys, time, curator_cluster as cc
from distributed import Client
with Client():
    map_shards, began = cc.map_shards, time.perf_counter()
    result = map_shards(shutil.copyfile, sys.argv[1] + "in", sys.argv[1] + "out")
    print(time.perf_counter() - began, result.skipped)
"""
LISTING = """
import fsspec, time
began = time.perf_counter()
found = fsspec.filesystem("s3").find("bench/in", detail=True)
print(time.perf_counter() - began, len(found))
"""


def rerun(home):
    os.chdir(home)
    Path("rerun.py").write_text(RERUN), Path("listing.py").write_text(LISTING)
    with bucket() as (direct, port, environ):
        for start in range(0, OBJECTS, 1000):
            direct.pipe(
                {f"bench/in/{index:06}.txt": b"%d" % index for index in range(start, start + 1000)}, batch_size=16
            )
        no_delay = environ | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        first_run, _ = timed([*on_workers(2), "rerun.py", "s3://bench/"], no_delay)
        print(f"the first run, with no delay, took {first_run:.0f} s")

        def seconds(words):
            taken, count = timed(words, environ)[1].split()
            assert int(count) == OBJECTS
            return float(taken)

        ways = [[*on_workers(1), "rerun.py", "s3://bench/"], [sys.executable, "listing.py"]]
        ours, listing = map(statistics.median, zip(*([*map(seconds, ways)] for _ in range(ROUNDS)), strict=True))
        print(f"a rerun takes {ours:.1f} s, and one listing of its inputs {listing:.1f} s: {ours / listing:.2f}x")


if __name__ == "__main__":
    run_parts({"first": first, "rerun": rerun}, __doc__)
