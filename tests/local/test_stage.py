"""`cc.stage` in real jobs. The GPUs are those of the fake driver."""

import json
import re
import textwrap

import pytest

from support import environments
from support.harness import LONG_PATIENCE, until
from support.stage import POOLS, START, on_fake_gpus


def test_every_setting_of_the_workers_changes_while_the_scheduler_and_the_client_live_on(box):
    box.write("heavy.py", "import os; IMPORTED_IN = os.getpid()")
    box.write("hook.py", "def dask_setup(worker): worker.is_hooked = True")
    job = box.run(
        START
        + """
    def shape(dask_worker):
        heavy = sys.modules.get("heavy")
        return [
            dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit >> 20,
            dask_worker.state.total_resources,
            hasattr(dask_worker, "is_hooked"), bool(heavy) and heavy.IMPORTED_IN != os.getpid(),
            os.environ.get("CURATOR_CLUSTER_STAGE"),
        ]
    scheduler, first, shapes = client.run_on_scheduler(os.getpid), pids(), []
    helper = client.submit(lambda: subprocess.Popen(["sleep", "999"], start_new_session=True).pid).result()
    for name, settings in [
        ("wide", dict(workers=3, threads=2, memory_limit="700MiB", resources={"Model": 1}, preload=["hook.py"])),
        ("warm", dict(warm_imports="heavy", memory_limit=2**30, workers=None)),
        ("as at first", {}),
    ]:
        cc.stage(name, **settings)
        shapes.append(list(client.run(shape).values()))
        assert client.submit(abs, -1, pure=False, resources=settings.get("resources")).result() == 1
        assert not any(os.path.exists(f"/proc/{pid}") for pid in [*first, helper])
    assert client.run_on_scheduler(os.getpid) == scheduler
    print(json.dumps(shapes))
    """,
        *("--workers", 1, "--memory-limit", "500MiB", "--stall-timeout", 1),
    )
    wide, warm, last = job.json()
    assert wide == [[2, 700, {"Model": 1}, True, False, "wide"]] * 3
    assert warm == [[1, 1024, {}, False, True, "warm"]] * len(warm)
    assert last == [[1, 500, {}, False, False, "as at first"]]
    assert re.search(r"stage wide is ready after .*, with 3 CPU workers", job.stderr)
    assert not re.search("restarting|Traceback|ERROR", job.stderr + box.logs())
    shapes = box.cli("report", "--json").json()["worker_shapes"]
    assert [(one["call"], one["workers"]) for one in shapes[:2]] == [(None, "1 CPU worker"), ("wide", "3 CPU workers")]
    box.ended("succeeded", 0)


def test_forked_workers_with_the_same_imports_keep_their_pool_which_does_not_grow(box):
    script = """
    import psutil
    def pool():
        found = psutil.Process(pids()[0]).parent().parent()
        return found.pid, found.num_fds(), len(found.children(recursive=True))
    def own(dask_worker):
        return dask_worker.state.nthreads, os.environ["CURATOR_CLUSTER_STAGE"]
    seen = []
    for threads in range(1, 6):
        helper = client.submit(os.system, "sleep 999 & echo $! > helper", pure=False).result()
        cc.stage(f"s{threads}", threads=threads)
        assert list(client.run(own).values()) == [(threads, f"s{threads}")]
        assert not psutil.pid_exists(int(open("helper").read()))
        seen.append(pool())
    print(json.dumps(seen))
    """
    pids, descriptors, children = zip(*box.run(START + script, "--workers", 1).json(), strict=True)
    assert (len(set(pids)), len(set(children)), descriptors[-1] < descriptors[1] + 6) == (1, 1, True), descriptors
    assert box.logs().count("Registered to") == 6 and not re.search("Traceback|ERROR", box.logs())
    box.ended("succeeded", 0)


def test_running_tasks_finish_first_and_waiting_ones_lose_no_life(box):
    job = box.run(
        START
        + """
    def slow(name):
        open("log", "a").write(f"start-{name} ")
        hold()
        open("log", "a").write(f"end-{name}-{os.environ.get('CURATOR_CLUSTER_STAGE')} ")
    fire_and_forget(client.submit(slow, "running"))
    while not os.path.exists("log"):
        time.sleep(0.05)
    waiting = client.submit(slow, "waiting")
    def release():
        while client.run(lambda dask_worker: dask_worker.status.name == "running").popitem()[1]:
            time.sleep(0.05)
        open("release", "w")
    __import__("threading").Thread(target=release).start()
    cc.stage("next")
    waiting.result()
    """,
        *("--workers", 1),
        env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": 0},
    )
    assert "recomputes" not in job.exits(0).stderr
    assert (box.dir / "log").read_text() == "start-running end-running-None start-waiting end-waiting-next "


def test_a_task_that_waits_for_its_subtasks_gets_them(box):
    script = """
    def parent():
        with worker_client() as inner:
            open("started", "w")
            return sum(inner.submit(lambda: time.sleep(0.5) or 1, pure=False).result() for _ in range(8))
    future = client.submit(parent)
    while not os.path.exists("started"):
        time.sleep(0.05)
    cc.stage("next")
    assert future.result() == 8
    """
    assert "recomputes 1 result" in box.run(START + script, "--workers", 1).exits(0).stderr


@pytest.mark.extras
def test_results_are_recomputed_with_a_warning_that_says_how_much(box):
    script = """
    import dask.dataframe as dd, pandas as pd
    blobs = client.map(bytes, [2**20, 2**20 + 1, 2**20 + 2])
    wait(blobs)
    with warnings.catch_warnings(record=True) as caught:
        cc.stage("next", workers=1)
    print(caught[0].message, caught[0].filename == __file__)
    assert list(map(len, client.gather(blobs))) == [2**20, 2**20 + 1, 2**20 + 2]
    shuffled = dd.from_map(lambda i: pd.DataFrame({"x": range(i, 1000, 8)}), range(8)).shuffle("x").persist()
    cc.stage("during a shuffle", workers=2)
    assert sorted(shuffled.compute()["x"]) == list(range(1000))
    """
    said = box.run(START + script, "--workers", 2).exits(0).stdout
    assert re.match(r"stage next: Dask recomputes 3 results \(3 MiB\) that only the old workers had.* True", said)


def test_what_cannot_be_recomputed_stops_the_stage_before_anything_else(box):
    script = """
    def scattered():
        return client.scatter(os.urandom(9))
    def derived():
        wait(made := client.submit(len, client.submit(bytes, scattered())))
        return made
    def actor():
        wait(made := client.submit(dict, actor=True))
        return made
    for make in (scattered, derived, actor):
        held, before = make(), pids()
        assert "cannot be recomputed" in refused("next"), make
        assert pids() == before and held.status == "finished" and client.submit(abs, -1, pure=False).result() == 1
        del held
        assert refused("next") is None and pids() != before
    """
    box.run(START + script, "--workers", 1).exits(0)


BAD = [
    ({"threads": 0}, "threads=0 is not valid"),
    ({"memory_limit": "lots"}, "memory_limit='lots' is not valid"),
    ({"n_workers": 2}, "did you mean workers?"),
    ({"protocol": "tcp"}, "cannot change protocol"),
    ({"resources": {"GPU": "one"}}, "NAME=AMOUNT"),
    ({"device": "gpu"}, "device=gpu, but on .* no GPU is allocated.*the old workers are as they were"),
    ({"rmm_async": True, "rmm_managed_memory": True}, "together"),
    ({"workers": 20}, "has 20 ports"),
    ({"preload": "no_such_module"}, "preload no_such_module cannot be loaded"),
    ({"preload": "missing.py"}, "missing.py cannot be loaded"),
    ({"preload": ["broken.py"]}, "SyntaxError"),
    ({"warm_imports": ["json", "no_such_module"]}, "no_such_module failed to import"),
]


def test_a_bad_setting_raises_and_leaves_the_old_workers_as_they_are(box):
    box.write("broken.py", "def (")
    script = f"""
    before, held = pids(), client.submit(os.urandom, 9)
    first = held.result()
    said = [refused("bad", **settings) for settings in {[settings for settings, _ in BAD]}]
    said += [refused(""), client.submit(lambda: str(cc.stage("in a task"))).exception().args[0]]
    assert pids() == before and held.result() == first
    print(json.dumps(said), flush=True)
    hold()
    """
    job = box.run(START + script, "--workers", 1, "--ports", "23460-23479").says("]\n")
    assert len(box.titled("dask-pool")) == len(box.titled("dask-forks")) == 1
    box.release()
    for said, words in zip(job.json(), [*(words for _, words in BAD), "name", "a task cannot call it"], strict=True):
        assert re.search(words, said), said
    box.ended("succeeded", 0)


def test_if_the_new_workers_do_not_start_workers_like_the_old_come_back(box):
    box.write("hook.py", "def dask_setup(worker): raise RuntimeError('no model')")
    script = """
    cc.stage("good", threads=3)
    print(refused("bad", preload="hook.py"))
    assert list(client.nthreads().values()) == [3] and client.submit(abs, -1).result() == 1
    """
    said = box.run(START + script, "--workers", 1).exits(0).stdout
    assert re.search("stage bad: .*RuntimeError: no model.*workers like the old ones have been started", said)
    box.ended("succeeded", 0)


def test_a_task_that_outlasts_the_deadline_calls_the_stage_off(box):
    script = """
    def endless(path):
        open("started", "w")
        hold()
    running, before = client.submit(endless, "big.jsonl"), pids()
    while not os.path.exists("started"):
        time.sleep(0.05)
    print(refused("next"))
    open("release", "w")
    assert running.result() is None and client.submit(abs, -1).result() == 1 and pids() == before
    """
    said = box.run(START + script, "--workers", 1, "--start-timeout", 20).exits(0).stdout
    assert re.search(r"task endless on big.jsonl .* did not finish within 20 s.*as they were", said)


def test_a_job_that_is_stopped_in_the_middle_of_a_change_leaves_nothing(box):
    box.write("slow.py", "import time; open('importing', 'w'); time.sleep(999)")
    job = box.run(START + "    cc.stage('next', warm_imports='slow')", "--workers", 1)
    until((box.dir / "importing").exists)
    box.cli("stop").exits(0), job.exits(143)
    box.ended("interrupted", 143)


def test_from_outside_the_job_and_with_no_job(box):
    lonely = box.script("import curator_cluster as cc; cc.stage('x')")
    assert "start the script with `curator-cluster run`" in box.start("python", lonely).exits(1).stderr
    box.cli("run", "--workers", 1).says("to end the job")
    joining = (
        "import curator_cluster as cc; client = cc.connect(); cc.stage('x', workers=2); print(len(client.nthreads()))"
    )
    assert box.start("python", box.script(joining)).exits(0).stdout == "2\n"
    box.cli("exec", "--", "python", lonely).exits(0)
    assert re.search(r"stage +x, with 1 CPU worker", box.cli("status").exits(0).stdout)
    box.cli("stop").exits(0)
    box.ended("succeeded", 0)


def test_the_busy_share_counts_each_stage_with_its_own_threads(box):
    script = """
    client.submit(time.sleep, 2).result()
    cc.stage("wide", threads=8)
    client.submit(time.sleep, 3).result()
    """
    box.run(START + script, "--workers", 1).exits(0)
    report = box.cli("report", "--json").json()
    first, wide = report["worker_shapes"]
    assert 5 <= report["task_seconds"] < first["duration"] + wide["duration"]
    assert report["busy_share"] == pytest.approx(
        report["task_seconds"] / (first["duration"] + 8 * wide["duration"]), 0.02
    )
    assert first["busy_share"] * first["duration"] >= 1.99


@pytest.mark.parametrize("release", ["rapids", "rapids-25.4"])
def test_a_job_goes_from_cpu_workers_to_gpu_workers_and_to_other_pools(box, release):
    """The fake driver, like a real one, frees a pool only some time after its process, and no two of 90% fit."""
    on_fake_gpus(box, release)
    script = """
    seen = [sorted(client.run(pools).values())]
    for size in ("90%", "80%", None, 0):
        cc.stage(f"pool {size}", device="gpu", rmm_pool_size=size, preload="host_rmm")
        assert client.submit(abs, -1, pure=False).result() == 1
        seen.append(sorted(client.run(pools).values()))
        if size == "90%":
            before = pids()
            assert "asks for a pool of 1.5 GiB" in refused("too large", device="gpu", rmm_pool_size="1500MiB")
            assert pids() == before
    cc.stage("back")
    print(json.dumps([*seen, sorted(client.run(pools).values())]))
    """
    job = box.run(textwrap.dedent(START) + POOLS + textwrap.dedent(script), "--device", "cpu", "--workers", 1)
    job.exits(0, LONG_PATIENCE)  # each of its pools imports dask-cuda
    assert json.loads(job.stdout) == [["cpu"], [900, 1800], [800, 1600], [700, 1700], [0, 0], ["cpu"]]
    box.ended("succeeded", 0)


def test_a_pool_that_fails_on_one_gpu_is_undone_on_all(box):
    on_fake_gpus(box)
    box.write(
        "no_room.py",
        "import os, time\nif os.environ['CUDA_VISIBLE_DEVICES'][0] == '1':\n"
        "    while not any(name.endswith('-800') for name in os.listdir('ledger')): time.sleep(0.05)\n"
        "    os.environ['FAKE_RMM_FULL'] = '1'",
    )
    script = """
    print(refused("next", rmm_pool_size="80%", preload=["host_rmm", "no_room.py"]))
    print(sorted(client.run(pools).values()))
    """
    flags = ["--rmm-pool-size", "90%", "--preload", "host_rmm"]
    said = box.run(textwrap.dedent(START) + POOLS + textwrap.dedent(script), *flags).exits(0).stdout
    assert re.search(r"GPU 1 of .* has no room.*have been started.\n\[900, 1800\]", said)


def test_stages_and_bad_shards_on_the_oldest_dask(box):
    box.use(environments.build("oldest"))
    script = """
    def work(source, target):
        {"killer": lambda: os._exit(1), "sleeper": lambda: time.sleep(999)}.get(source.name, target.touch)()
    held = client.scatter(b"x")
    assert "cannot be recomputed" in refused("next")
    del held
    cc.stage("next", threads=2)
    result = cc.map_shards(work, "in", "out", retries=0, timeout=1, max_failed=2)
    print(result.done, sorted(one.cause.partition(":")[0] for one in result.failed))
    """
    for name in ("a", "killer", "b", "sleeper", "c"):
        box.write(f"in/{name}", "")
    assert box.run(START + script, "--workers", 1).exits(0).stdout == "3 ['KilledWorker', 'TimeoutError']\n"
