"""The order of a job file's stages, and the account of every stage: the file's, and those of `cc.stage`."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from curator_cluster import text
from curator_cluster.coordinator.rules.usage_meter import UsageMeter
from curator_cluster.errors import Cause, Outcome, State
from curator_cluster.jobdir.state import StageState
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.protocol.work import Work
from curator_cluster.settings import Settings
from curator_cluster.settings.stages import Stages


class StageSequence:
    def __init__(self, settings: Settings, usage: UsageMeter) -> None:
        self.job, self.listed, self.usage = settings, settings.stages or Stages([]), usage
        self.index = -1  # of the file's stage that runs, among those of this allocation
        self.first_generation = 0  # of that stage. Each call of `cc.stage` in it makes another.
        self._generations = itertools.count(0 if settings.stages else 1)
        self.finished_before: Collection[str] = ()
        self._states = {0: StageState()}  # by generation

    @property
    def name(self) -> str:
        return self.listed.here[self.index].name if self.index >= 0 else ""

    @property
    def title(self) -> str:
        return f"stage {self.name} ({self.listed.before + self.index + 1} of {self.listed.total})"

    @property
    def settings(self) -> Settings:
        """Those over which `cc.stage` lays its own."""
        return self.job.of_stage(self.index) if self.index >= 0 else self.job

    @property
    def generation(self) -> int:
        """That of the workers which are running or starting."""
        return max(self._states)

    @property
    def has_finished_any(self) -> bool:
        return any(state.has_succeeded for state in self._states.values())

    def next_index(self) -> int | None:
        later = range(self.index + 1, len(self.listed.here))
        return next((index for index in later if self.listed.here[index].name not in self.finished_before), None)

    def new_generation(self) -> int:
        return next(self._generations)

    def begin(self, index: int) -> None:
        self.index, self.first_generation = index, self.new_generation()
        self.begin_call("", self.first_generation)

    def begin_call(self, call: str, generation: int) -> None:
        self.usage.begin(generation)
        self._states[generation] = StageState(self.name, call)

    def describe(self, nodes: Sequence[NodeInfo]) -> str:
        """Note what the newest generation consists of."""
        workers: Counter[str] = Counter()
        for node in nodes:
            noun = f"{node.device.upper()} worker" if node.ranks is None else "rank"
            workers[noun] += node.workers or len(node.ranks or ())
        words = " and ".join(text.count(count, noun) for noun, count in workers.items())
        self._states[self.generation].workers = words
        return words

    def keep_work(self, generation: int, work: Work | None) -> None:
        """Each stage of the file has a scheduler of its own, whose account ends with it."""
        if work and generation in self._states:
            self._states[generation].work = work

    def succeed(self) -> None:
        self._states[self.first_generation].has_succeeded = True

    def doubt_success(self) -> None:
        """The stage that has just ended with code 0 did so because of a signal."""
        if succeeded := [state for state in self._states.values() if state.has_succeeded]:
            succeeded[-1].has_succeeded = False

    def success(self) -> Outcome:
        listed = self.listed
        reason = f"the last stage, {listed.here[-1].name}, has succeeded."
        if listed.after:
            reason = f"stage {listed.here[-1].name} has succeeded, and {listed.after[0]} follows in its own allocation."
        return Outcome(State.SUCCEEDED, 0, reason, cause=Cause.COMMAND)

    def named(self, outcome: Outcome) -> Outcome:
        if not self.name or not outcome.exit_code:
            return outcome
        if not outcome.stage:
            outcome = dataclasses.replace(outcome, reason=f"stage {self.name}: {outcome.reason}", stage=self.name)
        succeeded = [state.name for state in self._states.values() if state.has_succeeded]
        return dataclasses.replace(outcome, last_succeeded=succeeded[-1] if succeeded else None)

    def states(self) -> list[StageState]:
        if not self.name and len(self._states) <= 1:
            return []
        return [
            dataclasses.replace(state, cost=self.usage.of_generation(generation).in_brief())
            for generation, state in self._states.items()
        ]
