"""What Slurm bills for a job that sizes itself, beside dask-jobqueue's `adapt`. It needs root and the testbed.

    python benchmarks/sizing.py [--only JOB] [--ways WAY ...] [--rounds 2]

Up to four nodes of two threads each. Tasks sleep, so that four nodes fit on one machine. The bill is `sacct`'s.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import environments
from support.harness import LoginSandbox, Testbed, until

NODES, THREADS = 4, 2
# Each step is (tasks, seconds of each), and begins when the one before has ended.
JOBS = {
    "tail": [(160, 2), (1, 60)],
    "fan-out": [(1, 20), (160, 2)],
    "alternating": [(64, 2), (1, 15)] * 3,
}
WORK = """
    import distributed
    def work(number, seconds):
        time.sleep(seconds)
        return number
    for step, (tasks, seconds) in enumerate({steps}):
        futures = client.map(work, range(tasks), seconds=seconds, pure=False)
        if not step:
            distributed.wait(futures, return_when="FIRST_COMPLETED")
            pathlib.Path("first").write_text(str(time.time()))
        assert client.gather(futures) == list(range(tasks))
        del futures
    pathlib.Path("finished").write_text(str(time.time()))
"""
ON_LOGIN_HOST = """
    from {package} import SLURMCluster
    cluster = SLURMCluster(
        cores={threads}, processes=1, memory="4GB", walltime="20", nanny={nanny}, worker_extra_args=["--no-dashboard"],
        scheduler_options=dict(dashboard=False, dashboard_address="127.0.0.1:0"),
    )
    cluster.adapt(maximum_jobs={nodes}, **{adapt})
    client = Client(cluster)
"""
SIZING = {"max_nodes": NODES, "release_idle": 0.1}
OURS = {"ours": (1, SIZING), "ours-from-four": (NODES, SIZING)}  # the first nodes, and settings
# In these the scheduler and the script run on the login host, which is not billed.
TUNED = {"minimum_jobs": 1, "interval": "100ms", "wait_count": 1}
ADAPTING = {
    "here": {"package": "curator_cluster", "nanny": True, "adapt": {}},
    "here-tuned": {"package": "curator_cluster", "nanny": True, "adapt": TUNED},
    "adapt": {"package": "dask_jobqueue", "nanny": True, "adapt": {}},
    "adapt-tuned": {"package": "dask_jobqueue", "nanny": False, "adapt": TUNED},
}


def least(steps):
    return sum(-(-tasks // THREADS) * seconds for tasks, seconds in steps)


def start(box, way, steps):
    work = WORK.format(steps=steps)
    if way in ADAPTING:
        cluster = ON_LOGIN_HOST.format(threads=THREADS, nodes=NODES, **ADAPTING[way])
        return box.start("python", box.script(cluster + work + "    cluster.close()\n"))
    nodes, settings = OURS[way]
    cluster = {"workers": 1, "threads": THREADS, **settings}
    script = box.script("\n    client = Client()" + work)
    return box.cli("submit", box.job_file(num_nodes=nodes, run=f"python {script}", cluster=cluster, slurm={"time": 20}))


def records(testbed):
    """Slurm starts a new one each time that a job shrinks."""
    fields = "--format=JobID,Submit,Start,State,ElapsedRaw,NNodes"
    lines = testbed("run", "sacct", "--allusers", "--allocations", "--duplicates", "--noheader", "--parsable2", fields)
    return [line.split("|") for line in lines.splitlines()]


def measure(testbed, way, steps):
    """Node-seconds, and seconds from the start of the first command to the first result and to the last."""
    box, earlier = LoginSandbox(testbed, environments.CACHE / "site/bin"), {one[0] for one in records(testbed)}
    try:
        began, finished = time.time(), box.dir / "finished"
        process = start(box, way, steps)
        deadline = began + 2 * least(steps)
        while not (finished.exists() or process.popen.poll()) and time.time() < deadline:
            time.sleep(1)  # looking more often would take the nodes' CPU
        assert finished.exists(), process.output
        process.exits(0)
        until(lambda: not testbed("run", "squeue", "--noheader"), "an empty queue")
        until(lambda: not any(one[3] in ("RUNNING", "PENDING") for one in records(testbed)), "Slurm's account")
        own = [one for one in records(testbed) if one[0] not in earlier]
        times = (float(path.read_text()) - began for path in (box.dir / "first", finished))
        return sum(int(one[4]) * int(one[5]) for one in own), *times
    finally:
        box.close(show_output=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=JOBS)
    parser.add_argument(
        "--ways", nargs="+", choices=[*OURS, *ADAPTING], help="by default all for the tail, and else the tuned ones"
    )
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    environments.build("site")
    testbed = Testbed(f"sizing{os.getpid()}")
    testbed.environ["TESTBED_ACCOUNTING"] = "1"
    print("| Job | Way | Node-seconds | Times the least | First | Last | All rounds |\n" + "|---" * 7 + "|")
    try:
        testbed("up", NODES)
        for name in [args.only] if args.only else JOBS:
            ways = args.ways or ([*OURS, *ADAPTING] if name == "tail" else ["ours", "here-tuned", "adapt-tuned"])
            rounds = [{way: measure(testbed, way, JOBS[name]) for way in ways} for _ in range(args.rounds)]
            for way in ways:
                billed, first, last = (statistics.median(one[way][index] for one in rounds) for index in range(3))
                each = ", ".join("{0} in {2:.1f}".format(*one[way]) for one in rounds)
                ratio = billed / least(JOBS[name])
                print(f"| {name} | {way} | {billed:.0f} | {ratio:.2f} | {first:.1f} | {last:.1f} | {each} |")
            sys.stdout.flush()
    finally:
        testbed("down")


if __name__ == "__main__":
    main()
