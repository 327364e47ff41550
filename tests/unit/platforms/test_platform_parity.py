"""A job file means the same on every platform, or says where it does not."""

import json
import re
import shlex
import tracemalloc
from pathlib import Path

import pytest
import yaml

from curator_cluster import jobfile, platforms
from curator_cluster.errors import BadInput
from curator_cluster.jobs.submit import submitter
from curator_cluster.slurm import queue
from support.harness import ROOT
from support.job_files import parse, request
from support.platform_parity import JOB, SECTIONS, TASK_VALUES, made, task

POOL = {"machineSpec": {"machineType": "n1-standard-8"}, "containerSpec": {"imageUri": "i", "command": ["x"]}}


def sent(platform, tree, *sets, **overrides):
    return yaml.safe_load(made(platform, tree, *sets, **overrides).text)


def vertex_file(pool=(), **keys):
    return {"workerPoolSpecs": [{**POOL, **dict(pool)}], **keys}


MOMENT = "2026-01-01T00:00:00Z"
VERTEX_VALUES = {
    "": {
        "name": "other",
        "displayName": "other",
        "labels": {"a": "b"},
        "encryptionSpec": {"kmsKeyName": "k"},
        "jobSpec": {"network": "n"},
        "state": "JOB_STATE_FAILED",
        "error": {"code": 3},
        "webAccessUris": {"a": "b"},
        **dict.fromkeys(["createTime", "startTime", "endTime", "updateTime"], MOMENT),
        **dict.fromkeys(["satisfiesPzs", "satisfiesPzi", "enableWebAccess", "enableDashboardAccess"], True),
        **dict.fromkeys(["persistentResourceId", "serviceAccount", "network", "protectedArtifactLocationId"], "y"),
        **dict.fromkeys(["tensorboard", "experiment", "experimentRun"], "y"),
        "workerPoolSpecs": [POOL, POOL],
        "scheduling": {"timeout": "9s"},
        "reservedIpRanges": ["r"],
        "models": ["m"],
        "pscInterfaceConfig": {"networkAttachment": "n"},
        "baseOutputDirectory": {"outputUriPrefix": "gs://o"},
    },
    "scheduling": {
        "timeout": "9s",
        "restartJobOnWorkerRestart": True,
        "strategy": "SPOT",
        "disableRetries": True,
        "maxWaitDuration": "9s",
    },
    "workerPoolSpecs.0": {
        "containerSpec": {"imageUri": "i", "command": ["y"]},
        "pythonPackageSpec": {"pythonModule": "m"},
        "machineSpec": {"machineType": "n1-highmem-8"},
        "replicaCount": 2,
        "diskSpec": {"bootDiskSizeGb": 200},
        "nfsMounts": [{"server": "s"}],
        "lustreMounts": [{"filesystem": "f"}],
    },
    "workerPoolSpecs.0.machineSpec": {
        "machineType": "n1-highmem-8",
        "acceleratorType": "NVIDIA_TESLA_T4",
        "acceleratorCount": 2,
        "gpuPartitionSize": "1g.10gb",
        "tpuTopology": "2x2",
        "reservationAffinity": {"key": "k"},
    },
    "workerPoolSpecs.0.containerSpec": {
        "imageUri": "other",
        "command": ["y"],
        "args": ["y"],
        "env": [{"name": "A", "value": "b"}],
    },
    "workerPoolSpecs.0.diskSpec": {"bootDiskType": "pd-standard", "bootDiskSizeGb": 200},
}
WARNED_AS = {
    **dict.fromkeys(["machineSpec", "machineType"], "resources.instance_type"),
    "imageUri": "resources.image_id",
}


def effect(platform, tree, *sets):
    """All that can be seen of a file: what is sent, what is noted of it, and what is said."""
    try:
        spec = jobfile.parse(json.dumps(tree), Path("job.yaml"), {}, {}, sets)
        result = platforms.named(platform).request(spec, JOB, {})
    except BadInput as refusal:
        return "refused", str(refusal)
    return result.text, spec.name, spec.secrets, sorted(re.sub(r"^.*?: ", "", one) for one in result.warnings)


def without_effect(platform, tree, table):
    before = effect(platform, tree)
    assert before[0] != "refused", before
    for where, keys in table.items():
        for key, value in keys.items():
            path = f"{where}.{key}".lstrip(".")
            changed = json.loads(json.dumps(tree))
            section = changed
            for part in filter(None, where.split(".")):
                section = section[int(part)] if isinstance(section, list) else section.setdefault(part, {})
            section[key] = value
            after = effect(platform, changed)
            if after == before and f"cannot honour {WARNED_AS.get(key, path)}," not in "".join(before[3]):
                yield path


def test_the_values_cover_vertex_ais_job():
    from google.cloud.aiplatform_v1 import types

    kinds = [(types.CustomJob, types.CustomJobSpec), [types.Scheduling], [types.WorkerPoolSpec], [types.MachineSpec]]
    kinds += [[types.ContainerSpec], [types.DiskSpec]]
    fields = [{field.json_name for kind in some for field in kind.pb().DESCRIPTOR.fields} for some in kinds]
    assert fields == list(map(set, VERTEX_VALUES.values()))


@pytest.mark.parametrize("cluster", [{}, {"cluster": {}}], ids=["plain", "with a cluster"])
@pytest.mark.parametrize("platform", platforms.NAMES)
def test_every_key_is_carried_warned_of_or_refused(platform, cluster):
    own = {"ssh": SECTIONS["ssh"], "vertex": {"staging": "gs://bucket", "regions": "us-a1"}, **cluster}
    a_task = {"run": "x", "resources": {"image_id": "docker:i"}, **own}
    can_mount = platform in ("vertex", "skypilot")
    a_task["file_mounts"] = {"/data": {"source": "gs://data"}} if can_mount else {}
    values = {where: keys for where, keys in TASK_VALUES.items() if can_mount or not where.startswith("file_mounts")}
    silent = list(without_effect(platform, a_task, values))
    silent += without_effect(platform, vertex_file(**own), VERTEX_VALUES)
    assert silent == []


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"resources": {"autostop": False}}, "resources.autostop"),
        ({"resources": {"autostop": -1}}, "resources.autostop"),
        ({"resources": {"any_of": [{"autostop": False}]}}, "resources.any_of.autostop"),
        ({"resources": {"job_recovery": "FAILOVER"}}, "resources.job_recovery"),
        ({"resources": {"ordered": [{"job_recovery": {"max_restarts_on_errors": 1}}]}}, "ordered.job_recovery"),
        ({"service": {"replicas": 1}}, "service"),
        ({"pool": {"workers": 1}}, "pool"),
        ({"event_callback": "y"}, "event_callback"),
        ({"job": {"wait_for_scheduling_timeout": "1h"}}, "job"),
    ],
)
def test_what_sky_launch_would_ignore_or_go_on_billing_for_is_dropped(keys, named):
    result = made("skypilot", {"run": "x", **keys})
    (warning,) = result.warnings
    assert f"{named} is " in warning and "ignored" in warning
    assert f"{named.rpartition('.')[2]}:" not in result.text


def test_an_autostop_that_ends_the_cluster_stays():
    assert sent("skypilot", task(autostop="10m"))["resources"] == {"autostop": "10m"}


@pytest.mark.parametrize("mount", [{"source": "."}, {"source": ".", "mode": "mount_cached"}, {"store": "gcs"}])
def test_a_bucket_that_skypilot_would_make_is_refused_by_name_on_vertex(mount):
    with pytest.raises(BadInput, match=r"bucket my-bucket.*source: gs://my-bucket"):
        made("vertex", {**task(), "file_mounts": {"/ckpt": {"name": "my-bucket", **mount}}})


@pytest.mark.parametrize("platform", ["slurm", "ssh", "vertex"])
def test_a_copy_in_place_of_a_bucket_gets_a_warning(platform):
    mounts = {"/ckpt": {"name": "my-bucket", "source": str(ROOT / "examples/jobs"), "mode": "COPY"}}
    warnings = made(platform, {**task(image_id="docker:i"), "file_mounts": mounts}).warnings
    assert any("cannot honour file_mounts./ckpt.name" in warning for warning in warnings)


def test_a_mounts_source_may_be_relative_to_the_file_on_skypilot(tmp_path):
    (tmp_path / "data").mkdir()
    content = "run: x\nenvs: {A: a}\nfile_mounts: {/$A: data, /b: {name: b, source: data}}"
    spec = jobfile.parse(content, tmp_path / "job.yaml", {}, {})
    mounts = yaml.safe_load(platforms.named("skypilot").request(spec, JOB, {}).text)["file_mounts"]
    assert mounts["/$A"] == mounts["/b"]["source"] == str(tmp_path / "data")


@pytest.mark.parametrize(
    ("replicas", "expected"), [([1], [1]), ([3], [1, 2]), ([2, 2], [1, 3]), ([1, 0, 2], [1, 0, 2])]
)
def test_the_files_own_pools_are_the_base_of_a_cluster(replicas, expected):
    machine = {"machineType": "n1-standard-8", "reservationAffinity": {"key": "k"}}
    own = {"machineSpec": machine, "nfsMounts": [{"server": "s"}], "diskSpec": {"bootDiskType": "pd-standard"}}
    listed = [{**POOL, **own, "replicaCount": count} if count else {} for count in replicas]
    pools = sent("vertex", {"workerPoolSpecs": listed, "cluster": {}, "vertex": {"staging": "gs://bucket"}})[
        "workerPoolSpecs"
    ]
    assert [pool.get("replicaCount", 0) for pool in pools] == expected
    for pool in filter(None, pools):
        assert own.items() <= pool.items()
        assert pool["containerSpec"]["command"][0] == "python3"


@pytest.mark.parametrize(("kind", "image"), [("containerSpec", "imageUri"), ("pythonPackageSpec", "executorImageUri")])
def test_a_sweep_changes_a_file_that_is_sent_as_it_is(kind, image):
    pool = {"machineSpec": POOL["machineSpec"], kind: {image: "old"}}
    sets = ["vertex.image=new", "vertex.machine_type=N1-highmem-8", "vertex.python=p", "name=de"]
    result = made("vertex", {"workerPoolSpecs": [pool, {}, pool]}, *sets, SEED="7")
    expected = {kind: {image: "new", "env": [{"name": "SEED", "value": "7"}]}, "replicaCount": 1}
    expected["machineSpec"] = {"machineType": "n1-highmem-8"}
    assert yaml.safe_load(result.text)["workerPoolSpecs"] == [expected, {}, expected]
    assert "vertex.python is ignored" in result.warnings[0]
    assert '# displayName: "de"' in result.text


@pytest.mark.parametrize(
    ("machine", "name", "enum", "count"),
    [("a2-highgpu-1g", "A100", "NVIDIA_TESLA_A100", 1), ("g2-standard-24", "L4", "NVIDIA_L4", 2)],
)
def test_a_machine_brings_its_gpus(machine, name, enum, count):
    as_pool = vertex_file({"machineSpec": {"machineType": machine}})
    for file in (task(instance_type=machine), as_pool, {**as_pool, "cluster": {}}):
        expected = {"machineType": machine, "acceleratorType": enum, "acceleratorCount": count}
        assert sent("vertex", file)["workerPoolSpecs"][0]["machineSpec"] == expected
    assert sent("skypilot", as_pool)["resources"]["accelerators"] == f"{name}:{count}"


def test_spot_and_regions_go_to_skypilot_and_the_project_is_named():
    file = vertex_file(scheduling={"strategy": "SPOT"})
    one = made("skypilot", file, "vertex.regions=us-a1")
    assert ({"infra": "gcp/us-a1", "use_spot": True}.items() <= yaml.safe_load(one.text)["resources"].items()) is True
    assert one.warnings == []
    two = made("skypilot", file, "vertex.regions=us-a1,us-b1", "vertex.project=mine", "vertex.spot=no")
    asked = yaml.safe_load(two.text)["resources"]
    assert (asked["ordered"], "use_spot" in asked) == ([{"infra": "gcp/us-a1"}, {"infra": "gcp/us-b1"}], False)
    assert "runs in mine only if" in two.warnings[0]


@pytest.mark.parametrize("kind", ["any_of", "ordered"])
def test_each_alternative_keeps_its_own_image_and_gpus(kind):
    file = task(
        image_id="docker:outer", **{kind: [{"image_id": "Docker://first", "gpus": "a100_80gib:2"}, {"cpus": 4}]}
    )
    alternatives = [{"image_id": "docker:first", "accelerators": "A100-80GB:2"}, {"cpus": 4}]
    assert sent("skypilot", file)["resources"] == {"image_id": "docker:outer", kind: alternatives}
    assert "use_pyxis first " in made("slurm", file).text


NODES = [(16, 16 * 1024, "small[1-9]"), (16, 64 * 1024, "mid1,mid3"), (64, 128 * 1024, "big1")]


@pytest.mark.parametrize(
    ("asked", "flags"),
    [
        ("resources: {cpus: 4, memory: 32}", "cpus-per-task=4 mem=32768M"),
        ("resources: {cpus: 4+}", "exclusive mincpus=4 mem=0"),
        ("resources: {cpus: 4+, memory: 32}", "exclusive mincpus=4 mem=32768M"),
        ("resources: {memory: 8+}", "exclusive mem=0"),
        ("resources: {memory: 32+}", 'exclusive mem=0 exclude="small[1-9]"'),
        ("slurm: {memory: 100+, exclude: x}", 'exclude="x,small[1-9],mid1,mid3" exclusive mem=0'),
        ("resources: {memory: 4x}", 'exclusive mem=0 exclude="small[1-9],big1"'),
        ("resources: {cpus: 4, memory: 4x}", "cpus-per-task=4 mem-per-cpu=4096M"),
        ("resources: {cpus: 4, memory: 32+}", "cpus-per-task=4 mem=32768M"),
        ("slurm: {cpus: 4+, options: [oversubscribe]}", "cpus-per-task=4 oversubscribe"),
    ],
)
def test_a_floor_is_no_cap_on_slurm(monkeypatch, asked, flags):
    monkeypatch.setattr(queue, "node_kinds", lambda _: [queue.NodeKind(*one, "main", True) for one in NODES])
    result = request("slurm", f"run: x\n{asked}")
    assert re.findall(r"#SBATCH --(.*)", result.text)[6:] == flags.split()
    assert bool(result.warnings) == bool(re.search(r"cpus: 4, memory: \d+[x+]", asked))


@pytest.mark.parametrize("name", ["tpu-v6e-8", "Trainium:16", "Inferentia", "Gaudi HL-205:8"])
@pytest.mark.parametrize("platform", ["local", "slurm", "ssh", "vertex"])
def test_what_is_not_a_gpu_is_not_taken_for_one(platform, name):
    with pytest.raises(BadInput, match=name.partition(":")[0]):
        made(platform, task(accelerators=name))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("resources: {gpus: 'L4:2'}", {"accelerator": "L4", "gpus": 2}),
        ("resources: {accelerators: 'L4:0.5'}", {"accelerator": "L4", "gpus": 1}),
        ("resources: {accelerators: {L4: 0.25}}", {"gpus": 1}),
        ("name: first\n---", {"name": "first"}),
        ("name: first\nexecution: serial\n---\nname: own", {"name": "own"}),
        ("secrets: [secrets:TOKEN, secrets:workspace.OTHER]", {"secrets": {"TOKEN": "t", "OTHER": "o"}}),
        ("secrets: {'secrets:TOKEN': }", {"secrets": {"TOKEN": "t"}}),
    ],
)
def test_what_skypilot_takes_is_taken(content, expected):
    spec = parse(f"{content}\nrun: x", TOKEN="t", OTHER="o")
    assert {key: getattr(spec, key) for key in expected} == expected


@pytest.mark.parametrize("secrets", [["secrets:TOKEN"], {"TOKEN": None}])
@pytest.mark.parametrize("platform", ["local", "slurm", "ssh", "vertex"])
def test_only_skypilot_can_look_a_secret_up(platform, secrets):
    with pytest.raises(BadInput, match="TOKEN has no value: export it"):
        made(platform, {**task(), "secrets": secrets})


def test_vertex_takes_a_small_disk_a_share_of_a_gpu_and_memory_by_the_cpu():
    result = made("vertex", task(disk_size=50, accelerators="T4:0.5", memory="6x"))
    (pool,) = yaml.safe_load(result.text)["workerPoolSpecs"]
    assert (pool["diskSpec"]["bootDiskSizeGb"], pool["machineSpec"]["machineType"]) == (100, "n1-highmem-4")
    assert ["share of a GPU" in result.warnings[0], "gets 100 GB" in result.warnings[1]] == [True, True]


@pytest.mark.parametrize(("target", "path"), [("~/data", "/home/me/data"), ("data/in", "/work/data/in")])
def test_a_mounts_target_in_a_container_may_be_in_the_home_or_the_workdir(monkeypatch, tmp_path, target, path):
    monkeypatch.setenv("HOME", "/home/me")
    file = {**task(image_id="docker:i"), "workdir": str(tmp_path), "file_mounts": {target: "/etc"}}
    assert f",/etc:{path.replace('/work', str(tmp_path))}," in made("slurm", file).text


@pytest.mark.parametrize("platform", platforms.NAMES)
def test_a_name_may_hold_a_joined_emoji(platform):
    name = "\U0001f468\u200d\U0001f4bb"
    spec = parse(json.dumps({"name": name, "stages": [{"name": name, "run": "x"}], **SECTIONS}))
    assert submitter.plan(spec, [platform]).spec.stages[0].name == spec.name == name


@pytest.mark.parametrize(
    ("typed", "options"),
    [
        ("-o A=b -o C=d", ["A=b", "C=d"]),
        (["-oA=b -oC=d", "E f"], ["A=b", "C=d", "E f"]),
        ("A=b\nC=d\n", ["A=b", "C=d"]),
        ("""-o 'A b' -o IdentityFile="my key" """, ["A b", 'IdentityFile="my key"']),
        ("-o A=b -o ProxyCommand=ssh -o X=y -W %h:%p j", ["A=b", "ProxyCommand=ssh -o X=y -W %h:%p j"]),
        ('-o ProxyCommand="ssh -W %h:%p j" -o A=b', ["ProxyCommand=ssh -W %h:%p j", "A=b"]),
        ({"A": "b -o c"}, ["A=b -o c"]),
    ],
)
def test_ssh_options_read_as_on_a_command_line(typed, options):
    words = shlex.split(made("ssh", {"run": "x", "ssh": {"hosts": "a", "options": typed}}).text.split(" by ")[1])
    assert words[3 : words.index("BatchMode=yes") : 2] == options


def test_another_flag_among_ssh_options_is_refused():
    with pytest.raises(BadInput, match=r"-i is no -o option\. Use ssh\.key"):
        made("ssh", {"run": "x", "ssh": {"hosts": "a", "options": "-o A=b -i key"}})


def test_a_long_key_over_many_values_is_refused_before_it_takes_memory():
    content = f"? {'k' * 150_000}\n: {{{', '.join(f'k{n}' for n in range(10_000))}}}"
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=r"^job\.yaml, line 2: k+\.\.\..{0,40} is too long a key"):
            parse(content)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("platform", ["slurm", "ssh", "vertex", "local"])
def test_a_workdir_from_git_is_refused_where_other_code_would_run_in_its_place(platform):
    with pytest.raises(BadInput, match="only SkyPilot can take a workdir from git: clone it"):
        made(platform, {**task(), "workdir": {"url": "https://example.com/code.git"}})


@pytest.mark.parametrize(
    ("target", "slurm", "is_refused"),
    [
        ("/results", {"image": "i"}, True),
        ("/results", {"image": "i", "mounts": "/results:/elsewhere"}, True),
        ("/results", {"image": "i", "mounts": "/lustre/me:/results"}, False),
        ("/results/run", {"image": "i", "mounts": "/results"}, False),
        ("~/results", {"image": "i"}, False),
        ("results", {"image": "i"}, False),
        ("/results", {}, False),
    ],
)
def test_a_bucket_is_refused_where_what_is_written_to_it_would_vanish(target, slurm, is_refused):
    tree = {"run": "x", "slurm": slurm, "file_mounts": {target: {"source": "gs://bucket", "mode": "MOUNT"}}}
    if is_refused:
        with pytest.raises(BadInput, match=r"would vanish with its container: add FOLDER:/results to slurm\.mounts"):
            made("slurm", tree)
    else:
        assert any("cannot provide" in warning for warning in made("slurm", tree).warnings)
