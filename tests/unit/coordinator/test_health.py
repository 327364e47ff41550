"""What the coordinator says and does about the user's tasks, and its bill. No process, no clock."""

import dataclasses
import re
import signal

import pytest

from curator_cluster.coordinator.rules import events
from curator_cluster.coordinator.rules.clock import Clock
from curator_cluster.coordinator.rules.health.progress import ShardProgress, rate_in_words
from curator_cluster.coordinator.rules.membership import Tick
from curator_cluster.errors import cluster_failed, command_ended, interrupted
from curator_cluster.protocol.engine_messages import RestartWorker, Sampled
from curator_cluster.protocol.messages import Alive, Ended
from curator_cluster.protocol.reports import ClusterSample, Usage
from curator_cluster.protocol.work import (
    ErrorGroup,
    Failure,
    Fate,
    Kind,
    NodeLoad,
    Shards,
    ShardsState,
    TaskInfo,
    Trouble,
    TroubledWorker,
    Unrunnable,
    Work,
)
from curator_cluster.render import bill_text
from curator_cluster.render.bill_text import hours
from curator_cluster.render.task_text import still_running
from support.coordinator import Job

TASK = TaskInfo("load-1", "load", "load", ["/d/7.jsonl"], node="n2", worker="n2-1-0")
BUSY = ClusterSample(workers=6, clients=1, seen=9, running=1, busy=True)
WAITING = dataclasses.replace(BUSY, running=0, waiting=1)
IDLE = ClusterSample(workers=6, clients=1, seen=9)
STUCK = Unrunnable(TASK, {"MODEL": 1})


def work(done=50, pending=10, age=None, running=1, runs=None, **rest):
    oldest = [dataclasses.replace(TASK, seconds=age)] if age else []
    runs = done if runs is None else runs
    return Work([Kind("load", done, 0, pending, runs, 20.0 * runs)], 6, running if age else 0, oldest, **rest)


def troubled(trouble, **rest):
    return [TroubledWorker("n2-1-0", "n2", trouble, 900 * 2**20, 2**30, **rest)]


def restarts(job):
    return [action for action in job.actions if isinstance(action, RestartWorker)]


@pytest.mark.parametrize(
    ("sample", "seen", "words", "restarted"),
    [
        (BUSY, work(age=200), "load on /d/7.jsonl (on n2) has run for 3 min, where others of its kind take 20 s", 0),
        (BUSY, work(done=0, age=200), "while 5 of 6 worker threads idle", 0),
        (BUSY, work(age=200, running=6), "has run for 3 min", 0),  # all hang
        (BUSY, work(done=0, age=200, running=6), None, 0),  # all are long, and none has ended yet
        (BUSY, work(age=100), None, 0),
        (BUSY, dataclasses.replace(work(age=200), kinds=[Kind("load", 5, 0, 1, 5, 900)]), None, 0),
        (WAITING, work(troubled=troubled(Trouble.PAUSED)), "has been paused for 2 min (--stall-timeout)", 1),
        (BUSY, work(troubled=troubled(Trouble.PAUSED, task=TASK)), None, 0),
        (IDLE, work(pending=0, troubled=troubled(Trouble.PAUSED)), None, 0),
        (
            BUSY,
            work(troubled=troubled(Trouble.FROZEN, task=TASK)),
            "frozen for 2 min (--stall-timeout) in task load",
            1,
        ),
        (BUSY, work(troubled=troubled(Trouble.SILENT, task=TASK)), "has not answered for 2 min", 0),
        (BUSY, work(unrunnable=STUCK), "warning: task load on /d/7.jsonl has waited 2 min", 0),
        (IDLE, work(pending=0), None, 0),  # the script works by itself for a while
        (IDLE, work(pending=0, has_other_cluster=True), "while the script uses its own cluster", 0),
        (ClusterSample(workers=6), Work(), "and the script is not connected", 0),
        (ClusterSample(workers=6, clients=1), Work(), "and has never run a task", 0),
    ],
)
def test_a_stall_gets_one_diagnosis_after_the_timeout_and_slow_work_gets_none(sample, seen, words, restarted):
    job = Job(progress=0)
    job.wait(230, sample, seen)
    said = [line for line in job.said.splitlines() if line]
    assert len(said) == bool(words)
    assert not words or words in said[0]
    assert (len(restarts(job)), job.verdict) == (restarted, None)


@pytest.mark.parametrize(
    "seen", [work(troubled=troubled(Trouble.FROZEN)), work(unrunnable=STUCK), work(pending=0, has_other_cluster=True)]
)
def test_a_break_starts_the_wait_anew_and_a_silent_scheduler_proves_nothing(seen):
    job, sample = Job(progress=0), WAITING if seen.pending else IDLE
    for _ in range(3):
        job.wait(100, sample, seen)
        job.wait(2, BUSY, work())
    job.wait(1, sample, seen)
    job.wait(500)
    assert (job.said, restarts(job), job.verdict) == ("", [], None)


def test_a_paused_worker_that_still_spills_is_left_alone():
    job = Job(progress=0)
    for spilled in range(5):
        job.wait(100, WAITING, work(troubled=troubled(Trouble.PAUSED, spilled=spilled)))
    assert restarts(job) == []


@pytest.mark.parametrize(("gain", "verdict"), [(0, ("failed", 125)), (1, None)])
def test_restarts_go_on_only_while_the_work_gains_by_them(gain, verdict):
    job = Job(progress=0)
    for turn in range(6):
        job.wait(125, WAITING, work(done=50 + gain * turn, troubled=troubled(Trouble.PAUSED)))
        job.wait(2, BUSY, work())
    assert (job.verdict, len(restarts(job))) == (verdict, 3 if verdict else 6)


@pytest.mark.parametrize(("command", "verdict"), [("x", ("failed", 125)), (None, None)])
def test_a_task_that_cannot_run_ends_a_script_once_nothing_else_runs_and_never_a_notebook(command, verdict):
    job = Job(command=command)
    job.wait(300, BUSY, work(unrunnable=STUCK))
    job.wait(119, WAITING, work(unrunnable=STUCK))
    assert job.verdict is None
    job.wait(5, WAITING, work(unrunnable=STUCK))
    assert job.verdict == verdict
    assert job.said.count("--resources MODEL=1") == 1


def test_an_overdue_task_is_ended_once_and_again_only_if_it_outlasts_that():
    job = Job(task_timeout=60)
    job.wait(5, BUSY, work(age=59))
    assert restarts(job) == []
    job.wait(25, BUSY, work(age=61))
    assert restarts(job) == [RestartWorker("n2-1-0", True, "load-1", "it ran for more than 60 s (--task-timeout)")]
    job.wait(10, BUSY, work(age=90, troubled=troubled(Trouble.SILENT)))
    assert [order.can_hand_over for order in restarts(job)] == [True, False]


def test_progress_comes_at_a_calm_pace_with_its_rate_and_time_to_go():
    job = Job()
    for second in range(1, 92):
        job.wait(1, BUSY, work(done=2 * second, pending=1000 - 2 * second))
    assert len(job.said.splitlines()) == 3
    assert job.said.splitlines()[-1] == "progress: load 178 of 1,000; 2.0 tasks/s; about 7 min to go"


def test_progress_slows_down_while_nothing_moves_and_is_silent_with_nothing_to_do():
    job = Job(stall_timeout=10**6)
    job.wait(3600, BUSY, work(age=50))
    assert 8 <= len(job.said.splitlines()) <= 12
    assert "no task has finished for 5" in job.said.splitlines()[-1]
    assert "running: load on /d/7.jsonl (on n2)" in job.said.splitlines()[-1]
    job.actions.clear()
    job.wait(32, BUSY, work(done=51))
    assert "load 51 of 61" in job.said
    job.actions.clear()
    job.wait(3600, IDLE, work(pending=0))
    assert job.said == ""


@pytest.mark.parametrize(
    ("pending", "age", "ending"),
    [
        (2, 45, "about 1 s to go, but load on /d/7.jsonl (on n2) has been running for 45 s"),
        (2, 5, "about 1 s to go"),
        (1200, 45, "about 10 min to go"),
    ],
)
def test_the_time_to_go_does_not_hide_a_straggler(pending, age, ending):
    job = Job()
    for second in range(1, 32):
        job.wait(1, BUSY, work(done=2 * second, pending=pending, age=age))
    assert job.said.endswith(ending)


@pytest.mark.parametrize("seconds_each", [1, 2, 4])
def test_a_loop_of_short_computations_gets_progress_too(seconds_each):
    job = Job()
    for second in range(1, 101):
        job.wait(1, BUSY, work(done=100 * second, pending=10 * (second % seconds_each)))
    lines = job.said.splitlines()
    assert len(lines) == 3
    assert re.fullmatch(r"progress: 9,[36]00 tasks done so far; the script has submitted no more", lines[-1])


@pytest.mark.parametrize(("rate", "words"), [(1234.5, "1,234 tasks/s"), (0.5, "30 tasks/min"), (0.001, "3.6 tasks/h")])
def test_a_rate_has_a_unit_that_suits_it(rate, words):
    assert rate_in_words(rate) == words


def group(error, fate=Fate.RAISED):
    return ErrorGroup("load", error, fate=fate, count=1, examples=[Failure(TASK, "why")])


@pytest.mark.parametrize(
    ("outcome", "errors", "in_reason", "in_detail"),
    [
        (
            command_ended("it", 1),
            [group("Early"), group("Late")],
            "(on n2) failed with Late.",
            "failed with Early: why",
        ),
        (
            command_ended("it", 1),
            [group("died", Fate.KILLED_WORKER), group("K", Fate.GIVEN_UP)],
            "worker died.",
            "given up",
        ),
        (command_ended("it", 1), [], "it exited with code 1.", "had been running for 50 s"),
        (command_ended("it", 0), [group("E")], "it exited with code 0.", ""),
        (cluster_failed("n2 died."), [group("E")], "n2 died.", "failed with E"),
        (interrupted(signal.SIGTERM, "n1"), [], "out of time.", "load on /d/7.jsonl (on n2) had been running"),
    ],
)
def test_the_verdict_has_the_schedulers_last_account_and_blames_only_a_failed_command(
    outcome, errors, in_reason, in_detail
):
    job = Job()
    job.wait(1, BUSY, work(age=50))
    job.tell(0, Ended(outcome))
    job(Sampled(IDLE, work(pending=0, errors=errors)))
    job(events.Finished())
    assert job.rules.verdict.reason.endswith(in_reason)
    assert in_detail in job.rules.verdict.detail
    assert bool(job.rules.verdict.detail) == bool(in_detail)


@pytest.mark.parametrize("is_known_in_time", [True, False], ids=["before the command ends", "only after"])
@pytest.mark.parametrize(
    "failure",
    [
        Sampled(BUSY, work(age=50, errors=[group("E")])),
        Shards("clean", "/out", 9, failed=1, failures=[("/d/1.jsonl", "E")], state=ShardsState.FAILED),
    ],
    ids=["a task", "a shard"],
)
def test_a_command_that_dies_of_one_input_blames_none_that_was_running_beside_it(failure, is_known_in_time):
    job = Job()
    job.wait(1, BUSY, work(age=50))
    ended = events.Received(0, Ended(command_ended("it", 1)))
    for event in (failure, ended) if is_known_in_time else (ended, failure):
        job(event)
    job(events.Finished())
    assert "failed" in job.rules.verdict.detail
    assert "had been running" not in job.rules.verdict.detail


@pytest.mark.parametrize(
    ("function", "state", "is_named"),
    [
        ("load", ShardsState.OUT_OF_TIME, False),
        ("load", ShardsState.FINISHED, False),
        ("load", ShardsState.RUNNING, True),
        ("load", ShardsState.FAILED, True),  # as by Ctrl-C, which waits for none
        ("clean", ShardsState.FINISHED, True),
    ],
)
def test_a_shard_that_finished_after_the_last_sample_is_not_named_as_running(function, state, is_named):
    job = Job()
    job.wait(1, BUSY, work(age=50))
    job(Shards(function, "/out", 9, done=4, state=state))
    job.tell(0, Ended(command_ended("it", 75)))
    job(events.Finished())
    assert ("had been running" in job.rules.verdict.detail) == is_named


@pytest.mark.parametrize(("fails_after_the_warning", "state"), [(False, "interrupted"), (True, "failed")])
def test_a_failed_call_that_the_script_has_caught_does_not_explain_its_death_by_the_warning(
    fails_after_the_warning, state
):
    job = Job(deadline=120, warn_before=60)
    failed = Shards("clean", "/out", 9, 4, failed=1, failures=[("/d/1.jsonl", "E")], state=ShardsState.FAILED)
    steps = [lambda: job(failed), lambda: job.wait(70, BUSY, work())]
    for step in steps[::-1] if fails_after_the_warning else steps:
        step()
    job.tell(0, Ended(command_ended("it", 1 if fails_after_the_warning else 138)))
    verdict = job.rules.verdict
    assert (verdict.state, verdict.out_of_time, "1.jsonl" in verdict.reason) == (
        state,
        state != "failed",
        state == "failed",
    )


@pytest.mark.parametrize(
    ("done", "call", "status", "code", "is_requeued"),
    [
        (10, ShardsState.OUT_OF_TIME, 75, 75, True),
        (10, ShardsState.FAILED, 1, 1, False),
        (10, ShardsState.RUNNING, -signal.SIGKILL, 137, False),
        (60, ShardsState.FINISHED, 1, 1, False),
        (60, ShardsState.FINISHED, 0, 0, False),
        (0, ShardsState.RUNNING, None, 143, False),
        (10, ShardsState.RUNNING, None, 143, True),
    ],
    ids=["drains", "fails", "is killed", "crashes later", "finishes", "finishes nothing", "is cut off"],
)
def test_which_endings_after_the_warning_earn_a_requeue(done, call, status, code, is_requeued):
    job = Job(deadline=120, warn_before=60)
    job(Shards("clean", "/out", 60))
    job.wait(70, BUSY, work())
    job(Shards("clean", "/out", 60, done, state=call, took_warning=True))
    if status is None:
        job.wait(45, BUSY, work())
    else:
        job.tell(0, Ended(command_ended("it", status)))
    job(events.Finished())
    verdict = job.rules.verdict
    assert (verdict.exit_code, verdict.out_of_time) == (code, is_requeued)
    assert ("finished no shard, so it is not requeued" in verdict.reason) == (done == 0)


def test_a_call_that_has_stopped_for_the_time_limit_ends_the_job_once_no_other_call_runs():
    job, running = Job(), Shards("other", "/other", 9, done=1)
    job(running), job(Shards("clean", "/out", 9, done=4, state=ShardsState.OUT_OF_TIME))
    assert not job.rules.verdict
    job(dataclasses.replace(running, state=ShardsState.FINISHED))
    job.tell(0, Ended(command_ended("it", 0)))
    assert (job.rules.verdict.exit_code, job.rules.verdict.out_of_time) == (75, True)


def test_the_time_to_go_counts_bytes():
    """Ten shards of 100 MB took a second each, and ninety of 10 MB are left."""
    clock, lines = Clock(), []
    progress = ShardProgress(10, clock)
    for done in range(1, 11):
        progress.shards = Shards("f", total=100, done=done, bytes_done=done * 100, bytes_left=1900 - done * 100)
        clock.advance(1, done)
        lines.append(progress.line(work()))
    assert lines[-1] == "progress: f 10 of 100; 1.0 shards/s; about 9 s to go"


def test_a_marker_that_another_node_wrote_stays_as_it_is():
    job = Job()
    job.wait(1, BUSY, work(age=50, errors=[group("E")]))
    job(events.VerdictFound(theirs := cluster_failed("rank 0 fell silent.")))
    job(events.Finished())
    assert job.rules.verdict == theirs


def test_six_idle_hours_and_eighteen_at_85_percent_are_64_percent_busy():
    job = Job(silence_timeout=10**6)
    for node in job.rules.roster.nodes.values():
        node.info = dataclasses.replace(node.info, threads=10, cpus=10, gpus_held=8)
    for now in range(5, 24 * 3600 + 1, 5):
        job(Tick(5, now))
        for rank in range(3):
            job.tell(rank, Alive(Usage(cpus=8.5 * (now > 6 * 3600), gpu_busy=85 * (now > 6 * 3600))))
    job(Sampled(IDLE, loads={str(rank): NodeLoad(8.5 * 18 * 3600) for rank in range(3)}))
    bill = job.rules.usage.bill()
    assert (bill.busy_share, bill.cpu_share, bill.gpu_share) == pytest.approx([0.6375] * 3)
    assert bill_text.of_one_attempt(bill) == (
        "Bill: 3 nodes for 24 h 0 min, 72.0 node-hours, 576 GPU-hours, workers 64% busy, GPUs 64% busy."
    )


def test_the_bill_follows_the_clock_but_not_through_a_suspension_and_stops_for_a_lost_node():
    job = Job(min_nodes=1)
    for now in (1, 3, 5, 5000, 5001, 10, 11):  # late ticks, a suspension, and a clock that is set back
        job(Tick(1, now))
    job.tell(2, Ended(cluster_failed("broken.")))
    job(Tick(1, 12))
    assert [node.seconds for node in job.rules.usage.bill().nodes] == [10, 10, 9]


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0, "0"), (5, "0.00139"), (90, "0.0250"), (5400, "1.50"), (36e6, "10,000")]
)
def test_hours_have_three_digits(seconds, shown):
    assert hours(seconds) == shown


@pytest.mark.parametrize(
    ("oldest", "running", "beginnings"),
    [([], 0, []), ([], 2, []), ([TASK], 1, ["task load"]), ([TASK], 3, ["task load", "and 2"])],
)
def test_younger_tasks_are_counted_only_after_one_that_is_named(oldest, running, beginnings):
    lines = still_running(Work(running=running, oldest=oldest))
    assert [" ".join(line.split()[:2]) for line in lines] == beginnings
