"""Workers forked from one warm process are still Dask's own."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")
HEAVY = "import os\nimported_in = os.getpid()"
ORIGINS = """
    def origin():
        import heavy, random, numpy
        return [heavy.imported_in == os.getpid(), "dask.dataframe" in sys.modules, random.random(), numpy.random.rand()]
    print(json.dumps(list(Client().run(origin).values())))
"""


@pytest.mark.parametrize(("fork", "warm"), [("on", True), ("off", False)])
@pytest.mark.extras
def test_modules_are_imported_once_per_node_unless_forking_is_off(box, fork, warm):
    box.write("heavy.py", HEAVY)
    job = box.run(ORIGINS, "--workers", 2, "--warm-imports", "heavy", "--fork", fork)
    first, second = job.json()
    assert first[:2] == second[:2] == [not warm, warm]
    assert first[2] != second[2]
    assert first[3] != second[3]
    assert ("has no effect" in job.stderr) == (not warm)


@pytest.mark.extras
def test_dataframes_are_imported_beforehand_only_for_several_workers(box):
    script = """
    import curator_cluster as cc
    client = Client()
    def found():
        return list(client.run(lambda: "dask.dataframe" in sys.modules).values())
    alone = found()
    cc.stage("wide", workers=2)
    print(json.dumps([alone, found()]))
    """
    assert box.run(script, "--workers", 1).json() == [[False], [True, True]]


def test_a_warm_import_that_fails_is_reported(box):
    box.write("broken.py", "import no_such_dependency")
    box.run("", "--warm-imports", "broken").exits(125)
    box.ended("failed", 125, "broken failed to import", "no_such_dependency")


def test_a_warm_import_that_starts_threads_is_reported(box):
    box.write("busy.py", "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()")
    box.run("", "--warm-imports", "busy").exits(0).says("importing busy started threads")


def test_restart_and_plugins_work(box):
    script = """
        import dask
        from distributed import Environ, WorkerPlugin
        class Farewell(WorkerPlugin):
            def teardown(self, worker):
                open(f"farewell-{os.getpid()}", "w")
        client = Client()
        before = set(client.run(os.getpid).values())
        client.register_plugin(Environ({"DASK_GREETING": "hello"}))  # a Nanny plugin, which restarts the workers
        client.restart()
        client.register_plugin(Farewell())
        after = client.run(os.getpid).values()
        assert not before & set(after)
        print(json.dumps([client.submit(lambda: dask.config.get("greeting")).result(), *after]))
    """
    job = box.run(script, "--workers", 2)
    greeting, *pids = job.json()
    assert greeting == "hello"
    assert {path.name for path in box.dir.glob("farewell-*")} == {f"farewell-{pid}" for pid in pids}
    assert "restarting" not in job.stderr
    box.ended("succeeded", 0)


def test_workers_come_back_after_the_fork_server_is_killed(box):
    script = """
        client = Client()
        ((pid, server),) = client.run(lambda: (os.getpid(), os.getppid())).values()
        os.kill(server, 9)
        while client.submit(os.getpid, pure=False).result() == pid:
            time.sleep(0.05)
    """
    box.run(script, "--workers", 1).exits(0)
    box.ended("succeeded", 0)


@pytest.mark.extras
def test_a_forked_worker_imports_nothing_and_its_server_has_one_thread(box):
    box.write(
        "note.py", "import os, sys\nloaded = set()\nos.register_at_fork(before=lambda: loaded.update(sys.modules))"
    )
    script = """
        def look():
            import note, psutil
            late = sorted(set(sys.modules) - note.loaded - {"note"})
            return [late, psutil.Process(os.getppid()).num_threads()]
        print(json.dumps(list(Client().run(look).values())))
    """
    assert box.run(script, "--workers", 2, "--warm-imports", "note").json() == [[[], 1]] * 2


def test_the_users_dask_configuration_beats_our_defaults(box):
    script = """
        import dask
        keys = ["distributed.admin.tick.interval", "distributed.worker.profile.interval"]
        print(json.dumps(Client().submit(lambda: [dask.config.get(key) for key in keys]).result()))
    """
    assert box.run(script, env={"DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "33ms"}).json() == ["33ms", "100ms"]
