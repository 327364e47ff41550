"""A job goes by its own attempts, and a chain by our verdict, whatever else has the id or Slurm says."""

import json
import re
import time

import pytest

from support.harness import until, until_exists
from support.same_id import STAGES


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
