"""Ray on two Slurm nodes, by us, by NeMo Curator's SlurmRayClient and by `ray symmetric-run`.

    python benchmarks/ray_launchers.py [--only start,faults,tls] [--rounds 3]

It needs root. Ray runs only on the testbed, which has no route out. docs/benchmarks.md has the method.
"""

import argparse
import contextlib
import functools
import re
import subprocess
import time

from startup import medians, show

OURS, CLIENT, SYMMETRIC = "ours", "SlurmRayClient", "symmetric-run"
GIVE_UP = 150  # seconds
SCRIPT = """
    import contextlib, os, sys, time, ray
    from nemo_curator.core.client import SlurmRayClient
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    @ray.remote
    class Worker:
        def host(self):
            return os.uname()[1]
        def work(self):
            time.sleep(3600)

    with SlurmRayClient(ray_temp_dir="/scratch/ray") if sys.argv[1] == "SlurmRayClient" else contextlib.nullcontext():
        ray.init()
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
        workers = [Worker.options(scheduling_strategy=place).remote() for place in places]
        assert sorted(ray.get([worker.host.remote() for worker in workers])) == ["n1", "n2"]
        print("first task at", time.time(), flush=True)
        if sys.argv[2] == "work":
            ray.get(ray.wait([worker.work.remote() for worker in workers])[0])
        sys.exit(int(sys.argv[2]))
"""


@contextlib.contextmanager
def site(testbed):
    """Each run gets new hosts, so that what one launcher leaves cannot trouble the next."""
    from support import environments, harness  # `startup` has put the tests on the path

    testbed("up", 2)
    box = harness.LoginSandbox(testbed, environments.build("curator"))
    try:
        yield box
    finally:
        testbed("down")
        box.close(show_output=False)


def launch(box, launcher, ending):
    """The peers get a token and a shared folder, without which they do not start, and make no call to a cloud."""
    box.write("ray_bootstrap_config.yaml", "provider: {type: local}")
    of_peers = {
        "HOME": box.dir,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "0" * 64,
        "RAY_PORT_BROADCAST_DIR": box.dir,
    }
    of_peers |= {"RAY_USAGE_STATS_ENABLED": 0, "RAY_USAGE_STATS_REPORT_URL": "off", "RAY_TMPDIR": "/scratch"}
    before = {
        OURS: "curator-cluster run --engine ray --",
        f"{OURS}, no TLS": "curator-cluster run --engine ray --protocol tcp --",
        CLIENT: "",
        SYMMETRIC: "ray symmetric-run --address n1:6379 --min-nodes 2 --",
    }[launcher]
    script = box.write("probe.py", SCRIPT)
    words = ["srun", "-N2", "-c2", *before.split(), "python", script, launcher, ending]
    return box.start(*words, env={} if OURS in launcher else of_peers)


def first_task(job):
    job.says("first task at")
    return float(re.search(r"first task at (\S+)", job.stdout)[1])


def aftermath(box, job, since):
    """Seconds until srun exits, its code, and the processes that are left 10 s later."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.popen.wait(GIVE_UP)
    seconds, deadline = time.time() - since, time.time() + 10
    while (left := box.testbed("leftovers").splitlines()) and time.time() < deadline:
        time.sleep(0.5)
    return seconds, job.popen.returncode, len(left)


def start_and_end(testbed, launcher):
    with site(testbed) as box:
        began, job = time.time(), launch(box, launcher, 0)
        first = first_task(job)
        seconds, code, left = aftermath(box, job, first)
        return {"first task": first - began, "end": seconds, "code": code, "left": left}


def on_host(box, host):
    """The processes of Slurm's step on that host, by their ids."""
    (daemon,) = box.processes(SLURMD_NODENAME=host)[:1]
    stepd = next(parent for parent in daemon.parents() if parent.name() == "slurmstepd")
    return list({*stepd.children(recursive=True), *box.processes(SLURMD_NODENAME=host)})


def kill(processes):
    from support import harness

    harness.kill_at_once(processes)


FAULTS = {
    "the script exits with 3": lambda box: None,
    "the head is killed": lambda box: kill(box.titled("gcs_server")),
    "a raylet is killed": lambda box: kill(box.titled("raylet", SLURMD_NODENAME="n2")),
    "a node's processes are killed": lambda box: kill(on_host(box, "n2")),
    "a node's launcher is killed": lambda box: kill(box.processes(SLURMD_NODENAME="n2")[:1]),
    "a cable is cut": lambda box: box.testbed("cut", "n2"),
    "scancel": lambda box: box.start("scancel", "--me").exits(0),
}


def fault(testbed, launcher, name):
    with site(testbed) as box:
        job = launch(box, launcher, 3 if "exits" in name else "work")
        first_task(job)
        began = time.time()
        FAULTS[name](box)
        seconds, code, left = aftermath(box, job, began)
        verdict = f": {box.marker()['reason']}" if launcher == OURS else ""
        return (
            f"still running after {GIVE_UP} s"
            if code is None
            else f"{seconds:.1f} s, code {code}, {left} left{verdict}"
        )


def pipeline(testbed, executor, protocol):
    with site(testbed) as box:
        box.copy("examples")
        box.start(
            "python",
            "-c",
            "import sys; sys.path[:0] = ['examples']; import corpus, pathlib\n"
            "for n in range(200): corpus.generate(n, pathlib.Path('in'))",
        ).exits(0)
        run = f"srun -N2 -c2 curator-cluster run --engine ray --workers 3 --protocol {protocol}"
        began = time.time()
        job = box.start(*f"{run} -- python examples/curate_ray.py --input in --executor {executor}".split())
        job.popen.wait(900)
        seconds = time.time() - began
        job.exits(0).says(f"kept {200 * 460} documents")
        return {"whole job": seconds}


def main():
    from support import harness

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="start,faults,tls")
    parser.add_argument("--fault", default="", help="only those whose names have these words")
    parser.add_argument("--rounds", type=int, default=3)
    args, testbed = parser.parse_args(), harness.Testbed("raybench")
    if "start" in args.only:
        launchers = [OURS, f"{OURS}, no TLS", CLIENT, SYMMETRIC]
        results = medians(args.rounds, launchers, functools.partial(start_and_end, testbed))
        show("start and end", results, {"first task": "{:.1f} s", "end": "{:.1f} s", "code": "{}", "left": "{}"}, OURS)
    for name in [name for name in FAULTS if args.fault in name and "faults" in args.only]:
        for launcher in (OURS, CLIENT, SYMMETRIC):
            print(f"{name} | {launcher} | {fault(testbed, launcher, name)}", flush=True)
    for executor in ("xenna", "ray-data") if "tls" in args.only else ():
        results = medians(args.rounds, ["tcp", "tls"], functools.partial(pipeline, testbed, executor))
        show(executor, results, {"whole job": "{:.1f} s"}, "tcp")


if __name__ == "__main__":
    main()
