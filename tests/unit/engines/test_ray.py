"""The rules of the Ray engine that need no Ray: its size, its sample, its refusals and its verdicts."""

import contextlib
import dataclasses
import ssl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator_cluster import plan
from curator_cluster.coordinator.rules import events
from curator_cluster.coordinator.rules.scaling import demand
from curator_cluster.engines.ray import kept_logs
from curator_cluster.engines.ray.launch import credentials
from curator_cluster.engines.ray.server import load
from curator_cluster.engines.ray.server.load import RayNode
from curator_cluster.engines.registry import DASK, RAY
from curator_cluster.errors import BadInput, command_ended
from curator_cluster.jobs.submit import dask_calls
from curator_cluster.machine import resources
from curator_cluster.machine.placement import Placement
from curator_cluster.masking import Mask
from curator_cluster.plan import ray_node
from curator_cluster.platforms import shipping
from curator_cluster.protocol.engine_messages import RayletDead, Sampled
from curator_cluster.protocol.messages import Ended
from curator_cluster.protocol.reports import ClusterSample, RaySample
from curator_cluster.settings import SETTINGS, resolve
from curator_cluster.settings.values import Ports
from support.coordinator import Job
from support.job_files import parse

MIB, GIB = 2**20, 2**30


def planned(flags=(), environ=(), rank=1, memory=100 * GIB, shared=50 * GIB, **machine):
    grant = resources.Grant(8, "test", memory, "test")
    here = plan.Machine("10.0.0.1", grant, (), (), False, frozenset({"ray"}), free_shared_memory=shared)
    settings = resolve({"engine": "ray", **dict(flags)}, dict(environ))
    return plan.make(settings, Placement("slurm", "j", "a", rank, 2, "n1"), dataclasses.replace(here, **machine))


@pytest.mark.parametrize(
    ("node", "store", "is_on_disk", "for_tasks"),
    [
        ({}, 30 * GIB, False, 70 * GIB),
        ({"rank": 0}, 27 * GIB, False, 63 * GIB),
        ({"shared": 10 * GIB}, 9 * GIB, False, 91 * GIB),
        ({"shared": 64 * MIB}, 30 * GIB, True, 70 * GIB),
        ({"shared": None}, 30 * GIB, True, 70 * GIB),
        ({"memory": 2000 * GIB, "shared": 1000 * GIB}, 200 * 10**9, False, 2000 * GIB - 200 * 10**9),
        ({"memory": 200 * MIB, "shared": 100 * MIB}, 75 * MIB, False, 125 * MIB),
        ({"flags": {"object_store_memory": "40%"}}, 40 * GIB, False, 60 * GIB),
    ],
)
def test_the_object_store_fits_the_grant_and_shared_memory(node, store, is_on_disk, for_tasks):
    made = planned(**node)
    assert made.ray_memory == ray_node.RayMemory(store, is_on_disk, for_tasks)
    assert ("shared memory" in made.warnings) == (node.get("shared") == 64 * MIB)


@given(st.integers(256 * MIB, 2**42), st.integers(0, 2**42), st.integers(0, 1))
def test_no_default_store_can_overfill_the_job_or_shared_memory(memory, shared, rank):
    made = planned(memory=memory, shared=shared, rank=rank).ray_memory
    assert ray_node.SMALLEST_STORE <= made.object_store <= memory - made.for_tasks
    assert made.is_store_on_disk or made.object_store <= shared


@given(st.integers(1, 200), st.integers(0, 20_000))
def test_the_ports_of_servers_and_workers_share_out_the_range(cpus, spare):
    whole = Ports(20_000, 20_000 + ray_node.ports_needed(cpus) + spare - 1)
    own, workers = ray_node.split_ports(whole, cpus)
    assert [*own.all, *workers.all] == [*whole.all]
    assert len(own.all) >= 16 and len(workers.all) > 2 * cpus


@pytest.mark.parametrize(
    ("flags", "driver", "ids"),
    [({}, True, ("2", "3")), ({}, False, ()), ({"device": "cpu"}, True, ()), ({"device": "gpu"}, True, ("2", "3"))],
)
def test_ray_gets_the_granted_gpus_with_no_dask_cuda(flags, driver, ids):
    made = planned(flags, gpu_ids=("2", "3"), driver=driver)
    assert (made.gpu_ids, made.workers) == (ids, 8)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({"flags": {"rmm_pool_size": "1GB"}}, "--rmm-pool-size needs Dask, but the engine is Ray: set RMM up"),
        ({"environ": {"RMM_WORKER_POOL_SIZE": "72GiB"}}, "RMM_WORKER_POOL_SIZE needs Dask"),
        ({"environ": {"SCRIPT_PATH": "a.py"}}, "SCRIPT_PATH needs Dask"),
        ({"flags": {"cudf_spill": "off"}}, "--cudf-spill needs Dask"),
        ({"flags": {"protocol": "ucx"}}, "ucx needs Dask"),
        ({"flags": {"engine": "dask", "object_store_memory": "1GB"}}, "--object-store-memory needs Ray"),
        ({"flags": {"mode": "per-node", "command": "x"}}, "--engine=ray needs a cluster"),
        ({"flags": {"object_store_memory": "1MiB"}}, "less than the 75 MiB"),
        ({"flags": {"object_store_memory": "60GiB"}}, "--shm-size"),
        ({"flags": {"object_store_memory": "100GiB"}}, "leaves the tasks none"),
        ({"flags": {"ports": "4000-4020"}}, "Ray needs 48 for 8 CPUs"),
        ({"flags": {"resources": "GPU=2"}}, "names GPU, which Ray counts by itself"),
        ({"installed": frozenset()}, "pip install 'curator-cluster[ray]'"),
    ],
)
def test_what_cannot_hold_is_refused_by_name(node, words):
    with pytest.raises(BadInput) as refusal:
        planned(**node)
    assert words in str(refusal.value)


def test_variables_that_cudf_and_the_command_read_themselves_are_not_refused():
    assert planned(environ={"CUDF_SPILL": "1", "SCRIPT_PATH": "a.py", "SCRIPT_COMMAND": "python $SCRIPT_PATH"}).workers


def test_each_setting_that_an_engine_lacks_exists():
    calls = {"map_shards", "cc.stage", "cc.connect", "cc.Cluster", "tasks"}
    assert {*DASK.lacks, *RAY.lacks} - {*SETTINGS} == calls
    assert {name for name in SETTINGS if name.startswith("rmm")} <= {*RAY.lacks}


MIXED = "cluster: {%s}\nstages:\n- {name: a, run: x, cluster: {%s}}\n- {name: b, run: x, cluster: {%s}}"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("run: x\ncluster:\n  engine: RAY\n  rmm_pool_size: 1GB", "line 4: cluster.rmm_pool_size needs Dask"),
        ("run: x\ncluster: {engine: ray, mode: per-gpu}", "cluster.engine needs a cluster"),
        ("run: x\ncluster: {engine: spark}", "use one of dask, ray"),
        (MIXED % ("", "engine: ray, threads: 2", ""), "line 3: cluster.threads needs Dask"),
        (MIXED % ("engine: ray, threads: 2", "", "mode: per-node"), "cluster.threads needs Dask"),
        (MIXED % ("object_store_memory: 1GB", "", ""), "cluster.object_store_memory needs Ray"),
        (MIXED % ("threads: 2, object_store_memory: 1GB", "engine: ray", ""), None),
        (MIXED % ("engine: ray", "", "mode: per-node"), None),
    ],
)
def test_a_job_file_may_hold_a_setting_only_for_the_stages_whose_engine_has_it(content, words):
    if words:
        with pytest.raises(BadInput, match=words):
            parse(content)
    else:
        assert "ray" in shipping.needs(parse(content))


def test_the_nodes_need_the_packages_of_each_stages_engine_and_no_others():
    assert {"ray", "distributed"} <= {*shipping.needs(parse(MIXED % ("", "engine: ray", "")))}
    assert "distributed" not in shipping.needs(parse("run: x\ncluster: {engine: ray}"))


CC = "import curator_cluster as cc, sys\n"


@pytest.mark.parametrize(
    ("command", "script", "words"),
    [
        ("python a.py", CC + "cc.map_shards(f, 'in', 'out')", "a.py, line 2: map_shards needs Dask"),
        ("A=1 python3 -u 'a.py' x", "\ufefffrom curator_cluster import stage as s\r\ns('x')", "line 2: cc.stage"),
        (
            "true; python a.py",
            CC + 'def main():\n with x:\n  r = cc.map_shards()\nif __name__ == "__main__": main()',
            "4",
        ),
        ("python a.py", CC + "def main():\n print(cc.map_shards().done)\nsys.exit(main())", "line 3"),
        ("python a.py", CC + "def f(): f()\nf()", None),
        ("python a.py", CC + "if sys.argv[1] == 'dask': cc.map_shards()", None),
        ("python a.py", CC + "if sys.argv[1:]: sys.exit(ray())\ncc.map_shards()", None),
        ("python a.py", CC + "def main():\n if a: return\n cc.stage('x')\nmain()", None),
        ("python a.py", CC + "def unused(): cc.map_shards()\na and cc.stage('x')", None),
        ("python a.py", CC + "cc.map_shards(dry_run=True); cc.map_shards(client=own)", None),
        ("python a.py", CC + "own = Client()\ncc.map_shards()", None),
        ("python a.py", "import other as cc\ncc.stage('x')", None),
        ("cd sub; python a.py", CC + "cc.map_shards()", None),
        ("python b.py", "", None),
        ("python a.py", "print 'no Python'", None),
    ],
)
def test_a_script_that_is_sure_to_need_dask_is_refused_before_it_is_queued(
    command, script, words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_bytes(script.encode())
    dask_calls.check(parse(f"run: |\n  {command}\ncluster: {{engine: dask}}"))
    with pytest.raises(BadInput, match=words) if words else contextlib.nullcontext():
        dask_calls.check(parse(f"run: |\n  {command}\ncluster: {{engine: ray}}"))


def node(rank=0, idle=None, **used):
    total = {"CPU": 16, "GPU": 4, "memory": 100, "object_store_memory": 50, f"node:10.0.0.{rank}": 1}
    return RayNode(rank, total, {name: amount - used.get(name, 0) for name, amount in total.items()}, idle)


@pytest.mark.parametrize(
    ("nodes", "waiting", "requested", "expected"),
    [
        ([node(CPU=2.5), node(1, CPU=1)], [], [], (4, 0, 0, {})),
        ([node(CPU=1, GPU=4)], [({"CPU": 1, "GPU": 1}, 2)], [], (16, 2, 8, {})),
        ([node(object_store_memory=50)], [], [], (0, 0, 0, {})),
        ([node(CPU=16)], [({"CPU": 1, "node:10.0.0.0": 0.01}, 9)], [], (16, 9, 0, {})),
        ([node()], [({"GPU": 8}, 1)], [], (0, 1, 0, {"GPU": 8})),
        ([node()], [({"CPU_group_0_ab": 1}, 1)], [], (0, 1, 0, {})),  # its placement group is being made
        ([node(CPU=16)], [({"CPU": 1, f"{load.ON_EVERY_NODE}a": 0.5}, 1)], [], (16, 1, 0, {})),
        ([node(CPU=16)], [], [({"CPU": 1}, 40)], (16, 0, 24, {})),
        ([node(CPU=4)], [], [({"CPU": 1}, 10)], (4, 0, 0, {})),
    ],
)
def test_the_sample_counts_each_resource_as_its_share_of_the_cpus(nodes, waiting, requested, expected):
    sample = load.sample(nodes, waiting, requested)
    assert (sample.running, sample.waiting, sample.queued, sample.ray.unmet) == expected


@pytest.mark.parametrize(("requested", "idle"), [(0, 9), (16, 9), (17, None)])
def test_no_node_is_idle_while_a_script_has_asked_for_its_resources(requested, idle):
    assert load.sample([node(), node(1, idle=9)], [], [({"CPU": 1}, requested)]).nodes["1"].idle == idle


@pytest.mark.parametrize(("backlog", "nodes"), [(0, 0), (1, 0), (5, 4), (500, 4)])
def test_only_a_backlog_that_lasts_calls_for_nodes(backlog, nodes):
    sample = ClusterSample(running=8, queued=24, ray=RaySample(backlog=backlog))
    assert demand.of(sample, None, []).nodes(threads=8, worth=5) == nodes


@pytest.mark.parametrize(("running", "command", "fails"), [(0, "x", True), (1, "x", False), (0, None, False)])
def test_a_task_that_fits_no_node_ends_the_job_only_if_nothing_else_could_happen(running, command, fails):
    job = Job(engine="ray", stall_timeout=10, command=command)
    sample = ClusterSample(workers=6, seen=1, running=running, waiting=1, ray=RaySample(unmet={"GPU": 8}))
    job.wait(9, sample)
    assert not job.verdict and "GPU=8" not in job.said
    job.wait(5, sample)
    assert job.verdict == (("failed", 125) if fails else None)
    assert (job.rules.verdict.reason if fails else job.said).count("for GPU=8") == 1


@pytest.mark.parametrize(
    ("generation", "min_nodes", "verdict"), [(0, None, ("failed", 125)), (0, 1, None), (5, None, None)]
)
def test_a_raylet_that_ray_has_given_up_is_a_lost_node(generation, min_nodes, verdict):
    job = Job(engine="ray", min_nodes=min_nodes)
    job(RayletDead(1, "health check failed.", generation))
    assert job.verdict == verdict
    told = job.rules.verdict.reason if verdict else job.said
    assert ("Ray has lost the raylet on n2 (rank 1) (health check failed)." in told) == (not generation)


@pytest.mark.parametrize("code", [0, 1])
def test_the_last_sample_may_still_give_a_failure_its_cause(code):
    job = Job(engine="ray")
    job.tell(0, Ended(command_ended("the command", code)))
    job(Sampled(ClusterSample(ray=RaySample(memory_kills={"n2": 2, "n3": 1})), is_last=True))
    job(events.Finished(1))
    assert ("had killed 3 workers on n2, n3" in job.rules.verdict.reason) == bool(code)
    assert ("no script connected" in job.said) == (not code)


def test_nodes_trust_each_other_only_with_the_same_key_and_at_their_own_address(tmp_path):
    def of(secret, address):
        (folder := tmp_path / f"{secret}-{address}").mkdir()
        (folder / "secret").write_text(secret)
        return credentials.write(folder / "secret", address, folder)

    def shake_hands(client, server, address):
        ends, wires = [], [ssl.MemoryBIO(), ssl.MemoryBIO()]
        for files, protocol in ((client, ssl.PROTOCOL_TLS_CLIENT), (server, ssl.PROTOCOL_TLS_SERVER)):
            context = ssl.SSLContext(protocol)
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_cert_chain(files.certificate, files.key)
            context.load_verify_locations(files.authority)
            is_server = files is server
            ends.append(context.wrap_bio(*wires[:: -1 if is_server else 1], is_server, None if is_server else address))
        for end in ends * 2:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
        return all(end.getpeercert() for end in ends)

    one, two, stranger = of("a", "10.0.0.1"), of("a", "10.0.0.2"), of("b", "10.0.0.2")
    assert shake_hands(one, two, "10.0.0.2")
    for server, address in ((stranger, "10.0.0.2"), (two, "10.0.0.3")):
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(one, server, address)
    assert one.token.read_text() == two.token.read_text() != stranger.token.read_text()
    assert {path.stat().st_mode & 0o777 for path in dataclasses.astuple(one)} == {0o600}


@given(st.integers(0, 40))
def test_a_kept_log_shows_no_part_of_a_secret_wherever_it_is_cut(tmp_path_factory, shift):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "raylet.err").write_text("key hunter2-zzzzzzzz\n" * 4000 + "x" * shift)
    kept = kept_logs.of_node(folder, Mask({"MY_TOKEN": "hunter2-zzzzzzzz"})).decode()
    assert "<MY_TOKEN>" in kept and "z" not in kept
