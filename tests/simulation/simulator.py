"""Drives the real rules of rank 0 and of the other nodes through a seeded schedule of faults.

There is no process, socket, file or clock: a step is one second, a connection is two queues, and the job
directory is an object. `run(seed)` raises AssertionError if the job did not end as `judge` demands.
"""

import math
import random
import re
import signal
from collections import deque
from dataclasses import dataclass, field

from curator_cluster.coordinator.rules import actions, events, membership
from curator_cluster.coordinator.rules.job import Coordinator
from curator_cluster.coordinator.rules.membership import Exit, Looked, Membership, Tick
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.errors import State, cluster_failed, command_ended, interrupted
from curator_cluster.jobdir.state import Phase
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import messages, timeouts
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import Settings

SECOND = Tick(1)
NEVER = math.inf
HORIZON = 400
SILENCE, START_TIMEOUT = 10, 20
FAULTS = ("kill", "power off", "freeze", "cut", "flap", "reset", "delay", "fail", "signal", "signal all", "stop")
INFO = NodeInfo(processes=1, versions={})


@dataclass
class Files:
    marker: object = None
    writer: int | None = None
    heartbeat: float | None = None
    lost: frozenset = frozenset()
    notes: dict = field(default_factory=dict)


class Connection:
    """Each queue holds (when it may arrive, message). None is the end of the stream."""

    def __init__(self, node):
        self.node, self.up, self.down = node, deque(), deque()
        self.up_stalled_until = self.down_stalled_until = 0  # TCP backs off after a loss, each side by itself


class Process:
    def __init__(self, world, rank, starts):
        self.world, self.rank, self.starts = world, rank, starts
        self.files = world.files if world.shares_files or rank == 0 else Files()
        self.frozen_until = self.cut_until = self.delay = 0
        self.is_alive, self.is_powered, self.was_reset = True, True, False
        self.exit = None
        self.todo = []  # (the age at which it is due, a function)
        self.seen = set()
        self.age = self.outage = self.longest_outage = 0
        self.impaired_at = NEVER if starts < START_TIMEOUT / 2 else 0
        self.later(world.random.randrange(3), lambda: self.report(messages.Joined(INFO)))

    def is_running(self):
        return self.is_alive and self.world.now >= self.starts and self.world.now >= self.frozen_until

    def later(self, seconds, work):
        self.todo.append((self.age + seconds, work))

    def work(self):
        """The node's agent."""
        self.age += 1
        if self.todo and (due := [item for item in self.todo if item[0] < self.age]):
            for item in due:
                if item in self.todo:
                    self.todo.remove(item)
                    item[1]()

    def obey(self, order):
        world, kind = self.world, type(order)
        if kind in self.seen:
            return
        self.seen.add(kind)
        if kind is messages.Stop:
            self.todo.clear()
            self.later(world.random.randrange(3), self.stopped)
        elif messages.Stop in self.seen:
            return
        elif kind is messages.Start and world.settings.mode == "dask":
            self.later(world.random.randrange(3), lambda: self.report(messages.Ready()))
        elif kind in (messages.Start, messages.Run):
            if self.rank == 0:
                self.later(0, lambda: self.report(messages.Running()))
            self.later(world.random.randrange(1, world.command_takes), self.end_command)

    def end_command(self):
        world = self.world
        if self.rank == 0 and world.command_code:
            self.fail(command_ended("the command", world.command_code))
            return
        world.commands_succeeded.add(self.rank)
        if world.settings.mode == "dask":
            self.fail(command_ended("the command", 0))
        else:
            self.report(messages.Done())

    def fail(self, outcome):
        if not self.is_alive:
            return
        self.world.reported.setdefault(outcome.reason, self.world.now)
        if messages.Stop not in self.seen:
            self.world.note_fatal(self)
            self.todo.clear()
        if outcome.exit_code:
            self.impair()
        self.report(messages.Ended(outcome))

    def has_kept_touch(self):
        return not (self.frozen_until or self.cut_until or self.delay or self.was_reset)

    def is_untouched(self):
        return self.has_kept_touch() and self.impaired_at == NEVER

    def impair(self):
        self.impaired_at = min(self.impaired_at, self.world.now)


class RankZero(Process):
    def __init__(self, world, starts):
        super().__init__(world, 0, starts)
        self.rules = Coordinator(world.settings, world.placement(0))
        self.links = {}
        self.accepted = []
        self.greeting = None

    def report(self, report):
        self.handle(events.Received(0, report))

    def handle(self, event):
        for action in self.rules.handle(event):
            kind = type(action)
            if kind is actions.Send:
                if action.node == 0:
                    self.obey(action.order)
                elif link := self.links.get(action.node):
                    link.down.append((self.world.now + link.node.delay, action.order))
            elif kind is actions.Accept:
                if earlier := self.links.get(action.node):
                    earlier.down.append((0, None))
                self.links[action.node] = self.greeting
            elif kind is actions.Save:
                self.save()
            elif kind is actions.MarkEarly:
                self.mark(action.outcome)
            elif kind is actions.OthersGone:
                self.later(0, self.finish)
            else:
                self.world.carry_out(action)

    def save(self):
        self.files.heartbeat = self.world.now
        self.files.lost = frozenset(node.id for node in self.rules.roster.in_state(states.Lost))
        if not self.rules.verdict:
            self.world.dropped |= self.files.lost

    def mark(self, outcome):
        if self.files.writer in (None, 0):
            self.files.marker, self.files.writer = outcome, 0

    def step(self):
        if self.age % timeouts.HEARTBEAT == 0:
            self.save()
        self.handle(SECOND)
        if not self.rules.verdict:
            if self.rules.phase is Phase.STARTING:
                for rank, outcome in self.files.notes.items():
                    self.handle(events.NoteFound(rank, outcome))
            if self.files.writer:
                self.handle(events.VerdictFound(self.files.marker))
        self.work()

    def receive(self):
        world, has_received = self.world, False
        for link in self.accepted:
            while link.up and max(link.up[0][0], link.up_stalled_until) <= world.now:
                message, has_received = link.up.popleft()[1], True
                if type(message) is messages.Hello:
                    self.greeting = link
                    self.handle(message)
                elif self.links.get(link.node.rank) is not link:
                    continue
                elif message:
                    self.handle(events.Received(link.node.rank, message))
                else:
                    del self.links[link.node.rank]
                    self.handle(events.Disconnected(link.node.rank))
        return has_received

    def stopped(self):
        self.handle(events.CommandStopped())

    def finish(self):
        if not self.todo and self.rules.phase is Phase.STOPPING:
            self.handle(events.Finished(self.world.now))
            self.mark(self.rules.verdict)
            if self.files.writer:
                self.handle(events.VerdictFound(self.files.marker))
            verdict = self.rules.verdict
            self.exit = Exit(verdict.exit_code, verdict, nodes_left_behind=self.rules.has_nodes_left_behind)
            self.die()
        else:
            self.later(1, self.finish)

    def die(self):
        self.is_alive = False
        if self.is_powered:
            for link in self.accepted:
                link.down.append((0, None))


class Member(Process):
    def __init__(self, world, rank, starts):
        super().__init__(world, rank, starts)
        self.rules = Membership(world.settings, world.placement(rank), f"process {rank}")
        self.links = []
        self.has_stopped = False
        self.told_to_exit = None

    def handle(self, event):
        for action in self.rules.handle(event):
            if type(action) is Exit:
                self.told_to_exit = action
                if action.is_verdict:
                    self.world.write_marker(self, action.outcome)
            elif type(action) is membership.LeaveNote:
                self.files.notes[self.rank] = action.outcome
            elif isinstance(action, messages.Order):
                self.obey(action)
            elif self.links:
                self.links[-1].up.append((self.world.now + self.delay, action))

    report = handle

    def step(self):
        self.handle(SECOND)
        if self.rules.wants_files:
            files = self.files
            self.handle(Looked(files.marker, files.heartbeat, self.rank in files.lost))
        if self.rules.wants_connection and (self.files.heartbeat is not None or not self.world.shares_files):
            self.dial()
        self.work()
        if self.has_stopped and self.told_to_exit:
            self.exit = self.told_to_exit
            self.die()

    def dial(self):
        world, target = self.world, self.world.nodes[0]
        mended = max(self.cut_until, target.cut_until)
        is_caught = 0 < mended == world.now and world.random.random() < 0.5  # a dial that began during the cut
        is_reachable = target.is_powered and world.now >= mended and not is_caught
        if is_reachable and target.is_running():
            self.links.append(link := Connection(self))
            target.accepted.append(link)
            self.handle(membership.Connected())
        else:
            is_refused = is_reachable and (not target.is_alive or world.now < target.starts)
            self.handle(membership.DialFailed("no answer.", is_refused))

    def receive(self):
        world, has_received = self.world, False
        for link in list(self.links):
            while link in self.links and link.down and max(link.down[0][0], link.down_stalled_until) <= world.now:
                order, has_received = link.down.popleft()[1], True
                if order:
                    while self.links[0] is not link:
                        self.links.pop(0).up.append((0, None))
                    if type(order) is messages.Stop:
                        world.told_to_stop.add(self.rank)
                    self.handle(order)
                else:
                    was_newest = link is self.links[-1]
                    self.links.remove(link)
                    if was_newest:
                        self.handle(membership.Closed())
        return has_received

    def stopped(self):
        self.has_stopped = True
        self.hang_up()

    def hang_up(self):
        while self.links:
            self.links.pop().up.append((0, None))

    def die(self):
        self.is_alive = False
        if self.is_powered:
            self.hang_up()


class World:
    horizon = HORIZON

    def begin(self, seed):
        self.seed, self.random, self.now, self.files = seed, random.Random(seed), 0, Files()
        # What really happened, for the judge.
        self.commands_succeeded, self.dropped, self.told_to_stop = set(), set(), set()
        self.reported, self.died = {}, {}  # a reason, or a rank: when
        self.stop_requested = NEVER
        self.fatal, self.wrong_writers = [], []

    def __init__(self, seed):
        self.begin(seed)
        chance = self.random.random()
        self.size = self.random.randint(1, 500 if chance < 0.001 else 24 if chance < 0.02 else 4)
        mode = self.random.choice(["dask", "dask", "per-node"])
        min_nodes = self.random.choice([None, self.random.randint(1, self.size)]) if mode == "dask" else None
        self.settings = Settings(
            command="x", mode=mode, min_nodes=min_nodes, silence_timeout=SILENCE, start_timeout=START_TIMEOUT
        )
        self.shares_files = self.random.random() < 0.75
        self.names = tuple(f"n{rank}" for rank in range(self.size))
        self.command_takes, self.command_code = self.random.choice([3, 8, 25]), self.random.choice([0, 0, 0, 7])

        late = {self.random.randrange(self.size): self.random.choice([8, 15, 30, NEVER])} if chance > 0.85 else {}
        starts = [late.get(rank, self.random.randrange(2)) for rank in range(self.size)]
        self.nodes = [RankZero(self, starts[0]), *(Member(self, rank, starts[rank]) for rank in range(1, self.size))]
        self.schedule = {}
        for _ in range(self.random.choice([0, 1, 1, 2, 3, 5]) + self.size // 50):
            when = self.random.randrange(self.command_takes + 6)
            self.schedule.setdefault(when, []).append((self.random.choice(FAULTS), self.random.choice(self.nodes)))
        self.story = {when: [(fault, node.rank) for fault, node in faults] for when, faults in self.schedule.items()}
        self.story["late"] = late

    def placement(self, rank):
        leader = None if self.shares_files else ("n0", 1)
        return Placement("simulated", "j", "a", rank, self.size, self.names[rank], self.names, leader=leader)

    def note_fatal(self, node):
        """It must end the job, and nothing that comes after it may be blamed instead."""
        is_needed = node.rank == 0 or not self.settings.min_nodes
        if is_needed and (node.rank == 0 or node.links) and node.impaired_at >= self.now:
            self.fatal.append((self.now, node))

    def write_marker(self, node, outcome):
        if node.rank in self.dropped and (self.shares_files or self.nodes[0].is_alive):
            self.wrong_writers.append(node.rank)
        is_live_job = self.settings.min_nodes and self.nodes[0].is_running() and not self.nodes[0].frozen_until
        if (
            is_live_job
            and self.shares_files
            and self.nodes[0].age > timeouts.HEARTBEAT_STALE_AFTER
            and self.files.writer is None
        ):
            self.wrong_writers.append(node.rank)
        if node.files.writer is None:
            node.files.marker, node.files.writer = outcome, node.rank

    def cut(self, node, seconds):
        node.cut_until = max(node.cut_until, self.now + seconds)
        for link in self.nodes[0].accepted:
            if node.rank == 0 or link.node is node:
                up, down = (self.now + seconds * self.random.uniform(1, 2) for _ in range(2))
                link.up_stalled_until = max(link.up_stalled_until, up)
                link.down_stalled_until = max(link.down_stalled_until, down)

    def inject(self, fault, node):
        seconds = self.random.choice([1, 3, 5, 6, 14, 30, 70, NEVER])
        if fault in ("kill", "power off") and node.is_alive:
            if fault == "kill" and node.rank and not self.settings.min_nodes and node.age > 1:
                self.note_fatal(node)
                if self.nodes[0].rules.phase is Phase.RUNNING:  # its peers notice, and fail too
                    self.nodes[0].later(1, lambda: self.nodes[0].fail(command_ended("an echo", 1)))
            node.is_powered = fault == "kill"
            self.died[node.rank] = self.now
            node.impair()
            node.die()
        elif fault == "freeze":
            node.frozen_until = max(node.frozen_until, self.now + seconds)
        elif fault == "cut":
            self.cut(node, seconds)
        elif fault in ("flap", "4 s off"):
            self.cut(node, 4)
            if fault == "flap":
                for flap in range(1, 5):
                    self.schedule.setdefault(self.now + 6 * flap, []).append(("4 s off", node))
        elif fault == "reset" and node.rank and node.links and node.is_running() and node.outage == 0:
            node.links[-1].up, node.links[-1].down = deque([(0, None)]), deque([(0, None)])
            node.was_reset = True
        elif fault == "delay" and node.rank:
            node.delay = 1
        elif fault == "fail" and node.is_running():
            node.fail(cluster_failed(f"the pool on n{node.rank} failed."))
        elif fault in ("signal", "signal all"):
            for victim in self.nodes if fault == "signal all" else [node]:
                if victim.is_running():
                    victim.fail(interrupted(signal.SIGTERM, f"n{victim.rank}"))
        elif fault == "stop" and self.nodes[0].is_running():
            self.stop_requested = min(self.stop_requested, self.now)
            self.nodes[0].handle(events.StopRequested("the user"))

    def carry_out(self, action):
        """An action for Slurm or for Dask, which only simulator_sizing.py has."""

    def advance(self):
        """Their step."""

    def is_over(self):
        return not any(node.is_alive and max(node.starts, node.frozen_until) < NEVER for node in self.nodes)

    def play(self):
        first = self.nodes[0]
        while not self.is_over():
            assert self.now < self.horizon, "the job never ended"
            for fault, node in self.schedule.pop(self.now, ()):
                self.inject(fault, node)
            running = [node for node in self.nodes if node.is_running()]
            first_is_there = first.is_running() and self.now > first.cut_until  # a dial may miss a cut's first step
            for node in self.nodes[1:]:
                is_there = first_is_there and self.now > node.cut_until and node.is_running()
                if is_there:
                    node.outage = 0
                elif node.age and self.files.heartbeat is not None:
                    node.outage += 1
                    node.longest_outage = max(node.longest_outage, node.outage)
            for node in running:
                node.step()
            while sum(node.is_alive and node.receive() for node in running):
                pass
            self.advance()
            self.now += 1


def judge(world):
    first, verdict = world.nodes[0], world.files.marker
    assert not world.wrong_writers, "a node that the job could go on without wrote a marker"
    if first.exit:
        assert verdict is first.exit.outcome, "rank 0 says one thing, and the marker another"
        assert first.exit.nodes_left_behind or not _frozen_unseen(world), "a frozen node keeps the allocation"
    if not verdict:
        assert not world.shares_files or not _could_have_written(world), "nobody wrote the marker"
        return "no node left to write it"

    if verdict.state is State.SUCCEEDED:
        needed = {0} if world.settings.mode == "dask" else set(range(world.size))
        assert needed <= world.commands_succeeded, "a success that the command did not reach"
        codes = [node.exit.code for node in world.nodes if node.exit and node.is_untouched()]
        assert not any(codes) or not first.is_untouched(), "a sound node spoils srun's exit code"
        if world.settings.mode != "dask":
            return "succeeded"
    began = _when_its_cause_began(world, verdict)
    assert began < NEVER, "the verdict blames what never happened"
    if world.files.writer == 0 and first.has_kept_touch():
        first_fatal = min((when for when, node in world.fatal if node.has_kept_touch()), default=NEVER)
        # Only a failure, which may be an echo, waits to see whether a node that hung up dials again.
        leeway = 0 if verdict.state is State.FAILED else timeouts.RECONNECT + 2
        assert began <= first_fatal + leeway, "not the first cause"
    return str(verdict.state)


def _frozen_unseen(world):
    """Nodes that will never end, less those that had told rank 0 that they were leaving, or had hung up."""
    frozen = [node for node in world.nodes if node.is_alive]
    entries = world.nodes[0].rules.roster.nodes
    leaving = [node for node in frozen if node.rank in world.files.notes or entries[node.rank].is_in(states.Left)]
    return [node for node in frozen if node not in leaving and not node.was_reset]


def _could_have_written(world):
    """Sound nodes that the job still counted on. Once told to stop, only the backup writer stays for the marker."""
    sound = [node for node in world.nodes[1:] if node.exit and node.impaired_at == NEVER]
    counted_on = [node for node in sound if node.rank not in world.files.lost]
    told = [node for node in counted_on if node.rank in world.told_to_stop]
    return [node for node in counted_on if node not in told or node.rules.is_backup_writer]


def _was_silent(node):
    """A ping and a new connection each take a step. A slow or frozen node may miss the gap between two cuts."""
    is_flapping = (node.delay or node.frozen_until or node.world.nodes[0].frozen_until) and (
        node.cut_until or node.world.nodes[0].cut_until
    )
    return is_flapping or node.longest_outage >= SILENCE - 2 - 3 * node.delay


def _when_its_cause_began(world, verdict):
    reason, too_few, _ = verdict.reason.partition("; that leaves fewer")
    reason += "." if too_few else ""
    blamed = [world.nodes[int(rank)] for rank in re.findall(r"\(rank (\d+)\)", reason)]
    if world.settings.min_nodes and re.search(r"\bn[1-9]", reason) and not re.search(r"\bn0\b", reason):
        assert too_few, "the job did not survive a node that it could spare"
    if reason in world.reported:
        return world.reported[reason]
    if "stopped by the user" in reason:
        return world.stop_requested
    if " died" in reason:
        node = blamed[0]
        could_not_redial = node.was_reset and (node.longest_outage or node.delay)
        if could_not_redial:
            return 0
        return world.died.get(node.rank, 0 if node.exit else NEVER)
    if "fell silent" in reason or "cannot reach" in reason:
        return 0 if all(_was_silent(node) for node in blamed if node.rank) else NEVER
    is_about_start = re.search("never arrived|did not (get ready|appear)", reason)
    return 0 if is_about_start and not all(node.is_untouched() for node in world.nodes) else NEVER


def run(seed):
    """Returns how the job ended, and its number of nodes."""
    world = World(seed)
    try:
        world.play()
        return judge(world), world.size
    except AssertionError as error:
        settings = world.settings
        shape = f"{world.size} nodes, {settings.mode}, min_nodes={settings.min_nodes}, shared={world.shares_files}"
        raise AssertionError(f"seed {seed}: {error} ({shape}; {world.story}; {world.files.marker})") from None
