"""The world of simulator.py, for a job that grows and shrinks: it gains a queue, tasks, joiners and a user.

The rules of all nodes are the real ones. `Slurm` and `Dask` are models. `World.check` judges each second by what
is true in them, not by what the rules believe.
"""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass

from curator_cluster.coordinator.rules import actions, events
from curator_cluster.coordinator.rules.membership import Tick
from curator_cluster.errors import State, command_ended
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import messages
from curator_cluster.protocol.engine_messages import RemoveWorkers, Retire, Retired, Sampled, StayReason
from curator_cluster.protocol.reports import ClusterSample, NodeInfo, NodeSample
from curator_cluster.protocol.work import Kind, TaskInfo, Work
from curator_cluster.settings import Settings
from simulation import simulator
from simulation.simulator import NEVER, SILENCE, START_TIMEOUT

THREADS = 2
OF_NODES = ("kill", "power off", "freeze", "hang", "cut", "reset", "fail", "signal", "preempt", "take away")
OF_SLURM = ("refuse", "broken joiner")
OF_USERS = ("scale", "join")
# (tasks, seconds of each, seconds that the script spends alone before them)
STEPS = ((1, 40, 0), (1, 3, 0), (40, 2, 0), (60, 5, 0), (12, 20, 0), (30, 3, 4), (30, 3, 30), (2, 1, 100))


class Agent:
    """What a node does beyond simulator.Process: its workers join the model of Dask, which plays the command."""

    has_workers = False
    stop = None

    def report(self, report):
        if type(report) is messages.Joined:
            info = NodeInfo(rank=self.rank, name=self.name, workers=1, threads=THREADS, versions={})
            report = messages.Joined(info, generation=report.generation)
        self.has_workers |= type(report) is messages.Ready
        super().report(report)

    def obey(self, order):
        if type(order) is messages.Stop:
            self.stop = self.stop or order
        if type(order) is messages.Begin and messages.Begin not in self.seen:
            self.later(self.world.random.randrange(3), lambda: self.report(messages.Joined(simulator.INFO)))
        super().obey(order)

    def end_command(self):
        self.world.dask.has_begun = True

    def is_sound(self):
        return self.is_alive and self.is_untouched() and not self.stop


class RankZero(Agent, simulator.RankZero):
    name = "n0"

    def handle(self, event):
        super().handle(Tick(1, self.world.now) if type(event) is Tick else event)


class Member(Agent, simulator.Member):
    def __init__(self, world, rank, name=None):
        super().__init__(world, rank, world.now)
        self.name, self.impaired_at, self.is_joiner = name or f"n{rank}", NEVER, bool(name)
        if self.is_joiner:
            self.todo.clear()


@dataclass
class Request:
    starts: float
    joins: float
    is_broken: bool
    node: Member | None = None
    is_over: bool = False


class Slurm:
    def __init__(self, world):
        self.world, self.requests, self.answers = world, {}, []
        self.held = list(world.names)
        self.can_shrink, self.wait = world.random.random() < 0.8, world.random.choice([0, 0, 5, 40, NEVER])
        self.refuses_until = self.broken_until = self.billed = self.busy_calls = 0
        self.refused_at = -NEVER

    def answer(self, event):
        self.answers.append((self.world.now + self.world.random.choice([0, 0, 1, 3]), event))

    def waiting(self):
        return [one for one in self.requests.values() if not (one.is_over or one.node)]

    def carry_out(self, action):
        world = self.world
        match action:
            case actions.QueueNode() if world.now < self.refuses_until:
                self.refused_at = world.now
                world.failures += 1
                self.answer(events.NodeQueued("", "a limit"))
            case actions.QueueNode():
                starts, slurm_id = world.now + 1 + self.wait, str(100 + len(self.requests))
                joins, is_broken = starts + world.random.randrange(4), world.now < self.broken_until
                self.requests[slurm_id] = Request(starts, joins, is_broken)
                self.answer(events.NodeQueued(slurm_id))
            case actions.ListQueue():
                live = {name: one.starts <= world.now for name, one in self.requests.items() if not one.is_over}
                self.answer(events.QueueListed({name: "RUNNING" if runs else "PENDING" for name, runs in live.items()}))
            case actions.CancelJoiner(slurm_id) if slurm_id in self.requests:
                request = self.requests[slurm_id]
                request.is_over = True
                if request.node:
                    assert not (request.node.is_sound() and world.dask.running[request.node]), "a task was cut"
                    world.inject("kill", request.node)
            case actions.CheckNodes():
                self.answer(events.NodesChecked(list(self.held)))
            case actions.GiveBack(names):
                self.give_back(names)

    def give_back(self, names):
        world = self.world
        assert "n0" not in names, "rank 0 was given back"
        assert self.can_shrink or not names, "a node was emptied that Slurm would never take"
        for node in (world.nodes[world.names.index(name)] for name in names):
            assert node.has_stopped or not world.is_undisturbed(node), "a node was given back while it worked"
        if not self.can_shrink:
            self.answer(events.GivenBack("disabled"))
        elif self.busy_calls:
            self.busy_calls -= 1
            self.answer(events.GivenBack("try again in a bit", will_pass=True))
        else:
            self.busy_calls = world.random.choice([0, 0, 1, 2])  # its database is catching up
            for name in names:
                self.take(name)
            self.answer(events.GivenBack(batch_host="n0"))

    def take(self, name):
        self.held = [other for other in self.held if other != name]
        self.world.nodes[self.world.names.index(name)].die()

    def step(self):
        world, first = self.world, self.world.nodes[0]
        for slurm_id, request in list(self.requests.items()):
            if request.node:
                request.is_over |= not request.node.is_alive
            elif world.now >= request.joins and not request.is_over:
                request.node = None if request.is_broken else world.join(slurm_id, world.now - request.starts)
                request.is_over = not request.node
                world.failures += request.is_over
        self.billed += len(self.held) + sum(
            not one.is_over and one.starts <= world.now for one in self.requests.values()
        )
        while first.is_running() and self.answers and self.answers[0][0] <= world.now:
            first.handle(self.answers.pop(0)[1])


class Dask:
    generation = 0

    def __init__(self, world):
        self.world, self.has_begun = world, False
        self.steps = world.random.choices(STEPS, k=world.random.randint(1, 4))
        self.story, self.kinds = list(self.steps), [Kind("none yet")]
        self.queued = self.length = self.pause = self.seen = 0
        self.running = defaultdict(list)  # by node: for how long each task has run
        self.idle, self.have_worked, self.closed, self.retiring = Counter(), set(), set(), {}
        self.is_full = world.random.random() < 0.1  # no node's results fit elsewhere

    def workers(self):
        return [node for node in self.world.nodes if node.has_workers and node not in self.closed]

    @property
    def pending(self):
        return self.queued + sum(map(len, self.running.values()))

    def close(self, node):
        self.closed.add(node)
        self.retiring.pop(node, None)
        self.queued += len(cut := self.running.pop(node, []))
        assert not (cut and self.world.is_undisturbed(node)), "a task was cut"

    def step(self):
        first = self.world.nodes[0]
        for node, order in list(self.retiring.items()):
            if order.only_if_idle and self.running[node]:
                answer = Retired(node.rank, StayReason.NEW_TASK)
            elif self.is_full and not order.is_forced:
                answer = Retired(node.rank, StayReason.NO_ROOM, "its results do not fit")
            elif self.running[node]:
                continue
            else:
                answer = Retired(node.rank)
                self.close(node)
            self.retiring.pop(node, None)
            first.handle(answer)
        for node in self.workers():
            if not node.is_alive or node.stop:
                self.close(node)
            elif node.is_running():
                before = self.running[node]
                self.running[node] = [age + 1 for age in before if age + 1 < self.length]
                self.kinds[-1].runs += len(before) - len(self.running[node])
        self.submit()
        for node in self.workers():
            if node not in self.retiring:
                taken = min(self.queued, THREADS - len(self.running[node]))
                self.running[node] += [0] * taken
                self.queued -= taken
            self.idle[node] = 0 if self.running[node] else self.idle[node] + 1
            self.have_worked |= {node} if self.running[node] else set()
        self.sample()

    def submit(self):
        if self.pending or not self.has_begun:
            return
        self.pause += 1
        if not self.steps:
            self.finish()
        elif self.pause > self.steps[0][2]:
            self.queued, self.length, _ = self.steps.pop(0)
            self.pause, self.seen, self.kinds[-1].pending = 0, self.seen + self.queued, 0
            self.kinds.append(Kind(f"step {len(self.kinds)}"))

    def finish(self):
        self.world.nodes[0].fail(command_ended("the command", 0))

    def sample(self):
        nodes = {
            str(node.rank): NodeSample(idle=self.idle[node] or None, has_worked=node in self.have_worked)
            for node in self.workers()
        }
        ages = sorted((age for own in self.running.values() for age in own), reverse=True)
        sample = ClusterSample(workers=len(nodes), seen=self.seen, running=len(ages), waiting=self.queued, nodes=nodes)
        sample.queued, sample.done = self.queued, self.seen - self.pending
        kind = self.kinds[-1]
        kind.pending, kind.seconds = self.pending, kind.runs * self.length
        oldest = [TaskInfo(kind=kind.name, seconds=age) for age in ages[:1]]
        work = Work(self.kinds, running=len(ages), oldest=oldest)
        self.world.nodes[0].handle(Sampled(sample, work, generation=self.generation))


class World(simulator.World):
    horizon = 1500
    rank_zero, member = RankZero, Member

    def __init__(self, seed):
        self.begin(seed)
        choose = self.random
        self.size, self.shares_files, self.command_takes = choose.randint(1, 4), True, 2
        self.names = tuple(f"n{rank}" for rank in range(self.size))
        self.settings = Settings(command="x", silence_timeout=SILENCE, start_timeout=START_TIMEOUT)
        self.least = self.most = self.target = None
        if choose.random() < 0.75:
            self.most = self.size + choose.choice([0, 1, 3, 9])
            self.least, self.release_idle = choose.randint(1, min(3, self.most)), choose.choice([0, 1, 10, 30])
            limits = {"min_nodes": self.least, "max_nodes": self.most, "release_idle": self.release_idle}
            self.settings = dataclasses.replace(self.settings, **limits)
        self.settings = self.complete(self.settings)
        self.slurm, self.dask = Slurm(self), Dask(self)
        self.nodes = [self.rank_zero(self, 0), *(self.member(self, rank) for rank in range(1, self.size))]
        self.schedule, self.story, self.counts, self.lasted = {}, [], Counter(), Counter()
        self.failures, self.scaled_at, self.admission, self.released = 0, -NEVER, None, set()
        kinds = choose.choice([(), OF_USERS, OF_SLURM, OF_NODES, (*OF_NODES, *OF_SLURM, *OF_USERS)])
        for _ in range(choose.randint(1, 5) if kinds else 0):
            self.schedule.setdefault(choose.randrange(8, 90), []).append((choose.choice(kinds), None))

    def complete(self, settings):
        return settings

    def placement(self, rank):
        shape = {"is_joiner": rank >= self.size, "has_broker": True}
        return Placement("slurm", "j", "a", rank, self.size, f"n{rank}", self.names, **shape)

    def note_fatal(self, node):
        pass

    def is_undisturbed(self, node):
        first = self.nodes[0]
        return node.is_untouched() and first.is_untouched() and not first.rules.verdict

    def join(self, slurm_id="", billed=0):
        first, name = self.nodes[0], f"j{len(self.nodes)}"
        if not first.is_running():
            return None
        first.handle(messages.JoinRequest(name, messages.VERSION, slurm_id, billed))
        if self.admission.problem:
            return None
        self.nodes.append(self.member(self, self.admission.node, name))
        self.counts["joins"] += 1
        return self.nodes[-1]

    def inject(self, fault, node):
        first, choose = self.nodes[0], self.random
        if not node:
            others = [node for node in self.nodes[1:] if node.is_alive]
            node = choose.choice(others) if others and choose.random() < 0.9 else first
            self.story.append((self.now, fault, node.rank))
        self.failures += fault in OF_NODES
        if fault == "scale" and first.is_running():
            self.target, self.scaled_at, self.least, self.most = choose.randint(1, 6), self.now, None, None
            self.story.append(self.target)
            first.handle(messages.ScaleRequest(self.target))
        elif fault == "hang":
            node.frozen_until = NEVER
        elif fault == "join":
            if (joiner := self.join()) and choose.random() < 0.3:
                self.story.append("which is lost")
                self.schedule.setdefault(self.now + choose.choice([1, 5, 20]), []).append(("kill", joiner))
                self.failures += 1
        elif fault == "refuse":
            self.slurm.refuses_until = self.now + choose.choice([5, 100])
        elif fault == "broken joiner":
            self.slurm.broken_until = self.now + choose.choice([5, 100])
        elif fault == "preempt" and node.rank >= self.size:
            node.impair()
            node.report(messages.Leaving("it got SIGTERM"))
            self.schedule.setdefault(self.now + choose.choice([2, 30]), []).append(("kill", node))
        elif fault == "take away" and 0 < node.rank < self.size:
            node.impair()
            self.slurm.take(node.name)
        elif fault in simulator.FAULTS:
            super().inject(fault, node)

    def sound(self):
        return [node for node in self.nodes if node.is_sound() and node not in self.dask.closed]

    def carry_out(self, action):
        if type(action) is messages.JoinReply:
            self.admission = action
        elif type(action) is Retire:
            self.dask.retiring[self.nodes[action.rank]] = action
            self.released.add(self.nodes[action.rank])
            self.counts["releases"] += not action.is_forced
        elif type(action) is RemoveWorkers:
            self.dask.close(self.nodes[action.rank])
        elif type(action) is actions.QueueNode:
            self.check_request()
            self.counts["requests"] += 1
        self.slurm.carry_out(action)

    def advance(self):
        first = self.nodes[0]
        self.slurm.step()
        if first.is_running() and first.has_workers and not first.rules.verdict:
            self.dask.step()
            if self.dask.has_begun and self.is_undisturbed(first):
                self.check()

    # The judge

    def check_request(self):
        waiting = len(self.slurm.waiting())
        planned = waiting + sum(node not in self.dask.retiring for node in self.sound())
        assert self.most or self.target, "a job of a fixed size asked for a node"
        assert not self.nodes[0].rules.verdict, "a node was asked for after the end"
        assert planned < (self.most or self.target), "more nodes than the user allows"
        is_forgiven = self.scaled_at >= self.slurm.refused_at - 3
        assert is_forgiven or self.now - self.slurm.refused_at >= 15, "no pause after a refusal"
        if self.most:
            assert waiting < 4, "too many requests in the queue"
            assert planned < self.least or self.dask.pending > THREADS * planned, "a node for which there is no task"

    def never(self, what, is_so, seconds):
        self.lasted[what] = self.lasted[what] + 1 if is_so else 0
        assert self.lasted[what] <= seconds, what

    def check(self):
        slurm, dask, sound = self.slurm, self.dask, self.sound()
        is_calm = all(node.is_untouched() or not node.is_alive for node in self.nodes)
        planned, pause = len(sound) + len(slurm.waiting()), (0, 15, 60, 300, 900)[min(self.failures, 4)]
        able = [node for node in sound[1:] if (node.is_joiner or slurm.can_shrink) and not dask.is_full]
        if self.most:
            idle = [node for node in able if dask.idle[node] > self.release_idle + 60 * self.counts["releases"]]
            self.never("an idle node is kept", is_calm and idle and len(dask.workers()) > self.least, 20)
            self.never("a lost node is not replaced", is_calm and planned < self.least, 45 + pause)
            has_work = dask.queued * dask.length > 60 * THREADS * planned and dask.queued > THREADS * planned
            has_room = planned < self.most and len(slurm.waiting()) < 4
            self.never("the job does not grow", is_calm and has_work and has_room, 45 + pause)
            self.never("a request is kept in vain", slurm.waiting() and not dask.pending and planned > self.least, 45)
            self.never("fewer than --min-nodes", not self.failures and planned < self.least, 15)
        is_last_word = self.target and not self.failures and self.story[-1] == self.target
        is_off = is_last_word and (planned < self.target or (planned > self.target and able))
        self.never("the job is not scaled", is_off and self.scaled_at < self.now - 1, 60)
        for slurm_id, one in slurm.requests.items():
            if one.node in dask.closed:
                limit = 150 if one.node in self.released else 45  # the first may have much scratch to remove
                self.never(f"job {slurm_id} is still billed, though its node is out", not one.is_over, limit)
        gone = [node for node in self.nodes[1 : self.size] if node.stop and node.stop.is_release]
        self.never("a node is not given back", any(node.name in slurm.held for node in gone), 150)


def judge(world):
    first, verdict, dask = world.nodes[0], world.files.marker, world.dask
    assert not world.wrong_writers, "a node that the job could go on without wrote a marker"
    assert not first.exit or verdict is first.exit.outcome, "rank 0 says one thing, and the marker another"
    needed = world.nodes[: 1 if world.settings.sizes_itself else world.size]
    if all(node.has_kept_touch() and node.impaired_at == NEVER for node in needed):
        assert verdict.state is State.SUCCEEDED, "the job did not survive a node that it could spare"
    if verdict and verdict.state is State.SUCCEEDED:
        assert not (dask.steps or dask.pending), "a success that the command did not reach"
    if world.most and not world.story:
        assert world.counts["requests"] <= len(dask.story) * (world.most - 1), "the size flaps"
        billed = sum(node.seconds for node in first.rules.usage.bill().nodes)
        unseen = 8 * (world.size + len(world.slurm.requests))  # the steps in which each starts and stops
        assert abs(billed - world.slurm.billed) <= unseen, "the bill is not Slurm's"
    return str(verdict.state) if verdict else "no node left to write it"


def run(seed):
    """Returns how the job ended, and how many nodes were asked for, joined and were released."""
    world = World(seed)
    try:
        world.play()
        return judge(world), world.counts
    except AssertionError as error:
        settings, slurm = world.settings, world.slurm
        shape = f"{world.size} nodes, {settings.min_nodes} to {settings.max_nodes}, idle {settings.release_idle}"
        story = f"queue {slurm.wait} s, shrinks={slurm.can_shrink}; {world.dask.story}; {world.story}"
        raise AssertionError(
            f"seed {seed}: {error} (at {world.now} s; {shape}; {story}; {world.files.marker})"
        ) from None
