"""`cc.Cluster`, used as by someone who comes from dask-jobqueue."""

import os
import re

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


@pytest.mark.parametrize("end", [pytest.param("its time limit", marks=pytest.mark.waits), "a requeue"])
def test_a_cluster_that_ends_with_its_first_job_says_why_and_is_not_billed_again(slurm, end):
    script = f"""
    with cc.Cluster(slurm={{"time": 1}}, cluster={{"workers": 1}}) as cluster, Client(cluster) as client:
        future = client.submit(hold)
        until(lambda: any(client.processing().values()))
        if {end == "a requeue"}:
            slurm("scontrol", "requeue", cluster.job.id)
        print(repr(raised(future.result)))
        until(lambda: not jobs())
        assert cluster.status.name == "failed"
        for call in (lambda: Client(cluster), lambda: cluster.scale(2), lambda: client.wait_for_workers(2)):
            print(repr(raised(call)))
    """
    user = python(slurm, script).exits(0)
    of_future, *of_calls = user.stdout.splitlines()
    assert re.search(f'{"time limit" if "limit" in end else "preempted"}.*scheduler="here"', of_future)
    assert len(of_calls) == 3
    for said in (*of_calls, user.stderr):
        assert re.search(f'the cluster has ended: .*{end.split(maxsplit=1)[1]}.*scheduler="here"', said)
    assert len(list(slurm.job.glob("logs/attempts/*"))) == 1


def test_scale_0_says_that_the_first_node_stays(slurm):
    script = """
    with cc.Cluster(slurm={}, cluster={"workers": 1}) as cluster:
        cluster.scale(0)
        assert len(jobs()) == 1
    """
    python(slurm, script).exits(0).says("the first node holds the scheduler, so it stays and is billed")


def test_no_call_starts_workers_on_a_login_host_by_accident(slurm):
    slurm.write("dask/jobqueue.yaml", "jobqueue: {slurm: {cores: 1, memory: 1GB}}")
    script = """
    for call in (cc.Cluster, lambda: cc.submit({"run": "true", "cluster": {}})):
        print(raised(call))
    assert not os.path.exists("curator-jobs")
    with cc.Cluster(on="local", cluster={"workers": 1}) as cluster, Client(cluster) as client:
        assert client.submit(host).result() == "login"
    """
    user = python(slurm, script, env={"DASK_CONFIG": slurm.dir / "dask"}).exits(0)
    assert user.stdout.count("would start on login, a login host of Slurm") == 2
    assert "SLURMCluster reads a jobqueue.yaml" in user.stdout
    slurm.cli("submit", slurm.job_file(run="true", cluster={})).exits(2).says("give --on local")
    slurm.cli("submit", slurm.job_file(run="true"), "--wait").exits(0)  # a plain command has no workers
    assert slurm.sbatch("--wrap", f"curator-cluster submit {slurm.job_file(run='true', cluster={})} --wait")[0] == 0
