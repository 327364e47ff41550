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
from curator_cluster.jobs.lookup.job_ref import Target
from curator_cluster.jobs.status import collect
from curator_cluster.protocol import channel
from curator_cluster.protocol.messages import RenewRequest

LOOK_EVERY = 0.5  # seconds
RENEWALS = 5  # in the time of one lease


def _renew(target: Target) -> bool:
    for attempt in target.read(target.job)[-1:]:
        with contextlib.suppress(OSError, ValueError):
            if attempt.account.control and not attempt.marker:
                channel.ask(attempt.account.control, attempt.attempt.key, RenewRequest(), channel.Done)
                return True
    return False


def main(directory: Path, owner: int, lease: float) -> None:
    target, due = Target.of_directory(JobDirectory(directory)), time.monotonic() + lease / RENEWALS
    while os.getppid() == owner:
        if time.monotonic() >= due:
            due = time.monotonic() + lease / RENEWALS
            with contextlib.suppress(Problem):
                if not _renew(target) and collect.read_status(target).has_ended:
                    return
        time.sleep(LOOK_EVERY)
    with contextlib.suppress(Problem):
        stop.stop(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
