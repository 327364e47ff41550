"""Checks, at the end of one allocation, that the job's next one is still queued. It blocks.

If that was cancelled, nothing of the job will run again, so this is the last chance to write the done marker.
"""

from __future__ import annotations

import contextlib
import itertools

from curator_cluster import files
from curator_cluster.errors import Outcome, State
from curator_cluster.jobdir.job import JobDirectory, Layout, marker_of
from curator_cluster.jobdir.state import slurm_ids
from curator_cluster.settings import Settings
from curator_cluster.slurm.broker import Broker, Refused


def mark_if_cancelled(slurm: Broker, layout: Layout, settings: Settings) -> None:
    with contextlib.suppress(Refused, files.Damaged, OSError):
        ids = slurm_ids(JobDirectory(layout.job_dir).read_record())
        following = dict(itertools.pairwise(ids)).get(slurm.placement.job_id)
        if following and slurm.state_of(following) in ("CANCELLED", ""):
            stage, last = settings.stages_after[0], settings.stages[-1].name
            reason = f"stage {stage}: its Slurm job, {following}, was cancelled before it started."
            outcome = Outcome(State.INTERRUPTED, 143, reason, stage=stage, last_succeeded=last)
            files.publish_json(layout.done_marker, marker_of(outcome, following, following, slurm.placement.name))
