"""What the first release (commit 74bba8c) showed and stored, and what it left queued or running, still works.

tests/data/release-1 was recorded from that release by `observe`, and is never regenerated.
"""

import json
import re
import shutil
import socket
import sys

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


# Run by each release's own Python. Each setting is tried with every text, under each of its variables.
OFFERED = """
    import inspect, json
    import curator_cluster as cc
    from curator_cluster import cli, errors, settings
    from curator_cluster.jobfile.sections import PLATFORM_KEYS

    TYPED = ["0", "2", "90", "on", "No", "auto", "cpu", "GPU", "tcp", "per-gpu", "interface", "72GiB", "0.9", "90%"]
    TYPED += ["5m", "1:30:00", "0,2,1", "eth0", "a.b c", '{"A": "b"}']
    offered = [*cc.__all__, *(f"{key}: {value}" for key, values in PLATFORM_KEYS.items() for value in values)]
    for function in (cc.connect, errors.Problem):
        parameters = enumerate(inspect.signature(function).parameters.values())
        offered += [f"{function.__name__} {at} {one.name} {one.kind} {one.default}" for at, one in parameters]
    for name, command in cli.main.commands.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        offered += [f"{name} argument {at} {one.required} {one.nargs}" for at, one in enumerate(arguments)]
        for option in (one for one in command.params if one not in arguments):
            offered += [f"{name} {flag} {option.is_flag} {option.multiple} {option.required}" for flag in option.opts]
    for name, declared in settings.SETTINGS.items():
        for variable in declared.variables:
            for typed in TYPED:
                read = settings.resolve({}, {variable: typed})
                if name in read.origins:
                    offered.append(f"{variable}={typed} gives {name} {getattr(read, name)!r}")
    print(json.dumps(offered))
"""


def test_every_command_flag_variable_and_function_of_the_release_means_the_same(box):
    script = box.write("offered.py", OFFERED)
    old, new = (box.start(python, script).json() for python in (environments.released() / "python", sys.executable))
    assert {"logs -f True False False", "DEVICE=GPU gives device 'gpu'"} <= set(old)
    # The release took any text for an interface, and failed on the nodes. Now that fails at once.
    no_interfaces = ("gives interface 'a.b c'", """gives interface '{"A": "b"}'""", "PROTOCOL=tcp gives protocol 'tcp'")
    assert sorted(lost for lost in set(old) - set(new) if not lost.endswith(no_interfaces)) == []


def test_the_releases_job_files_ask_for_the_same(box):
    """Those of its examples and its manual, on each platform that they have a section for."""
    source = environments.released_source()
    shutil.copytree(source / "examples", box.dir / "examples")
    for index, block in enumerate(re.findall(r"```yaml\n(.*?)```", (source / "docs/job-files.md").read_text(), re.S)):
        box.write(f"examples/jobs/manual-{index}.yaml", block)
    compared = 0
    for file in sorted(box.dir.glob("examples/jobs/*.yaml")):
        for platform in re.findall(r"^(slurm|ssh|vertex):", file.read_text(), re.MULTILINE) or ["local"]:
            words = ["submit", file, "--on", platform, "--dry-run"]
            old, new = box.start(environments.released() / "curator-cluster", *words), box.cli(*words)
            asked = asked_for(old.exits(0).stdout)
            assert asked, old.stdout
            # The release read `cpus: 4+` as exactly four, and left the rest of a whole node idle.
            corrected = {"#SBATCH --cpus-per-task=4"} if (file.name, platform) == ("anywhere.yaml", "slurm") else set()
            assert asked - asked_for(new.exits(0).stdout) == corrected, (file.name, platform)
            compared += 1
    assert compared == 15


def asked_for(request):
    """Its machines, its ranks and links, and its settings."""
    machines = (
        r"^#SBATCH (?!--output).*|(?:machineType|acceleratorType|acceleratorCount|replicaCount|imageUri)\W+[\w-]+"
    )
    settings = r"CURATOR_CLUSTER_(?:COMMAND|SETUP|MODE|DEVICE|RANK_MAP|RMM_POOL_SIZE|WARN_BEFORE)=.*"
    return set(
        re.findall(rf"{machines}|{settings}|^\d+ +\S+ +\d.*|^[a-z]+ +[a-z]+ +\d+ +[\d.]+$", request, re.MULTILINE)
    )


@pytest.mark.extras
def test_the_releases_example_gives_its_result(box):
    shutil.copytree(environments.released_source() / "examples", box.dir / "examples")
    box.cli("submit", "examples/jobs/local.yaml", "--wait").exits(0).says("8450 are unique")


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
    python = str(environments.build("bare") / "python")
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
