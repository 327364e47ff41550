"""A cloud job is never lost, run twice or left billing, whatever happens to the way there."""

import json
import shutil

import pytest

from support.clouds import AS_LIST, job_file, no_cluster_is_billing
from support.harness import until, until_exists

# Its lines are numbered, and it goes on when the test says so.
COUNTS = "seq -f 'line %g' 1 1500; {wait}; seq -f 'line %g' 1501 3000; exit {code}"


def counting(cloud, code=0):
    return job_file(cloud, run=COUNTS.format(wait=until_exists(cloud.dir / "release"), code=code))


def has_each_line_once(output):
    assert [line for line in output.splitlines() if line.startswith("line ")] == [f"line {n + 1}" for n in range(3000)]


def calls(cloud):
    path = cloud.dir / "sky-server/calls"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def go_offline(cloud):
    """Returns once the supervisor has lost its stream, and has asked twice in vain."""
    before = len(calls(cloud))
    switch = cloud.write("sky-server/offline", "")
    until(lambda: len(calls(cloud)) >= before + 2, "two calls")
    return switch


@pytest.mark.parametrize("code", [0, 7])
@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_a_job_outlasts_the_submitters_network_and_loses_no_output(cloud, ends_meanwhile, code):
    job = cloud.cli("submit", counting(cloud, code), "--on", "skypilot", "--wait").says("line 1500\n")
    go_offline(cloud).unlink()
    until(lambda: calls(cloud)[-1][:2] == ["logs", "--tail"], "the new stream")
    switch = go_offline(cloud)
    assert cloud.status()["state"] == "running"
    assert not {"down", "cancel"} & {call[0] for call in calls(cloud)}
    if ends_meanwhile:
        cloud.release()
        until(lambda: list(cloud.dir.glob("sky/*/code")), "the job's end")
    switch.unlink()
    cloud.release()
    has_each_line_once(job.exits(code).stdout)
    no_cluster_is_billing(cloud)
    if code:  # the calls are the same for either
        cloud.start("sky", "check-calls").exits(0)


@pytest.mark.parametrize("ends_meanwhile", [False, True])
@pytest.mark.parametrize(("fault", "ran_on_vertex"), [(None, []), ("full", ["us-a1"])])
def test_a_launch_outlasts_the_submitters_network(cloud, fault, ran_on_vertex, ends_meanwhile):
    hold = cloud.write("sky-server/hold", "")
    words = ["submit", job_file(cloud, run="echo ran"), "--on", "skypilot,vertex", "--wait"]
    job = cloud.cli(*words, env={"FAKE_SKY_FAULT": fault})
    (request,) = until(lambda: list(cloud.dir.glob("sky-server/cc-*.json")), "the request")
    switch = go_offline(cloud)
    if ends_meanwhile:
        hold.unlink()
        until(lambda: "RUNNING" not in request.read_text(), "the launch's end")
    switch.unlink()
    if not ends_meanwhile:
        until(lambda: calls(cloud)[-1][:2] == ["api", "logs"], "the new stream")
        hold.unlink()
    assert (job.exits(0).stdout.count("ran\n"), cloud.vertex.ran) == (1, ran_on_vertex)
    no_cluster_is_billing(cloud)


def test_a_cluster_that_has_gone_meanwhile_is_not_waited_for(cloud):
    job = cloud.cli("submit", counting(cloud), "--on", "skypilot", "--wait").says("line 1500\n")
    switch = go_offline(cloud)
    cloud.release()
    (code,) = until(lambda: list(cloud.dir.glob("sky/*/code")), "the job's end")
    shutil.rmtree(code.parent)  # as --down does
    switch.unlink()
    job.exits(125).says("SkyPilot cannot tell how the job ended")


@pytest.mark.parametrize("fault", ["stuck", "blind"])
def test_a_cluster_is_down_only_if_a_good_listing_lacks_it(cloud, fault):
    job = cloud.cli("submit", job_file(cloud, run="true"), "--on", "skypilot", "--wait", env={"FAKE_SKY_FAULT": fault})
    job.exits(125).says("may be billing: run `sky down cc-")


@pytest.mark.parametrize("supervisor_is_killed", [False, True])
def test_a_stop_before_there_is_a_cluster_cancels_the_launch(cloud, supervisor_is_killed):
    cloud.write("sky-server/hold", "")
    cloud.cli("submit", job_file(cloud, run="true"), "--on", "skypilot").exits(0)
    (request,) = until(lambda: [p for p in cloud.dir.glob("sky-server/cc-*.json") if "pid" in p.read_text()], "it")
    if supervisor_is_killed:
        (process,) = cloud.processes("skypilot.supervisor")
        process.kill()
    cloud.cli("stop").exits(0)
    assert json.loads(request.read_text())["status"] == "CANCELLED"
    cloud.ended("interrupted", 143)  # and so the server has ended
    no_cluster_is_billing(cloud)
    cloud.start("sky", "check-calls").exits(0)


def test_a_stop_that_comes_at_once_is_heard(cloud):
    cloud.write("sky-server/hold", "")
    script = cloud.script("import curator_cluster as cc\nprint(cc.submit({'run': 'true'}, on='skypilot').stop().state)")
    assert cloud.start("python", script).exits(0).stdout == "interrupted\n"
    cloud.ended("interrupted", 143)


def uploads(cloud):
    return list(cloud.dir.glob("vertex/gcs/bucket/s/*"))


@pytest.mark.parametrize("sets_start_early", [False, True])
@pytest.mark.parametrize(
    ("how", "code", "ran"),
    [("stock-out", 0, ["us-b1"]), ("queue", 0, ["us-b1"]), ("preempted", 125, []), ("late-start", 0, ["us-a1"])],
)
def test_a_job_moves_on_if_it_has_not_run_whenever_vertex_sets_its_start(cloud, sets_start_early, how, code, ran):
    cloud.vertex.regions, cloud.vertex.sets_start_early = {"us-a1": how}, sets_start_early
    cloud.cli("submit", job_file(cloud, {"queue_timeout": 1}, run="true"), "--wait").exits(code)
    assert (cloud.vertex.ran, uploads(cloud)) == (ran, [])


def test_the_upload_stays_while_it_is_needed_and_goes_with_nobody_watching(cloud):
    cloud.cli("submit", counting(cloud), "--set", "vertex.regions=us-a1").exits(0)
    until(lambda: cloud.status()["state"] == "running", "the start")
    assert len(uploads(cloud)) == 1
    cloud.release()
    until(lambda: not uploads(cloud), "the removal")


@pytest.mark.parametrize(("how", "run", "code"), [("quota", "true", 125), (None, "exit 3", 3)])
def test_the_upload_of_a_job_that_fails_goes_too(cloud, how, run, code):
    cloud.vertex.regions = {"us-a1": how, "us-b1": how}
    cloud.cli("submit", job_file(cloud, run=run), "--wait").exits(code)
    assert ((cloud.dir / "vertex/gcs/bucket/s").is_dir(), uploads(cloud)) == (True, [])


def submit_native(cloud, script):
    file = cloud.write("config.yaml", AS_LIST)
    args = f"workerPoolSpecs.0.containerSpec.args={json.dumps([script])}"
    cloud.cli("submit", file, "--project", "p", "--set", args).exits(0)
    (sent,) = cloud.vertex.jobs.values()
    until(lambda: sent["state"] in ("JOB_STATE_FAILED", "JOB_STATE_SUCCEEDED"), "the job's end")
    return sent


def test_a_long_log_arrives_whole_with_entries_of_any_kind(cloud):
    odd = ['{"loss": 0.5}', '{"message": {"step": 3}}', '{"message": null}']
    lines = "; ".join(f"echo '{line}'" for line in [*odd, '{"message": "plain", "severity": "INFO"}', "Traceback"])
    submit_native(cloud, f"seq 25000; {lines}; exit 1")
    cloud.cli("wait").exits(1)
    assert (cloud.job / "output.log").read_text().splitlines()[1:] == [
        *map(str, range(1, 25001)),
        *odd,
        "plain",
        "Traceback",
    ]


def test_logs_fetches_what_came_late_or_was_refused(cloud):
    sent = submit_native(cloud, COUNTS.format(wait="true", code=1))
    cloud.vertex.log_answers = [200, 429, 429]
    assert "`logs` tries again" in cloud.cli("wait").exits(1).stderr
    assert "line 3000" not in (cloud.job / "output.log").read_text()
    cloud.vertex.log(sent, "workerpool0-0", textPayload="MemoryError")
    for _ in range(2):
        shown = cloud.cli("logs").exits(0).stdout
        has_each_line_once(shown)
        assert shown.endswith("line 3000\nMemoryError\n")


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_a_plain_tasks_variables_are_its_own(cloud, platform):
    envs = {"DEVICE": "cuda", "JOB_DIR": "results", "RANK": "first"}
    run = 'echo "[$DEVICE $JOB_DIR ${PROTOCOL^^} $RANK $WORLD_SIZE ${SKYPILOT_TASK_ID:+set}]"'
    file = job_file(cloud, run=run, envs=envs, secrets={"PROTOCOL": "https"})
    cloud.cli("submit", file, "--on", platform, "--wait").exits(0).says("[cuda results HTTPS first 1 set]")
