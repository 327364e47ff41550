"""How a joiner enters a live job, and how it is told to leave in time for its own time limit.

admitted --`Hello`--> told to `Begin` --`Joined`, and the job has no change under way--> told to `Start` --> `Ready`
"""

from __future__ import annotations

import dataclasses

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Loss, Save, Send
from curator_cluster.coordinator.rules.nodes import barriers
from curator_cluster.coordinator.rules.nodes.roster import NodeState, Roster, RosterEntry
from curator_cluster.coordinator.rules.stages.sequence import StageSequence
from curator_cluster.coordinator.rules.stages.worker_swap import WorkerSwap
from curator_cluster.errors import Problem, cluster_failed
from curator_cluster.machine.placement import Placement
from curator_cluster.plan import scaling
from curator_cluster.protocol import messages, timeouts
from curator_cluster.protocol.messages import Begin, JoinRequest, Note, Order, Start
from curator_cluster.protocol.reports import NodeInfo, NoteKind

LEAVE_BEFORE = 300  # seconds before its time limit, but no sooner than halfway
SAME_END = 60  # a limit this close to the job's own is no reason to leave early


class Admission:
    def __init__(self, roster: Roster, stages: StageSequence, calls: WorkerSwap) -> None:
        self.roster, self.stages, self.calls = roster, stages, calls
        self._admitted: dict[int, float] = {}  # when, for those that have never been ready
        self._limits: dict[int, tuple[float, float]] = {}  # by the wall clock: when it is to leave, and its limit
        self._age = 0.0

    def refusal(self, request: JoinRequest, placement: Placement, most: int | None) -> str:
        if why_not := scaling.refusal(self.stages.job, placement, needs_slurm=False):
            return why_not
        if request.version != messages.VERSION:
            return "it runs another release of curator-cluster: use the job's image or environment."
        if most and len(self.roster.staying()) >= most:
            return f"the job has the {text.count(most, 'node')} of its --max-nodes."
        return ""

    def admit(self, request: JoinRequest, now: float) -> RosterEntry:
        node = self.roster.add_joiner(request.name, request.slurm_id)
        node.begin, self._admitted[node.id] = self._in_force(), self._age
        if (left := request.time_left) is not None:
            self._limits[node.id] = now + left - (request.warn_before or min(LEAVE_BEFORE, left / 2)), now + left
        return node

    def is_first_ready(self, node: RosterEntry) -> bool:
        return self._admitted.pop(node.id, None) is not None

    def welcome(self, info: NodeInfo, label: str) -> list[Note | Save]:
        workers, size = text.count(info.workers, f"{info.device.upper()} worker"), len(self.roster.active())
        told = Note(NoteKind.INFO, f"{label} has joined with {workers}. The job has {size} nodes.")
        return [told, *barriers.mixed_devices(self.roster.infos()), Save()]

    def orders_for(self, node: RosterEntry, standing: list[Order]) -> list[Order]:
        """What a node that dials is told of the orders that stand. A joiner has its own `Begin` and `Start`."""
        if not node.begin:
            return standing
        starts = [order for order in standing if isinstance(order, Start) and not node.is_arriving]
        others = [order for order in standing if not isinstance(order, Begin | Start)]
        return [node.begin, *(dataclasses.replace(one, generation=node.begin.generation) for one in starts), *others]

    def _in_force(self) -> Begin:
        call = self.calls.in_force
        return Begin(self.stages.generation, self.stages.index, call.name, call.settings)

    def begin_stage(self) -> None:
        for node in self.roster.nodes.values():
            if node.is_joiner:
                node.begin, node.has_joined = self._in_force(), False

    def advance(self, started: Start | None) -> list[Send | Loss]:
        """`started` is the order with which the others began this stage."""
        if not self._admitted or not started or self.calls.is_under_way:
            return []
        found: list[Send | Loss] = []
        first = self.roster.nodes[0].info
        for node in self.roster.arriving():
            assert node.begin and first
            if node.begin.generation != self.stages.generation:
                node.begin, node.has_joined = self._in_force(), False
                found.append(Send(node.id, node.begin))
            elif node.has_joined and node.info:
                try:
                    barriers.require_same_versions([first, node.info])
                except Problem as problem:
                    found.append(Loss([node.id], problem.outcome))
                else:
                    node.is_arriving = False
                    found.append(Send(node.id, dataclasses.replace(started, generation=node.begin.generation)))
        return found

    def overdue(self, seconds: float) -> list[Loss]:
        self._age += seconds
        found, settings = [], self.stages.job
        for rank, admitted in list(self._admitted.items()):
            node = self.roster.nodes[rank]
            has_come = node.state is not NodeState.EXPECTED
            limit = settings.start_timeout if has_come else settings.silence_timeout + timeouts.HANDSHAKE
            if has_come and not node.is_present:
                del self._admitted[rank]
            elif self._age - admitted > limit:
                late = cluster_failed(f"{node.label} did not get ready within {text.duration(limit)}.")
                found.append(Loss([rank], late))
        return found

    def near_their_limit(self, now: float, jobs_limit: float | None) -> list[tuple[RosterEntry, float]]:
        """Each with the seconds that it has left."""
        due = {rank: limit for rank, (when, limit) in self._limits.items() if now >= when}
        nodes = [
            self.roster.nodes[rank] for rank, limit in due.items() if not jobs_limit or limit < jobs_limit - SAME_END
        ]
        for node in nodes:
            del self._limits[node.id]
        return [(node, due[node.id] - now) for node in nodes if node.is_present]
