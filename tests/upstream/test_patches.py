"""A private part of Dask, dask-cuda or multiprocessing moves: each test renames one, in a copy of its package."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from curator_cluster.engines.dask import patches
from support.gpu import SHOW, rig
from support.stage import START

WORKS = """
    client = Client()
    print("answer", client.submit(abs, -42).result())
"""


def rename(box, package, old, new=None):
    if not (copy := box.dir / "moved" / package).exists():
        python = shutil.which("python", path=box.environ["PATH"])
        find = f"import importlib.util; print(importlib.util.find_spec({package!r}).origin)"
        source = Path(subprocess.check_output([python, "-c", find], text=True).strip()).parent
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("tests"))
    changed = 0
    for path in copy.rglob("*.py"):
        content, count = re.subn(rf"\b{old}\b", new or f"{old}_moved", path.read_text())
        if count:
            path.write_text(content)
            changed += count
    assert changed, f"{package} has no {old}"
    box.environ["PYTHONPATH"] = ":".join(filter(None, [str(copy.parent), str(box.environ.get("PYTHONPATH", ""))]))


# The parts that move in one job. No two of them belong to one patch, or to a patch that another needs.
MOVES = [
    {
        "multiprocessing._forkserver": patches.FORK_SERVER,
        "distributed._on_worker_exit_sync": patches.CRASH_REPORTS,
        "distributed.client_comms": patches.SAMPLES,
    },
    {
        "multiprocessing.spawnv_passfds": patches.FORK_SERVER,
        "distributed.instantiate": patches.CRASH_REPORTS,
        "distributed.check_idle": patches.SAMPLES,
    },
    {
        "multiprocessing.semprefix": patches.SEMAPHORE_NAMES,
        "distributed._forkserver_preload_set": patches.PRELOAD_LIST,
        "distributed.Preload": patches.PRELOAD_ERRORS,
        "distributed._run_task": patches.RUNNING_TASKS,
    },
    {
        "multiprocessing._run_finalizers": patches.FINALIZERS,
        "distributed.RoutingApplication": patches.WARM_CACHES,
        "distributed.DEFAULT_METRICS": patches.RMM_METRIC,
        "distributed.unrunnable": patches.WORK,
    },
    {
        "distributed.periodic_callbacks": patches.NANNY_TIMERS,
        "distributed.run_spec": patches.TASK_INPUTS,
        "distributed.add_plugin": [patches.VERSIONS, patches.SCRIPT_FOLDERS],
        "tornado.read_from_fd": patches.QUICK_TLS,
    },
]


@pytest.mark.parametrize("moves", MOVES, ids=" ".join)
def test_an_optional_patch_that_does_not_fit_gives_one_warning_and_the_stock_path(box, moves):
    for part in moves:
        rename(box, *part.split("."))
    job = box.run(WORKS, "--workers", 2).exits(0).says("answer 42")
    warnings = [line for line in job.stderr.splitlines() if "warning" in line]
    broken = [patch for one in moves.values() for patch in (one if isinstance(one, list) else [one])]
    assert len(warnings) == len(broken), warnings
    for patch in broken:
        (warning,) = [line for line in warnings if f"the patch for {patch.name} does not fit" in line]
        assert warning.endswith(f"so {patch.without}.")


def test_each_kind_of_worker_is_compared_once_and_still_warns(box):
    script = """
        import asyncio, warnings, distributed.worker
        from distributed import Worker, versions

        async def mismatches():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                async with Client(asynchronous=True) as client:
                    kinds = await client.run_on_scheduler(
                        lambda dask_scheduler: len(dask_scheduler.plugins["curator-cluster-versions"]._versions)
                    )
            return kinds, "0.0.7" in "".join(str(one.message) for one in caught)

        async def main():
            print(await mismatches())
            own = versions.get_versions()
            distributed.worker.get_versions = lambda: {**own, "packages": {**own["packages"], "tornado": "0.0.7"}}
            async with Worker(os.environ["SCHEDULER_ADDRESS"], host="127.0.0.1", dashboard_address="127.0.0.1:0"):
                print(await mismatches())
            while await mismatches() != (1, False):
                pass

        asyncio.run(asyncio.wait_for(main(), 120))
    """
    assert box.run(script, "--workers", 3).exits(0).stdout == "(1, False)\n(2, True)\n"


def test_a_script_runs_on_if_the_workers_cannot_follow_it(box):
    rename(box, "distributed", "register_worker_plugin")
    box.script(WORKS, "proj/main.py")
    job = box.cli("run", "--workers", 1, "--command", "cd proj && python main.py").exits(0).says("answer 42")
    assert patches.SCRIPT_FOLDERS.without in job.stderr


def test_a_job_goes_on_if_an_overdue_task_cannot_be_ended(box):
    rename(box, "distributed", "handle_task_erred")
    job = box.run("Client().submit(hold).result()", "--workers", 1, "--task-timeout", 1).says(patches.RESTARTS.without)
    box.release()
    job.exits(0)


@pytest.mark.parametrize("part", ["has_lost_dependencies", "handle_worker_status_change", "all_running_tasks"])
def test_a_stage_that_cannot_be_made_safe_raises_and_leaves_the_workers(box, part):
    rename(box, "distributed", part)
    script = """
    held = client.submit(os.getpid)
    print(held.result() and refused("next"))
    assert client.submit(os.getpid, pure=False).result() == held.result()
    """
    assert patches.STAGES.failure in box.run(START + script, "--workers", 1).exits(0).stdout


def test_a_job_goes_on_if_a_lost_nodes_workers_cannot_be_removed(slurm):
    rename(slurm, "distributed", "remove_worker")
    flags = ["--min-nodes", 1, "--silence-timeout", 8]
    job = slurm.run("Client(); print('up', flush=True); hold()", *flags, launcher=["srun", "-N2"]).says("up\n")
    for process in (frozen := slurm.processes(SLURM_NODEID="1")):  # so that its workers stay known to the scheduler
        process.suspend()
    job.says("The job goes on").says(patches.LOST_WORKERS.without)
    for process in frozen:
        process.resume()
    slurm.release()
    job.exits(0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [([], ["HTTP port cannot be closed", "still listens"]), (["--dashboard"], ["kept from the node's other users"])],
)
@pytest.mark.extras
def test_an_http_port_that_cannot_be_closed_or_guarded_fails_the_job(box, flags, words):
    rename(box, "distributed", "http_server")
    box.run("open('ran', 'w')", "--workers", 1, *flags).exits(125)
    assert not (box.dir / "ran").exists()
    box.ended("failed", 125, *words)


@pytest.mark.parametrize(
    ("part", "new"),
    [
        ("RMMSetup", None),
        (r"self\.initial_pool_size", "self.first_size"),
        (r"self\.maximum_pool_size", "self.last_size"),
    ],
)
def test_a_gpu_pool_that_cannot_be_sized_fails_the_job(box, part, new):
    rig(box)
    rename(box, "dask_cuda", part, new)
    box.run("open('ran', 'w')", "--gpus", 2).exits(125)
    assert not (box.dir / "ran").exists()
    box.ended("failed", 125, "cannot be given the pool")


@pytest.mark.parametrize("part", ["CPUAffinity", "get_cpu_affinity"])
def test_gpu_workers_start_if_their_cpus_cannot_be_chosen(box, part):
    rig(box)
    rename(box, "dask_cuda", part)
    job = box.run(SHOW, "--gpus", 2, "--rmm-pool-size", "50%", env={"FAKE_GPUS_CPUS": "1,1,1"})
    assert [worker["pool"] for worker in job.json()] == [500, 1000]
    assert job.stderr.count(patches.CPU_AFFINITY.without) == 1


def test_a_port_that_the_users_own_preload_opens_is_not_taken_for_dasks(box):
    box.write("serves.py", "import socket\nsocket.setdefaulttimeout(99)\nport = socket.create_server(('127.0.0.1', 0))")
    box.run(WORKS, "--workers", 1, "--preload", "serves.py").exits(0).says("answer 42")


@pytest.mark.parametrize(
    ("error", "has_traceback"),
    [("CommClosedError()", False), ("RuntimeError('ConnectionPool is closed')", False), ("RuntimeError('bug')", True)],
)
def test_only_a_closed_connection_loses_its_traceback_in_the_logs(box, error, has_traceback):
    script = f"""
        import logging
        from distributed.comm import CommClosedError
        from curator_cluster.engines.dask import tuning

        tuning.shorten_closed_connections()
        try:
            raise {error}
        except Exception:
            logging.getLogger("distributed.worker").exception("no %s", "heartbeat")
    """
    said = box.start("python", box.script(script)).exits(0).says("no heartbeat").stderr
    assert ("Traceback" in said) == has_traceback
