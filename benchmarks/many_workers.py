"""What thousands of workers cost one scheduler, ours and stock Dask's in the same run. Linux only.

    python benchmarks/many_workers.py [--sizes 1000,5000] [--rounds 3] [--launchers stock,ours]

The scheduler is real, and so is one worker. The others are the stand-ins of probe_many.py.
"""

import argparse
import json
import subprocess
import sys
import time

import psutil
from launchers import Cluster
from startup import medians, show

WATCHED = 30  # seconds, in which each worker sends a heartbeat
FORMATS = {
    "ready": "{:.1f} s",
    "CPU until then": "{:.1f} s",
    "idle CPU": "{:.1f}%",
    "memory": "{:.0f} MiB",
    "oldest status": "{:.1f} s",
    "dropped": "{:.0f}",
    "end": "{:.1f} s",
    "all memory": "{:.0f} MiB",
}


def age_of_status(cluster):
    """From the scheduler's sample to the end of the command that shows it."""
    (job,) = cluster.folder.glob("curator-jobs/*/")
    status = json.loads(subprocess.check_output([sys.executable, "-m", "curator_cluster", "status", "--json", job]))
    return time.time() - status["sampled"]


def measure(launcher, count):
    with Cluster(launcher, 1) as cluster:
        (scheduler,) = (one for one in cluster.processes() if one.name() == "dask-scheduler" or is_stock(one))
        cpu, memory = cluster.cpu_seconds([scheduler]), scheduler.memory_info().rss
        result = {
            "ready": cluster.ask(f"probe_many.stand_ins {count}"),
            "CPU until then": cluster.cpu_seconds([scheduler]) - cpu,
        }
        ages = []
        for _ in ("they open their second connection", "all is quiet"):
            cpu, began = cluster.cpu_seconds([scheduler]), time.monotonic()
            while time.monotonic() - began < WATCHED:
                if launcher != "stock":
                    ages.append(age_of_status(cluster))
                time.sleep(0.7)  # the period that is measured
        result["idle CPU"] = 100 * (cluster.cpu_seconds([scheduler]) - cpu) / (time.monotonic() - began)
        result["memory"] = (scheduler.memory_info().rss - memory) / 2**20
        result["all memory"] = sum(one.memory_info().rss for one in cluster.processes(script=True)) / 2**20
        if dropped := cluster.ask("probe_many.dropped"):
            print(f"{launcher} has dropped some of {count} stand-ins: {dropped}", flush=True)
        assert launcher == "stock" or not dropped
        result["dropped"] = sum(dropped.values())
        if ages:
            result |= {"oldest status": max(ages), "end": cluster.end()}
        return result


def is_stock(process: psutil.Process):
    return process.cmdline()[2:3] == ["scheduler"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=lambda typed: list(map(int, typed.split(","))), default=[1000, 5000])
    parser.add_argument("--launchers", type=lambda typed: typed.split(","), default=["stock", "ours"])
    args = parser.parse_args()
    for count in args.sizes:
        results = medians(args.rounds, args.launchers, lambda name, n=count: measure(name, n))
        show(f"{count} stand-ins", results, FORMATS, args.launchers[-1])


if __name__ == "__main__":
    main()
