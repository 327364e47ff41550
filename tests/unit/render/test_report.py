"""The report's sums, and what it says to ask for next time."""

import pytest

from curator_cluster.jobdir.bill import Bill, NodeBill
from curator_cluster.jobdir.state import AttemptSnapshot, Sample
from curator_cluster.jobs import cost
from curator_cluster.protocol.reports import ClusterSample, NodeInfo, NodeSample, Usage
from curator_cluster.protocol.work import Kind, Work
from curator_cluster.render.report.advice import advise
from support.report import GIB, attempt, lines


@pytest.mark.parametrize(
    ("snapshot", "has_succeeded", "expected"),
    [
        (attempt(), True, {"num_nodes": 4, "cluster.workers": 8, "slurm.memory": "14GB", "slurm.time": "75m"}),
        (attempt(busy=0.2), True, {"num_nodes": 1, "slurm.time": "120m"}),
        (attempt(peak=6.9), True, {"cluster.workers": 5, "slurm.memory": "55GB", "slurm.time": "115m"}),
        (attempt(peak=6, note_counts={"memory_kill": 4}), True, {"cluster.workers": 4, "slurm.memory": "63GB"}),
        (attempt(peak=50), True, {"cluster.workers": 1, "slurm.memory": "80GB"}),
        (attempt(peak=6.9, device="gpu"), True, {"cluster.workers": None, "slurm.memory": "88GB"}),
        (attempt(settings=[("memory-limit", "7 GiB", "--memory-limit")]), True, {"cluster.memory_limit": "1463MiB"}),
        (attempt(work=Work([Kind("f", 25)]), unfinished=75), False, {"slurm.time": "300m"}),
        (attempt(platform="vertex"), True, {"slurm.memory": None, "resources.memory": "14GB+"}),
        (attempt(serves=True), True, {"slurm.time": None}),
    ],
)
def test_next_time_fits_what_the_job_used(snapshot, has_succeeded, expected):
    found = {line.key: line.value for line in lines(snapshot, has_succeeded)}
    assert {key: found.get(key) for key in expected} == expected


def first_release(usage, seconds=60, **dask):
    snapshot = AttemptSnapshot(started=1, nodes=[NodeInfo("n1", cpus=4, workers=4, memory_limit=GIB)])
    sample = Sample(
        1 + seconds, {"0": Usage(memory=1, **usage)}, ClusterSample(seen=1, nodes={"0": NodeSample(**dask)})
    )
    return snapshot, [sample], cost.estimate(snapshot, [sample], 1 + seconds)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (first_release({"cpus": 4}, fullest=30), []),
        (first_release({"cpus": 0.2}), ["The CPUs were mostly idle (5% busy on average). Use more partitions"]),
        (first_release({"cpus": 0.2}, seconds=5), []),
        (first_release({"cpus": 4}, fullest=91), ["A worker on n1 reached 91% of its memory limit of 1 GiB"]),
        ((attempt(), [], Bill([NodeBill(0, "n", 60, 4, 1, 4, 0, 1, 54, 1)])), []),
        ((attempt(), [], Bill([NodeBill(0, "n", 60, 4, 2, 4, 240, 240, None, 1)])), ["The job held 2 GPUs on"]),
        ((attempt(device="gpu"), [], Bill([NodeBill(0, "n", 60, 4, 2, 4, 240, 240, None, 1)])), []),
        (
            (attempt(), [], Bill([NodeBill(0, "n", 60, 4, 1, 4, 0, 240, 1.8, 1)])),
            ["The GPUs were mostly idle (3% busy"],
        ),
        (
            (attempt(), [], Bill([NodeBill(0, "n", 60, 4, 0, 4, 240, 1, None, 1)])),
            ["The CPUs were mostly idle (0% busy on average). The tasks mostly waited"],
        ),
    ],
)
def test_advice_comes_only_where_the_figures_call_for_it(job, words):
    assert [tip[: len(start)] for tip, start in zip(advise(*job), words, strict=True)] == words


def test_thinned_samples_of_the_first_release_count_for_the_time_that_each_covers():
    snapshot, samples, age = AttemptSnapshot(started=1, nodes=[NodeInfo("n1", cpus=20, workers=20)]), [], 2
    while age < 24 * 3600:
        busy = 17 * (age > 6 * 3600)
        samples.append(Sample(1 + age, {"0": Usage(busy)}, ClusterSample(running=busy)))
        age += max(2, age / 200)
    bill = cost.estimate(snapshot, samples, 1 + 24 * 3600)
    assert (bill.node_seconds, bill.busy_share, bill.cpu_share) == pytest.approx([24 * 3600, 0.6375, 0.6375], rel=0.01)
