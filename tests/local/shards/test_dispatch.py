"""How `map_shards` runs shards on stock Dask clusters. ../test_pipeline.py has it in jobs."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from distributed import Client, Nanny, Scheduler, SpecCluster

import curator_cluster as cc
from curator_cluster.machine import resources
from curator_cluster.shards.dispatch import dispatcher, losses, waiting
from curator_cluster.shards.dispatch.cluster import OVERDUE
from curator_cluster.shards.worker import batch
from support.harness import PATIENCE, kill_at_once, until
from support.sharding import (
    SCRIPT,
    cluster,
    holding,
    make,
    outputs,
    shards_command,
    starts,
    upper,
    waiting_for_file,
    waiting_for_outputs,
    waiting_until,
)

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
    note = batch._note

    def slow_note(receipts, lines, flag):
        time.sleep(0.8 * (lines[-1].get("start") == 5))
        note(receipts, lines, flag)

    if upset == "looks come close together":  # as after one for which the scheduler was slow to answer
        monkeypatch.setattr(dispatcher, "TICK", 0.001)
    else:  # as on a busy file server
        monkeypatch.setattr(batch, "_note", slow_note)
    make(*(f"{index:02}.txt" for index in range(40)))
    result = cc.map_shards(upper(**{f"on_{index:02}": "time.sleep(0.01)" for index in range(40)}), "in", "out")
    assert (result.done, list(starts().values())) == (40, [1] * 40)


def test_a_shard_that_ends_late_but_before_its_worker_is_restarted_leaves_that_in_use(monkeypatch):
    """The other shard begins late, and holds the worker until the first is overdue."""
    make("a.txt", "b.txt", "c.txt", "d.txt")
    overdue_on = losses.Losses._overdue_on

    def only_a_is_late(self, worker):
        overdue = [one for one in overdue_on(self, worker) if one.shards[-1].name == "a.txt"]
        return overdue and (Path("overdue").touch() or overdue)

    monkeypatch.setattr(losses.Losses, "_overdue_on", only_a_is_late)
    function = upper(on_a=waiting_for_file("overdue"), on_b=waiting_for_file("out/a.txt"))
    with cluster(n_workers=1, threads_per_worker=2) as made, Client(made) as own:
        pids = own.run(os.getpid)
        assert (cc.map_shards(function, "in", "out", retries=0, timeout=1).done, own.run(os.getpid)) == (4, pids)


@pytest.mark.parametrize("has_nanny", [True, False])
def test_a_timeout_ends_the_programs_that_the_function_has_started(has_nanny):
    make("a.txt")
    pids = os.path.abspath("pids")
    detached = f"(setsid sleep 999 & echo $! >> {pids}); " * has_nanny
    fault = f"import subprocess; subprocess.run({f'{detached}sleep 999 & echo $! $$ >> {pids}; wait'!r}, shell=True)"
    with cluster(n_workers=1, threads_per_worker=1, processes=has_nanny) as made, Client(made):
        result = cc.map_shards(upper(on_a=fault), "in", "out", retries=0, timeout=2, max_failed=1)
        started = list(map(int, Path(pids).read_text().split()))
        until(lambda: not any(map(resources.birth_of, started)), "the end of the programs")
    assert (len(started), "timeout" in result.failed[0].cause, outputs()) == (2 + has_nanny, True, {})


@pytest.mark.parametrize("fault", ["hangs", "holds the GIL"])
def test_one_calls_timeout_costs_the_shard_of_another_no_try(fault):
    make("a.txt"), make("b.txt", folder="other")
    is_overdue = f"any(client.get_metadata([{OVERDUE!r}], {{}}).values())"
    healthy = f"open({os.path.abspath('again')!r}, 'w')\nclient = __import__('distributed').get_client()\n"
    healthy += waiting_until(is_overdue)
    function = upper(
        on_a=FAULTS[fault][0],
        on_b=f"if not os.path.exists({os.path.abspath('again')!r}):\n" + textwrap.indent(healthy, " "),
    )
    with cluster(n_workers=1, threads_per_worker=2) as made, Client(made), ThreadPoolExecutor() as threads:
        other = threads.submit(cc.map_shards, function, "other", "other-out", retries=0)
        until(Path("again").exists), starts()
        result = cc.map_shards(function, "in", "out", retries=0, timeout=1, max_failed=1)
        assert (len(result.failed), other.result(PATIENCE).done) == (1, 1)
    assert fault == "holds the GIL" or starts() == {"a.txt": 1}  # else it could not go on, and had to start again


@pytest.mark.parametrize("ending", ["sys.exit(0)", "1 / 0", "pass"])
def test_a_child_that_the_function_forks_does_not_go_on_as_a_worker(client, ending):
    make("a.txt", "b.txt")
    fault = f"if child := os.fork(): assert bool(os.waitpid(child, 0)[1]) == {ending == '1 / 0'}\nelse: {ending}"
    result = cc.map_shards(upper(on_a=fault), "in", "out", retries=0)
    assert (result.done, starts(), outputs()) == (2, {"a.txt": 1, "b.txt": 1}, {"a.txt": "A.TXT", "b.txt": "B.TXT"})


@contextlib.contextmanager
def two_nodes():
    """Each has an address of its own on loopback."""
    quiet = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    nodes = {
        number: {"cls": Nanny, "options": {"host": f"127.0.0.{number}", "nthreads": 2, **quiet}} for number in (2, 3)
    }
    scheduler = {"cls": Scheduler, "options": {"host": "127.0.0.1", **quiet}}
    with SpecCluster(nodes, scheduler) as made, Client(made) as own:
        own.wait_for_workers(2, timeout=PATIENCE)
        yield made


ON_BAD_NODE = "'127.0.0.3' in __import__('distributed').get_worker().address"


def test_a_node_that_fails_what_others_finish_is_named_and_gets_no_more(capsys):
    names = [f"{index:02}.txt" for index in range(20)]
    make(*names)
    fault = f"assert not {ON_BAD_NODE}, 'no such mount'; time.sleep(0.12)"
    with two_nodes():
        result = cc.map_shards(upper(**{f"on_{name[:2]}": fault for name in names}), "in", "out", retries=1)
    assert (result.done, max(starts().values())) == (20, 2)
    assert re.search(
        r"node \S+ \(127.0.0.3\) fails shards that others finish, so it gets no more", capsys.readouterr().err
    )


@pytest.mark.parametrize("how", ["retired", "killed"])
def test_a_shard_whose_node_goes_away_loses_no_try(how):
    make("a.txt", "b.txt")
    fault = f"if {ON_BAD_NODE}: open({os.path.abspath('holding')!r}, 'w').write(str(os.getpid())); time.sleep(999)"
    with two_nodes() as made, ThreadPoolExecutor() as threads:
        call = threads.submit(cc.map_shards, upper(on_a=fault, on_b=fault), "in", "out", retries=0)
        pid, nanny = int(until(lambda: Path("holding").exists() and Path("holding").read_text())), made.workers[3]
        if how == "retired":
            made.sync(made.scheduler.retire_workers, [nanny.worker_address], close_workers=True)
        else:
            made.sync(lambda: go_silent(nanny))
            os.kill(pid, signal.SIGKILL)
        assert call.result(PATIENCE).done == 2


async def go_silent(nanny):
    nanny.close_gracefully()
    nanny.stop()


def test_each_further_try_waits_longer(client, monkeypatch):
    make("a.txt")
    monkeypatch.setattr(waiting, "FIRST_PAUSE", 0.3)
    fault = f"print(time.monotonic(), file=open({os.path.abspath('times')!r}, 'a'), flush=True); 1 / 0"
    assert cc.map_shards(upper(on_a=fault), "in", "out", max_failed=1).failed[0].tries == 3
    first, second, third = map(float, Path("times").read_text().split())
    assert second - first >= 0.3 and third - second >= 0.6


def test_a_cluster_that_goes_away_raises_and_blames_no_shard():
    make("a.txt", "b.txt")
    with cluster(n_workers=1, threads_per_worker=1) as made, Client(made, timeout=2) as own:
        threading.Thread(target=lambda: until(lambda: "b.txt" in starts()) and own.close()).start()
        with pytest.raises(cc.Problem, match="lost its cluster"):
            cc.map_shards(upper(on_b="time.sleep(3)"), "in", "out", retries=0)
    assert (outputs(), shards_command()["failed"]) == ({"a.txt": "A.TXT"}, 0)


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
        ("[target.touch(), __import__('pandas').Series({'n': 2})][1]", {"n": 2}),
        ("[target.touch(), __import__('pandas').DataFrame({'n': [1, 2]})][1]", {}),
        ("[target.touch(), {'n': 10**5000}][1]", "the counter 'n' is too large"),
        ("exec('class Odd(Exception):\\n def __str__(self): 1 / 0\\nraise Odd')", "Odd"),
        ("[target.touch(), {'language': 'de'}][1]", "the counter 'language' is a str"),
    ],
)
def test_what_a_function_may_write_and_return(client, body, outcome):
    make("a.txt")

    def function(source, target):
        assert (target.name, os.listdir(target.parent)) == ("a.txt", [])
        return eval(body, {"target": target, "numpy": __import__("numpy")})

    for version in (1, 2):  # the second replaces the first
        result = cc.map_shards(function, "in", "out", version, retries=0, max_failed=1)
        assert outcome in result.failed[0].cause if isinstance(outcome, str) else result.counters == outcome
        assert sorted(os.listdir("out")) == [".shards", *["a.txt"] * (not result.failed)]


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
    assert re.search(r"\rcopy ░{30} 0 of 60.*\rcopy █{30} 60 of 60", shown.decode(), re.DOTALL)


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
