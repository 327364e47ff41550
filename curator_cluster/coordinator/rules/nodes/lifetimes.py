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
from curator_cluster.coordinator.rules.scaling.demand import Demand
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import JoinRequest, Note
from curator_cluster.protocol.reports import ClusterSample, NoteKind
from curator_cluster.protocol.work import Work
from curator_cluster.settings.values import LONGEST_TIME

LEAVE_BEFORE = 300  # seconds before its time limit, but no sooner than halfway
TASK_MARGIN = 1.5  # times the longest task, if that is more: it starts no task that would probably be cut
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
    is_chosen: bool  # the user has set `leave_at`
    why: str = ""  # it leaves then, if not for its limit

    def leave_time(self, longest_task: float) -> float:
        for_tasks = self.limit - timeouts.TIME_TO_STOP - TASK_MARGIN * longest_task
        return self.leave_at if self.is_chosen else min(self.leave_at, max(for_tasks, (self.joined + self.limit) / 2))


class Lifetimes:
    def __init__(self, job: JobContext, drain: Drain) -> None:
        self.roster, self.clock, self.out, self.drain = job.roster, job.clock, job.out, drain
        self.worker_jobs = job.placement.worker_jobs
        self._lifetimes: dict[int, Lifetime] = {}
        self._longest: dict[str, float] = {}  # seconds, by the kind of task, whether or not that task has finished

    @property
    def has_any(self) -> bool:
        return bool(self._lifetimes)

    def add(self, node: RosterEntry, request: JoinRequest) -> None:
        now, left = self.clock.now, LONGEST_TIME if request.time_left is None else request.time_left
        if (chosen := self._chosen_for(node)) < left - LAST_MOMENT:
            self._lifetimes[node.id] = Lifetime(now, now + chosen, now + left, True, "its --lifetime is over")
        elif request.time_left is not None:
            leave_at = now + left - (request.warn_before or min(LEAVE_BEFORE, left / 2))
            self._lifetimes[node.id] = Lifetime(now, leave_at, now + left, is_chosen=bool(request.warn_before))

    def _chosen_for(self, node: RosterEntry) -> float:
        if not (self.worker_jobs and self.worker_jobs.lifetime):
            return math.inf
        return self.worker_jobs.lifetime + self.worker_jobs.lifetime_stagger * (2 * (node.id * GOLDEN_RATIO % 1) - 1)

    def sampled(self, work: Work | None) -> None:
        """Only kinds with tasks to do are kept."""
        before = self._longest
        kinds = (kind for kind in (work.kinds if work else ()) if kind.pending)
        self._longest = {kind.name: max(kind.longest, before.get(kind.name, 0)) for kind in kinds}
        for task in work.oldest if work else ():
            self._longest[task.kind] = max(task.seconds, self._longest.get(task.kind, 0))

    def check(self, jobs_limit: float | None, queue_wait: float, sample: ClusterSample | None, demand: Demand) -> None:
        """`queue_wait` is the time from the last request for a node until that node joined."""
        are_more_to_start = sample and (sample.waiting or demand.tasks > sample.running)
        longest_task = max(self._longest.values(), default=0) if are_more_to_start else 0
        for rank, lifetime in sorted(self._lifetimes.items(), key=lambda entry: entry[1].limit):
            node = self.roster.nodes[rank]
            assert node.joiner
            if not node.is_in(*states.ACTIVE):
                del self._lifetimes[rank]
            elif node.is_in(*states.PRESENT) and not (jobs_limit and lifetime.limit >= jobs_limit - SAME_END):
                leave_at = lifetime.leave_time(longest_task)
                lead = min(queue_wait + START, (leave_at - lifetime.joined) / 2)
                node.joiner.is_expiring |= self.clock.now >= leave_at - lead
                if self.clock.now >= lifetime.limit - LAST_MOMENT and self._is_last(node):
                    self._warn_of_loss(node, sample)
                    self._drain(node)
                elif self.clock.now >= leave_at:
                    self.leave_unless_last(node)

    def leave_unless_last(self, node: RosterEntry) -> None:
        if node.id in self._lifetimes and not self._is_last(node):
            self._drain(node)

    def _is_last(self, node: RosterEntry) -> bool:
        return bool(self.worker_jobs) and [other.id for other in self.roster.counted(states.Working)] == [node.id]

    def _drain(self, node: RosterEntry) -> None:
        lifetime = self._lifetimes.pop(node.id)
        left = lifetime.limit - self.clock.now
        why = lifetime.why or f"its own time limit is {text.duration(max(0, left))} away"
        self.drain.force(node, why, left - timeouts.TIME_TO_STOP, is_time_limit=True)

    def _warn_of_loss(self, node: RosterEntry, sample: ClusterSample | None) -> None:
        if sample and (load := sample.nodes.get(str(node.id))) and load.has_results:
            lost = f"{node.label} reaches its time limit, and no other job has started to take its results"
            hint = "To avoid that, ask for more time or more jobs, or write results to files"
            self.out.note(Note(NoteKind.WARNING, f"warning: {lost}, so they are computed again. {hint}."))
