"""`SLURMCluster` on real Slurm, with the kinds of example in dask-jobqueue's manual, at the testbed's size."""

import re

import pytest

from support.cluster import ends_clean, python

IMPORT = "    from curator_cluster import SLURMCluster\n"


def run(slurm, script, **options):
    return ends_clean(slurm, python(slurm, IMPORT + script, **options))


@pytest.mark.extras
def test_a_sites_configuration_gives_all_that_the_call_leaves_out(slurm):
    site = """
    jobqueue:
      slurm:
        name: site-worker
        cores: 2
        memory: 8.5GB  # all but a little of a node's 8192 MiB
        processes: 1
        interface: ib0
        death-timeout: 60
        local-directory: /scratch/$USER/$SLURM_JOB_ID
        walltime: 2:00:00
        job-extra: {--comment=from-the-site}
    """
    slurm.write("dask/jobqueue.yaml", site)
    script = """
    import dask.array
    cluster = SLURMCluster()
    cluster.scale(jobs=2)
    client = Client(cluster)
    client.wait_for_workers(4, timeout=170)
    assert dask.array.ones(1000, chunks=100).sum().compute() == 1000
    assert slurm("squeue", "-h", "-o", "%j,%c,%m,%l,%k") == ["site-worker,2,8G,2:00:00,from-the-site"] * 2
    for address, worker in client.scheduler_info()["workers"].items():
        assert address.startswith("tls://10.78.0.") and worker["local_directory"].startswith("/scratch/hpcuser/")
        assert (worker["nthreads"], worker["memory_limit"]) == (1, 4_250_000_000)
    assert cluster.dashboard_link == "http://127.0.0.1:8787/status"
    assert b"bokeh" in urllib.request.urlopen(cluster.dashboard_link, timeout=100).read().lower()
    assert "workers=4" in repr(cluster)
    assert {"Cluster", "Scheduler", *client.nthreads()} == set(cluster.get_logs())
    """
    environ = {"DASK_CONFIG": slurm.dir / "dask", "DASK_JOBQUEUE__SLURM__PROCESSES": 2}
    user = run(slurm, script, env=environ)  # it never closes the cluster
    assert "FutureWarning: job_extra has been renamed" in user.stderr


def test_a_prologue_directives_and_flags_for_the_workers_reach_them(slurm):
    slurm.write("else where/preload.py", "def dask_setup(worker):\n    worker.was_preloaded = True\n")
    script = """
    cluster = SLURMCluster(
        cores=2,
        processes=1,
        memory="2g",
        project="team",
        walltime="01:00:00",
        shebang="#!/bin/bash -l",
        python=f"env WRAPPED=yes {sys.executable}",
        log_directory="my logs",
        job_directives_skip=["--mem"],
        job_script_prologue=['export LANG="C.utf8"', "cd 'else where'", "container=of-the-user", "echo $NOT_SET"],
        job_extra_directives=['--partition="main"', "--gres gpu:1", "--mem-per-cpu=1100"],
        worker_extra_args=["--resources ssdGB=200,GPU=2", "--preload", "preload.py"],
    )
    cluster.scale(1)
    with cluster, Client(cluster) as client:
        def look():
            variables = map(os.getenv, ["LANG", "WRAPPED", "CUDA_VISIBLE_DEVICES", "SLURM_MEM_PER_CPU"])
            return [*variables, os.path.basename(os.getcwd()), distributed.get_worker().was_preloaded]
        seen = client.submit(look, resources={"GPU": 1, "ssdGB": 100}).result()
        assert seen == ["C.utf8", "yes", "0", "1100", "else where", True], seen
        assert slurm("squeue", "-h", "-o", "%j,%a,%P") == ["dask-worker,team,main"]
        assert "joins job" in cluster.job.logs(role="joiner")
    """
    run(slurm, script)
    assert sorted(path.suffix for path in (slurm.dir / "my logs").glob("dask-worker-*")) == [".err", ".out"]


def test_adapt_follows_the_work_within_bounds_of_any_unit_and_a_lifetime_replaces_jobs(slurm):
    script = """
    def work(number):
        time.sleep(0 if os.path.exists("enough") else 0.5)
        return number, os.environ["SLURM_JOB_ID"]
    flags = ["--lifetime", "8s", "--lifetime-stagger", "2s"]
    with SLURMCluster(walltime="01:00:00", cores=1, memory="4gb", worker_extra_args=flags) as cluster:
        adaptive = cluster.adapt(minimum=0, maximum_memory="11 GB")
        assert (adaptive.minimum, adaptive.maximum) == (0, 2)
        with Client(cluster) as client:
            numbers, seen = [], set()
            for future in distributed.as_completed(client.map(work, range(2000))):
                number, job = future.result()
                numbers.append(number)
                seen.add(job)
                if len(seen) == 4:
                    open("enough", "w")
            assert sorted(numbers) == list(range(2000)) and len(seen) >= 4
            del future
            until(lambda: not jobs())
        assert "its --lifetime is over" in cluster.get_logs()["Cluster"]
    """
    assert not run(slurm, script).output


def test_its_script_can_be_submitted_by_hand_and_it_works_on_an_event_loop(slurm):
    script = """
    import asyncio
    async def main():
        async with SLURMCluster(1, cores=1, memory="1GB", name="mine", asynchronous=True) as cluster:
            async with Client(cluster, asynchronous=True) as client:
                assert await client.submit(sum, [1, 2]) == 3 and cluster.name == "mine"
                open("by-hand.sh", "w").write(cluster.job_script())
                slurm("sbatch", "by-hand.sh")
                await client.wait_for_workers(2, timeout=170)
                assert "Scheduler" in await cluster.get_logs()
                cluster.scale(5)
                await cluster.scale(0)
                await asyncio.to_thread(until, lambda: not jobs())
    asyncio.run(main())
    """
    run(slurm, script)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("job_script_prologue=['echo no such module >&2', 'exit 1'], log_directory='logs'", "no such module"),
        ("local_directory='$NOT_SET/x'", r"\$NOT_SET is not set"),
    ],
)
def test_jobs_that_bring_no_worker_end_the_wait_with_their_cause(slurm, arguments, cause):
    script = f"""
    with SLURMCluster(cores=1, memory="1GB", {arguments}) as cluster, Client(cluster) as client:
        cluster.scale(1)
        print(raised(client.submit(sum, [1, 2]).result))
    """
    assert re.search(f"no job has brought a worker: .*{cause}", python(slurm, IMPORT + script).exits(0).stdout)
