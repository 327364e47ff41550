"""`status`, `stop`, `wait`, `logs` and `list` tell the truth about what real Slurm does to a job."""

import json
import re
import shutil
import time

import psutil
import pytest

from curator_cluster import text
from support.harness import HOLDING, until, until_exists

STEP = "srun curator-cluster run --mode per-node -- sh -c"
HOLD = f"echo holding; {until_exists('release')}"


def batch(slurm, *lines, flags=(), env=None):
    return slurm.queue(*flags, slurm.write("batch.sh", "\n".join(["#!/bin/bash", *lines, ""])), env=env)


def submit(login, *flags, env=None, **content):
    return login.cli("submit", login.job_file(**{"slurm": {"cpus": 1}, **content}), "--json", *flags, env=env).json()


def status(slurm, job, **options):
    return slurm.cli("status", job, "--json", **options).json()


def once(slurm, job, **wanted):
    def fits():
        seen[:] = [status(slurm, job)]
        return wanted.items() <= seen[0].items()

    seen = []
    until(fits, lambda: f"{wanted} in {seen}")
    return seen[0]


def verdicts(parts):
    return [(part["name"], part["state"], part["exit_code"]) for part in parts]


def queued(testbed, *flags):
    return testbed("run", "squeue", "--noheader", "--format=%i", *flags).split()


def count_calls(slurm):
    """Slurm's own commands, behind scripts that note each call. Jobs that were submitted before do not use them."""
    for name in ("squeue", "sacct", "scontrol"):
        script = f'#!/bin/sh\necho {name} >>{slurm.dir}/calls\nexec /usr/bin/{name} "$@"\n'
        slurm.write(f"bin/{name}", script).chmod(0o755)
    slurm.write("calls", "").chmod(0o666)
    slurm.use(slurm.dir / "bin")
    return lambda: (slurm.dir / "calls").read_text().split()


@pytest.mark.parametrize("flags", ["", "--job-dir /$PWD/stage$n"], ids=["usual directories", "its own directories"])
def test_a_job_of_two_steps_runs_until_the_second_has_ended(slurm, flags):
    step = STEP.replace("run --mode", f"run {flags.replace('/$PWD', '$PWD')} --mode")
    job = batch(slurm, f"n=1; {step} true", f"n=2; {step} '{HOLD}; exit 5'", "true")
    slurm.batch_says("holding")
    seen = status(slurm, job)
    assert (seen["state"], seen["exit_code"], seen["has_ended"]) == ("running", None, False)
    assert verdicts(seen["attempts"]) == [(f"{job}.0.0", "succeeded", 0), (f"{job}.0.1", "running", None)]
    assert status(slurm, f"{job}.0")["state"] == "succeeded"
    waiting = slurm.cli("wait", job)
    slurm.release()
    waiting.exits(5).says("failed (exit code 5): step 1: ")
    shown = slurm.cli("status", job).exits(0).stdout
    assert re.search(rf"^{job}\.0 .* s +succeeded.*\n{job}\.1 .* s +failed \(exit code 5\)", shown, re.MULTILINE)


@pytest.mark.parametrize("first", [f"{STEP} '{HOLD}'", f"{STEP} true; {HOLD}"], ids=["in a step", "between steps"])
def test_stop_ends_the_whole_batch_script(slurm, testbed, first):
    job = batch(slurm, first, f"{STEP} 'sleep 999'", "touch finished")
    slurm.batch_says("holding")
    assert status(slurm, job)["state"] == "running"
    slurm.cli("stop", job).exits(0).says("has ended: interrupted")
    assert (queued(testbed), (slurm.dir / "finished").exists()) == ([], False)
    slurm.assert_clean()


def test_a_step_is_stopped_alone_and_so_is_a_cluster_from_inside_its_allocation(slurm, testbed):
    inside = 'until curator-cluster status "$SLURM_JOB_ID" | grep -q "state  running"; do :; done'
    inside += '; curator-cluster stop "$SLURM_JOB_ID"; curator-cluster wait "$SLURM_JOB_ID"; echo "waited: $?"; wait'
    job = batch(slurm, f"{STEP} 'sleep 999' &", inside, f"{STEP} '{HOLD}'", "echo going on", "sleep 999")
    slurm.batch_says("holding")
    assert "waited: 143" in slurm.batch_output
    slurm.cli("stop", f"{job}.1").exits(0).says(f"Slurm job {job} still holds its nodes")
    slurm.batch_says("going on")
    testbed("run", "scancel", job)


def test_a_script_that_fails_after_its_cluster_has_failed_also_once_slurm_has_forgotten_it(slurm, testbed):
    testbed.become(conf="MinJobAge=5")
    job = batch(slurm, f"{STEP} 'echo from the step'", "echo from the script >&2", "exit 9", flags=["--error=e-%4j"])
    slurm.cli("wait", job).exits(9).says("the batch script exited with code 9, after its cluster had succeeded")
    until(lambda: not queued(testbed, "--states=all"), "Slurm to forget the job")
    assert [status(slurm, job)["exit_code"], slurm.cli("list", "--json").json()[0]["exit_code"]] == [9, 9]
    slurm.cli("logs", job, "--role", "output").exits(0).says("from the step").says("from the script")


def test_an_array_is_shown_by_element_and_an_element_is_stopped_alone(slurm, testbed):
    run = f"case $SLURM_ARRAY_TASK_ID in 0) ;; 1) exit 4 ;; *) {HOLD} ;; esac"
    job = batch(slurm, f"{STEP} '{run}'", flags=["--array=0-3%1", "--hold", "--output=slurm-%A_%a.out"])
    assert [status(slurm, name)["state"] for name in (job, f"{job}_0")] == ["queued", "queued"]
    slurm.cli("status", f"{job}_9").exits(2).says("there is no job")
    testbed("run", "scontrol", "release", job)
    once(slurm, f"{job}_2", state="running")
    seen = status(slurm, job)
    assert (seen["state"], seen["job_id"]) == ("running", job)
    assert [element["state"] for element in seen["elements"]] == ["succeeded", "failed", "running", "queued"]
    slurm.cli("status", job).exits(0).says(f"{job}_1").says("failed (exit code 4)")
    slurm.cli("logs", f"{job}_2", "--role", "output").exits(0).says(f"==> slurm-{job}_2.out").says("is ready")

    slurm.cli("stop", f"{job}_2").exits(0)
    once(slurm, f"{job}_3", state="running")  # this one has the array's own id
    assert verdicts(slurm.cli("list", "--json").json()) == [
        (f"{job}_3", "running", None),
        (f"{job}_2", "interrupted", 143),
        (f"{job}_1", "failed", 4),
        (f"{job}_0", "succeeded", 0),
    ]
    slurm.release()
    slurm.cli("wait", f"{job}_3").exits(0)
    slurm.cli("wait", job).exits(4).says(f"element {job}_1: ")


def test_stop_cancels_all_of_an_array(slurm, testbed):
    job = batch(slurm, f"{STEP} '[ $SLURM_ARRAY_TASK_ID = 0 ] || sleep 999'", flags=["--array=0-3%1"])
    once(slurm, f"{job}_1", state="running")
    slurm.cli("stop", job).exits(0).says("has ended: interrupted")
    assert queued(testbed) == []


@pytest.mark.parametrize("how", ["submit", "sbatch"])
def test_a_requeued_job_is_queued_and_stop_cancels_it(slurm, testbed, how):
    job = submit(slurm, run=HOLD)["job_id"] if how == "submit" else batch(slurm, f"{STEP} '{HOLD}'")
    once(slurm, job, state="running")
    waiting = slurm.cli("wait", job)
    testbed("run", "scontrol", "requeuehold", job)
    assert status(slurm, job)["state"] == "queued"
    waiting.says("queued: ")
    slurm.cli("status", job).exits(0).says("requeued 1 time")
    slurm.cli("stop", job).exits(0).says("has ended: interrupted: Slurm ended the job as CANCELLED")
    assert queued(testbed) == []
    waiting.exits(143)


def test_a_job_that_requeues_itself_is_waited_for_and_its_attempts_add_up(slurm):
    run = '[ "$SLURM_RESTART_COUNT" = 2 ] && exit 6; trap "exit 1" USR1; sleep 999 & wait'
    job = submit(slurm, run=run, slurm={"cpus": 1, "time": 2, "warn_before": 114, "requeue": 5})["name"]
    watching = slurm.cli("status", job, "--json", "--watch")
    slurm.cli("wait", job).exits(6)
    states = [json.loads(line)["state"] for line in watching.exits(0).stdout.splitlines()]
    assert "queued" in states
    assert "interrupted" not in states
    seen = status(slurm, job)
    assert [attempt["state"] for attempt in seen["attempts"]] == ["interrupted", "interrupted", "failed"]
    lasted = [json.loads(path.read_text()) for path in slurm.job.glob("logs/attempts/*/state.json")]
    assert seen["duration"] == pytest.approx(sum(state["updated"] - state["started"] for state in lasted))
    slurm.cli("status", job).exits(0).says(f"time   {text.duration(seen['duration'], 600)} in 3 attempts")
    report = slurm.cli("report", job, "--json").json()
    assert len(report["attempts"]) == 3
    assert report["node_seconds"] == pytest.approx(sum(state["bill"]["nodes"][0]["seconds"] for state in lasted))
    assert report["node_seconds"] > seen["duration"]  # each attempt is billed from its batch script's start


def test_a_suspended_job_is_not_killed_and_its_time_left_is_slurms(slurm, testbed):
    job = batch(slurm, f"{STEP} '{HOLD}'", flags=["--time=5"])
    assert once(slurm, job, state="running")["time_left"] <= 300
    testbed("run", "scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert 3000 < status(slurm, job)["time_left"] <= 3600

    testbed("run", "scontrol", "suspend", job)
    until(lambda: {process.status() for process in slurm.guard_and_node()} == {"stopped"}, "the suspension")
    (state,) = slurm.job.glob("logs/attempts/*/state.json")
    state.write_text(json.dumps({**slurm.state(), "updated": time.time() - 1000}))  # as after a long one
    assert [status(slurm, job)["state"], slurm.cli("list", "--json").json()[0]["state"]] == ["suspended"] * 2
    testbed("run", "scontrol", "resume", job)
    assert status(slurm, job)["state"] == "running"
    testbed("run", "scontrol", "suspend", job)
    slurm.cli("stop", job).exits(0).says("has ended")
    assert queued(testbed) == []
    testbed.damaged = True  # Slurm kills a suspended job outright


def test_a_raised_time_limit_moves_the_warning(slurm, testbed):
    job = submit(slurm, run=f"trap 'exit 1' USR1; {HOLD}", slurm={"cpus": 1, "time": 2, "warn_before": 105})["job_id"]
    once(slurm, job, state="running")
    testbed("run", "scontrol", "update", f"JobId={job}", "TimeLimit=60")
    until(lambda: "the time limit has moved" in str(status(slurm, job)["events"]), "the old warning's moment")
    slurm.release()
    slurm.cli("wait", job).exits(0)


def test_no_variable_of_the_users_changes_what_slurm_is_asked(slurm, testbed):
    filters = ("ACCOUNT", "NAMES", "PARTITION", "QOS", "USERS", "LICENSES")
    environ = {f"SQUEUE_{name}": "root" for name in filters} | {"SQUEUE_FORMAT": "%j", "SQUEUE_STATES": "CD"}
    environ |= {f"SCANCEL_{name}": "root" for name in ("ACCOUNT", "NAME", "PARTITION", "USER")}
    environ |= {"SCANCEL_STATE": "RUNNING", "SCANCEL_INTERACTIVE": "1", "SLURM_TIME_FORMAT": "relative"}
    file = slurm.job_file(run="exit 7", slurm={"options": ["--hold"]})
    waiting = slurm.cli("submit", file, "--wait", env=environ).says("queued: PENDING")
    (job,) = queued(testbed)
    environ["SLURM_CLUSTERS"] = "elsewhere"
    assert status(slurm, job, env=environ)["state"] == "queued"
    testbed("run", "scontrol", "release", job)
    waiting.exits(7)
    held = slurm.cli("submit", file, "--json").json()["job_id"]
    slurm.cli("stop", held, env=environ).exits(0).says("stopped before it started")
    assert queued(testbed) == []


def test_a_job_on_another_cluster_is_asked_for_and_cancelled_there(slurm, testbed):
    testbed.become(accounting=1)
    stranger = slurm.queue("--hold", "--wrap=true")
    seen = submit(slurm, run=HOLD, env={"SBATCH_CLUSTERS": "other"})
    assert seen["job_id"] == stranger
    once(slurm, seen["name"], state="running")
    later = submit(slurm, "--after", seen["name"], run="true", env={"SLURM_CLUSTERS": "other"})
    assert later["reason"].startswith("PENDING")
    testbed("run", "scontrol", "--clusters=other", "suspend", seen["job_id"])
    assert status(slurm, seen["name"])["state"] == "suspended"
    testbed("run", "scontrol", "--clusters=other", "resume", seen["job_id"])
    slurm.cli("stop", seen["name"]).exits(0)
    slurm.cli("wait", later["name"]).exits(125)

    # The first release did not keep the cluster. Its job must at least not pass for the one with that id here.
    record = slurm.dir / "curator-jobs" / seen["name"] / "job.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "cluster": None}))
    slurm.cli("stop", seen["name"]).exits(0).says("already ended")
    assert queued(testbed) == [stranger]

    plain = batch(slurm, f"{STEP} true", HOLD, flags=["--clusters=other"]).partition(";")[0]
    slurm.batch_says("holding")
    assert status(slurm, plain)["state"] == "running"
    slurm.cli("stop", plain).exits(0)
    assert (queued(testbed, "--clusters=other"), queued(testbed)) == ([], [stranger])


def test_accounting_tells_how_a_job_ended_that_nobody_watched(slurm, testbed):
    testbed.become(accounting=1, conf="MinJobAge=2")
    failed = batch(slurm, f"{STEP} true", "exit 9")
    never_ran = submit(slurm, run="true", slurm={"options": ["--hold"]})
    testbed("run", "scancel", never_ran["job_id"])
    until(lambda: not queued(testbed, "--states=all"), "Slurm to forget the jobs")
    once(slurm, failed, state="failed", exit_code=9)
    once(slurm, never_ran["name"], state="interrupted", exit_code=143)
    assert {job["exit_code"] for job in slurm.cli("list", "--json").json()} == {9, 143}


def test_a_new_job_with_an_old_jobs_id_is_not_taken_for_it(slurm, testbed):
    testbed("up", 3)
    plain, sent = batch(slurm, f"{STEP} true"), submit(slurm, run="true")
    slurm.cli("wait", plain, sent["name"]).exits(0)
    for path in slurm.dir.rglob("slurm.json"):
        path.unlink()
    (state,) = slurm.dir.glob(f"curator-jobs/{plain}/logs/attempts/*/state.json")
    state.write_text(json.dumps({**json.loads(state.read_text()), "started": time.time() - 1000}))  # as if long ago
    testbed("up", 3)
    assert [slurm.queue("--hold", "--wrap=true") for _ in range(2)] == [plain, sent["job_id"]]
    for name in (slurm.dir / "curator-jobs" / plain, sent["name"]):
        slurm.cli("stop", name).exits(0).says("already ended: succeeded")
    assert len(queued(testbed)) == 2


@pytest.mark.parametrize("submitter", ["stays", "is killed"])
def test_a_job_that_slurm_took_without_an_answer_is_looked_for(slurm, testbed, submitter):
    testbed.become(conf="MessageTimeout=3")
    login = psutil.Process(int((testbed.state / "login/pid").read_text()))
    controller = next(child for child in login.children() if child.name() == "slurmctld")
    controller.suspend()
    job = slurm.cli("submit", slurm.job_file(run="echo ran >> runs; exit 7", slurm={}), "--wait")
    job.says("timed out").says("being looked for")
    if submitter == "is killed":
        slurm.processes("curator-cluster submit")[-1].kill()
        assert slurm.cli("status", "--json").json()["state"] == "unknown"
    controller.resume()
    (job if submitter == "stays" else slurm.cli("wait")).exits(7)
    assert (slurm.dir / "runs").read_text() == "ran\n"
    assert json.loads((slurm.job / "job.json").read_text())["id"] == "1"


@pytest.mark.parametrize("how", ["submit", "job script", "JOB_DIR"])
def test_a_job_is_found_by_its_id_from_any_directory(slurm, how):
    slurm.copy("scripts")
    script = slurm.script(HOLDING)
    if how == "submit":
        job = submit(slurm, run=f"python {script}", cluster={"workers": 1})["job_id"]
    else:
        environ = {"JOB_DIR": slurm.dir / "far/away"} if how == "JOB_DIR" else {}
        job = slurm.queue("--nodes=1", "scripts/start-slurm.sh", "python", script, env=environ)

    def elsewhere(*words):
        return slurm.start("env", "--chdir=/", "curator-cluster", *words)

    elsewhere("exec", job, "--", "python", "-c", "import distributed; distributed.Client()").exits(0)
    seen = elsewhere("status", job, "--json").json()
    assert (seen["state"], len(seen["nodes"])) == ("running", 1)
    assert seen["job_dir"].startswith(str(slurm.dir))
    following = elsewhere("logs", job, "-f").says("holding").says("scheduler.log")
    elsewhere("stop", job).exits(0).says("interrupted")
    following.exits(0)


def test_a_job_directory_that_has_become_read_only_keeps_the_commands_code(slurm):
    run = 'chmod -R a-w "$JOB_DIR"; exit 7'
    slurm.cli("submit", slurm.job_file(run=run, slurm={}), "--wait").exits(7)
    assert not list(slurm.job.rglob("done.*"))
    assert status(slurm, slurm.job)["exit_code"] == 7
    (slurm.job / "output.log").write_text("")  # as where the whole file system has become read-only
    assert status(slurm, slurm.job)["exit_code"] == 7
    shutil.rmtree(slurm.job)
    slurm.cli("submit", slurm.job_file(run=run), "--wait").exits(7)
    slurm.cli("wait").exits(7)


def test_many_jobs_cost_one_question_and_waiting_costs_ever_fewer(slurm, testbed):
    jobs = [submit(slurm, run="true", slurm={"options": ["--hold"]}) for _ in range(3)]
    plain = batch(slurm, f"{STEP} true")
    slurm.cli("wait", plain).exits(0)
    record = json.loads((slurm.dir / "curator-jobs" / jobs[0]["name"] / "job.json").read_text())
    for index in range(3000):
        old = {**record, "id": str(5000 + index), "submitted": record["submitted"] - 1 - index}
        slurm.write(f"curator-jobs/old-{index}/job.json", json.dumps(old))
    calls = count_calls(slurm)

    listed = slurm.cli("list").exits(0).says("the newest 50; --all")
    names = [line.split()[0] for line in listed.stdout.splitlines()[1:]]
    assert names == [plain, *(job["name"] for job in jobs[::-1]), *(f"old-{index}" for index in range(46)), "total:"]
    assert re.search(rf"^{jobs[2]['name']} +slurm +{jobs[2]['job_id']} .* queued", listed.stdout, re.MULTILINE)
    assert len(slurm.cli("list", "--json").json()) == 3004
    assert calls() == ["squeue"] * 4  # for each: our own jobs, and then the ids that were not among them

    slurm.cli("wait", *(job["name"] for job in jobs), "--timeout", 20).exits(124).says("and 2 others too")
    assert len(calls()) <= 4 + 10


def test_a_chain_runs_in_order_and_a_failure_ends_all_that_wait_for_it(slurm, testbed):
    first = submit(slurm, "--set", "name=first", run=f"{HOLD}; touch first")
    second = submit(slurm, "--after", first["job_id"], "--set", "name=second", run="ls first && exit 3")
    third = submit(slurm, "--after", "first", "--after", "second", run="touch third")
    fourth = submit(slurm, "--after", third["job_dir"], run="touch fourth")
    once(slurm, second["name"], reason="PENDING (Dependency)")
    slurm.release()
    waited = slurm.cli("wait", *(job["name"] for job in (first, second, third, fourth))).exits(3)
    waited.says(f"{third['name']} failed (exit code 125): it never started, because job {second['name']} failed")
    waited.says(f"{fourth['name']} failed (exit code 125): it never started, because job {third['name']} failed")
    assert (queued(testbed), list(slurm.dir.glob("[tf][ho]*"))) == ([], [])

    slurm.cli("submit", slurm.job_file(run="true", slurm={}), "--after", "second").exits(125).says("(exit code 3)")
    slurm.cli("submit", slurm.job_file(run="exit 8", slurm={}), "--after", "first", "--wait").exits(8)


def test_a_job_may_wait_for_one_that_requeues_for_a_plain_one_and_for_one_elsewhere(slurm, testbed):
    requeued = submit(slurm, run='[ -n "$SLURM_RESTART_COUNT" ] && touch a || { touch up; sleep 999; }')
    plain = batch(slurm, HOLD, "touch b")
    last = submit(slurm, "--after", requeued["name"], "--after", plain, run="ls a b")
    until((slurm.dir / "up").exists, "the first attempt")
    testbed("run", "scontrol", "requeue", requeued["job_id"])
    here = slurm.cli("submit", slurm.job_file(run="ls a b && touch c"), "--after", last["name"], "--json").json()
    back = submit(slurm, "--after", here["name"], run="ls c")
    assert (back["state"], back["reason"]) == ("queued", f"it waits for {here['name']}")
    slurm.release()
    slurm.cli("wait", back["name"]).exits(0)
    assert status(slurm, back["name"])["job_id"].isdecimal()
    slurm.assert_clean()


def test_a_python_loop_submits_a_sweep_and_one_more_job_and_gets_each_true_code(slurm):
    script = """
        import curator_cluster as cc

        def sweep(codes):
            spec = {"run": "touch done-$CODE-$SLURM_JOB_ID; exit $CODE", "slurm": {"cpus": 1, "time": 5}}
            jobs = [cc.submit({**spec, "name": f"part {i}", "envs": {"CODE": code}}) for i, code in enumerate(codes)]
            merge = {"run": "exit $((40 + $(ls done-0-* | wc -l)))", "slurm": {}}
            jobs.append(cc.submit(merge, after=jobs))
            assert all(cc.open_job(job.id).directory == job.directory for job in jobs)
            return [job.wait().exit_code for job in jobs]

        print(json.dumps([sweep([0] * 5), sweep([0, 3, 125, 2, 255])]))
    """
    job = slurm.start("python", slurm.script(script))
    assert job.json() == [[0, 0, 0, 0, 0, 45], [0, 3, 125, 2, 255, 125]]
    assert job.stderr == ""
