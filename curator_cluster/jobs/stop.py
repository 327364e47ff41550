"""Stops a job from outside. It acts on each new status, until the job has ended for good."""

from __future__ import annotations

import contextlib
import os
import time

from curator_cluster import platforms, text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobs import leftovers
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import poll
from curator_cluster.jobs.status.facts import JobState, JobStatus, Scope
from curator_cluster.jobs.status.watch import Watcher
from curator_cluster.platforms.base import PlatformState
from curator_cluster.protocol import channel
from curator_cluster.protocol.messages import StopRequest
from curator_cluster.slurm import queue

WAIT_TIMEOUT = 300
LINGER = 5  # seconds for a batch script to end by itself after its cluster, so that Slurm has its true code
MARKER_TIMEOUT = 15  # seconds for a rank 0 that does not answer to see the done marker
CANCELLABLE = (PlatformState.QUEUED, PlatformState.RUNNING, PlatformState.SUSPENDED)


def stop(ref: JobRef) -> tuple[JobStatus, bool]:
    """The job's last status, and whether it had ended before."""
    watcher, deadline = Watcher([ref], slowest_look=0.5), time.monotonic() + WAIT_TIMEOUT
    (status,) = watcher.look()
    if status.has_ended:
        leftovers.clear(status)
        return status, True
    stopper = _Stopper(ref, status)
    while not status.has_ended:
        if time.monotonic() > deadline:
            after = text.duration(WAIT_TIMEOUT)
            raise Problem(f"job {ref.name} was asked to stop, but has not ended after {after}: it is {status}")
        if stopper.act(status):
            watcher.hurry()
        watcher.pause()
        (status,) = watcher.look(with_rank_0=stopper.is_too_early)
    leftovers.clear(status)
    return status, False


class _Stopper:
    """Rank 0 is asked first, because it gives the command its whole grace period. The platform ends the rest."""

    def __init__(self, ref: JobRef, status: JobStatus) -> None:
        self.ref = ref
        self._at_first = set(status.attempts)
        self.is_too_early = False  # rank 0 has not opened its port yet
        self._told: set[str] = set()
        self._marked: dict[str, float] = {}
        self._cancelled: set[tuple[str, int]] = set()
        self._idle_since: float | None = None
        if ref.scope is Scope.SUBMITTED:
            with contextlib.suppress(OSError):
                ref.job.stop_request.touch()

    def act(self, status: JobStatus) -> bool:
        """Returns whether it did anything."""
        self.is_too_early = False
        # The last comes first, or it could start as the one before it ends.
        acted = [self._act_on(part) for part in reversed(status.allocations or [status]) if not part.has_ended]
        return any(acted)

    def _act_on(self, status: JobStatus) -> bool:
        facts = status.facts
        if facts.record and not facts.record.get("id"):
            return False  # its submitter sees the request, or notes an id that we can cancel
        is_dormant = status.state in (JobState.QUEUED, JobState.SUSPENDED)
        if facts.is_remote or status.elements or is_dormant:
            return self._cancel(status)
        if all(attempt.has_ended for attempt in status.attempts.values()):
            return self._end_allocation(status)
        did_act = False
        for name, attempt in status.attempts.items():
            if attempt.files and name not in self._told and not attempt.outcome:
                did_act |= self._ask(attempt.files, status)
                if name not in self._at_first and self._may_cancel(status):  # the script has gone on to its next step
                    did_act |= self._cancel(status)
        return did_act

    def _ask(self, files: AttemptFiles, status: JobStatus) -> bool:
        key, control = files.attempt.key, files.snapshot.control
        if key.exists() and not os.access(key, os.R_OK):
            raise BadInput(f"job {self.ref.name} belongs to another user, and only its owner can stop it.")
        if control:
            with contextlib.suppress(OSError, ValueError):
                channel.ask(control, key, StopRequest(), channel.Done)
                self._told.add(files.name)
                return True
        # The marker ends a notebook as a success, and works from any machine. Rank 0 removes it as it starts.
        is_ignored = time.monotonic() - self._marked.get(files.name, time.monotonic()) > MARKER_TIMEOUT
        if self._may_cancel(status) and (is_ignored or not files.snapshot.serves):
            return self._cancel(status)
        if not control and not files.damage:
            self.is_too_early = True
        elif files.name not in self._marked:
            marker = files.log_dir / files.snapshot.done_marker
            try:
                marker.touch()
            except OSError as error:
                if self._may_cancel(status):
                    return self._cancel(status)
                raise Problem(
                    f"the job's first node does not answer, and {marker} cannot be made ({error.strerror})."
                ) from None
            self._marked[files.name] = time.monotonic()
            return True
        return False

    def _end_allocation(self, status: JobStatus) -> bool:
        """No cluster is up. A script of the user's own would go on with its next step."""
        self._idle_since = self._idle_since or time.monotonic()
        last = list(status.attempts.values())[-1] if status.attempts else None
        if last and last.files and last.files.restart >= status.facts.platform.restarts:
            has_just_succeeded = not last.exit_code and status.facts.now - last.files.seen < LINGER
            may_end_by_itself = self.ref.scope is Scope.SUBMITTED or has_just_succeeded
            if may_end_by_itself and time.monotonic() - self._idle_since < LINGER:
                return False
        if status.facts.platform.state is PlatformState.UNKNOWN:
            raise Problem(f"job {self.ref.name} cannot be cancelled now: {status.facts.platform.reason}.")
        self.is_too_early = not self._may_cancel(status)
        return self._may_cancel(status) and self._cancel(status)

    def _may_cancel(self, status: JobStatus) -> bool:
        """Never the allocation for the sake of one step, or that which we run in ourselves."""
        return self.ref.scope is not Scope.CLUSTER and status.facts.platform.state in CANCELLABLE

    def _cancel(self, status: JobStatus) -> bool:
        facts, record = status.facts, status.facts.record
        if (facts.job_id, facts.platform.restarts) in self._cancelled:
            return False
        if self.ref.scope is Scope.CLUSTER and not status.elements:
            raise BadInput(
                f"step {self.ref.name} is {status.state} with its whole Slurm job, and cannot end alone: "
                f"use `curator-cluster stop {facts.job_id}`."
            )
        if record and not poll.traits_of(record).has_queue:
            platforms.named(record["platform"]).cancel(self.ref.job, record)
        else:
            queue.cancel(facts.job_id, facts.cluster)
        self._cancelled.add((facts.job_id, facts.platform.restarts))
        return True
