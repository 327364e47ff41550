"""Each fault gets a true verdict that names its node, and leaves no process."""

import signal

import pytest

from support.harness import kill_at_once, until
from support.ray_jobs import CONNECT, HOLDING, assert_nothing_left, ended, server, start

# The script fails as soon as Ray tells it of a fault, so the job must know the cause before that.
AT_WORK = (
    CONNECT
    + """
    def work():
        print("the secret is", os.environ.get("MY_TOKEN"), file=sys.stderr, flush=True)
        open(host(), "w")
        hold()
    tasks = [on(name, work, max_retries=0) for name in ("n1", "n2")]
    hold("n1"), hold("n2")
    print("holding", flush=True)
    ray.get(ray.wait(tasks)[0])
"""
)


@pytest.mark.parametrize(
    ("name", "rank", "words"),
    [
        ("gcs_server", 0, "Ray's head (gcs_server) on n1 (rank 0) was killed by SIGKILL"),
        ("raylet", 0, "the raylet on n1 (rank 0) was killed by SIGKILL"),
        ("raylet", 1, "the raylet on n2 (rank 1) was killed by SIGKILL"),
        ("ray-node", 1, "the parent of Ray's processes on n2 (rank 1) was killed by SIGKILL"),
    ],
)
def test_a_server_that_is_killed_is_named_and_rays_logs_are_kept(ray, name, rank, words):
    job = start(ray, AT_WORK, env={"MY_TOKEN": "hunter2-hunter2"}).says("holding")
    server(ray, name, rank).kill()
    job.exits(125)
    ended(ray, "failed", 125, words)
    ray.cli("logs", "--role", "scheduler").exits(0).says("the end of Ray's gcs_server.out")
    of_n2 = ray.cli("logs", "--role", "worker", "--node", "n2").exits(0).says("the end of Ray's raylet.out")
    assert "the secret is <MY_TOKEN>" in of_n2.stdout
    assert "hunter2" not in ray.logs()


@pytest.mark.parametrize("victims", ["guard and agent", "every process"])
def test_sigkill_of_a_node_ends_the_job_with_its_name(ray, victims):
    job = start(ray, AT_WORK).says("holding")
    guard, agent = ray.guard_and_node(SLURM_NODEID="1")
    kill_at_once([guard, agent] if victims == "guard and agent" else [guard, *guard.children(recursive=True)])
    assert job.code in (125, 128 + signal.SIGKILL)
    until(lambda: not ray.testbed("leftovers"), lambda: ray.testbed("leftovers"))
    marker = ray.marker()  # that node's scratch stays, as nothing was left to remove it
    assert (marker["exit_code"], marker["reason"].split(" died")[0]) == (125, "n2 (rank 1)")


def test_a_cut_cable_is_named_before_ray_fails_the_script(ray, testbed):
    job = start(ray, AT_WORK, "--interface", "ib0", "--silence-timeout", 10).says("holding")
    testbed.damaged = True
    testbed("run", "ip", "link", "set", "n2-ib0", "down")
    job.exits(125)
    ended(ray, "failed", 125, "n2 (rank 1) fell silent")


@pytest.mark.parametrize(
    ("name", "rank", "words"),
    [
        ("raylet", 1, "Ray has lost the raylet on n2 (rank 1)"),
        pytest.param(
            "gcs_server", 0, "Ray's head (gcs_server) on n1 (rank 0) has not answered", marks=pytest.mark.waits
        ),
    ],
)
def test_a_server_that_hangs_is_named(ray, name, rank, words):
    quick = {"RAY_health_check_timeout_ms": 2000, "RAY_health_check_period_ms": 500}  # Ray takes a minute by default
    job = start(ray, AT_WORK, env=quick if name == "raylet" else {}).says("holding")
    server(ray, name, rank).suspend()
    job.exits(125)
    ended(ray, "failed", 125, words)


def test_a_raylet_whose_agent_has_died_is_named_with_rays_reason(ray):
    """With no TLS, the script is quickest to exit."""
    job = start(ray, AT_WORK, "--protocol", "tcp").says("holding")
    (agent,) = [one for one in server(ray, "raylet", 1).children() if "RuntimeEnvAgent" in " ".join(one.cmdline())]
    agent.kill()
    job.exits(125)
    ended(ray, "failed", 125, "the raylet on n2 (rank 1)", "runtime_env_agent")


@pytest.mark.parametrize(
    ("death", "words", "event"),
    [
        ("time.sleep(600)", "after Ray's memory monitor had killed 1 worker on n2", "memory_kill"),
        ("os.kill(os.getpid(), 9)", "1 worker on n2 had crashed or been killed", "worker_crash"),
    ],
)
def test_a_worker_that_is_killed_is_named_in_the_commands_verdict(ray, death, words, event):
    """Ray's real monitor, with a threshold that any machine is over."""
    script = CONNECT + f"    ray.get(on('n2', lambda: {death}, max_retries=0))"
    low = {"RAY_memory_usage_threshold": 0.001, "RAY_min_memory_free_bytes": -1} if event == "memory_kill" else {}
    start(ray, script, env=low).exits(1)
    ended(ray, "failed", 1, "the command exited with code 1", words)
    assert ray.status()["event_counts"][event] == 1


def test_a_job_goes_on_without_its_dashboard_and_through_a_suspension(ray, testbed):
    job = start(ray, HOLDING, "--silence-timeout", 8).says("holding")
    (dashboard,) = [one for one in server(ray, "ray-node", 0).children() if "dashboard.py" in " ".join(one.cmdline())]
    dashboard.kill()
    job.says("warning: Ray's dashboard on n1 (rank 0) was killed by SIGKILL")
    testbed("run", "scontrol", "suspend", ray.job.name)
    until(lambda: server(ray, "raylet", 1).status() == "stopped", "the suspension")
    testbed("run", "sleep", 12)  # the fault itself
    testbed("run", "scontrol", "resume", ray.job.name)
    ray.release()
    job.exits(0).says("still n1 n2")
    ended(ray, "succeeded", 0)


def test_a_job_with_min_nodes_goes_on_and_ray_does_the_task_again(ray):
    script = """
    @ray.remote
    def work():
        open(host(), "w")
        hold()
        return host()
    tasks = [work.remote(), work.remote()]
    hold("n1"), hold("n2")
    print("holding", flush=True)
    print("done on", *ray.get(tasks))
    """
    job = start(ray, CONNECT + script, "--min-nodes", 1).says("holding")
    server(ray, "raylet", 1).kill()
    job.says("the raylet on n2 (rank 1) was killed by SIGKILL").says("goes on with 1 node")
    ray.release()
    job.exits(0).says("done on n1 n1")
    ended(ray, "succeeded", 0)


def test_the_cluster_outlives_signals_that_slurm_sends_to_every_process(ray):
    script = """
    before = everywhere(lambda: os.getpid())
    kept = on("n2", lambda: bytes(10**6))
    ray.wait([kept], fetch_local=False)
    signal.signal(signal.SIGUSR1, lambda *_: open("warned", "w"))
    signal.signal(signal.SIGTERM, lambda *_: open("release", "w"))
    print("holding", flush=True)
    hold("warned")
    print("same workers", everywhere(lambda: os.getpid()) == before, flush=True)
    hold()
    print("saved", len(ray.get(kept)), flush=True)
    """
    job = start(ray, CONNECT + script, "--grace-period", 60).says("holding")
    ray.start("scancel", "--signal=USR1", ray.job.name).exits(0)
    job.says("same workers True")
    ray.start("scancel", "--signal=TERM", ray.job.name).exits(0)
    job.exits(143).says("saved 1000000")
    ended(ray, "interrupted", 143, "SIGTERM")


def test_a_requeued_job_gets_a_new_cluster(ray, testbed):
    script = ray.script(HOLDING.replace("hold()", "'SLURM_RESTART_COUNT' in os.environ or hold()"))
    number = ray.queue(
        "-N2", "--open-mode=append", "--wrap", f"srun curator-cluster run --engine ray -- python {script}"
    )
    ray.batch_says("holding n1 n2")
    testbed("run", "scontrol", "requeue", number)
    until((ray.job / f"logs/attempts/{number}.1.0/done.json").exists, "the second attempt")
    ended(ray, "succeeded", 0)
    assert "interrupted" in (ray.job / f"logs/attempts/{number}.0.0/done.json").read_text()


def test_a_task_that_fits_no_node_fails_the_job(ray):
    script = CONNECT + "    ray.get(ray.remote(host).options(num_gpus=1).remote())"
    start(ray, script, "--stall-timeout", 2, nodes=1).exits(125)
    ended(ray, "failed", 125, "GPU=1", "no node has that much")


def test_what_needs_dask_is_refused_before_anything_is_queued(slurm):
    slurm.write("a.py", "import curator_cluster as cc\ncc.map_shards(print, 'in', 'out')")
    file = slurm.job_file(run="python a.py", cluster={"engine": "ray"}, slurm={})
    slurm.cli("submit", file).exits(2).says("a.py, line 2: map_shards needs Dask, but the engine is Ray: use Ray Data")
    slurm.cli("submit", file, env={"RMM_WORKER_POOL_SIZE": "1GB"}).exits(2).says("RMM_WORKER_POOL_SIZE needs Dask")
    cluster = "import curator_cluster as cc; cc.Cluster(cluster={'engine': 'ray'}, slurm={})"
    slurm.start("python", "-c", cluster).exits(1).says("cc.Cluster needs Dask")
    assert not (slurm.dir / "curator-jobs").exists()


def test_a_job_without_ray_says_how_to_get_it(slurm):
    slurm.run("", "--engine", "ray", launcher=["srun", "-N2"]).exits(2).says("pip install 'curator-cluster[ray]'")
    assert_nothing_left(slurm)
