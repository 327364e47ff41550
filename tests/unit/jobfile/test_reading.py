"""Job files and host lists as people save them."""

import dataclasses
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from curator_cluster import jobfile, platforms, settings
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.plan import ranks
from curator_cluster.platforms.ssh import hosts
from curator_cluster.platforms.ssh.hosts import Host
from support.job_files import parse, request
from support.properties import mistyped, share

CLEAN = """\
name: dedup
num_nodes: 2
resources:
  accelerators: A100-80GB:8
envs:
  SWITCH: on
  COUNTRY: no
  VERSION: 1.10
  NOTE: caf\u00e9 \U0001f600
run: |
  echo one
  echo two
cluster:
  rmm_pool_size: 72GiB
slurm:
  time: 4:00:00
"""
AS_JSON = {
    "name": "dedup",
    "num_nodes": 2,
    "resources": {"accelerators": {"A100-80GB": 8}},
    "envs": {"SWITCH": "on", "COUNTRY": "no", "VERSION": "1.10", "NOTE": "caf\u00e9 \U0001f600"},
    "run": "echo one\necho two\n",
    "cluster": {"rmm_pool_size": "72GiB"},
    "slurm": {"time": "4:00:00"},
}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        f"---\n{CLEAN}---\n".encode(),
        CLEAN.replace("num_nodes", "Num-Nodes").replace("slurm", "Slurm").replace("rmm_pool_", "rmm-pool-").encode(),
        json.dumps(AS_JSON).encode(),
        json.dumps(AS_JSON, indent="\t").encode("utf-8-sig"),
    ],
    ids=["clean", "BOM", "CRLF", "CR", "UTF-16", "UTF-16BE", "dashes", "case", "JSON", "JSON with tabs"],
)
def test_a_file_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "job").write_bytes(saved)
    spec = jobfile.read(tmp_path / "job", {})
    assert (spec.name, spec.num_nodes, spec.accelerator, spec.gpus) == ("dedup", 2, "A100-80GB", 8)
    assert (spec.envs, spec.run, spec.cluster) == (AS_JSON["envs"], AS_JSON["run"], AS_JSON["cluster"])
    assert "#SBATCH --time=4:00:00\n" in platforms.named("slurm").request(spec, JobDirectory(tmp_path), {}).text


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("run: x\nnum_node: 2", "line 2: unknown key num_node: did you mean num_nodes?"),
        ("run: x\ncluster:\n  workerz: 2", "line 3: unknown key cluster.workerz: did you mean workers?"),
        ("run: x\nslurm:\n\n  partiton: a", "line 4: unknown key slurm.partiton: did you mean partition?"),
        ("run: x\nresources: {acelerators: L4}", "did you mean accelerators?"),
        ("run: x\nname: a\nrun: y", "line 3: run is given twice, first on line 1"),
        ("run: x\nRun: y", "line 2: Run is given twice"),
        ("run: x\nenvs:\n\tA: b", "line 3: a tab"),
        ("run: x\nenvs:\n\u00a0\u00a0A: b", "line 3: indented with non-breaking spaces"),
        ("name:\u00a0a\n\nrun: x", "line 1: a non-breaking space after the colon"),
        ("name: a\nrun:\u00a0x\n", "line 2: a non-breaking space after the colon"),
        ("setup: |\n  Nom:\u00a0x\nrun: echo a: b", "line 3: mapping values"),
        ("run: echo a: b", "line 1: mapping values are not allowed here. Check the indentation, and put text"),
        ("run: x\ncluster: {rmm_pool_size: 72}", "line 2: cluster.rmm_pool_size: '72' is not valid: a number with no"),
        ("run: x\nnum_nodes: 0", "line 2: num_nodes: '0' is not valid"),
        ("run: x\nenvs: {TOKEN: }", "line 2: TOKEN has no value: export it"),
        ("run: x\nenvs: {a-b: c}", "cannot be a variable's name"),
        ("run: x\nworkdir: /no/such", "line 2: workdir: there is no folder /no/such"),
        ("run: [a, b]", "line 1: run takes one value"),
        ("run: !!python/object/apply:os.system [id]", "takes for a tag"),
        ('run: "a\\0b"', "cannot be passed to a program"),
        ("name: x", "has no `run`"),
        ("# nothing", "is empty"),
        ("run: a\n---\nrun: b", "line 3: a second document"),
        ("envs: &loop {A: *loop}", "deeper than the limit of 20 levels"),
        ("run: " + "[" * 5000, "deeper than the limit of 20 levels"),
        (BOMB, "with its aliases expanded, the file is over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_gets_its_line_and_its_cure(content, words):
    with pytest.raises(BadInput) as refusal:
        parse(content)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("saved", "words"),
    [(b"#" * 2**20, "limit of 256 KiB"), (b"run: x\nname: caf\xe9", "line 2: .* UTF-8")],
    ids=["large", "latin"],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, saved, words):
    (tmp_path / "job").write_bytes(saved)
    with pytest.raises(BadInput, match=words):
        jobfile.read(tmp_path / "job", {})


@pytest.mark.parametrize(
    ("content", "mode"),
    [
        ("run: x", "per-node"),
        ("run: x\ncluster:", "dask"),
        ("cluster: {}", "dask"),
        ("run: x\ncluster: {mode: Per-GPU}", "per-gpu"),
    ],
)
def test_the_cluster_section_decides_the_mode(content, mode):
    assert parse(content).mode == mode


def test_anchors_lists_and_empty_variables_work():
    spec = parse("envs: &e {A: 1}\nsecrets: {<<: *e, B: }\ncluster: {preload: ['a,b.py', c], workers: 3}", B="mine")
    assert spec.secrets == {"A": "1", "B": "mine"}
    on_node = settings.resolve({}, spec.variables())
    assert (on_node.preload, on_node.workers, on_node.env) == (("a,b.py", "c"), 3, {"A": "1"})


def test_the_batch_script_is_as_recorded(monkeypatch):
    monkeypatch.chdir("/")
    content = CLEAN.replace(
        "resources:", "resources:\n  image_id: docker:example.com/curator:1\n  cpus: 16+\n  memory: 64"
    )
    content += (
        "  partition: batch\n  gpu_type: a100\n  requeue: 2\n  options: {mail-type: END, comment: 'a \"b\" #c'}\n"
    )
    made = request("slurm", content)
    assert made.text == (Path(__file__).parent / "job.sbatch").read_text()
    assert made.warnings == []


@pytest.mark.parametrize("platform", ["local", "slurm", "ssh", "vertex"])
def test_a_key_that_a_platform_cannot_honour_is_reported(platform):
    content = "run: x\nresources:\n  ports: 80\nservice: {replicas: 1}\nssh: {hosts: a}\nvertex: {image: i}"
    warnings = "\n".join(request(platform, content).warnings)
    assert "line 3: " in warnings
    assert "cannot honour resources.ports" in warnings
    assert "cannot honour service" in warnings


KEYS_BY_SECTION = {
    "": "name run setup activate stages envs num_nodes resources file_mounts cluster slurm ssh vertex workerPoolSpecs",
    "resources": "accelerators cpus memory any_of",
    "cluster": "rank_map preload workers resources",
    "slurm": "time options mounts partition",
    "ssh": "hosts network options",
    "vertex": "regions image staging",
}
KEYS = " ".join([*KEYS_BY_SECTION.values(), "source host links sites machineSpec containerSpec env"])
TREES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from(["", "a", "L4", "gs://b", "a b", "1:00"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=6,
)
CHANGES = st.one_of(
    st.tuples(st.just(section), st.dictionaries(st.sampled_from(keys.split()), TREES, min_size=1, max_size=1))
    for section, keys in KEYS_BY_SECTION.items()
)


@pytest.mark.parametrize("platform", platforms.NAMES)
def test_any_tree_gives_a_request_for_its_command_or_a_refusal(platform):
    def is_taken(change):
        where, extra = change
        tree = {"run": "the-command", "ssh": {"hosts": "a"}, "vertex": {"image": "i"}}
        (tree.setdefault(where, {}) if where else tree).update(extra)
        try:
            made = request(platform, yaml.safe_dump(tree))
        except BadInput:
            return False
        assert "the-command" in made.text or "run" in extra
        return True

    assert 0.05 < share(is_taken, CHANGES) < 0.9


def test_any_text_gives_a_job_or_a_refusal_that_names_the_file():
    def is_taken(content):
        try:
            job = parse(content)
        except BadInput as refusal:
            assert "job.yaml" in str(refusal)
            return False
        assert job.name
        return "echo" in job.run

    assert 0.05 < share(is_taken, mistyped([CLEAN, json.dumps(AS_JSON)], "ab:- \n\t[]{}'\"&*#|>,!%\\")) < 0.9


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "a\n\n# spare\n ubuntu@b:2222  # last\n[::1]:22\n",
            [Host("a"), Host("b", "ubuntu", 2222), Host("::1", port=22)],
        ),
        ("a slots=4 max_slots=8\nb SLOTS = 1 site=Tokyo\n", [Host("a", gpus=4), Host("b", gpus=1, site="tokyo")]),
        (
            '#!/bin/bash\nips=(\n"1.1.1.1"  # one (old)\n#"9.9.9.9"\n\'2.2.2.2\'\n)\n'
            'master_ip="10.0.0.1"\n#master_ip="x"\n',
            [Host("1.1.1.1", address="10.0.0.1"), Host("2.2.2.2")],
        ),
    ],
    ids=["plain", "MPI", "ip_list.sh"],
)
@pytest.mark.parametrize("save", [str.encode, lambda content: content.replace("\n", "\r\n").encode("utf-16")])
def test_host_files_are_read_in_each_form(tmp_path, content, expected, save):
    (tmp_path / "hosts").write_bytes(save(content))
    assert hosts.of(parse(f"run: x\nssh: {{hosts_file: {tmp_path}/hosts}}")) == expected


@pytest.mark.parametrize("line", ["-oProxyCommand=id", "u@-F", "-l@h", "a;id", "$(id)", "ips=(`id`)", "a b"])
def test_a_host_cannot_become_an_option_or_a_command(line):
    with pytest.raises(BadInput, match="hosts, line 2"):
        hosts.from_text(f"# first\n{line}", Path("hosts"))


def test_any_host_file_gives_plain_names_or_a_refusal():
    def has_hosts(content):
        try:
            found = hosts.from_text(content, Path("hosts"))
        except BadInput:
            return False
        for part in (str(part) for host in found for part in dataclasses.astuple(host)):
            assert not part.startswith("-")
            assert not set(part) & set(' "$(')
        return bool(found)

    whole = ["a\nu@b:22 slots=1\n", "[::1]:22 # a", 'ips=(\n"1.1.1.1"\n)\n']
    assert 0.05 < share(has_hosts, mistyped(whole, 'a1-@:.=[]() \n"#$slot')) < 0.9


@given(st.lists(st.integers(1, 8), min_size=1, max_size=9), st.integers(0, 10**6))
def test_a_seed_gives_a_permutation_that_keeps_rank_0(counts, seed):
    held = ranks.assign(counts, seed)
    assert (held[0][0], list(map(len, held))) == (0, counts)
    assert sorted(rank for own in held for rank in own) == list(range(sum(counts)))


def test_a_seed_means_the_same_in_every_release():
    assert ranks.assign([2, 1, 3], 7) == [[0, 4], [2], [1, 5, 3]]


def test_a_map_that_is_no_permutation_names_the_missing_and_repeated_ranks():
    with pytest.raises(BadInput, match=r"0 to 3 once.*missing: 2, 3; repeated: 1; out of range: 9"):
        ranks.assign([2, 2], [0, 1, 1, 9])


def test_a_name_may_hold_any_text_but_an_sbatch_option_no_control_character():
    name = "coder \U0001f468\u200d\U0001f4bb"
    assert f'--job-name="{name}"' in request("slurm", json.dumps({"name": name, "run": "x"})).text
    with pytest.raises(BadInput, match="control character"):
        request("slurm", json.dumps({"run": "x", "slurm": {"options": {"comment": "a\nb"}}}))


@pytest.mark.parametrize("name", ["Caf\u00e9s 2", "Cafe\u0301s 2"], ids=["composed", "decomposed"])
def test_an_accent_gives_the_same_job_name_however_it_is_encoded(name):
    assert parse(f"name: {name}\nrun: x").slug == "caf-s-2"


@pytest.mark.parametrize(
    ("typed", "flag"),
    [
        ("constraint: [rack1|rack2]", '--constraint="[rack1|rack2]"'),
        ("Constraint: [ rack1*2&rack2*4 ]  # two racks\r", '--constraint="[rack1*2&rack2*4]"'),
        ("constraint: '[rack1|rack2]&ib'", '--constraint="[rack1|rack2]&ib"'),
        ("options: {prefer: [rack1|rack2]}", '--prefer="[rack1|rack2]"'),
        ("constraint: rack1|rack2", '--constraint="rack1|rack2"'),
        ("constraint: ['rack1|rack2']", '--constraint="rack1|rack2"'),
        ("constraint:\n    - rack1|rack2", '--constraint="rack1|rack2"'),
        ("constraint: [ib, a100]", "--constraint=ib,a100"),
    ],
)
def test_slurm_gets_the_brackets_of_a_constraint_as_they_were_typed(typed, flag):
    assert f"#SBATCH {flag}\n" in request("slurm", f"run: x\nslurm:\n  {typed}").text
