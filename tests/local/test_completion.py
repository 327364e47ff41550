"""Tab in a real bash, set up with the manual's line."""

import re
import shutil

import pytest

from support.harness import ROOT

SET_UP = re.search(r"^eval .*bash_source.*\)\"", (ROOT / "docs/jobs.md").read_text(), re.MULTILINE)[0]
# Calls what bash would at a Tab. Outside a real completion, `compopt` can only be noted.
PRESS_TAB = """
    compopt() { echo "<files>"; }
    COMP_WORDS=(curator-cluster "$@"); COMP_CWORD=$#
    $(complete -p curator-cluster | sed -E 's/.*-F ([^ ]+).*/\\1/') curator-cluster
    printf '%s\\n' "${COMPREPLY[@]}"
"""
JOBS = ["4711", "4712.1", "filter-de-1", "old"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("s", ["submit", "status", "stop", "scale", "shards", "scripts"]),
        ("run --rmm-m", ["--rmm-maximum-pool-size", "--rmm-managed-memory"]),
        *((f"{name} ", JOBS) for name in ("status", "tasks", "logs", "stop", "scale", "report", "env", "exec")),
        ("wait old 47", ["4711", "4712.1"]),
        ("run --join f", ["filter-de-1"]),
        ("submit job.yaml --after o", ["old"]),
        ("status none", []),
        ("status curator-jobs/", ["<files>"]),
        ("submit ", ["<files>"]),
        ("submit job.yaml --on s", ["slurm", "ssh", "skypilot"]),
        ("doctor --on skypilot,s", ["skypilot,slurm", "skypilot,ssh"]),
        ("logs --role j", ["jupyter", "joiner"]),
    ],
)
def test_tab_offers(box, typed, offered):
    folders = [f"curator-jobs/{name}" for name in ("4711", "4712.1", "filter-de-1", "$(touch ran)", "a b", "-x")]
    for folder in [*folders, "nemo-curator-jobs/old"]:
        shutil.copytree(ROOT / "tests/data/job-format-1", box.dir / folder)
    box.write("curator-jobs/notes/not a job", "")
    shell = box.start("bash", "-c", f"{SET_UP}\n{PRESS_TAB}", "bash", *typed.split(" ")).exits(0)
    assert (shell.stdout.split(), shell.stderr) == (offered, "")
