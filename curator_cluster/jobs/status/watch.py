"""Follows jobs until they end, at little cost to the controller and the file system that a site shares."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from curator_cluster import files, pauses, text
from curator_cluster.errors import Problem, StillRunning
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect, poll
from curator_cluster.jobs.status.facts import JobState, JobStatus
from curator_cluster.jobs.status.poll import Answer
from curator_cluster.platforms import slurm

UNKNOWN_TIMEOUT = 300  # seconds that a platform may be out of reach
FIRST_PAUSE = 0.2
SLOWEST_LOOK = 5  # seconds between two looks at the files
TELLING_FILES = {"state.json", "done.json", "key.pem"}  # an attempt has started, has a verdict, has stopped


class Watcher:
    """Looking at the files is cheap. The platform is asked ever more rarely, but at once when they change."""

    def __init__(self, refs: Sequence[JobRef], slowest_look: float = SLOWEST_LOOK) -> None:
        self.refs, self.slowest_look = list(refs), slowest_look
        self.statuses: dict[int, JobStatus] = {}
        self._answers: dict[int, Answer] = {}
        self._signs: dict[int, object] = {}
        self._heard = dict.fromkeys(range(len(refs)), time.monotonic())
        self.hurry()

    def hurry(self) -> None:
        """Something is about to happen."""
        self._ask_at = 0.0
        self._between_questions = pauses.growing(1.6 * FIRST_PAUSE, math.inf, 1.6)
        self._between_looks = pauses.growing(FIRST_PAUSE, self.slowest_look, 1.1)

    def look(self, *, with_rank_0: bool = False) -> list[JobStatus]:
        """`with_rank_0` gets its newest account each time, and not only when the platform is asked."""
        live = [
            index for index in range(len(self.refs)) if not (index in self.statuses and self.statuses[index].has_ended)
        ]
        refs = [self.refs[index] for index in live]
        signs = {index: self._signs_of(index) for index in live}
        if any(self._signs.get(index) != signs[index] for index in live):
            self.hurry()
        self._signs = signs
        is_due = time.monotonic() >= self._ask_at
        if is_due:
            self._answers = dict(zip(live, poll.ask(refs, thorough=True), strict=True))
        if is_due or with_rank_0:
            self.statuses.update(zip(live, collect.read_all(refs, [self._answers[i] for i in live]), strict=True))
        if is_due:
            slowest = min(map(self._slowest_poll, live), default=0)
            self._ask_at = time.monotonic() + min(next(self._between_questions), slowest)
        self._check_heard(live)
        return [self.statuses[index] for index in range(len(self.refs))]

    def pause(self, at_most: float = SLOWEST_LOOK) -> None:
        time.sleep(max(0, min(next(self._between_looks), at_most, self._ask_at - time.monotonic())))

    def _slowest_poll(self, index: int) -> float:
        answer = self._answers[index]
        return (slurm.TRAITS if answer.slurm_id else poll.traits_of(answer.record)).slowest_poll

    def _signs_of(self, index: int) -> object:
        """What changes when a job is sent, starts, gets a verdict or stops. It takes a few listings."""
        job, status = self.refs[index].job, self.statuses.get(index)
        attempts = job.attempts()
        if status and status.files and not status.elements:
            attempts.append(status.files.attempt)
        is_unsent = not status or not status.facts.record.get("id") or status.facts.record.get("submitter")
        record = files.read_json(job.record) if is_unsent and self.refs[index].submitted else None
        shown = {attempt: TELLING_FILES.intersection(files.names_in(attempt.directory)) for attempt in attempts}
        return shown, record and (record.get("id"), "marker" in record)

    def _check_heard(self, live: Sequence[int]) -> None:
        for index in live:
            status, platform = self.statuses[index], self.statuses[index].facts.platform
            is_in_doubt = status.state is JobState.UNKNOWN or (status.outcome and platform.state == "unknown")
            if not is_in_doubt or status.has_ended:
                self._heard[index] = time.monotonic()
            elif time.monotonic() - self._heard[index] > UNKNOWN_TIMEOUT:
                raise Problem(
                    f"cannot tell the state of job {self.refs[index].name}: {platform.reason or status.reason}"
                )


def wait(
    refs: Sequence[JobRef],
    timeout: float | None = None,
    on_look: Callable[[Sequence[JobStatus]], bool] | None = None,
) -> list[JobStatus]:
    """Until all have ended for good. `on_look` gets each look, and says whether it found anything new."""
    watcher, began = Watcher(refs, 2 if on_look else SLOWEST_LOOK), time.monotonic()
    shown: dict[str, str] = {}
    while True:
        statuses = watcher.look()
        is_busy = on_look(statuses) if on_look else False
        pending = [(ref, status) for ref, status in zip(refs, statuses, strict=True) if not status.has_ended]
        if not pending:
            return statuses
        for ref, status in pending:
            is_news = status.state in (JobState.QUEUED, JobState.SUSPENDED, JobState.UNKNOWN)
            if is_news and shown.get(ref.name) != str(status):
                text.log.info(f"job {ref.name} is {status}")
            shown[ref.name] = str(status)
        left = SLOWEST_LOOK if timeout is None else timeout - (time.monotonic() - began)
        if timeout is not None and left <= 0:
            ref, status = pending[0]
            others = f", and {text.count(len(pending) - 1, 'other')} too" if len(pending) > 1 else ""
            raise StillRunning(
                f"after {text.duration(timeout)}, job {ref.name} has not ended{others}: it is {status.state}."
            )
        watcher.pause(min(left, FIRST_PAUSE) if is_busy else left)
