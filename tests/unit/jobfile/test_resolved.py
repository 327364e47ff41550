"""The job file in a record means what the one that was submitted did, from any folder."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator_cluster import jobfile
from curator_cluster.errors import BadInput
from curator_cluster.jobfile import resolved, stages
from curator_cluster.provenance.redaction import Redactor
from support.clouds import AS_LIST
from support.record import TOKEN, make

FILE = """\
Workdir: w
envs: {A: null, B: 010, HF_TOKEN: short}
secrets: {S: "hush hush"}
file_mounts: {/data: w, /more: {source: w, mode: COPY}, /bucket: gs://b}
resources: {use_spot: yes}
slurm: {time: 4:00:00, mounts: ./w:/w}
stages:
  - {name: one, run: "echo hush hush", envs: {B: 2, C: null}}
  - {name: "7", run: x --token short1, workdir: w/sub}
"""


def recorded(spec):
    return resolved.as_yaml(resolved.masked(resolved.of(spec, None), Redactor({}, spec.secrets)))


def test_it_has_every_set_and_env_and_whole_paths_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, {"w/sub/x": ""}))
    spec = jobfile.parse(FILE, Path("f.yaml"), {"A": "a", "C": "c"}, {"D": TOKEN}, ["stages.one.cluster.workers=3"])
    content = recorded(spec)
    assert not any(secret in content for secret in ("hush", "short", TOKEN))
    monkeypatch.chdir("/")
    with pytest.raises(BadInput, match="use `submit --again`"):
        jobfile.parse(content, Path("job.yaml"), {}, {})
    again = jobfile.parse(content.replace("<masked:", "<"), Path("job.yaml"), {"S": "new"}, {})
    one, two = (stage.whole for stage in again.stages)
    assert (again.name, again.secrets, one.cluster, one.run) == ("f", {"S": "new"}, {"workers": "3"}, "echo <S>")
    assert one.envs == {"A": "a", "B": "2", "C": "c", "D": "<D>", "HF_TOKEN": "<HF_TOKEN>"} and two.envs["B"] == "010"
    assert (one.workdir, two.workdir) == (tmp_path / "w", tmp_path / "w/sub")
    assert [mount.source for mount in again.mounts] == [f"{tmp_path}/w", f"{tmp_path}/w", "gs://b"]
    assert again.item("slurm", "time").text() == "4:00:00" and again.resources["use_spot"].plain() is True
    assert again.item("slurm", "mounts").plain() == [f"{tmp_path}/w:/w"]


def test_a_vertex_file_has_its_variables_in_each_pool():
    spec = jobfile.parse(AS_LIST, Path("f.yaml"), {}, {"N": "1", "API_KEY": "hunter2"})
    again = jobfile.parse(recorded(spec).replace("<masked:", "<"), Path("job.yaml"), {}, {})
    assert (again.envs, again.run) == ({"GREETING": "hello", "N": "1", "API_KEY": "<API_KEY>"}, spec.run)


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20) | st.sampled_from(
    ["no", "null", "1e3", "4:00", " a\n\n", "~", "a: b", "#", "\r\n", "=", "<<"]
)


@given(TEXTS, TEXTS)
def test_any_text_stays_that_text(value, command):
    spec = jobfile.parse(json.dumps({"run": "x"}), Path("f"), {}, {"V": value}, [f"run=x {command}"])
    again = jobfile.parse(resolved.as_yaml(resolved.of(spec, None)), Path("job.yaml"), {}, {})
    assert (again.envs, again.run) == (spec.envs, spec.run)


THREE = "stages: [{name: a, run: x}, {name: b, run: x}, {name: c, run: x, num_nodes: 2}]"


@pytest.mark.parametrize(
    ("first", "last", "allocations"), [(None, "a", ["a"]), (None, " C ", ["ab", "c"]), ("b", "b", ["b"])]
)
def test_to_leaves_out_the_later_stages_and_their_allocations(first, last, allocations):
    parts = stages.allocations(stages.between(jobfile.parse(THREE, Path("f"), {}, {}), first, last))
    assert ["".join(stage.name for stage in part.stages) for part in parts] == allocations
    assert not parts[-1].for_nodes.after


@pytest.mark.parametrize(
    ("content", "first", "last", "said"),
    [
        (THREE, "c", "a", "swap --from and --to"),
        (THREE, None, "d", "no stage 'd'"),
        ("run: x", None, "a", "--to names"),
    ],
)
def test_a_wrong_to_is_refused(content, first, last, said):
    with pytest.raises(BadInput, match=said):
        stages.between(jobfile.parse(content, Path("f"), {}, {}), first, last)
