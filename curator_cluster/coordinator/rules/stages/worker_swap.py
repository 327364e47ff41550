"""The rules of `cc.stage`, which replaces every node's workers under a scheduler that lives on.

    preparing --all `Prepared`--> pausing --`WorkersPaused`--> switching --all `Switched`--> done

Until the switch nothing is stopped, so a refusal leaves the old workers as they are. If the new ones then do not
start, the same steps bring back workers like the old.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Loss, Record, Save, Say
from curator_cluster.coordinator.rules.nodes import barriers
from curator_cluster.coordinator.rules.nodes.roster import Roster, labels
from curator_cluster.coordinator.rules.stages.sequence import StageSequence
from curator_cluster.errors import BAD_INPUT, Outcome, cluster_failed
from curator_cluster.protocol.engine_messages import PauseWorkers, StageAnswer, StageRequested, WorkersPaused
from curator_cluster.protocol.messages import Note, Prepare, Prepared, Switch, Switched, warning
from curator_cluster.protocol.work import Work
from curator_cluster.render import cluster_text, task_text
from curator_cluster.settings import Settings


class Step(enum.Enum):
    PREPARING = enum.auto()
    DRAINING = enum.auto()
    SWITCHING = enum.auto()


# `Settings` are those that hold from now on.
Result = Prepare | Switch | PauseWorkers | StageAnswer | Settings | Loss | Note | Say | Record | Save


@dataclass
class Change:
    order: Prepare
    undoes: Outcome | None = None  # why the change before this one failed
    warnings: list[str] = field(default_factory=list)
    step: Step = Step.PREPARING
    age: float = 0
    step_began: float = 0
    answers: dict[int, Prepared | Switched] = field(default_factory=dict)  # to the step's order, by node

    def enter(self, step: Step) -> None:
        self.step, self.step_began, self.answers = step, self.age, {}


class WorkerSwap:
    def __init__(self, roster: Roster, stages: StageSequence) -> None:
        self.roster, self.stages = roster, stages
        self._change: Change | None = None
        self.in_force = StageRequested("")

    @property
    def is_under_way(self) -> bool:
        return self._change is not None

    def forget(self) -> None:
        """The next stage of the job file begins."""
        self._change, self.in_force = None, StageRequested("")

    def requested(self, request: StageRequested) -> list[Result]:
        self._change = Change(Prepare(self.stages.new_generation(), request.name, request.settings))
        return [self._change.order]

    def received(self, node: int, report: Prepared | Switched) -> list[Result]:
        change, step = self._change, Step.PREPARING if isinstance(report, Prepared) else Step.SWITCHING
        if change and change.step is step and report.generation == change.order.generation:
            change.answers[node] = report
        return self.advance()

    def advance(self) -> list[Result]:
        change, nodes = self._change, {node.id for node in self.roster.active()}
        if not change or change.step is Step.DRAINING:
            return []
        losses = [Loss([node], one.problem) for node, one in change.answers.items() if one.problem and node in nodes]
        needed = {node for node in nodes if not self.roster.nodes[node].is_dispensable}
        problems = [loss for loss in losses if needed.issuperset(loss.nodes)]
        if losses and not problems:
            # A joiner may lack what the stage needs. It goes, once the others have shown that the settings are good.
            return [] if needed - change.answers.keys() else [losses[0]]
        if problems and change.undoes:
            return [problems[0]]
        if problems and change.step is Step.PREPARING:
            return self._call_off(change, problems[0].outcome)
        if nodes - change.answers.keys():
            return []
        if change.step is Step.PREPARING:
            change.enter(Step.DRAINING)
            return [PauseWorkers(change.order.generation)]
        if problems:
            order = Prepare(self.stages.new_generation(), self.in_force.name, self.in_force.settings)
            self._change = Change(order, undoes=problems[0].outcome, warnings=change.warnings)
            return [Record(f"stage {change.order.name} failed to start: {problems[0].outcome.reason}"), order]
        return self._complete(change)

    def drained(self, report: WorkersPaused) -> list[Result]:
        change = self._change
        if not change or change.step is not Step.DRAINING or report.generation != change.order.generation:
            return []
        if report.problem and not change.undoes:
            return self._call_off(change, cluster_failed(report.problem))
        if report.results:
            lost = f"{text.count(report.results, 'result')} ({text.size(report.size)})"
            hint = "To spare that, write them to files and drop them first."
            change.warnings.append(f"Dask recomputes {lost} that only the old workers had. {hint}")
        change.enter(Step.SWITCHING)
        self.stages.begin_call(change.order.name, change.order.generation)
        return [Switch(change.order.generation)]

    def tick(self, seconds: float, work: Work | None) -> list[Result]:
        change, settings = self._change, self.stages.job
        assert change
        change.age += seconds
        if change.age - change.step_began <= settings.start_timeout:
            return []
        within = f"within {settings.time_in_words('start_timeout')}"
        lagging = [node for node in self.roster.active() if node.id not in change.answers]
        late = cluster_failed(f"{labels(lagging)} did not get the workers of stage {change.order.name} ready {within}.")
        if change.step is Step.DRAINING:
            oldest = f"task {task_text.on_node(work.oldest[0])}" if work and work.oldest else "the running tasks"
            late = cluster_failed(f"{oldest} did not finish {within}: wait for it before the stage.")
        only_joiners = change.step is Step.PREPARING and all(node.is_dispensable for node in lagging)
        if change.undoes or change.step is Step.SWITCHING or only_joiners:
            return [Loss([node.id], late) for node in lagging]
        return self._call_off(change, late)

    def _call_off(self, change: Change, why: Outcome) -> list[Result]:
        self._change = None
        answer = StageAnswer(why.adding("; the old workers are as they were"), why.exit_code == BAD_INPUT)
        return [Switch(change.order.generation, is_called_off=True), answer]

    def _complete(self, change: Change) -> list[Result]:
        order = change.order
        warnings: dict[str, str] = {}
        self._change, self.in_force = None, StageRequested(order.name, order.settings)
        for node, report in change.answers.items():
            if isinstance(report, Switched) and report.info:
                self.roster.nodes[node].info, warnings = report.info, {**report.warnings, **warnings}
        nodes = self.roster.infos()
        workers, settings = self.stages.describe(nodes), self.stages.settings.changed(order.settings)
        if why := change.undoes:
            problem = why.adding("; workers like the old ones have been started")
            return [settings, Save(), StageAnswer(problem, why.exit_code == BAD_INPUT, change.warnings)]
        ready = f"stage {order.name} is ready after {text.duration(change.age)}, with {workers}"
        notes = [*(warning(*entry) for entry in warnings.items()), *barriers.mixed_devices(nodes)]
        told: list[Result] = [
            Say(cluster_text.nodes(nodes)),
            Say(ready),
            Record(ready, is_milestone=True),
            *map(Record, change.warnings),
        ]
        return [settings, *notes, *told, Save(), StageAnswer(warnings=change.warnings)]
