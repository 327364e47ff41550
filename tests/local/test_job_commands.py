"""Working with a live or finished job from outside."""

import re
import time

import pytest

from curator_cluster.cli import main
from support.harness import HOLDING, kill_at_once, until, until_exists
from support.job_commands import CONNECT, Page


def test_a_live_job_can_be_seen_joined_and_stopped(box):
    job = box.run(HOLDING, "--workers", 2, "--deadline", 2**33).says("holding")
    seen = until(lambda: (info := box.cli("status", "--json").json())["tasks"]["done"] and info)
    assert (seen["state"], seen["workers"], seen["exit_code"]) == ("running", 2, None)
    assert seen["tasks"] == {"done": 1, "running": 0, "waiting": 0, "erred": 0}
    assert seen["time_left"] > 0
    assert seen["last_progress"] > seen["started"]
    shown = box.cli("status").exits(0).stdout
    assert re.search(r"127\.0\.0\.1 +2 of 2 ", shown)
    assert "\x1b" not in shown

    scheduler_file = box.job / "logs/scheduler.json"
    for name in (box.job, box.job.name, scheduler_file):
        assert box.start("python", "-c", CONNECT, name).exits(0).stdout == "2\n"
    plain = f"from distributed import Client; print(Client(scheduler_file='{scheduler_file}').submit(abs, -3).result())"
    assert box.start("bash", "-c", 'eval "$(curator-cluster env)" && python -c "$0"', plain).exits(0).stdout == "3\n"

    following = box.cli("logs", "-f", "--role", "scheduler")
    box.cli("stop", box.job.name).exits(0).says("interrupted")
    job.exits(143)
    assert following.exits(0).stdout.endswith((box.job / "logs/scheduler.log").read_text())
    box.ended("interrupted", 143, "stop")
    box.start("python", "-c", CONNECT).exits(1).says("has ended: interrupted: the command was stopped")
    box.cli("stop").exits(0).says("already ended")


def test_status_says_how_old_the_figures_of_a_silent_scheduler_are(box):
    job = box.run(HOLDING, "--workers", 1).says("holding")
    until(lambda: box.cli("status", "--json").json()["sampled"])
    (scheduler := box.scheduler()).suspend()
    until(lambda: "busy or stuck for" in box.cli("status").exits(0).stdout)
    assert box.cli("status", "--json").json()["sampled"] < time.time() - 5
    scheduler.resume()
    until(lambda: "busy or stuck for" not in box.cli("status").exits(0).stdout)
    box.release()
    job.exits(0)


def test_stop_and_following_outlast_the_early_marker_of_an_interrupted_job(box):
    saving = "signal.signal(signal.SIGTERM, lambda *_: (hold('saved'), Client(name='last'), os._exit(1)))"
    box.run(f"    {saving}{HOLDING}", "--workers", 1, "--grace-period", 120).says("holding")
    following, stopping = box.cli("logs", "-f").says("scheduler.log"), box.cli("stop")
    until((box.job / "logs/done.txt").exists, "the marker")
    assert box.cli("status", "--json").json()["state"] == "interrupted"
    box.write("saved", "")
    stopping.exits(0)
    assert list(box.job.rglob("key.pem")) == []
    following.exits(0).says("Client-last")


def test_exec_reruns_an_edited_script_on_the_live_cluster(box):
    box.run(HOLDING, "--workers", 1).says("holding")
    script = box.script("import rule; sys.exit(Client().submit(rule.code).result())", "later/main.py")
    box.write("later/rule.py", "def code(): return 3")
    box.cli("exec", "--", "python", script).exits(3)
    box.write("later/rule.py", "def code(): return 40")
    box.cli("exec", box.job, "--", "python", script).exits(1).says("the workers hold another rule.py")
    box.cli("exec", box.job, "--restart", "--", "python", script).exits(40)
    box.cli("exec", "--", "no-such-program").exits(127)
    box.cli("exec", "python", script).exits(2).says("put -- before the command")


def test_connect_waits_for_a_job_that_is_starting(box):
    box.run(HOLDING, "--setup", until_exists("go"), "--job-dir", "job")
    until((box.dir / "job/logs/attempts").exists, "the job directory")
    client = box.start("python", "-c", CONNECT, "job").says("job job is starting")
    box.write("go", "")
    assert client.exits(0).stdout == "2\n"


def test_a_job_killed_before_its_marker_is_told_from_a_running_one_and_has_a_report(box):
    markup = "<script>alert(1)</script><img src=x onerror=y>"
    script = box.script(HOLDING)
    box.cli("run", "--profiles-dir", "out", "--", "python", script, markup).says("holding")
    until(lambda: any('"cpus"' in path.read_text() for path in box.job.rglob("samples.jsonl")), "a sample")
    kill_at_once(box.processes())
    until(lambda: not box.processes())
    seen = box.cli("status", "--json").json()
    assert (seen["state"], seen["exit_code"]) == ("killed", None)

    assert box.cli("report").exits(0).stdout == f"{box.dir}/out/report.html\n"
    page = Page((box.dir / "out/report.html").read_text())
    for words in (
        "killed before it could write its done marker",
        markup,
        "all workers are ready",
        "CPUs busy",
        "distributed",
    ):
        assert words in page.text
    assert "svg" in page.tags
    assert (page.tags & {"script", "img", "link"}, page.links) == (set(), [])


def test_a_job_that_never_started_has_a_status_and_a_report(box):
    box.cli("run", "--workers", "<b>many", "true").exits(2)
    box.cli("status").exits(0).says("failed (exit code 2): --workers='<b>many' is not valid")
    report = box.cli("report").exits(0).stdout.strip()
    assert "'<b>many'" in Page((box.dir / report).read_text()).text


def test_unknown_and_ambiguous_jobs_list_the_candidates(box):
    box.cli("status").exits(2).says("there is no job here")
    for step in (1, 2):
        environ = {"SLURM_JOB_ID": 9, "SLURM_STEP_ID": step, "SLURM_STEP_NUM_NODES": 1, "INTERFACE": "lo"}
        box.cli("run", "--mode", "per-node", "sh", "-c", f"exit {step}", env=environ).exits(step)
    box.cli("status", "8").exits(2).says("one of 9.2, 9.1")
    box.cli("status", "9").exits(0).says("failed (exit code 1): step 1: ")
    assert box.cli("status", "--json").json()["exit_code"] == 2
    assert [job["exit_code"] for job in box.cli("list", "--json").json()] == [2, 1]
    assert re.search(r"9\.1 +slurm +9 .* s +failed", box.cli("list").exits(0).stdout)
    names = [box.cli("submit", box.job_file(name="twin", run="true"), "--wait", "--json").json()["name"] for _ in "ab"]
    box.cli("logs", "twin").exits(2).says(f"fits several jobs: name one of {names[1]}, {names[0]}")


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({"DEVICE": "tpu"}, "FAIL  settings     DEVICE='tpu' is not valid: use one of"),
        ({"INTERFACE": "ib9"}, "use one of lo (127.0.0.1)"),
        ({"JOB_DIR": "/dev/null/job"}, "set JOB_DIR to a place that you own"),
        ({"DEVICE": "gpu"}, "or use cpu"),
    ],
)
def test_doctor_gives_the_fix_for_each_failure(box, environ, words):
    box.cli("doctor", env=environ).exits(2).says(words)


@pytest.mark.extras
def test_doctor_checks_limits_and_passes_a_sound_machine(box):
    box.start("bash", "-c", "ulimit -n 100; CPU_WORKER_PER_NODE=32 curator-cluster doctor").exits(2).says("ulimit -Hn")
    sound = box.cli("doctor", env={"CURATOR_CLUSTER_WORKER": 2}).exits(0).says("did you mean CURATOR_CLUSTER_WORKERS?")
    assert "FAIL" not in sound.stdout
    assert sorted(path.name for path in box.dir.rglob("*")) == ["tmp"]


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_help_with_an_example(box, name):
    assert re.search(rf"Examples?:\n.*curator-cluster {name}", box.cli(name, "--help").exits(0).stdout)
