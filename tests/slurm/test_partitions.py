"""Cuts, flaps and freezes on real Slurm. Where a test sleeps, that is the fault's own length."""

import json
import time

import psutil
import pytest

from support.harness import HOLDING, until, until_exists
from support.slurm_faults import TWO, on_rank

STILL_WORKS = HOLDING + "    print('still', len(client.run(os.getpid)))"
ON_IB = ("--interface", "ib0")  # so that a cut leaves Slurm's own traffic alone


def cable(testbed, state, node="n2"):
    testbed.damaged = True
    testbed("run", "ip", "link", "set", f"{node}-ib0", state)


def freeze(slurm, rank):
    for process in (frozen := slurm.processes(SLURM_NODEID=str(rank), SLURM_STEP_ID="0")):
        process.suspend()
    return frozen


def thaw(frozen):
    for process in filter(psutil.Process.is_running, frozen):
        process.resume()


@pytest.mark.parametrize("cuts", [[15], [4] * 6], ids=["cut", "flap"])
def test_a_cut_that_is_shorter_than_the_timeout_is_survived(slurm, testbed, cuts):
    job = slurm.run(STILL_WORKS, *ON_IB, launcher=TWO).says("holding")
    for seconds in cuts:
        cable(testbed, "down")
        time.sleep(seconds)
        cable(testbed, "up")
        time.sleep(2)
    if len(cuts) == 1:
        time.sleep(12)  # beyond the timeout, as counted from the cut
    slurm.release()
    job.exits(0).says("still 2")
    slurm.ended("succeeded", 0)


def test_a_connection_that_is_reset_is_made_again(slurm, testbed):
    job = slurm.run(STILL_WORKS, launcher=TWO).says("holding")
    port = slurm.state()["control"][1]

    def connections():
        return testbed("on", "n2", "ss", "-Htn", "state", "established", f"dport = {port}").split()[2::4]

    (first,) = connections()
    testbed(
        "on",
        "n2",
        "sh",
        "-c",
        f"iptables -A OUTPUT -p tcp --sport {first.split(':')[1]} -j REJECT --reject-with tcp-reset",
    )
    testbed.damaged = True
    until(lambda: set(connections()) - {first}, "a new connection")
    slurm.release()
    job.exits(0).says("still 2")


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_node_that_the_job_went_on_without_comes_back_and_touches_nothing(slurm, testbed, is_mended):
    job = slurm.run(STILL_WORKS, *ON_IB, "--min-nodes", 1, "--silence-timeout", 8, launcher=TWO).says("holding")
    frozen = freeze(slurm, 1)
    cable(testbed, "down")
    job.says("The job goes on with 1 node")
    if is_mended:
        cable(testbed, "up")
    thaw(frozen)
    until(lambda: not slurm.processes(SLURM_NODEID="1"), "the dropped node to leave")
    assert {path.name for path in slurm.job.rglob("*")} & {"done.txt", "done.json", "key.pem", "scheduler.json"} == {
        "key.pem",
        "scheduler.json",
    }
    slurm.release()
    job.exits(0).says("still 1")
    slurm.ended("succeeded", 0)


@pytest.mark.parametrize("way", ["srun", "container"])
@pytest.mark.waits
def test_a_node_that_stays_frozen_does_not_keep_the_allocation(slurm, testbed, way, request):
    environ = {"CURATOR_CLUSTER_SILENCE_TIMEOUT": 8, "CPU_WORKER_PER_NODE": 1}
    if way == "srun":
        slurm.run(HOLDING, launcher=TWO, env=environ).says("holding")
    else:
        slurm.copy("scripts")
        environ["CONTAINER_IMAGE"] = request.getfixturevalue("image")
        slurm.queue("scripts/start-slurm.sh", "python", slurm.script(HOLDING), env=environ)
        slurm.batch_says("holding")
    freeze(slurm, 1)
    until(lambda: not testbed("run", "squeue", "--noheader"), "the allocation to end")
    slurm.ended("failed", 125, "n2 (rank 1) fell silent")


def test_the_first_cause_stays_when_a_frozen_rank_0_thaws(slurm):
    job = slurm.run(HOLDING, "--silence-timeout", 8, launcher=TWO).says("holding")
    frozen = freeze(slurm, 0)
    until((slurm.job / "logs/done.txt").exists, "rank 1's marker")
    first = slurm.marker()
    thaw(frozen)
    job.exits(125)
    assert slurm.marker() == first == json.loads(next(slurm.job.rglob("done.json")).read_text())
    assert first["written_by"] == "n2"
    assert "n2 (rank 1) died" not in job.stderr
    slurm.ended("failed", 125, "n1 (rank 0) fell silent")


def test_an_interface_with_no_address_on_one_node_is_named_at_once(slurm, testbed):
    testbed.damaged = True
    testbed("on", "n2", "ip", "addr", "flush", "ib0")
    slurm.run("", *ON_IB, launcher=TWO).exits(2)
    slurm.ended("failed", 2, "is not an interface with an address on n2")


def test_a_node_that_cannot_reach_rank_0_says_so(slurm, testbed):
    testbed.damaged = True
    testbed("on", "n2", "iptables", "-A", "OUTPUT", "-o", "ib0", "-j", "DROP")
    slurm.run("", *ON_IB, "--silence-timeout", 5, launcher=TWO).exits(125)
    slurm.ended("failed", 125, "n2 (rank 1) cannot reach n1 (rank 0)", "firewall")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("export DEVICE=tpu", "DEVICE='tpu' is not valid"),
        ("export CURATOR_CLUSTER_SCRATCH_DIR=/proc/none", "no scratch folder can be made"),
        ("export CURATOR_CLUSTER_SECRET_FILE=/no/secret", "cannot read /no/secret"),
        ("export CURATOR_CLUSTER_WORKDIR=/no/folder", "cannot be entered on n2"),
    ],
)
def test_any_failure_before_a_node_joins_gives_its_own_reason(slurm, fault, words):
    slurm.run("", launcher=on_rank(1, fault)).exits(2)
    slurm.ended("failed", 2, words)


@pytest.mark.parametrize("fault", ["export DEVICE=gpu", "export CURATOR_CLUSTER_SETUP='exit 2'"])
def test_min_nodes_survives_a_node_whose_driver_or_setup_fails(slurm, fault):
    job = slurm.run("print(len(Client().nthreads()))", "--min-nodes", 1, launcher=on_rank(1, fault))
    assert job.exits(0).says("The job goes on with 1 node").stdout == "1\n"


LATE_SCHEDULER = """
import asyncio, os
from curator_cluster.engines.dask.launch.processes import DaskProcesses
start = DaskProcesses.start_scheduler
async def late(self, address):
    open("launched", "w").close()
    while not os.path.exists("release"):
        await asyncio.sleep(0.05)
    return await start(self, address)
DaskProcesses.start_scheduler = late
"""


def test_min_nodes_survives_a_node_that_fails_while_the_scheduler_waits_for_its_address(slurm):
    slurm.write("late/sitecustomize.py", LATE_SCHEDULER)
    launcher = on_rank(1, f"{until_exists('launched')}; export DEVICE=gpu")
    job = slurm.run("Client()", "--min-nodes", 1, launcher=launcher, env={"PYTHONPATH": slurm.dir / "late"})
    job.says("The job goes on with 1 node")
    slurm.release()
    job.exits(0)
