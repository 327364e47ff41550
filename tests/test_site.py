"""Flags and variables that real Slurm sites add. All that was granted is used, and nothing else."""

import json
import os
import re
import subprocess
import sys

import pytest
from harness import ROOT
from test_gpu import SHOW, rig
from test_jobfile import request

from curator_cluster.machine.placement import Holding, Placement
from curator_cluster.platforms.slurm.batch_script import shell_functions
from curator_cluster.slurm import allocation

CPUS = len(os.sched_getaffinity(0))  # each node has them all
WHOLE = [(CPUS, ["0", "1"])] * 2
NO_DASK = {"CURATOR_CLUSTER_MODE": "per-node"}
# Each of these would shrink, refuse or divert the step.
SRUN_INPUTS = {
    "SRUN_CPUS_PER_TASK": 1,
    "SLURM_CPUS_PER_TASK": 1,
    "SLURM_CPU_BIND": "cores",
    "SLURM_HINT": "nomultithread",
    "SLURM_EXACT": 1,
    "SLURM_GRES": "none",
    "SLURM_STEP_GRES": "none",
    "SLURM_GPU_BIND": "single:1",
    "SLURM_NTASKS_PER_GPU": 1,
    "SLURM_TRES_PER_TASK": "cpu=1",
    "SLURM_DISTRIBUTION": "arbitrary",
    "SRUN_EXPORT_ENV": "NONE",
    "SLURM_LABELIO": 1,
    "SLURM_STDOUTMODE": "/dev/null",
    "SRUN_OUTPUT": "/dev/null",
    "SLURM_MEM_PER_CPU": 100,
    "SLURM_MEM_PER_GPU": 100,
    "SLURM_WORKING_DIR": "/",
    "SLURM_TEST_EXEC": 1,
    "SRUN_CONTAINER": "/no/bundle",
    "SLURM_KILL_BAD_EXIT": 1,
    "SLURM_WAIT": 1,
}


def held(slurm):
    return [(node["cpus"], node["gpu_ids"]) for node in slurm.state()["nodes"]]


def start(slurm, way, flags, environ=()):
    """Run a job whose sbatch gets `flags`, and return its output."""
    environ = {**NO_DASK, **dict(environ)}
    if way == "submit":
        file = slurm.job_file(num_nodes=2, run="echo ran", slurm={"options": flags.split()})
        return slurm.cli("submit", file, "--wait", env=environ).exits(0).stdout
    slurm.copy("scripts")
    code, _, output = slurm.sbatch(*flags.split(), "scripts/start-slurm.sh", "echo", "ran", env=environ)
    assert code == 0, output
    return output


each_way = pytest.mark.parametrize("way", ["script", "submit"])


@each_way
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--gres=gpu:1",
        "--ntasks-per-node=2 --gpus-per-task=1",
        "--ntasks-per-gpu=1 --gres=gpu:2",
        "--ntasks-per-node=2 --cpus-per-task=1 --exclusive",
        "--hint=nomultithread",
        "--gpus-per-node=1 --cpus-per-gpu=1 --gpu-bind=single:1 --exclusive",
    ],
)
def test_the_step_holds_every_cpu_and_gpu_of_the_job(slurm, way, flags):
    output = start(slurm, way, flags)
    assert held(slurm) == WHOLE
    assert "warning" not in output


@each_way
def test_no_variable_that_srun_reads_changes_the_step(slurm, way):
    output = start(slurm, way, "", SRUN_INPUTS)
    assert held(slurm) == WHOLE
    assert [node["memory"] for node in slurm.state()["nodes"]] == [8 * 2**30] * 2
    assert "ran" in output.splitlines()
    assert "warning" not in output


@pytest.mark.parametrize("flags", ["", "--gres=gpu:a100:1", "--hint=nomultithread"])
def test_a_site_that_binds_to_cores_and_has_hyperthreads_and_gpu_types(slurm, testbed, flags):
    testbed.become(conf="TaskPluginParam=cores", threads=2, gpu_type="a100")
    assert "warning" not in start(slurm, "script", flags)
    assert held(slurm) == WHOLE


@pytest.mark.parametrize("kind", ["", "a100:"])
def test_nodes_with_different_grants_each_use_their_own(slurm, testbed, kind):
    if kind:
        testbed.become(gpu_type="a100")
    options = {"ntasks": 3, "gpus-per-task": f"{kind}1", "cpus-per-task": 1}
    file = slurm.job_file(num_nodes=2, run="echo $SLURM_CPUS_PER_TASK asked", slurm={"options": options})
    assert "1 asked" in slurm.cli("submit", file, "--wait").exits(0).stdout.splitlines()
    assert held(slurm) == [(2, ["0", "1"]), (1, ["0"])]


def test_the_job_script_with_no_flags_starts_a_worker_on_each_gpu(slurm):
    rig(slurm)
    slurm.copy("scripts")
    _, _, output = slurm.sbatch("scripts/start-slurm.sh", "python", slurm.script(SHOW))
    workers = json.loads(re.search(r"^\[.*", output, re.MULTILINE)[0])
    assert [(w["host"], w["gpu"]) for w in workers] == [(node, gpu) for node in ("n1", "n2") for gpu in "01"]


@pytest.mark.parametrize(
    ("allocated", "step", "cure"),
    [
        ("", "--exclusive", "none of the job's 2 GPUs on n1, and the rest is billed unused: pass --gres=gpu:2"),
        ("--exclusive", "-n1 --gres=gpu:1", "1 of the job's 2 GPUs on n1, and the rest is billed unused: pass --gres"),
        ("--exclusive", "-n1 -c1", f"1 of the job's {CPUS} CPUs on n1, and the rest is billed unused: pass --cpus-per"),
        ("--exclusive", "-n1 --hint=nomultithread", "pass --cpu-bind=none to srun"),
        ("-N2", "-N1", "1 of the job's 2 nodes, and the rest is billed unused: pass --nodes=2"),
        ("-N1 : -N1", "", "1 of the job's 2 nodes, and the rest is billed unused: pass --het-group"),
        ("--mem=4G", "--mem=1G", "1 GiB of the job's 4 GiB of memory on n1, and the rest is billed unused: pass --mem"),
    ],
    ids=["no GPU", "one GPU", "CPUs", "binding", "nodes", "components", "memory"],
)
def test_a_step_that_holds_less_than_its_job_names_the_flag(slurm, allocated, step, hint):
    salloc = ["salloc", *allocated.split()] if allocated else []
    slurm.start(*salloc, "srun", *step.split(), "curator-cluster", "run", "true", env=NO_DASK).exits(0).says(hint)


@pytest.mark.parametrize(("device", "used"), [(None, "cpu"), ("gpu", "gpu")])
def test_gpus_that_were_not_granted_are_taken_only_on_request(slurm, device, used):
    rig(slurm)
    environ = {"DEVICE": device, "FAKE_GPUS": "1000,1000"}
    job = slurm.start("srun", "-c1", "curator-cluster", "run", "true", env=environ).exits(0)
    assert slurm.state()["nodes"][0]["device"] == used
    assert ("using 2 GPUs that Slurm did not grant on n1" in job.stderr) == (used == "gpu")
    assert ("no GPU is granted; DEVICE=gpu would take the 2" in job.stderr) == (used == "cpu")


@pytest.mark.parametrize("way", ["script", "submit", "srun"])
def test_every_node_knows_the_time_limit(slurm, way):
    slurm.copy("scripts")
    show = "echo left $((CURATOR_CLUSTER_DEADLINE - $(date +%s)))"
    environ = {**NO_DASK, "CURATOR_CLUSTER_WARN_BEFORE": 10, "SCRIPT_COMMAND": show}
    if way == "script":
        output = slurm.sbatch("-t5", "scripts/start-slurm.sh", env=environ)[2]
    elif way == "submit":
        file = slurm.job_file(num_nodes=2, run=show, slurm={"time": 5, "warn_before": 10})
        output = slurm.cli("submit", file, "--wait").exits(0).stdout
    else:
        output = slurm.start("srun", "-N2", "-t5", "curator-cluster", "run", env=environ).exits(0).output
    assert [100 < int(left) <= 300 for left in re.findall(r"left (-?\d+)", output)] == [True, True], output
    assert "has no effect" not in output


@pytest.mark.parametrize(
    ("environ", "options", "kept"),
    [
        ({"SBATCH_EXPORT": "NONE"}, {}, ""),
        ({"SBATCH_EXPORT": "MINE"}, {}, "mine"),
        ({}, {"export": "NONE"}, ""),
        ({"SBATCH_ARRAY_INX": "0-1", "SBATCH_WAIT": 1, "SBATCH_ERROR": "/dev/null", "SBATCH_OUTPUT": "x"}, {}, "mine"),
        (
            {"SBATCH_GPUS": 4, "SBATCH_CPUS_PER_GPU": 9, "SBATCH_MEM_PER_CPU": "9G", "SBATCH_CONTAINER": "/x"},
            {},
            "mine",
        ),
    ],
)
def test_no_variable_that_sbatch_reads_loses_a_secret_or_changes_the_job(slurm, environ, options, kept):
    content = {"secrets": {"TOKEN": "s3,c=ret"}, "run": 'echo "[${TOKEN^^}] [$MINE] [$SLURM_ARRAY_JOB_ID]" >&2; exit 3'}
    file = slurm.job_file(**content, slurm={"gpus": 1, "cpus": 1, "memory": 1, "options": options})
    environ = {"MINE": "mine", "LOGDIR": "elsewhere", **environ}
    slurm.cli("submit", file, env=environ).exits(0)
    assert slurm.testbed.ended_job(json.loads((slurm.job / "job.json").read_text())["id"]) == ("FAILED", 3)
    assert f"[S3,C=RET] [{kept}] []" in (slurm.job / "output.log").read_text()
    assert [json.loads(path.read_text())["exit_code"] for path in slurm.dir.glob("elsewhere/done.txt")] == [3]


def test_the_job_script_says_when_sbatch_drops_the_users_variables(slurm):
    slurm.copy("scripts")
    slurm.sbatch("scripts/start-slurm.sh", "true", env={"SBATCH_EXPORT": "NONE"})
    assert "use sbatch --export=ALL" in slurm.batch_output


def test_memory_for_each_cpu_works_once_the_line_that_the_manual_names_is_deleted(slurm):
    assert "delete the line `#SBATCH --mem=0`" in " ".join((ROOT / "docs/slurm.md").read_text().split())
    script = (ROOT / "scripts/start-slurm.sh").read_text().replace("#SBATCH --mem=0\n", "")
    assert slurm.sbatch("--mem-per-cpu=1G", slurm.write("mine.sh", script), "true", env=NO_DASK)[0] == 0
    assert [node["memory"] for node in slurm.state()["nodes"]] == [CPUS * 2**30] * 2


def test_the_users_own_task_epilog_still_runs(slurm):
    epilog = slurm.write("epilog.sh", f'#!/bin/sh\ntouch "{slurm.dir}/epilog-$SLURM_NODEID"\n')
    epilog.chmod(0o755)
    start(slurm, "script", "", {"SLURM_TASK_EPILOG": epilog})
    assert sorted(path.name for path in slurm.dir.glob("epilog-*")) == ["epilog-0", "epilog-1"]
    assert not list(slurm.job.rglob("exited_*"))


def test_the_scripts_hold_the_current_shell_functions():
    sys.path.insert(0, str(ROOT / "tools"))
    from make_scripts import assembled

    for script in ROOT.glob("scripts/*.sh"):
        assert script.read_text() == assembled(script), "run `make scripts`"


def bash(commands, folder, **environ):
    script = f"set -eu\n{shell_functions('step.sh', 'image.sh', 'container.sh')}\n{commands}"
    environ = {"PATH": os.environ["PATH"], "HOME": str(folder), **environ}
    return subprocess.run(["bash", "-c", script], cwd=folder, env=environ, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("image.sqsh", "{}/image.sqsh"),
        ("./image.sqsh", "{}/image.sqsh"),
        ("~/image.sqsh", "{}/image.sqsh"),
        ("file://{}/image.sqsh", "{}/image.sqsh"),
        ("plain-file", "{}/plain-file"),
        ("python:3.12-slim", "python:3.12-slim"),
        ("rapidsai/base:26.06", "rapidsai/base:26.06"),
        ("docker.io/rapidsai/base:26.06", "rapidsai/base:26.06"),
        ("docker.io#rapidsai/base", "rapidsai/base"),
        ("docker://python:3.12", "python:3.12"),
        ("docker:rapidsai/base", "rapidsai/base"),
        ("example.com/team/curator:1", "example.com#team/curator:1"),
        ("docker://example.com/team/curator:1", "example.com#team/curator:1"),
        ("example.com#team/curator:1", "example.com#team/curator:1"),
        ("me@example.com:5005/curator", "me@example.com:5005#curator"),
        ("localhost/curator", "localhost#curator"),
        ("example.com/curator:1@sha256:ab12", "example.com#curator:sha256:ab12"),
        ("ubuntu@sha256:ab12", "ubuntu:sha256:ab12"),
        ("dockerd://example.com/curator", "dockerd://example.com/curator"),
    ],
)
def test_an_image_is_spelled_as_pyxis_wants_it(tmp_path, typed, meant):
    for name in ("image.sqsh", "plain-file"):
        (tmp_path / name).touch()
    assert bash('pyxis_image "$IMAGE"', tmp_path, IMAGE=typed.format(tmp_path)).stdout == meant.format(tmp_path)


def test_a_missing_image_file_is_named_and_not_sent_to_a_registry(tmp_path):
    done = bash("use_pyxis imgae.sqsh /; echo went on", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"there is no image {tmp_path}/imgae.sqsh" in done.stderr


@pytest.mark.parametrize(
    ("gpus", "given", "exported"),
    [
        (2, {}, "all compute,utility"),
        (2, {"NVIDIA_VISIBLE_DEVICES": "void", "NVIDIA_DRIVER_CAPABILITIES": "video"}, "all compute,utility,video"),
        (2, {"NVIDIA_VISIBLE_DEVICES": "1", "NVIDIA_DRIVER_CAPABILITIES": "all"}, "1 all"),
        (0, {}, ""),
    ],
)
def test_a_job_with_gpus_asks_enroot_for_the_driver(tmp_path, gpus, given, exported):
    commands = f"job_gpus={gpus}; use_pyxis ubuntu /; printenv NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES"
    assert bash(commands, tmp_path, **given).stdout.split() == exported.split()


def node_line(nodes, resources):
    return f" Nodes={nodes} CPU_IDs=0-7 Mem=1024 GRES={resources}"


@pytest.mark.parametrize(
    ("answer", "flag", "on_n1"),
    [
        (" JOB_GRES=gpu:a100:16" + node_line("n[1-2]", "gpu:a100:8(IDX:0-7)"), "--gres=gpu:8", 8),
        (" JOB_GRES=gpu:3" + node_line("n1", "gpu:2(IDX:0,3)") + node_line("n2", "gpu:1(IDX:0)"), "--gpus=3", 2),
        (" JOB_GRES=gpu:2" + node_line("n1", "") + node_line("n2", "gpu:2(IDX:0-1)"), "--gpus=2", 0),
        (" JOB_GRES=gpu:1g.5gb:2,gpu:a:1" + node_line("n1", "gpu:1g.5gb:2(IDX:0,1),gpu:a:1(IDX:2)"), "--gres=gpu:3", 3),
        (
            " JOB_GRES=gpu:4,nic:2"
            + node_line("n1", "gpu:4(IDX:0-3),nic:2(IDX:0-1)")
            + " TresPerNode=gres/gpu:1,gres/nic:2",
            "--gres=gpu:4,nic:2",
            4,
        ),
        (" JOB_GRES=shard:2" + node_line("n1", "shard:2(1/4,1/4)"), "", 0),
        (" JOB_GRES=(null)" + node_line("n1", ""), "", 0),
    ],
    ids=["even", "uneven", "one has none", "MIG", "other resources", "shards", "none"],
)
def test_scontrols_account_of_gpus_is_read_in_the_script_and_on_the_node(tmp_path, answer, flag, on_n1):
    answer = f"JobId=7 JobName=x EndTime=1800000000 Deadline=N/A{answer} "
    assert bash('srun=(srun); ask_for_gpus "$JOB"; echo "${srun[@]:1}"', tmp_path, JOB=answer).stdout.strip() == flag
    other_element = "JobId=70 JobName=x EndTime=5 " + node_line("n1", "gpu:9(IDX:0-8)")
    place = allocation.with_answer(Placement("slurm", "7", "7.0.0", name="n1"), f"{other_element}\n{answer}\n")
    assert (place.deadline, place.job_holds) == (1800000000, Holding(gpus=on_n1, memory=2**30))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("example.com#team/curator:1", "docker://example.com/team/curator:1"),
        ("docker:python:3.12", "docker://python:3.12"),
        ("oras://example.com/curator", "oras://example.com/curator"),
        ("file:///images/a.sif", "/images/a.sif"),
    ],
)
def test_an_image_is_spelled_as_apptainer_wants_it(typed, meant):
    content = json.dumps({"run": "x", "slurm": {"container": "apptainer", "image": typed}})
    assert f"\nuse_apptainer {meant} " in request("slurm", content).text
