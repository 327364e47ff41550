"""Values as people type them, the grant, and the plan that follows from both."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator_cluster import plan
from curator_cluster.errors import BadInput
from curator_cluster.machine import resources
from curator_cluster.machine.placement import Placement
from curator_cluster.plan import command, rmm_pools
from curator_cluster.platforms import detect
from curator_cluster.settings import SETTINGS, resolve, values
from curator_cluster.settings.values import Size
from curator_cluster.slurm import hostlist
from support.properties import mistyped, share

GIB = 2**30
HERE = Placement("local", "j", "a", name="n1")
MACHINE = plan.Machine("127.0.0.1", resources.Grant(8, "test", 64 * GIB, "test"), (), (), False, frozenset())


@pytest.mark.parametrize(
    ("variable", "typed", "name", "meant"),
    [
        ("DEVICE", "GPU", "device", "gpu"),
        ("DEVICE", " cpu ", "device", "cpu"),
        ("DEVICE", "\ufeff'\"gpu\"'\r", "device", "gpu"),
        ("DEVICE", "\u201cgpu\u201d", "device", "gpu"),
        ("DEVICE", '""', "device", "auto"),
        ("PROTOCOL", "TCP://", "protocol", "tls"),
        ("CURATOR_CLUSTER_PROTOCOL", "TCP://", "protocol", "tcp"),
        ("CURATOR_CLUSTER_MODE", "Per_GPU", "mode", "per-gpu"),
        ("RMM_WORKER_POOL_SIZE", "72 GiB", "rmm_pool_size", Size(72 * GIB)),
        ("RMM_WORKER_POOL_SIZE", "72gb", "rmm_pool_size", Size(72 * 10**9)),
        ("RMM_WORKER_POOL_SIZE", "1.5Gi\r", "rmm_pool_size", Size(3 * GIB // 2)),
        ("RMM_WORKER_POOL_SIZE", "90%", "rmm_pool_size", Size(share=0.9)),
        ("RMM_WORKER_POOL_SIZE", "0.9", "rmm_pool_size", Size(share=0.9)),
        ("RMM_WORKER_POOL_SIZE", "1.0", "rmm_pool_size", Size(share=1)),
        ("RMM_WORKER_POOL_SIZE", "5e9", "rmm_pool_size", Size(5 * 10**9)),
        ("CPU_WORKER_MEMORY_LIMIT", "0", "memory_limit", Size(0)),
        ("CPU_WORKER_MEMORY_LIMIT", "Auto", "memory_limit", None),
        ("CPU_WORKER_PER_NODE", "'16'\r", "workers", 16),
        ("CPU_WORKER_PER_NODE", "-1", "workers", None),
        ("CUDF_SPILL", "On", "cudf_spill", True),
        ("CUDF_SPILL", "0", "cudf_spill", False),
        ("CURATOR_CLUSTER_START_TIMEOUT", "15 min", "start_timeout", 900),
        ("CURATOR_CLUSTER_START_TIMEOUT", "1:30:00", "start_timeout", 5400),
        ("CURATOR_CLUSTER_PRELOAD", "a, b.py\r", "preload", ("a", "b.py")),
        ("CURATOR_CLUSTER_RANK_MAP", "(0 2 1)", "rank_map", (0, 2, 1)),
        (
            "CURATOR_CLUSTER_RESOURCES",
            '"MODEL = 1, mem=8E9 gpu=.5"\r',
            "resources",
            {"MODEL": 1, "mem": 8e9, "gpu": 0.5},
        ),
        ("CURATOR_CLUSTER_LOG_LEVEL", "WARN", "log_level", "warning"),
        ("CURATOR_CLUSTER_PROGRESS", "Off", "progress", 0),
        ("CURATOR_CLUSTER_PROGRESS", "0", "progress", 0),
        ("CURATOR_CLUSTER_TASK_TIMEOUT", "20 min", "task_timeout", 1200),
        ("CURATOR_CLUSTER_TASK_TIMEOUT", "none", "task_timeout", None),
        ("JOB_DIR", '"/my jobs/1"\r', "job_dir", "/my jobs/1"),
        ("SCRIPT_COMMAND", "a\r\nb\r", "command", "a\nb"),
    ],
)
def test_values_read_like_clean_ones(variable, typed, name, meant):
    settings = resolve({}, {variable: typed})
    assert (getattr(settings, name), settings.errors) == (meant, ())


@pytest.mark.parametrize(
    ("variable", "typed", "words"),
    [
        ("RMM_WORKER_POOL_SIZE", "72", "no unit is ambiguous, so write 72GiB or 72%"),
        ("CPU_WORKER_MEMORY_LIMIT", "600", "write 600GiB or 600MiB"),
        ("RMM_WORKER_POOL_SIZE", "1", "ambiguous"),
        ("RMM_WORKER_POOL_SIZE", "1,5GB", "a comma is ambiguous"),
        ("RMM_WORKER_POOL_SIZE", "120%", "at most 100%"),
        ("RMM_WORKER_POOL_SIZE", "-1GB", "such as 72GiB"),
        ("CPU_WORKER_MEMORY_LIMIT", "9e99GB", "1024 TiB"),
        ("CPU_WORKER_PER_NODE", "1000000", "1 to 4096"),
        ("CPU_WORKER_PER_NODE", "0", "1 to 4096"),
        ("CURATOR_CLUSTER_START_TIMEOUT", "10:00", "such as 90s"),
        ("CURATOR_CLUSTER_START_TIMEOUT", "nan", "such as 90s"),
        ("CUDF_SPILL", "maybe", "true or false"),
        ("CURATOR_CLUSTER_RESOURCES", "MODEL", "NAME=AMOUNT"),
        ("CURATOR_CLUSTER_RESOURCES", "MODEL=-1", "NAME=AMOUNT"),
        ("CURATOR_CLUSTER_RESOURCES", "MEMORY=8GB", "a plain number"),
        ("CURATOR_CLUSTER_RESOURCES", "A=1,A=2", "A is given twice"),
        ("CURATOR_CLUSTER_LOG_LEVEL", "loud", "debug, info, warning"),
        ("SCRIPT_COMMAND", "x" * 200_000, "at most 100000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_doubtful_value_is_refused_with_its_cause(variable, typed, words):
    (mistake,) = resolve({}, {variable: typed}).errors
    assert mistake.startswith(f"{variable}='{typed[:50]}")
    assert words in mistake


def test_a_flag_beats_our_variable_which_beats_nemo_curators():
    environ = {"CURATOR_CLUSTER_WORKERS": "2", "CPU_WORKER_PER_NODE": "3"}
    assert [resolve(flags, environ).workers for flags in ({"workers": "1"}, {})] == [1, 2]
    assert resolve({"env": '{"DEVICE": "cpu"}'}, {"DEVICE": "gpu"}).device == "cpu"


NOISE = "0123456789.,:%-+e GiBkmshd'\"\r\n[](){}\u0663\u00b2"
VALID = ["2", "90", "off", "cpu", "tcp", "per-node", "debug", "interface", "72GiB", "90%", "5m", "1:30:00", "0,2,1"]
VALID += ["ray", "20000-20099", "ib*,eth0", "GPU=1", '{"A": "b"}']


@pytest.mark.parametrize("name", SETTINGS)
def test_any_text_gives_a_value_or_one_error_that_names_the_flag(name):
    def is_taken(typed):
        settings = resolve({name: typed}, {})
        assert len(settings.errors) + len(settings.origins) <= 1
        assert all(SETTINGS[name].flag in error for error in settings.errors)
        return name in settings.origins

    valid = [typed for typed in VALID if is_taken(typed)]
    assert valid
    assert share(is_taken, mistyped(valid, NOISE), examples=30) > 0.1


@given(
    st.integers(2, 999),
    st.sampled_from([("MB", 10**6), ("MiB", 2**20), ("G", 10**9), ("GiB", GIB), ("TB", 10**12)]),
    st.sampled_from([str.lower, str.upper, str]),
    st.sampled_from(["{}{}", " {} {}\r", '"{}{}"', "'{} {}' \r\n", "\ufeff{}.0{}"]),
)
def test_a_size_survives_any_decoration(number, unit, case, form):
    assert values.size(form.format(number, case(unit[0]))) == Size(number * unit[1])


@given(st.integers(1, 10**6))
def test_a_time_reads_the_same_in_every_form(total):
    forms = (f"{total}", f"{total} Seconds", f"{total // 3600}:{total // 60 % 60:02}:{total % 60:02}")
    assert {values.seconds(1)(form) for form in forms} == {total}


@given(st.lists(st.integers(0, 999), min_size=2), st.sampled_from([",", " ", ", "]))
def test_a_list_of_ranks_round_trips(ranks, separator):
    assert values.rank_map(separator.join(map(str, ranks))) == tuple(ranks)


@given(
    st.dictionaries(st.from_regex(r"[A-Z_][A-Z0-9_]{0,5}", fullmatch=True), st.text().filter(lambda t: "\0" not in t))
)
def test_variables_round_trip(variables):
    assert values.variables(json.dumps(variables)) == variables


@pytest.mark.parametrize(
    ("hosts", "names"),
    [
        ("a,n[01-03,7]", "a n01 n02 n03 n7"),
        ("rack[0-1]_b[8-9]", "rack0_b8 rack0_b9 rack1_b8 rack1_b9"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
    ],
)
def test_host_lists_expand(hosts, names):
    assert hostlist.expand(hosts) == names.split()


def test_any_host_list_expands_or_is_refused():
    def expands(hosts):
        try:
            names = hostlist.expand(hosts)
        except ValueError:
            assert "[" in hosts or "]" in hosts
            return False
        assert all(name and not set(name) & set("[], ") for name in names)
        return len(names) > 1

    assert 0.2 < share(expands, mistyped(["n[01-09]", "n[0,9-10],n1", "n[0-1]-[0-1]"], "n019-,[] ")) < 0.9


def test_a_huge_host_list_is_refused():
    with pytest.raises(ValueError, match="at most"):
        hostlist.expand("a[1-999]b[1-999]c[1-999]")


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        (
            "0::/slurm/job_1/step_0/task_0",
            {
                "slurm/job_1/memory.max": str(GIB),
                "slurm/job_1/step_0/memory.max": str(2 * GIB),
                "slurm/job_1/step_0/task_0/memory.max": "max",
                "slurm/cpu.max": "50000 100000",
                "slurm/job_1/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/slurm/job_1/step_0\n2:cpu,cpuacct:/slurm/job_1\n1:name=systemd:/x",
            {
                "memory/slurm/job_1/memory.limit_in_bytes": str(GIB),
                "memory/slurm/job_1/step_0/memory.limit_in_bytes": str(2**63 - 4096),
                "cpu,cpuacct/slurm/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/slurm/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/slurm/job_1/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/slurm/job_1/cpu.cfs_period_us": "100000",
            },
        ),
        ("0::/hidden/by/the/container", {"memory.max": str(GIB), "cpu.max": "100000 100000"}),
    ],
    ids=["v2", "v1", "container"],
)
def test_the_tightest_cgroup_of_all_ancestors_counts(tmp_path, membership, limits):
    for name, content in {"../../../proc/self/cgroup": membership, **limits}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n")
    grant = resources.granted(dataclasses.replace(HERE, cpu_set=frozenset(range(8))), tmp_path)
    assert grant == resources.Grant(1, "cgroup", GIB, "cgroup")


@pytest.mark.parametrize(
    ("variables", "memory"),
    [
        ({"MEM_PER_NODE": "3072"}, 3),
        ({"MEM_PER_CPU": "1024"}, 4),
        ({"MEM_PER_GPU": "1024"}, 2),
        ({"MEM_PER_NODE": "0"}, 0),
    ],
)
def test_slurms_memory_is_read_in_each_of_its_forms(variables, memory):
    step = {
        "JOB_ID": "5",
        "STEP_ID": "2",
        "STEP_NUM_NODES": "2",
        "NODEID": "1",
        "CPUS_ON_NODE": "4",
        "GPUS_ON_NODE": "2",
    }
    place = detect.locate({f"SLURM_{name}": value for name, value in {**step, **variables}.items()})
    assert (place.attempt, place.rank, place.size, place.cpus, place.memory) == ("5.0.2", 1, 2, 4, memory * GIB)


POOLS = {"cluster": {"workerpool0": ["a:1"], "workerpool1": ["b:1"]}, "task": {"type": "workerpool1", "index": 0}}


@pytest.mark.parametrize(
    ("name", "whole", "others"),
    [
        ("SLURM_NODEID", "1", {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2"}),
        ("SKYPILOT_NODE_RANK", "1", {"SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2", "SKYPILOT_NUM_NODES": "2"}),
        ("CLUSTER_SPEC", json.dumps(POOLS), {}),
        ("CURATOR_CLUSTER_PLACEMENT", detect.as_text(dataclasses.replace(HERE, rank=1, size=2)), {}),
    ],
    ids=["Slurm", "SkyPilot", "Vertex AI", "SSH"],
)
def test_damaged_platform_variables_are_refused_or_make_sense(name, whole, others):
    def is_second_of_two(typed):
        try:
            place = detect.locate({**others, name: typed})
        except BadInput as refusal:
            assert "do not describe this node" in str(refusal)
            return False
        assert 0 <= place.rank < place.size
        return (place.rank, place.size) == (1, 2)

    assert is_second_of_two(whole)
    assert 0 < share(is_second_of_two, mistyped([whole], NOISE)) < 1


def test_by_default_each_cpu_gets_a_worker_and_rank_0_keeps_room():
    first, second = (plan.make(resolve({}, {}), dataclasses.replace(HERE, rank=r, size=2), MACHINE) for r in (0, 1))
    assert (second.workers, second.memory_limit, second.warnings) == (8, 8 * GIB, {})
    assert first.memory_limit == pytest.approx(0.9 * 8 * GIB)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"workers": "128"}, "128 workers far outnumber the 8 CPUs"),
        ({"memory_limit": "10GiB"}, "8 workers of 10 GiB exceed the 64 GiB"),
        ({"protocol": "tcp"}, "leaves the cluster open"),
    ],
)
def test_risky_settings_get_a_warning(flags, words):
    (warning,) = plan.make(resolve(flags, {}), HERE, MACHINE).warnings.values()
    assert words in warning


@pytest.mark.parametrize(
    ("nodes", "flags", "open_files", "words"),
    [
        (15, {}, 65536, None),
        (16, {}, 65536, "2,048 workers (16 nodes of 128) are more than one scheduler serves well"),
        (16, {}, 65536, "--workers 64 --threads 2."),
        (40, {}, 65536, "--workers 42 --threads 3."),
        (40, {"workers": "42", "threads": "3"}, 65536, None),
        (40, {"threads": "2"}, 65536, "--workers 32 --threads 4."),
        (1, {"max_nodes": "40"}, 65536, "5,120 workers (40 nodes of 128)"),
        (3000, {"workers": "2"}, 65536, "--workers 1 --threads 2."),
        (3000, {"workers": "1"}, 65536, None),
        (8, {}, 4096, None),
        (9, {}, 4096, "may open 4,096 files on n1, and 1,152 workers (9 nodes of 128) can take 4,608"),
    ],
)
def test_rank_0_warns_of_more_workers_than_its_scheduler_can_serve(nodes, flags, open_files, words):
    big = dataclasses.replace(MACHINE, grant=resources.Grant(128, "test", 999 * GIB, "test"), open_files=open_files)
    first = dataclasses.replace(HERE, platform="slurm", has_broker=True, size=nodes)
    found = plan.make(resolve(flags, {}), first, big).warnings.values()
    assert [words in warning for warning in found] == ([True] if words else [])
    assert not plan.make(resolve(flags, {}), dataclasses.replace(first, rank=1), big).warnings


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"protocol": "ucx"}, "distributed-ucxx"),
        ({"min_nodes": "2"}, "more than the job's 1 node"),
        ({"mode": "per-node"}, "needs a command"),
        ({"mode": "per-gpu", "command": "x"}, "found no GPU"),
        ({"rank_map": "1,0"}, "needs --mode per-gpu"),
        ({"rmm_async": "1", "rmm_managed_memory": "1"}, "together"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, words):
    with pytest.raises(BadInput, match=words):
        plan.make(resolve(flags, {}), HERE, MACHINE)


@pytest.mark.parametrize(
    ("environ", "change", "is_async"),
    [
        ({"RMM_WORKER_POOL_SIZE": "1GiB"}, {"rmm_pool_size": "2GiB"}, True),
        ({"RMM_WORKER_POOL_SIZE": "1GiB"}, {"rmm_async": "off"}, False),
        ({"RMM_WORKER_POOL_SIZE": "1GiB"}, {"rmm_managed_memory": "on"}, False),
        ({"CURATOR_CLUSTER_RMM_POOL_SIZE": "1GiB"}, {"rmm_pool_size": "2GiB"}, False),
    ],
)
def test_a_stage_keeps_the_kind_of_pool_that_it_does_not_name(environ, change, is_async):
    assert rmm_pools.is_async(resolve({}, environ).changed(change)) == is_async


@pytest.mark.parametrize(
    ("typed", "run"),
    [
        ('"python a.py --x=1"\r', "python a.py --x=1"),
        ('"my program" "x"', '"my program" "x"'),
        ('"$PROGRAM"', '"$PROGRAM"'),
    ],
)
def test_quotes_around_a_whole_command_go_unless_they_guard_a_program(typed, run):
    assert command.shell(resolve({}, {"SCRIPT_COMMAND": typed}).command)[-1].endswith(f"; {run}")
