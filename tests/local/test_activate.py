"""A job file's `activate` and `python`: the workers and the command share the user's own environment."""

from support import environments
from support.activate import activating, seen


def test_activate_on_this_machine(box):
    file, expected = activating(box)
    assert seen(box.cli("submit", file, "--wait")) == expected
    box.cli("doctor", file).exits(0).says(f"{expected[0][0]}/bin/python3")
    box.ended("succeeded", 0)


def test_a_script_on_another_dask_than_the_workers_gets_a_warning(box):
    job = box.cli("run", "--workers", 1, "--", environments.build("oldest") / "python", box.script("Client()"))
    job.says("and Dask 2025.2.0").says("use one environment for both")


def test_setup_that_activates_is_warned_of_before_and_in_the_job(box):
    box.write("env.sh", "")
    job = box.cli("submit", box.job_file(setup="source env.sh", run="true"), "--wait").exits(0)
    for stream in (job.stderr, job.stdout):
        assert "`source env.sh` in setup lasts only until setup ends" in stream
