"""`cc.Cluster`, used as by someone who comes from dask-jobqueue."""

import re

import pytest

from support.cluster import python
from support.harness import ROOT, until


@pytest.mark.extras
def test_it_is_a_dask_cluster_with_a_widget_and_no_jupyterlab(box):
    box.write("job.yaml", "run: exit 3\ncluster: {workers: 1, threads: 3}")
    script = """
    with cc.Cluster("job.yaml", cluster={"workers": 2}) as cluster, Client(cluster) as client:
        assert isinstance(cluster, distributed.deploy.Cluster)
        assert client.submit(sum, [1, 2]).result() == 3
        assert "workers=2, threads=6" in repr(cluster)
        assert client.dashboard_link == cluster.dashboard_link in cluster._repr_html_()
        assert b"bokeh" in urllib.request.urlopen(cluster.dashboard_link, timeout=100).read().lower()
        assert type(cluster._widget()).__name__ == "Tab"
        assert "Scheduler" in cluster.get_logs()
        cluster.scale(2)
        try:
            cluster.scale(3)
        except cc.Problem as problem:
            print(problem, flush=True)
        hold()
    assert cluster.job.status().has_ended
    cluster.close()
    """
    user = python(box, script).says("a job on this machine cannot get or give back nodes")
    assert not box.processes("jupyterlab")
    box.release()
    assert "Traceback" not in user.exits(0).output
    box.ended("succeeded", 0)


def test_it_works_on_an_event_loop(box):
    script = """
    import asyncio
    async def main():
        async with cc.Cluster(cluster={"workers": 1}, asynchronous=True) as cluster:
            async with Client(cluster, asynchronous=True) as client:
                assert await client.submit(sum, [1, 2]) == 3
                await cluster.scale(1)
    asyncio.run(main())
    """
    python(box, script).exits(0)
    box.ended("succeeded", 0)


@pytest.mark.parametrize("end", ["exit", "SIGKILL", "its machine"])
def test_the_job_ends_with_the_python_that_made_it(box, end):
    script = """
    cluster = cc.Cluster(cluster={"workers": 1, "lease": 8})
    print("made", flush=True)
    hold()
    """
    user = python(box, script).says("made")
    started = box.state()["updated"]
    until(lambda: box.state()["updated"] > started + 10)  # past one lease
    assert box.status()["state"] == "running"
    if end == "its machine":
        box.processes("jobs.lease_holder")[0].kill()
    box.release() if end == "exit" else user.popen.kill()
    box.cli("wait").exits(0)
    box.ended("succeeded", 0, "silence from the Python" if end == "its machine" else "`curator-cluster stop`")


def test_a_client_with_sizes_raises_inside_a_job_as_the_manual_says(box):
    (error,) = re.findall("^ValueError: .*", (ROOT / "docs/dask-jobqueue.md").read_text(), re.MULTILINE)
    box.run("Client(n_workers=2)", "--workers", 1).exits(1).says(error)


@pytest.mark.extras
def test_a_slurm_cluster_needs_no_slurm_until_it_is_scaled(box):
    script = """
    import socket
    taken = socket.create_server(("127.0.0.1", 0))
    options = {"dashboard_address": f":{taken.getsockname()[1]}"}
    with cc.SLURMCluster(cores=4, memory="8GB", scheduler_options=options) as cluster:
        assert type(cluster._widget()).__name__ == "Tab" and "workers=0" in repr(cluster)
        assert "#SBATCH --mem=8G" in cluster.job_header and cluster.job_header in cluster.job_script()
        with Client(cluster.scheduler_address) as by_address:
            assert by_address.nthreads() == {}
        assert "Slurm refused" in raised(cluster.scale, 1)
        print("up", flush=True)
        hold()
    """
    user = python(box, script).says("up")
    assert (len(box.titled("dask-scheduler")), box.titled("dask-pool"), box.titled("dask-worker")) == (1, [], [])
    box.release()
    user.exits(0).says("is taken, so the dashboard is on port")
    box.ended("succeeded", 0)
    box.cli("submit", "--again", box.job).exits(2).says("was a Cluster")
