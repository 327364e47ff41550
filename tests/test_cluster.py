"""`cc.Cluster`, used as by someone who comes from dask-jobqueue."""

import os
import re

import pytest
from harness import ROOT, until
from test_scale import held, queue

import curator_cluster as cc
from curator_cluster.errors import BadInput

IMPORTS = """
    import curator_cluster as cc, distributed, urllib.request
    def until(condition):
        deadline = time.monotonic() + 170
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)
"""


def python(box, script, **options):
    return box.start("python", box.script(IMPORTS + script), **options)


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
        box.processes("api.keeper")[0].kill()
    box.release() if end == "exit" else user.popen.kill()
    box.cli("wait").exits(0)
    box.ended("succeeded", 0, "silence from the Python" if end == "its machine" else "`curator-cluster stop`")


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


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"queue": "gpu", "walltime": "1h"}, r"slurm=\{'partition': ...\} in place of queue, and .* of walltime"),
        ({"num_node": 2}, "did you mean num_nodes"),
        ({"on": "vertex"}, "Vertex AI could not be reached"),
        ({"stages": [{"name": "a", "run": "true"}]}, "leave out `stages`"),
        ({"spec": 3}, "not a int"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(tmp_path, monkeypatch, arguments, why):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=why):
        cc.Cluster(**arguments)
    assert not list(tmp_path.iterdir())


def test_a_client_with_sizes_raises_inside_a_job_as_the_manual_says(box):
    (error,) = re.findall("^ValueError: .*", (ROOT / "docs/dask-clusters.md").read_text(), re.MULTILINE)
    box.run("Client(n_workers=2)", "--workers", 1).exits(1).says(error)
