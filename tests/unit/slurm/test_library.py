"""Functions of the batch scripts' shell library, each run by a real bash."""

import json
import os
import re
import subprocess

import pytest

from curator_cluster.machine.placement import Holding, Placement
from curator_cluster.slurm import joiner_flags, library, scontrol
from support.harness import ROOT
from support.job_files import request


def test_each_script_fits_a_screen_and_the_entrypoint_has_the_librarys_function():
    assert max(len(script.read_text().splitlines()) for script in ROOT.glob("scripts/*")) <= 60
    function = re.search(r"(?ms)^prefer_image\(\).*?^}", library.FILE.read_text())[0]
    assert function in (ROOT / "scripts/container-entrypoint.sh").read_text()


def bash(commands, folder, **environ):
    script = f"set -eu\nsource {library.FILE}\n{commands}"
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
    ("fields", "exclusive", "nodes", "on_first", "flags"),
    [
        ("NO N/A N/A N/A 2", "", ["gpu:a100:8(S:0,1)"] * 2, 8, "--gres=gpu:8"),
        ("NO N/A N/A N/A 2", "NODE|", ["gpu:1g.5gb:2,gpu:a:1"] * 2, 3, "--gres=gpu:3"),
        ("NO N/A N/A N/A 2", "", ["gpu:2", "gpu:4"], 2, "--gpus=6"),
        ("NO N/A N/A N/A 2", "", ["(null)", "gpu:2"], 0, "--gpus=2"),
        ("NO N/A N/A N/A 2", "", ["shard:8", "(null)"], 0, ""),
        ("NO gres/gpu:1,gres/nic:2 N/A N/A 2", "", ["gpu:4,nic:2"] * 2, 4, "--gres=gpu:4,nic:2"),
        ("NO gres/gpu:1 N/A N/A 2", "NO|", ["gpu:2", "gpu:4"], 1, "--gres=gpu:1"),
        ("OK gres:nic:1 gres:gpu:3 N/A 2", "", [], 2, "--gpus=3 --gres=nic:1"),
        ("NO N/A N/A cpu=1,gres/gpu:a100=1 3", "NO|", [], 2, "--gpus=3"),
        ("OK N/A N/A N/A 2", "", [], 0, ""),
        ("'' '' '' '' ''", "", [], 2, "--gres=gpu:2"),  # squeue did not answer
    ],
)
def test_the_step_asks_for_every_gpu_of_the_job(tmp_path, fields, exclusive, nodes, on_first, flags):
    """Slurm's answers are given, as the testbed's nodes are all alike."""
    answers = 'job_fields() { echo "$EXCLUSIVE"; }; slurm() { echo "$NODES"; }'
    environ = {"EXCLUSIVE": exclusive, "NODES": "\n".join(f"n{at} {gres}" for at, gres in enumerate(nodes))}
    environ |= {"SLURM_GPUS_ON_NODE": str(on_first), "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "n[0-1]"}
    done = bash(f'{answers}; srun=(srun); ask_for_gpus {fields}; echo "${{srun[@]:1}}"', tmp_path, **environ)
    assert (done.stdout.strip(), done.stderr) == (flags, "")


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ("OverSubscribe=NO MinCPUsNode=4 MinMemoryNode=0", "--exclusive --mem=0 --mincpus=4"),
        ("OverSubscribe=NO Exclusive=NODE MinCPUsNode=4", "--exclusive --mincpus=4"),
        ("OverSubscribe=NO Exclusive=NO MinMemoryCPU=2G", "--mem-per-cpu=2048 --cpus-per-task=3"),
        ("MinMemoryCPU=2.50G", "--mem-per-cpu=2560 --cpus-per-task=3"),
        ("MinMemoryNode=62.50G", "--mem=64000 --cpus-per-task=3"),
        ("MinMemoryNode=1.50T", "--mem=1572864 --cpus-per-task=3"),
        ("MinMemoryNode=700M", "--mem=700 --cpus-per-task=3"),
        ("JobName=a Partition=gpu\nQOS=x UserId=u(1) GroupId=g(1) MCS_label=N/A QOS=b", "--qos=b --cpus-per-task=3"),
        ("Command=/x Network=y WorkDir=/a MemPerTres=gres/gpu:1 StdIn=/dev/null", "--cpus-per-task=3"),
        ("FedOrigin=there FedViableSiblings=here,there", "--clusters=here --cpus-per-task=3"),
        ("MinMemoryNode=0 MemPerTres=gres/gpu:1024", "--mem-per-gpu=1024 --cpus-per-task=3"),
        ("Partition=a Account=(null) WCKey=*b", "--partition=a --cpus-per-task=3"),
        ("Features=[r1|r2]&ib", "--constraint=r2&ib --cpus-per-task=3"),
        ("Comment=a B=c  StdErr=/x", "--comment=a B=c --cpus-per-task=3"),
        ("JOB_GRES=gpu:4 GRES=gpu:a100:2(IDX:0,3),nic(CNT:1)", "--gres=gpu:a100:2,nic:1 --cpus-per-task=3"),
        ("TimeLimit=00:30:00 EndTime=2800", "--cpus-per-task=3 --time=30"),
        ("TimeLimit=UNLIMITED EndTime=99999", "--cpus-per-task=3"),
    ],
)
def test_a_further_node_is_asked_for_like_the_first(fields, flags):
    made = joiner_flags.of(scontrol.JobDescription("7", f"JobId=7 {fields} "), 3, ["r2", "ib"], "here", now=1000)
    assert " ".join(made) == f"--nodes=1 --ntasks=1 --no-requeue --export=ALL {flags}"


@pytest.mark.parametrize(
    ("answer", "on_n1"),
    [
        (node_line("n[1-2]", "gpu:a100:8(IDX:0-7)"), 8),
        (node_line("n1", "gpu:2(IDX:0,3)") + node_line("n2", "gpu:1(IDX:0)"), 2),
        (node_line("n1", "") + node_line("n2", "gpu:2(IDX:0-1)"), 0),
        (node_line("n1", "gpu:1g.5gb:2(IDX:0,1),gpu:a:1(IDX:2)"), 3),
        (node_line("n1", "gpu:4(IDX:0-3),nic:2(IDX:0-1)"), 4),
        (node_line("n1", "shard:2(1/4,1/4)"), 0),
    ],
    ids=["even", "uneven", "one has none", "MIG", "other resources", "shards"],
)
def test_a_node_reads_what_the_job_holds_there(answer, on_n1):
    answer = f"JobId=7 JobName=x EndTime=1800000000 Deadline=N/A{answer} "
    other_element = "JobId=70 JobName=x EndTime=5 " + node_line("n1", "gpu:9(IDX:0-8)")
    place = scontrol.with_answer(Placement("slurm", "7", "7.0.0", name="n1"), f"{other_element}\n{answer}\n")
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
    assert f"\ncontainer=(use_apptainer {meant} " in request("slurm", content).text


@pytest.mark.parametrize(
    ("environ", "label"),
    [
        ({}, "7"),
        ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, "7_3"),
        ({"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "3"}, "7"),  # which may be those of the job that queued it
    ],
)
def test_a_job_never_names_its_whole_array(tmp_path, environ, label):
    assert bash("own_job", tmp_path, SLURM_JOB_ID="7", **environ).stdout.strip() == label


def test_a_sites_oom_kill_step_does_not_reach_the_step(tmp_path):
    environ = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_OOM_KILL_STEP": "1"}
    assert bash("slurm() { :; }; prepare_step; printenv SLURM_OOM_KILL_STEP", tmp_path, **environ).stdout == "0\n"


def test_a_joiner_keeps_the_way_to_slurm_and_nothing_else_of_its_job(tmp_path):
    kept = {"SLURM_CONF_SERVER": "ctl:6817", "SLURM_JWT": "token"}
    commands = "broker=. broker_logs=. joiner_name=j; slurm() { env | grep ^SLURM | sort; }; queue_joiner attempt"
    said = bash(commands, tmp_path, SLURM_JOB_ID="7", **kept).stdout
    assert said.split() == [f"{name}={value}" for name, value in kept.items()]


def test_a_broker_that_gets_no_calls_lists_its_folder_ever_more_rarely(tmp_path):
    commands = """
        broker=. looks=0
        kill() { ((looks++ < 400)); }
        sleep() { echo "$1"; }
        take_calls
    """
    pauses = list(map(float, bash(commands, tmp_path).stdout.split()))
    assert (len(pauses), pauses == sorted(pauses), pauses[0] < 0.1, 2 <= pauses[-1] < 2.5) == (400, True, True, True)
