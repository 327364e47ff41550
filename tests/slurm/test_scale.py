"""Growing and shrinking on real Slurm, checked against Slurm's own queue."""

import re

import pytest

from support.harness import HOLDING, kill_at_once, until
from support.scale import WORKS_EVERYWHERE, by_script, by_submit, ends_well, has_workers, held, output, queue, scale


@pytest.mark.parametrize("way", ["submit", "job script", "notebook script", "own srun", "submit image", "script image"])
def test_scale_gives_nodes_back_and_queues_others(slurm, request, way):
    picture = str(request.getfixturevalue("image")) if "image" in way else ""
    if "submit" in way:
        by_submit(slurm, WORKS_EVERYWHERE, 2, {"image": picture} if picture else {})
    elif way == "own srun":
        line = f"srun curator-cluster run --workers 1 -- python {slurm.script(WORKS_EVERYWHERE)}"
        slurm.main = slurm.queue("-N2", "--exclusive", "--wrap", line)
    else:
        name = "start-distributed-notebook.sh" if "notebook" in way else "start-slurm.sh"
        by_script(slurm, WORKS_EVERYWHERE, name=name, CONTAINER_IMAGE=picture)
    scale(slurm, 1).exits(0)
    until(lambda: held(slurm) == ["n1"], "the release of n2")
    scale(slurm, 3).exits(0).says("queued: Slurm job")
    has_workers(slurm, 3)
    assert (len(held(slurm)), len(queue(slurm))) == (3, 3)
    scale(slurm, 2).exits(0)
    until(lambda: len(held(slurm)) == 2, "the release of a joiner")
    status = slurm.status(slurm.main)
    assert (len(status["nodes"]), len(status["left"]), status["event_counts"]["node_lost"]) == (2, 2, 0)
    assert "has left the job" in slurm.cli("logs", slurm.main, "--role", "joiner").exits(0).stdout
    if "notebook" in way:
        slurm.cli("stop", slurm.main).exits(0)
    ends_well(slurm)
    assert "notebook" in way or re.search(r"hosts \['\w+', '\w+'\]", output(slurm))
    assert len(slurm.state()["bill"]["nodes"]) == 4


def test_a_further_node_is_like_the_first(slurm):
    flags = ["-N1", "--gres=gpu:1", "--mem=3G", "--cpus-per-task=1", "--time=30", "--comment=a b", "--exclude=n2"]
    slurm.copy("scripts")
    script = slurm.write(
        "mine.sh", (slurm.dir / "scripts/start-slurm.sh").read_text().replace("#SBATCH --exclusive\n", "")
    )
    slurm.main = slurm.queue(*flags, script, "python", slurm.script(HOLDING), env={"SBATCH_TIMELIMIT": 5})
    scale(slurm, 2).exits(0)
    has_workers(slurm, 2)
    (joiner,) = set(queue(slurm)) - {slurm.main}
    shown = slurm.testbed("run", "scontrol", "-d", "show", "job", joiner)
    for words in ("NumNodes=1 NumCPUs=1", "Mem=3072 GRES=gpu:1(", "Comment=a b", "ExcNodeList=n2", "Requeue=0"):
        assert words in shown
    assert re.search(r"TimeLimit=00:(2[6-9]|30):00", shown)
    ends_well(slurm)


def test_a_node_that_the_user_takes_away_has_left(slurm):
    by_script(slurm, WORKS_EVERYWHERE, "-N3")
    slurm.batch_says("holding")
    slurm.start("env", "-C", slurm.tmp, "scontrol", "update", f"JobId={slurm.main}", "NodeList=n1,n3").exits(0)
    for path in slurm.tmp.glob("slurm_job_*"):
        path.unlink()
    slurm.batch_says("n2 (rank 1) has left the job: it was taken out of the allocation")
    assert slurm.status(slurm.main)["event_counts"]["node_lost"] == 0
    slurm.release()
    slurm.cli("wait", slurm.main).exits(0)
    assert slurm.testbed.ended_job(slurm.main) == ("COMPLETED", 0)
    assert "hosts ['n1', 'n3']" in slurm.batch_output


def test_where_a_site_forbids_shrinking_the_job_says_so_once_and_keeps_its_workers(slurm):
    slurm.testbed.become(conf="SchedulerParameters=batch_sched_delay=0,sched_interval=1,disable_job_shrink")
    by_submit(slurm, WORKS_EVERYWHERE, 2)
    scale(slurm, 1).exits(0).says("forbids")
    scale(slurm, 3).exits(0)
    has_workers(slurm, 3)
    scale(slurm, 1).exits(0)
    until(lambda: held(slurm) == ["n1", "n2"], "the release of the joiner")
    ends_well(slurm)
    assert output(slurm).count("forbids a job to shrink") == 1
    assert "hosts ['n1', 'n2']" in output(slurm)


def test_a_refusal_reaches_the_user(slurm):
    by_submit(slurm, HOLDING, 1)
    has_workers(slurm, 1)
    slurm.testbed.damaged = True
    slurm.testbed("run", "scontrol", "update", "PartitionName=main", "State=DRAIN")
    scale(slurm, 2).exits(125).says("Slurm refused a further node").says("partition")
    ends_well(slurm)


@pytest.mark.parametrize("end", ["success", "scancel", "rank 0 is killed", "the batch script too"])
def test_nothing_bills_after_the_end(slurm, end):
    by_script(slurm, HOLDING, "-N2")
    scale(slurm, 5).exits(0)
    has_workers(slurm, 3)
    assert len(queue(slurm, "-t", "PENDING")) == 2
    if end == "success":
        ends_well(slurm)
        return
    if end == "scancel":
        slurm.start("scancel", slurm.main).exits(0)
    else:
        # All of the task, as a site's cgroup would end what its entrypoint has left. The testbed has none.
        task = {"SLURM_STEP_ID": "0"} if end == "rank 0 is killed" else {}
        kill_at_once(slurm.processes(SLURM_JOB_ID=slurm.main, SLURMD_NODENAME="n1", **task))
    until(lambda: not queue(slurm), "an empty queue")
    late = [path.read_text() for path in slurm.job.glob("logs/joiner_*.log") if "joins job" not in path.read_text()]
    assert all("has ended" in said or "does not answer" in said for said in late)
    until(lambda: not slurm.processes(), "the end of all processes")


def test_a_preempted_joiner_finishes_its_task(slurm):
    script = """
        client = Client()
        client.wait_for_workers(2, timeout=170)
        def work():
            print("started", file=open("starts", "a"))
            hold("finish")
        there = [address for address, host in client.run(lambda: os.uname()[1]).items() if host != "n1"]
        future = client.submit(work, workers=there, allow_other_workers=True)
        hold()
        future.result()
    """
    by_submit(slurm, script, 1)
    scale(slurm, 2).exits(0)
    until((slurm.dir / "starts").exists)
    (joiner,) = set(queue(slurm)) - {slurm.main}
    slurm.start("scancel", joiner).exits(0)
    until(
        lambda: (
            "takes no more tasks" in "".join(note for _, note in slurm.state()["notes"])
            or slurm.status()["sizing"]["leaving"]
        )
    )
    (slurm.dir / "finish").touch()
    until(lambda: slurm.status()["left"])
    ends_well(slurm)
    assert (slurm.dir / "starts").read_text() == "started\n"


def test_another_allocation_joins_by_the_jobs_id(slurm):
    by_script(slurm, WORKS_EVERYWHERE, "-N1")
    joiners = slurm.start("srun", "-N2", "--ntasks-per-node=2", "curator-cluster", "run", "--join", slurm.main)
    has_workers(slurm, 3)
    ends_well(slurm)
    joiners.exits(0)
    assert "hosts ['n1', 'n2', 'n3']" in slurm.batch_output
    slurm.start("srun", "curator-cluster", "run", "--join", slurm.main).exits(125).says("has ended")


def test_a_job_sizes_itself_to_its_work_and_replaces_a_lost_node(slurm):
    script = """
        client = Client()
        def task(number):
            time.sleep(0 if os.path.exists("enough") else 1)
            return number
        assert sum(client.gather(client.map(task, range(600)))) == 179700
        def last():
            print("the last task runs on", os.uname()[1], file=open("last", "w"))
            hold()
        client.submit(last).result()
    """
    by_submit(slurm, script, 1, max_nodes=3, release_idle=1)
    has_workers(slurm, 3)
    first = set(queue(slurm))
    kill_at_once(slurm.processes("curator_cluster run", SLURM_JOB_ID=max(first, key=int)))
    until(lambda: slurm.status()["event_counts"]["node_lost"])
    until(lambda: len(set(queue(slurm)) - first) == 1 and slurm.status()["workers"] == 3, "a replacement")
    (slurm.dir / "enough").touch()
    until(lambda: (slurm.dir / "last").exists() and held(slurm) == ["n1"], "the release of both")
    assert "sizes itself from 1 to 3" in slurm.cli("status").exits(0).stdout
    slurm.release()
    slurm.cli("wait").exits(0)
    assert (slurm.dir / "last").read_text() == "the last task runs on n1\n"
    assert output(slurm).count("asked for a further node") == 3
    assert not queue(slurm)


def test_map_shards_makes_a_job_grow_and_the_first_allocation_shrinks_to_min_nodes(slurm):
    for index in range(300):
        slurm.write(f"in/{index}.txt", "x")
    script = """
        import curator_cluster as cc
        def copy(source, target):
            time.sleep(0 if os.path.exists("enough") else 1)
            target.write_text("y")
        cc.map_shards(copy, "in", "out")
        hold()
    """
    sizes = {"CURATOR_CLUSTER_MIN_NODES": 1, "CURATOR_CLUSTER_MAX_NODES": 3, "CURATOR_CLUSTER_RELEASE_IDLE": "2s"}
    by_script(slurm, script, "-N2", **sizes)
    has_workers(slurm, 3)
    (slurm.dir / "enough").touch()
    until(lambda: held(slurm) == ["n1"], "the release of both")
    ends_well(slurm)


def test_the_job_script_still_passes_on_a_signal_that_is_sent_to_it(slurm):
    by_script(slurm, "    signal.signal(signal.SIGUSR1, lambda *_: open('release', 'w').close())" + HOLDING, "-N1")
    slurm.batch_says("holding")
    slurm.start("scancel", "--batch", "--signal=USR1", slurm.main).exits(0)
    assert slurm.testbed.ended_job(slurm.main) == ("COMPLETED", 0)


def test_a_constraint_in_brackets_keeps_a_job_and_its_joiners_in_one_rack(slurm, testbed):
    testbed.damaged = True
    for node, rack in (("n1", "rack1"), ("n2", "rack2"), ("n3", "rack2")):
        testbed("run", "scontrol", "update", f"NodeName={node}", f"AvailableFeatures={rack}", f"ActiveFeatures={rack}")
    file = slurm.write("job.yaml", "num_nodes: 2\nrun: echo on $SLURMD_NODENAME\nslurm:\n  constraint: [rack1|rack2]")
    slurm.cli("submit", file, "--wait").exits(0).says("on n2").says("on n3")

    script = slurm.script("""
        import curator_cluster as cc
        (job := cc.open_job()).scale(2)
        while len(job.status().snapshot.nodes) < 2:
            time.sleep(0.2)
    """)
    keys = ["num_nodes=1", "slurm.options.nodelist=n3", "cluster.workers=1", f"run=python {script}"]
    job = slurm.cli("submit", file, "--wait", "--json", *(f"--set={key}" for key in keys)).json()
    assert [node["name"] for node in job["nodes"]] == ["n3", "n2"]


def test_a_serial_tail_runs_on_rank_0_whatever_its_function_and_wherever_its_inputs_lie(slurm):
    script = """
    import distributed
    client = Client()
    client.wait_for_workers(3, timeout=170)
    def work(*inputs, size=0):
        return os.uname()[1], bytes(size)
    wide = client.map(work, range(60), pure=False)
    distributed.wait(wide)
    hosts = [client.submit(work, pure=False).result()[0] for _ in range(20)]  # Dask takes these for root tasks too
    for worker in client.nthreads():
        large = client.submit(bytes, 30_000_000, workers=[worker], pure=False)
        distributed.wait(large)
        hosts.append(client.submit(lambda _: os.uname()[1], large, pure=False).result())
    print("hosts", sorted(set(hosts)))
    """
    by_submit(slurm, script, 3, release_idle="1h")
    ends_well(slurm)
    assert "hosts ['n1']" in output(slurm)
