"""A client changes nothing for the tasks of another, and no task runs a module that is not its script's."""

import json

import pytest

from support.harness import until_exists

# Says where the tasks of each kind run: plain, asynchronous, and those that a task submits.
WRITER = """
    from distributed import worker_client
    def write(name):
        time.sleep(0.01)
        pathlib.Path(name).touch()
    async def write_async(name):
        pathlib.Path(name).touch()
    def write_through_another(name):
        with worker_client() as inner:
            inner.submit(write, name).result()
    me, client = sys.argv[1], Client()
    pathlib.Path(f"../{me}-is-in").touch()
    hold("../second-is-in")
    futures = client.map(write, [f"{me}-{number}" for number in range(40)])
    futures += [client.submit(write_async, f"{me}-async"), client.submit(write_through_another, f"{me}-inner")]
    client.gather(futures)
    pathlib.Path(f"../{me}-is-done").touch()
    hold("../first-is-done"), hold("../second-is-done")
"""


def side_by_side(first, second, both_at_once=False):
    turn = "true" if both_at_once else until_exists("first-is-in")
    return f"(cd a && {first}) & {turn}; (cd b && {second}) && wait $!"


@pytest.mark.parametrize(("threads", "both_at_once"), [(1, False), (3, True)])
def test_each_scripts_relative_paths_lead_to_its_own_folder(any_dask, threads, both_at_once):
    box, script = any_dask, any_dask.script(WRITER)
    box.write("a/x", ""), box.write("b/x", "")
    command = side_by_side(f"python {script} first", f"python {script} second", both_at_once)
    job = box.cli("run", "--workers", 2, "--threads", threads, "--command", command).exits(0)
    for folder, name in (("a", "first"), ("b", "second")):
        expected = {"x", *(f"{name}-{one}" for one in (*range(40), "async", "inner"))}
        assert {path.name for path in (box.dir / folder).iterdir()} == expected
    assert "does not fit" not in job.stderr


# Each script has a task that keeps its worker in the script's folder, until one more task has run.
WAITER = """
    from distributed import worker_client
    def through_a_client():
        pathlib.Path(f"../{me}-holds").touch()
        hold("../all-are-queued")
        with worker_client() as inner:
            inner.gather(inner.map(finish, range(5), workers=others, allow_other_workers=bool(others), pure=False))
    def for_a_file():
        pathlib.Path(f"../{me}-holds").touch()
        hold("finished")
    def finish(*_):
        pathlib.Path("finished").touch()
    me, way, urgent, client = *sys.argv[1:], Client()
    workers = sorted(client.nthreads(), reverse=me == "second")
    others, futures = workers[1:] or None, []
    if way != "none":
        futures.append(client.submit(globals()[way], workers=workers[0], pure=False))
        hold(f"../{me}-holds")
    pathlib.Path(f"../{me}-is-in").touch()
    hold("../first-is-in"), hold("../second-is-in")
    futures += client.map(abs, range(int(urgent)), priority=10, pure=False)
    if me == "second":
        hold("../first-has-queued")
    if way == "for_a_file":
        futures += client.map(finish, range(5), pure=False)
    last = futures[-1].key
    while not client.run_on_scheduler(lambda dask_scheduler: last in dask_scheduler.tasks):
        time.sleep(0.05)
    pathlib.Path("../all-are-queued" if me == "second" else "../first-has-queued").touch()
    client.gather(futures)
"""


@pytest.mark.parametrize(
    ("workers", "threads", "first", "second"),
    [
        (1, 1, "none 2000", "through_a_client 0"),
        (1, 2, "none 4", "for_a_file 0"),
        (1, 2, "none 8", "for_a_file 0"),
        (2, 1, "through_a_client 2000", "through_a_client 2000"),
    ],
    ids=["its own task", "a task of its script", "the same in the queue", "each on the other's worker"],
)
def test_a_task_that_waits_for_another_is_not_starved_by_a_second_script(any_dask, workers, threads, first, second):
    box, script = any_dask, any_dask.script(WAITER)
    box.write("a/x", ""), box.write("b/x", "")
    command = side_by_side(f"python {script} first {first}", f"python {script} second {second}")
    box.cli("run", "--workers", workers, "--threads", threads, "--command", command).exits(0)
    assert [(box.dir / folder / "finished").exists() for folder in "ab"] == ["none" not in first, True]


@pytest.mark.extras
def test_dasks_own_readers_and_writers_use_each_scripts_folder(box):
    script = """
        import dask.dataframe as dd, pandas as pd
        me, client = sys.argv[1], Client()
        pathlib.Path(f"../{me}-is-in").touch()
        hold("../second-is-in")
        os.mkdir("in")
        for part in range(3):
            pd.DataFrame({"who": [me], "part": [part]}).to_parquet(f"in/{me}{part}.parquet")
        pathlib.Path(f"../{me}-has-data").touch()
        hold("../first-has-data"), hold("../second-has-data")
        dd.read_parquet("in")[["who"]].to_parquet("out")
        assert list(pd.read_parquet("out").who) == [me] * 3
        pathlib.Path(f"../{me}-is-done").touch()
        hold("../first-is-done"), hold("../second-is-done")
    """
    box.write("a/x", ""), box.write("b/x", "")
    script = box.script(script)
    box.cli(
        "run", "--workers", 1, "--command", side_by_side(f"python {script} first", f"python {script} second")
    ).exits(0)


def project(box, folder, answer, body):
    box.write(f"{folder}/helper.py", f"def answer(): return {answer!r}")
    box.script(body, f"{folder}/main.py")


ASKS = """
    def lazily():
        import helper
        return helper.answer()
    print(json.dumps(Client().submit(lazily, pure=False).result()), flush=True)
"""


@pytest.mark.parametrize(("answer", "code"), [("b", 1), ("a", 0)], ids=["another module", "a copy"])
def test_a_second_script_hides_no_module_of_the_first_and_never_gets_the_firsts(box, answer, code):
    waits = "    kept = Client()\n    open('../first-is-in', 'w')\n    hold('../second-is-done')"
    project(box, "a", "a", waits + ASKS)
    project(box, "b", answer, ASKS)
    second = "{ python main.py; echo $? > ../second-is-done; }"
    job = box.cli("run", "--workers", 1, "--command", side_by_side("python main.py", second)).exits(0)
    assert job.stdout.split() == ['"a"'] * (2 - code)
    assert (box.dir / "second-is-done").read_text() == f"{code}\n"
    assert ("the workers hold another helper.py than this script's" in job.stderr) == bool(code)


def test_scripts_that_follow_each_other_each_get_their_own_module(any_dask):
    for folder in "ab":
        project(any_dask, folder, folder, ASKS)
    edit = "echo 'def answer(): return \"edited\"' > a/helper.py"
    command = f"python a/main.py && python b/main.py && (cd a && python main.py) && {edit} && python a/main.py"
    job = any_dask.cli("run", "--workers", 1, "--command", command).exits(0)
    assert list(map(json.loads, job.stdout.split())) == ["a", "b", "a", "edited"]


def test_what_a_module_has_loaded_stays_for_the_next_script_unless_it_was_edited(box):
    box.write("counter.py", "calls = []\ndef call():\n    calls.append(1)\n    return len(calls)")
    script = box.script("import counter; print(Client().submit(counter.call, pure=False).result())")
    command = f"python {script} && python {script} && echo >> counter.py && python {script}"
    assert box.cli("run", "--workers", 1, "--command", command).exits(0).stdout.split() == ["1", "2", "1"]


def test_exec_beside_a_live_script_is_refused_an_edited_module_until_the_workers_restart(box):
    project(box, ".", "old", ASKS + "    hold()")
    job = box.cli("run", "--workers", 1, "--", "python", "main.py").says('"old"')
    box.write("helper.py", "def answer(): return 'the new one'")
    again = box.script(ASKS)
    box.cli("exec", "--", "python", again).exits(1).says("client.restart() loads it anew")
    assert box.cli("exec", "--restart", "--", "python", again).json() == "the new one"
    box.release()
    job.exits(0)
