"""Faults on one node. Each must end by itself, truthfully, and leave nothing."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from curator_cluster.settings.variables import PLACEMENT
from support.faults import GRACEFUL
from support.harness import HOLDING, ROOT, require_programs, until

ONE = ("--workers", 1)  # starts in half the time, where the workers are not the point


@pytest.mark.parametrize(
    ("ending", "code", "words"), [("sys.exit(7)", 7, "code 7"), ("os.kill(os.getpid(), 9)", 137, "SIGKILL")]
)
def test_the_scripts_end_is_the_jobs(box, ending, code, words):
    job = box.run(f"Client().submit(abs, 1).result(); {ending}", *ONE).exits(code)
    assert words in job.stderr.splitlines()[-1]
    box.ended("failed", code, words)


@pytest.mark.parametrize(
    ("victim", "words"),
    [("scheduler", "the scheduler on"), ("pool", "the worker pool on"), ("agent", "the agent of")],
)
def test_a_killed_part_fails_the_job_and_is_named(box, victim, words):
    job = box.run(HOLDING).says("holding")
    parts = {"scheduler": box.scheduler(), "pool": box.titled("dask-pool")[0], "agent": box.guard_and_node()[1]}
    assert box.semaphores()
    parts[victim].kill()
    assert words in job.exits(125).stderr.splitlines()[-1]
    box.ended("failed", 125, words, "SIGKILL")


def test_the_check_for_leftovers_sees_a_jobs_processes_and_semaphores(box):
    """Or every test that ends with that check would pass on nothing."""
    job = box.run(HOLDING, "--workers", 2, launcher=["sh", "-c", 'exec "$@" 2>/dev/null', "sh"]).says("holding")
    titles = ("dask-scheduler", "dask-pool", "dask-forks", "dask-worker")
    assert [len(box.titled(title)) for title in titles] == [1, 1, 1, 2]
    assert len(box.guard_and_node()) == 2
    # glibc maps a semaphore under a temporary name, so only the inode tells which file it is.
    (pool,) = box.titled("dask-pool")
    mapped = [line.split() for line in Path(f"/proc/{pool.pid}/maps").read_text().splitlines()]
    held = {int(fields[4]) for fields in mapped if fields[5:] and fields[5].startswith("/dev/shm/sem.")}
    named = box.semaphores()
    assert {path.stat().st_ino for path in named} == held != set()
    box.release()
    job.exits(0)
    box.assert_clean()

    named[0].touch()
    try:
        with pytest.raises(AssertionError, match=named[0].name):
            box.assert_clean()
    finally:
        named[0].unlink()


def test_killing_the_entrypoints_whole_group_leaves_nothing(box):
    job = box.run(HOLDING).says("holding")
    assert box.semaphores()
    os.killpg(job.popen.pid, signal.SIGKILL)
    box.assert_clean()
    box.ended("failed", 125, "entrypoint", "killed")


def test_detached_children_are_swept_but_a_strangers_are_not(box):
    script = box.script("""
        def detach():
            subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 999 &"], start_new_session=True).wait()
        detach()
        Client().submit(detach).result()
    """)
    box.start("bash", "-c", f"sleep 888 & exec curator-cluster run -- python {script}").exits(0)
    assert [process.cmdline() for process in box.processes()] == [["sleep", "888"]]


def test_workers_that_are_killed_once_restart(box):
    script = """
        client = Client()
        before = set(client.run(os.getpid).values())
        for pid in before:
            os.kill(pid, 9)
        def pids(dask_scheduler):
            return {worker.pid for worker in dask_scheduler.workers.values()}
        while len(set(client.run_on_scheduler(pids)) - before) < 2:
            time.sleep(0.05)
        print("sum", sum(client.gather(client.map(abs, range(10)))))
    """
    job = box.run(script, "--workers", 2).exits(0).says("sum 45")
    assert job.stderr.count("was killed by SIGKILL") == job.stderr.count("is restarting") == 2
    box.ended("succeeded", 0)


@pytest.mark.parametrize(("code", "words"), [(0, "code 0."), (1, "code 1, after workers had passed their memory")])
def test_a_worker_killed_for_memory_is_reported_with_its_limit(box, code, words):
    script = f"""
        def greedy():
            hog = bytearray(os.urandom(1024)) * 500_000
            time.sleep(600)
        future = Client().submit(greedy)
        hold()
        sys.exit({code})
    """
    job = box.run(script, "--workers", 1, "--memory-limit", "400MiB").says("passed its memory limit of 400 MiB")
    box.release()
    job.exits(code)
    box.ended("failed" if code else "succeeded", code, words)


def test_a_worker_that_will_not_close_leaves_the_verdict_as_the_last_word(box):
    script = """
        os.kill(*Client().run(os.getpid).values(), signal.SIGSTOP)
        sys.exit(3)
    """
    *_, before, last = box.run(script, "--workers", 1).exits(3).stderr.splitlines()
    assert "is ready after" in before
    assert "failed (exit code 3)" in last
    box.ended("failed", 3)


@pytest.mark.parametrize(
    ("body", "words"),
    [("os._exit(3)", "exited with code 3"), ("raise OSError('no licence')", "no licence")],
    ids=["exits", "raises"],
)
@pytest.mark.parametrize("when", ["at first", "later"])
def test_a_worker_that_crashes_at_every_start_fails_the_job(box, when, body, words):
    box.write("crash.py", f"import os\ndef dask_setup(worker):\n    if os.path.exists('broken'): {body}")
    if when == "at first":
        box.write("broken", "")
    script = """
        pids = Client().run(os.getpid).values()
        open("broken", "w")
        os.kill(*pids, 9)
        hold()
    """
    job = box.run(script, "--workers", 1, "--preload", "crash.py").exits(125)
    assert words in job.stderr
    box.ended("failed", 125, "worker")


def test_a_preload_that_does_not_exist_is_named(box):
    box.run("", "--preload", "no_such_module").exits(125)
    box.ended("failed", 125, "no_such_module")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("client.retire_workers(list(client.nthreads()))", "gone"),
        ("client.run(lambda: setattr(sys, 'hog', bytearray(os.urandom(1024)) * 700_000))", "paused"),
    ],
    ids=["gone", "paused"],
)
def test_workers_gone_or_paused_for_good_fail_the_job(box, fault, words):
    script = f"""
        client = Client()
        {fault}
        while True:
            client.submit(abs, 1, pure=False).result()
    """
    environ = {"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": 0.4}
    box.run(script, "--workers", 1, "--memory-limit", "1500MB", "--stall-timeout", 2, env=environ).exits(125)
    box.ended("failed", 125, words, "--stall-timeout")


def test_a_frozen_scheduler_fails_the_job_in_the_end(box):
    job = box.run(HOLDING, "--stall-timeout", 1, *ONE).says("holding")
    box.scheduler().suspend()
    job.exits(125)
    box.ended("failed", 125, "scheduler has not answered")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_keeps_its_cluster_to_save_its_work(box, number):
    script = box.script(GRACEFUL)
    job = box.cli("run", *ONE, "--grace-period", 100, "--command", f"python {script}; echo next").says("holding")
    os.killpg(job.popen.pid, number)
    job.exits(128 + number).says(f"saved {number:d} 42")
    box.ended("interrupted", 128 + number, number.name)


@pytest.mark.parametrize("command", ["python {}; echo next", "bash -c 'python {}; true'; exit $?"])
def test_a_command_whose_shell_dies_before_the_node_hears_the_signal_keeps_its_grace(box, command):
    """Slurm signals one process after another, and the entrypoint may be the last."""
    script = box.script(
        """
        client, shell = Client(), os.getppid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.kill(shell, signal.SIGTERM)
        while os.getppid() == shell:
            time.sleep(0.01)
        for number in range(50):
            client.submit(abs, number).result()
        print("the shell is gone", flush=True)
        hold()
        print("saved", client.submit(sum, [20, 22]).result(), flush=True)
        """
    )
    job = box.cli("run", *ONE, "--grace-period", 100, "--command", command.format(script)).says("the shell is gone")
    job.popen.send_signal(signal.SIGTERM)
    until(lambda: box.state()["phase"] == "stopping", "the node to hear the signal")
    box.release()
    job.exits(143).says("saved 42")
    box.ended("interrupted", 143, "SIGTERM")


@pytest.mark.parametrize(("grace", "again"), [("1h", signal.SIGINT), ("1", signal.SIGTERM)])
def test_a_stubborn_command_ends_at_a_second_ctrl_c_or_after_the_grace(box, grace, again):
    stubborn = "trap 'echo not leaving' INT TERM; echo holding; while :; do sleep 0.2; done"
    job = box.cli("run", *ONE, "--grace-period", grace, "--", "bash", "-c", stubborn).says("holding")
    job.popen.send_signal(signal.SIGINT)
    job.says("not leaving").popen.send_signal(again)
    job.exits(130)
    box.ended("interrupted", 130)


def test_a_marker_made_by_hand_interrupts_the_command(box):
    job = box.run(HOLDING, *ONE).says("holding")
    (box.job / "logs/done.txt").touch()
    job.exits(143)
    box.ended("interrupted", 143, "by hand")


@pytest.mark.parametrize("content", ["", '{"address": "tcp://127.0.0.1:1", "att', '{"format": 1, "attempt": "old"}'])
def test_stale_and_half_written_files_mislead_nobody(box, content):
    for name in ("scheduler.json", "done.txt"):
        box.write(f"job/logs/{name}", content)
    box.write("job/logs/scheduler.log", "an earlier attempt\n")
    script = """
        assert not os.path.exists(os.environ["DONE_MARKER"])
        assert json.load(open(os.environ["SCHEDULER_FILE"]))["address"] == os.environ["SCHEDULER_ADDRESS"]
    """
    box.run(script, "--job-dir", "job", *ONE).exits(0)
    assert (box.dir / "job/logs/scheduler.log").read_text().startswith("an earlier attempt\n")
    box.ended("succeeded", 0, job=box.dir / "job")


def test_an_unusable_job_directory_is_a_clear_error(box):
    box.write("file", "")
    job = box.run("", "--job-dir", "file/job").exits(2)
    assert f"cannot write to {box.dir}/file/job/logs" in job.stderr
    assert "Traceback" not in job.stderr
    box.assert_clean()


@pytest.mark.parametrize("code", [0, 7])
def test_a_full_disk_hides_nothing(box, tmpfs, code):
    tmpfs("small", "1m")
    script = f"subprocess.run('cat /dev/zero > small/filler', shell=True); hold(); sys.exit({code})"
    job = box.run(script, "--job-dir", "small", *ONE).says("No space left on device): logs may be cut short")
    box.release()
    job.exits(code)
    box.ended("failed" if code else "succeeded", code, job=box.dir / "small")
    box.run("", "--job-dir", "small/second").exits(2).says("No space left on device")


@pytest.mark.parametrize(("code", "reported"), [(0, 125), (7, 7)])
def test_a_marker_that_cannot_be_written_spoils_a_success_only(box, code, reported):
    command = f"rm -r m; touch m; exit {code}"
    job = box.cli("run", *ONE, "--", "sh", "-c", command, env={"DONE_MARKER": "m/done"}).exits(reported)
    assert "cannot write the done marker" in job.stderr
    assert box.cli("status", "--json").json()["exit_code"] == reported


def test_two_jobs_on_one_node_do_not_meet(box):
    first, second = box.run(HOLDING), box.run(HOLDING + "    print('still', client.submit(abs, -5).result())")
    first.says("holding"), second.says("holding")
    first.popen.terminate()
    first.exits(143)
    box.release()
    second.exits(0).says("still 5")
    assert sorted(box.marker(job)["state"] for job in (box.dir / "curator-jobs").iterdir()) == [
        "interrupted",
        "succeeded",
    ]
    box.assert_clean()


def test_few_open_files_a_long_tmpdir_and_closed_input_work(box):
    long = box.tmp / ("t" * (120 - len(str(box.tmp)) - 1))
    long.mkdir()
    script = box.script("client = Client(); print(len(client.nthreads()), client.submit(abs, -1).result())")
    line = f"ulimit -Sn 64; exec curator-cluster run --workers 12 -- python {script} <&-"
    assert box.start("bash", "-c", line, env={"TMPDIR": long}).exits(0).stdout == "12 1\n"
    box.ended("succeeded", 0)


def test_a_script_that_made_its_own_cluster_gets_a_warning(box):
    script = """
        from distributed import LocalCluster
        with LocalCluster(processes=False, dashboard_address=None) as own, Client(own) as client:
            client.submit(abs, 1).result()
    """
    box.run(script, *ONE).exits(0).says("the scheduler never ran a task, so the script probably made its own cluster")


def test_a_reader_that_goes_away_does_not_change_the_verdict(box):
    box.start("bash", "-c", "curator-cluster run -- true 2>&1 | true; exit ${PIPESTATUS[0]}").exits(0)
    box.ended("succeeded", 0)


def test_a_hidden_no_such_file_cache_does_not_hold_up_a_node(box):
    """As on NFS: a name that was once missing stays missing until its directory is listed."""
    require_programs("gcc")
    library = box.dir / "cache.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/fakes/negative_cache.c", "-ldl"], check=True
    )
    probe = """
        path = os.environ["CACHED_UNDER"] + "/probe"
        assert not os.path.exists(path)
        subprocess.run(["touch", path], env={})
        assert not os.path.exists(path)
        os.listdir(os.environ["CACHED_UNDER"])
        assert os.path.exists(path)
    """
    cached = {"LD_PRELOAD": library, "CACHED_UNDER": box.dir}
    box.start("python", box.script(probe), env=cached).exits(0)

    def node(rank):
        return {
            "CURATOR_CLUSTER_PLACEMENT": json.dumps(
                {"platform": "local", "job_id": "j", "attempt": "a", "rank": rank, "size": 2}
            )
        }

    early = box.run("", "--workers", 1, env={**cached, **node(1)})
    until(lambda: box.titled("dask-pool"), "the early node, which has looked for rank 0 by now")
    assert box.run("print(len(Client().nthreads()))", "--workers", 1, env=node(0)).exits(0).stdout == "2\n"
    early.exits(0)


def test_a_script_may_retire_all_workers_and_go_on(box):
    script = """
        client = Client()
        client.submit(abs, 1).result()
        client.retire_workers(list(client.nthreads()))
        time.sleep(4)  # its own work, which outlasts --stall-timeout
    """
    box.run(script, "--workers", 1, "--stall-timeout", 1).exits(0)


def test_the_last_of_many_events_are_kept_and_all_are_counted(box):
    """A warm import stands in for hours of crashes: it runs in a process that has the agent's socket."""
    flood = """
        import os
        for number in range(250):
            os.write(3, b'{"op": "note", "kind": "memory_kill", "text": "kill %d"}\\n' % number)
    """
    box.write("flood.py", flood)
    box.run("sys.exit(1)", "--workers", 1, "--warm-imports", "flood").exits(1).says("memory limit 250 times")
    seen = box.cli("status", "--json").json()
    assert (len(seen["events"]), seen["events"][-1], seen["event_counts"]["memory_kill"]) == (200, "kill 249", 250)
    box.cli("status").exits(0).says("in all: 250 memory kills")


@pytest.mark.parametrize("mode", ["dask", "per-node", pytest.param("notebook", marks=pytest.mark.extras)])
def test_the_loop_that_answers_pings_touches_no_shared_file(box, mode):
    """All but scratch, /proc and /dev counts as shared, the Python installation included."""
    require_programs("strace")
    (box.dir / "work").mkdir()
    flags = ["--workers", 1, "--workdir", "work", "--setup", "true", "--secret-file", box.write("secret", "x" * 40)]
    flags += ["--idle-timeout", 1] if mode == "notebook" else ["--mode", mode, "--command", "sleep 3; exit 3"]
    nodes = []
    for rank in (0, 1):
        place = {"platform": "local", "job_id": "j", "attempt": "a", "rank": rank, "size": 2}
        strace = ["strace", "-ff", "--seccomp-bpf", "-o", f"calls-{rank}", "-e", "trace=%file,epoll_create1,setsid"]
        nodes.append(box.start(*strace, "curator-cluster", "run", *flags, env={PLACEMENT: json.dumps(place)}))
    assert [node.code for node in nodes] == [0 if mode == "notebook" else 3, 0]
    for rank in (0, 1):
        traces = [path.read_text() for path in box.dir.glob(f"calls-{rank}.*")]
        (agent,) = [trace for trace in traces if trace.startswith("setsid") and "execve" not in trace]
        on_loop = re.findall(r'^\w+\((?:AT_FDCWD, )?"([^"]+)"', agent.partition("epoll_create1")[2], re.MULTILINE)
        assert [path for path in on_loop if not path.startswith(("/proc", "/dev", "/sys", str(box.tmp)))] == []


@pytest.mark.parametrize("when", ["at the start", "in cc.stage"])
def test_a_scheduler_that_is_closed_while_a_preload_runs_ends_the_job(box, when):
    box.write("slow.py", "import time\ndef dask_setup(worker):\n    open('in preload', 'w')\n    time.sleep(999)")
    closing = """
        import asyncio, os
        def dask_setup(scheduler):
            async def close():
                while not os.path.exists("in preload"):
                    await asyncio.sleep(0.05)
                await scheduler.close()
            scheduler.closing = asyncio.ensure_future(close())
    """
    environ = {"DASK_DISTRIBUTED__SCHEDULER__PRELOAD": repr([str(box.write("closing.py", closing))])}
    script = (
        "import curator_cluster as cc\nclient = Client()\ntry: cc.stage('slow', preload='slow.py')\nfinally: hold()"
    )
    flags = ["--preload", "slow.py"] if when == "at the start" else []
    box.run(script, "--workers", 1, *flags, env=environ).exits(125)
    box.ended("failed", 125, "the scheduler was closed while workers were starting")


LATE_WRITE = """
import os
from curator_cluster.node.scratch import Scratch
remove = Scratch.remove
def remove_and_write_once_more(self):
    remove(self)
    if not os.path.exists("written"):
        self.spill.mkdir(), open("written", "w").close()
Scratch.remove = remove_and_write_once_more
"""


def test_what_the_agent_writes_to_scratch_at_its_last_moment_is_removed_too(box):
    box.write("late/sitecustomize.py", LATE_WRITE)
    box.run("pass", "--workers", 1, env={"PYTHONPATH": box.dir / "late"}).exits(0)
    assert (box.dir / "written").exists()
    box.ended("succeeded", 0)
