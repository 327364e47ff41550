"""How a job stands, given what its files and its platform say. No process, no file, no clock."""

from pathlib import Path

import pytest

from curator_cluster.errors import Outcome, State, cluster_failed, command_ended
from curator_cluster.jobdir.attempts import AttemptFiles, Marker
from curator_cluster.jobdir.job import Attempt, JobDirectory
from curator_cluster.jobdir.state import AttemptSnapshot, Phase
from curator_cluster.jobs.status.evaluate import judge, judge_array
from curator_cluster.jobs.status.facts import Facts, Scope
from curator_cluster.platforms.base import PlatformState, PlatformStatus
from curator_cluster.platforms.slurm import job_state
from curator_cluster.slurm import queue
from curator_cluster.slurm.queue import SlurmJob

NOW = 10_000
SENT, OWN, ALONE = Scope.SUBMITTED, Scope.ALLOCATION, Scope.CLUSTER
SIGTERM = Outcome(State.INTERRUPTED, 143, "n1 received SIGTERM.")
NOBODY = PlatformStatus(PlatformState.ABSENT)
FORGOTTEN = PlatformStatus(PlatformState.FORGOTTEN, "Slurm no longer lists it")
SILENT = PlatformStatus(PlatformState.UNKNOWN, "Slurm does not answer")
PROCESS, NO_PROCESS = PlatformStatus(PlatformState.RUNNING), PlatformStatus(PlatformState.ENDED, "its process is gone")


def slurm(state, **fields):
    return job_state.of(SlurmJob("7", state, **fields))


def live(step=0, restart=0, phase=Phase.RUNNING, ago=1, lasted=10, marker=None, folder=None, **snapshot):
    """An attempt that was last seen `ago` seconds back."""
    folder = Path(folder or f"/jobs/7.{step}")
    state = AttemptSnapshot(phase=phase, started=NOW - ago - lasted if phase else None, **snapshot)
    attempt = Attempt(folder / f"logs/attempts/7.{restart}.{step}")
    return AttemptFiles(JobDirectory(folder), attempt, state, marker, NOW - ago, (), "7", restart, str(step))


def ended(code, ago=20, phase=Phase.ENDED, **more):
    outcome = code if isinstance(code, Outcome) else command_ended("the command", code)
    return live(phase=phase, ago=ago, marker=Marker(outcome, NOW - ago), **more)


def stale(**more):
    return live(ago=200, **more)


def judged(scope, platform, attempts, **more):
    return judge(Facts(NOW, scope, platform, attempts, **more))


FINAL, OPEN = True, False
# fmt: off
CASES = {
    # A plain `run`, with no platform behind it
    "it runs": (ALONE, NOBODY, [live()], {}, "running", None, OPEN),
    "it starts": (ALONE, NOBODY, [live(phase=Phase.STARTING)], {}, "starting", None, OPEN),
    "its first moment": (ALONE, NOBODY, [], {"created": NOW - 1}, "starting", None, OPEN),
    "it never got past that": (ALONE, NOBODY, [], {"created": NOW - 200}, "killed", 125, FINAL),
    "it failed": (ALONE, NOBODY, [ended(7)], {}, "failed", 7, FINAL),
    "its marker is on its way": (ALONE, NOBODY, [live(phase=Phase.ENDED)], {}, "stopping", None, OPEN),
    "an early marker": (ALONE, NOBODY, [ended(SIGTERM, 1, Phase.STOPPING)], {}, "interrupted", 143, OPEN),
    "killed after its early marker": (
        ALONE, NOBODY, [ended(SIGTERM, 200, Phase.STOPPING)], {}, "interrupted", 143, FINAL
    ),
    "long silent": (ALONE, NOBODY, [stale()], {}, "killed", 125, FINAL),
    "silent on disk, but it answers": (ALONE, NOBODY, [stale()], {"alive": {"7.0.0"}}, "running", None, OPEN),
    "its port is closed": (ALONE, NOBODY, [live()], {"gone": {"7.0.0"}}, "killed", 125, FINAL),
    "no state, and a marker": (ALONE, NOBODY, [ended(7, phase=None)], {}, "failed", 7, FINAL),
    "a new try in the same place": (
        ALONE, NOBODY, [ended(1, folder="/j"), ended(0, 5, step=1, folder="/j")], {}, "succeeded", 0, FINAL
    ),

    # From `submit`, on Slurm
    "queued": (SENT, slurm("PENDING"), [], {}, "queued", None, OPEN),
    "Slurm has started it": (SENT, slurm("RUNNING"), [], {}, "starting", None, OPEN),
    "silent, but Slurm runs it": (SENT, slurm("RUNNING"), [stale()], {}, "running", None, OPEN),
    "it may yet requeue itself": (SENT, slurm("RUNNING"), [ended(SIGTERM)], {}, "stopping", None, OPEN),
    "Slurm may yet requeue a lost node's job": (
        SENT, slurm("RUNNING"), [ended(cluster_failed("x."))], {}, "stopping", None, OPEN
    ),
    "Slurm is cleaning up": (SENT, slurm("COMPLETING"), [ended(0)], {}, "succeeded", 0, OPEN),
    "cancelled, with no marker yet": (SENT, slurm("COMPLETING"), [live()], {}, "stopping", None, OPEN),
    "requeued, and being cleaned up": (
        SENT, slurm("COMPLETING", restarts=1), [ended(SIGTERM)], {}, "queued", None, OPEN
    ),
    "requeued": (SENT, slurm("PENDING", restarts=1), [ended(SIGTERM)], {}, "queued", None, OPEN),
    "requeued and held": (SENT, slurm("SPECIAL_EXIT", restarts=1), [ended(3)], {}, "queued", None, OPEN),
    "started again": (SENT, slurm("RUNNING", restarts=1), [ended(SIGTERM)], {}, "starting", None, OPEN),
    "running again": (SENT, slurm("RUNNING", restarts=1), [ended(SIGTERM), live(restart=1)], {}, "running", None, OPEN),
    "the last attempt decides": (
        SENT, slurm("COMPLETED", restarts=1), [ended(SIGTERM), ended(0, 5, restart=1)], {}, "succeeded", 0, FINAL
    ),
    "cancelled between attempts": (SENT, slurm("CANCELLED", restarts=1), [ended(0)], {}, "interrupted", 143, FINAL),
    "cancelled in the queue": (SENT, slurm("CANCELLED"), [], {}, "interrupted", 143, FINAL),
    "the marker beats Slurm's code": (SENT, slurm("FAILED", status=1), [ended(0)], {}, "succeeded", 0, FINAL),
    "out of time, with no marker": (SENT, slurm("TIMEOUT"), [live()], {}, "interrupted", 143, FINAL),
    "its node failed": (SENT, slurm("NODE_FAIL", status=1), [live()], {}, "failed", 125, FINAL),
    "the marker could not be written": (SENT, slurm("FAILED", status=7), [live()], {}, "failed", 7, FINAL),
    "a code from before the command": (
        SENT, slurm("FAILED", status=1), [live(phase=Phase.STARTING)], {}, "failed", 125, FINAL
    ),
    "its entrypoint never started": (SENT, slurm("FAILED", status=127), [], {}, "failed", 125, FINAL),
    "its entrypoint was killed": (SENT, slurm("FAILED", status=137), [live()], {}, "failed", 125, FINAL),
    "an unmet dependency": (SENT, slurm("CANCELLED", reason="DependencyNeverSatisfied"), [], {}, "failed", 125, FINAL),
    "the same, forgotten": (SENT, FORGOTTEN, [], {"failed_predecessor": "job a failed."}, "failed", 125, FINAL),
    "stopped, and then the other failed": (
        SENT, slurm("CANCELLED"), [], {"failed_predecessor": "x."}, "interrupted", 143, FINAL
    ),
    "forgotten, with a marker": (SENT, FORGOTTEN, [ended(7)], {}, "failed", 7, FINAL),
    "forgotten, with nothing": (SENT, FORGOTTEN, [], {}, "killed", 125, FINAL),
    "unknown here, but alive": (SENT, FORGOTTEN, [live()], {}, "running", None, OPEN),
    "Slurm is down": (SENT, SILENT, [], {}, "unknown", None, OPEN),
    "Slurm is down, the job alive": (SENT, SILENT, [live()], {}, "running", None, OPEN),
    "Slurm is down, the job silent": (SENT, SILENT, [stale()], {}, "unknown", None, OPEN),
    "Slurm is down, and may requeue it": (SENT, SILENT, [ended(SIGTERM)], {}, "interrupted", 143, OPEN),
    "seen from a machine with no Slurm": (SENT, NOBODY, [], {}, "unknown", None, OPEN),

    # From `submit`, elsewhere
    "its process is still ending": (SENT, PROCESS, [ended(7)], {}, "failed", 7, OPEN),
    "its process is gone": (SENT, NO_PROCESS, [live()], {}, "killed", 125, FINAL),
    "stopped in its first moment": (SENT, NO_PROCESS, [], {"is_stop_requested": True}, "interrupted", 143, FINAL),
    "on a cloud": (SENT, PROCESS, [], {"has_files": False}, "running", None, OPEN),
    "its hosts are out of reach": (SENT, SILENT, [live()], {"is_remote": True}, "unknown", None, OPEN),
    "refused": (SENT, NO_PROCESS, [], {"kept": Marker(cluster_failed("no room."))}, "failed", 125, FINAL),

    # A batch script of the user's own
    "the second step runs": (OWN, slurm("RUNNING"), [ended(0), live(1)], {}, "running", None, OPEN),
    "it runs after the first has failed": (OWN, slurm("RUNNING"), [ended(3), live(1)], {}, "running", None, OPEN),
    "between two steps": (OWN, slurm("RUNNING"), [ended(0)], {}, "running", None, OPEN),
    "a step was killed, and the script goes on": (
        OWN, slurm("RUNNING"), [stale()], {"gone": {"7.0.0"}}, "running", None, OPEN
    ),
    "the second step failed": (OWN, slurm("FAILED", status=5), [ended(0), ended(5, 5, step=1)], {}, "failed", 5, FINAL),
    "the first failed, unseen by Slurm": (
        OWN, slurm("COMPLETED"), [ended(3), ended(0, 5, step=1)], {}, "failed", 3, FINAL
    ),
    "side by side, the first to fail": (OWN, FORGOTTEN, [ended(3, 5), ended(4, 9, step=1)], {}, "failed", 4, FINAL),
    "the script failed afterwards": (OWN, slurm("FAILED", status=9), [ended(0)], {}, "failed", 9, FINAL),
    "the same, being cleaned up": (OWN, slurm("COMPLETING", status=9), [ended(0)], {}, "failed", 9, OPEN),
    "out of time afterwards": (OWN, slurm("TIMEOUT", status=-15), [ended(0)], {}, "interrupted", 143, FINAL),
    "srun reports a node that was done without": (
        OWN, slurm("FAILED", status=137), [ended(0, lost=[1])], {}, "succeeded", 0, FINAL
    ),
    "the kernel killed a worker that was replaced": (
        OWN, slurm("OUT_OF_MEMORY", status=125), [ended(0)], {}, "succeeded", 0, FINAL
    ),
    "a bare srun has no script": (
        OWN, slurm("FAILED", status=1, is_batch=False), [ended(0)], {}, "succeeded", 0, FINAL
    ),
    "it failed before its first step": (OWN, slurm("FAILED", status=2), [], {}, "failed", 2, FINAL),
    "it ran no cluster": (OWN, slurm("COMPLETED"), [], {}, "succeeded", 0, FINAL),
    "all was killed": (OWN, slurm("FAILED", status=-9), [live()], {}, "killed", 125, FINAL),
    "suspended for long": (OWN, slurm("SUSPENDED"), [stale()], {}, "suspended", None, OPEN),
    "stopped by a signal": (OWN, slurm("STOPPED"), [stale()], {}, "suspended", None, OPEN),
    "suspended between steps": (OWN, slurm("SUSPENDED"), [ended(0)], {}, "suspended", None, OPEN),
    "just resumed": (OWN, slurm("RUNNING"), [stale()], {"alive": {"7.0.0"}}, "running", None, OPEN),
    "a state that is new to us": (OWN, slurm("STAGE_OUT"), [ended(0)], {}, "running", None, OPEN),

    # One step, or an allocation from inside
    "the step is done": (ALONE, slurm("RUNNING"), [ended(0)], {}, "succeeded", 0, FINAL),
    "the script's failure is not the step's": (ALONE, slurm("FAILED", status=9), [ended(0)], {}, "succeeded", 0, FINAL),
    "the step will run again": (ALONE, slurm("PENDING", restarts=1), [ended(SIGTERM)], {}, "queued", None, OPEN),
    "it did not after all": (ALONE, slurm("FAILED", restarts=1), [ended(SIGTERM)], {}, "interrupted", 143, FINAL),
}


@pytest.mark.parametrize("case", CASES)
def test_the_state_its_code_and_whether_it_is_final(case):
    scope, platform, attempts, more, *expected = CASES[case]
    status = judged(scope, platform, attempts, **more)
    assert [status.state, status.exit_code, status.has_ended] == expected


@pytest.mark.parametrize("state", [*queue.WAITING, *queue.PAUSED, "RUNNING", "COMPLETING", "SIGNALING", "RESIZING"])
def test_no_verdict_is_final_while_slurm_may_still_run_the_job(state):
    for scope in (SENT, OWN):
        for _, _, attempts, *_ in CASES.values():
            assert not judged(scope, slurm(state), attempts).has_ended


@pytest.mark.parametrize(
    ("attempts", "seconds"),
    [
        (
            [
                ended(SIGTERM, 500, lasted=50),
                ended(SIGTERM, 300, restart=1, lasted=50),
                ended(0, 9, restart=2, lasted=29),
            ],
            129,
        ),
        ([ended(SIGTERM, 500, lasted=50), live(restart=1, ago=2, lasted=8)], 60),
        ([stale(lasted=50), ended(0, restart=1, lasted=5)], 55),
        ([ended(0, 20, lasted=30), ended(0, 10, step=1, lasted=30)], 40),  # side by side
        ([ended(7, phase=None)], None),
        ([], None),
    ],
)
def test_the_duration_covers_all_attempts_and_no_time_in_the_queue(attempts, seconds):
    assert judged(OWN, NOBODY, attempts).duration == seconds


@pytest.mark.parametrize(
    ("platform", "left"),
    [
        (slurm("RUNNING", time_left=900), 900),
        (slurm("SUSPENDED", time_left=900), 900),
        (slurm("RUNNING"), None),  # the limit was lifted
        (slurm("PENDING", restarts=1, time_left=900), None),
        (NOBODY, 60),
    ],
)
def test_the_time_left_is_slurms_where_slurm_can_be_asked(platform, left):
    assert judged(OWN, platform, [live(deadline=NOW + 60)]).time_left == left


ELEMENTS = {
    "ok": (slurm("COMPLETED"), [ended(0)]),
    "3": (slurm("FAILED", status=3), [ended(3)]),
    "4": (slurm("FAILED", status=4), [ended(4)]),
    "running": (slurm("RUNNING"), [live()]),
    "queued": (slurm("PENDING"), []),
    "cancelled": (slurm("CANCELLED"), []),
}


@pytest.mark.parametrize(
    ("elements", "size", "expected", "words"),
    [
        (["ok", "running", "queued"], 3, ("running", None, OPEN), "1 queued, 1 running, 1 succeeded"),
        (["3", "queued"], 2, ("queued", None, OPEN), "1 queued, 1 failed"),
        (["ok", "ok"], 2, ("succeeded", 0, FINAL), "all its elements"),
        (["ok", "4", "3"], 0, ("failed", 4, FINAL), "element 7_1: the command exited with code 4"),
        (["ok", "cancelled"], 2, ("interrupted", 143, FINAL), "CANCELLED"),
        (["ok", "ok"], 5, ("interrupted", 143, FINAL), "3 left no trace"),
    ],
)
def test_an_array_has_ended_once_all_its_elements_have(elements, size, expected, words):
    status = judge_array({f"7_{i}": judged(OWN, *ELEMENTS[name]) for i, name in enumerate(elements)}, size)
    assert (status.state, status.exit_code, status.has_ended) == expected
    assert words in status.reason


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "slurm-7.out"),
        ({"element": "5_2"}, "slurm-5_2.out"),
        ({"element": "5_2", "output": "/w/slurm-7.out"}, "slurm-5_2.out"),  # as squeue 22.05 misreports it
        ({"element": "5_2", "output": "/w/%A-%3a-%j.txt"}, "5-002-7.txt"),
        ({"output": "%x.%u.%N.%4j.%%j"}, "de.me.n1.0007.%j"),
        ({"output": "/w/a\\%j"}, "a%j"),
    ],
)
def test_slurms_patterns_give_the_output_file(fields, name):
    assert SlurmJob("7", "RUNNING", name="de", user="me", host="n1", workdir="/w", **fields).outputs() == [
        Path("/w", name)
    ]


def test_accounting_counts_requeues_but_not_an_earlier_job_with_the_same_id():
    def line(job_id, state, code="0:0"):
        return queue.FIELD.join([job_id, job_id, state, code, "1", "2", "3", "c", "me", "de", "/w"])

    lines = [line("7", "COMPLETED"), line("7", "REQUEUED"), line("7.batch", "CANCELLED"), line("7", "FAILED", "5:0")]
    lines += [line("8", "CANCELLED by 1001", "0:15"), line("9", "RUNNING")]
    jobs = queue.parse_sacct("\n".join(lines))
    assert [(job.id, job.state, job.status, job.restarts, job.is_batch) for job in jobs] == [
        ("7", "FAILED", 5, 1, True),
        ("8", "CANCELLED", -15, 0, False),
    ]


@pytest.mark.parametrize(("code", "crashes", "is_hinted"), [(1, 1, True), (1, 0, False), (9, 1, False)])
def test_exit_code_1_of_a_users_script_may_be_sruns_word_for_a_killed_worker(code, crashes, is_hinted):
    status = judged(OWN, slurm("FAILED", status=code), [ended(0, note_counts={"worker_crash": crashes})])
    assert (status.exit_code, "srun also exits 1" in status.reason) == (code, is_hinted)
