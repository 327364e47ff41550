"""`submit` on this machine, and the modes with no Dask."""

import pytest


@pytest.mark.extras
def test_the_example_runs_on_this_machine(box):
    box.copy("examples")
    job = box.cli("submit", "examples/jobs/local.yaml", "--wait").exits(0)
    assert "local, in dask mode (the file has a cluster section)" in job.stderr
    assert "8450 are unique" in job.stdout
    box.ended("succeeded", 0)


def test_without_wait_the_job_goes_on_and_can_be_stopped(box):
    file = box.job_file(run="echo going; sleep 999", cluster={"job_dir": "mine", "mode": "per-node"})
    assert box.cli("submit", file).exits(0).stdout == f"{box.dir}/mine\n"
    following = box.cli("logs", "mine", "-f", "--role", "output").says("going")
    box.cli("submit", file).exits(2).says("still using")
    box.cli("stop", "mine").exits(0)
    following.exits(0)
    box.ended("interrupted", 143, job=box.dir / "mine")
    again = box.job_file(run="exit 4", cluster={"job_dir": "mine", "mode": "per-node"})
    assert "going" not in box.cli("submit", again, "--wait").exits(4).stdout


def test_a_dry_run_prints_only_the_request_and_makes_nothing(box):
    file = box.job_file(run="true", slurm={}, ssh={"hosts": ["a"]})
    box.cli("submit", file).exits(2).says("choose one with --on")
    box.cli("submit", file, "--on", "slrum").exits(2).says("did you mean slurm?")
    assert box.cli("submit", file, "--on", "Slurm", "--dry-run").exits(0).stdout.startswith("#!/bin/bash\n#SBATCH")
    assert not (box.dir / "curator-jobs").exists()


def test_setup_runs_first_and_its_failure_fails_the_job(box):
    box.cli("run", "--setup", "echo no such package >&2; exit 6", "--", "touch", "ran").exits(6)
    assert not (box.dir / "ran").exists()
    assert "no such package" in box.marker()["detail"]
    box.ended("failed", 6, "setup on")


def test_a_command_that_ignores_the_warning_is_ended_before_the_limit(box):
    line = 'curator-cluster run --mode per-node --deadline $(($(date +%s) + 6)) --warn-before 4 -- bash -c "$0"'
    box.start("bash", "-c", line, "trap '' USR1; sleep 999").exits(143)
    assert box.marker()["out_of_time"]
    box.ended("interrupted", 143, "time limit")
