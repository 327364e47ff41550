"""A job file's stages, and `map_shards` inside jobs on this machine."""

import re
import signal
import time

import pandas as pd
import pytest

import curator_cluster as cc
from curator_cluster.node import time_warning
from support.harness import PATIENCE, until
from support.pipeline import HOLD, logged, shards, states, step
from support.stage import POOLS, on_fake_gpus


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


CAUGHT = """
try:
        cc.map_shards(clean, "nowhere", "out")
    except cc.Problem:
        pass
    """.lstrip()


@pytest.mark.parametrize(
    ("after", "code", "quoted"),
    [
        ("os.remove('in/03.txt'); cc.map_shards(clean, 'in', 'out')", 1, 'in/03.txt. After a takedown, pass orphans="'),
        ("cc.map_shards(clean, 'in', 'out', retries=-1)", 1, "raised: retries=-1 is not valid"),
        ("cc.map_shards(clean, os.environ['MY_TOKEN'], 'out')", 1, "/<MY_TOKEN>"),
        (CAUGHT + "cc.map_shards(clean, 'in', 'out'); sys.exit(3)", 3, None),
        (CAUGHT, 0, None),
    ],
    ids=["a refusal", "a bad argument", "a secret", "caught before a later call", "caught before a success"],
)
def test_the_verdict_quotes_the_error_of_the_last_call(box, after, code, quoted):
    box.run(shards("pass", after=after), "--workers", 1, env={"MY_TOKEN": "hunter2hunter2"}).exits(code)
    reason = box.status()["reason"]
    assert ("after map_shards had raised: " in reason) == bool(quoted)
    assert (quoted or "") in reason
    box.assert_clean()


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
        ("if source.stem == '59': hold()", "1 / 0", 1, False),
        ("if source.stem == '59': hold()", "cc.map_shards(clean, 'out', 'next')", 75, True),
        ("if source.stem >= '10': hold('never')", "", 143, True),
    ],
    ids=["drains", "crashes later", "next call", "is cut off"],
)
def test_which_endings_after_the_warning_earn_a_requeue(box, body, after, code, is_requeued):
    """The endings in which `map_shards` behaves differently. The rules' table in test_health.py has the verdicts."""
    script = box.script(shards(body, "retries=0", after))
    line = 'curator-cluster run --workers 1 --deadline $(($(date +%s) + 44)) --warn-before 24 -- python "$0"'
    job = box.start("bash", "-c", line, script).says("so no more shards start")
    box.release(), job.exits(code)
    assert box.marker()["out_of_time"] == is_requeued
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


def test_the_name_of_an_output_cannot_steer_the_terminal_of_status(box):
    box.write("in/a.txt", "a")
    box.run("import curator_cluster as cc; cc.map_shards(lambda a, b: b.touch(), 'in', 'o\\x1b[2J\\nut')").exits(0)
    assert "o\\x1b[2J ut" in box.cli("status").exits(0).stdout
    box.cli("report").exits(0)
    assert "o\\x1b[2J ut" in next(box.job.rglob("report.html")).read_text()


def test_the_line_on_a_stages_end_comes_after_all_of_its_output(box):
    """The node's main thread and the one that copies the output race, so it takes many stages to show."""
    stages = [{"name": f"s{index}", "run": "printf the; printf ' end'; echo"} for index in range(100)]
    said = box.cli("submit", box.job_file(stages=stages), "--wait").exits(0).stdout
    assert [index for index in range(100) if f"the end\ncurator-cluster: stage s{index} (" not in said] == []


@pytest.mark.parametrize("stages", [1, 2])
def test_no_task_runs_again_because_its_worker_closes_before_another(box, stages):
    """The second run would be killed halfway, and might leave half a file where the first had left a whole one."""
    box.script(
        """
        from distributed import wait
        client = Client()
        first, second = client.nthreads()
        def note():
            with open("log", "a") as log:
                print("ran", file=log)
        kept = client.submit(note, workers=[first], allow_other_workers=True)
        wait(kept)
        client.publish_dataset(kept=kept)  # so that the result outlasts the script
        def close_late(dask_worker):
            import asyncio
            close = dask_worker.close
            async def late(*args, **kwargs):
                await asyncio.sleep(1)
                return await close(*args, **kwargs)
            dask_worker.close = late
        client.run(close_late, workers=[second])
        """,
        "keep.py",
    )
    listed = [{"name": "keep", "run": "python keep.py"}, step("next", "true")][:stages]
    box.cli("submit", box.job_file(cluster={"workers": 2}, stages=listed), "--wait").exits(0)
    assert logged(box).count("ran") == 1
