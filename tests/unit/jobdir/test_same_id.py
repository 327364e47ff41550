"""Which attempts in a job directory belong to a job, when others have the same id."""

import json
import time

import pytest

from curator_cluster.errors import Outcome, Problem, State, cluster_failed
from curator_cluster.jobdir.job import Layout
from curator_cluster.jobdir.state import AttemptSnapshot, StageState
from curator_cluster.jobdir.writer import AttemptWriter
from curator_cluster.machine.placement import Placement
from curator_cluster.settings import resolve

SUCCESS = Outcome(State.SUCCEEDED, 0, "it is done.")


def attempt(folder, name, submitted=None, finished=None):
    """Rank 0's writer once it has begun, and what it takes for finished."""
    (folder / "job.json").write_text(json.dumps({"submitted": submitted} if submitted else {}))
    placement = Placement("slurm", name.partition(".")[0], name)
    writer = AttemptWriter(Layout.of(resolve({"job_dir": str(folder)}, {}), placement), placement)
    writer.attempts.set_older_job_aside()
    found = writer.attempts.finished_stages()
    stages = [StageState(finished, has_succeeded=True)] if finished else []
    writer.make_directories()
    writer.begin(AttemptSnapshot(placement.job_id, name, started=time.time(), stages=stages, submitted=submitted))
    return writer, found


@pytest.mark.parametrize(
    ("earlier", "ours", "expected"),
    [
        ([("7.0.0", 1)], ("7.1.0", 1), {"7.0.0"}),
        ([("7.0.0", 1), ("7.1.0", 1)], ("7.3.0", 1), {"7.0.0", "7.1.0"}),
        ([("7.0.0", None)], ("7.1.0", 1), {"7.0.0"}),  # the release before noted no `submitted`
        ([("70.0.0", 1)], ("7.1.0", 1), set()),
        ([("7.0.0", 1)], ("7.0.0", 2), set()),
        ([("7.0.0", 1)], ("7.1.0", 2), set()),  # the new job's first attempt never began
        ([("7.0.0", 1), ("7.1.0", 1)], ("7.0.0", 1), set()),  # the same batch script, sent again by hand
        ([("7.0.0", None), ("7.1.0", None), ("7.0.0", None)], ("7.1.0", None), {"7.0.0"}),
    ],
)
def test_which_attempts_are_a_jobs_own(tmp_path, earlier, ours, expected):
    for name, submitted in earlier:
        attempt(tmp_path, name, submitted, finished=name)[0].finish(SUCCESS)
    writer, found = attempt(tmp_path, *ours)
    assert found == expected
    assert not writer.attempts.is_replaced()
    assert writer.finish(cluster_failed("its own."))[0].reason == "its own."


@pytest.mark.parametrize(
    ("other", "is_replaced"), [("7.1.0", True), ("7.2.1", True), ("7.0.1", False), ("8.1.0", False)]
)
@pytest.mark.parametrize("rank", [0, 1])
def test_an_attempt_that_has_been_replaced_writes_only_in_its_own_folder(tmp_path, other, is_replaced, rank):
    old, _ = attempt(tmp_path, "7.0.0")
    if rank:
        old = AttemptWriter(old.layout, Placement("slurm", "7", "7.0.0", rank=1))
    attempt(tmp_path, other)
    old.mark_early(cluster_failed("cut off."))
    old.finish(cluster_failed("cut off."))
    assert old.layout.attempt.marker.exists()
    assert old.layout.done_marker.exists() != is_replaced


def test_an_attempt_whose_container_starts_after_its_successor_touches_nothing(tmp_path):
    billed_since = int(time.time()) - 300
    new, _ = attempt(tmp_path, "7.1.0")
    new.finish(SUCCESS)
    placement = Placement("slurm", "7", "7.0.0", billed_since=billed_since)
    late = AttemptWriter(Layout.of(resolve({"job_dir": str(tmp_path)}, {}), placement), placement)
    late.attempts.set_older_job_aside()
    with pytest.raises(Problem, match="its next attempt has taken over"):
        late.begin(AttemptSnapshot())
    late.finish(cluster_failed("late."))
    assert new.verdict().reason == json.loads(new.layout.done_marker.read_text())["reason"] == SUCCESS.reason
