"""The report: its sums, what it says to ask for next time, and its page."""

import dataclasses
import json
import re

import pytest
import yaml
from test_manage import Page

from curator_cluster import records
from curator_cluster.jobdir.bill import Bill, NodeBill
from curator_cluster.jobdir.state import AttemptSnapshot, Phase, Sample
from curator_cluster.jobs import cost
from curator_cluster.protocol.reports import DaskSample, NodeInfo, NodeSample, Usage
from curator_cluster.protocol.work import ErrorGroup, Failure, Kind, TaskInfo, Work
from curator_cluster.render.report import recommendations
from curator_cluster.render.report.advice import advise

GIB = 2**30


def attempt(nodes=4, busy=0.85, peak=1.0, seconds=3600, device="cpu", **rest):
    infos = [NodeInfo(f"n{rank}", rank, "10.0.0.1", device, 8, 64 * GIB, 8, 7 * GIB) for rank in range(nodes)]
    bills = [
        NodeBill(
            rank,
            f"n{rank}",
            seconds,
            8,
            0,
            8,
            8 * seconds * busy,
            8 * seconds * busy,
            None,
            int(8 * peak * GIB),
            [int(peak * GIB)] * 8,
        )
        for rank in range(nodes)
    ]
    given = {"platform": "slurm", "size": nodes, "phase": Phase.ENDED, "started": 1000, "updated": 1000 + seconds}
    return AttemptSnapshot(**{**given, "nodes": infos, "bill": Bill(bills), **rest})


def lines(snapshot, has_succeeded=True):
    return recommendations.lines(
        cost.Cost({"a": snapshot.bill}, [], [], [], False, [], []), snapshot, has_succeeded=has_succeeded
    )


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


def test_the_lines_are_a_job_file_that_asks_slurm_for_just_that(box):
    pasted = recommendations.as_yaml(lines(attempt()), "slurm")
    assert pasted.count("# ") == 4
    shown = box.cli("submit", box.write("job.yaml", f"run: python x.py\n{pasted}\n"), "--dry-run").exits(0).stdout
    assert {"--nodes=4", "--mem=14336M", "--time=75"} <= set(shown.split())
    elsewhere = yaml.safe_load(recommendations.as_yaml(lines(attempt(platform="local")), "local"))
    assert elsewhere == {"num_nodes": 4, "cluster": {"workers": 8}, "resources": {"memory": "14GB+"}}


def first_release(usage, seconds=60, **dask):
    snapshot = AttemptSnapshot(started=1, nodes=[NodeInfo("n1", cpus=4, workers=4, memory_limit=GIB)])
    sample = Sample(1 + seconds, {"0": Usage(memory=1, **usage)}, DaskSample(seen=1, nodes={"0": NodeSample(**dask)}))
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
        samples.append(Sample(1 + age, {"0": Usage(busy)}, DaskSample(running=busy)))
        age += max(2, age / 200)
    bill = cost.estimate(snapshot, samples, 1 + 24 * 3600)
    assert (bill.node_seconds, bill.busy_share, bill.cpu_share) == pytest.approx([24 * 3600, 0.6375, 0.6375], rel=0.01)


def store(box, name, snapshot, samples=(), state="succeeded"):
    snapshot = dataclasses.replace(snapshot, job_id="j", attempt=name, platform="local")
    marker = {"format": 1, "state": state, "exit_code": 0, "reason": "it ended.", "attempt": name}
    box.write(f"job/logs/attempts/{name}/state.json", json.dumps(records.to_json(snapshot)))
    box.write(f"job/logs/attempts/{name}/done.json", json.dumps({**marker, "finished": snapshot.updated}))
    box.write(f"job/logs/attempts/{name}/samples.jsonl", "\n".join(json.dumps(records.to_json(one)) for one in samples))


def test_a_report_adds_up_all_attempts(box):
    def work(path, seconds):
        task = TaskInfo("k", "load", "load", [path], seconds=seconds)
        return Work(
            [Kind("load", 10, 1, 0, 11, 100, seconds)],
            slowest=[task],
            errors=[ErrorGroup("load", "E", count=1, examples=[Failure(task)])],
        )

    store(box, "a", attempt(2, busy=0.1, peak=3, seconds=1000, work=work("/d/first", 9)), state="interrupted")
    store(box, "b", attempt(2, busy=0.5, seconds=3000, started=5000, updated=8000, work=work("/d/second", 7)))
    report = box.cli("report", "job", "--json").json()
    assert (report["node_seconds"], report["busy_share"], report["is_estimate"]) == (8000, 0.4, False)
    assert [(kind["done"], kind["seconds"], kind["longest"]) for kind in report["kinds"]] == [(20, 200, 9)]
    assert [task["inputs"] for task in report["slowest"]] == [["/d/first"], ["/d/second"]]
    assert [(node["seconds"], node["worker_peaks"][0]) for node in report["nodes"]] == [(4000, 3 * GIB)] * 2
    assert [group["count"] for group in box.cli("tasks", "job", "--errors", "--json").json()] == [2]
    box.cli("report", "job", "--text").exits(0).says("2.22 node-hours, workers 40% busy").says("in 2 attempts")
    assert not list(box.dir.rglob("report.html"))


def hundred_nodes(markup=""):
    task = TaskInfo(markup, markup, markup, [markup], markup, markup, markup, 3)
    work = Work(
        [Kind(markup, 1)],
        slowest=[task],
        errors=[ErrorGroup(markup, markup, markup, count=1, examples=[Failure(task, markup)])],
    )
    usage = [{str(rank): Usage((rank + at) % 9, GIB * (1 + rank % 7)) for rank in range(100)} for at in range(200)]
    return attempt(100, work=work, notes=[(1001, markup)]), [
        Sample(1000 + 18 * at, one) for at, one in enumerate(usage)
    ]


def test_the_page_keeps_text_as_text_and_stays_short_at_a_hundred_nodes(box):
    markup = '</td>"><img src=x onerror=y>{{ 7 * 7 }}'
    store(box, "a", *hundred_nodes(markup))
    html = (box.dir / box.cli("report", "job").exits(0).stdout.strip()).read_text()
    page = Page(html)
    assert page.text.count(markup) >= 8
    assert (page.tags & {"script", "img", "link"}, page.links) == (set(), [])
    assert "lowest to highest of 100 nodes" in page.text
    assert re.sub("<details>.*?</details>", "", html, flags=re.DOTALL).count("<tr>") < 50
    assert "n99" in page.text
    assert "The 200 fullest of 800 workers" in page.text
    assert len(html) < 200_000
