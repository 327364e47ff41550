"""`map_shards` and `cc.stage`, each beside its peer in the same run.

    python benchmarks/pipelines.py [--only rate|size|kill|stage]

`kill` needs datatrove: pip install datatrove. Each part starts jobs, which run this file again as their script.
"""

import argparse
import collections
import json
import os
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RATE_SHARDS, RATE_PAIRS = 5000, 5
SIZES, RERUNS = (10_000, 100_000, 1_000_000), 3
KILL_SHARDS, KILL_SECONDS, KILL_AFTER = 60, 0.25, (12, 29, 46)
STAGE_WORKERS, STAGE_ROUNDS = (2, 32), 5
PATIENCE = 3600


def job(*words, workers=2):
    run = [sys.executable, "-m", "curator_cluster", "run", "--workers", str(workers), "--"]
    return [*run, sys.executable, os.path.abspath(__file__), "--inside", *map(str, words)]


def result_of(words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def make_inputs(count):
    shutil.rmtree("in", ignore_errors=True), shutil.rmtree("out", ignore_errors=True)
    Path("in").mkdir()
    for index in range(count):
        Path(f"in/{index:06}.jsonl").write_text('{"text": "x"}\n')


def copy(source, target):
    target.write_bytes(source.read_bytes())


# Trivial shards a second


def rate():
    make_inputs(RATE_SHARDS)
    pairs = result_of(job("rate"))
    print("| | Shards a second |\n|---|---|")
    for name in pairs[0]:
        ratio = statistics.median(pair[name] / pair["map_shards"] for pair in pairs)
        print(f"| {name} | {statistics.median(pair[name] for pair in pairs):,.0f} ({ratio:.2f}) |")


def rate_inside(client):
    import curator_cluster as cc

    sources = sorted(Path("in").absolute().iterdir())
    targets = [Path("out", source.name).absolute() for source in sources]
    ways = {
        "map_shards": lambda: cc.map_shards(copy, "in", "out"),
        "client.map, the same function": lambda: client.gather(client.map(copy, sources, targets, pure=False)),
        "client.map, a function that does nothing": lambda: client.gather(client.map(id, targets, pure=False)),
    }

    def timed(way):
        shutil.rmtree("out", ignore_errors=True), Path("out").mkdir()
        while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            time.sleep(0.05)
        began = time.perf_counter()
        way()
        return len(sources) / (time.perf_counter() - began)

    return [{name: timed(way) for name, way in ways.items()} for _ in range(RATE_PAIRS)]


# Growth with the count


def size():
    print("| Shards | First run | Rerun | Memory of the script in each | Of the scheduler |\n|---|---|---|---|---|")
    for count in SIZES:
        make_inputs(count)
        first = result_of(job("size"))
        os.sync()  # or the reruns would share the machine with the kernel's writing
        reruns = [result_of(job("size")) for _ in range(RERUNS)]
        assert [run["done"] for run in (first, *reruns)] == [count, *[0] * RERUNS]
        again = {key: statistics.median(run[key] for run in reruns) for key in first}
        print(f"{count:,}:", *(f"{run['seconds']:.2f}" for run in reruns), file=sys.stderr)
        memory = f"{first['script']:.0f} MiB, {again['script']:.0f} MiB | {first['scheduler']:.0f} MiB"
        print(f"| {count:,} | {first['seconds']:.1f} s | {again['seconds']:.2f} s | {memory} |")


def size_inside(client):
    from curator_cluster import map_shards

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    script, scheduler, began = peak(), client.run_on_scheduler(peak), time.perf_counter()
    done, seconds = map_shards(copy, "in", "out").done, time.perf_counter() - began
    grown = {"script": peak() - script, "scheduler": client.run_on_scheduler(peak) - scheduler}
    return {"done": done, "seconds": seconds, **grown}


# Work redone after a kill


def work_on(name):
    with open("starts", "a") as log:
        log.write(f"{name}\n")
    time.sleep(KILL_SECONDS)


def kill_inside(_):
    import curator_cluster as cc

    cc.map_shards(lambda source, target: (work_on(source.name), copy(source, target)), "in", "out")


def in_datatrove(tasks):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    def slow(documents, rank, world_size):
        for document in documents:
            work_on(Path(document.metadata["file_path"]).name)
            yield document

    steps = [JsonlReader("in"), slow, JsonlWriter("out", compression=None)]
    LocalPipelineExecutor(steps, tasks=tasks, workers=2, logging_dir="out/_logs").run()


def kill():
    def starts():
        return Path("starts").read_text().split()

    peer = [sys.executable, os.path.abspath(__file__), "--datatrove"]
    ways = {"map_shards": job("kill"), **{f"datatrove, {n} tasks": [*peer, str(n)] for n in (KILL_SHARDS, 8, 2)}}
    print("| | Shards done again, over three kills | Outputs that were cut |\n|---|---|---|")
    for name, words in ways.items():
        redone = cut = 0
        for after in KILL_AFTER:
            make_inputs(KILL_SHARDS), Path("starts").write_text("")
            run = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            deadline = time.monotonic() + PATIENCE
            while len(starts()) < after:
                assert run.poll() is None and time.monotonic() < deadline, f"{name} did not get that far"
                time.sleep(0.01)
            family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
            family = [one for one in family if "resource_tracker" not in " ".join(one.cmdline())]  # it frees semaphores
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in family:
                    process.send_signal(number)
            run.wait()
            left = {path: path.read_bytes() for path in Path("out").glob("[!._]*")}
            subprocess.run(words, capture_output=True, check=True, timeout=PATIENCE)
            counted = collections.Counter(starts())
            assert len(counted) == KILL_SHARDS
            redone += counted.total() - KILL_SHARDS
            cut += sum(content != path.read_bytes() for path, content in left.items())
        print(f"| {name} | {redone} | {cut} |")


# A change of workers


def stage():
    print("| Workers | `cc.stage` | With other imports | The first start |\n|---|---|---|---|")
    for workers in STAGE_WORKERS:
        starts, changes, imports = [], [], []
        for _ in range(STAGE_ROUNDS):
            began = time.time()
            times = result_of(job("stage", workers=workers))
            starts.append(times["started"] - began), changes.append(times["change"])
            imports.append(times["imports"])
        start, change = statistics.median(starts), statistics.median(changes)
        slower = [f"{seconds:.2f} s ({seconds / change:.1f})" for seconds in (statistics.median(imports), start)]
        print(f"| {workers} | {change:.2f} s | {' | '.join(slower)} |")


def stage_inside(client):
    import curator_cluster as cc

    (state,) = Path(os.environ["CURATOR_CLUSTER_JOB"]).glob("state.json")
    started = {what: at for at, what in json.loads(state.read_text())["timeline"]}["all workers are ready"]
    began = time.perf_counter()
    cc.stage("next", threads=2)
    changed = time.perf_counter()
    cc.stage("last", threads=2, warm_imports="json")
    return {"started": started, "change": changed - began, "imports": time.perf_counter() - changed}


def main():
    parts = {"rate": rate, "size": size, "kill": kill, "stage": stage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--inside", choices=parts, help=argparse.SUPPRESS)
    parser.add_argument("--datatrove", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.datatrove:
        in_datatrove(arguments.datatrove)
    elif arguments.inside:
        from distributed import Client

        print(json.dumps(globals()[f"{arguments.inside}_inside"](Client())))
    else:
        for part in [arguments.only] if arguments.only else parts:
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                os.environ["TMPDIR"] = folder  # a job that is killed whole cannot remove its scratch
                parts[part]()
                print(flush=True)


if __name__ == "__main__":
    main()
