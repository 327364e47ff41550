"""Start-up time, memory and running costs, against peers in the same run. Linux only.

    python benchmarks/startup.py [--rounds 3] [--only sizes,slurm] [--sizes 2,32] [--plot docs/startup.png]

The slurm part needs root and the testbed, and the files part needs strace. docs/benchmarks.md has the method.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launchers import HERE, Cluster

from curator_cluster import text

LAUNCHERS = ("stock", "forkserver", "ours", "floor")


def medians(rounds, names, measure):
    """Launchers take turns within each round, so that a slow minute hits them alike."""
    runs = [{name: measure(name) for name in names} for _ in range(rounds)]
    return {name: {key: statistics.median(run[name][key] for run in runs) for key in runs[0][name]} for name in names}


def show(title, results, formats, versus=None):
    """`versus` adds each row's ratio to that one."""
    rows = [["", *formats]]
    for name, result in results.items():
        rows.append([name])
        for key, form in formats.items():
            base = results[versus].get(key) if versus and name != versus else None
            ratio = f" ({result[key] / base:.2f}x)" if base and key in result else ""
            rows[-1].append(form.format(result[key]) + ratio if key in result else "")
    print(f"\n{title}\n{text.table(rows)}", flush=True)


def sizes(args):
    def measure(launcher, workers):
        with Cluster(launcher, workers) as cluster:
            result = {"ready": cluster.seconds, "CPU": cluster.cpu_seconds(), "PSS": cluster.memory() / 2**20}
            if launcher == "ours":
                # These three do their share one worker after another, however many cores there are.
                parts = {"pool CPU": "dask-pool", "fork server CPU": "dask-forks", "scheduler CPU": "dask-scheduler"}
                for key, title in parts.items():
                    result[key] = cluster.cpu_seconds([p for p in cluster.processes() if p.name() == title])
                result["end"] = cluster.end()
            return result

    results = {}
    formats = {"ready": "{:.2f} s", "CPU": "{:.1f} s", "PSS": "{:.0f} MiB"}
    formats |= dict.fromkeys(("end", "pool CPU", "fork server CPU", "scheduler CPU"), "{:.2f} s")
    for workers in args.sizes:
        results[workers] = medians(args.rounds, args.launchers, lambda name, n=workers: measure(name, n))
        show(f"{workers} workers", results[workers], formats, "ours")
    plot(results, args.plot)


def release(args):
    """Against the last release, each installed from a wheel with the same extras."""
    from support import environments

    bins = {"last release": environments.released(), "now": environments.build("site")}

    def measure(name, workers):
        with Cluster("ours", workers, bin_dir=bins[name]) as cluster:
            return {"ready": cluster.seconds, "PSS": cluster.memory() / 2**20, "end": cluster.end()}

    formats = {"ready": "{:.2f} s", "PSS": "{:.0f} MiB", "end": "{:.2f} s"}
    for workers in args.sizes[:2]:
        results = medians(3 * args.rounds, list(bins), lambda name, n=workers: measure(name, n))
        show(f"{workers} workers", results, formats, "last release")


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 1.1 * len(results)), layout="constrained")
    colors = {"stock": "#999999", "forkserver": "#56b4e9", "ours": "#d55e00", "floor": "#444444"}
    panels = (("ready", "Seconds until every worker has dask.dataframe", 1), ("PSS", "Memory (PSS), GiB", 1024))
    for axes, (key, title, scale) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        for offset, name in enumerate(next(iter(results.values()))):
            places = [row + 0.2 * offset - 0.3 for row in range(len(results))]
            bars = axes.barh(
                places, [r[name][key] / scale for r in results.values()], 0.19, label=name, color=colors[name]
            )
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set(title=title, yticks=range(len(results)), yticklabels=[f"{n} workers" for n in results])
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def slurm(args):
    if os.getuid() or not shutil.which("srun"):
        print("\nslurm: skipped, as it needs root and `tests/testbed/testbed install`")
        return
    from support import environments
    from support.harness import Testbed

    os.environ["TESTBED_NAME"] = f"bench{os.getpid()}"
    bed, site = Testbed(os.environ["TESTBED_NAME"]), environments.build("site")
    bed("up", 2)

    def measure(launcher, workers):
        with Cluster(launcher, workers, [bed.program, "user"], site) as cluster:
            result = {"ready": cluster.seconds, "CPU": cluster.cpu_seconds()}
            cluster.end()
            return result

    try:
        for workers in (2, 4):  # 4 is one for each CPU, on two cores
            results = medians(
                3 * args.rounds, ("SLURMRunner", "ours on Slurm"), lambda name, n=workers: measure(name, n)
            )
            show(
                f"{workers} workers on 2 Slurm nodes",
                results,
                {"ready": "{:.2f} s", "CPU": "{:.1f} s"},
                "ours on Slurm",
            )
    finally:
        bed("down")


def files(args):
    if not shutil.which("strace"):
        print("\nfiles: skipped, as it needs strace")
        return

    def calls(launcher, workers):
        with tempfile.NamedTemporaryFile() as trace:
            strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=%file", "-o", trace.name]
            with Cluster(launcher, workers, strace):
                homes = (sys.prefix, sys.base_prefix + "/lib/python", str(HERE.parent / "curator_cluster"))
                return sum(any(home in line for home in homes) for line in Path(trace.name).read_text().splitlines())

    results = {name: {"calls": (calls(name, 6) - calls(name, 2)) / 4} for name in ("stock", "ours")}
    show("File-system calls into the Python installation, for each further worker", results, {"calls": "{:.0f}"})


def idle(args):
    def measure(launcher):
        with Cluster(launcher, 2) as cluster:
            watched = [p for p in cluster.processes() if "scheduler" not in (*p.cmdline(), p.name().split("-")[-1])]
            before, began = cluster.cpu_seconds(watched), time.perf_counter()
            time.sleep(5)  # the period that is measured
            return {"of a core": 100 * (cluster.cpu_seconds(watched) - before) / (time.perf_counter() - began) / 2}

    results = medians(args.rounds, ("stock", "ours"), measure)
    show("Idle CPU for each of 2 workers, with its share of the rest", results, {"of a core": "{:.2f}%"}, "stock")


def work(args):
    def measure(launcher):
        with Cluster(launcher, 2) as cluster:
            return {request: cluster.ask(request) for request in ("tasks", "shuffle")}

    results = medians(args.rounds + 2, ("stock", "ours, TCP", "ours"), measure)
    show("Work on 2 workers", results, {"tasks": "{:.0f}/s", "shuffle": "{:.2f} s"}, "stock")


def control(args):
    def measure(nodes):
        result = json.loads(subprocess.check_output([sys.executable, HERE / "control_channel.py", str(nodes)]))
        each = {"time a node": 1000 * result["seconds"] / nodes, "memory a node": result["memory"] / 1024 / nodes}
        return {"time": result["seconds"], **each}

    formats = {"time": "{:.2f} s", "time a node": "{:.2f} ms", "memory a node": "{:.0f} KiB"}
    show("Nodes on the control channel", medians(args.rounds, (50, 150, 500), measure), formats, 50)


def main():
    parts = {part.__name__: part for part in (sizes, release, slurm, files, idle, work, control)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=lambda typed: typed.split(","), default=list(parts), help=",".join(parts))
    parser.add_argument("--sizes", type=lambda typed: list(map(int, typed.split(","))), default=[2, 32, 128])
    parser.add_argument("--launchers", type=lambda typed: typed.split(","), default=LAUNCHERS)
    parser.add_argument("--plot", default="startup.png")
    args = parser.parse_args()
    with Cluster("ours", 1), Cluster("stock", 1):  # warms the page cache and the bytecode for all
        pass
    for name in args.only:
        parts[name](args)


if __name__ == "__main__":
    main()
