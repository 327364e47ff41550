"""A job file's stages, and `map_shards` inside jobs: on this machine and on real Slurm."""

import collections
import json
import re
import signal
import textwrap
import time

import pandas as pd
import pytest
from harness import LONG_PATIENCE, PATIENCE, kill_at_once, until, until_exists
from test_stage import POOLS, on_fake_gpus

import curator_cluster as cc
from curator_cluster.node import time_warning


def states(sandbox, job=None):
    return {one["name"]: one["state"] for one in sandbox.cli("status", *[job] * bool(job), "--json").json()["stages"]}


def logged(sandbox, name="log"):
    return (sandbox.dir / name).read_text().split() if (sandbox.dir / name).exists() else []


def step(name, then="", **keys):
    return {"name": name, "run": f"echo {name} >> log; {then}", **keys}


HOLD = until_exists("release")

# On this machine


def test_stages_run_in_order_each_with_its_own_keys_and_nothing_of_the_one_before(box):
    box.script(
        """
        import psutil
        from distributed import WorkerPlugin
        client = Client()
        def seen(dask_worker):
            return dask_worker.state.nthreads, os.environ["WHO"], os.environ["BOTH"], "leak" in dask_worker.plugins
        agent = next(one for one in psutil.Process().parents() if "curator_cluster" in one.cmdline())
        sleepers = [one.cmdline()[1] for one in agent.children(recursive=True) if one.name() == "sleep"]
        print("seen", os.environ["CURATOR_CLUSTER_STAGE"], *client.run(seen).values(), sleepers, client.list_datasets())
        client.register_plugin(WorkerPlugin(), name="leak")
        (left := client.submit(abs, -1)).result()
        client.publish_dataset(left=left)
        subprocess.Popen(["sleep", "222"], start_new_session=True)
        """,
        "show.py",
    )
    file = box.job_file(
        setup="echo setup >> log; sleep 111 >/dev/null 2>&1 &",
        envs={"WHO": "file", "BOTH": "it's $HOME"},
        cluster={"workers": 1, "threads": 2},
        stages=[
            {"name": "one", "run": "python show.py"},
            {"name": "Two's $name", "run": "python show.py", "envs": {"WHO": "two"}, "cluster": {"Workers": 2}},
            step("ranks", "echo $RANK/$WORLD_SIZE >> log", cluster={"mode": "per-node"}, setup="echo own >> log"),
            {"name": "four", "run": "python show.py", "cluster": {"threads": None}},
        ],
    )
    job = box.cli("submit", file, "--wait").exits(0)
    both = '"it\'s $HOME"'
    assert re.findall("^seen (.*)", job.stdout, re.MULTILINE) == [
        f"one (2, 'file', {both}, False) ['111'] ()",
        f"Two's $name (2, 'two', {both}, False) (2, 'two', {both}, False) ['111'] ()",
        f"four (1, 'file', {both}, False) ['111'] ()",
    ]
    assert logged(box) == ["setup", "own", "ranks", "0/1"]
    assert "stage ranks (3 of 4) begins" in job.stdout
    assert not re.search("warning|Traceback|ERROR", job.stdout + box.logs())
    assert re.search(r"ranks +\S+ s +1 rank +succeeded", box.cli("status").exits(0).stdout)
    report = box.cli("report", "--json").json()
    assert [one["workers"] for one in report["stages"]] == ["1 CPU worker", "2 CPU workers", "1 rank", "1 CPU worker"]
    assert sum(one["node_seconds"] for one in report["stages"]) == pytest.approx(report["node_seconds"], abs=0.1)
    assert {kind["name"]: kind["runs"] for kind in report["kinds"]} == {"abs": 3}
    assert "Two&#39;s $name" in (box.dir / box.cli("report").exits(0).stdout.strip()).read_text()
    box.ended("succeeded", 0, "four")


@pytest.mark.parametrize("cluster", [{}, {"cluster": {"workers": 1}}], ids=["per-node", "dask"])
def test_the_first_failure_gives_the_job_its_code_and_from_goes_on_there(box, cluster):
    file = box.job_file(stages=[step("a"), step("b", "[ -e fixed ] || exit 7"), step("c")], **cluster)
    box.cli("submit", file, "--wait").exits(7)
    assert (logged(box), states(box)) == (["a", "b"], {"a": "succeeded", "b": "failed", "c": "not run"})
    assert box.marker()["stage"] == "b"
    box.ended("failed", 7, "stage b: ")
    (box.dir / "fixed").touch()
    assert "stage b (2 of 3) begins" in box.cli("submit", file, "--wait", "--from", "B").exits(0).stdout
    assert (logged(box), states(box)) == (list("abbc"), {"a": "skipped", "b": "succeeded", "c": "succeeded"})


def test_status_shows_the_stage_and_stop_starts_no_other(box, monkeypatch):
    monkeypatch.chdir(box.dir)
    monkeypatch.setenv("TEST_TAG", box.environ["TEST_TAG"])
    stages = [step("left-out"), step("a"), step("b", f"trap 'exit 0' TERM; {HOLD}"), step("c")]
    job = cc.submit({"stages": stages}, from_stage="a")
    until(lambda: "b" in logged(box) and job.status().state == "running")
    assert [stage.state for stage in job.status().stages] == ["skipped", "succeeded", "running", "waiting"]
    assert not (job.directory / "logs/done.txt").exists()
    assert [stage.state for stage in job.stop().stages] == ["skipped", "succeeded", "interrupted", "not run"]
    assert logged(box) == ["a", "b"]


def test_a_last_stage_that_cannot_run_here_is_found_before_the_first_starts(box):
    file = box.job_file(stages=[step("a"), step("b", cluster={"device": "gpu"})])
    assert re.search(r"FAIL +stage b +device=gpu", box.cli("doctor", file).exits(2).stdout)
    box.cli("submit", file, "--wait").exits(2)
    assert (logged(box), states(box)) == ([], {"a": "not run", "b": "failed"})
    box.ended("failed", 2, "stage b: device=gpu")


def test_stages_go_from_cpu_workers_to_gpu_workers_and_to_another_pool(box):
    on_fake_gpus(box)
    box.script(POOLS + "print('pools', sorted(Client().run(pools).values()))", "show.py")
    shapes = [
        {"device": "cpu", "workers": 1},
        *({"rmm_pool_size": size, "preload": "host_rmm"} for size in ("90%", "80%")),
    ]
    stages = [{"name": f"s{index}", "run": "python show.py", "cluster": shape} for index, shape in enumerate(shapes)]
    said = box.cli("submit", box.job_file(stages=stages), "--wait").exits(0).stdout
    assert re.findall("^pools (.*)", said, re.MULTILINE) == ["['cpu']", "[900, 1800]", "[800, 1600]"]


@pytest.mark.extras
def test_the_example_runs_as_one_script_and_again_does_nothing(box):
    box.copy("examples")
    words = ["run", "--workers", 2, "--", "python", "examples/pipeline.py", "--work", "work", "--shards", 4]
    first, again = (box.cli(*words).exits(0) for _ in range(2))
    assert "150 near-duplicates dropped, and 1450 documents kept" in first.stdout
    assert "1450 documents, with 1 loads of the model" in first.stdout
    assert (again.stdout, again.stderr.count("4 of 4 shards already done")) == (first.stdout, 3)
    assert "warning" not in first.stderr + again.stderr
    assert len(pd.read_parquet(box.dir / "work/scored")) == 1450


SHARDS = """
    import curator_cluster as cc
    def clean(source, target):
        with open("starts", "a") as log:
            log.write(source.stem + "\\n")
        {body}
        target.write_text("whole")
        return {{"kept": 1}}
    pathlib.Path("in").mkdir(exist_ok=True)
    for index in range(60):
        if not (path := pathlib.Path(f"in/{{index:02}}.txt")).exists():
            path.touch()
    cc.map_shards(clean, "in", "out", {options})
    {after}
"""


def shards(body, options="", after=""):
    return SHARDS.format(body=textwrap.indent(body, " " * 8).strip(), options=options, after=after)


def test_status_and_the_progress_line_count_shards(box):
    body = "assert source.stem != '03', 'no header'\nif source.stem >= '28': hold()"
    job = box.run(shards(body, "retries=0, max_failed=1"), "--workers", 2, "--progress", 1).says(
        "progress: clean 27 of 60, 1 failed;"
    )
    shown = box.cli("status").exits(0).stdout
    assert "clean counted: kept 27" in shown
    assert re.search(
        r"clean +27 of 60, 1 failed +\S+/out\nshard \S+/in/03.txt failed: AssertionError: no header", shown
    )
    assert re.search(
        r"clean failed with AssertionError\n +\S+/03.txt: no header", box.cli("tasks", "--errors").exits(0).stdout
    )
    running = sorted([f"{box.dir}/in/{name}.txt"] for name in logged(box, "starts") if name >= "28")
    assert sorted(task["inputs"] for task in box.cli("tasks", "--json").json()) == running
    box.release(), job.exits(0)
    report = box.cli("report", "--json").json()
    assert sorted(task["inputs"] for task in report["slowest"][:2]) == running
    (call,) = report["shards"]
    assert (call["done"], call["failed"], call["state"], call["counters"]) == (59, 1, "finished", {"kept": 59})
    assert re.search(r"clean +kept +59", box.cli("report", "--text").exits(0).stdout)
    assert re.search(r"succeeded +1 shard set aside: \S+/in/03.txt", box.cli("list").exits(0).stdout)
    (made_by,) = box.cli("shards", "out", "--json").json()["jobs"]
    assert (made_by["job_id"], made_by["job_dir"], made_by["shards"]) == (report["job_id"], str(box.job), 59)
    box.ended("succeeded", 0, "; 1 shard set aside: ", "/in/03.txt")


def test_a_call_whose_script_was_killed_is_not_shown_as_running(box):
    box.cli("run", "--workers", 1).says("to end the job")
    script = box.cli("exec", "--", "python", box.script(shards("hold()")))
    until(lambda: logged(box, "starts"))
    script.popen.kill()
    until(lambda: [call["state"] for call in box.cli("status", "--json").json()["shards"]] == ["abandoned"])
    box.release(), box.cli("stop").exits(0)


@pytest.mark.parametrize("fault", ["1 / 0", "os.kill(os.getpid(), 9)", "time.sleep(999)"])
def test_the_verdict_names_the_shard_that_failed(box, fault):
    job = box.run(shards(f"if source.stem == '07': {fault}", "retries=1, timeout=1"), "--workers", 2).exits(1)
    assert logged(box, "starts").count("07") == 2
    assert ("SIGKILL" in job.stderr) == ("kill" in fault)
    assert set(re.findall(r"in/(\d+).txt", job.stderr)) == {"07"}
    box.ended("failed", 1, "1 failed: ", "in/07.txt (")


@pytest.mark.parametrize(
    ("body", "after", "code", "is_requeued"),
    [
        ("if source.stem >= '10': hold()", "", 75, True),
        ("hold(); 1 / 0", "", 1, False),  # past max_failed
        (
            "if source.stem >= '10': hold(); os.kill(int(open('pid').read()), 9)",
            "",
            137,
            False,
        ),
        ("if source.stem == '59': hold()", "1 / 0", 1, False),
        ("if source.stem == '59': hold()", "cc.map_shards(clean, 'out', 'next')", 75, True),
        ("if source.stem == '59': hold()", "", 0, False),
        ("hold('never')", "", 143, False),
        ("if source.stem >= '10': hold('never')", "", 143, True),
    ],
    ids=["drains", "fails", "is killed", "crashes later", "next call", "finishes", "finishes nothing", "is cut off"],
)
def test_which_endings_after_the_warning_earn_a_requeue(box, body, after, code, is_requeued):
    script = box.script("    open('pid', 'w').write(str(os.getpid()))" + shards(body, "retries=0", after))
    line = 'curator-cluster run --workers 1 --deadline $(($(date +%s) + 44)) --warn-before 24 -- python "$0"'
    job = box.start("bash", "-c", line, script).says("so no more shards start")
    box.release(), job.exits(code)
    assert box.marker()["out_of_time"] == is_requeued
    assert ("finished no shard, so it is not requeued" in job.stderr) == (body == "hold('never')")
    assert not (box.dir / "next/00.txt").exists()


COMMANDS = {
    "python": ["--", "python", "p.py"],
    "a shell script": ["--", "bash", "run.sh"],
    "several lines": ["--command", "python p.py\ntouch next-line"],
    "a pipe in sh": ["--command", "sh -c 'python p.py | tee log; touch next-line'; touch next-line"],
}


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=["the warning", "preemption"])
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_whatever_is_around_the_script_the_running_shards_finish_and_no_further_line_runs(box, command, number):
    box.script(shards("if source.stem >= '10': hold()", "retries=0"), "p.py")
    box.write("run.sh", "python p.py\ntouch next-line")
    job = box.cli("run", "--workers", 2, "--grace-period", PATIENCE, *command)
    until(lambda: len(logged(box, "starts")) == 12, lambda: job.output)
    job.popen.send_signal(number)
    job.says("so no more shards start")
    box.release(), job.exits(75 if number == signal.SIGUSR1 else 143)
    assert (len(list(box.dir.glob("out/*.txt"))), len(logged(box, "starts"))) == (12, 12)
    assert (box.marker()["out_of_time"], (box.dir / "next-line").exists()) == (number == signal.SIGUSR1, False)
    assert not re.search("Traceback|set aside|in/\\d", job.stderr)
    box.ended("interrupted", job.code)


@pytest.mark.parametrize(
    "program", ["sleep 999", "python -c 'import signal as s; s.signal(10, lambda *_: exit(3)); s.pause()'"]
)
def test_a_line_after_a_program_that_the_warning_has_ended_makes_no_success(box, program):
    job = box.cli("run", "--mode", "per-node", "--command", f"{program}\necho finished")
    (process,) = until(lambda: [one for one in box.processes() if one.words[0] == program.split()[0]])
    until(lambda: program.startswith("sleep") or time_warning._listens(process, signal.SIGUSR1))
    job.popen.send_signal(signal.SIGUSR1)
    assert "finished" not in job.exits(138 if program.startswith("sleep") else 3).stdout


def test_nor_does_it_if_the_warning_has_yet_to_reach_the_shell(box):
    job = box.cli("run", "--mode", "per-node", "--command", "false\necho first\nsh -c 'kill -USR1 $$'\necho finished")
    assert job.exits(138).stdout.split() == ["first"]


def test_a_program_that_the_function_runs_and_a_signal_to_the_job_ends_is_tried_again(box):
    program = "subprocess.run('touch once; kill -USR1 $$', shell=True, check=True)"
    body = f"if source.stem == '07' and not os.path.exists('once'): {program}"
    box.run(shards(body, "retries=0"), "--workers", 1).exits(0)
    assert logged(box, "starts").count("07") == 2


def test_shards_that_cannot_fit_the_time_limit_leave_the_time_to_those_that_can(box):
    """First by their size. The one that is slow for another reason goes last once it has been cut off."""
    body = "hold('never') if source.stat().st_size > 10**6 or source.stem == '30' else time.sleep(0.01)"
    script = box.script(shards(body))
    box.write("in/huge.txt", b"x" * 10**7)
    for done in (30, 59):
        job = box.cli("run", "--workers", 1, "--deadline", int(time.time()) + 3600, "--", "python", script)
        until(lambda: {"30", "huge"} & set(logged(box, "starts")), lambda job=job: job.output)
        job.popen.send_signal(signal.SIGUSR1)
        job.says("so no more shards start").popen.terminate()
        job.exits(143)
        assert box.cli("shards", "out", "--json").json()["done"] == done
        (box.dir / "starts").unlink()


def test_a_job_files_secret_is_no_part_of_the_function(box):
    box.script(shards("os.environ['HARMLESS']"), "p.py")
    file = box.job_file(run="python p.py", cluster={"workers": 1}, secrets={"HARMLESS": None})
    for value in ("first", "second"):
        box.cli("submit", file, "--wait", env={"HARMLESS": value}).exits(0)
        (box.dir / "in/00.txt").touch()  # which the workers then compare, for a script that makes no Client
    assert len(logged(box, "starts")) == 60
    assert not any("first" in path.read_text() for path in box.dir.glob("out/.shards/records/*"))


# On Slurm


def queue_of(testbed):
    return testbed("run", "squeue", "--noheader", "--sort=i", "--format=%T:%b").split()


CPU_THEN_GPU = [
    step("filter", HOLD),
    step("more", cluster={"threads": 2}),
    step("dedup", "echo $SLURM_JOB_NUM_NODES:$CUDA_VISIBLE_DEVICES >> log", num_nodes=2, slurm={"gpus": 2}),
    step("write", "echo $SLURM_JOB_NUM_NODES:$CUDA_VISIBLE_DEVICES >> log"),
]


def test_a_stage_on_other_machines_gets_its_own_allocation_and_it_stays_one_job(slurm, testbed):
    stages = [*CPU_THEN_GPU[:3], step("write", until_exists("last"))]
    file = slurm.job_file(cluster={"workers": 1, "device": "cpu"}, slurm={"cpus": 1}, stages=stages)
    assert slurm.cli("submit", file, "--dry-run").exits(0).stdout.count("#!/bin/bash") == 3
    assert re.search(
        r"(?s)stage filter, more: .*stage dedup: .*stage write: ", slurm.cli("doctor", file).exits(0).stdout
    )
    assert queue_of(testbed) == []

    ids = [one["job_id"] for one in slurm.cli("submit", file, "--json").json()["stages"]]
    job = slurm.job
    assert (ids[0], len(set(ids))) == (ids[1], 3)
    after = slurm.cli("submit", slurm.write("next.yaml", "run: echo after >> log\nslurm: {cpus: 1}"), "--after", job)
    after.exits(0)
    until(lambda: logged(slurm) and states(slurm, job)["filter"] == "running")
    assert [re.sub("gres[:/]", "", one) for one in queue_of(testbed)[:2]] == ["RUNNING:N/A", "PENDING:gpu:2"]
    assert list(states(slurm, ids[2]).values()) == ["running", "waiting", "waiting", "waiting"]

    slurm.release()
    until(lambda: "write" in logged(slurm) and states(slurm, job)["write"] == "running")
    assert not (job / "logs/done.txt").exists()
    (slurm.dir / "last").touch()
    slurm.cli("wait", job, after.stdout.strip()).exits(0)
    assert logged(slurm) == ["filter", "more", "dedup", "2:0,1", "write", "after"]
    assert slurm.cli("logs", job, "--role", "output").exits(0).stdout.count(") begins") == 4
    report = slurm.cli("report", job, "--json").json()
    assert [bool(one["gpu_seconds"]) for one in report["stages"]] == [False, False, True, False]
    assert report["gpu_seconds"] == pytest.approx(4 * report["stages"][2]["duration"], abs=0.1)
    assert [one["job_id"] for one in slurm.cli("list", "--json").json()][1:] == ids[:1]
    slurm.ended("succeeded", 0, job=job)


@pytest.mark.parametrize(
    ("ending", "code", "shown"),
    [
        ("fail", 7, ["succeeded", "failed", "not run", "not run"]),
        ("stop", 143, ["interrupted", "not run", "not run", "not run"]),
        ("scancel 0", 143, ["interrupted", "not run", "not run", "not run"]),
        ("scancel 2", 143, ["succeeded", "succeeded", "interrupted", "not run"]),
    ],
)
def test_a_failure_or_a_stop_leaves_nothing_queued(slurm, testbed, ending, code, shown):
    stages = [CPU_THEN_GPU[0], step("more", f"exit {7 * (ending == 'fail')}"), *CPU_THEN_GPU[2:]]
    stages[1]["cluster"] = {"mode": "per-node"}
    sent = slurm.cli("submit", slurm.job_file(slurm={"cpus": 1}, stages=stages), "--json").json()
    until(lambda: logged(slurm))
    if ending.startswith("scancel"):
        testbed("run", "scancel", sent["stages"][int(ending[-1])]["job_id"])
    if ending == "stop":
        slurm.cli("stop").exits(0)
        assert queue_of(testbed) == []
    elif ending != "scancel 0":
        slurm.release()
    said = slurm.cli("wait").exits(code).stderr
    assert (queue_of(testbed), list(states(slurm).values()), "dedup" in logged(slurm)) == ([], shown, False)
    assert f"stage {stages[shown.count('succeeded')]['name']}: " in said
    slurm.assert_clean()


def test_a_later_stage_that_slurm_refuses_takes_the_earlier_ones_back(slurm, testbed):
    file = slurm.job_file(stages=[step("a", HOLD), step("b", slurm={"partition": "none-such"})])
    assert "stage b: Slurm would refuse" in slurm.cli("doctor", file).exits(2).stdout
    assert "stage b: Slurm refused" in slurm.cli("submit", file).exits(2).stderr
    until(lambda: not queue_of(testbed), "an empty queue")
    assert slurm.cli("status", "--json").json()["exit_code"] == 2


def test_a_job_that_is_stopped_in_the_queue_leaves_nothing_there(slurm, testbed):
    stages = [step("a", slurm={"options": {"hold": True}}), step("b"), step("c", num_nodes=2)]
    slurm.cli("submit", slurm.job_file(stages=stages)).exits(0).says(", then ")
    assert list(states(slurm).values()) == ["queued", "waiting", "waiting"]
    slurm.cli("stop").exits(0)
    assert (queue_of(testbed), list(states(slurm).values())) == ([], ["interrupted", "not run", "not run"])


def test_a_submitter_that_is_killed_between_two_allocations_leaves_a_job_that_says_so(slurm):
    once = '[ -e sent ] && kill -9 $PPID && exit; touch sent; exec "$(PATH=${PATH#*:} command -v sbatch)" "$@"'
    slurm.write("bin/sbatch", f"#!/bin/sh\n{once}").chmod(0o755)
    file = slurm.job_file(slurm={}, stages=[step("a"), step("b", num_nodes=2)])
    assert slurm.start("sh", "-c", 'PATH=$PWD/bin:$PATH curator-cluster submit "$0"', file).code == 137
    assert "stage b: its submitter ended before it was sent" in slurm.cli("wait").exits(125).stderr
    assert (logged(slurm), states(slurm)) == (["a"], {"a": "succeeded", "b": "failed"})


def test_after_a_requeue_finished_stages_are_skipped_and_later_allocations_still_wait(slurm, testbed):
    stages = [step("a"), step("b", HOLD), step("c", num_nodes=2)]
    job_id = slurm.cli("submit", slurm.job_file(slurm={"cpus": 1}, stages=stages), "--json").json()["job_id"]
    until(lambda: "b" in logged(slurm))
    testbed("run", "scontrol", "requeuehold", job_id)
    until(lambda: states(slurm) == {"a": "succeeded", "b": "queued", "c": "waiting"}, lambda: states(slurm))
    until(lambda: queue_of(testbed)[0].startswith("PENDING"))
    slurm.release(), testbed("run", "scontrol", "release", job_id)
    slurm.cli("wait").exits(0)
    assert logged(slurm) == list("abbcc")


def test_a_job_that_may_lose_nodes_goes_on_to_its_next_stage_without_them(slurm, testbed):
    slurm.script("import socket; print('hosts', sorted(Client().run(socket.gethostname).values()))", "hosts.py")
    stages = [step("a", HOLD), step("b", "python hosts.py")]
    file = slurm.job_file(num_nodes=3, cluster={"workers": 1, "min_nodes": 2}, slurm={"cpus": 1}, stages=stages)
    job = slurm.cli("submit", file, "--wait")
    until(lambda: logged(slurm))
    for process in slurm.guard_and_node(SLURMD_NODENAME="n2"):
        process.kill()
    slurm.release()
    assert "hosts ['n1', 'n3']" in job.exits(0).stdout


@pytest.mark.waits
def test_a_preemption_uses_up_no_requeue_and_a_stage_that_has_stopped_goes_on_where_it_was(slurm, testbed):
    """The first attempt is preempted, and the second meets the warning."""
    body = "if source.stem >= str(10 + 10 * int(os.environ.get('SLURM_RESTART_COUNT', 0))): hold()"
    slurm.script(shards(body), "p.py"), slurm.write("run.sh", "python p.py\necho finished >> log")
    stages = [{"name": "one", "run": "bash run.sh\necho finished >> log"}, step("two", "ls out | wc -l >> log")]
    limits = {"cpus": 1, "time": 60, "requeue": 1, "warn_before": 30}
    job = slurm.cli("submit", slurm.job_file(cluster={"workers": 1}, slurm=limits, stages=stages), "--wait")
    until(lambda: "10" in logged(slurm, "starts"), lambda: job.output)
    job_id = testbed("run", "squeue", "--noheader", "--format=%i").strip()
    testbed("run", "scontrol", "requeue", job_id)
    until(lambda: "20" in logged(slurm, "starts"), lambda: job.output)
    # Slurm sends SIGTERM to one process after another, so a shell of the first attempt may have got a line further.
    (slurm.dir / "log").unlink(missing_ok=True)
    testbed("run", "scancel", "--signal=USR1", job_id)
    job.says("the time limit is near"), slurm.release(), job.exits(0)
    assert job.stdout.count("out of time; requeueing") == 1
    assert logged(slurm) == ["finished", "finished", "two", "60"]
    assert collections.Counter(logged(slurm, "starts")).most_common(2)[1][1] == 1  # only the preempted one ran twice


# Added to the example's corpus.py.
SLOW = """
import time
quickly = read
def read(shard, field):
    with open("starts", "a") as log:
        log.write(f"{shard.stem}\\n")
    documents = list(quickly(shard, field))
    time.sleep(5.5)  # so 12 shards on two workers outlast the warning, which comes after 30 s
    return documents
"""


@pytest.mark.parametrize("is_killed", [False, True], ids=["only requeues", "a worker and the whole job are killed"])
@pytest.mark.waits
@pytest.mark.extras
def test_the_example_outlasts_a_one_minute_limit_and_a_corrupt_shard(slurm, testbed, is_killed):
    slurm.copy("examples")
    submit = ["submit", "examples/jobs/pipeline.yaml", "--wait", "--set", "slurm.cpus=2"]
    generate = "import sys; sys.path[:0] = ['examples']; import pipeline as p; p.generate(p.Path('in'), 12)"
    slurm.start("python", "-c", generate).exits(0)
    # To keep the shuffle quick, each shard has 10 texts of its own and 10 shared ones.
    for shard in slurm.dir.glob("in/*.jsonl"):
        shard.write_text("".join(shard.read_text().splitlines(keepends=True)[340:360]))
    slurm.cli("run", "--workers", 1, "--", "python", "examples/pipeline.py", "--input=in", "--work=calm").exits(0)
    slurm.write("in/corrupt.jsonl", b"\xff\xfa" * 10)  # the smallest shards go first
    slurm.write("examples/corpus.py", (slurm.dir / "examples/corpus.py").read_text() + SLOW)

    limits = ["--set", "slurm.time=1", "--set", "slurm.requeue=9", "--env", "MAX_FAILED=1"]
    job = slurm.cli(*submit, *limits, "--env", "INPUT=in", "--env", "WORK=rough")
    job.says("set aside after 3 tries")
    job_id = testbed("run", "squeue", "--noheader", "--format=%i").strip()
    if is_killed:
        slurm.titled("dask-worker")[0].kill()
        so_far = len(logged(slurm, "starts"))
        until(lambda: len(logged(slurm, "starts")) > so_far)
        on_the_node = slurm.processes(SLURM_STEP_ID="0")
        for process in on_the_node:
            process.suspend()
        testbed("run", "scontrol", "requeue", job_id)  # as Slurm does after a node's failure
        kill_at_once(on_the_node)
    # The shuffle saves no progress, so on a busy machine it may never fit. Once it has been cut off, it gets more time.
    job.says_or_ends("stage dedup: the command exited", LONG_PATIENCE)
    if job.popen.poll() is None:
        testbed("run", "scontrol", "update", f"JobId={job_id}", "TimeLimit=30")
    job.exits(0, LONG_PATIENCE)
    assert is_killed or "out of time; requeueing" in job.stdout
    calm, rough = (pd.read_parquet(slurm.dir / name / "scored") for name in ("calm", "rough"))
    assert len(calm) == 12 * 10 + 10 and calm.equals(rough)
    started = collections.Counter(logged(slurm, "starts"))
    assert started.pop("corrupt") == 3
    assert started.total() - 12 in (range(1, 4) if is_killed else [0])
    assert "corrupt.jsonl failed: BadShard" in slurm.cli("status").exits(0).stdout
    assert re.search(r"1 shard set aside: \S+/corrupt.jsonl", slurm.status()["reason"])
    assert json.loads(slurm.cli("report", "--json").exits(0).stdout)["shards"][0]["done"] == 12
