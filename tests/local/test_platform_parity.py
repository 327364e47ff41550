"""One job file on this machine: its command sees what it sees on any other platform."""

import json
import os
import re

import pytest

from support.clouds import AS_LIST


@pytest.mark.parametrize(("content", "is_ignored"), [("run: x", True), (AS_LIST, False)], ids=["task", "Vertex AI's"])
def test_a_region_on_the_command_line_reaches_skypilot_or_gets_a_warning(box, content, is_ignored):
    job = box.cli("submit", box.write("job.yaml", content), "--on", "skypilot", "--region", "us-a1", "--dry-run").exits(
        0
    )
    assert ("so they are ignored" in job.stderr, "gcp/us-a1" in job.stdout) == (is_ignored, not is_ignored)


LATIN = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    ("file", "words", "environ"),
    [
        ("job.yaml", ["--env", f"A={LATIN}"], {"B": ""}),
        ("job.yaml", ["--env", "A"], {"A": LATIN, "B": ""}),
        ("job.yaml", [], {"B": LATIN}),
        ("job.yaml", ["--set", f"run={LATIN}"], {"B": ""}),
        ("job.yaml", ["--project", LATIN], {"B": ""}),
        ("job.yaml", [], {"B": "", "BASE_JOB_DIR": LATIN}),
        (f"{LATIN}.yaml", [], {"B": ""}),
    ],
    ids=["--env", "exported", "secret", "--set", "--project", "folder", "file's name"],
)
def test_bytes_that_are_not_text_are_refused_plainly(box, file, words, environ):
    box.write(file, "run: x\nsecrets: {B: }")
    said = box.cli("submit", file, "--on", "slurm", *words, env=environ).exits(2).stderr
    assert re.search("not UTF-8|cannot be passed", said) and "Traceback" not in said


OWN = {"DEVICE": "cuda", "JOB_DIR": "results", "LOGDIR": "l", "INTERFACE": "web", "SCRIPT_COMMAND": "no", "RANK": "r"}


def seen_by_command(box, *words, gpus="", **content):
    dump = 'python -c \'import json, os; json.dump(dict(os.environ), open("seen.json", "w"))\''
    content = {"stages": [{**content.pop("stage"), "name": "a", "run": dump}]} if "stage" in content else content
    file = box.job_file(**content, **({} if "stages" in content else {"run": dump}))
    box.cli("submit", file, "--wait", *words, env={"CUDA_VISIBLE_DEVICES": gpus}).exits(0)
    return json.loads((box.dir / "seen.json").read_text())


@pytest.mark.parametrize(
    "content",
    [{"envs": OWN}, {"secrets": OWN}, {"envs": OWN, "activate": "true"}, {"stage": {"envs": OWN}}],
    ids=["envs", "secrets", "activate", "a stage"],
)
def test_a_plain_tasks_variables_are_its_own(box, content):
    seen = seen_by_command(box, **content)
    assert OWN.items() <= seen.items()
    assert not {"CURATOR_CLUSTER_PLAIN_TASK", "CURATOR_CLUSTER_ENV_NAMES"} & seen.keys()
    assert not (box.dir / "results").exists()
    box.ended("succeeded", 0)


def test_with_a_cluster_section_they_are_our_settings(box):
    box.cli("submit", box.job_file(run="x", envs={"DEVICE": "cuda"}, cluster={})).exits(2).says("DEVICE='cuda'")


@pytest.mark.parametrize(
    ("content", "gpus", "has_them"),
    [
        ({}, "0,1", False),
        ({"stage": {}}, "0,1", False),
        ({}, "0", True),
        ({"cluster": {"mode": "per-node"}}, "0,1", True),
    ],
)
def test_a_plain_task_with_several_gpus_does_not_look_as_if_torchrun_had_started_it(box, content, gpus, has_them):
    seen = seen_by_command(box, "--env", "MASTER_ADDR=mine", gpus=gpus, **content)
    assert ["LOCAL_RANK" in seen, "TORCHELASTIC_RUN_ID" in seen] == [has_them, has_them]
    assert (seen["NODE_RANK"], seen["MASTER_ADDR"]) == ("0", "mine")


def test_setup_runs_before_the_interface_is_needed(box):
    job = box.cli("run", "--interface", "vpn0", "--setup", "echo bringing it up", "--", "true")
    job.exits(2).says("bringing it up").says("'vpn0' is not an interface")
