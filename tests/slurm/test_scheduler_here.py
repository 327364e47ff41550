"""`cc.Cluster(scheduler="here")` on real Slurm: the scheduler is on the login host, and the jobs run only workers."""

import re

import pytest

from support import environments
from support.cluster import IMPORTS, ends_clean, python
from support.harness import kill_at_once, until
from support.scale import queue

HERE = """
    def here(slurm={}, cluster={}, **keys):
        return cc.Cluster(scheduler="here", slurm=slurm, cluster={"workers": 1, **cluster}, **keys)
"""


def start(slurm, script, **options):
    return python(slurm, HERE + script, **options)


@pytest.mark.parametrize("release", ["bare", "oldest"], ids=["newest Dask", "oldest Dask"])
def test_it_starts_with_no_job_goes_back_to_none_and_bills_only_its_jobs(slurm, release):
    slurm.use(environments.build(release))
    script = """
    with here(cluster={"workers": 2}, setup="hostname >> set-up") as cluster, Client(cluster) as client:
        assert not jobs() and cluster.scheduler_address.startswith("tls://10.77.0.254:")
        cluster.scale(3)
        client.wait_for_workers(4, timeout=170)
        assert sorted(set(client.run(host).values())) == ["n1", "n2"] and len(jobs()) == 2
        assert client.submit(sum, [1, 2]).result() == 3
        sleeper = client.submit(hold, "seen")
        print("scaled", flush=True)
        sleeper.result()
        assert "has joined with 2 CPU workers" in cluster.get_logs()["Cluster"]
        cluster.scale(0)
        until(lambda: not jobs() and not client.nthreads())
        cluster.scale(jobs=1)
        assert client.submit(sum, [3, 4]).result() == 7
    """
    user = start(slurm, script).says("scaled")
    status = until(lambda: (status := slurm.status())["workers"] == 4 and status, "four workers")
    assert sorted(node["name"] for node in status["nodes"]) == ["n1", "n2"]
    slurm.cli("status").exits(0).says("2 nodes; the scheduler runs on login")
    until(lambda: "hold" in slurm.cli("tasks").exits(0).stdout, "the task in `tasks`")
    (slurm.dir / "seen").touch()
    ends_clean(slurm, user)
    slurm.ended("succeeded", 0)
    assert "login" not in (slurm.dir / "set-up").read_text()
    bill = slurm.state()["bill"]["nodes"]
    assert len(bill) == 3
    assert all(node["name"] in ("n1", "n2", "n3") and node["seconds"] > 0 for node in bill)
    assert slurm.cli("report", "--json").json()["node_seconds"] == pytest.approx(
        sum(one["seconds"] for one in bill), 0.01
    )
    assert "has left the job" in slurm.cli("logs", "--role", "joiner").exits(0).stdout


@pytest.mark.waits
@pytest.mark.parametrize("most", [2, 3], ids=["a node is free", "its own jobs fill the site"])
def test_work_that_outlasts_its_jobs_finishes_with_no_task_run_twice(slurm, most):
    script = f"""
    def work(number):
        with open("runs", "a") as runs:
            print(number, os.environ["SLURM_JOB_ID"], file=runs)
        time.sleep(3)
        return number
    with here(slurm={{"time": 1}}) as cluster, Client(cluster) as client:
        cluster.adapt(maximum_jobs={most})
        assert client.gather(client.map(work, range(70))) == list(range(70))
    """
    user = ends_clean(slurm, start(slurm, script))
    numbers, jobs = zip(*map(str.split, (slurm.dir / "runs").read_text().splitlines()), strict=True)
    assert sorted(map(int, numbers)) == list(range(70))
    assert len(set(jobs)) > most
    assert not user.output


@pytest.mark.waits
def test_the_only_job_hands_its_data_to_the_one_that_takes_its_place(slurm):
    script = """
    with here(slurm={"time": 1}, num_nodes=1) as cluster, Client(cluster) as client:
        (first,), data = jobs(), client.scatter("this cannot be computed again")
        until(lambda: first not in jobs())
        assert data.result() == "this cannot be computed again" and len(jobs()) == 1
        print("first", first)
    """
    user = ends_clean(slurm, start(slurm, script))
    assert slurm.testbed.ended_job(user.stdout.split()[-1]) == ("COMPLETED", 0)


@pytest.mark.parametrize("partition", ["requeued", "cancelled"])
def test_a_preempted_job_is_replaced_and_its_data_is_kept(slurm, partition):
    slurm.testbed.become(partitions=1)
    script = f"""
    with here(slurm={{"partition": "{partition}"}}, num_nodes=1) as cluster, Client(cluster) as client:
        (first,), data = jobs(), client.scatter("this cannot be computed again")
        (node,) = client.run(host).values()
        (urgent,) = slurm("sbatch", "--parsable", "-p", "urgent", "--exclusive", "-w", node, "--wrap", "sleep 1000")
        until(lambda: first not in jobs() and urgent in jobs("--states=running"))
        assert data.result() == "this cannot be computed again"
        assert client.submit(host).result() != node and len(jobs()) == 2
        slurm("scancel", urgent)
    """
    ends_clean(slurm, start(slurm, script))


def test_a_job_that_is_killed_is_replaced_and_its_task_runs_again(slurm):
    script = """
    with here() as cluster, Client(cluster) as client:
        cluster.adapt(maximum=1, release_idle=0.5)
        assert client.submit(sum, [1, 2]).result() == 3
        future = client.submit(lambda: open("running", "a").write("x") and hold() or 7)
        assert future.result() == 7
        del future
        until(lambda: not jobs())
    """
    user = start(slurm, script)
    until((slurm.dir / "running").exists)
    (first,) = queue(slurm, "--states=running")
    kill_at_once(slurm.processes(SLURM_JOB_ID=first))
    slurm.release()
    assert "Traceback" not in user.exits(0).output
    assert (slurm.dir / "running").read_text() == "xx"


def test_under_adapt_the_last_job_stays_while_it_holds_a_result(slurm):
    script = """
    with here(cluster={"max_nodes": 3, "release_idle": 0.1}) as cluster, Client(cluster) as client:
        futures = client.map(lambda number: time.sleep(0 if os.path.exists("enough") else 1) or number, range(200))
        until(lambda: len(client.nthreads()) == 3)
        open("enough", "w")
        distributed.wait(futures)
        until(lambda: len(jobs()) == 1)
        (state,), seen = cluster.job.directory.glob("logs/attempts/*/state.json"), time.time()
        until(lambda: json.loads(state.read_text())["updated"] > seen + 2)
        assert len(client.nthreads()) == 1 and sum(client.gather(futures)) == 19900
        del futures
        until(lambda: not jobs())
    """
    ends_clean(slurm, start(slurm, script))


def test_it_grows_where_only_login_hosts_may_run_sbatch_and_the_other_shape_says_why_it_cannot(slurm):
    refuses = 'if [ "$(hostname)" != login ]; then echo "sbatch: error: not from this host" >&2; exit 1; fi'
    slurm.write("bin/sbatch", f'#!/bin/sh\n{refuses}\nexec /usr/bin/sbatch "$@"\n').chmod(0o755)
    slurm.use(slurm.dir / "bin")
    script = """
    with here() as cluster, Client(cluster) as client:
        cluster.scale(2)
        client.wait_for_workers(2, timeout=170)
    with cc.Cluster(slurm={}, cluster={"workers": 1}) as cluster:
        print(raised(cluster.scale, 2))
    """
    user = ends_clean(slurm, start(slurm, script))
    assert re.search(r'not from this host.*first node, n\d\. With scheduler="here"', user.stdout)


@pytest.mark.parametrize("killed", ["the owner", "the owner and all on its machine", "the scheduler's machine alone"])
def test_running_and_queued_jobs_end_when_something_on_the_login_host_is_killed(slurm, killed):
    script = """
    cluster = here()
    cluster.scale(4)
    cluster.wait_for_workers(3, timeout=170)
    print("made", flush=True)
    print(raised(cluster.wait_for_workers, 4), flush=True)
    """
    user = start(slurm, script).says("made")
    assert len(queue(slurm, "--states=pending")) == 1
    owner, of_jobs = slurm.processes("script_"), {one.pid for one in slurm.processes(SLURM_JOB_USER="hpcuser")}
    on_login = [one for one in slurm.processes() if one.pid not in of_jobs and "slurm" not in one.name()]
    rank_0 = [one for one in on_login if one not in owner and "lease_holder" not in " ".join(one.words)]
    if killed == "the owner":
        owner[-1].kill()  # it is not suspended first, because the testbed's nsenter would stop with it for good
    else:
        kill_at_once(rank_0 if killed == "the scheduler's machine alone" else on_login)
    until(lambda: not queue(slurm), "an empty queue")
    until(lambda: not slurm.processes(), "the end of all processes")
    if killed == "the scheduler's machine alone":
        user.exits(0).says("Problem: the cluster has ended")


def test_a_node_that_cannot_reach_the_scheduler_says_which_address_it_tried(slurm):
    slurm.testbed.damaged = True
    slurm.testbed("run", "sh", "-c", "ip link add outside type bridge; ip addr add 10.99.0.1/24 dev outside")
    slurm.testbed("run", "ip", "link", "set", "outside", "up")
    script = """
    with here(cluster={"interface": "outside,eth0"}) as cluster:
        cluster.scale(1)
        print(raised(cluster.wait_for_workers, 1))
    """
    user = ends_clean(slurm, start(slurm, script))
    cause = r"does not answer at 10\.99\.0\.1:\d+ on login .* n\d cannot reach it\. Choose an interface"
    assert re.search(f"no job has brought a worker: Slurm job .*{cause}", user.stdout)
    assert re.search(f"{cause}.* no other is asked for", user.stderr)


def test_a_login_host_with_no_ib0_is_named_at_once_in_either_shape(slurm):
    slurm.testbed.damaged = True
    slurm.testbed("run", "ip", "addr", "flush", "dev", "ib0")
    script = """
    print(raised(here, cluster={"interface": "ib0"}))
    assert not os.path.exists("curator-jobs")
    with here(cluster={"interface": "ib0,eth0"}) as cluster, Client(cluster) as client:
        cluster.scale(4)
        print(repr(raised(client.submit(sum, [1, 2]).result)))
    print(raised(cc.Cluster, slurm={}, cluster={"workers": 1, "interface": "ib0"}))
    with here(num_nodes=1) as cluster, Client(cluster) as client:
        assert client.submit(sum, [1, 2]).result() == 3
    """
    user = start(slurm, script)
    lacking, no_way_back, in_first_job = user.exits(0).stdout.splitlines()
    assert re.search(r"interface='ib0': the scheduler runs on login, which has only .*eth0 \(10.77.0.254\)", lacking)
    assert re.search(r"the scheduler on login cannot reach the workers of n\d .* at 10\.78\.0\.\d:", no_way_back)
    assert re.search(r'does not answer at 10\.78\.0\.\d:.* login cannot reach it.*scheduler="here"', in_first_job)


def test_what_slurm_refuses_reaches_the_user_with_its_cause(slurm):
    script = """
    for make in (here, cc.Cluster):
        print(" ".join(raised(make, slurm={"memory": "8.5GB"}, num_nodes=1).split()))
        with make(slurm={"options": ['--partition="main"']}, num_nodes=1) as cluster:
            assert len(jobs("--states=running")) == 1
        until(lambda: not jobs())
    with here(slurm={"partition": "absent"}) as cluster, Client(cluster) as client:
        cluster.adapt()
        print(raised(client.submit(sum, [1, 2]).result))
    """
    here, in_first_job, adapting = start(slurm, script).exits(0).stdout.split("\n", 2)
    for said in (here, in_first_job):
        assert re.search("Memory specification.* --mem=8704M, as a GB of slurm.memory is 1024 MiB", said)
    assert re.search("no job has brought a worker: Slurm refused .*invalid partition", adapting)


@pytest.mark.waits
def test_a_task_that_is_too_long_for_any_job_fails_and_says_so(slurm):
    script = """
    with here(slurm={"time": 1}, num_nodes=1) as cluster, Client(cluster) as client:
        print(raised(client.submit(hold).result))
        assert client.submit(sum, [1, 2]).result() == 3
    """
    user = ends_clean(slurm, start(slurm, script))
    assert re.search("TimeoutError: .*hold.* at the time limit of 4 jobs: ask for more time", user.stdout)


def test_workers_run_in_a_container_with_the_secrets_which_no_script_holds(slurm, image):
    script = f"""
    keys = dict(secrets={{"TOKEN": "s3cr3t-value"}}, envs={{"WORD": "a b"}}, slurm={{"image": "{image}"}})
    with here(num_nodes=1, **keys) as cluster, Client(cluster) as client:
        seen = client.submit(lambda: list(map(os.getenv, ["TOKEN", "WORD", "APPTAINER_CONTAINER"])))
        assert seen.result()[:2] == ["s3cr3t-value", "a b"] and seen.result()[2], seen.result()
        assert "s3cr3t" not in cluster.job_script()
    """
    ends_clean(slurm, start(slurm, script))


def test_map_shards_and_stage_work_from_no_job_and_from_inside_another(slurm):
    for number in range(3):
        slurm.write(f"raw/{number}.txt", "a")
    slurm.write("code/helpers.py", "def double(text):\n    return text * 2\n")
    script = """
    sys.path.append("code")
    import dask, helpers
    def work(source, target):
        target.write_text(helpers.double(source.read_text()))
    dask.config.set({"distributed.scheduler.allowed-failures": 11})
    with here(envs={"PYTHONPATH": "code"}) as cluster, Client(cluster) as client:
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.allowed_failures) == 11
        cluster.adapt(maximum=1)
        assert cc.map_shards(work, "raw/*.txt", "out").done == 3
        cc.stage("wide", workers=2)
        assert len(client.nthreads()) == 2 and client.submit(helpers.double, "b").result() == "bb"
    """
    code, _, output = slurm.sbatch("-N1", "--wrap", f"python {slurm.script(IMPORTS + HERE + script)}")
    assert code == 0, output
    assert (slurm.dir / "out/2.txt").read_text() == "aa"


def test_tasks_that_wait_with_no_job_asked_for_are_named_and_the_command_line_scales_it(slurm):
    script = """
    with here() as cluster, Client(cluster) as client:
        assert client.submit(sum, [1, 2]).result() == 3
        print("done", flush=True)
        until(lambda: not jobs())
    """
    user = start(slurm, script).says("1 task cannot run, because the cluster has asked for no job")
    slurm.cli("scale", "--nodes", 1).exits(0)
    user.says("done")
    slurm.cli("scale", "--nodes", 0).exits(0)
    ends_clean(slurm, user)
