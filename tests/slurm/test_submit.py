"""`submit` on real Slurm."""

import json
import re
import signal

import pytest

from support import environments
from support.harness import until

ODD = 'it\'s "quoted", a,b; $(touch pwned) `touch pwned` ${HOME} %j \\ *\r\n#SBATCH --time=1\nlast '
DUMP = 'python -c \'import json, os; json.dump(dict(os.environ), open("env-" + os.environ["RANK"], "w"))\''


def dumped(sandbox, ranks):
    return [json.loads((sandbox.dir / f"env-{rank}").read_text()) for rank in range(ranks)]


def test_doctor_checks_a_file_and_asks_slurm(slurm):
    slurm.cli("doctor", slurm.job_file(run="x", slurm={"partition": "main"})).exits(0).says("to start at")
    slurm.cli("doctor", slurm.job_file(run="x", slurm={"partition": "none"})).exits(2).says("invalid partition")
    slurm.cli("doctor", slurm.job_file(rnu="x")).exits(2).says("line 1: unknown key rnu: did you mean run?")


@pytest.mark.extras
def test_the_example_runs_on_slurm(slurm):
    slurm.copy("examples")
    job = slurm.cli("submit", "examples/jobs/slurm.yaml", "--wait").exits(0)
    assert "\ntasks ran on n1, n2" in job.stdout.partition("8450 are unique")[2]
    assert (slurm.job / "job.sbatch").read_text().startswith("#!/bin/bash")
    slurm.ended("succeeded", 0)


def test_a_per_gpu_job_completes_a_real_all_reduce(slurm):
    slurm.use(environments.build("torch"))
    slurm.copy("examples")
    job = slurm.cli("submit", "examples/jobs/all-reduce.yaml", "--wait").exits(0)
    for rank in range(4):
        assert f"rank {rank} of 4: the sum is 6" in (slurm.job / f"logs/rank_{rank}.log").read_text()
    assert "[rank 3] rank 3 of 4" in job.stdout


def test_ranks_follow_the_map_and_text_arrives_unchanged(slurm):
    folder = slurm.dir / 'it\'s a %j "folder" #1'
    folder.mkdir(mode=0o777)
    folder.chmod(0o777)
    cluster = {"mode": "per-gpu", "rank_map": [2, 3, 1, 0], "job_dir": str(folder / "job")}
    options = {"comment": 'a "b" $(touch pwned) #c'}
    content = {"name": "$(touch pwned)\nx", "num_nodes": 2, "envs": {"ODD": ODD}, "secrets": {"TOKEN": "s3cret " + ODD}}
    file = slurm.job_file(**content, run=DUMP, cluster=cluster, slurm={"gpus": 2, "cpus": 2, "options": options})
    slurm.cli("submit", file, "--wait").exits(0)
    seen = dumped(slurm, 4)
    assert [(env["SLURMD_NODENAME"], env["LOCAL_RANK"]) for env in seen] == [
        ("n2", "1"),
        ("n2", "0"),
        ("n1", "0"),
        ("n1", "1"),
    ]
    for env in seen:
        assert (env["ODD"], env["TOKEN"]) == (ODD, "s3cret " + ODD)
        assert (env["MASTER_ADDR"], env["WORLD_SIZE"], env["LOCAL_WORLD_SIZE"]) == ("10.77.0.2", "4", "2")
        assert (env["SKYPILOT_NODE_IPS"], env["SKYPILOT_NUM_GPUS_PER_NODE"]) == ("10.77.0.1\n10.77.0.2", "2")
        assert (env["CUDA_VISIBLE_DEVICES"], env["SLURM_CPUS_PER_TASK"]) == ("0,1", "2")
    assert "s3cret" not in (folder / "job/job.sbatch").read_text()
    slurm.start("sbatch", "--test-only", folder / "job/job.sbatch").exits(0)  # its own #SBATCH lines parse too
    assert not list(slurm.dir.rglob("pwned"))


def test_the_first_rank_to_fail_stops_all_and_gives_the_job_its_code(slurm, testbed):
    run = 'if [ $SKYPILOT_NODE_RANK = 2 ]; then echo "bad shard" >&2; exit 9; fi; sleep 999'
    file = slurm.job_file(num_nodes=3, setup='touch "set-up-$SLURMD_NODENAME"', run=run, slurm={})
    slurm.cli("submit", file, "--wait").exits(9).says("in per-node mode (the file has no cluster section")
    assert sorted(path.name for path in slurm.dir.glob("set-up-*")) == ["set-up-n1", "set-up-n2", "set-up-n3"]
    assert "bad shard" in slurm.marker()["detail"]
    assert testbed.ended_job(slurm.marker()["job_id"]) == ("FAILED", 9)
    slurm.ended("failed", 9, "rank 2 on n3")


def test_slurms_refusal_is_shown_as_it_is(slurm):
    job = slurm.cli("submit", slurm.job_file(run="true", slurm={"partition": "nowhere"})).exits(2)
    assert "sbatch: error: invalid partition specified: nowhere" in job.stderr
    assert slurm.cli("status", "--json").json()["state"] == "failed"


def test_a_queued_job_shows_its_reason_survives_ctrl_c_and_can_be_stopped(slurm, testbed):
    job = slurm.cli("submit", slurm.job_file(run="true", slurm={"options": ["--hold"]}), "--wait")
    job.says("queued: PENDING (JobHeldUser)")
    slurm.processes("curator-cluster submit")[-1].send_signal(signal.SIGINT)
    job.exits(130).says(f"To end it: curator-cluster stop {slurm.job}")
    seen = slurm.cli("status", "--json").json()
    assert seen["state"] == "queued"
    slurm.cli("logs", seen["job_id"]).exits(0).says("no such logs")
    slurm.cli("stop", seen["job_id"]).exits(0).says("stopped before it started")
    assert testbed("run", "squeue", "--noheader") == ""


def test_submitting_from_inside_a_job_leaks_nothing_of_it(slurm):
    inner = slurm.write("inner.yaml", json.dumps({"name": "inner", "run": DUMP, "slurm": {"cpus": 1}}))
    outer = {"gpus": 1, "cpus": 2, "memory": "3GB"}
    content = {"envs": {"OUTER": "x"}, "secrets": {"OUTER_TOKEN": "y"}, "cluster": {"workers": 1, "device": "cpu"}}
    file = slurm.job_file(**content, run=f"curator-cluster submit {inner} --wait", slurm=outer)
    slurm.cli("submit", file, "--wait").exits(0)
    (env,) = dumped(slurm, 1)
    assert re.search(r"/inner-[^/]*$", env["JOB_DIR"])
    leaked = re.compile(
        "OUTER|DASK_|SCHEDULER_ADDRESS|CUDA_VISIBLE|CURATOR_CLUSTER_WORKERS|SLURM_MEM_PER_NODE|SLURM_GPUS"
    )
    assert list(filter(leaked.match, env)) == []
    assert env["SLURM_CPUS_PER_TASK"] == "1"


# It saves its own work at the warning, exits non-zero, and resumes when it is requeued.
RESUMABLE = """
import os
import signal
import sys
import time
from pathlib import Path

steps = int(sys.argv[1])
checkpoint = Path(os.environ["JOB_DIR"], "checkpoint")
done = int(checkpoint.read_text()) if checkpoint.exists() else 0
left = int(os.environ.get("CURATOR_CLUSTER_DEADLINE", 0)) - time.time()
print(f"starting at step {done}" + (f", with {left:.0f} s left" if left > 0 else ""), flush=True)

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # it waits until we look, between two steps
for step in range(done, steps):
    if signal.SIGUSR1 in signal.sigpending():
        checkpoint.write_text(str(step))
        sys.exit(f"warned; saved at step {step}")
    time.sleep(1)  # the work of one step
print(f"finished all {steps} steps")
"""


@pytest.mark.parametrize(("second", "code"), [("0", 0), ("999", 1)], ids=["finishes", "gives up"])
def test_a_job_that_outlasts_its_limit_is_warned_and_requeued_a_bounded_number_of_times(slurm, testbed, second, code):
    slurm.write("resumable.py", RESUMABLE)
    run = f'python resumable.py "$([ -n "$SLURM_RESTART_COUNT" ] && echo {second} || echo 999)"'
    job = slurm.cli("submit", slurm.job_file(run=run, slurm={"time": 2, "warn_before": 110, "requeue": 1}), "--wait")
    saved = re.search(r"warned; saved at step (\d+)", job.exits(code).stdout)[1]
    assert re.findall(r"^starting at step (\d+), with \d+ s left", job.stdout, re.MULTILINE) == ["0", saved]
    assert ("finished all" in job.stdout) == (code == 0)
    assert ("not requeued: slurm.requeue allows 1" in job.stdout) == (code != 0)
    slurm.ended("interrupted" if code else "succeeded", code)
    until(lambda: not testbed("run", "squeue", "--noheader"), "an empty queue")


def test_a_crash_is_not_requeued_because_the_time_limit_is_short(slurm):
    file = slurm.job_file(run="echo warning at $CURATOR_CLUSTER_WARN_BEFORE; exit 1", slurm={"time": 4, "requeue": 1})
    job = slurm.cli("submit", file, "--wait").exits(1)
    (warning,) = re.findall(r"^warning at (\d+)", job.stdout, re.MULTILINE)
    assert 60 < int(warning) <= 120
    slurm.ended("failed", 1)
