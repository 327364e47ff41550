"""Admits a joiner to a live job.

Admitted --`Hello`--> Arriving, told to `Begin` --`Joined`, and no swap under way--> Starting --`Ready`--> Working
"""

from __future__ import annotations

import dataclasses

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Save
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.nodes import barriers, states
from curator_cluster.coordinator.rules.nodes.roster import Joiner, Loss, RosterEntry
from curator_cluster.coordinator.rules.stages.worker_swap import WorkerSwap
from curator_cluster.errors import Problem, cluster_failed
from curator_cluster.plan import scaling
from curator_cluster.protocol import messages, timeouts
from curator_cluster.protocol.messages import Begin, JoinRequest, Start
from curator_cluster.render import cluster_text


class Admission:
    def __init__(self, job: JobContext, swap: WorkerSwap) -> None:
        self.job, self.roster, self.clock, self.out = job, job.roster, job.clock, job.out
        self.swap = swap
        self._admitted: dict[int, float] = {}  # when, for those that have never been ready

    def refusal(self, request: JoinRequest, max_nodes: int | None) -> str:
        if why_not := scaling.refusal(self.job.job_settings, self.job.placement, needs_slurm=False):
            return why_not
        if request.version != messages.VERSION:
            return "it runs another release of curator-cluster: use the job's image or environment."
        if max_nodes and len(self.roster.staying()) >= max_nodes:
            return f"the job has the {text.count(max_nodes, 'node')} of its --max-nodes."
        return ""

    def admit(self, request: JoinRequest) -> RosterEntry:
        node = self.roster.add_joiner(request.name, Joiner(request.slurm_id, self._in_force()))
        self._admitted[node.id] = self.clock.age
        return node

    def ready(self, node: RosterEntry) -> None:
        """The first time that a joiner is, it becomes one of the job's nodes."""
        if self._admitted.pop(node.id, None) is None or not node.info:
            return
        self.roster.hide(node)
        self.roster.shown = [*(self.roster.shown or []), node.info]
        workers = cluster_text.workers_of([node.info])
        self.out.info(f"{node.label} has joined with {workers}. The job has {text.count(self.roster.size, 'node')}.")
        self.out.note(*barriers.mixed_devices(self.roster.infos()))
        self.out.add(Save())

    def begin_stage(self) -> None:
        for node in self.roster.nodes.values():
            self._follow_stage(node)

    def start_joiners(self, start: Start | None) -> list[Loss]:
        """`start` is the order with which the others began this stage."""
        if not self._admitted or not start or self.swap.is_under_way:
            return []
        losses, first = [], self.roster.nodes[0].info
        for node in self.roster.in_state(*states.JOINING):
            assert node.joiner and first
            if node.joiner.begin != self._in_force():
                self._follow_stage(node)
                self.out.send(node.id, node.joiner.begin)
            elif node.state == states.Arriving(has_plan=True) and node.info:
                try:
                    barriers.require_same_versions([first, node.info])
                except Problem as problem:
                    losses.append(Loss([node], problem.outcome))
                else:
                    self.roster.move(node, states.Starting())
                    self.out.send(node.id, dataclasses.replace(start, generation=node.joiner.begin.generation))
        return losses

    def overdue(self) -> list[Loss]:
        losses, settings = [], self.job.job_settings
        for rank, admitted in list(self._admitted.items()):
            node = self.roster.nodes[rank]
            has_come = not node.is_in(states.Admitted)
            limit = settings.start_timeout if has_come else settings.silence_timeout + timeouts.HANDSHAKE
            if not node.is_in(*states.ACTIVE):
                del self._admitted[rank]
            elif self.clock.since(admitted) > limit:
                losses.append(
                    Loss([node], cluster_failed(f"{node.label} did not get ready within {text.duration(limit)}."))
                )
        return losses

    def _follow_stage(self, node: RosterEntry) -> None:
        if node.joiner:
            node.joiner.begin = self._in_force()
        if node.is_in(states.Arriving):
            self.roster.move(node, states.Arriving(has_plan=False))

    def _in_force(self) -> Begin:
        stages, call = self.swap.stages, self.swap.in_force
        return Begin(stages.generation, stages.index, call.name, call.settings)
