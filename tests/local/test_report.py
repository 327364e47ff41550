"""The report of real jobs, and its page."""

import dataclasses
import json
import re

import yaml

from curator_cluster import records
from curator_cluster.jobdir.state import Sample
from curator_cluster.protocol.reports import Usage
from curator_cluster.protocol.work import ErrorGroup, Failure, Kind, TaskInfo, Work
from curator_cluster.render.report import next_time
from support.job_commands import Page
from support.report import GIB, attempt, lines


def test_the_lines_are_a_job_file_that_asks_slurm_for_just_that(box):
    pasted = next_time.as_yaml(lines(attempt()), "slurm")
    assert pasted.count("# ") == 4
    shown = box.cli("submit", box.write("job.yaml", f"run: python x.py\n{pasted}\n"), "--dry-run").exits(0).stdout
    assert {"--nodes=4", "--mem=14336M", "--time=75"} <= set(shown.split())
    elsewhere = yaml.safe_load(next_time.as_yaml(lines(attempt(platform="local")), "local"))
    assert elsewhere == {"num_nodes": 4, "cluster": {"workers": 8}, "resources": {"memory": "14GB+"}}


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
