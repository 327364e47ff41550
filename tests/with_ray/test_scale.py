"""A Ray cluster grows and shrinks on real Slurm, and gives back only a node that Ray calls idle."""

from support.harness import until
from support.ray_jobs import CONNECT, assert_nothing_left, submit
from support.scale import ends_well, has_workers, held, output, scale

# Now and then a real raylet crashes as it cleans up, after it has left the cluster. With this, it always does.
RAYLET_CRASHES_AT_EXIT = """
    import subprocess
    start = subprocess.Popen.__init__
    def start_in_shell(self, args, *more, **options):
        if str(args[0]).endswith("/raylet"):
            args = ["sh", "-c", '"$@"; touch crashed; kill -SEGV $$', "sh", *args]
        start(self, args, *more, **options)
    subprocess.Popen.__init__ = start_in_shell
"""


def test_scale_adds_a_node_and_keeps_it_while_it_holds_the_only_copy_of_an_object(ray):
    script = """
    while len(ray.nodes()) < 2:
        time.sleep(0.1)
    kept = on("n2", lambda: bytes(10**6), max_retries=0)
    ray.wait([kept], fetch_local=False)
    print("holding", flush=True)
    hold("fetch")
    print("fetched", len(ray.get(kept)), flush=True)
    del kept
    hold()
    """
    submit(ray, CONNECT + script, 1)
    scale(ray, 2).exits(0)
    until(lambda: "holding" in output(ray), "the object")
    scale(ray, 1).exits(0)
    until(lambda: "stays for now: Ray has tasks, actors or objects there" in output(ray), "Ray's refusal")
    assert held(ray) == ["n1", "n2"]
    (ray.dir / "fetch").touch()
    until(lambda: held(ray) == ["n1"], "the release of n2")
    has_workers(ray, 1)
    assert "fetched 1000000" in output(ray)
    assert ray.status()["event_counts"]["node_lost"] == 0
    ends_well(ray)
    assert_nothing_left(ray)


def test_a_job_that_sizes_itself_follows_the_tasks_that_wait(ray):
    script = """
    @ray.remote
    def work():
        open(host(), "w")
        hold("n2")
        return host()
    print("ran on", *sorted(set(ray.get([work.remote() for _ in range(4)]))), flush=True)
    hold()
    """
    submit(ray, CONNECT + script, 1, max_nodes=2, release_idle=2)
    until(lambda: "ran on n1 n2" in output(ray), "a second node")
    until(lambda: held(ray) == ["n1"], "its release")
    assert "it was idle for" in output(ray)
    ends_well(ray)
    assert_nothing_left(ray)


def test_a_joiner_that_is_told_to_end_finishes_its_task_and_is_not_lost_if_its_raylet_then_crashes(ray):
    script = """
    while len(ray.nodes()) < 2:
        time.sleep(0.1)
    def work():
        open("begun", "w")
        while not ray._private.state.state.get_draining_nodes():
            time.sleep(0.1)
        open("draining", "w")
        hold("finish")
        return host()
    print("finished on", ray.get(on("n2", work, max_retries=0)), flush=True)
    hold()
    """
    submit(ray, CONNECT + script, 1)
    site = {"PYTHONPATH": ray.write("site/sitecustomize.py", RAYLET_CRASHES_AT_EXIT).parent}
    joiner = ray.start("srun", "-w", "n2", "curator-cluster", "run", "--join", ray.main, env=site)
    until((ray.dir / "begun").exists, "the task")
    until(lambda: "has joined with 1 Ray CPU" in output(ray), "the joiner")
    ray.processes("run --join", SLURMD_NODENAME="n2")[0].terminate()
    until(lambda: "takes no more tasks" in output(ray), "the drain")
    until((ray.dir / "draining").exists, "Ray's drain")
    watcher = ray.titled("ray-node", SLURMD_NODENAME="n1")[0]
    watcher.suspend()  # so that the crash is known before the departure is
    (ray.dir / "finish").touch()
    until(lambda: (ray.dir / "crashed").exists() and not ray.titled("raylet", SLURMD_NODENAME="n2"), "the crash")
    watcher.resume()
    joiner.exits(0)
    assert ray.status()["event_counts"]["node_lost"] == 0
    until(lambda: "finished on n2" in output(ray), "the task's result")
    ends_well(ray)
    assert_nothing_left(ray)
