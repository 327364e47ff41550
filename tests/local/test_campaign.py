"""Several jobs as one campaign: their report, their rows in `list`, and a limit on how many run."""

import json
import re

import pytest
import yaml

import curator_cluster as cc
from support.harness import until
from support.pipeline import HOLD, logged, step
from support.record import make

FILTER = """
    import curator_cluster as cc
    def clean(source, target):
        target.write_text("")
        return {"read": 10, "kept": int(os.environ["KEPT"])}
    cc.map_shards(clean, "in", "out-" + os.environ["LANGUAGE_ID"])
"""


def test_several_jobs_give_one_bill_one_funnel_and_their_differences(box):
    make(box.dir, {"in/a.txt": "x" * 1000, "in/b.txt": "x" * 1000})
    file = box.job_file(run=f"python {box.script(FILTER)}", envs={"SAME": 1}, cluster={"workers": 1})
    settings = [("en", 7), ("<b>de", 3), ("en", 7)]  # the last skips all that the first has done
    jobs = [
        box.cli("submit", file, "--wait", "--json", f"--env=LANGUAGE_ID={name}", f"--env=KEPT={kept}").json()["job_dir"]
        for name, kept in settings
    ]
    report = box.cli("report", *jobs, jobs[0], "--json").json()
    assert report["counters"] == {"read": 40, "kept": 20} and report["funnel"][0]["function"] == "clean"
    assert [row["settings"] for row in report["jobs"]] == [
        {"envs.LANGUAGE_ID": name, "envs.KEPT": str(kept)} for name, kept in settings
    ]
    listed = [job["node_seconds"] for job in box.cli("list", "--json").json()]
    assert listed[::-1] == [row["node_seconds"] for row in report["jobs"]] and min(listed) > 0
    assert report["node_seconds"] == pytest.approx(sum(listed), abs=0.02)
    first, _, last = report["jobs"]
    assert (
        first["bytes_per_second"] == pytest.approx(2000 / first["node_seconds"], rel=0.01)
        and not last["shards_per_second"]
    )

    table = box.cli("list").exits(0).stdout
    assert "LANGUAGE_ID=<b>de KEPT=3" in table and "SAME" not in table
    assert float(re.search(r"total: (\S+) node-hours", table)[1]) == pytest.approx(sum(listed) / 3600, abs=1e-5)
    assert re.search(r"clean +kept +20", box.cli("report", *jobs, "--text").exits(0).stdout)
    assert box.cli("report", *jobs, "-o", "new/all.html").exits(0).stdout == f"{box.dir}/new/all.html\n"
    assert "<td>&lt;b&gt;de</td>" in (box.dir / "new/all.html").read_text()
    assert not list(box.dir.rglob("profiles/*"))
    assert cc.report(jobs, box.dir / "all.json") == report == json.loads((box.dir / "all.json").read_text())
    assert cc.open_job(jobs[0]).report(box.dir / "one.txt")["node_seconds"] == first["node_seconds"]
    assert re.search(r"speed +[\d.]+ shards and", (box.dir / "one.txt").read_text())


def test_a_swept_variable_comes_before_what_an_earlier_job_file_lacked_and_the_funnel_keeps_its_order(box):
    make(box.dir, {"in/a.txt": "x"})
    run, plain = f"python {box.script(FILTER)}", {"cluster": {"workers": 1}, "envs": {"LANGUAGE_ID": "en", "KEPT": 1}}
    box.cli("submit", box.job_file(run="true"), "--wait").exits(0)
    stages = [{"name": "first", "run": run}, {"name": "second", "run": run, "envs": {"LANGUAGE_ID": "de"}}]
    file = box.job_file(stages=stages, **plain)
    box.cli("submit", file, "--wait").exits(0)
    box.cli("submit", file, "--wait", "--to", "first", "--env", "KEPT=2").exits(0)
    assert re.search(r"local +KEPT=2  ", box.cli("list").exits(0).stdout.splitlines()[1])
    report = box.cli("report", *(box.dir / "curator-jobs").iterdir(), "--json").json()
    assert next(iter(report["jobs"][0]["settings"])) == "envs.KEPT"
    assert [(step["stage"], step["counters"]["kept"]) for step in report["funnel"]] == [("first", 2), ("second", 1)]


def test_each_stage_has_its_speed_and_its_lines_for_next_time_which_submit_takes(box):
    make(box.dir, {f"in/{name}.txt": "x" * 500 for name in "abc"})
    run = f"python {box.script(FILTER)}"
    stages = [{"name": "v1.0: en", "run": run, "cluster": {"workers": 2}}, {"name": "other", "run": "true"}]
    file = box.job_file(envs={"KEPT": 1, "LANGUAGE_ID": "en"}, cluster={"workers": 1}, stages=stages)
    box.cli("submit", file, "--wait").exits(0)
    report = box.cli("report", "--json").json()
    first, second = report["stages"]
    assert first["shards_per_second"] == pytest.approx(3 / first["duration"], rel=0.02)
    assert first["bytes_per_second"] == pytest.approx(500 * first["shards_per_second"], rel=0.01)
    assert second["shards_per_second"] is None
    assert box.cli("report", box.job, box.job, "--json").json()["funnel"][0]["stage"] == "v1.0: en"
    lines = {line["key"]: line["value"] for line in report["next_time"]}
    assert (lines["num_nodes"], lines["stages.0.cluster.workers"], lines["slurm.time"]) == (1, 2, "5m")
    sets = [f"--set={key}={value}" for key, value in lines.items() if key != "slurm.time"]
    box.cli("submit", file, *sets, "--dry-run").exits(0)
    said = box.cli("report", "--text").exits(0).stdout
    assert "shards/s  bytes/s" in said
    pasted = yaml.safe_load(said.partition("Next time\n")[2].partition("\n\n")[0])
    assert pasted["stages"][0] == {"name": "v1.0: en", "cluster": {"workers": 2}}


def test_a_sweep_from_python_runs_only_so_many_and_goes_on_after_a_failure(box):
    sweep = f"""
        import curator_cluster as cc
        for name in "abc":
            cc.submit({{"name": name, "stages": [{step("x", HOLD + "; exit 3")}]}}, max_running=2)
    """
    box.start("python", box.script(sweep)).exits(0)
    until(lambda: len(logged(box)) == 2)
    assert (box.status("c")["state"], box.status("c")["reason"][:15]) == ("queued", "it waits for a-")
    box.release(), box.cli("wait", "c").exits(3)
    assert len(logged(box)) == 3
