"""Short two-node jobs on loopback, each with one random fault at a random moment.

    python benchmarks/soak.py [--jobs 200] [--seed 1]

Counts hangs, wrong verdicts and leftovers, and exits 1 unless all three are 0. A fault may land in
start-up, in the run, in the shutdown or after it, so each has a set of true verdicts.
"""

import argparse
import contextlib
import json
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from harness import Sandbox, until

SCRIPT = """
    client = Client()
    assert sum(client.gather(client.map(lambda n: time.sleep(0.02) or n, range(40)))) == 780
    open("finished", "w")
"""
FAILED, SUCCEEDED = ("failed", 125), ("succeeded", 0)


def entrypoint(box, rank, index):
    return box.guard_and_node(RANK_FOR_TEST=str(rank))[index : index + 1]


def titled(title):
    return lambda box, rank: box.titled(title, RANK_FOR_TEST="0" if "scheduler" in title else str(rank))[:1]


def commands(box, _):
    return [process for process in box.processes() if process.words[0] == "python"]


def everyone(box, _):
    return box.processes()[::-1]


# name: (whom, the signal, true verdicts beside success)
FAULTS = {
    "kill the command": (commands, signal.SIGKILL, {("failed", 137)}),
    "kill the scheduler": (titled("dask-scheduler"), signal.SIGKILL, {FAILED}),
    "kill a pool": (titled("dask-pool"), signal.SIGKILL, {FAILED}),
    "kill a fork server": (titled("dask-forks"), signal.SIGKILL, {FAILED}),
    "kill a worker": (titled("dask-worker"), signal.SIGKILL, {FAILED}),
    "kill a guard": (lambda box, rank: entrypoint(box, rank, 0), signal.SIGKILL, {FAILED}),
    "kill a supervisor": (lambda box, rank: entrypoint(box, rank, 1), signal.SIGKILL, {FAILED}),
    "SIGTERM to a guard": (lambda box, rank: entrypoint(box, rank, 0), signal.SIGTERM, {("interrupted", 143)}),
    "SIGINT to a guard": (lambda box, rank: entrypoint(box, rank, 0), signal.SIGINT, {("interrupted", 130)}),
    "SIGTERM to everyone": (everyone, signal.SIGTERM, {("interrupted", 143)}),
}


def run_one(fault, rank, delay):
    """Returns the verdict, and what was wrong."""
    box = Sandbox()
    try:
        nodes = []
        for own in (0, 1):
            place = json.dumps({"platform": "local", "job_id": "j", "attempt": "a", "rank": own, "size": 2})
            environ = {"CURATOR_CLUSTER_PLACEMENT": place, "RANK_FOR_TEST": own}
            nodes.append(box.run(SCRIPT, "--workers", 1, "--start-timeout", 20, env=environ))
        until(lambda: len(list(box.tmp.glob("curator-*"))) == 2, "both entrypoints")  # Python itself has started
        time.sleep(delay)  # the random moment
        if fault is None:
            began = time.monotonic()
            return [node.code for node in nodes] and time.monotonic() - began, []
        whom, number, allowed = FAULTS[fault]
        victims = []
        with contextlib.suppress(psutil.Error, IndexError):
            victims = whom(box, rank)
        for victim in victims:
            with contextlib.suppress(psutil.Error):
                victim.send_signal(number)
        return judge(box, nodes, allowed if victims else set())
    finally:
        with contextlib.redirect_stdout(None):
            box.close()


def judge(box, nodes, allowed):
    def told():
        return "".join(node.output for node in nodes)

    try:
        until(lambda: not box.processes(), patience=60)
    except AssertionError:
        return "none", [("hang" if box.guard_and_node() else "leftover", told())]
    wrong = []
    marker = box.marker() if (box.dir / "curator-jobs/j/logs/done.txt").exists() else {}
    verdict = (marker.get("state"), marker.get("exit_code"))
    true = allowed | ({SUCCEEDED} if (box.dir / "finished").exists() else set())
    codes_agree = nodes[0].code in (verdict[1], -signal.SIGKILL) and (
        verdict != SUCCEEDED or nodes[1].code in (0, -9, 125)
    )
    if verdict not in true or not codes_agree:
        wrong.append(("wrong verdict", f"{marker} with codes {[node.code for node in nodes]}\n{told()}"))
    try:
        box.assert_clean()
        assert not list(box.dir.rglob("key.pem")), "a key"
    except AssertionError as error:
        wrong.append(("leftover", f"{error} {list(box.tmp.iterdir())}"))
    return verdict[0], wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    generator, verdicts, wrongs = random.Random(args.seed), Counter(), Counter()
    semaphores = set(Path("/dev/shm").glob("sem.mp*"))
    length, _ = run_one(None, 0, 0)
    print(f"a job with no fault takes {length:.1f} s", flush=True)
    for index in range(args.jobs):
        fault, rank, delay = generator.choice(list(FAULTS)), generator.randrange(2), generator.uniform(0, length)
        verdict, wrong = run_one(fault, rank, delay)
        verdicts[verdict] += 1
        for kind, story in wrong:
            wrongs[kind] += 1
            print(f"job {index}: {fault} (rank {rank}) after {delay:.2f} s: {kind}: {story}", flush=True)
    wrongs["leftover"] += len(set(Path("/dev/shm").glob("sem.mp*")) - semaphores)
    print(f"{args.jobs} jobs: {dict(verdicts)}")
    print(f"{wrongs['hang']} hangs, {wrongs['wrong verdict']} wrong verdicts, {wrongs['leftover']} leftovers")
    sys.exit(any(wrongs.values()))


if __name__ == "__main__":
    main()
