"""The rules of `cc.stage`, which replaces every node's workers under a scheduler that lives on.

    preparing --all are `Prepared`--> pausing --`WorkersPaused`--> switching --all have `Switched`--> done

Until the switch nothing is stopped, so a refusal leaves the old workers as they are. If the new ones then do not
start, the same steps bring back workers like the old.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Record, Save, Say
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.health.work_watch import WorkWatch
from curator_cluster.coordinator.rules.nodes import barriers
from curator_cluster.coordinator.rules.nodes.connections import Connections
from curator_cluster.coordinator.rules.nodes.roster import Loss, RosterEntry, labels
from curator_cluster.coordinator.rules.stages.sequence import StageSequence
from curator_cluster.errors import Outcome, cluster_failed
from curator_cluster.jobdir.state import Phase
from curator_cluster.protocol.engine_messages import Aftermath, PauseWorkers, StageAnswer, StageRequested, WorkersPaused
from curator_cluster.protocol.messages import Prepare, Prepared, Switch, Switched, warning
from curator_cluster.render import cluster_text, task_text


class Step(enum.Enum):
    PREPARING = enum.auto()
    PAUSING = enum.auto()
    SWITCHING = enum.auto()


@dataclass
class Swap:
    order: Prepare
    began: float
    step_began: float
    undoes: Outcome | None = None  # why the swap before this one failed
    warnings: list[str] = field(default_factory=list)
    step: Step = Step.PREPARING
    answers: dict[int, Prepared | Switched] = field(default_factory=dict)  # to the step's order, by node


class WorkerSwap:
    def __init__(self, job: JobContext, stages: StageSequence, connections: Connections, watch: WorkWatch) -> None:
        self.job, self.roster, self.clock, self.out = job, job.roster, job.clock, job.out
        self.stages, self.connections, self.watch = stages, connections, watch
        self.in_force = StageRequested("")
        self._swap: Swap | None = None

    @property
    def is_under_way(self) -> bool:
        return self._swap is not None

    def begin_stage(self) -> None:
        self._swap, self.in_force = None, StageRequested("")

    def requested(self, request: StageRequested) -> None:
        if self.job.phase is Phase.RUNNING:  # else its scheduler is about to end
            self._prepare(request)

    def received(self, node: RosterEntry, report: Prepared | Switched) -> None:
        swap, step = self._swap, Step.PREPARING if isinstance(report, Prepared) else Step.SWITCHING
        if swap and swap.step is step and report.generation == swap.order.generation:
            swap.answers[node.id] = report

    def advance(self) -> list[Loss]:
        """Take the next step, if the nodes' answers allow it."""
        swap = self._swap
        if not swap or swap.step is Step.PAUSING:
            return []
        nodes = {node.id: node for node in self.roster.active()}
        failed = [
            Loss([nodes[rank]], one.problem) for rank, one in swap.answers.items() if one.problem and rank in nodes
        ]
        of_needed = next((loss for loss in failed if not loss.nodes[0].is_dispensable), None)
        unanswered = [node for rank, node in nodes.items() if rank not in swap.answers]
        if failed and not of_needed:
            # A joiner may lack what the stage needs. It goes, once the others have shown that the settings are good.
            return failed[:1] if all(node.is_dispensable for node in unanswered) else []
        if of_needed and swap.undoes:
            return [of_needed]
        if of_needed and swap.step is Step.PREPARING:
            self._call_off(swap, of_needed.outcome)
        elif unanswered:
            pass
        elif swap.step is Step.PREPARING:
            self._enter(swap, Step.PAUSING)
            self.out.add(PauseWorkers(swap.order.generation))
        elif of_needed:
            self.out.add(Record(f"stage {swap.order.name} failed to start: {of_needed.outcome.reason}"))
            undoing = self._prepare(self.in_force)
            undoing.undoes, undoing.warnings = of_needed.outcome, swap.warnings
        else:
            self._complete(swap)
        return []

    def workers_paused(self, report: WorkersPaused) -> None:
        swap = self._swap
        if not swap or swap.step is not Step.PAUSING or report.generation != swap.order.generation:
            return
        if report.problem and not swap.undoes:
            self._call_off(swap, cluster_failed(report.problem))
            return
        if report.results:
            lost = f"{text.count(report.results, 'result')} ({text.size(report.size)})"
            hint = "To avoid that, write them to files and drop them first."
            swap.warnings.append(f"Dask recomputes {lost} that only the old workers had. {hint}")
        self._enter(swap, Step.SWITCHING)
        self.stages.begin_call(swap.order.name, swap.order.generation)
        self.connections.broadcast(Switch(swap.order.generation))

    def overdue(self) -> list[Loss]:
        swap, settings, work = self._swap, self.job.job_settings, self.watch.diagnostics.work
        if not swap or self.clock.since(swap.step_began) <= settings.start_timeout:
            return []
        within = f"within {settings.time_in_words('start_timeout')}"
        lagging = [node for node in self.roster.active() if node.id not in swap.answers]
        late = cluster_failed(f"{labels(lagging)} did not get the workers of stage {swap.order.name} ready {within}.")
        if swap.step is Step.PAUSING:
            oldest = f"task {task_text.on_node(work.oldest[0])}" if work and work.oldest else "the running tasks"
            late = cluster_failed(f"{oldest} did not finish {within}: wait for it before the stage.")
        only_joiners = swap.step is Step.PREPARING and all(node.is_dispensable for node in lagging)
        if swap.undoes or swap.step is Step.SWITCHING or only_joiners:
            return [Loss([node], late) for node in lagging]
        self._call_off(swap, late)
        return []

    def _prepare(self, request: StageRequested) -> Swap:
        order = Prepare(self.stages.new_generation(), request.name, request.settings)
        self._swap = Swap(order, self.clock.age, self.clock.age)
        self.connections.broadcast(order)
        return self._swap

    def _enter(self, swap: Swap, step: Step) -> None:
        swap.step, swap.step_began, swap.answers = step, self.clock.age, {}

    def _call_off(self, swap: Swap, why: Outcome) -> None:
        self._swap = None
        self.connections.broadcast(Switch(swap.order.generation, is_called_off=True))
        self.out.add(StageAnswer(why, Aftermath.KEPT))

    def _complete(self, swap: Swap) -> None:
        order = swap.order
        warnings: dict[str, str] = {}
        self._swap, self.in_force = None, StageRequested(order.name, order.settings)
        for rank, report in swap.answers.items():
            if isinstance(report, Switched) and report.info:
                self.roster.nodes[rank].info, warnings = report.info, {**report.warnings, **warnings}
        self.roster.shown = nodes = self.roster.infos()
        self.job.settings = self.stages.settings.changed(order.settings)
        self.watch.diagnostics.workers_replaced()
        workers = self.stages.describe(nodes)
        if swap.undoes:
            self.out.add(Save(), StageAnswer(swap.undoes, Aftermath.RESTORED, swap.warnings))
            return
        ready = f"stage {order.name} is ready after {text.duration(self.clock.since(swap.began))}, with {workers}"
        self.out.note(*(warning(*entry) for entry in warnings.items()), *barriers.mixed_devices(nodes))
        self.out.add(Say(cluster_text.nodes(nodes)), Say(ready), Record(ready, is_milestone=True))
        cudf_spill = next((node.cudf_spill for node in nodes if node.cudf_spill is not None), None)
        self.out.add(*map(Record, swap.warnings), Save(), StageAnswer(warnings=swap.warnings, cudf_spill=cudf_spill))
