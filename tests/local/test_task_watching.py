"""Seeing the work, on real jobs: which input failed, what runs, and why nothing moves."""

import json
import os
import pty
import re
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

from support.harness import HOLDING, until
from support.task_watching import ours, shards

READS_JSON = "import dask.dataframe as dd; dd.read_json('in/*').a.sum().compute()"
NODE = os.uname().nodename.split(".")[0]


@pytest.mark.usefixtures("any_dask")
@pytest.mark.parametrize(
    ("word", "compute", "function", "fate"),
    [
        ("corrupt", "client.gather(client.map(load, paths, out='/data/other'))", "load", "failed with JSONDecodeError"),
        pytest.param("corrupt", READS_JSON, "read.json", "ValueError", marks=pytest.mark.extras),
        ("aborting", "client.gather(client.map(load, paths))", "load", "its worker was killed by SIGABRT, 4 times"),
        ("greedy", "client.gather(client.map(load, paths))", "load", "passed its memory limit of 600 MiB, 4 times"),
        ("exiting", "client.gather(client.map(load, paths))", "load", "its worker exited with code"),
    ],
    ids=["map", "reader", "crash", "memory", "sys.exit"],
)
def test_a_failure_names_its_function_input_node_and_error_everywhere(box, word, compute, function, fate):
    job = box.run(shards(f"paths = make({word}=7)\n{compute}"), "--workers", 2, "--memory-limit", "600MiB").exits(1)
    named = rf"task {function}\w* on {re.escape(f'{box.dir}/in/07-{word}.jsonl')} \(on {NODE}\) .*{re.escape(fate)}"
    report = box.cli("report").exits(0).stdout.strip()
    for told in (
        job.stderr.splitlines()[-1],
        box.marker()["detail"],
        box.cli("status").exits(0).stdout,
        box.cli("report", "--text").exits(0).stdout,
        (box.dir / report).read_text(),
    ):
        assert re.search(named, told), told
    assert "-part.jsonl" not in box.marker()["reason"]
    assert "does not fit" not in job.stderr
    if word == "aborting":
        assert re.search(r"Fatal Python error: Aborted\n(.*\n)*? +File .* in load\n", box.logs())
    box.assert_clean()


def test_errors_are_grouped_and_counted_and_hold_no_data_or_secret(box):
    script = """
        from distributed import wait
        def parse(text, token, url):
            raise ValueError("bad\\x1b[2J\\nline " + url + " " + "y" * 10**5)
        def find(number):
            open(f"/missing/{number}.txt")
        client = Client()
        url = "https://me:hunter2@host/a.gz?signature=abc123"
        wait(client.map(parse, ["x" * 10**5 + str(i) for i in range(150)], token="hf_hidden", url=url))
        wait(client.map(find, range(3)))
    """
    job = box.run(script, "--workers", 2).exits(0).says("153 tasks failed, though the command succeeded")
    found, parsed = box.cli("tasks", "--errors", "--json").json()
    assert (found["function"], found["error"], found["count"]) == ("find", "FileNotFoundError", 3)
    assert (parsed["function"], parsed["error"], parsed["count"]) == ("parse", "ValueError", 150)
    assert re.fullmatch(rf"{box.dir}/\S+\.py:\d+ in parse", parsed["where"])
    shown = box.cli("tasks", "--errors").exits(0).says("150 tasks of parse failed with ValueError")
    shown.says("No such file or directory: '/missing/1.txt'").says("and 140 more")
    kept = json.dumps(box.state()["work"]) + ours(job.stderr) + shown.stdout
    assert not re.search("hunter2|abc123|hf_hidden|x{100}|y{400}|\x1b", kept)


def test_tasks_lists_the_running_ones_oldest_first_and_finds_one_that_holds_the_gil(box):
    script = shards("""
        paths = make(hanging=0, locked=1)
        first = client.submit(load, paths[0])
        hold("second")
        second = client.submit(load, paths[1])
        hold()
    """)
    job = box.run(script, "--workers", 3).says("is ready")
    until(lambda: box.cli("tasks", "--json").json(), "the first task")
    (box.dir / "second").touch()

    def with_stacks():
        listed = box.cli("tasks", "--json", "--stacks").json()
        return len(listed) == 2 and listed[1]["stack"] and "in spin" in listed[1]["stack"][-1] and listed

    old, young = until(with_stacks, "the task that holds the GIL")
    assert [task["inputs"] for task in (old, young)] == [
        [f"{box.dir}/in/{name}.jsonl"] for name in ("00-hanging", "01-locked")
    ]
    assert (old["node"], old["function"]) == (NODE, "load")
    assert old["seconds"] > young["seconds"] > 0
    assert [frame.rpartition(" in ")[2] for frame in young["stack"]] == ["load", "spin"]
    assert [frame.rpartition(" in ")[2] for frame in old["stack"][:2]] == ["load", "hold"]
    box.cli("tasks", "--stacks").exits(0).says("01-locked.jsonl\n    ").says(" in spin\n")
    for task in (old, young):  # the second holds the GIL, so its worker cannot be asked for the file
        file, line = task["stack"][0].removesuffix(" in load").split(":")
        assert (Path(file).parent, task["source"][0]) == (
            box.dir,
            Path(file).read_text().split("\n")[int(line) - 1].strip(),
        )
    box.cli("tasks", "--stacks").exits(0).says(f"{young['stack'][0]}\n      {young['source'][0]}\n")

    box.cli("stop").exits(0)
    job.exits(143)
    assert f"task load on {box.dir}/in/00-hanging.jsonl (on {NODE}) had been running for" in box.marker()["detail"]
    assert box.cli("tasks", "--json").json() == []
    box.cli("tasks").exits(0).says("the job has ended")


def test_results_that_go_with_the_workers_at_the_end_are_still_done(box):
    script = """
        client = Client()
        kept = client.map(abs, range(4))
        client.gather(kept)
        client.publish_dataset(kept=kept)
    """
    box.run(script, "--workers", 2).exits(0)
    status = box.status()
    assert (status["tasks"]["running"], status["tasks"]["waiting"]) == (0, 0)
    assert [(kind["name"], kind["done"], kind["pending"]) for kind in status["kinds"]] == [("abs", 4, 0)]


def test_progress_is_a_plain_line_and_bars_on_a_terminal(box):
    job = box.run(shards("client.gather(client.map(load, make(hanging=3)))"), "--workers", 2, "--progress", "2s")
    job.says("progress: load 11 of 12").says("no task has finished for")
    assert re.search(r"progress: load \d+ of 12; [\d.]+ tasks/(s|min); about \d+ s to go\n", job.stderr)
    assert "\N{FULL BLOCK}" not in box.cli("status").exits(0).says("load  11 of 12").stdout

    screen, terminal = pty.openpty()
    watching = subprocess.Popen(["curator-cluster", "status", "--watch"], stdout=terminal, cwd=box.dir, env=box.environ)
    os.close(terminal)
    os.set_blocking(screen, False)
    with open(screen, "rb", buffering=0) as shown:
        seen = bytearray()
        bar = "load  " + "\N{FULL BLOCK}" * 27 + "\N{LIGHT SHADE}" * 3 + "  11 of 12"
        until(lambda: seen.extend(shown.read() or b"") or bar.encode() in seen, lambda: f"bars in {seen}")
        watching.kill()
        watching.wait()
    box.release()
    job.exits(0)
    assert not re.search("[\r\x1b]", job.stderr)


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ([], "info warning"),
        (["--log-level", "DEBUG", "--fork", "off"], "debug info warning"),
        (["--log-level", "error"], ""),
    ],
)
def test_what_tasks_log_reaches_the_logs_and_is_not_buried_by_the_shutdown(box, flags, shown):
    script = """
        import logging
        def speak():
            for level in ("debug", "info", "warning"):
                getattr(logging.getLogger("mine"), level)("said at %s", level)
        Client().submit(speak).result()
    """
    box.run(script, "--workers", 2, *flags).exits(0)
    last = box.cli("logs", "-n", 3).exits(0).stdout
    assert re.findall(rf"{NODE}-0-\d - mine - \w+ - said at (\w+)", last) == shown.split()
    assert not re.search("Stopping worker|Closing Nanny|Remove worker|Closing scheduler", box.logs())


def test_a_tasks_own_logging_setup_still_works(box):
    script = """
        import logging
        def speak():
            logging.basicConfig(level="DEBUG", format="my way: %(message)s")
            logging.getLogger("mine").debug("hello")
        Client().submit(speak).result()
    """
    box.run(script, "--workers", 1).exits(0)
    assert re.findall(".*hello", box.logs()) == ["my way: hello"]


FILLS = {
    "a spill": "kept = client.map(os.urandom, [4 * 10**7] * 30, pure=False); hold()",
    "a shuffle": "import dask.datasets; dask.datasets.timeseries(freq='1s').shuffle('id').x.sum().compute()",
    "a task's own file": """
        def fill():
            with open(distributed.get_worker().local_directory + "/mine", "wb") as file:
                file.write(os.urandom(2 * 10**7))
        client.submit(fill).result()
    """,
}


@pytest.mark.parametrize(
    "what", [pytest.param(what, marks=pytest.mark.extras) if what == "a shuffle" else what for what in FILLS]
)
def test_a_full_scratch_disk_is_named_with_its_node_and_path(box, tmpfs, what):
    small_disk = tmpfs("small", "4m")
    script = "import distributed\nclient = Client()\n" + textwrap.dedent(FILLS[what])
    flags = ["--workers", 2, "--memory-limit", "600MiB", "--scratch-dir", small_disk, "--stall-timeout", 5]
    assert box.run(script, *flags).code in (1, 125)
    assert f"the scratch disk of {NODE} is full, at {small_disk}/" in box.marker()["detail"]


def test_a_full_disk_elsewhere_is_not_blamed_on_scratch(box, tmpfs):
    tmpfs("small", "4m")
    script = "Client().submit(lambda path: open(path, 'wb').write(b'x' * 10**7), 'small/out.bin').result()"
    box.run(script, "--workers", 1).exits(1).says("on small/out.bin").says("No space left on device")
    assert "scratch" not in box.marker()["detail"]


NEEDS_A_MODEL = "print('answer', Client().submit(abs, -42, resources={'MODEL': 1}).result())"


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        (NEEDS_A_MODEL, [], "the resources MODEL=1, and none has them: start the job with --resources MODEL=1"),
        (NEEDS_A_MODEL, ["--resources", "model=1,MODEL=0.5"], "(the most is MODEL=0.5)"),
        (
            "Client().submit(abs, -42, workers=['alice']).result()",
            [],
            "the worker alice, and the job has no such worker",
        ),
    ],
)
def test_a_task_that_no_worker_can_run_ends_the_job(box, script, flags, words):
    box.run(script, "--workers", 1, "--stall-timeout", 2, *flags).exits(125)
    box.ended("failed", 125, "task abs(-42) has waited 2 s", words)


def test_resources_come_from_the_flag_and_a_job_file_and_join_dasks_own(box):
    script = box.script(NEEDS_A_MODEL + "\nprint(Client().run(lambda dask_worker: dask_worker.state.total_resources))")
    environ = {"DASK_DISTRIBUTED__WORKER__RESOURCES__disk": "3"}
    flags = ["--workers", 1, "--resources", "MODEL=1", "--resources", "Gpu-Mem=8e9"]
    file = box.job_file(run=f"python {script}", cluster={"workers": 1, "resources": {"MODEL": 1, "Gpu-Mem": 8e9}})
    for words in (["run", *flags, "--", "python", script], ["submit", file, "--wait"]):
        box.cli(*words, env=environ).exits(0).says("answer 42").says(
            "{'disk': 3, 'MODEL': 1.0, 'Gpu-Mem': 8000000000.0}"
        )


def test_a_notebook_is_only_warned_of_a_task_that_cannot_run(box):
    job = box.cli("run", "--workers", 1, "--stall-timeout", 1).says("to end the job")
    script = box.script("future = Client().submit(abs, -1, resources={'MODEL': 1}); hold(); print('alive')")
    user = box.cli("exec", "--", "python", script)
    job.says("warning: task abs(-1) has waited")
    box.release()
    user.exits(0)
    box.cli("exec", "--", "python", box.script("Client().submit(abs, 1).result()")).exits(0)
    box.cli("stop").exits(0)
    job.exits(0)


@pytest.mark.extras
def test_a_worker_that_a_leak_has_paused_is_restarted_and_the_shuffle_ends(box):
    script = """
        import builtins, dask.datasets, psutil, time
        def leak():
            builtins.leaked = b"x" * int(0.86 * 2**30 - psutil.Process().memory_info().rss)
        client = Client()
        leaky = sorted(client.scheduler_info()["workers"])[0]
        scattered = client.scatter("only here", workers=[leaky])
        frame = dask.datasets.timeseries(end="2000-01-09", freq="1min").persist()
        rows = len(frame)
        client.run(leak, workers=[leaky])
        while not client.run(lambda dask_worker: dask_worker.status.name == "paused")[leaky]:
            time.sleep(0.05)
        assert len(frame.shuffle("id").compute()) == rows
        print(scattered.result())
    """
    job = box.run(script, "--workers", 2, "--memory-limit", "1GiB", "--stall-timeout", 3).exits(0).says("only here")
    assert re.search(
        rf"worker {NODE}-0-\d on {NODE} has been paused for 3 s .* of its 1 GiB .* is restarted", job.stderr
    )
    assert "killed by" not in job.stderr


def test_a_frozen_worker_is_restarted_and_its_task_loses_no_life(box):
    script = """
        def freeze_once(path):
            if not os.path.exists("frozen"):
                open("frozen", "w")
                signal.raise_signal(signal.SIGSTOP)
            return 42
        print("answer", Client().submit(freeze_once, "in/7.jsonl").result())
    """
    environ = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": 0}
    job = box.run(script, "--workers", 2, "--stall-timeout", 3, env=environ).exits(0).says("answer 42")
    job.says("has been frozen for 3 s (--stall-timeout) in task freeze_once on in/7.jsonl, so it is restarted")
    box.assert_clean()


def test_a_slow_task_gets_a_warning_with_its_input_and_is_left_alone(box):
    job = box.run(shards("client.gather(client.map(load, make(hanging=3)))"), "--workers", 3, "--stall-timeout", 3)
    job.says(f"warning: task load on {box.dir}/in/03-hanging.jsonl (on {NODE}) has run for").says(
        "of 3 worker threads idle"
    )
    box.release()
    assert job.exits(0).stderr.count("has run for") == 1


@pytest.mark.usefixtures("any_dask")
@pytest.mark.parametrize("word", ["hanging", "locked"])
def test_the_task_timeout_fails_that_task_alone_and_frees_its_thread(box, word):
    script = shards(f"""
        futures = client.map(load, make({word}=3))
        print(json.dumps([repr(future.exception()) for future in futures]))
    """)
    environ = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": 0}
    job = box.run(script, "--workers", 1, "--task-timeout", 5, env=environ)
    errors = job.json()
    assert errors.pop(3).startswith(f"TimeoutError('load on {box.dir}/in/03-{word}.jsonl: it ran for more than 5 s")
    assert errors == ["None"] * 11
    box.assert_clean()


def test_a_suspension_counts_neither_against_a_task_nor_on_the_bill(box):
    job = box.run(shards("client.submit(load, make(hanging=0)[0]).result()"), "--workers", 1).says("is ready")
    (before,) = until(lambda: box.cli("tasks", "--json").json(), "the task")
    billed, began = box.cli("report", "--json").json()["node_seconds"], time.monotonic()
    for process in (everyone := box.processes()):
        process.suspend()
    time.sleep(12)  # the suspension itself
    for process in everyone:
        process.resume()
    (after,) = box.cli("tasks", "--json").json()
    billed_now = box.cli("report", "--json").json()["node_seconds"]
    passed = time.monotonic() - began
    assert after["seconds"] - before["seconds"] < passed - 6
    assert billed_now - billed < passed - 6
    box.release()
    job.exits(0)


@pytest.mark.parametrize("uses_ours_first", [False, True])
def test_a_script_with_its_own_cluster_is_warned_while_it_runs(box, uses_ours_first):
    script = f"""
        from distributed import LocalCluster
        if {uses_ours_first}:
            (first := Client()).submit(abs, 1).result()
        own = Client(LocalCluster(n_workers=1, processes=False, protocol="tcp", dashboard_address=None))
        hold()
    """
    job = box.run(script, "--workers", 1, "--stall-timeout", 2).says("the job's cluster has idled for 2 s")
    job.says("its own cluster")
    assert job.popen.poll() is None
    box.release()
    job.exits(0)


def test_tasks_says_why_it_has_nothing_to_show(box):
    box.cli("run", "--mode", "per-node", "--job-dir", "plain", "true").exits(0)
    box.cli("tasks", "plain").exits(0).says("has no Dask cluster")
    assert box.cli("tasks", "plain", "--errors", "--json").json() == []
    box.cli("tasks", "plain", "--errors", "--stacks").exits(2).says("--stacks is for running tasks")
    job = box.run(HOLDING, "--workers", 1).says("holding")
    box.cli("tasks").exits(0).says("no task is running")
    box.cli("tasks", "--errors").exits(0).says("no task has failed")
    box.release()
    job.exits(0)
