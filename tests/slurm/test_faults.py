"""Faults that take several nodes, under a bare `srun`."""

import signal

import pytest

from support import environments
from support.faults import GRACEFUL
from support.harness import HOLDING, kill_at_once, until, until_exists
from support.slurm_faults import TWO, on_rank


def job_id(slurm):
    return slurm.job.name


def test_a_killed_scheduler_ends_every_node(slurm):
    job = slurm.run(HOLDING, launcher=TWO).says("holding")
    slurm.scheduler().kill()
    job.exits(125)
    slurm.ended("failed", 125, "the scheduler on n1", "SIGKILL")


@pytest.mark.parametrize("victims", [[0], [1]], ids=["guard", "agent"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_entrypoint_ends_every_node(slurm, rank, victims):
    job = slurm.run(HOLDING, launcher=TWO).says("holding")
    processes = slurm.guard_and_node(SLURM_NODEID=str(rank))
    kill_at_once([processes[index] for index in victims])
    assert job.code in (125, 128 + signal.SIGKILL)  # srun reports a killed task as such
    slurm.assert_clean()
    slurm.ended("failed", 125, f"n{rank + 1} (rank {rank})", "killed")


def test_when_rank_0s_node_is_switched_off_the_next_rank_writes_the_marker(slurm, testbed):
    job = slurm.run(HOLDING, "--silence-timeout", 16, launcher=["srun", "-N3"]).says("holding")
    testbed("kill", "n1")
    until((slurm.job / "logs/done.txt").exists, "the marker")
    marker = slurm.marker()
    assert (marker["state"], marker["exit_code"], marker["written_by"]) == ("failed", 125, "n2")
    assert "n1 (rank 0)" in marker["reason"]
    job.says("n1 (rank 0)")
    until(lambda: not slurm.guard_and_node(), "the other ranks to end")


def test_a_cut_cable_is_noticed_and_named_with_no_help_from_slurm(slurm, testbed):
    """Only the cluster's own network is cut, so Slurm sees nothing wrong."""
    job = slurm.run(HOLDING, "--interface", "ib0", launcher=TWO).says("holding")
    testbed.damaged = True
    testbed("run", "ip", "link", "set", "n2-ib0", "down")
    job.exits(125)
    slurm.ended("failed", 125, "n2 (rank 1) fell silent for 25 s")
    assert slurm.marker()["written_by"] == "n1"


def test_a_job_may_choose_to_outlive_worker_nodes(slurm, testbed):
    slurm.copy("scripts")
    script = """
        client = Client()
        kept = client.map(abs, range(40))
        client.gather(kept)
        open("up", "w")
        hold()
        print("sum", client.submit(sum, kept).result(), "on", len(client.nthreads()))
    """
    environ = {"CURATOR_CLUSTER_MIN_NODES": 2, "CURATOR_CLUSTER_SILENCE_TIMEOUT": 10, "INTERFACE": "ib0"}
    words = ["-N3", "scripts/start-slurm.sh", "python", slurm.script(script)]
    number = slurm.queue(*words, env={**environ, "CPU_WORKER_PER_NODE": 1})
    until((slurm.dir / "up").exists, "the command")
    testbed.damaged = True
    testbed("run", "ip", "link", "set", "n2-ib0", "down")
    slurm.batch_says("The job goes on with 2 nodes")
    until(lambda: not slurm.guard_and_node(SLURM_NODEID="1"), "the lost node to end")
    assert not (slurm.job / "logs/done.txt").exists()
    slurm.release()
    assert testbed.ended_job(number) == ("COMPLETED", 0)
    assert "sum 780 on 2" in slurm.batch_output
    slurm.ended("succeeded", 0)


def test_a_job_ends_when_it_falls_below_its_minimum(slurm):
    job = slurm.run(HOLDING, "--min-nodes", 2, launcher=["srun", "-N3"]).says("holding")
    slurm.guard_and_node(SLURM_NODEID="2")[1].kill()
    job.says("goes on with 2 nodes")
    slurm.guard_and_node(SLURM_NODEID="1")[1].kill()
    job.exits(125)
    slurm.ended("failed", 125, "n2", "fewer than the 2 nodes")


def test_scancel_lets_the_command_use_its_cluster_one_last_time(slurm):
    job = slurm.run(GRACEFUL, launcher=TWO).says("holding")
    slurm.start("scancel", job_id(slurm)).exits(0)
    job.exits(143).says("saved 15 42")
    slurm.ended("interrupted", 143, "SIGTERM")


def test_the_time_limit_interrupts_the_job_script(slurm, testbed):
    slurm.copy("scripts")
    number = slurm.queue("--time=5", "scripts/start-slurm.sh", "python", slurm.script(GRACEFUL))
    slurm.batch_says("holding")
    testbed("run", "scontrol", "update", f"JobId={number}", "EndTime=now+1")
    assert testbed.ended_job(number)[0] == "TIMEOUT"
    slurm.assert_clean()
    assert "saved 15 42" in slurm.batch_output
    slurm.ended("interrupted", 143)


@pytest.mark.parametrize("name", ["USR1", "USR2"])
def test_a_warning_signal_reaches_the_command_and_spares_the_workers(slurm, name):
    script = f"""
        client = Client()
        before = client.run(os.getpid)
        signal.signal(signal.SIG{name}, lambda *_: open("release", "w"))
        print("holding", flush=True)
        hold()
        signal.signal(signal.SIG{name}, signal.SIG_IGN)
        print("same workers", client.submit(abs, -1).result() and client.run(os.getpid) == before)
    """
    job = slurm.start(*TWO, "curator-cluster", "run", "--command", f"python {slurm.script(script)}; echo shell too")
    job.says("holding")
    slurm.start("scancel", f"--signal={name}", job_id(slurm)).exits(0)
    job.exits(0).says("same workers True\nshell too")
    slurm.ended("succeeded", 0)


def test_a_requeued_job_ignores_its_first_attempt_and_keeps_its_logs(slurm, testbed):
    script = """
        client = Client(scheduler_file=os.environ["SCHEDULER_FILE"])
        assert len(client.nthreads()) == 2
        if "SLURM_RESTART_COUNT" not in os.environ:
            open("up", "w")
            hold()
    """
    line = f"srun curator-cluster run -- python {slurm.script(script)}"
    slurm.start("sbatch", "-N2", "--open-mode=append", "--wrap", line).exits(0)
    until((slurm.dir / "up").exists, "the first attempt")
    number = job_id(slurm)
    testbed("run", "scontrol", "requeue", number)
    until((slurm.job / f"logs/attempts/{number}.1.0/done.json").exists, "the second attempt")
    slurm.assert_clean()
    slurm.ended("succeeded", 0)
    assert (slurm.job / "logs/scheduler.log").read_text().count("Scheduler at:") == 2
    assert "interrupted" in (slurm.job / f"logs/attempts/{number}.0.0/done.json").read_text()


@pytest.mark.parametrize(("rank", "words"), [(1, "n2 (rank 1) never arrived"), (0, "n1 (rank 0) did not appear")])
def test_a_node_that_never_starts_is_named_at_the_deadline(slurm, rank, words):
    slurm.run("", "--start-timeout", 3, launcher=on_rank(rank, "exit 0")).exits(125)
    slurm.ended("failed", 125, words, "--start-timeout")


def test_a_late_node_is_waited_for_by_name_and_joins(slurm):
    job = slurm.run("print(len(Client().nthreads()))", launcher=on_rank(1, until_exists("release")))
    job.says("waiting for n2 (rank 1) to arrive")
    slurm.release()
    assert job.exits(0).stdout == "2\n"


@pytest.mark.parametrize("rank", [0, 1])
def test_an_interface_that_one_node_lacks_is_refused_with_those_that_exist(slurm, rank):
    job = slurm.run("", launcher=on_rank(rank, "export INTERFACE=mlx5")).exits(2)
    assert f"eth0 (10.77.0.{rank + 1}), ib0" in job.stderr
    slurm.ended("failed", 2, "INTERFACE='mlx5'", f"n{rank + 1}")


def test_nodes_with_different_versions_are_refused_with_a_table(slurm):
    old = environments.build("oldest")
    job = slurm.run("open('ran', 'w')", launcher=on_rank(1, f"PATH={old}:$PATH")).exits(125)
    rows = [line.split()[1:] for line in job.stderr.splitlines()]
    assert ["nodes", "Python", "dask", "distributed", "curator-cluster"] in rows
    assert [row[2] == "2025.2.0" for row in rows if row[:1] in (["n1"], ["n2"])] == [False, True]
    assert not (slurm.dir / "ran").exists()
    slurm.ended("failed", 125, "differ")


def test_a_job_directory_of_another_user_ends_every_node_at_once(slurm):
    (slurm.dir / "roots").mkdir(mode=0o755)
    slurm.run("", "--job-dir", "roots", launcher=TWO).exits(2).says("Permission denied")
    slurm.assert_clean()


@pytest.mark.waits
def test_holding_the_gil_for_a_minute_is_not_a_death(slurm):
    script = """
        def grip():
            import ctypes
            ctypes.PyDLL(None).sleep(60)
            return "let go"
        client = Client()
        tasks = [client.submit(grip, workers=[worker], pure=False) for worker in client.nthreads()]
        while not all(client.processing().values()):
            time.sleep(0.05)
        print(client.run_on_scheduler(grip), *client.gather(tasks))
    """
    job = slurm.run(script, launcher=TWO).exits(0).says("let go let go let go")
    assert "restarting" not in job.stderr
    slurm.ended("succeeded", 0)


@pytest.mark.parametrize(("interface", "code"), [("lo", 2), ("127.0.0.0/8", 2), ("lo,eth0", 0)])
def test_loopback_is_refused_as_the_interface_of_two_hosts(slurm, interface, code):
    job = slurm.start(*TWO, "curator-cluster", "run", "--interface", interface, "--", "true").exits(code)
    assert ("is the loopback interface of n" in job.stderr) == bool(code)
    assert "firewall" not in job.stderr


def test_a_scratch_folder_that_cannot_be_made_on_one_node_names_that_node(slurm, testbed):
    folder = f"/scratch/{slurm.dir.name}"
    testbed("on", "n2", "touch", folder)
    slurm.run("", "--scratch-dir", folder, launcher=[*TWO, "-w", "n1,n2"]).exits(2)
    slurm.ended("failed", 2, f"no scratch folder can be made in {folder} on n2 (rank 1)")


def test_a_job_that_slurm_suspends_goes_on_when_it_is_resumed(slurm, testbed):
    script = HOLDING + "    print('still', len(client.run(os.getpid)))"
    job = slurm.run(script, "--silence-timeout", 8, "--stall-timeout", 1, launcher=["srun", "-N2"]).says("holding")
    testbed("run", "scontrol", "suspend", slurm.job.name)
    until(lambda: {process.status() for process in slurm.guard_and_node()} == {"stopped"}, "the suspension")
    testbed("run", "sleep", 12)  # the fault itself: longer than every timeout of the job
    testbed("run", "scontrol", "resume", slurm.job.name)
    slurm.release()
    job.exits(0).says("still 2")
    slurm.ended("succeeded", 0)
