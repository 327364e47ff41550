"""`cc.Cluster`, used as by someone who comes from dask-jobqueue."""

import os

import pytest

from support.cluster import IMPORTS, python
from support.harness import until
from support.scale import held, queue


def test_a_queued_job_ends_with_its_python_too(slurm):
    user = python(slurm, "    cc.Cluster(slurm={'options': {'begin': 'now+1hour'}})").says("queued")
    slurm.processes("script_")[-1].kill()
    assert user.code
    until(lambda: not queue(slurm), "an empty queue")
    slurm.assert_clean()


@pytest.mark.extras
def test_on_slurm_it_scales_and_adapts_in_whole_nodes_and_shows_its_dashboard_to_its_user_alone(slurm):
    script = """
    def workers():
        return len(cluster.scheduler_info["workers"])
    with cc.Cluster(on="slurm", cluster={"workers": 2}) as cluster, Client(cluster) as client:
        assert b"bokeh" in urllib.request.urlopen(cluster.dashboard_link, timeout=100).read().lower()
        open("link", "w").write(cluster.dashboard_link)
        cluster.scale(3)
        client.wait_for_workers(4, timeout=170)
        print("scaled", flush=True)
        hold("seen")
        cluster.scale(nodes=1)
        until(lambda: workers() == 2)
        cluster.adapt(minimum=0, maximum_jobs=3, release_idle="1s")
        futures = client.map(lambda n: time.sleep(0 if os.path.exists("enough") else 1) or n, range(1000))
        until(lambda: workers() == 6)
        open("enough", "w")
        assert sum(client.gather(futures)) == 499500
        until(lambda: workers() == 2)
        assert sum(client.gather(futures)) == 499500
        assert "Adaptive" in cluster._scaling_status()
    """
    user = python(slurm, script).says("scaled")
    assert len(held(slurm)) == 2
    fetch = ["curl", "--noproxy", "*", "-so", os.devnull, "-w", "%{http_code}", (slurm.dir / "link").read_text()]
    assert slurm.testbed("user", *fetch) == "200"
    assert slurm.testbed("run", "setpriv", "--reuid", "nobody", *fetch, check=False) == "000"
    (slurm.dir / "seen").touch()
    user.exits(0)
    until(lambda: not queue(slurm), "an empty queue")
    slurm.ended("succeeded", 0)


def test_a_script_inside_a_job_scales_that_job(slurm):
    script = IMPORTS + "    cc.open_job().scale(2)\n    Client().wait_for_workers(2, timeout=170)"
    file = slurm.job_file(run=f"python {slurm.script(script)}", cluster={"workers": 1}, slurm={})
    slurm.cli("submit", file, "--wait").exits(0).says("(rank 1) has joined")
    slurm.ended("succeeded", 0)
