"""A job file's stages, requeues and `map_shards` on real Slurm."""

import collections
import json
import re

import pandas as pd
import pytest

from support.harness import LONG_PATIENCE, kill_at_once, until, until_exists
from support.pipeline import HOLD, logged, shards, states, step


def queue_of(testbed):
    return testbed("run", "squeue", "--noheader", "--sort=i", "--format=%T:%b").split()


CPU_THEN_GPU = [
    step("filter", HOLD),
    step("more", cluster={"threads": 2}),
    step("dedup", "echo $SLURM_JOB_NUM_NODES:$CUDA_VISIBLE_DEVICES >> log", num_nodes=2, slurm={"gpus": 2}),
    step("write", "echo $SLURM_JOB_NUM_NODES:$CUDA_VISIBLE_DEVICES >> log"),
]


def test_a_stage_on_other_machines_gets_its_own_allocation_and_it_stays_one_job(slurm, testbed):
    stages = [*CPU_THEN_GPU[:3], step("write", until_exists("last"))]
    file = slurm.job_file(cluster={"workers": 1, "device": "cpu"}, slurm={"cpus": 1}, stages=stages)
    assert slurm.cli("submit", file, "--dry-run").exits(0).stdout.count("#!/bin/bash") == 3
    assert re.search(
        r"(?s)stage filter, more: .*stage dedup: .*stage write: ", slurm.cli("doctor", file).exits(0).stdout
    )
    assert queue_of(testbed) == []

    ids = [one["job_id"] for one in slurm.cli("submit", file, "--json").json()["stages"]]
    job = slurm.job
    assert (ids[0], len(set(ids))) == (ids[1], 3)
    after = slurm.cli("submit", slurm.write("next.yaml", "run: echo after >> log\nslurm: {cpus: 1}"), "--after", job)
    after.exits(0)
    until(lambda: logged(slurm) and states(slurm, job)["filter"] == "running")
    assert [re.sub("gres[:/]", "", one) for one in queue_of(testbed)[:2]] == ["RUNNING:N/A", "PENDING:gpu:2"]
    assert list(states(slurm, ids[2]).values()) == ["running", "waiting", "waiting", "waiting"]

    slurm.release()
    until(lambda: "write" in logged(slurm) and states(slurm, job)["write"] == "running")
    assert not (job / "logs/done.txt").exists()
    (slurm.dir / "last").touch()
    slurm.cli("wait", job, after.stdout.strip()).exits(0)
    assert logged(slurm) == ["filter", "more", "dedup", "2:0,1", "write", "after"]
    assert slurm.cli("logs", job, "--role", "output").exits(0).stdout.count(") begins") == 4
    report = slurm.cli("report", job, "--json").json()
    assert [bool(one["gpu_seconds"]) for one in report["stages"]] == [False, False, True, False]
    assert report["gpu_seconds"] == pytest.approx(4 * report["stages"][2]["duration"], abs=0.1)
    assert [one["job_id"] for one in slurm.cli("list", "--json").json()][1:] == ids[:1]
    slurm.ended("succeeded", 0, job=job)


@pytest.mark.parametrize(
    ("ending", "code", "shown"),
    [
        ("fail", 7, ["succeeded", "failed", "not run", "not run"]),
        ("stop", 143, ["interrupted", "not run", "not run", "not run"]),
        ("scancel 0", 143, ["interrupted", "not run", "not run", "not run"]),
        ("scancel 2", 143, ["succeeded", "succeeded", "interrupted", "not run"]),
    ],
)
def test_a_failure_or_a_stop_leaves_nothing_queued(slurm, testbed, ending, code, shown):
    stages = [CPU_THEN_GPU[0], step("more", f"exit {7 * (ending == 'fail')}"), *CPU_THEN_GPU[2:]]
    stages[1]["cluster"] = {"mode": "per-node"}
    sent = slurm.cli("submit", slurm.job_file(slurm={"cpus": 1}, stages=stages), "--json").json()
    until(lambda: logged(slurm))
    if ending.startswith("scancel"):
        testbed("run", "scancel", sent["stages"][int(ending[-1])]["job_id"])
    if ending == "stop":
        slurm.cli("stop").exits(0)
        assert queue_of(testbed) == []
    elif ending != "scancel 0":
        slurm.release()
    said = slurm.cli("wait").exits(code).stderr
    assert (queue_of(testbed), list(states(slurm).values()), "dedup" in logged(slurm)) == ([], shown, False)
    assert f"stage {stages[shown.count('succeeded')]['name']}: " in said
    slurm.assert_clean()


def test_a_later_stage_that_slurm_refuses_takes_the_earlier_ones_back(slurm, testbed):
    file = slurm.job_file(stages=[step("a", HOLD), step("b", slurm={"partition": "none-such"})])
    assert "stage b: Slurm would refuse" in slurm.cli("doctor", file).exits(2).stdout
    assert "stage b: Slurm refused" in slurm.cli("submit", file).exits(2).stderr
    until(lambda: not queue_of(testbed), "an empty queue")
    assert slurm.cli("status", "--json").json()["exit_code"] == 2


def test_a_job_that_is_stopped_in_the_queue_leaves_nothing_there(slurm, testbed):
    stages = [step("a", slurm={"options": {"hold": True}}), step("b"), step("c", num_nodes=2)]
    slurm.cli("submit", slurm.job_file(stages=stages)).exits(0).says(", then ")
    assert list(states(slurm).values()) == ["queued", "waiting", "waiting"]
    slurm.cli("stop").exits(0)
    assert (queue_of(testbed), list(states(slurm).values())) == ([], ["interrupted", "not run", "not run"])


def test_a_submitter_that_is_killed_between_two_allocations_leaves_a_job_that_says_so(slurm):
    once = '[ -e sent ] && kill -9 $PPID && exit; touch sent; exec "$(PATH=${PATH#*:} command -v sbatch)" "$@"'
    slurm.write("bin/sbatch", f"#!/bin/sh\n{once}").chmod(0o755)
    file = slurm.job_file(slurm={}, stages=[step("a"), step("b", num_nodes=2)])
    assert slurm.start("sh", "-c", 'PATH=$PWD/bin:$PATH curator-cluster submit "$0"', file).code == 137
    assert "stage b: its submitter ended before it was sent" in slurm.cli("wait").exits(125).stderr
    assert (logged(slurm), states(slurm)) == (["a"], {"a": "succeeded", "b": "failed"})


def test_after_a_requeue_finished_stages_are_skipped_and_later_allocations_still_wait(slurm, testbed):
    stages = [step("a"), step("b", HOLD), step("c", num_nodes=2)]
    job_id = slurm.cli("submit", slurm.job_file(slurm={"cpus": 1}, stages=stages), "--json").json()["job_id"]
    until(lambda: "b" in logged(slurm))
    testbed("run", "scontrol", "requeuehold", job_id)
    until(lambda: states(slurm) == {"a": "succeeded", "b": "queued", "c": "waiting"}, lambda: states(slurm))
    until(lambda: queue_of(testbed)[0].startswith("PENDING"))
    slurm.release(), testbed("run", "scontrol", "release", job_id)
    slurm.cli("wait").exits(0)
    assert logged(slurm) == list("abbcc")


def test_a_job_that_may_lose_nodes_goes_on_to_its_next_stage_without_them(slurm, testbed):
    slurm.script("import socket; print('hosts', sorted(Client().run(socket.gethostname).values()))", "hosts.py")
    stages = [step("a", HOLD), step("b", "python hosts.py")]
    file = slurm.job_file(num_nodes=3, cluster={"workers": 1, "min_nodes": 2}, slurm={"cpus": 1}, stages=stages)
    job = slurm.cli("submit", file, "--wait")
    until(lambda: logged(slurm))
    for process in slurm.guard_and_node(SLURMD_NODENAME="n2"):
        process.kill()
    slurm.release()
    assert "hosts ['n1', 'n3']" in job.exits(0).stdout


@pytest.mark.waits
def test_a_preemption_uses_up_no_requeue_and_a_stage_that_has_stopped_goes_on_where_it_was(slurm, testbed):
    """The first attempt is preempted, and the second meets the warning."""
    body = "if source.stem >= str(10 + 10 * int(os.environ.get('SLURM_RESTART_COUNT', 0))): hold()"
    slurm.script(shards(body), "p.py"), slurm.write("run.sh", "python p.py\necho finished >> log")
    stages = [{"name": "one", "run": "bash run.sh\necho finished >> log"}, step("two", "ls out | wc -l >> log")]
    limits = {"cpus": 1, "time": 60, "requeue": 1, "warn_before": 30}
    job = slurm.cli("submit", slurm.job_file(cluster={"workers": 1}, slurm=limits, stages=stages), "--wait")
    until(lambda: "10" in logged(slurm, "starts"), lambda: job.output)
    job_id = testbed("run", "squeue", "--noheader", "--format=%i").strip()
    testbed("run", "scontrol", "requeue", job_id)
    until(lambda: "20" in logged(slurm, "starts"), lambda: job.output)
    # Slurm sends SIGTERM to one process after another, so a shell of the first attempt may have got a line further.
    (slurm.dir / "log").unlink(missing_ok=True)
    testbed("run", "scancel", "--signal=USR1", job_id)
    job.says("the time limit is near"), slurm.release(), job.exits(0)
    assert job.stdout.count("out of time; requeueing") == 1
    assert logged(slurm) == ["finished", "finished", "two", "60"]
    assert collections.Counter(logged(slurm, "starts")).most_common(2)[1][1] == 1  # only the preempted one ran twice


# Added to the example's corpus.py.
SLOW = """
import time
quickly = read
def read(shard, field):
    with open("starts", "a") as log:
        log.write(f"{shard.stem}\\n")
    documents = list(quickly(shard, field))
    time.sleep(7)  # so on two workers the last of 12 shards cannot start before the warning, which comes after 30 s
    return documents
"""


@pytest.mark.parametrize("is_killed", [False, True], ids=["only requeues", "a worker and the whole job are killed"])
@pytest.mark.waits
@pytest.mark.extras
def test_the_examples_filter_outlasts_a_one_minute_limit_and_a_corrupt_shard(slurm, testbed, is_killed):
    slurm.copy("examples")
    submit = ["submit", "examples/jobs/pipeline.yaml", "--wait", "--set", "slurm.cpus=2"]
    generate = "import sys; sys.path[:0] = ['examples']; import pipeline as p; p.generate(p.Path('in'), 12)"
    slurm.start("python", "-c", generate).exits(0)
    # To keep the shuffle quick, each shard has 10 texts of its own and 10 shared ones.
    for shard in slurm.dir.glob("in/*.jsonl"):
        shard.write_text("".join(shard.read_text().splitlines(keepends=True)[340:360]))
    slurm.cli("run", "--workers", 1, "--", "python", "examples/pipeline.py", "--input=in", "--work=calm").exits(0)
    slurm.write("in/corrupt.jsonl", b"\xff\xfa" * 10)  # the smallest shards go first
    slurm.write("examples/corpus.py", (slurm.dir / "examples/corpus.py").read_text() + SLOW)

    limits = ["--set", "slurm.time=1", "--set", "slurm.requeue=9", "--env", "MAX_FAILED=1"]
    job = slurm.cli(*submit, *limits, "--env", "INPUT=in", "--env", "WORK=rough")
    job.says("set aside after 3 tries")
    job_id = testbed("run", "squeue", "--noheader", "--format=%i").strip()
    if is_killed:
        slurm.titled("dask-worker")[0].kill()
        so_far = len(logged(slurm, "starts"))
        until(lambda: len(logged(slurm, "starts")) > so_far)
        on_the_node = slurm.processes(SLURM_STEP_ID="0")
        for process in on_the_node:
            process.suspend()
        testbed("run", "scontrol", "requeue", job_id)  # as Slurm does after a node's failure
        kill_at_once(on_the_node)
    # The shuffle saves no progress, so on a busy machine it may never fit. Once it has been cut off, it gets more time.
    job.says_or_ends("stage dedup: the command exited", LONG_PATIENCE)
    if job.popen.poll() is None:
        testbed("run", "scontrol", "update", f"JobId={job_id}", "TimeLimit=30")
    job.exits(0, LONG_PATIENCE)
    during_filter = job.stdout.partition("stage dedup")[0]
    assert is_killed or "out of time; requeueing" in during_filter
    calm, rough = (pd.read_parquet(slurm.dir / name / "scored") for name in ("calm", "rough"))
    assert len(calm) == 12 * 10 + 10 and calm.equals(rough)
    started = collections.Counter(logged(slurm, "starts"))
    assert started.pop("corrupt") == 3
    assert started.total() - 12 in (range(1, 4) if is_killed else [0])
    assert "corrupt.jsonl failed: BadShard" in slurm.cli("status").exits(0).stdout
    assert re.search(r"1 shard set aside: \S+/corrupt.jsonl", slurm.status()["reason"])
    assert json.loads(slurm.cli("report", "--json").exits(0).stdout)["shards"][0]["done"] == 12


@pytest.mark.parametrize(("ending", "words"), [("stop", "was stopped before it started"), ("scancel", "CANCELLED")])
def test_a_job_that_is_ended_between_two_allocations_gets_its_marker(slurm, testbed, ending, words):
    stages = [step("one"), step("two", slurm={"options": ["--hold"]})]
    file = slurm.job_file(cluster={"mode": "per-node", "done_marker": "done.json"}, slurm={"cpus": 1}, stages=stages)
    first, second = (stage["job_id"] for stage in slurm.cli("submit", file, "--json").json()["stages"])
    assert testbed.ended_job(first) == ("COMPLETED", 0)
    assert not (slurm.dir / "done.json").exists()
    slurm.start(*(["scancel", second] if ending == "scancel" else ["curator-cluster", "stop"])).exits(0)
    if ending == "scancel":
        slurm.cli("wait").exits(143)
    marker = json.loads((slurm.dir / "done.json").read_text())
    assert (marker["state"], marker["stage"], words in marker["reason"]) == ("interrupted", "two", True)


def test_a_job_whose_later_allocation_is_cancelled_says_so_and_writes_its_marker_unwatched(slurm, testbed):
    stages = [step("one", HOLD), step("two", num_nodes=2), step("three")]
    file = slurm.job_file(cluster={"mode": "per-node"}, slurm={"cpus": 1}, stages=stages)
    first, second, _ = (stage["job_id"] for stage in slurm.cli("submit", file, "--json").json()["stages"])
    until(lambda: logged(slurm))
    slurm.start("scancel", second).exits(0)
    until(lambda: list(states(slurm).values()) == ["running", "not run", "not run"])
    assert f"Slurm job {second} was cancelled" in slurm.status()["reason"]
    slurm.release()
    assert testbed.ended_job(first) == ("COMPLETED", 0)
    slurm.ended("interrupted", 143, f"stage two: its Slurm job, {second}, was cancelled")
    slurm.cli("wait").exits(143)
