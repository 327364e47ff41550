"""Job directories that users keep open in every command.

Those in tests/data were written by the release in their name, and are never regenerated: job-format-1 by 0.1.0 (commit
74bba8c) on one machine, and the others on Slurm. job-0.2.0 had two allocations, a requeue, two joiners and a shard that
failed. job-0.3.0 had a snapshot, and wrote shards-0.3.0.
Both are kept without the copies of our own code that they had.
"""

import shutil
import sys
from pathlib import Path

import pytest

import curator_cluster as cc
from support.harness import ROOT


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def opens_in_every_command(box, job, code, printed):
    """`job` has failed with `code`, and its command has printed `printed`. Returns what `report --json` says."""
    before = contents(job)
    reason = box.marker(job)["reason"]
    seen = box.status(job)
    assert (seen["state"], seen["exit_code"], seen["has_ended"], seen["warnings"]) == ("failed", code, True, [])
    assert reason in seen["reason"]
    ends = f"failed (exit code {code})"
    for words, exit_code, said in [
        (["status", job, "--watch"], 0, ends),
        (["list"], 0, job.name),
        (["wait", job], code, reason),
        (["logs", job, "--follow"], 0, printed),
        (["tasks", job], 0, "task"),
        (["tasks", job, "--errors", "--json"], 0, "["),
        (["report", job, "--text"], 0, "node-hours"),
        (["stop", job], 0, "has already ended: failed"),
        (["scale", job, "--nodes", 2], 125, reason),
        (["env", job], 125, reason),
        (["exec", job, "--", "true"], 125, reason),
        (["run", "--join", job], 125, reason),
        (["submit", box.job_file(run="true"), "--after", job, "--wait"], 125, job.name),
    ]:
        assert "Traceback (most recent call last):\n  File" not in box.cli(*words).exits(exit_code).says(said).stderr
    page = Path(box.cli("report", job).exits(0).stdout.strip()).read_text()
    assert f"Failed, exit code {code}" in page
    assert before.items() <= contents(job).items()
    return box.cli("report", job, "--json").json()


def stored(box, name):
    return Path(shutil.copytree(ROOT / "tests/data" / name, box.dir / "curator-jobs/kept"))


def test_a_directory_of_the_first_release(box):
    job = stored(box, "job-format-1")
    report = opens_in_every_command(box, job, 7, "the task gave 3")
    assert (report["is_estimate"], report["node_seconds"] > 4) == (True, True)
    assert box.status(job)["tasks"]["done"] == 1
    assert "<svg" in (job / "profiles/report.html").read_text()
    assert "the task gave 3" in cc.open_job(job).logs(role="output")
    box.cli("submit", job / "job.yaml", "--dry-run").exits(0).says("CURATOR_CLUSTER_WORKERS=1")


def test_a_directory_of_release_0_2(box):
    job = stored(box, "job-0.2.0")
    report = opens_in_every_command(box, job, 1, "b07.txt")
    assert [(stage["name"], stage["state"], stage["job_id"]) for stage in report["stages"]] == [
        ("clean", "succeeded", "17"),
        ("dedup", "succeeded", "17"),
        ("score", "failed", "18"),
    ]
    assert [attempt["name"] for attempt in report["attempts"]] == ["17.0.0", "17.1.0", "18.0.0"]
    assert [node["name"] for node in report["nodes"]] == ["n1", "n2", "n3"]
    assert (report["is_estimate"], report["node_seconds"]) == (False, pytest.approx(108, abs=2))  # as sacct had it
    assert [(call["done"], call["failed"]) for call in report["shards"]] == [(23, 1), (16, 0)]
    box.cli("tasks", job, "--errors").exits(0).says("raw/b07.txt").says("UnicodeDecodeError")


def test_a_directory_of_release_0_3_with_its_record(box):
    job = stored(box, "job-0.3.0")
    report = opens_in_every_command(box, job, 7, "bad.txt")
    assert [(stage["name"], stage["state"]) for stage in report["stages"]] == [
        ("clean", "succeeded"),
        ("takedown", "failed"),
    ]
    again = ["--on", "local", "--to", "clean", "--set", "num_nodes=1", "--set", f"workdir={box.dir}", "--wait"]
    box.write("in/new.txt", "abc")
    box.cli("submit", "--again", job, *again).exits(0)
    assert (box.dir / "out/new.txt").read_text() == "a-b-c", "clean.py has come from the record"


def test_an_output_of_release_0_3_is_not_done_again(box):
    shutil.copytree(ROOT / "tests/data/shards-0.3.0", box.dir, dirs_exist_ok=True)
    shown = box.cli("shards", "out", "--json").json()
    assert [shown[key] for key in ("done", "failed", "outdated", "counters")] == [2, 1, 0, {"letters": 7}]
    assert box.cli("shards", "audit", "--json").json()["done"] == 2
    dry_run = box.start("python", "clean.py", "--dry-run").exits(0)
    dry_run.says("to do: ['bad.txt']" if sys.version_info[:2] == (3, 11) else "3.11")  # Python is in the fingerprint


@pytest.mark.parametrize("way", ["submit", "sbatch"])
def test_a_directory_that_the_first_release_wrote_on_slurm(slurm, way):
    job = stored(slurm, f"job-0.1.0-{way}")
    for path in (job.parent, job, *job.rglob("*")):
        path.chmod(0o777)  # for the testbed's user
    report = opens_in_every_command(slurm, job, 7, "the task gave 3" if way == "submit" else "Start worker at")
    assert [node["name"] for node in report["nodes"]] == ["n1", "n2"]
