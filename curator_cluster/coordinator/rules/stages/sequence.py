"""The order of a job file's stages, and the record of every stage: the file's, and those of `cc.stage`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Say
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.usage_meter import UsageMeter
from curator_cluster.errors import Cause, Outcome, State
from curator_cluster.jobdir.state import NodeSize, StageState
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.protocol.work import Shards, ShardsState, Work
from curator_cluster.render import cluster_text
from curator_cluster.settings import Settings


class StageSequence:
    def __init__(self, job: JobContext, usage: UsageMeter) -> None:
        self.job, self.listed, self.usage = job, job.job_settings.stages, usage
        self.index = -1  # of the file's stage that runs, among those of this allocation
        self.first_generation = 0  # of that stage. Each call of `cc.stage` in it makes another.
        self._generations = itertools.count(0 if self.listed else 1)
        self._finished_before: Collection[str] = ()
        self._states = {0: StageState()}  # by generation
        self.doubted = ""  # a stage whose success a signal has taken back
        self._succeeded_at: float | None = None  # the last stage, while a signal may yet turn out to have ended it

    @property
    def name(self) -> str:
        return self.listed[self.index].name if self.index >= 0 else ""

    @property
    def title(self) -> str:
        job = self.job.job_settings
        before, after = job.stages_before, len(job.stages_after) + len(job.stages_left_out)
        return f"stage {self.name} ({before + self.index + 1} of {before + len(self.listed) + after})"

    @property
    def settings(self) -> Settings:
        """The settings over which `cc.stage` lays its own."""
        return self.listed[self.index].settings if self.index >= 0 else self.job.job_settings

    @property
    def generation(self) -> int:
        """The generation of the workers which are running or starting."""
        return max(self._states)

    @property
    def has_finished_any(self) -> bool:
        return self.last_succeeded is not None

    @property
    def last_succeeded(self) -> str | None:
        return next((state.name for state in reversed(self._states.values()) if state.has_succeeded), None)

    def skip(self, finished: Collection[str]) -> None:
        self._finished_before = finished
        if finished:
            names = text.some(stage.name for stage in self.listed if stage.name in finished)
            self.job.out.info(f"skipping what an earlier attempt has finished: {names}")

    def next_index(self) -> int | None:
        later = range(self.index + 1, len(self.listed))
        return next((index for index in later if self.listed[index].name not in self._finished_before), None)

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
        words = cluster_text.workers_of(nodes)
        state = self._states[self.generation]
        state.workers = words
        if smallest := min(nodes, key=lambda node: node.memory, default=None):
            state.smallest_node = NodeSize.of(smallest)
        return words

    def count_shards(self, call: Shards, before: Shards | None) -> None:
        """`before` is the last report on that output, which may be of an earlier call."""
        is_same_call = before and before.state is ShardsState.RUNNING and before.done <= call.done
        counted, cost = before if before and is_same_call else Shards(), self._states[self.generation].cost
        cost.shards_done += call.done - counted.done
        cost.bytes_done += call.bytes_done - counted.bytes_done

    def keep_work(self, generation: int, work: Work | None) -> None:
        """Each stage of the file has a scheduler of its own, whose figures end with it."""
        if work and generation in self._states:
            self._states[generation].work = work

    def succeed(self) -> None:
        self._states[self.first_generation].has_succeeded, self._succeeded_at = True, self.job.clock.age
        self.job.out.add(Say(f"{self.title} has succeeded"))

    def command_started(self) -> None:
        self._succeeded_at = None

    def signalled(self) -> None:
        """A stage that ended with code 0 just before a signal may have done so because of it."""
        if self._succeeded_at is not None and self.job.clock.since(self._succeeded_at) <= timeouts.SIGNAL_RACE:
            last = next(state for state in reversed(self._states.values()) if state.has_succeeded)
            last.has_succeeded, self.doubted, self._succeeded_at = False, last.name, None

    def success(self) -> Outcome:
        last, after = self.listed[-1].name, self.job.job_settings.stages_after
        reason = f"the last stage, {last}, has succeeded."
        if after:
            reason = f"stage {last} has succeeded, and {after[0]} follows in its own allocation."
        elif left_out := self.job.job_settings.stages_left_out:
            reason = f"stage {last} has succeeded, and --to has left out {text.some(left_out)}."
        return Outcome(State.SUCCEEDED, 0, reason, cause=Cause.COMMAND)

    def states(self) -> list[StageState]:
        if not self.name and len(self._states) <= 1:
            return []
        return [
            dataclasses.replace(state, cost=state.cost.plus(self.usage.of_generation(generation).in_brief()))
            for generation, state in self._states.items()
        ]
