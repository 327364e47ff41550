"""Handing a batch script to Slurm, and finding the job again if sbatch could not say what became of it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from curator_cluster import pauses, text
from curator_cluster.errors import Problem
from curator_cluster.jobdir.state import JobRecord
from curator_cluster.platforms.base import Sending
from curator_cluster.slurm import queue, sbatch
from curator_cluster.slurm.queue import SlurmJob

SEARCH_TIMEOUT = 60
CLOCK_SKEW = 5  # seconds between this machine and the controller


def send(script: Path, flags: Sequence[str], environ: Mapping[str, str], sending: Sending) -> None:
    sending.note({"script": str(script), "sent": time.time()})
    answer = sbatch.submit(script, flags, environ)
    if not answer.job_id:
        _look_for(sending, answer.remarks)
        return
    sending.note({"id": answer.job_id, "cluster": answer.cluster if sending.record.get("cluster") else None})
    if answer.remarks:
        text.log.info(answer.remarks)


def _look_for(sending: Sending, said: str) -> None:
    text.log.info(f"{said}\nSlurm may have taken the job all the same, so it is being looked for".strip())
    for _ in pauses.polling(first=1, timeout=SEARCH_TIMEOUT):
        with contextlib.suppress(Problem):
            if found := find(sending.record):
                sending.note(found)
                return
    raise Problem(
        "Slurm has not confirmed the job. It may still appear, so it was not sent again: `curator-cluster status "
        f"{sending.job.directory.name}` looks for it.",
        said,
    )


def find(record: JobRecord) -> JobRecord:
    """The id of a job that was sent, if Slurm lists it. Raises `Problem` if Slurm does not answer."""
    for job in queue.jobs_of(os.getuid(), record.get("cluster")):
        is_new = job.submitted >= record.get("sent", 0) - CLOCK_SKEW and job.id not in record.get("behind", [])
        if is_new and _is_in(job, Path(record.get("script", "")).parent):
            return {"id": job.id, "cluster": job.cluster if record.get("cluster") else None}
    return {}


def is_same_job(job: SlurmJob, directory: Path, record: JobRecord) -> bool:
    """An id alone proves nothing: Slurm uses ids again, and each cluster has its own."""
    folder = Path(record["script"]).parent if "script" in record else directory
    waited = job.submitted - record.get("sent", record.get("submitted", 0))
    is_timely = job.restarts > 0 or -CLOCK_SKEW <= waited <= sbatch.TIMEOUT
    is_alike = is_timely and job.name.split() == record.get("name", "").split()
    return _is_in(job, folder) or is_alike  # accounting keeps no paths


def _is_in(job: SlurmJob, folder: Path) -> bool:
    """A site's wrapper may hand sbatch a copy of the script, so the output counts too."""
    return any(path.parent.name == folder.name for path in (Path(job.script), *job.outputs()))
