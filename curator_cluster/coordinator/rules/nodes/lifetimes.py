"""Makes a joiner leave before its own time limit.

    works --the queue's last wait before it must leave--> expiring --replaced, or its time has come--> drains

An expiring node goes on working, but no longer counts, so a job that wants it asks for another. The last node with
workers stays at work until just before its limit: its results have nowhere to go, and the other nodes' go to it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.drain import Drain
from curator_cluster.coordinator.rules.nodes.roster import RosterEntry
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import JoinRequest, Note
from curator_cluster.protocol.reports import DaskSample, NoteKind
from curator_cluster.settings.values import LONGEST_TIME

LEAVE_BEFORE = 300  # seconds before its time limit, but no sooner than halfway
SAME_END = 60  # a limit this close to the job's own is no reason to leave early
LAST_MOMENT = timeouts.TIME_TO_STOP + timeouts.PROMPT_LEAVE  # seconds before the limit
START = 5  # seconds that a node takes from joining until its workers are ready
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over a range, however many there are


@dataclass(frozen=True)
class Lifetime:
    """By the wall clock."""

    joined: float
    leave_at: float
    limit: float
    is_chosen: bool  # by the user, in place of what the limit calls for


class Lifetimes:
    def __init__(self, job: JobContext, drain: Drain) -> None:
        self.roster, self.clock, self.out, self.drain = job.roster, job.clock, job.out, drain
        self.worker_jobs = job.placement.worker_jobs
        self._lifetimes: dict[int, Lifetime] = {}

    def add(self, node: RosterEntry, request: JoinRequest) -> None:
        now, left = self.clock.now, LONGEST_TIME if request.time_left is None else request.time_left
        if (chosen := self._chosen_for(node)) < left - LAST_MOMENT:
            self._lifetimes[node.id] = Lifetime(now, now + chosen, now + left, is_chosen=True)
        elif request.time_left is not None:
            leave_at = now + left - (request.warn_before or min(LEAVE_BEFORE, left / 2))
            self._lifetimes[node.id] = Lifetime(now, leave_at, now + left, is_chosen=False)

    def _chosen_for(self, node: RosterEntry) -> float:
        if not (self.worker_jobs and self.worker_jobs.lifetime):
            return math.inf
        return self.worker_jobs.lifetime + self.worker_jobs.lifetime_stagger * (2 * (node.id * GOLDEN_RATIO % 1) - 1)

    def check(self, jobs_limit: float | None, queue_wait: float, sample: DaskSample | None) -> None:
        """`queue_wait` is the time from the last request for a node until that node joined."""
        for rank, lifetime in sorted(self._lifetimes.items(), key=lambda entry: entry[1].limit):
            node = self.roster.nodes[rank]
            assert node.joiner
            if not node.is_in(*states.ACTIVE):
                del self._lifetimes[rank]
            elif node.is_in(*states.PRESENT) and not (jobs_limit and lifetime.limit >= jobs_limit - SAME_END):
                lead = min(queue_wait + START, (lifetime.leave_at - lifetime.joined) / 2)
                node.joiner.is_expiring |= self.clock.now >= lifetime.leave_at - lead
                if self.clock.now >= lifetime.limit - LAST_MOMENT and self._is_last(node):
                    self._warn_of_loss(node, sample)
                    self._drain(node)
                elif self.clock.now >= lifetime.leave_at:
                    self.leave_unless_last(node)

    def leave_unless_last(self, node: RosterEntry) -> None:
        if node.id in self._lifetimes and not self._is_last(node):
            self._drain(node)

    def _is_last(self, node: RosterEntry) -> bool:
        return bool(self.worker_jobs) and [other.id for other in self.roster.counted(states.Working)] == [node.id]

    def _drain(self, node: RosterEntry) -> None:
        lifetime = self._lifetimes.pop(node.id)
        left = lifetime.limit - self.clock.now
        why = f"its own time limit is {text.duration(max(0, left))} away"
        if lifetime.is_chosen and left > LAST_MOMENT:
            why = "its --lifetime is over"
        self.drain.force(node, why, left - timeouts.TIME_TO_STOP, is_time_limit=True)

    def _warn_of_loss(self, node: RosterEntry, sample: DaskSample | None) -> None:
        if sample and (load := sample.nodes.get(str(node.id))) and load.has_results:
            lost = f"{node.label} reaches its time limit, and no other job has started to take its results"
            hint = "To spare that, ask for more time or more jobs, or write results to files"
            self.out.note(Note(NoteKind.WARNING, f"warning: {lost}, so they are computed again. {hint}."))
