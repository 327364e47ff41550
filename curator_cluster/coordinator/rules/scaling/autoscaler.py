"""The policy for the job's size, in whole nodes. It follows a target from `scale`, or a range and the work.

It grows only for tasks that could start now, and would keep a new node busy for longer than that takes to start. It
shrinks only by nodes that have been idle. So no state of the work calls for both.

Where rank 0 runs only the scheduler, the size may be 0, and a target lasts: a node that goes is replaced.
"""

from __future__ import annotations

from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Save
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.drain import Drain
from curator_cluster.coordinator.rules.nodes.lifetimes import Lifetimes
from curator_cluster.coordinator.rules.nodes.roster import RosterEntry
from curator_cluster.coordinator.rules.scaling.demand import Demand
from curator_cluster.coordinator.rules.scaling.node_requests import NodeRequests
from curator_cluster.coordinator.rules.scaling.worker_jobs import WorkerJobRules
from curator_cluster.errors import BadInput, Outcome, cluster_failed
from curator_cluster.jobdir.state import SizeState
from curator_cluster.plan import scaling
from curator_cluster.protocol.engine_messages import BinPack
from curator_cluster.protocol.messages import Note, Scaled, ScaleRequest
from curator_cluster.protocol.reports import ClusterSample, NodeSample, NoteKind
from curator_cluster.render import cluster_text
from curator_cluster.settings import RELEASE_IDLE

KEEPS_FIRST_NODE = "this job always keeps its first node, which runs the scheduler: ask for 1 or more, or stop the job."
MAX_QUEUED = 4  # requests at a time, while the job sizes itself
MAX_QUEUED_WORKER_JOBS = 32  # the same where no node works until the first of them starts
MAX_FAILURES = 3  # in a row, after which `scale` gives up
# In seconds:
MIN_WORTH, MAX_WORTH = 5, 120  # of work for each thread of a new node. Between them, rank 0's own start counts.
KEEP_QUEUED = 30  # a request that the work no longer calls for, at most
FIRST_TASK = 15  # a script needs a moment to submit it
SHARING_OUT = 10  # Dask needs one to move waiting tasks to an idle node
REGRET = 10  # a node that is wanted back this soon was released too early
MAX_PATIENCE = 60  # that regrets add to a node's idle time
SOUND_AFTER = 60  # of idleness, after which a node that `scale` has brought counts as sound though it has had no task


@dataclass(frozen=True)
class Range:
    least: int
    most: int
    release_idle: float
    target_duration: float | None = None


class Autoscaler:
    def __init__(self, job: JobContext, drain: Drain, lifetimes: Lifetimes) -> None:
        self.settings, self.placement, self.roster = job.job_settings, job.placement, job.roster
        self.clock, self.out, self.drain, self.requests = job.clock, job.out, drain, NodeRequests(job)
        self.lifetimes = lifetimes
        self.worker_jobs = WorkerJobRules(job, drain, self.requests) if self.placement.is_scheduler_only else None
        self.smallest = 0 if self.worker_jobs else 1
        self.target: int | None = None
        self.range: Range | None = None
        if self.settings.sizes_itself:
            idle = RELEASE_IDLE if self.settings.release_idle is None else self.settings.release_idle
            least, most = self.settings.min_nodes or self.smallest, self.settings.max_nodes or self.placement.size
            self.range = Range(least, most, idle)
        elif self.worker_jobs:
            self.target = 0
        self._start_took = 0.0
        self._on_trial: set[int] = set()  # joiners that have yet to run a task
        self._patience = 0.0
        self._surplus_since: float | None = None  # when the job began to plan for more nodes than the work calls for
        self._released: float | None = None  # when a node last went for being idle

    @property
    def has_goal(self) -> bool:
        return bool(self.range) or self.target is not None

    @property
    def planned(self) -> int:
        return len(self.roster.staying()) + self.requests.count

    def state(self) -> SizeState:
        joiners = [node for node in self.roster.in_state(*states.ACTIVE) if node.joiner]
        return SizeState(
            self.target,
            least=self.range.least if self.range else None,
            most=self.range.most if self.range else None,
            release_idle=self.range.release_idle if self.range else None,
            queued=list(self.requests.queued),
            reasons=self.requests.reasons,
            arriving=[node.label for node in joiners if not node.is_in(*states.WITH_WORKERS)],
            leaving=[node.label for node in self.roster.in_state(states.Draining)],
            refusal=self.requests.refusal,
        )

    def command_started(self) -> None:
        self._start_took = self._start_took or self.clock.billed
        if self.range:
            self.out.add(BinPack(is_on=True))

    def requested(self, request: ScaleRequest) -> None:
        staying, wanted = self.roster.staying(), request.nodes or request.most
        needs_slurm = request.most or (wanted and not sum(not one.joiner for one in staying) <= wanted <= len(staying))
        if wanted and (why_not := scaling.refusal(self.settings, self.placement, needs_slurm=bool(needs_slurm))):
            self.out.add(Scaled(BadInput(why_not).outcome))
            return
        if request.nodes is not None and request.nodes < self.smallest:
            self.out.add(Scaled(BadInput(KEEPS_FIRST_NODE).outcome))
            return
        before, had_range = self.planned, self.range
        self.requests.forget_failures()
        if request.most:
            idle = request.release_idle
            if idle is None:
                idle = had_range.release_idle if had_range else RELEASE_IDLE
            least = max(self.smallest, request.least)
            self.target, self.range = request.nodes, Range(least, request.most, idle, request.target_duration)
            told = f"the job sizes itself, from {least} to {text.count(request.most, 'node')}"
        else:
            kept = before if self.worker_jobs else len(staying)  # a queued job may be about to replace another
            self.target, self.range = kept if request.nodes is None else request.nodes, None
            change = f"goes from {before} to" if before != self.target else "keeps its"
            told = f"the job {change} {text.count(self.target, 'node')}"
            told += ", and no longer sizes itself" if had_range else ""
        self.out.add(Scaled(told=told))
        self.out.info(told)
        self.out.add(BinPack(is_on=bool(self.range)), Save())

    def settled(self, answer: Scaled) -> None:
        """Answer a request anew, now that Slurm has taken or refused what followed from it."""
        queued = f"; {cluster_text.queued_nodes(self.state())}" if self.requests.queued else ""
        if self.requests.refusal and self.target:
            self.target = self.planned if self.worker_jobs else None
            self.out.add(Scaled(cluster_failed(f"Slurm refused a further node ({self.requests.refusal}){queued}.")))
        elif not self.has_goal and self.drain.shrinking.is_allowed is False:
            self.out.add(
                Scaled(told=f"this site forbids a job to shrink, so it has {text.count(self.planned, 'node')}")
            )
        else:
            self.out.add(Scaled(told=answer.told + queued))

    def joined(self, node: RosterEntry, start_took: float) -> None:
        self.requests.came(node.slurm_id)
        self._on_trial.add(node.id)
        if self.worker_jobs and self.requests.is_ours(node.slurm_id):
            self._start_took = start_took
        elif self.worker_jobs and self.target is not None:  # the user has added it
            self.target += 1

    def ready(self) -> None:
        if self.worker_jobs:
            self.worker_jobs.has_had_workers = True

    def lost(self, node: RosterEntry, outcome: Outcome) -> None:
        """A joiner that fails before it has worked would probably fail again."""
        self.requests.cancel_later(node.slurm_id)
        if node.id in self._on_trial and self.has_goal and self.placement.has_broker:
            self.requests.failed(f"{node.label} was lost before it ran a task ({outcome.reason.removesuffix('.')})")

    def decide(self, sample: ClusterSample | None, demand: Demand, *, may_grow: bool) -> None:
        """`sample` is None if the last one says nothing about now."""
        if self.placement.has_broker and self.placement.size > 1 and not self.drain.shrinking.has_begun:
            self.drain.shrinking.begin()
        loads = {int(rank): load for rank, load in sample.nodes.items() if rank.isdecimal()} if sample else {}
        if proven := {rank for rank in self._on_trial if rank in loads and self._is_sound(loads[rank])}:
            self._on_trial -= proven
            self.requests.failures = 0
        if self.worker_jobs and sample:
            self.worker_jobs.check(sample, loads, wants_nodes=self.target != 0)
        if self.worker_jobs and self.target == 0:
            self.worker_jobs.end_all()
        elif self.target:
            self._release_replaced(self.target)
            self._reach(self.target, loads, may_grow)
        elif self.range and not self._keep_to_maximum(self.range.most, loads):
            self._follow_work(self.range, sample, loads, demand, may_grow)

    def _keep_to_maximum(self, most: int, loads: dict[int, NodeSample]) -> bool:
        """Not while sbatch has yet to tell a job's id: that job's node may have joined already, and count twice."""
        return not self.requests.is_asking and self._shrink(most, loads, f"it may have {most}")

    def _is_sound(self, load: NodeSample) -> bool:
        return load.has_worked or bool(self.target and (load.idle or 0) > SOUND_AFTER)

    def _release_replaced(self, wanted: int) -> None:
        """A node that is near its time limit leaves as soon as the others are enough."""
        working = self.roster.counted(states.Working)
        for node in [node for node in working if node.is_outgoing][: max(0, len(working) - wanted)]:
            self.lifetimes.leave_unless_last(node)

    def _reach(self, target: int, loads: dict[int, NodeSample], may_grow: bool) -> None:
        if self._shrink(target, loads, f"it was scaled to {target}"):
            return
        if self.planned < target and self.requests.failures >= MAX_FAILURES and not self.worker_jobs:
            self.target = None
            gave_up = f"warning: the job has given up growing to {target} nodes: fix the cause, and scale it again."
            self.out.note(Note(NoteKind.WARNING, gave_up))
        elif self.planned < target:
            if may_grow and self.placement.has_broker:
                self.requests.ask()
        elif not (self.requests.count or self.worker_jobs) and self._is_as_near_as_it_gets(target):
            self.target = None  # so a node that the user adds or takes away is not undone

    def _is_as_near_as_it_gets(self, target: int) -> bool:
        nodes = self.roster.in_state(*states.ACTIVE)
        is_site_known = self.drain.shrinking.is_allowed is not None or not self.drain.shrinking.has_begun
        cannot_shrink = is_site_known and not any(map(self.drain.could_go, nodes))
        return all(node.is_in(states.Working) for node in nodes) and (len(nodes) == target or cannot_shrink)

    def _shrink(self, size: int, loads: dict[int, NodeSample], why: str) -> bool:
        """The cheapest go first: a request, then a node that has no workers yet, is idle, or holds little.

        Returns whether any has.
        """

        def cost(node: RosterEntry) -> tuple[bool, bool, bool, int]:
            load = loads.get(node.id, NodeSample())
            return node.is_in(states.Working), load.idle is None, not node.joiner, load.memory + load.spilled

        before = self.planned
        while self.planned > size and self.requests.queued:
            self.requests.cancel_newest()
        if self.planned > size and not self.requests.is_asking:
            staying = [node for node in reversed(self.roster.staying()) if node.is_in(*states.JOINING, states.Working)]
            able = filter(self.drain.may_try, staying)
            for node in sorted(able, key=cost)[: self.planned - size]:
                self.drain.release(node, why)
        return self.planned < before

    def _follow_work(
        self, limits: Range, sample: ClusterSample | None, loads: dict[int, NodeSample], demand: Demand, may_grow: bool
    ) -> None:
        needed = self.worker_jobs.fewest(sample, loads) if self.worker_jobs and sample else 0
        least, threads = min(limits.most, max(limits.least, needed)), self._threads_of_a_node()
        idle = {rank: load.idle for rank, load in loads.items() if load.idle is not None}
        wanted = demand.nodes(threads, limits.target_duration or min(MAX_WORTH, max(MIN_WORTH, self._start_took)))
        if any(idle.get(node.id, 0) > SHARING_OUT for node in self.roster.counted(states.Working)):
            wanted = min(wanted, len(self.roster.staying()))  # the tasks that wait cannot run just anywhere
        wanted = max(least, min(limits.most, wanted))
        if sample:
            self._release_replaced(wanted)

        working, present = self.roster.counted(states.Working), self.roster.counted(*states.ACTIVE)
        held = sum(not node.is_outgoing for node in present) + self.requests.count
        most_queued = max(MAX_QUEUED_WORKER_JOBS, least, len(present)) if self.worker_jobs else MAX_QUEUED
        if may_grow and wanted > self.planned and held < limits.most and self.requests.count < most_queued:
            self._grow()
        idle_limit = limits.release_idle + self._patience
        if not sample or self.planned <= wanted:
            self._surplus_since = None
        elif self._surplus_since is None:
            self._surplus_since = self.clock.age
        elif self.requests.queued and self.clock.since(self._surplus_since) > min(KEEP_QUEUED, idle_limit):
            self.requests.cancel_newest()

        is_backlog = demand.tasks > threads * len(working)
        idle_limit = max(idle_limit, SHARING_OUT if is_backlog else 0, FIRST_TASK if sample and not sample.seen else 0)
        due = [node for node in reversed(working) if idle.get(node.id, -1) >= idle_limit and self.drain.may_try(node)]
        for node in due[: max(0, len(working) - least)]:
            self._released = self.clock.age
            self.drain.release(node, f"it was idle for {text.duration(idle[node.id])}", only_if_idle=True)
            if is_backlog and node.id in self._on_trial:
                self.requests.failed(f"{node.label} got none of the tasks that wait")

    def _threads_of_a_node(self) -> int:
        node, jobs = self.roster.typical_node(), self.placement.worker_jobs
        return (node.threads if node else jobs.threads if jobs else None) or 1

    def _grow(self) -> None:
        if self.requests.ask() and self._released is not None and self.clock.since(self._released) < REGRET:
            self._patience, self._released = min(MAX_PATIENCE, max(REGRET, 2 * self._patience)), None
