"""The program that ties a `Cluster`'s job to the Python that made it: `python -m` this, the job's directory, that pid.

It stops the job, queued or live, as soon as that Python is gone. Until then it renews the job's lease, which a
Python that holds its GIL could not. If the whole machine goes, the lease runs out.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

from curator_cluster.errors import Problem
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobs import stop
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect
from curator_cluster.protocol import channel
from curator_cluster.protocol.messages import RenewRequest

LOOK_EVERY = 0.5  # seconds
RENEWALS = 5  # in the time of one lease


def _renew(ref: JobRef) -> bool:
    for attempt in ref.read(ref.job)[-1:]:
        with contextlib.suppress(OSError, ValueError):
            if attempt.snapshot.control and not attempt.marker:
                channel.ask(attempt.snapshot.control, attempt.attempt.key, RenewRequest(), channel.Done)
                return True
    return False


def main(directory: Path, owner: int, lease: float) -> None:
    ref, due = JobRef.of_directory(JobDirectory(directory)), time.monotonic() + lease / RENEWALS
    while os.getppid() == owner:
        if time.monotonic() >= due:
            due = time.monotonic() + lease / RENEWALS
            with contextlib.suppress(Problem):
                if not _renew(ref) and collect.read_status(ref).has_ended:
                    return
        time.sleep(LOOK_EVERY)
    with contextlib.suppress(Problem):
        stop.stop(ref)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
