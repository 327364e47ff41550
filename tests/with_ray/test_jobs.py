"""A Ray job is the same job as any other: on real Slurm and sshd, with real Ray."""

import json
import re
import signal
from pathlib import Path

import pytest

from curator_cluster.protocol import credentials
from support import environments, gpu
from support.harness import until
from support.notebook import BROWSER
from support.ray_jobs import CONNECT, HOLDING, assert_nothing_left, ended, printed, start, submit
from support.security import listening_on

GIB = 2**30


def test_the_cluster_has_what_was_granted_and_leaves_nothing(ray):
    script = """
    from ray.util.state import list_actors
    print("nodes", json.dumps({node["NodeName"]: node["Resources"] for node in ray.nodes()}))
    def ends_its_child():
        child = subprocess.Popen(["sleep", "600"])
        child.terminate()
        return child.wait(60), os.environ["HOME"], os.getcwd()
    print("tasks", json.dumps(everywhere(ends_its_child)))
    print("actors", len(list_actors(limit=40000)))  # as NeMo Curator asks
    kept = [ray.put(bytes(50 * 2**20)) for _ in range(4)]
    print("holding", flush=True)
    hold()
    """
    long = ray.tmp / ("t" * (35 - len(str(ray.tmp)) - 1))  # the longest whose scratch still holds the sockets
    long.mkdir(mode=0o777), long.chmod(0o777)
    foreign = {"RAY_ADDRESS": "10.77.0.3:6379", "RAY_AUTH_TOKEN": "another-cluster", "RAY_AUTH_MODE": "disabled"}
    flags = ["--resources", "licence=2", "--object-store-memory", "100MiB"]
    job = start(ray, CONNECT + script, *flags, env={"TMPDIR": long, **foreign}).says("holding")
    sizes = {name: (one["CPU"], one["licence"], one["memory"]) for name, one in printed(job, "nodes").items()}
    assert sizes == {"n1": (1, 2, 1.5 * GIB - 100 * 2**20), "n2": (1, 2, 2 * GIB - 100 * 2**20)}
    assert printed(job, "tasks") == [[-signal.SIGTERM, "/home/hpcuser", str(ray.dir)]] * 2
    assert "actors 0" in job.stdout
    assert [path for path in long.glob("curator-*/ray-spill/**/*") if path.is_file()]

    until(lambda: ray.status()["load"] == {"cpus": 2, "reserved": 0, "waiting": 0}, "an idle cluster")
    assert re.search(r"n2 +10.77.0.2 +1 of 1 .* 0 B of 100 MiB", ray.cli("status").exits(0).stdout)
    ray.cli("tasks").exits(2).says("`tasks` needs Dask, but the engine is Ray: run `curator-cluster exec -- ray list")
    ray.cli("env").exits(2).says("only on n1")
    ray.release()
    job.exits(0).says("Bill: 2 nodes")
    ended(ray, "succeeded", 0)
    assert "warning" not in job.stderr.replace("WARNING", "")
    assert not Path("/tmp/ray").exists() and not Path("/home/hpcuser/.ray").exists()
    assert ray.cli("report", "--json").json()["node_seconds"] > 0


def test_a_job_file_mixes_the_engines_and_each_stage_has_a_cluster_of_its_own(ray):
    ray.script(
        CONNECT + "    print('ray', *everywhere(host), len(ray.nodes()), 'DASK_SCHEDULER_ADDRESS' in os.environ)",
        "r.py",
    )
    ray.script("print('dask', *Client().nthreads().values(), 'RAY_ADDRESS' in os.environ)", "d.py")
    stages = [
        {"name": "first", "run": "python r.py"},
        {"name": "second", "run": "python d.py", "cluster": {"engine": "dask"}},
        {"name": "third", "run": "python r.py && ps -eo comm= | grep -c ^raylet", "cluster": {"workers": 2}},
        {"name": "ranks", "run": "! pgrep raylet", "cluster": {"mode": "per-node"}},
    ]
    file = ray.job_file(num_nodes=2, cluster={"engine": "Ray", "workers": 1, "threads": 3}, stages=stages, slurm={})
    ray.cli("doctor", file).exits(0).says("first (ray), second (dask)").says(" and Ray 2.")
    job = ray.cli("submit", file, "--wait").exits(0)
    said = re.findall(r"^(?:ray .*|dask .*|\d+)$", job.stdout, re.MULTILINE)
    assert said == ["ray n1 n2 2 False", "dask 3 3 False", "ray n1 n2 2 False", "1"]
    ended(ray, "succeeded", 0)
    report = ray.cli("report", "--json").json()
    assert [one["workers"] for one in report["stages"]] == ["2 Ray CPUs", "2 CPU workers", "4 Ray CPUs", "2 ranks"]
    assert "ray==" in next((ray.job / "record").glob("stage-01-*.json")).read_text()


def test_exec_runs_on_the_first_node_with_the_live_code_while_the_command_keeps_its_own(ray):
    ray.write("words.py", "def word(): return 'old'")
    late = """
    print("holding", flush=True)
    hold()
    def word():
        import words
        return words.word()
    print("word", *everywhere(word), word(), "from", *everywhere(host))
    ray.shutdown()
    ray.init(runtime_env={"working_dir": ".", "excludes": ["tmp", "curator-jobs"]})
    print("packed", *everywhere(word), *everywhere(lambda: "_ray_pkg_" in __import__("words").__file__))
    """
    submit(ray, CONNECT + late, 2)
    until(lambda: "holding" in ray.cli("logs").exits(0).stdout, "the command")
    ray.write("words.py", "def word(): return 'newer'")
    ray.cli("exec", "--restart", "--", "python", ray.script(CONNECT + late.replace("hold()", ""))).exits(0).says(
        "word newer newer newer from n1 n2"
    ).says("packed newer newer True True")
    talk = ray.cli("exec", "--", "sh", "-c", "hostname >&2; wc -c; exit 7", stdin="x" * 60_000).exits(7)
    assert (talk.stdout, talk.stderr) == ("60000\n", "n1\n")
    assert len(ray.cli("exec", "--", "head", "-c", "5000000", "/dev/zero").exits(0).stdout) == 5_000_000
    ray.cli("exec", "--", "no-such-program").exits(127)
    ray.cli("exec", "--", "ray", "status").exits(0).says("/2.0 CPU")
    ray.start("python", "-c", "import curator_cluster as cc; cc.connect()").exits(1).says("cc.connect needs Dask")
    for call, name in (("map_shards(print, 'words.py', 'out')", "map_shards"), ("stage('x')", "cc.stage")):
        ray.cli("exec", "--", "python", "-c", f"import curator_cluster as cc; cc.{call}").exits(1).says(
            f"{name} needs Dask"
        )

    for number, code in ((signal.SIGTERM, 9), (signal.SIGKILL, None)):
        caller = ray.cli("exec", "--", "sh", "-c", "trap 'exit 9' TERM; echo up; sleep 601 & wait").says("up")
        ray.processes("curator-cluster exec")[-1].send_signal(number)
        assert code in (caller.code, None)
        until(lambda: not ray.processes("sleep 601"), "the end of what exec has started")
    ray.release()
    ray.cli("wait").exits(0)
    ray.cli("logs").exits(0).says("word old old old").says("packed old old True True")
    ended(ray, "succeeded", 0)


def test_a_notebook_joins_with_a_plain_init_and_stop_ends_the_job(ray):
    ray.use(environments.build("curator"))
    cell = "import os, ray; ray.init(); print('ran on', ray.get(ray.remote(lambda: os.uname()[1]).remote()))"
    cells = [{"cell_type": "code", "source": cell, "metadata": {}, "outputs": [], "execution_count": None}]
    ray.write("a.ipynb", json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    submit(ray, None, 1)
    book = until(lambda: ray.status()["notebook"], "JupyterLab")
    shown = ray.cli("status").exits(0).stdout
    assert "curator-cluster exec" in shown and "connect(" not in shown
    on_n1 = ["ssh", "n1", "env", "-C", ray.dir, f"PATH={ray.environ['PATH']}"]
    ray.start(*on_n1, "python", ray.script(BROWSER), book["port"], book["token"], "a.ipynb").exits(0).says("ran on n1")

    port, command = re.search(r"dashboard: http://localhost:(\d+)/ \(its token: (.*)\)", shown).groups()
    token = ray.start(*command.split()).exits(0).stdout.strip()
    curl = ["curl", "-s", f"localhost:{port}/api/v0/nodes", "-H", f"'Authorization: Bearer {token}'"]
    ray.start(*on_n1, *curl).exits(0).says('"state": "ALIVE"')
    ray.write("env.sh", 'eval "$(curator-cluster env)" && ray list nodes')
    ray.start(*on_n1, "sh", "env.sh").exits(0).says("ALIVE")
    ray.cli("stop").exits(0)
    ended(ray, "succeeded", 0)
    assert token not in ray.logs() + ray.cli("logs").exits(0).stdout + json.dumps(ray.state())


def test_each_task_gets_one_of_the_granted_gpus(ray):
    """On the fake driver."""
    gpu.rig(ray, "ray")
    del ray.environ["CURATOR_CLUSTER_PRELOAD"]
    script = """
    @ray.remote(num_gpus=1, num_cpus=0)
    class Holder:
        def gpu(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]
    actors = [Holder.remote() for _ in range(2)]
    print("gpus", ray.cluster_resources()["GPU"], *sorted(ray.get([actor.gpu.remote() for actor in actors])))
    print("holding", "CUDF_SPILL" in os.environ, flush=True)
    hold()
    """
    job = start(ray, CONNECT + script, nodes=1, srun=["--gres=gpu:2"]).says("gpus 2.0 0 1").says("holding False")
    until(lambda: ray.status()["load"]["reserved"] == 1, "the GPUs to count as the whole node")
    ray.release()
    job.exits(0).says("GPU-hours")
    ended(ray, "succeeded", 0)


def test_on_a_laptop_it_listens_only_on_loopback_and_does_with_little_shared_memory(ray, testbed):
    small = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && "$@" && echo "shm: [$(ls /dev/shm)]"',
        "-",
    ]
    job = ray.run(HOLDING, "--engine", "ray", launcher=small).says("holding login")
    assert {address for address, _ in listening_on(testbed, "login")} <= {"127.0.0.1", "[::ffff:127.0.0.1]"}
    ray.release()
    job.exits(0).says("shm: []").says("so Ray's object store is a file in scratch")
    assert_nothing_left(ray)


def test_it_runs_in_a_container(ray, image):
    python = environments.build("ray") / "python"
    ray.release()
    section = {"image": str(image), "python": str(python), "mounts": [f"{python.parents[1]}:{python.parents[1]}"]}
    script = ray.script(HOLDING + "    print('in', *everywhere(lambda: os.path.exists('/opt/conda/bin/tool')))")
    file = ray.job_file(num_nodes=2, run=f"python {script}", cluster={"engine": "ray", "workers": 1}, slurm=section)
    ray.cli("submit", file, "--wait").exits(0).says("still n1 n2\nin True True")
    assert_nothing_left(ray)


def test_ssh_hosts_that_have_ray_but_not_our_package(ray):
    section = {"hosts": ["n1", "n2"], "directory": f"/scratch/{ray.dir.name}"}
    tagged = {name: ray.environ[name] for name in ("TEST_TAG", "TMPDIR")}
    ray.write("work/job.py", ray.script(HOLDING.replace("hold()", "")).read_text())

    def submit_with(environment):
        ssh = section | {"python": str(environments.build(environment) / "python")}
        content = {"workdir": "work", "run": "python job.py", "cluster": {"engine": "ray", "workers": 1}}
        return ray.cli("submit", ray.job_file(**content, envs=tagged, ssh=ssh), "--wait")

    assert submit_with("dependencies").says("ray[default]").code
    submit_with("dependencies-ray").exits(0).says("still n1 n2")
    assert_nothing_left(ray)


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_the_nodes_of_a_cloud_derive_rays_credentials_from_the_secret(ray, testbed, platform):
    """With each cloud's variables, on hosts that share no job directory."""
    cluster = {"workerpool0": ["n1:2222"], "workerpool1": ["n2:2222"]}
    shared = {"CURATOR_CLUSTER_SECRET": credentials.new_secret(), "BASE_JOB_DIR": f"/scratch/{ray.dir.name}"}
    nodes = []
    for rank, host in enumerate(["n1", "n2"]):
        spec = {"cluster": cluster, "task": {"type": f"workerpool{rank}", "index": 0}, "open_ports": [3333]}
        of_vertex = {"CLOUD_ML_JOB_ID": "7", "CLUSTER_SPEC": json.dumps(spec)}
        of_sky = {"SKYPILOT_NODE_RANK": rank, "SKYPILOT_NODE_IPS": "10.77.0.1\n10.77.0.2", "SKYPILOT_TASK_ID": "sky"}
        of_sky |= {"RAY_JOB_ID": "02000000", "RAY_RAYLET_PID": 1}  # SkyPilot runs a task in a Ray of its own
        ray.prefix = [testbed.program, "on", host]
        script = CONNECT + "    print('hosts', *sorted(everywhere(host)))"
        environ = shared | (of_vertex if platform == "vertex" else of_sky)
        nodes.append(ray.run(script, "--engine", "ray", "--workers", 1, env=environ))
    nodes[0].exits(0).says("hosts n1 n2")
    nodes[1].exits(0)
    assert_nothing_left(ray)


@pytest.mark.waits
def test_an_actor_that_reserves_nothing_keeps_a_held_cluster_only_while_it_works(ray):
    script = """
    @ray.remote(num_cpus=0, lifetime="detached", name="stays")
    class Sleeper:
        def work(self):
            time.sleep(45)  # longer than the job may idle
            return "slept"
    print(ray.get(Sleeper.remote().work.remote()))
    """
    submit(ray, None, 1, idle_timeout=40)
    ray.cli("exec", "--", "python", ray.script(CONNECT + script)).exits(0).says("slept")
    ray.cli("wait").exits(0)
    ended(ray, "succeeded", 0, "of idleness")
