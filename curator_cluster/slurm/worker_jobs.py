"""The calls to Slurm of a rank 0 that runs only the scheduler. It has no job of its own to copy, but a batch script.

The user names these jobs, so they are known by their ids. One that sbatch has not confirmed is known by its script.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from curator_cluster import masking
from curator_cluster.errors import Problem
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import timeouts
from curator_cluster.settings.variables import PLACEMENT
from curator_cluster.slurm import commands, pending, queue, sbatch
from curator_cluster.slurm.broker import NO_ANSWER, Broker, Refused

SCRIPT = "job.sbatch"  # in the job's directory


class WorkerJobBroker(Broker):
    def __init__(self, placement: Placement, log_dir: Path, attempt: Path) -> None:
        super().__init__(placement, log_dir, attempt)
        assert placement.worker_jobs
        self._script, self._flags = Path(placement.worker_jobs.script), placement.worker_jobs.flags
        self._cluster = placement.cluster or None
        self._ids: set[str] = set()

    def queue_joiner(self) -> str:
        self._has_queued = True
        environ = {name: value for name, value in os.environ.items() if name not in (PLACEMENT, masking.SECRET_ENV)}
        with _as_refusal():
            answer = sbatch.submit(self._script, self._flags, environ)
        if not answer.job_id:
            raise Refused.with_words(f"{NO_ANSWER}: {answer.remarks}")
        self._cluster = answer.cluster or self._cluster
        self._ids.add(answer.job_id)
        return answer.job_id

    def list_joiners(self) -> tuple[dict[str, str], dict[str, str]]:
        jobs = self._live_jobs()
        reasons = {job.id: job.reason for job in jobs if job.state == "PENDING" and job.reason}
        return {job.id: job.state for job in jobs}, reasons

    def never_starting(self, reasons: Mapping[str, str]) -> set[str]:
        """A limit on the user's jobs passes when one of them ends."""
        return {job for job, reason in reasons.items() if pending.NEVER_PASSES.fullmatch(reason)}

    def cancel_joiner(self, job_id: str) -> None:
        if job_id in self._ids:
            with _as_refusal():
                queue.cancel(job_id, self._cluster)

    def end_joiners(self) -> None:
        """Those that run have been told to stop. The shortest time limit ends one that is frozen."""
        with contextlib.suppress(Refused), _as_refusal():
            jobs = self._live_jobs() if self._has_queued else []
            if waiting := [job.id for job in jobs if job.state not in ("RUNNING", "COMPLETING")]:
                commands.call(["scancel", *waiting], self._cluster, timeouts.SCONTROL)
            if running := [job.id for job in jobs if job.state == "RUNNING"]:
                shorten = ["scontrol", "update", f"JobId={','.join(running)}", "TimeLimit=1"]
                commands.call(shorten, self._cluster, timeouts.SCONTROL)

    def _live_jobs(self) -> list[queue.SlurmJob]:
        with _as_refusal():
            jobs = queue.jobs_of(os.getuid(), self._cluster)
        own = (job for job in jobs if job.id in self._ids or job.script == str(self._script))
        return [job for job in own if job.state not in queue.ENDED]


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        raise Refused.with_words(problem.outcome.detail or problem.outcome.reason) from None
