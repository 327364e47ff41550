"""The program that waits for other jobs and then submits one, where the platform cannot do the waiting."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.errors import Problem
from curator_cluster.jobfile import JobFile
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.evaluate import unmet_dependency
from curator_cluster.jobs.status.watch import Watcher
from curator_cluster.jobs.submit import submitter
from curator_cluster.machine import resources
from curator_cluster.platforms.base import Sending


def run(
    spec: JobFile, names: Sequence[str], after: Sequence[JobRef], behind: Sequence[JobRef], sending: Sending
) -> None:
    try:
        _wait_for(after, behind, sending)
        sending.wait = False
        sending.note({"is_deferred": False})
        submission = submitter.plan(spec, names, job=sending.job)
        submission.recorder.add_code_as_sent()
    except BaseException as error:
        submitter.give_up(sending, error)
        raise
    submitter.send(submission, sending)


def _wait_for(after: Sequence[JobRef], behind: Sequence[JobRef], sending: Sending) -> None:
    """Those in `behind` need only end."""
    watcher = Watcher([*after, *behind])
    while True:
        sending.check_not_stopped()
        statuses = watcher.look()
        for ref, status in zip(after, statuses, strict=False):
            if status.has_ended and status.exit_code:
                raise Problem.of(unmet_dependency(collect.describe_failure(ref, status)))
        if all(status.has_ended for status in statuses):
            return
        os.utime(sending.job.record)  # so that other machines see that we live
        watcher.pause()


if __name__ == "__main__":
    text.show_log()
    resources.raise_open_files()
    with contextlib.suppress(Problem):  # job.json has it
        run(*pickle.loads(sys.stdin.buffer.read()))
