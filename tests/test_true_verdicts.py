"""A job goes by its own attempts, and a chain by our verdict, whatever else has the id or Slurm says."""

import json
import re
import time

import pytest
from harness import until, until_exists

from curator_cluster.errors import Outcome, Problem, State, cluster_failed
from curator_cluster.jobdir.job import Layout
from curator_cluster.jobdir.state import AttemptSnapshot, StageState
from curator_cluster.jobdir.writer import AttemptWriter
from curator_cluster.machine.placement import Placement
from curator_cluster.settings import resolve

STAGES = [{"name": name, "run": f"echo {name} >> ran"} for name in ("one", "two")]
SUCCESS = Outcome(State.SUCCEEDED, 0, "it is done.")


def submit(login, *words, **content):
    return login.cli("submit", login.job_file(**{"slurm": {}, **content}), *words, "--json").json()


def test_a_new_job_with_the_id_and_the_logs_of_an_old_one_runs_its_stages(slurm, testbed):
    content = {"stages": STAGES, "cluster": {"mode": "per-node", "log_dir": "logs"}}
    testbed("up", 3)
    old = submit(slurm, "--wait", **content)
    testbed("up", 3)
    new = submit(slurm, "--wait", **content)
    assert (new["job_id"], new["state"]) == (old["job_id"], "succeeded")
    assert (slurm.dir / "ran").read_text().split() == ["one", "two"] * 2
    assert len(list(slurm.dir.glob("logs/earlier-*/attempts/*/done.json"))) == 1

    testbed("up", 3)  # nor does the old marker speak for a job whose nodes never start
    job = slurm.cli("submit", slurm.job_file(**content, slurm={"python": "/no/python"}), "--wait")
    assert job.code not in (0, None)
    assert testbed.ended_job(old["job_id"])[0] == "FAILED"


def test_wait_does_not_take_an_old_job_for_the_queued_one_that_has_its_id(slurm, testbed):
    script = slurm.write("own.sh", "#!/bin/sh\nsrun curator-cluster run --mode per-node -- test ! -e broken")
    testbed("up", 3)
    old = slurm.sbatch(script)[1]
    (state,) = slurm.job.rglob("state.json")
    state.write_text(json.dumps({**slurm.state(), "started": time.time() - 3600}))  # clocks may differ by a minute
    testbed("up", 3)
    slurm.write("broken", "")
    assert slurm.queue("--hold", script) == old
    waiting = slurm.cli("wait", old)
    assert slurm.status(old)["state"] == "queued"
    slurm.start("scontrol", "release", old).exits(0)
    waiting.exits(1)


def test_a_local_job_with_the_directory_and_the_logs_of_an_old_one_runs_its_stages(box):
    file = box.job_file(stages=STAGES, cluster={"mode": "per-node", "job_dir": "out", "log_dir": "logs"})
    for _ in range(2):
        box.cli("submit", file, "--wait").exits(0)
    assert (box.dir / "ran").read_text().split() == ["one", "two"] * 2


def attempt(folder, name, submitted=None, finished=None):
    """Rank 0's writer once it has begun, and what it takes for finished."""
    (folder / "job.json").write_text(json.dumps({"submitted": submitted} if submitted else {}))
    placement = Placement("slurm", name.partition(".")[0], name)
    writer = AttemptWriter(Layout.of(resolve({"job_dir": str(folder)}, {}), placement), placement)
    writer.attempts.set_older_job_aside()
    found = writer.attempts.finished_stages()
    stages = [StageState(finished, has_succeeded=True)] if finished else []
    writer.make_directories()
    writer.begin(AttemptSnapshot(placement.job_id, name, started=time.time(), stages=stages, submitted=submitted))
    return writer, found


@pytest.mark.parametrize(
    ("earlier", "ours", "expected"),
    [
        ([("7.0.0", 1)], ("7.1.0", 1), {"7.0.0"}),
        ([("7.0.0", 1), ("7.1.0", 1)], ("7.3.0", 1), {"7.0.0", "7.1.0"}),
        ([("7.0.0", None)], ("7.1.0", 1), {"7.0.0"}),  # the release before noted no `submitted`
        ([("70.0.0", 1)], ("7.1.0", 1), set()),
        ([("7.0.0", 1)], ("7.0.0", 2), set()),
        ([("7.0.0", 1)], ("7.1.0", 2), set()),  # the new job's first attempt never began
        ([("7.0.0", 1), ("7.1.0", 1)], ("7.0.0", 1), set()),  # the same batch script, sent again by hand
        ([("7.0.0", None), ("7.1.0", None), ("7.0.0", None)], ("7.1.0", None), {"7.0.0"}),
    ],
)
def test_which_attempts_are_a_jobs_own(tmp_path, earlier, ours, expected):
    for name, submitted in earlier:
        attempt(tmp_path, name, submitted, finished=name)[0].finish(SUCCESS)
    writer, found = attempt(tmp_path, *ours)
    assert found == expected
    assert not writer.attempts.is_replaced()
    assert writer.finish(cluster_failed("its own."))[0].reason == "its own."


@pytest.mark.parametrize(
    ("other", "is_replaced"), [("7.1.0", True), ("7.2.1", True), ("7.0.1", False), ("8.1.0", False)]
)
@pytest.mark.parametrize("rank", [0, 1])
def test_an_attempt_that_has_been_replaced_writes_only_in_its_own_folder(tmp_path, other, is_replaced, rank):
    old, _ = attempt(tmp_path, "7.0.0")
    if rank:
        old = AttemptWriter(old.layout, Placement("slurm", "7", "7.0.0", rank=1))
    attempt(tmp_path, other)
    old.mark_early(cluster_failed("cut off."))
    old.finish(cluster_failed("cut off."))
    assert old.layout.attempt.marker.exists()
    assert old.layout.done_marker.exists() != is_replaced


def test_an_attempt_whose_container_starts_after_its_successor_touches_nothing(tmp_path):
    billed_since = int(time.time()) - 300
    new, _ = attempt(tmp_path, "7.1.0")
    new.finish(SUCCESS)
    placement = Placement("slurm", "7", "7.0.0", billed_since=billed_since)
    late = AttemptWriter(Layout.of(resolve({"job_dir": str(tmp_path)}, {}), placement), placement)
    late.attempts.set_older_job_aside()
    with pytest.raises(Problem, match="its next attempt has taken over"):
        late.begin(AttemptSnapshot())
    late.finish(cluster_failed("late."))
    assert new.verdict().reason == json.loads(new.layout.done_marker.read_text())["reason"] == SUCCESS.reason


@pytest.mark.waits
def test_a_cut_off_rank_0_ends_when_its_requeue_begins_and_leaves_it_the_marker_and_the_logs(slurm, testbed):
    """It needs no other node, so by itself it would work on beside the next attempt."""
    script = """
        attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        client = Client()
        pathlib.Path(f"up-{attempt}").touch()
        hold()
    """
    file = {"run": f"python {slurm.script(script)}", "cluster": {"workers": 1}, "slurm": {"requeue": 1}}
    number = submit(slurm, **file)["job_id"]
    until((slurm.dir / "up-0").exists, "the first attempt")
    node = slurm.state()["nodes"][0]["name"]
    testbed("cut", node)
    testbed("run", "scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=cut")  # sooner than its timeout
    until((slurm.dir / "up-1").exists, "the second attempt")
    logs, old = slurm.job / "logs", slurm.job / f"logs/attempts/{number}.0.0/done.json"
    until(lambda: old.exists() and not slurm.guard_and_node(SLURMD_NODENAME=node), "the end of the first attempt")
    assert "its next attempt has taken over" in json.loads(old.read_text())["reason"]
    assert not (logs / "done.txt").exists()
    assert json.loads((logs / "scheduler.json").read_text())["attempt"] == f"{number}.1.0"
    assert not slurm.processes("script_", SLURMD_NODENAME=node)
    slurm.release()
    slurm.cli("wait").exits(0)
    assert slurm.marker()["attempt"] == f"{number}.1.0"


@pytest.mark.parametrize(
    ("cluster", "flags", "section"),
    [
        ("false", [], {}),
        ("true", [], {}),
        ("false", ["--job-dir", "elsewhere"], {}),
        ("test $SLURM_ARRAY_TASK_ID = 1", [], {}),
        ("false", [], {"python": "python3"}),  # the nodes may lack the submitter's Python, so the submitter waits
    ],
    ids=["fails", "succeeds", "own directory", "array", "another Python"],
)
def test_a_chain_behind_a_batch_script_of_ones_own_goes_by_our_verdict(slurm, testbed, cluster, flags, section):
    run = " ".join(["srun curator-cluster run --mode per-node", *flags, "--", cluster])
    script = slurm.write("own.sh", f"#!/bin/sh\n{until_exists('go')}\n{run}\necho bye\n")
    first = slurm.queue(*(["--array=1-2"] if "ARRAY" in cluster else []), script)
    second = submit(slurm, "--after", first, "--set", "name=second", run="touch second", slurm=section)
    third = submit(slurm, "--after", second["name"], "--set", "name=third", run="touch third")
    assert second["job_id"].isdecimal() != bool(section)  # Slurm has it already
    slurm.write("go", "")
    code = 0 if cluster == "true" else 125
    waited = slurm.cli("wait", second["name"]).exits(code)
    slurm.cli("wait", third["name"]).exits(code)
    assert testbed.ended_job(first) == ("COMPLETED", 0)
    assert [(slurm.dir / name).exists() for name in ("second", "third")] == [not code] * 2
    assert bool(re.search(rf"never started, because job {first} failed \(exit code 1\)", waited.output)) == bool(code)
