"""The Python API, and the keys that come from a mapping or from --set."""

import datetime
import json
import os
import pickle
from pathlib import Path

import pytest
import yaml

import curator_cluster as cc
from curator_cluster import jobfile
from curator_cluster.errors import BadInput
from curator_cluster.jobs.submit import submitter


def test_a_problem_crosses_a_process_pool():
    again = pickle.loads(pickle.dumps(BadInput("refused.", "why")))
    assert (str(again), again.exit_code, again.outcome.reason) == ("refused.\nwhy", 2, "refused.")


def script_of(spec):
    job = submitter.JobDirectory(Path("/jobs/j"))
    return submitter.plan(spec, ["slurm"], job=job).requests["slurm"].text


def test_a_mapping_means_what_the_same_file_means(tmp_path):
    content = {
        "Name": "no",
        "num-nodes": 2,
        "workdir": tmp_path,
        "envs": {"N": 3, "RATE": 0.5, "FLAG": True, "TEXT": "a: b #c\n$(d)"},
        "run": "true",
        "cluster": {"workers": 4, "fork": False, "ports": (20000, 21000), "idle_timeout": None},
        "slurm": {"time": datetime.timedelta(hours=2), "options": {"hold": True}},
    }
    typed = json.dumps(content, default=lambda value: "2h" if isinstance(value, datetime.timedelta) else str(value))
    assert script_of(jobfile.laid_over(content, {}, {})) == script_of(jobfile.parse(typed, Path("job"), {}, {}))


CIRCLE = []
CIRCLE.append(CIRCLE)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"rnu": "x"}, "job: unknown key rnu: did you mean run?"),
        ({"slurm": {"tmie": 1}}, "unknown key slurm.tmie: did you mean time?"),
        ({"slurm": {"time": "soon"}}, "slurm.time: 'soon' is not valid"),
        ({"slurm": "gpu"}, "slurm must be a mapping"),
        ({"cluster": {"workers": -2}}, "cluster.workers: '-2' is not valid"),
        ({"num_nodes": 1.5}, "num_nodes: '1.5' is not valid"),
        ({"run": ["python", "a.py"]}, "run takes one value"),
        ({"run": print}, "run cannot be a builtin_function_or_method"),
        ({"envs": {"A": b"x"}}, "envs.A cannot be a bytes"),
        ({"envs": {"A B": "x"}}, "envs.A B: 'A B' cannot be a variable's name"),
        ({"envs": {"A": "\0"}}, "envs.A holds a character"),
        ({"num_nodes": 1, "NUM-NODES": 2}, "NUM-NODES is given twice, first as num_nodes"),
        ({"slurm": {"mounts": CIRCLE}}, "slurm.mounts: this is nested deeper"),
        ({"run": None}, "job has no `run`"),
    ],
)
def test_a_mappings_errors_name_the_key(content, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_CONF", os.devnull)  # should a mistake get through, sbatch looks for no controller
    with pytest.raises(cc.Problem) as raised:
        cc.submit({"run": "x", **content}, on="slurm")
    assert words in str(raised.value)
    assert "line" not in str(raised.value)


FILE = """\
name: en
Resources: {cpus: 4}
envs: {LANG_ID: en, lang_id: lower}
run: "true"
slurm: {Time: 10, options: [--hold, --nice=1]}
"""


def changed(tmp_path, *sets):
    (tmp_path / "job.yaml").write_text(FILE)
    return jobfile.read(tmp_path / "job.yaml", {}, sets=sets)


@pytest.mark.parametrize(
    ("entry", "there", "gone"),
    [
        ("name=de", "--job-name=de\n", "--job-name=en"),
        ("name=null", "--job-name=null\n", None),
        ("slurm.time=2h", "--time=120\n", "--time=10"),
        ("SLURM.TIME=4:00:00", "--time=4:00:00\n", None),
        ("slurm.time=", "--hold", "--time"),
        ("num-nodes=3", "--nodes=3\n", None),
        ("resources.accelerators=A100:8", "--gres=gpu:8\n", None),
        ("resources.cpus=8", "--cpus-per-task=8\n", None),
        ("slurm.partition=[a, b]", "--partition=a,b\n", None),
        ("slurm.nodelist=n[1-3]", '--nodelist="n[1-3]"\n', None),
        ("slurm.constraint=[a|b]", '--constraint="[a|b]"\n', None),
        ("slurm.options={mail-type: END}", "--mail-type=END\n", "--hold"),
        ("slurm.options.1=--nice=5", "--hold\n#SBATCH --nice=5\n", None),
        ("cluster.workers=2", "CURATOR_CLUSTER_WORKERS=2\n", None),
        ("envs.LANG_ID=de", '"LANG_ID": "de",\n  "lang_id": "lower"', None),
        ("envs.NEW=[1, 2] # a=b", '"NEW": "[1, 2] # a=b"', None),
        ("envs.NEW=", '"NEW": ""', None),
        ("run=[ -f x ]", "COMMAND='[ -f x ]'", None),
        ("run={ a: b; }", "COMMAND='{ a: b; }'", None),
    ],
)
def test_set_takes_any_key(tmp_path, entry, there, gone):
    script = script_of(changed(tmp_path, entry))
    assert there in script
    assert not gone or gone not in script.partition("\n\n")[0]


def test_set_gives_other_programs_the_types_that_a_file_would(tmp_path):
    sets = [
        "resources.use_spot=true",
        "resources.disk_size=100",
        "resources.labels.a.b/c=1",
        f"file_mounts./d/a.txt={tmp_path}",
    ]
    task = yaml.safe_load(submitter.plan(changed(tmp_path, *sets), ["skypilot"]).requests["skypilot"].text)
    assert task["resources"] == {"cpus": 4, "use_spot": True, "disk_size": 100, "labels": {"a.b/c": "1"}}
    assert task["file_mounts"]["/d/a.txt"] == str(tmp_path)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("name", "--set 'name' is not valid: use KEY=VALUE"),
        ("slurm..time=1", "use KEY=VALUE"),
        ("slurm.tmie=1", "--set: unknown key slurm.tmie: did you mean time?"),
        ("slrum.time=1", "--set: unknown key slrum: did you mean slurm?"),
        ("slurm.time=soon", "--set: slurm.time: 'soon' is not valid"),
        ("name.first=x", "name holds one value"),
        ("slurm.options.nice=5", "slurm.options is a list in"),
        ("envs.A=\udcff", "envs.A holds a character"),
    ],
)
def test_a_bad_set_names_itself(tmp_path, entry, words):
    with pytest.raises(BadInput) as raised:
        script_of(changed(tmp_path, entry))
    assert words in str(raised.value)
