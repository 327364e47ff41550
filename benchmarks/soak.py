"""Short two-node jobs on real Slurm, each with a random fault or change of size at a random moment.

    python benchmarks/soak.py [--jobs 200] [--seed 1] [--testbeds 4]

It needs root and the testbed. It counts hangs, wrong verdicts or results, leftovers and orphaned Slurm jobs, and
exits 1 unless all are 0. A fault may land in start-up, in the run, in the shutdown or after it, so each has a set of
true verdicts.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import environments
from support.harness import LoginSandbox, Testbed, until

SCRIPT = """
    client = Client()
    open("started", "w")
    hold()
    assert sum(client.gather(client.map(lambda n: time.sleep(0.05) or n, range(40)))) == 780
    open("finished", "w")
"""
# It holds every result to the end, so a node that leaves has some to hand over.
BUSY_SCRIPT = """
    from distributed import wait
    client, kept = Client(), []
    def task(number):
        print(end="x", file=open("runs", "a"))
        return time.sleep(0.5) or number
    open("started", "w")
    while not (kept and os.path.exists("release")):
        kept += client.map(task, range(len(kept), len(kept) + 6), pure=False)
        wait(kept)
    assert client.gather(kept) == list(range(len(kept)))
    print(end="x" * len(kept), file=open("finished", "w"))
"""
SILENCE, SHORT, LONG = 15, 6, 25  # seconds: the job's timeout, and faults well below and above it
FLAGS = ("--workers", 1, "--interface", "ib0", "--silence-timeout", SILENCE, "--start-timeout", 60)
FREED_WITHIN = 120  # seconds from the verdict
HANG = 240
FAILED, SUCCEEDED = ("failed", 125), ("succeeded", 0)


def on_node(box, rank):
    return box.processes(SLURM_NODEID=str(rank))


def entrypoint(index):
    return lambda box, rank: box.guard_and_node(SLURM_NODEID=str(rank))[index : index + 1]


def titled(title):
    return lambda box, rank: box.titled(title, SLURM_NODEID="0" if "scheduler" in title else str(rank))[:1]


def commands(box, _):
    return [process for process in on_node(box, 0) if process.words[0] == "python"]


def everyone(box, _):
    return [*on_node(box, 0), *on_node(box, 1)][::-1]


def send(victims, number):
    for victim in victims:
        with contextlib.suppress(psutil.Error):
            victim.send_signal(number)
    return victims


def signalling(whom, number):
    return lambda box, rank: send(whom(box, rank), number)


def cutting(*lengths):
    def cut(box, rank):
        for seconds in lengths:
            box.testbed("run", "ip", "link", "set", f"n{rank + 1}-ib0", "down")
            time.sleep(seconds)
            box.testbed("run", "ip", "link", "set", f"n{rank + 1}-ib0", "up")
            time.sleep(2)
        return True

    return cut


def freezing(seconds):
    def freeze(box, rank):
        frozen = send(on_node(box, rank), signal.SIGSTOP)
        if seconds:
            time.sleep(seconds)
            send(frozen, signal.SIGCONT)
        return frozen

    return freeze


# name: (what it does, true verdicts beside success)
SIGNALS = {
    "kill the command": (signalling(commands, signal.SIGKILL), {("failed", 137)}),
    "kill the scheduler": (signalling(titled("dask-scheduler"), signal.SIGKILL), {FAILED}),
    "kill a pool": (signalling(titled("dask-pool"), signal.SIGKILL), {FAILED}),
    "kill a fork server": (signalling(titled("dask-forks"), signal.SIGKILL), {FAILED}),
    "kill a worker": (signalling(titled("dask-worker"), signal.SIGKILL), {FAILED}),
    "kill a guard": (signalling(entrypoint(0), signal.SIGKILL), {FAILED}),
    "kill an agent": (signalling(entrypoint(1), signal.SIGKILL), {FAILED}),
    "SIGTERM to a guard": (signalling(entrypoint(0), signal.SIGTERM), {("interrupted", 143)}),
    "SIGINT to a guard": (signalling(entrypoint(0), signal.SIGINT), {("interrupted", 130)}),
    "SIGTERM to everyone": (signalling(everyone, signal.SIGTERM), {("interrupted", 143)}),
}
OUTAGES = {
    "a short cut": (cutting(SHORT), set()),
    "a long cut": (cutting(LONG), {FAILED}),
    "flaps": (cutting(4, 4, 4, 4), set()),
    "a short freeze": (freezing(SHORT), set()),
    "a long freeze": (freezing(LONG), {FAILED}),
}
FOR_GOOD = "a freeze for good"


def scale(nodes):
    return lambda box: box.cli("scale", "--nodes", nodes).exits(0)


def joiner(box):
    return until(lambda: box.processes(SLURMD_NODENAME="n3"), "the joiner")


def cancel_joiner(box):
    box.start("scancel", joiner(box)[0].environ()["SLURM_JOB_ID"]).exits(0)


def kill_rank_0(box):
    send(box.guard_and_node(SLURMD_NODENAME="n1")[1:], signal.SIGKILL)


# name: (its steps, each followed by a random pause; true verdicts beside success; whether a task may run twice)
RESIZES = {
    "a join": ([scale(3)], set(), False),
    "more nodes than there are": ([scale(5)], set(), False),
    "a release": ([scale(1)], set(), False),
    "a join, then two releases": ([scale(3), scale(1)], set(), False),
    "a release, then two joins": ([scale(1), scale(3)], set(), False),
    "a cancelled joiner": ([scale(3), joiner, cancel_joiner], set(), True),
    "a killed joiner": (
        [scale(3), joiner, lambda box: send(box.guard_and_node(SLURMD_NODENAME="n3")[:1], signal.SIGKILL)],
        set(),
        True,
    ),
    "a joiner that is cut off": ([scale(3), joiner, lambda box: cutting(LONG)(box, 2)], set(), True),
    "a joiner that freezes for good": ([scale(3), joiner, lambda box: send(joiner(box), signal.SIGSTOP)], set(), True),
    "rank 0 is killed while nodes are queued": ([scale(5), kill_rank_0], {FAILED}, True),
}
FAULTS = {**SIGNALS, **OUTAGES, FOR_GOOD: (freezing(None), {FAILED}), **RESIZES}
WEIGHTS = [*[1] * len(SIGNALS), *[2] * len(OUTAGES), 1, *[2] * len(RESIZES)]
CHANGES = Counter()


def resize_one(testbed, fault, by_submit, delay, _):
    """Under a bare srun rank 0 calls Slurm itself; under `submit` the batch script does."""
    box, (steps, allowed, may_run_twice) = LoginSandbox(testbed, environments.CACHE / "site/bin"), RESIZES[fault]
    try:
        if by_submit:
            cluster = {flag[2:]: value for flag, value in zip(FLAGS[::2], FLAGS[1::2], strict=True)}
            run = f"python {box.script(BUSY_SCRIPT)}"
            content = box.job_file(num_nodes=2, run=run, cluster=cluster, slurm={"nodelist": "n1,n2"})
            job = box.cli("submit", content, "--wait")
        else:
            job = box.run(BUSY_SCRIPT, *FLAGS, launcher=["srun", "--nodelist=n1,n2", "-N2", "--exclusive"])
        until((box.dir / "started").exists, "the command")
        pauses = random.Random(delay)
        for step in steps:
            step(box)
            time.sleep(pauses.uniform(0, 3 * delay))
        box.release()
        verdict, wrong = judge(box, job, allowed, must_agree=not allowed)
        state, sizes = box.state(), {path.name: path.stat().st_size for path in box.dir.iterdir()}
        if not (may_run_twice or wrong) and sizes["runs"] != sizes["finished"]:
            wrong.append(("wrong verdict", f"{sizes['runs']} runs of {sizes['finished']} tasks\n{job.output}"))
        joined = sum(node["rank"] > 1 for node in [*state["nodes"], *state["left"]])
        CHANGES.update(joined=joined, left=len(state["left"]), lost=len(state["lost"]))
        return verdict, [(kind, story + box.logs()[-6000:]) for kind, story in wrong]
    except AssertionError as error:
        return "none", [("wrong verdict", f"{error}\n{box.logs()[-6000:]}")]
    finally:
        box.close(show_output=False)


def run_one(testbed, fault, rank, delay, may_lose_a_node):
    """Returns the verdict, and what was wrong."""
    box = LoginSandbox(testbed, environments.CACHE / "site/bin")
    try:
        flags = [*FLAGS, "--min-nodes", 1] if may_lose_a_node else FLAGS
        job = box.run(SCRIPT, *flags, launcher=["srun", "-N2"])
        until(lambda: len(list(box.tmp.glob("curator-*"))) == 2, "both entrypoints")  # Python itself has started
        began = time.monotonic()
        if fault == FOR_GOOD:  # in the run: nobody is left to notice a node that freezes in its last moment
            until((box.dir / "started").exists, "the command")
        else:
            box.release()
            time.sleep(delay)  # the random moment
        if fault is None:
            job.exits(0)
            return time.monotonic() - began, []
        inject, allowed = FAULTS[fault]
        is_survivable = may_lose_a_node and (rank == 1 or "cut" in fault)
        has_landed = inject(box, rank)
        box.release()
        return judge(box, job, allowed if has_landed and not is_survivable else set(), fault in OUTAGES)
    finally:
        box.close(show_output=False)


def judge(box, job, allowed, must_agree):
    try:
        until(lambda: job.popen.poll() is not None and not box.processes(), patience=HANG)
    except AssertionError:
        return "none", [("hang" if box.guard_and_node() else "leftover", job.output)]
    wrong = []
    try:
        until(lambda: not box.testbed("run", "squeue", "--noheader"), patience=FREED_WITHIN)
    except AssertionError:
        wrong.append(("orphan", box.testbed("run", "squeue") + job.output))
    marker = box.marker() if (box.job / "logs/done.txt").exists() else {}
    verdict = (marker.get("state"), marker.get("exit_code"))
    true = allowed | ({SUCCEEDED} if (box.dir / "finished").exists() else set())
    # srun reports the highest code, and an entrypoint that we hit may have its own.
    codes = {verdict[1]} if must_agree else {verdict[1], 125, 137}
    if verdict not in true or job.code not in codes:
        wrong.append(("wrong verdict", f"{marker} with code {job.code}\n{job.output}"))
    if marker and time.time() - marker["finished"] > FREED_WITHIN:
        wrong.append(("hang", f"the allocation outlived the verdict by {time.time() - marker['finished']:.0f} s"))
    try:
        box.assert_clean()
        assert not list(box.dir.rglob("key.pem")), "a key"
    except AssertionError as error:
        wrong.append(("leftover", f"{error} {list(box.tmp.iterdir())}\n{job.output}"))
    return verdict[0], wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--testbeds", type=int, default=4, help="side by side; most of a job is waiting")
    parser.add_argument("--only", nargs="+", choices=FAULTS, help="these kinds of fault, in turn")
    args = parser.parse_args()
    environments.build("site")
    generator, verdicts, wrongs = random.Random(args.seed), Counter(), Counter()
    testbeds, idle = [Testbed(f"soak{os.getpid()}x{index}") for index in range(args.testbeds)], SimpleQueue()

    def on_a_testbed(case):
        testbed = idle.get()
        try:
            result = (resize_one if case[0] in RESIZES else run_one)(testbed, *case)
            if result[1]:
                testbed("up", 3)
            until(lambda: not testbed("run", "squeue", "--noheader"), "an empty queue")
            return result
        finally:
            idle.put(testbed)

    try:
        for testbed in testbeds:
            testbed("up", 3)
            idle.put(testbed)
        with ThreadPoolExecutor(args.testbeds) as pool:
            length = min(seconds for seconds, _ in pool.map(on_a_testbed, [(None, 0, 0, False)] * args.testbeds))
            print(f"with all testbeds busy, a job with no fault takes {length:.1f} s", flush=True)
            cases = []
            faults = generator.choices(list(FAULTS), WEIGHTS, k=args.jobs)
            if args.only:
                faults = [args.only[index % len(args.only)] for index in range(args.jobs)]
            for fault in faults:
                may_lose_a_node = fault not in SIGNALS | RESIZES and generator.random() < 0.5
                cases.append((fault, generator.randrange(2), generator.uniform(0, length * 0.6), may_lose_a_node))
            for index, (case, (verdict, wrong)) in enumerate(zip(cases, pool.map(on_a_testbed, cases), strict=True)):
                verdicts[verdict] += 1
                print(f"job {index}: {case[0]}, rank {case[1]}, at {case[2]:.1f} s, --min-nodes {case[3]}: {verdict}")
                for kind, story in wrong:
                    wrongs[kind] += 1
                    print(f"{kind.upper()}: {story}")
                sys.stdout.flush()
    finally:
        for testbed in testbeds:
            testbed("down")
    print(
        f"{args.jobs} jobs: {dict(verdicts)}; {sum(fault in RESIZES for fault in faults)} changed size: {dict(CHANGES)}"
    )
    print(", ".join(f"{wrongs[kind]} {kind}s" for kind in ("hang", "wrong verdict", "leftover", "orphan")))
    sys.exit(any(wrongs.values()))


if __name__ == "__main__":
    main()
