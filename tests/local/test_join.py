"""`run --join`, and how a node leaves, with real Dask on this machine."""

import signal
import time

import pytest

from support.harness import HOLDING, until
from support.join import TOOLS


def start(box, script, *flags, **options):
    job = box.run(TOOLS + script, "--workers", 1, *flags, **options)
    job.says("is ready after")
    return job


def join(box, *flags, **options):
    return box.cli("run", "--join", box.job, *flags, **options)


def go(box, name):
    (box.dir / name).touch()


def starts(box):
    return (box.dir / "starts").read_text().split() if (box.dir / "starts").exists() else []


def test_a_joiner_works_with_the_jobs_settings_and_ends_with_it(box):
    box.write("helper.py", "ANSWER = 42")
    script = """
    import helper
    def facts():
        from distributed import get_worker
        worker = get_worker()
        return helper.ANSWER, os.environ["COLOUR"], worker.state.nthreads, worker.state.total_resources, os.getcwd()
    assert client.submit(facts, workers=of_joiner()).result() == (42, "red", 3, {"GPU": 1}, os.getcwd())
    step("worked")
    """
    flags = ["--threads", 3, "--resources", "GPU=1", "--env", '{"COLOUR": "red"}', "--setup", "echo set up >> setups"]
    job = start(box, script, *flags)
    elsewhere = ["env", "-C", "/", "curator-cluster", "run", "--join", box.job]
    joiner = box.start(*elsewhere, env={"CURATOR_CLUSTER_THREADS": 7, "CURATOR_CLUSTER_PROTOCOL": "tcp"})
    job.says("worked").says("(rank 1) has joined with 1 CPU worker")
    assert [node["rank"] for node in box.status()["nodes"]] == [0, 1]
    go(box, "worked")
    job.exits(0)
    joiner.exits(0).says("the command exited with code 0")
    box.ended("succeeded", 0)
    assert (box.dir / "setups").read_text() == "set up\n" * 2
    assert "Start worker at" in box.cli("logs", "--node", 1).exits(0).stdout
    first, second = box.state()["bill"]["nodes"]
    assert 0 < second["seconds"] < first["seconds"]
    assert box.cli("report", "--json").json()["node_seconds"] == pytest.approx(
        first["seconds"] + second["seconds"], abs=0.1
    )


def test_a_released_nodes_workers_tear_their_plugins_down(box):
    """They are closing of their own accord when their Nannies are told to close them."""
    script = """
    from distributed import WorkerPlugin
    class Noting(WorkerPlugin):
        def setup(self, worker):
            log_event = worker.log_event
            def slowly(topic, message):  # the first thing that it does in closing
                time.sleep(0.3 * ("closing-worker" in str(message)))
                log_event(topic, message)
            worker.log_event = slowly
        def teardown(self, worker):
            noted(worker.name.split("-")[-2])
    client.register_plugin(Noting())
    client.wait_for_workers(2, timeout=170)
    step("joined")
    """
    job = start(box, script)
    joiner = join(box)
    job.says("joined").says("has joined with")
    box.cli("scale", "--nodes", 1).exits(0)
    joiner.exits(0).says("has left the job")
    assert starts(box) == ["1"]
    go(box, "joined")
    job.exits(0)


@pytest.mark.parametrize("how", ["scale", "SIGTERM", "SIGINT", "time limit"])
def test_a_node_that_leaves_finishes_its_task_and_hands_its_results_over(box, how):
    script = """
    there = {"workers": of_joiner(), "allow_other_workers": True}
    kept, scattered = client.submit(noted, "kept", **there), client.scatter(b"x" * 1000, workers=there["workers"])
    wait(kept)
    running = client.submit(noted, "running", until="finish", **there)
    hold("more")
    behind = client.submit(noted, "behind", **there)
    step("left")
    assert client.gather([kept, running, behind, scattered]) == ["kept", "running", "behind", b"x" * 1000]
    assert not client.run_on_scheduler(lambda dask_scheduler: [k for k, ts in dask_scheduler.tasks.items()
                                                               if ts.suspicious > 0])
    """
    job = start(box, script)
    limit = int(time.time()) + 3600
    joiner = join(box, *(["--deadline", limit, "--warn-before", 3600 - 40] if how == "time limit" else []))
    until(lambda: "running" in starts(box))
    go(box, "more")
    job.says("left")
    if how == "scale":
        box.cli("scale", "--nodes", 1).exits(0).says("goes from 2 to 1 node")
    elif how != "time limit":
        joiner.popen.send_signal(getattr(signal, how))
    until(lambda: box.status()["sizing"]["leaving"])
    assert "leaving: " in box.cli("status").exits(0).stdout
    assert joiner.popen.poll() is None
    go(box, "finish")
    joiner.exits(0).says("has left the job")
    status = box.status()
    assert (len(status["nodes"]), len(status["left"]), status["event_counts"]["node_lost"]) == (1, 1, 0)
    go(box, "left")
    job.exits(0)
    assert sorted(starts(box)) == ["behind", "kept", "running"]
    box.ended("succeeded", 0)


def test_a_task_that_waits_on_a_leaving_node_starts_elsewhere_at_once(box):
    script = """
    there = {"workers": of_joiner(), "allow_other_workers": True}
    running = client.submit(noted, "running", until="finish", **there)
    hold("more")
    behind = client.submit(noted, "behind", **there)
    while not any(len(keys) == 2 for keys in client.processing().values()):
        time.sleep(0.05)
    step("both")
    assert client.gather([running, behind]) == ["running", "behind"]
    """
    job, joiner = start(box, script, env={"DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": False}), join(box)
    until(lambda: starts(box))
    go(box, "more")
    job.says("both")
    joiner.popen.terminate()
    until(lambda: "behind" in starts(box))
    go(box, "finish"), go(box, "both")
    job.exits(0), joiner.exits(0)
    assert starts(box) == ["running", "behind"]


def test_a_preempted_node_that_is_killed_too_soon_has_saved_its_results_and_costs_no_life(box):
    script = """
    there = {"workers": of_joiner(), "allow_other_workers": True}
    scattered = client.scatter("only here", workers=there["workers"])
    running = client.submit(noted, "running", until="finish", **there)
    while client.who_has(scattered)[scattered.key] in (there["workers"], tuple(there["workers"])):
        time.sleep(0.05)
    print("moved", flush=True)
    assert client.gather([running, scattered]) == ["running", "only here"]
    """
    job = start(box, script, env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": 0})
    joiner = join(box, env={"WHO": "joiner"})
    until(lambda: starts(box))
    joiner.popen.terminate()
    job.says("moved")
    box.titled("dask-worker", WHO="joiner")[0].kill()
    until(lambda: len(starts(box)) == 2)
    go(box, "finish")
    job.exits(0), joiner.exits(0)
    box.ended("succeeded", 0)


@pytest.mark.parametrize(
    ("holds", "why"),
    [
        ("client.submit(lambda: b'x' * 400 * 2**20, workers=there)", "do not fit into the other nodes' free memory"),
        ("client.submit(dict, actor=True, workers=there)", "holds an actor"),
        ("client.submit(str, client.submit(hold, 'free', workers=[first]), workers=there)", "can run nowhere else"),
    ],
    ids=["data", "actor", "tied task"],
)
def test_a_node_whose_work_cannot_move_stays_and_goes_on_working(box, holds, why):
    script = f"""
    there = of_joiner()
    (first,) = client.nthreads().keys() - there
    held = {holds}
    if "free" not in {holds!r}:
        wait(held)
    step("held")
    assert client.submit(noted, "after", workers=there).result() == "after"
    """
    job = start(box, script, "--memory-limit", "600MiB")
    joiner = join(box, "--memory-limit", "2GiB")
    job.says("held")
    box.cli("scale", "--nodes", 1).exits(0)
    job.says("stays for now").says(why)
    go(box, "free"), go(box, "held")
    job.exits(0), joiner.exits(0)
    assert "has left" not in job.output


@pytest.mark.extras
def test_a_release_waits_for_a_running_shuffle(box):
    script = """
    import dask.dataframe as dd, pandas as pd
    of_joiner()
    def part(index):
        noted(f"part{index}", until="finish" if index == 7 else None)
        return pd.DataFrame({"key": range(index * 100, index * 100 + 100)})
    frame = dd.from_map(part, range(8), meta=pd.DataFrame({"key": [0]})).shuffle("key", shuffle_method="p2p")
    shuffled = client.compute(frame)
    while not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.plugins["shuffle"].active_shuffles)):
        time.sleep(0.05)
    step("shuffling")
    assert sorted(shuffled.result()["key"]) == list(range(800))
    step("done")
    """
    job, joiner = start(box, script, "--threads", 2), join(box)
    job.says("shuffling")
    box.cli("scale", "--nodes", 1).exits(0)
    until(lambda: len(starts(box)) == 8)
    assert box.status()["sizing"]["leaving"]
    go(box, "finish"), go(box, "shuffling")
    joiner.exits(0).says("has left the job")
    go(box, "done")
    job.exits(0)
    assert len(starts(box)) == 8
    assert "restarted" not in box.logs()


def test_a_joiner_that_is_preempted_costs_its_shard_no_try(box):
    script = """
    import curator_cluster as cc, distributed
    (joiner,) = of_joiner()
    def copy(source, target):
        is_there = distributed.get_worker().address == joiner
        target.write_text(noted("on-the-joiner" if is_there else source.name, "never" if is_there else None))
    assert cc.map_shards(copy, "in", "out", retries=0).done == 2
    """
    box.write("in/a", ""), box.write("in/b", "")
    job = start(box, script)
    joiner = join(box)
    until(lambda: "on-the-joiner" in starts(box))
    joiner.popen.terminate(), job.says("takes no more tasks")
    joiner.popen.kill()
    assert "set aside" not in job.exits(0).output


def test_map_shards_starts_no_shard_twice_while_nodes_come_and_go(box):
    for index in range(40):
        box.write(f"in/{index}.txt", "x")
    script = """
    import curator_cluster as cc
    def copy(source, target):
        noted(source.name)
        time.sleep(0 if os.path.exists("hurry") else 1)
        if os.environ.get("WHO"):
            open("helped", "w")
        target.write_text("y")
    assert cc.map_shards(copy, "in", "out", retries=0).done == 40
    """
    job, joiner = start(box, script), join(box, env={"WHO": "joiner"})
    until((box.dir / "helped").exists)
    box.cli("scale", "--nodes", 1).exits(0)
    joiner.exits(0).says("has left the job")
    go(box, "hurry")
    job.exits(0)
    assert len(starts(box)) == 40


def test_a_joiner_takes_the_current_stage_and_follows_the_next(box):
    first = """
    import curator_cluster as cc
    def shape(dask_worker):
        return dask_worker.state.nthreads, os.environ["CURATOR_CLUSTER_STAGE"]
    def shapes():
        return list(client.run(shape).values())
    cc.stage("wide", threads=4)
    print("staged", flush=True)
    of_joiner()
    assert shapes() == [(4, "wide")] * 2, shapes()
    cc.stage("plain")
    assert shapes() == [(2, "plain")] * 2, shapes()
    """
    second = "assert list(Client().nthreads().values()) == [3, 3]"
    stages = [
        {"name": "one", "run": f"python {box.script(TOOLS + first)}", "cluster": {"threads": 2}},
        {"name": "two", "run": f"python {box.script(second)}", "cluster": {"threads": 3}},
    ]
    job = box.cli("submit", box.job_file(cluster={"workers": 1}, stages=stages), "--wait").says("staged")
    joiner = join(box)
    job.exits(0), joiner.exits(0)
    box.ended("succeeded", 0)


BROKEN_JOINERS = [
    (["--setup", "exit 3"], 3, "exited with code 3"),
    (["--device", "gpu"], 2, "no GPU is allocated"),
    (["--preload", "no_such_module"], 125, "no_such_module"),
    (["--threads", "many"], 2, "--threads='many' is not valid"),
    (["--protocol", "tcp"], 2, "takes --protocol from the job"),
    (["--", "true"], 2, "leave out the command"),
]


def test_a_broken_joiner_says_why_and_harms_nothing(box):
    job = box.run(HOLDING + "    assert len(client.nthreads()) == 1", "--workers", 1).says("holding")
    for flags, code, why in BROKEN_JOINERS:
        join(box, *flags).exits(code).says(why)
        assert len(box.status()["nodes"]) == 1
    box.release()
    job.exits(0)
    box.ended("succeeded", 0)


@pytest.mark.parametrize(
    ("pretence", "why"),
    [
        ("from curator_cluster.protocol import messages; messages.VERSION += 1", "another release of curator-cluster"),
        ("import dask; dask.__version__ = '2001.1.1'", "differ in the version of Python or of the engine"),
    ],
    ids=["ours", "Dask's"],
)
def test_a_joiner_of_another_version_starts_no_worker(box, pretence, why):
    box.write("other/sitecustomize.py", pretence)
    job = box.run(HOLDING, "--workers", 1).says("holding")
    joiner = join(box, env={"PYTHONPATH": box.dir / "other"}).says(why)
    assert joiner.code
    job.says(why)
    box.release()
    job.exits(0)
    assert (box.job / "logs/scheduler.log").read_text().count("Register worker") == 1
    box.ended("succeeded", 0)


def test_the_job_outlives_a_joiner_that_is_killed_and_the_next_does_not_outlive_rank_0(box):
    job = box.run(HOLDING, "--workers", 1, env={"WHO": "first"}).says("holding")
    join(box, env={"WHO": "second"})
    job.says("(rank 1) has joined")
    box.guard_and_node(WHO="second")[1].kill()
    job.says("The job goes on with 1 node")
    third = join(box)
    job.says("(rank 2) has joined")
    box.guard_and_node(WHO="first")[1].kill()
    third.exits(125)
    job.exits(125)
    box.ended("failed", 125, "the agent of")
    join(box).exits(125).says("cannot join").says("has ended")


@pytest.mark.parametrize(
    ("flags", "command", "why"),
    [
        ([], ["scale", "--nodes", 2], "a job on this machine cannot get or give back nodes"),
        ([], ["scale", "--nodes", 0], "this job always keeps its first node"),
        (["--mode", "per-node"], ["scale", "--nodes", 2], "per-node mode, in which the nodes are fixed"),
        (["--mode", "per-node"], ["run", "--join", "JOB"], "per-node mode, in which the nodes are fixed"),
    ],
)
def test_what_cannot_change_its_size_is_refused_by_name(box, flags, command, why):
    job = box.run("print('holding', flush=True); hold()", "--workers", 1, *flags).says("holding")
    box.cli(*(box.job if word == "JOB" else word for word in command)).exits(2).says(why)
    box.release()
    job.exits(0)


@pytest.mark.parametrize(
    ("platform", "name"),
    [("local", "this machine"), ("ssh", "SSH hosts"), ("vertex", "Vertex AI"), ("skypilot", "SkyPilot")],
)
def test_only_slurm_takes_a_job_that_sizes_itself(box, platform, name):
    file = box.job_file(run="true", cluster={"max_nodes": 4})
    box.cli("submit", file, "--on", platform).exits(2).says(f"a job on {name} cannot")
    assert not (box.dir / "curator-jobs").exists()
