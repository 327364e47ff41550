"""What the first release (commit 74bba8c) showed and stored, and what it left queued or running, still works.

tests/data/release-1 was recorded from that release by `observe`, and is never regenerated.
"""

import json
import socket

import environments
import pytest
from harness import HOLDING, ROOT, until

from curator_cluster.control import credentials

RECORDED = ROOT / "tests/data/release-1"


def request(job, op):
    """As the first release's command line puts it."""
    (attempt,) = job.glob("logs/attempts/*")
    address = tuple(json.loads((attempt / "state.json").read_text())["control"])
    tls = credentials.context(attempt / "key.pem", server=False)
    with tls.wrap_socket(socket.create_connection(address, 60)) as stream, stream.makefile("rb") as lines:
        stream.sendall(b'{"op": "%s"}\n' % op.encode())
        return json.loads(lines.readline())


def observe(box):
    """Everything that one job shows to other programs, as text."""
    job = box.run(HOLDING, "--workers", 1, "--protocol", "tcp", "--deadline", 2**33).says("holding")

    def is_sampled():
        sample = request(box.job, "status")["sample"]
        return sample["usage"] and sample["dask"]["done"] and sample["dask"]["nodes"]

    until(is_sampled, "a sample")
    seen = {"status-live": box.cli("status", "--json").exits(0).stdout}
    seen["reply-status"] = json.dumps(request(box.job, "status"))
    seen["reply-stop"] = json.dumps(request(box.job, "stop"))
    job.exits(143)
    seen["status-ended"] = box.cli("status", "--json").exits(0).stdout
    seen["state"] = next(box.job.glob("logs/attempts/*/state.json")).read_text()
    seen["marker"] = (box.job / "logs/done.txt").read_text()
    return seen


def differences(old, new, path=""):
    """Keys may be added. None may go, or change its type."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{path}.{key} is gone" for key in old if key not in new]
        return missing + [
            d for key in old.keys() & new.keys() for d in differences(old[key], new[key], f"{path}.{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and old and new:
        return differences(old[0], new[0], f"{path}[0]")
    are_numbers = {type(old), type(new)} <= {int, float}
    return (
        [] if are_numbers or (type(old), old == []) == (type(new), new == []) else [f"{path}: {old!r} became {new!r}"]
    )


def test_a_job_shows_what_the_release_showed(box):
    seen = observe(box)
    for name, content in seen.items():
        assert differences(json.loads((RECORDED / f"{name}.json").read_text()), json.loads(content), name) == []
    varying = ('  "job_id"', '  "attempt"', '  "written_by"', '  "finished"')
    old, new = (
        [line.partition(":")[0] if line.startswith(varying) else line for line in marker.splitlines()]
        for marker in ((RECORDED / "marker.json").read_text(), seen["marker"])
    )
    assert new == old


@pytest.mark.parametrize("job_is_old", [True, False], ids=["old job", "old command line"])
def test_the_command_line_of_one_release_meets_a_live_job_of_the_other(box, job_is_old):
    old = environments.released()
    as_old = {"PATH": f"{old}:{box.environ['PATH']}"}
    job_env, cli_env = (as_old, {}) if job_is_old else ({}, as_old)
    job = box.run(HOLDING, "--workers", 1, env=job_env).says("holding")
    seen = box.cli("status", "--json", env=cli_env).json()
    assert (seen["state"], seen["nodes"][0]["workers"]) == ("running", 1)
    script = box.script("print(Client().submit(abs, -4).result())")
    assert box.cli("exec", "--", "python", script, env=cli_env).exits(0).stdout == "4\n"
    for command in ("status", "list", "logs", "report"):
        box.cli(command, env=cli_env).exits(0)
    box.cli("stop", env=cli_env).exits(0).says("interrupted")
    job.exits(143)
    box.ended("interrupted", 143, "stop")


@pytest.mark.parametrize("environ", [{}, {"CURATOR_CLUSTER_MIN_NODES": 1}], ids=["plain", "by the marker"])
def test_the_releases_job_script_runs_this_package(slurm, environ):
    for name in ("start-slurm.sh", "container-entrypoint.sh"):
        slurm.write(f"scripts/{name}", (environments.released_source() / "scripts" / name).read_bytes())
    script = slurm.script("sys.exit(Client().submit(abs, -7).result())")
    assert slurm.sbatch("scripts/start-slurm.sh", "python", script, env=environ)[0] == 7
    slurm.ended("failed", 7)


def test_a_batch_script_that_the_release_queued_runs_this_package(slurm):
    python = str(environments.build("site") / "python")
    file = slurm.job_file(num_nodes=2, run="exit $((3 + 4 * RANK))", slurm={"python": python, "requeue": 1, "time": 60})
    job = slurm.start(environments.released() / "curator-cluster", "submit", file, "--wait")
    assert job.code in (3, 7)
    assert slurm.testbed.ended_job(slurm.marker()["job_id"]) == ("FAILED", job.code)


def test_a_job_that_slurm_suspends_goes_on_when_it_is_resumed(slurm, testbed):
    script = HOLDING + "    print('still', len(client.run(os.getpid)))"
    job = slurm.run(script, "--silence-timeout", 8, "--stall-timeout", 1, launcher=["srun", "-N2"]).says("holding")
    testbed("run", "scontrol", "suspend", slurm.job.name)
    until(lambda: {process.status() for process in slurm.guard_and_node()} == {"stopped"}, "the suspension")
    testbed("run", "sleep", 12)  # the fault itself: longer than every timeout of the job
    testbed("run", "scontrol", "resume", slurm.job.name)
    slurm.release()
    job.exits(0).says("still 2")
    slurm.ended("succeeded", 0)
