"""The world of simulator_sizing.py with a job file's stages, calls of `cc.stage`, a time limit and requeues.

A `Pipeline` plays one attempt after another, as the batch script would, and keeps what each has really finished.
"""

import dataclasses
import random
from collections import Counter

from curator_cluster.coordinator.rules import events
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.errors import State, command_ended
from curator_cluster.protocol import messages
from curator_cluster.protocol.engine_messages import PauseWorkers, StageAnswer, StageRequested, WorkersPaused
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings.stages import StageList, StageText
from simulation import simulator, simulator_sizing
from simulation.simulator import NEVER

MAX_ATTEMPTS = 12


class Agent:
    """It follows `Begin` from one generation to the next, as the real one does."""

    generation = -1

    def obey(self, order):
        key = type(order), getattr(order, "generation", None)
        if type(order) is messages.Stop:
            super().obey(order)
        if self.stop or key in self.seen:
            return
        self.seen.add(key)
        match order:
            case messages.Begin(generation, index) if generation > self.generation:
                self.generation, self.index = generation, index
                self.todo.clear()
                self.answer(messages.Joined(simulator.INFO, generation=generation))
                if self.rank == 0:
                    self.world.dask = Dask(self.world, generation)
            case messages.Start(generation=self.generation):
                self.answer(messages.Ready(self.generation))
            case messages.Run():
                self.report(messages.Running(self.generation))
                self.world.begin_command(self.index)
            case messages.Prepare(generation) if generation > self.generation:
                self.answer(messages.Prepared(generation))
            case messages.Switch(generation, is_called_off=False) if generation > self.generation:
                info = NodeInfo(rank=self.rank, name=self.name, threads=simulator_sizing.THREADS, versions={})
                self.answer(messages.Switched(generation, info=info))
            case messages.Warn() if self.rank == 0:
                self.later(2, lambda: self.fail(command_ended("the command", 75)))

    def answer(self, report):
        self.later(self.world.random.randrange(3), lambda: self.report(report))


class RankZero(Agent, simulator_sizing.RankZero):
    def step(self):
        if not self.age:
            self.handle(events.StagesRead(set(self.world.pipeline.recorded)))
        super().step()

    def save(self):
        super().save()
        self.world.recorded = [state.name for state in self.rules.stages.states() if state.has_succeeded]


class Member(Agent, simulator_sizing.Member):
    pass


class Dask(simulator_sizing.Dask):
    """Of one stage. Between two steps, its script may call `cc.stage`."""

    is_swapping = False

    def __init__(self, world, generation):
        super().__init__(world)
        self.generation, self.steps = generation, self.steps[:2]
        for node in world.nodes:  # the scheduler is new
            node.has_workers = False

    def submit(self):
        if self.is_swapping:
            return
        if self.has_begun and self.steps and not (self.pending or self.pause) and self.world.random.random() < 0.3:
            self.is_swapping = True
            self.world.nodes[0].handle(StageRequested("other workers"))
        else:
            super().submit()

    def finish(self):
        first, self.has_begun = self.world.nodes[0], False
        self.world.pipeline.finished.append(self.world.settings.stages[first.index].name)
        first.report(messages.Done(self.generation))


class World(simulator_sizing.World):
    """One attempt."""

    rank_zero, member = RankZero, Member

    def __init__(self, seed, pipeline):
        self.pipeline, self.recorded = pipeline, []
        super().__init__(seed)
        for node in self.nodes:
            node.todo.clear()  # each waits for its `Begin`

    def complete(self, settings):
        limit = self.random.choice([None, 60, 150])
        settings = dataclasses.replace(settings, command=None, deadline=limit, warn_before=limit and 20)
        return settings.with_stages(StageList([StageText(name, {"command": "x"}) for name in self.pipeline.names]))

    def begin_command(self, index):
        names, pipeline = self.pipeline.names, self.pipeline
        assert names[index] not in pipeline.recorded, "a stage ran again after its success was recorded"
        assert set(names[:index]) <= set(pipeline.finished), "a stage began before the one before it had finished"
        self.dask.has_begun = True

    def carry_out(self, action):
        if type(action) is PauseWorkers:
            self.nodes[0].later(1, lambda: self.nodes[0].handle(WorkersPaused(action.generation)))
        elif type(action) is StageAnswer:
            self.dask.is_swapping = False
            self.counts["swaps"] += 1
        super().carry_out(action)

    def check(self):
        """How promptly the size follows the work is for simulator_sizing.py."""


class Pipeline:
    def __init__(self, seed):
        self.random, self.counts = random.Random(seed), Counter()
        self.names = list("abc"[: self.random.randint(1, 3)])
        self.finished, self.recorded = [], set()  # by the commands themselves; in the states of earlier attempts

    def play(self):
        for _ in range(MAX_ATTEMPTS):
            self.world = world = World(self.random.randrange(2**32), self)
            world.play()
            self.judge(world)
            self.recorded.update(world.recorded)
            self.counts += world.counts
            if not (world.files.marker and world.files.marker.out_of_time):
                return
            self.counts["requeues"] += 1
            self.counts["skips"] += len(self.recorded)

    def judge(self, world):
        first, verdict = world.nodes[0], world.files.marker
        assert not world.wrong_writers, "a node that the job could go on without wrote a marker"
        assert not first.exit or verdict is first.exit.outcome, "rank 0 says one thing, and the marker another"
        assert set(world.recorded) <= set(self.finished), "a stage is recorded that has not finished"
        if verdict and verdict.state is State.SUCCEEDED:
            assert set(self.finished) == set(self.names), "a success that the commands did not reach"
        assert world.story or not first.rules.roster.in_state(states.Lost), "a node was lost with no fault"
        needed = world.nodes[: 1 if world.settings.sizes_itself else world.size]
        if all(node.has_kept_touch() and node.impaired_at == NEVER for node in needed) or not world.story:
            assert verdict.state is State.SUCCEEDED or verdict.out_of_time, "the job failed with no fault"


def run(seed):
    """Returns how often each thing happened."""
    pipeline = Pipeline(seed)
    try:
        pipeline.play()
    except AssertionError as error:
        world = pipeline.world
        raise AssertionError(f"seed {seed}: {error} (at {world.now} s; {world.story}; {world.files.marker})") from None
    return pipeline.counts
