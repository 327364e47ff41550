"""Flags and variables that real Slurm sites add. All that was granted is used, and nothing else."""

import json
import os
import re

import pytest

from curator_cluster.slurm import library
from support import environments
from support.gpu import SHOW, rig
from support.harness import ROOT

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
    ("allocated", "step", "hint"),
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
    assert ("using 2 GPUs that Slurm did not allocate on n1" in job.stderr) == (used == "gpu")
    assert ("no GPU is allocated; DEVICE=gpu would take the 2" in job.stderr) == (used == "cpu")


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


@pytest.mark.parametrize("library_is", ["installed", "beside it", "nowhere"])
def test_a_job_script_works_when_it_is_copied_alone(slurm, library_is):
    """In the last two rows the batch host has no package, as where only the image has it."""
    script = slurm.write("far away/start.sh", (ROOT / "scripts/start-slurm.sh").read_bytes())
    program = slurm.write("entry.sh", f'exec {environments.build("bare")}/curator-cluster run "$@"')
    environ = {**NO_DASK, **({} if library_is == "installed" else {"PATH": "/usr/bin:/bin"})}
    if library_is == "beside it":
        script = slurm.write("mine/start.sh", script.read_bytes())
        slurm.write(f"mine/{library.NAME}", library.FILE.read_bytes())
    code, _, output = slurm.sbatch(script, "echo", "ran", env={**environ, "CONTAINER_ENTRYPOINT": program})
    assert (code, "copy curator-cluster-lib.sh" in output) == ((2, True) if library_is == "nowhere" else (0, False))


def test_an_entrypoint_of_ones_own_that_fails_after_its_cluster_fails_the_job(slurm):
    slurm.copy("scripts")
    program = slurm.write("entry.sh", 'curator-cluster run "$@"; exit 9')
    assert slurm.sbatch("scripts/start-slurm.sh", "true", env={**NO_DASK, "CONTAINER_ENTRYPOINT": program})[0] == 9
