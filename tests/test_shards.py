"""`map_shards` on stock Dask clusters, which know nothing of us. tests/test_pipeline.py has it inside jobs."""

import collections
import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster
from harness import PATIENCE, kill_at_once, until

import curator_cluster as cc
from curator_cluster.errors import BadInput
from curator_cluster.shards import dispatch, listing, lock, task


def cluster(**options):
    return LocalCluster(host="127.0.0.1", protocol="tcp://", dashboard_address=None, **options)


@pytest.fixture(scope="module", autouse=True)
def nannies_stay():
    """15 s after a death, LocalCluster closes the Nanny if it has no worker just then, as after the next death."""
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}):
        yield


@pytest.fixture(scope="module")
def shared():
    with cluster(n_workers=2, threads_per_worker=1) as made, Client(made, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(shared):
    shared.wait_for_workers(2, timeout=PATIENCE)
    with shared.as_current():
        yield shared


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names, folder="in"):
    for name in names or [f"{index:02}.txt" for index in range(12)]:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)


def outputs(folder="out"):
    found = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".shards.journal"]
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def starts():
    log = Path("starts")
    counted = collections.Counter(log.read_text().split()) if log.exists() else {}
    log.unlink(missing_ok=True)
    return counted


def upper(**misbehaving):
    """A local function, so that it travels by value. It notes each start, and writes half before it misbehaves."""
    log = Path("starts").absolute()

    def shout(source, target):
        with log.open("a") as file:
            file.write(f"{source.name}\n")
        target.write_text("half")
        exec(misbehaving.get(f"on_{source.stem}", ""), {"os": os, "time": time, "sys": sys, "target": target})
        target.write_text(source.read_text().upper())
        return {"files": 1, "bytes": source.stat().st_size}

    return shout


def waiting_until(condition):
    """A line of Python for a worker to run. It finds the harness, as it was started with this process's path."""
    return f"from harness import until; import os; until(lambda: {condition}, {condition!r})\n"


def waiting_for_outputs(count):
    """What a shard of `upper` does to wait until that many others have finished."""
    return waiting_until(f"len(list(target.parent.glob('[!.]*'))) >= {count}")


def test_a_rerun_does_only_what_is_missing_changed_or_of_another_version(client, capsys):
    make("a.txt", "b.txt", "deep/er/c.txt", "d.txt", ".hidden", "_SUCCESS", ".git/config")
    first = cc.map_shards(upper(), "in", "out")
    assert (first.done, first.skipped, first.failed, first.counters) == (4, 0, [], {"files": 4, "bytes": 28})
    assert outputs() == {name: name.upper() for name in ("a.txt", "b.txt", "deep/er/c.txt", "d.txt")}
    assert set(starts().values()) == {1}

    again = cc.map_shards(upper(), "in", "out")
    assert (again.done, again.skipped, again.counters, starts()) == (0, 4, first.counters, {})
    assert "4 of 4 shards already done, and skipped; nothing to do" in capsys.readouterr().err

    Path("out/a.txt").unlink()
    Path("in/b.txt").write_text("longer than before")
    os.utime("in/d.txt", (1, 1))
    make("e.txt")
    partly = cc.map_shards(upper(), "in", "out")
    assert (partly.done, partly.skipped, partly.counters) == (4, 1, {"files": 5, "bytes": 46})
    assert sorted(starts()) == ["a.txt", "b.txt", "d.txt", "e.txt"]
    assert "to do: 2 missing, 2 changed" in capsys.readouterr().err
    assert [cc.map_shards(upper(), "in", "out", version).done for version in (2, "2", None)] == [5, 0, 5]


def test_a_cut_or_damaged_journal_costs_only_its_own_lines(client):
    make()
    cc.map_shards(upper(), "in", "out")
    journal = Path("out/.shards.journal")
    journal.write_bytes(b"\xff\x00\n[]\n" + journal.read_bytes()[:-9])
    assert [cc.map_shards(upper(), "in", "out").done for _ in range(2)] == [1, 0]


def test_calls_with_other_inputs_may_share_an_output(client):
    make("a.txt", "b.txt")
    done = [cc.map_shards(upper(), inputs, "out").done for inputs in (["in/a.txt"], [Path("in/b.txt")], "in")]
    assert done == [1, 1, 0]


FAULTS = {
    "raises": ("raise KeyError('bad row')", "KeyError: 'bad row'"),
    "exits": ("sys.exit(3)", "SystemExit: 3"),
    "hangs": ("time.sleep(999)", "ran past the timeout of 2 s"),
    "holds the GIL": ("import re; re.match('(a*)*b', 'a' * 99)", "ran past the timeout of 2 s"),
    "is killed": ("os.kill(os.getpid(), 9)", "its worker died"),
    "crashes": ("import ctypes; ctypes.string_at(0)", "its worker died"),
}


@pytest.mark.parametrize(("fault", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_bad_shard_is_retried_and_set_aside_and_takes_no_other_with_it(client, fault, cause):
    make(*(f"{index:02}.txt" for index in range(60)))
    result = cc.map_shards(upper(on_40=fault), "in", "out", retries=1, timeout=2, max_failed=1)
    (failed,) = result.failed
    assert (failed.source, failed.tries, result.done) == (Path("in/40.txt").absolute(), 2, 59)
    assert cause in failed.cause
    assert outputs() == {f"{index:02}.txt": f"{index:02}.TXT" for index in range(60) if index != 40}
    assert {name: count for name, count in starts().items() if count > 1} == {"40.txt": 2}
    assert (cc.map_shards(upper(), "in", "out").done, starts()) == (1, {"40.txt": 1})


@pytest.mark.parametrize("fault", ["is killed", "hangs", "holds the GIL"])
def test_shards_that_shared_a_worker_with_a_bad_one_lose_no_try(fault):
    make()
    slow = {f"on_{index:02}": "time.sleep(0.5)" for index in range(12)}
    function = upper(**{**slow, "on_01": f"time.sleep(0.2); {FAULTS[fault][0]}"})
    with cluster(n_workers=1, threads_per_worker=4) as made, Client(made):
        result = cc.map_shards(function, "in", "out", retries=0, timeout="2s", max_failed=1)
    assert ([one.source.name for one in result.failed], result.done, len(outputs())) == (["01.txt"], 11, 11)


def test_where_no_worker_can_be_restarted_a_hanging_shard_is_left_behind_and_its_late_output_is_dropped():
    make("a.txt", "b.txt", "c.txt")
    go, over = Path("go").absolute(), Path("over").absolute()
    fault = waiting_until(f"os.path.exists({str(go)!r})") + f"open({str(over)!r}, 'w')"
    with cluster(n_workers=1, threads_per_worker=1, processes=False) as made, Client(made):
        result = cc.map_shards(upper(on_a=fault), "in", "out", retries=0, timeout=0.5, max_failed=1)
        assert ([one.source.name for one in result.failed], result.done) == (["a.txt"], 2)
        go.touch()
        until(lambda: over.exists() and not made.workers[0].active_threads)
    assert sorted(outputs()) == ["b.txt", "c.txt"]


def test_a_worker_that_is_busy_with_other_tasks_holds_up_no_shard(client):
    make()
    go = Path("go").absolute()
    blocker = client.submit(exec, waiting_until(f"os.path.exists({str(go)!r})"), {})
    until(lambda: any(client.processing().values()))
    assert cc.map_shards(upper(), "in", "out").done == 12
    go.touch(), blocker.result()
    assert (set(starts().values()), len(outputs())) == ({1}, 12)


def test_shards_that_a_batch_had_no_time_for_keep_their_turn(client):
    """Quick shards make the batches large. Then one worker meets slow ones, while the other hangs in a later one."""
    make(*(f"{index:03}.txt" for index in range(150)))
    slow = {f"on_{index:03}": "time.sleep(0.11)" for index in range(50, 60)}
    late = {f"on_{index:03}": waiting_for_outputs(60) for index in range(60, 150)}
    assert cc.map_shards(upper(**slow, **late), "in", "out", retries=0).done == 150


@pytest.mark.parametrize("upset", ["looks come close together", "a receipt is slow to write"])
def test_no_shard_is_given_to_another_worker_while_its_batch_can_still_start_it(client, monkeypatch, upset):
    note = task._note

    def slow_note(receipts, lines, flag):
        time.sleep(0.8 * (lines[-1].get("start") == 5))
        note(receipts, lines, flag)

    if upset == "looks come close together":  # as after one for which the scheduler was slow to answer
        monkeypatch.setattr(dispatch, "TICK", 0.001)
    else:  # as on a busy file server
        monkeypatch.setattr(task, "_note", slow_note)
    make(*(f"{index:02}.txt" for index in range(40)))
    result = cc.map_shards(upper(**{f"on_{index:02}": "time.sleep(0.01)" for index in range(40)}), "in", "out")
    assert (result.done, list(starts().values())) == (40, [1] * 40)


def test_a_shard_that_ends_late_but_before_its_worker_is_restarted_leaves_that_in_use():
    make("a.txt", "b.txt", "c.txt", "d.txt", "e.txt")
    function = upper(on_a="time.sleep(4.5)", on_b="time.sleep(2)", on_c="time.sleep(2.8)")
    with cluster(n_workers=1, threads_per_worker=2) as made, Client(made):
        assert cc.map_shards(function, "in", "out", timeout=3, max_failed=1).done >= 4


def test_a_cluster_that_goes_away_raises_and_blames_no_shard():
    make("a.txt", "b.txt")
    with cluster(n_workers=1, threads_per_worker=1) as made, Client(made, timeout=2) as own:
        threading.Thread(target=lambda: until(lambda: "b.txt" in starts()) and own.close()).start()
        with pytest.raises(cc.Problem, match="lost its cluster"):
            cc.map_shards(upper(on_b="time.sleep(3)"), "in", "out", retries=0)
    assert (outputs(), "error" in Path("out/.shards.journal").read_text()) == ({"a.txt": "A.TXT"}, False)


def test_a_shard_that_fails_once_succeeds_at_its_retry(client):
    make("a.txt")
    flag = str(Path("failed").absolute())
    result = cc.map_shards(upper(on_a=f"os.path.exists({flag!r}) or (open({flag!r}, 'w'), 1 / 0)"), "in", "out")
    assert (result.done, result.failed, starts()) == (1, [], {"a.txt": 2})


def test_past_max_failed_it_stops_early_and_keeps_what_is_finished(client):
    make(*(f"{index:03}.txt" for index in range(100)))
    broken = {f"on_{index:03}": waiting_for_outputs(10) + "time.sleep(0.15); 1 / 0" for index in range(10, 100)}
    with pytest.raises(cc.ShardsFailed, match=r"(?s)max_failed allows 2.*in/01\d.txt: ZeroDivisionError") as caught:
        cc.map_shards(upper(**broken), "in", "out", retries=0, max_failed=2)
    result = caught.value.result
    assert (result.done, len(outputs())) == (10, 10)
    assert 3 <= len(result.failed) <= 5
    assert "Traceback" in result.failed[0].traceback
    assert cc.map_shards(upper(), result.failed, "out").done == len(result.failed)


def test_what_failed_before_goes_last_so_that_it_cannot_hold_up_the_rest(client):
    make()
    Path("in/05.txt").write_text("the largest" * 9)
    function = upper(**{**{f"on_{index:02}": "time.sleep(0.15)" for index in range(12)}, "on_05": "1 / 0"})
    for left in (range(1, 12), [0]):
        with pytest.raises(cc.ShardsFailed):
            cc.map_shards(function, "in", "out", retries=0)
        assert 11 - len(outputs()) in left


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("target.write_text('x')", {}),
        ("[target.touch(), {'n': numpy.int64(2), 'x': numpy.float32(0.5), 7: True}][1]", {"n": 2, "x": 0.5, "7": 1}),
        ("[target.mkdir(), (target / 'part').touch()]", {}),
        ("None", "did not write its target"),
        ("[target.touch(), {'language': 'de'}][1]", "the counter 'language' is a str"),
    ],
)
def test_what_a_function_may_write_and_return(client, body, outcome):
    make("a.txt")

    def function(source, target):
        assert (target.suffix, target.name[0], target.parent.name) == (".txt", ".", "out")
        return eval(body, {"target": target, "numpy": __import__("numpy")})

    for version in (1, 2):  # the second replaces the first
        result = cc.map_shards(function, "in", "out", version, retries=0, max_failed=1)
        assert outcome in result.failed[0].cause if isinstance(outcome, str) else result.counters == outcome
        assert sorted(os.listdir("out")) == [".shards.journal", *["a.txt"] * (not result.failed)]


def test_a_function_is_one_object_in_each_worker_so_its_model_loads_once(client):
    class Scorer:
        model = None

        def __call__(self, source, target):
            is_first, self.model = self.model is None, threading.Lock()  # which cannot be pickled
            time.sleep(0.11)
            target.touch()
            return {f"loads in {os.getpid()}": is_first}

    make()
    assert list(cc.map_shards(Scorer(), "in", "out").counters.values()) == [1, 1]
    assert list(client.run(lambda dask_worker: dask_worker.curator_cluster_functions).values()) == [{}, {}]


def test_any_name_of_a_file_is_kept(client):
    names = ["a b'c\"$(x).txt", "new\nline.txt", "größe[1]*.txt", "n" * 251 + ".txt", os.fsdecode(b"\xff.txt")]
    for name in names:
        Path("in").mkdir(exist_ok=True)
        Path("in", name).touch()
    assert [cc.map_shards(lambda _, target: target.touch(), "in", "out").done for _ in range(2)] == [5, 0]
    assert sorted(outputs()) == sorted(names)


@pytest.mark.parametrize(
    ("inputs", "suffix", "names"),
    [
        ("in/*.gz", "parquet", ["b.parquet"]),
        ("in/**/*.jsonl", None, ["part.0.jsonl", "x/a.jsonl", "y/a.jsonl"]),
        ("in/*/a.jsonl", ".txt", ["x/a.txt", "y/a.txt"]),
        ("i?/part*", ".txt", ["in/part.0.txt"]),
        ("in/*", "", ["b", "part.0"]),
        ("in/_*", None, ["_meta.jsonl"]),
        ("in/x/a.jsonl", "_de.jsonl", ["a_de.jsonl"]),
        (iter(["in/x/a.jsonl", Path("in/b.JSONL.gz")]), None, ["a.jsonl", "b.JSONL.gz"]),
        (Path("in/y"), None, ["a.jsonl"]),  # whose link leads back
    ],
)
def test_the_names_of_outputs(inputs, suffix, names):
    make("x/a.jsonl", "y/a.jsonl", "b.JSONL.gz", "part.0.jsonl", "_meta.jsonl")
    if inputs == Path("in/y"):
        Path("in/y/again").symlink_to(".")
    assert [shard.name for shard in listing.find(inputs, Path("out").absolute(), suffix)] == names


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"inputs": ["in/x/a.txt", "in/y/a.txt"]}, "would share the output"),
        ({"inputs": ["in/b.txt", "in/b.txt"]}, "would share the output"),
        ({"suffix": ".parquet"}, r"b\.json and .*b\.txt would share the output"),
        ({"output": "in/out"}, "lies inside the inputs"),
        ({"output": "in"}, "lies inside the inputs"),
        ({"output": "link/out"}, "lies inside the inputs"),
        ({"inputs": "in/**/*.txt", "output": "in/out"}, "lies inside the inputs"),
        ({"inputs": "in/*.txt", "output": "in"}, "lies inside the inputs"),
        ({"inputs": ["in/b.txt"], "output": "in"}, "lies inside the inputs"),
        ({"inputs": "nest/in", "output": "nest"}, "would replace the input"),
        ({"inputs": []}, "no inputs"),
        ({"inputs": "in/*.csv"}, "no inputs: no file matches"),
        ({"inputs": "empty"}, "no inputs"),
        ({"inputs": "missing"}, "cannot read the input .*missing"),
        ({"inputs": ["in/x"]}, "is not a file"),
        ({"inputs": ""}, "must be a path"),
        ({"inputs": 7}, "must be a path"),
        ({"inputs": "s3://bucket/shards"}, "is a URL"),
        ({"inputs": [Path("gs://bucket/a.txt")]}, "is a URL"),
        ({"output": "hf://datasets/x"}, "is a URL"),
        ({"output": "file"}, "cannot write to"),
        ({"suffix": "a/b"}, "suffix"),
        ({"retries": -1}, "retries"),
        ({"max_failed": "all"}, "max_failed"),
        ({"timeout": 0}, "timeout"),
        ({"function": "upper"}, "function must take"),
        ({"function": lambda *_, held=threading.Lock(): None}, "cannot be sent to the workers"),  # noqa: B008
    ],
)
def test_bad_input_is_refused_before_any_work(client, arguments, words):
    make("x/a.txt", "y/a.txt", "b.txt", "b.json")
    make("a.txt", "in/a.txt", folder="nest/in")
    make("_SUCCESS", folder="empty")
    Path("link").symlink_to("in"), Path("file").touch()
    before = sorted(Path().rglob("*"))
    with pytest.raises(BadInput, match=words):
        cc.map_shards(**{"function": upper(), "inputs": "in", "output": "out", **arguments})
    assert sorted(Path().rglob("*")) == before


def test_a_full_disk_ends_the_call_and_what_is_finished_is_kept(client, tmpfs):
    make(*(f"{index:03}.txt" for index in range(200)))
    output = tmpfs("small", "200k")
    with pytest.raises(cc.Problem, match="No space left on device"):
        cc.map_shards(upper(), "in", output, max_failed=999)
    kept = {path.name: path.read_text() for path in output.glob("[!.]*")}
    assert kept == {name: name.upper() for name in kept}
    subprocess.run(["mount", "-o", "remount,size=9M", output], check=True)
    result = cc.map_shards(upper(), "in", output)
    assert (result.done + result.skipped, result.skipped > 0, len(outputs(output))) == (200, True, 200)


def test_a_function_that_the_workers_cannot_import_fails_the_call_at_once(client, monkeypatch):
    make()
    Path("only_here.py").write_text("def copy(source, target): target.touch()")
    monkeypatch.syspath_prepend(os.getcwd())
    with pytest.raises(cc.Problem, match=r"cannot run copy .*No module named 'only_here'"):
        cc.map_shards(__import__("only_here").copy, "in", "out", max_failed=99)
    assert outputs() == {}


def test_the_traceback_of_a_shard_has_the_scripts_file_and_line(box):
    box.write("in/a.txt", "a")
    script = """
        import curator_cluster as cc
        def divide(source, target):
            return {"share": len(source.name) / 0}
        Client(processes=False, dashboard_address=None)
        print(cc.map_shards(divide, "in", "out", retries=0, max_failed=1).failed[0].traceback)
    """
    file = box.script(script)
    shown = box.start("python", file).exits(0).stdout
    assert re.search(rf'File "{file}", line \d+, in divide\n +return {{"share"', shown), shown


SCRIPT = """
    import curator_cluster as cc, pathlib, time
    def copy(source, target):
        with open("starts", "a") as log:
            log.write(source.name + "\\n")
        target.write_text("half")
        if int(source.stem) >= 30:
            hold()
        target.write_text("whole")
    if __name__ == "__main__":
        {before}
        client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        try:
            print(cc.map_shards(copy, "in", "out"))
        except Exception as error:
            sys.exit(f"caught: {{error}}")
"""


def holding(box, before=""):
    """Sixty shards, of which the first thirty are done and two are running."""
    os.chdir(box.dir)
    make(*(f"{index:02}.txt" for index in range(60)))
    script = box.script(SCRIPT.format(before=before), "script.py")
    run = box.start("python", script)
    until(lambda: Path("starts").exists() and len(Path("starts").read_text().split()) == 32, lambda: run.output)
    return run, script


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_kill_leaves_only_whole_outputs_and_loses_only_the_running_shards(box, number):
    run, script = holding(box)
    running = {name for name in starts() if int(name[:2]) >= 30}
    finished = {name for name in os.listdir("out") if name[0] != "."}
    cluster = [one for one in box.processes() if "resource_tracker" not in " ".join(one.words)]  # which cleans up
    if number != signal.SIGKILL:
        run.popen.send_signal(number)
        assert run.code
    kill_at_once(cluster)
    assert run.code
    assert {Path("out", name).read_text() for name in finished} == {"whole"}
    box.release()
    assert f"done={60 - len(finished)}, skipped={len(finished)}" in box.start("python", script).exits(0).stdout
    assert running <= set(started := starts()) == {f"{index:02}.txt" for index in range(60)} - finished
    assert (set(started.values()), list(outputs().values())) == ({1}, ["whole"] * 60)


@pytest.mark.parametrize("own_handler", [False, True])
def test_at_the_warning_no_shard_starts_and_the_running_ones_finish(box, own_handler):
    run, _ = holding(box, "signal.signal(signal.SIGUSR1, lambda *_: print('told', flush=True))" * own_handler)
    run.popen.send_signal(signal.SIGUSR1)
    run.says("the time limit is near")
    box.release()
    assert "stopping for the time limit at 32 of 60" in run.exits(75).stderr
    assert (len(starts()), len(outputs()), "told" in run.stdout) == (32, 32, own_handler)


def test_a_second_live_run_is_refused_and_harms_nothing(box, client):
    run, _ = holding(box)
    with pytest.raises(BadInput, match=f"another run .process {run.popen.pid} on .* is writing to"):
        cc.map_shards(upper(), "in", "out")
    box.release()
    assert "done=60" in run.exits(0).stdout


@pytest.mark.parametrize(
    ("owner", "beats", "is_refused"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"slurm_job": "7", "restart": 0}, True, False),  # we are its requeue
        ({"slurm_job": "7", "restart": 1}, True, True),
        ({"host": lock.hostname(), "namespace": "another"}, True, True),
    ],
)
def test_the_lock_of_a_run_elsewhere_holds_while_it_changes(monkeypatch, owner, beats, is_refused):
    monkeypatch.setattr(lock, "STILLNESS", PATIENCE if beats else 1)
    monkeypatch.setenv("SLURM_JOB_ID", "7"), monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    read = lock._read

    def beat(path=Path(".shards.lock-3")):
        path.write_text(json.dumps({"host": "n9", "pid": 4, "seen": time.time(), **owner}))

    beat()
    monkeypatch.setattr(lock, "_read", lambda path: (beats and beat(), read(path))[1])
    with pytest.raises(BadInput, match="process 4 on") if is_refused else contextlib.nullcontext():
        with lock.Lock(Path()):
            assert os.listdir() == [".shards.lock-4"]
        assert os.listdir() == []


def test_a_read_that_outlasts_the_watch_does_not_make_a_live_lock_look_dead(monkeypatch):
    monkeypatch.setattr(lock, "STILLNESS", 0)
    old, new = (lock.Owner("n9", pid=4, seen=time.time() + beat) for beat in (0, 1))
    answers = iter([old, old])  # the second is what the file held as the slow read began
    monkeypatch.setattr(lock, "_read", lambda _: next(answers, new))
    Path(".shards.lock-3").touch()
    with pytest.raises(BadInput, match="process 4 on n9"), lock.Lock(Path()):
        pass


def test_a_run_whose_lock_was_taken_while_it_slept_ends(box):
    run, _ = holding(box)
    Path("out/.shards.lock-2").write_text("{}")
    assert "another run has taken over" in run.exits(1).stderr


def test_a_terminal_gets_a_bar(box):
    os.chdir(box.dir), box.release()
    make(*(f"{index:02}.txt" for index in range(60)))
    ours, theirs = pty.openpty()
    words = [sys.executable, box.script(SCRIPT.format(before=""))]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=theirs, env=box.environ) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert run.returncode == 0
    assert re.search(r"\r.*copy  \[-+\] +0% +0 of 60.*\r.*\[#+\] +100% +60 of 60", shown.decode(), re.DOTALL)


@pytest.mark.extras
def test_workers_need_not_have_this_package(box):
    os.chdir(box.dir)
    make()
    box.write("hide/curator_cluster.py", "raise ImportError('not installed here')")
    hidden = {"PYTHONPATH": box.dir / "hide"}
    box.start(
        "dask",
        "scheduler",
        "--host=127.0.0.1",
        "--port=0",
        "--no-dashboard",
        "--dashboard-address=127.0.0.1:0",
        "--scheduler-file=s.json",
        env=hidden,
    )
    with Client(scheduler_file=box.dir / "s.json", timeout=PATIENCE):
        # It comes late, as from a queue.
        box.start(
            "dask",
            "worker",
            "--scheduler-file=s.json",
            "--host=127.0.0.1",
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
            env=hidden,
        )
        result = cc.map_shards(upper(on_03="time.sleep(999)"), "in", "out", retries=0, timeout=1, max_failed=1)
    assert (result.done, len(result.failed)) == (11, 1)


def test_with_no_cluster_it_says_how_to_get_one(box):
    box.write("in/a", "")
    script = box.script("import curator_cluster as cc; cc.map_shards(print, 'in', 'out')")
    assert "make a Client first" in box.start("python", script).exits(1).stderr
