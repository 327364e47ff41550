"""A job's state on this machine: with damaged files, in its first moment, and with very long logs."""

import json
import re
import shutil
import sys

import pytest

from support.harness import ROOT, until, until_exists

HOLD = f"echo holding; {until_exists('release')}"
DAMAGE = {
    "empty": b"",
    "cut short": b'{"format": 1, "sta',
    "zeros": bytes(300),
    "a list": b"[]",
    "too deep": b"[" * 100_000,
    "wrong types": b'{"submitted": "x", "platform": 3, "id": [], "log_dir": 1, "started": "x", "state": 5, "nodes": 7}',
    "a directory": None,
}


def spoil(path, content):
    path.unlink()
    path.mkdir() if content is None else path.write_bytes(content)


@pytest.mark.parametrize("name", ["state.json", "done.json", "done.txt", "job.json", "samples.jsonl"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_no_one_damaged_file_hides_the_verdict(box, capfd, name, damage):
    import curator_cluster as cc
    from curator_cluster.cli import status
    from curator_cluster.render.report import forms

    shutil.copytree(ROOT / "tests/data/job-format-1", box.dir / "job")
    spoil(next(box.dir.rglob(name)), DAMAGE[damage])
    job = cc.open_job(box.dir / "job")
    seen = job.wait(60)
    assert (seen.state, seen.exit_code) == ("failed", 7)
    assert "the task gave 3" in job.logs()
    assert "Failed, exit code 7" in forms.write(forms.read([job._ref]), None).read_text()
    is_named = name in status.as_text(job._ref, seen)
    assert is_named == (name in ("state.json", "done.json", "job.json") and damage != "wrong types")
    assert capfd.readouterr() == ("", "")


def test_following_ends_and_other_jobs_are_listed_beside_a_damaged_one(box):
    box.cli("run", "--mode", "per-node", "sh", "-c", "exit 7").exits(7)
    spoil(next(box.job.rglob("state.json")), b"")
    box.cli("logs", "-f").exits(0)
    box.write("curator-jobs/broken/job.json", "{")
    box.write("curator-jobs/a file", "")
    listed = box.cli("list", "--json").json()
    assert [(job["state"], job["exit_code"]) for job in listed] == [("unknown", None), ("failed", 7)]
    assert "job.json is damaged" in listed[0]["reason"]


def test_job_json_has_one_writer_and_a_failed_read_erases_nothing(box):
    setup = until_exists("go") + '; export LOGDIR="$PWD/elsewhere"'
    box.cli("submit", box.job_file(activate=setup, run=HOLD)).exits(0)
    record = box.job / "job.json"
    before = record.read_bytes()
    record.write_bytes(before[:20])  # as a file server may hand it out for a moment
    box.write("go", "")
    box.cli("logs", "-f").says("job.json is damaged")
    until(lambda: box.cli("status", "--json").json()["state"] == "running", "the job, by its own files")
    assert record.read_bytes() == before[:20]
    record.write_bytes(before)
    box.cli("stop").exits(0).says("interrupted")
    assert record.read_bytes() == before
    assert (box.dir / "elsewhere/done.txt").exists()


def test_a_job_dir_leads_to_the_logs_of_its_newest_job(box):
    for code, flags in ((3, ["--log-dir", "far"]), (4, []), (5, ["--log-dir", "near"])):
        box.cli("run", "--job-dir", "job", *flags, "--mode", "per-node", "sh", "-c", f"exit {code}").exits(code)
        box.cli("wait", "job").exits(code)
    assert json.loads((box.dir / "job/log_dir.json").read_text()) == {"log_dir": "../near"}


@pytest.mark.parametrize("appears", ["job.json", "output.log", "logs/attempts"])
def test_stop_in_a_jobs_first_moment_stops_it(box, appears):
    """The stopper is ready beforehand, so that it comes within a millisecond of that file."""
    script = f"""
        import curator_cluster as cc
        cc.Job
        print("ready", flush=True)
        while not os.path.exists("job/{appears}"):
            pass
        print(cc.open_job("job").stop().exit_code)
    """
    stopper = box.start("python", box.script(script)).says("ready")
    if appears == "logs/attempts":
        box.cli("run", "--job-dir", "job", "--mode", "per-node", "sleep", "999")
    else:
        box.cli("submit", box.job_file(run="sleep 999", cluster={"job_dir": "job", "mode": "per-node"}))
    assert stopper.exits(0).stdout == "ready\n143\n"
    box.cli("wait", "job").exits(143)
    box.assert_clean()


def test_a_job_waits_for_another_on_this_machine_and_can_be_stopped_meanwhile(box):
    def submit(name, run, *after):
        flags = [word for other in after for word in ("--after", other)]
        return box.cli("submit", box.job_file(run=run, secrets={"TOKEN": "s3cret"}), "--set", f"name={name}", *flags)

    submit("a", f"{HOLD}; touch a").exits(0)
    submit("b", 'ls a && [ "$TOKEN" = "s3""cret" ] && exit 3', "a").exits(0).says(
        "a process on this machine waits for a-"
    )
    submit("c", "touch c", "a", "b").exits(0)
    submit("d", "touch d", "a").exits(0)
    submit("e", "touch e", "a").exits(0)
    box.cli("status", "b").exits(0).says("queued: it waits for a-")
    box.cli("stop", "d").exits(0).says("stopped before it started")
    record = json.loads(next(box.dir.glob("curator-jobs/e-*/job.json")).read_text())
    next(process for process in box.processes("deferred") if process.pid == record["submitter"]["pid"]).kill()
    box.cli("wait", "e").exits(125).says("the process that waited to submit it ended")
    box.cli("wait", "a", "--timeout", "0").exits(124).says("has not ended")
    box.cli("wait", "a", "--timeout", "soon").exits(2).says("--timeout='soon' is not valid")
    box.release()
    box.cli("wait", "a", "b", "c", "d").exits(3).says("it never started, because job b-")
    assert [path.name for path in box.dir.glob("?")] == ["a"]
    assert not any(b"s3cret" in path.read_bytes() for path in box.dir.glob("curator-jobs/**/*") if path.is_file())
    submit("f", "true", "no-such-job").exits(2).says("there is no job 'no-such-job'")
    submit("f", "true", "").exits(2).says("an empty name")
    box.assert_clean()


def test_a_job_has_one_name_everywhere(box):
    sent = box.cli("submit", box.job_file(name="Dedup DE", run=f"{HOLD}; exit 4"), "--json")
    name = sent.json()["name"]
    assert (name, sent.json()["title"]) == (box.job.name, "Dedup DE")
    assert f"submitted job {name};" in sent.stderr
    box.release()
    box.cli("wait", "Dedup DE").exits(4).says(f"job {name} failed")
    box.cli("stop", f" {name}\r").exits(0).says(f"job {name} has")
    assert box.cli("status").exits(0).stdout.split()[:2] == ["job", name]
    assert re.search(rf"^{name} +local .* [\d.]+ s +failed", box.cli("list").exits(0).stdout, re.MULTILINE)


def test_submit_with_json_prints_nothing_else_on_standard_output(box):
    file = box.job_file(run="echo from the job; exit 6")
    job = box.cli("submit", file, "--wait", "--json").exits(6)
    assert (json.loads(job.stdout)["exit_code"], job.stderr.splitlines().count("from the job")) == (6, 1)
    assert job.stderr.count("failed (exit code 6)") == 1
    assert "exit 6" in box.cli("submit", file, "--dry-run", "--json").json()["requests"]["local"]


@pytest.mark.parametrize("end", ["\\n", "\\r", ""], ids=["lines", "progress bars", "one line"])
def test_output_that_is_larger_than_the_memory_allowed_passes_through(box, end):
    """The limit is on the submitter alone, and half the size of the output."""
    writer = f"import os\nfor i in range(400): os.write(1, b'%07d{end}' % i * 150_000)"
    file = box.job_file(
        run=f"ulimit -d unlimited; {sys.executable} {box.write('writer.py', writer)}", cluster={"workers": 1}
    )
    file.write_text(json.dumps({**json.loads(file.read_text()), "activate": "ulimit -Sd unlimited"}))

    def limited(words):
        return box.start("bash", "-o", "pipefail", "-c", f"ulimit -Sd 200000; curator-cluster {words} | wc -c")

    assert int(limited(f"submit {file} --wait").exits(0).stdout) > 400 * 2**20
    assert int(limited("logs --role output").exits(0).stdout) > 400 * 2**20
    assert (int(limited("logs -n 5").exits(0).stdout) < 10_000) == bool(end)
