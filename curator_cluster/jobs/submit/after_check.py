"""The first step of a Slurm job that waits for a batch script of the user's own.

Slurm's `afterok` goes by that script's exit code, which may be 0 though one of its clusters has failed. So the waiting
job's batch script runs this program, outside any container, and goes on only if it exits with 0.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import records, settings, text
from curator_cluster.errors import Outcome
from curator_cluster.jobdir import job_output
from curator_cluster.jobdir.job import JobDirectory, Layout
from curator_cluster.jobdir.writer import AttemptWriter
from curator_cluster.jobs.lookup.job_ref import JobRef, job_dir_of
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.evaluate import unmet_dependency
from curator_cluster.jobs.status.facts import JobStatus, Scope
from curator_cluster.machine.placement import Placement


@dataclass
class Awaited:
    """All that leads to a job's clusters, once Slurm has forgotten the job."""

    name: str
    job_id: str
    directories: list[str]  # the first stands for the job
    bases: list[str]
    outputs: list[str]

    @classmethod
    def of(cls, ref: JobRef, status: JobStatus) -> Awaited:
        parts = [status, *status.elements.values()]
        directories = [ref.job.directory, *(attempt.job.directory for attempt in status.all_attempts)]
        bases = [ref.job.directory.parent, *ref.bases]
        outputs = [output for part in parts for output in part.facts.outputs]
        return cls(ref.name, str(ref.job_id), list(map(str, directories)), list(map(str, bases)), outputs)

    def ref(self) -> JobRef:
        job, bases = JobDirectory(Path(self.directories[0])), list(map(Path, self.bases))
        ref = JobRef(self.name, job, Scope.ALLOCATION, self.job_id, is_on_slurm=True, bases=bases)
        ref.include(map(Path, self.directories))
        ref.include(job_dir_of(logs) for output in self.outputs for logs in job_output.log_dirs_in(Path(output)))
        return ref


def checking_command(awaited: list[Awaited]) -> tuple[str, ...]:
    program = f"import sys; from {__name__} import main; sys.exit(main(sys.argv[1]))"
    return sys.executable, "-c", program, json.dumps(list(map(records.to_json, awaited)))


def _failure(awaited: Awaited) -> Outcome | None:
    """Slurm has started us, so the script itself has succeeded, and only its clusters are in doubt."""
    ref = awaited.ref()
    status = collect.read_status(ref)
    has_failed = status.exit_code and status.all_attempts
    return unmet_dependency(collect.describe_failure(ref, status)) if has_failed else None


def main(listed: str) -> int:
    outcome = next(filter(None, (_failure(records.from_json(Awaited, one)) for one in json.loads(listed))), None)
    if not outcome:
        return 0
    job_id = os.environ["SLURM_JOB_ID"]
    placement = Placement("slurm", job_id, f"{job_id}.{os.environ.get('SLURM_RESTART_COUNT') or 0}.0")
    layout = Layout.of(settings.resolve({}, os.environ).expanded(os.environ), placement)
    AttemptWriter(layout, placement).finish(outcome)
    text.say(str(outcome))
    return outcome.exit_code
