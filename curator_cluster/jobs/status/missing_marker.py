"""Writes the done marker of a submitted Slurm job that has ended while none of its nodes could write one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from curator_cluster import files
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobdir.job import JobDirectory, marker_of
from curator_cluster.jobs.status.facts import JobStatus


def write(job: JobDirectory, status: JobStatus, in_log_dir: Sequence[AttemptFiles]) -> None:
    """`in_log_dir` may hold the attempts of other jobs. If one of those is newer, the marker's place is not ours."""
    outcome, record, own = status.outcome, status.facts.record, status.facts.attempts
    if not (status.has_ended and outcome and outcome.exit_code):
        return
    path = job.log_dir / (own[-1].snapshot.done_marker if own else record.get("done_marker", "done.txt"))
    others = [one for one in in_log_dir if one.name not in status.attempts]
    if files.is_listed(path) or any(one.started > record.get("submitted", 0) for one in others):
        return
    cut_short = next((stage.name for stage in status.stages if stage.exit_code), None)
    marker = marker_of(replace(outcome, stage=cut_short), status.facts.job_id, status.facts.job_id, "submit")
    with contextlib.suppress(OSError):  # in another user's directory, we can only read
        path.parent.mkdir(parents=True, exist_ok=True)
        files.publish_json(path, marker, exclusive=True)
