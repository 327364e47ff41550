"""The policy for the job's size, in whole nodes. It follows a target from `scale`, or a range and the work.

It grows only for tasks that could start now, and would keep a new node busy for longer than that takes to start. It
shrinks only by nodes that have been idle. So no state of the work calls for both.
"""

from __future__ import annotations

from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import CheckSite
from curator_cluster.coordinator.rules.events import SiteChecked
from curator_cluster.coordinator.rules.nodes import drain
from curator_cluster.coordinator.rules.nodes.drain import NO_SHRINKING, Drain
from curator_cluster.coordinator.rules.nodes.roster import ACTIVE, NodeState, Roster, RosterEntry
from curator_cluster.coordinator.rules.scaling import node_requests
from curator_cluster.coordinator.rules.scaling.demand import Demand
from curator_cluster.coordinator.rules.scaling.node_requests import NodeRequests
from curator_cluster.errors import BadInput, cluster_failed
from curator_cluster.jobdir.state import SizeState
from curator_cluster.machine.placement import Placement
from curator_cluster.plan import scaling
from curator_cluster.protocol.messages import Note, Scaled, ScaleRequest, warning
from curator_cluster.protocol.reports import DaskSample, NodeSample, NoteKind
from curator_cluster.settings import RELEASE_IDLE, Settings

MAX_QUEUED = 4  # requests at a time, while the job sizes itself
MAX_FAILURES = 3  # in a row, after which `scale` gives up
# In seconds:
MIN_WORTH, MAX_WORTH = 5, 120  # of work for each thread of a new node. Between them, rank 0's own start counts.
KEEP_QUEUED = 30  # a request that the work no longer calls for, at most
FIRST_TASK = 15  # a script needs a moment to submit it
SHARING_OUT = 10  # Dask needs one to move waiting tasks to an idle node
REGRET = 10  # a node that is wanted back this soon was released too early
MAX_PATIENCE = 60  # that regrets add to a node's idle time

Result = node_requests.Result | drain.Result | CheckSite


@dataclass(frozen=True)
class Range:
    least: int
    most: int
    release_idle: float


class Autoscaler:
    def __init__(self, settings: Settings, placement: Placement, roster: Roster, leaving: Drain) -> None:
        self.settings, self.placement, self.roster, self.drain = settings, placement, roster, leaving
        self.requests = NodeRequests(settings.start_timeout)
        self.target: int | None = None
        self.range: Range | None = None
        if settings.sizes_itself:
            idle = RELEASE_IDLE if settings.release_idle is None else settings.release_idle
            self.range = Range(settings.min_nodes or 1, settings.max_nodes or placement.size, idle)
        self.start_took = 0.0
        self._has_asked_site = False
        self._on_trial: set[int] = set()  # joiners that have yet to run a task
        self._age = self._surplus_for = self._patience = 0.0
        self._released: float | None = None  # when a node last went for being idle

    def state(self) -> SizeState:
        nodes = self.roster.in_state(*ACTIVE)
        return SizeState(
            self.target,
            **(vars(self.range) if self.range else {}),
            queued=list(self.requests.queued),
            arriving=[node.label for node in nodes if node.is_joiner and node.state is not NodeState.READY],
            leaving=[node.label for node in nodes if node.is_leaving],
            refusal=self.requests.refusal,
        )

    @property
    def planned(self) -> int:
        return len(self.roster.staying()) + self.requests.count

    def requested(self, request: ScaleRequest) -> Scaled:
        staying, wanted = self.roster.staying(), request.nodes or request.most
        needs_slurm = request.most or (
            wanted and not sum(not one.is_joiner for one in staying) <= wanted <= len(staying)
        )
        if wanted and (why_not := scaling.refusal(self.settings, self.placement, needs_slurm=bool(needs_slurm))):
            return Scaled(BadInput(why_not).outcome)
        before, had_range = self.planned, self.range
        self.target, self.range = request.nodes, None
        self.requests.forget_failures()
        if request.most:
            idle = request.release_idle
            if idle is None:
                idle = had_range.release_idle if had_range else RELEASE_IDLE
            self.range = Range(request.least, request.most, idle)
            return Scaled(told=f"the job sizes itself, from {request.least} to {text.count(request.most, 'node')}")
        self.target = self.target or len(staying)
        change = f"goes from {before} to" if before != self.target else "keeps its"
        told = f"the job {change} {text.count(self.target, 'node')}"
        return Scaled(told=told + (", and no longer sizes itself" if had_range else ""))

    def after_slurm(self, answer: Scaled) -> Scaled:
        """The answer to a request, once Slurm has taken or refused what followed from it."""
        queued = f"; queued: Slurm job {text.some(self.requests.queued)}" if self.requests.queued else ""
        if self.requests.refusal and self.target:
            self.target = None
            return Scaled(cluster_failed(f"Slurm refused a further node ({self.requests.refusal}){queued}."))
        if self.target is None and not self.range and self.drain.can_shrink is False:
            return Scaled(told=f"this site forbids a job to shrink, so it has {text.count(self.planned, 'node')}")
        return Scaled(told=answer.told + queued)

    def site_checked(self, site: SiteChecked) -> list[Result]:
        self.drain.can_shrink, self.drain.batch_host = site.can_shrink, site.batch_host
        return (
            [] if site.can_shrink else [warning("no shrinking", f"this site forbids a job to shrink, {NO_SHRINKING}")]
        )

    def joined(self, node: RosterEntry) -> None:
        self.requests.came(node.slurm_id)
        self._on_trial.add(node.id)

    def lost(self, node: RosterEntry) -> list[Result]:
        """One that fails before it has worked would probably fail again."""
        self.requests.cancel_later(node.slurm_id)
        if node.id not in self._on_trial or not (self.range or self.target) or not self.placement.has_broker:
            return []
        return [*self.requests.failed(f"{node.label} was lost before it ran a task")]

    def decide(self, seconds: float, sample: DaskSample | None, demand: Demand, *, may_grow: bool) -> list[Result]:
        """`sample` is None if the last one says nothing about now."""
        self._age += seconds
        if not (self.range or self.target):
            return []
        if self.placement.has_broker and self.placement.size > 1 and not self._has_asked_site:
            self._has_asked_site = True
            return [CheckSite()]
        loads = {int(rank): load for rank, load in sample.nodes.items() if rank.isdecimal()} if sample else {}
        if proven := {rank for rank in self._on_trial if rank in loads and loads[rank].has_worked}:
            self._on_trial -= proven
            self.requests.failures = 0
        if self.target:
            return self._reach(self.target, loads, may_grow)
        assert self.range
        return self._follow_work(self.range, seconds, sample, loads, demand, may_grow)

    def _reach(self, target: int, loads: dict[int, NodeSample], may_grow: bool) -> list[Result]:
        if self.planned > target and (found := self._shrink(target, loads, f"it was scaled to {target}")):
            return found
        if self.planned < target and self.requests.failures >= MAX_FAILURES:
            self.target = None
            gave_up = f"warning: the job has given up growing to {target} nodes: cure the cause, and scale it again."
            return [Note(NoteKind.WARNING, gave_up)]
        if self.planned < target:
            return [*self.requests.ask()] if may_grow and self.placement.has_broker else []
        nodes, is_site_known = self.roster.active(), self.drain.can_shrink is not None or not self._has_asked_site
        is_settled = not self.requests.count and not self.roster.arriving()
        is_settled &= all(node.state is NodeState.READY and not node.is_leaving for node in nodes)
        if is_settled and (len(nodes) == target or (is_site_known and not any(map(self.drain.could_go, nodes)))):
            self.target = None  # so a node that the user adds or takes away is not undone
        return []

    def _shrink(self, size: int, loads: dict[int, NodeSample], why: str) -> list[Result]:
        """The cheapest first: a request, then a node that has no workers yet, is idle, or holds little."""
        found: list[Result] = []
        while self.planned > size and self.requests.queued:
            found += self.requests.cancel_newest()
        if self.requests.is_asking:
            return found

        def cost(node: RosterEntry) -> tuple[bool, bool, bool, int]:
            load = loads.get(node.id, NodeSample())
            return not node.is_arriving, load.idle is None, not node.is_joiner, load.memory + load.spilled

        able = [node for node in self.roster.staying() if node.is_arriving or node.state is NodeState.READY]
        for node in sorted(filter(self.drain.may_try, reversed(able)), key=cost)[: max(0, self.planned - size)]:
            found += self.drain.release(node, why)
        return found

    def _follow_work(
        self,
        limits: Range,
        seconds: float,
        sample: DaskSample | None,
        loads: dict[int, NodeSample],
        demand: Demand,
        may_grow: bool,
    ) -> list[Result]:
        if self.planned > limits.most and (found := self._shrink(limits.most, loads, f"it may have {limits.most}")):
            return found
        staying, first = self.roster.staying(), self.roster.nodes[0].info
        ready = [node for node in staying if node.state is NodeState.READY]
        idle = {node.id: lasted for node in ready if (lasted := loads.get(node.id, NodeSample()).idle) is not None}
        threads = first.threads if first and first.threads else 1
        wanted = demand.nodes(threads, min(MAX_WORTH, max(MIN_WORTH, self.start_took)))
        if any(lasted > SHARING_OUT for lasted in idle.values()):  # the tasks that wait cannot run just anywhere
            wanted = min(wanted, len(staying))
        wanted = max(limits.least, min(limits.most, wanted))

        found = []
        held = len(self.roster.in_state(*ACTIVE)) + self.requests.count
        if may_grow and wanted > self.planned and held < limits.most and self.requests.count < MAX_QUEUED:
            found += self._grow()
        self._surplus_for = self._surplus_for + seconds if sample and self.planned > wanted else 0
        if self.requests.queued and self._surplus_for > min(KEEP_QUEUED, limits.release_idle + self._patience):
            found += self.requests.cancel_newest()

        limit, is_backlog = limits.release_idle + self._patience, demand.tasks > threads * len(ready)
        limit = max(limit, SHARING_OUT if is_backlog else 0, FIRST_TASK if sample and not sample.seen else 0)
        due = [node for node in reversed(ready) if idle.get(node.id, -1) >= limit and self.drain.may_try(node)]
        for node in due[: max(0, len(ready) - limits.least)]:
            self._released = self._age
            found += self.drain.release(node, f"it was idle for {text.duration(idle[node.id])}", only_if_idle=True)
            if is_backlog and node.id in self._on_trial:
                found += self.requests.failed(f"{node.label} got none of the tasks that wait")
        return found

    def _grow(self) -> list[Result]:
        found = self.requests.ask()
        if found and self._released is not None and self._age - self._released < REGRET:
            self._patience, self._released = min(MAX_PATIENCE, max(REGRET, 2 * self._patience)), None
        return [*found]
