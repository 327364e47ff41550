"""The real rules of a rank 0 that runs only the scheduler, with a model of Slurm's queue and of Dask's tasks.

A step is one second. The script keeps all results of a step until its last task is done, and for a while after.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

from curator_cluster.coordinator.rules import actions, events
from curator_cluster.coordinator.rules.job import Coordinator
from curator_cluster.coordinator.rules.membership import Tick
from curator_cluster.machine.placement import Placement, WorkerJobs
from curator_cluster.protocol import messages
from curator_cluster.protocol.engine_messages import RemoveWorkers, Retire, Retired, Sampled, StayReason
from curator_cluster.protocol.reports import ClusterSample, NodeInfo, NodeSample
from curator_cluster.protocol.work import Kind, TaskInfo, Work
from curator_cluster.settings import Settings

HORIZON = 6000
GRACE = 60  # of a preemption
# (tasks, seconds of each, seconds for which the script then keeps the results)
STEPS = ((1, 10, 0), (1, 1, 200), (70, 3, 0), (30, 10, 90), (200, 1, 5))


@dataclass
class SlurmJob:
    name: str
    may_start: int
    started: int | None = None
    killed_at: float = float("inf")
    rank: int | None = None
    is_over: bool = False
    has_worker: bool = False
    task: int | None = None  # for how long it has run
    results: int = 0
    idle: int = 0
    retire: Retire | None = None
    told: set = field(default_factory=set)


class World:
    def __init__(self, seed, **fixed):
        self.random = choose = random.Random(seed)
        self.limit, self.wait = choose.choice([60, 120, 900]), choose.choice([0, 0, 4, 15])
        self.room, self.most = choose.choice([2, 3, 50]), choose.randint(1, 6)  # the site's nodes, and the user's
        self.adapts, self.preempts = choose.random() < 0.6, choose.random() < 0.3
        self.steps = choose.choices(STEPS, k=choose.randint(1, 3))
        vars(self).update(fixed)
        self.story = f"{self.steps}, limit {self.limit}, wait {self.wait}, room {self.room}, most {self.most}"
        self.now, self.jobs, self.events, self.counts, self.billed = 1, [], [], Counter(), 0
        self.queued = self.length = self.keeps = 0
        self.kinds = [Kind("none yet")]
        placement = Placement("local", "j", "a", name="login", has_broker=True, worker_jobs=WorkerJobs("script"))
        self.rules = Coordinator(Settings(), placement)
        self.handle(Tick(1, self.now))
        for report in (messages.Joined(NodeInfo(versions={})), messages.Ready(), messages.Running()):
            self.handle(events.Received(0, report))
        adapting = messages.ScaleRequest(least=0, most=self.most, release_idle=choose.choice([0, 3, 30]))
        self.handle(adapting if self.adapts else messages.ScaleRequest(self.most))

    @property
    def live(self):
        return [job for job in self.jobs if not job.is_over]

    @property
    def workers(self):
        return [job for job in self.live if job.has_worker]

    def of_rank(self, rank):
        return next(job for job in self.jobs if job.rank == rank)

    def handle(self, event):
        """Returns the reply to a request."""
        made = self.rules.handle(event)
        for action in made:
            self.carry_out(action)
        return next((action for action in made if isinstance(action, messages.JoinReply)), None)

    def carry_out(self, action):
        match action:
            case actions.QueueNode():
                self.jobs.append(SlurmJob(str(len(self.jobs) + 1), self.now + self.wait))
                self.events.append(events.NodeQueued(self.jobs[-1].name))
            case actions.ListQueue():
                states = {job.name: "PENDING" if job.started is None else "RUNNING" for job in self.live}
                self.events.append(events.QueueListed(states))
            case actions.CancelJoiner(name):
                self.end(self.jobs[int(name) - 1])
            case Retire(rank):
                self.of_rank(rank).retire = action
                self.counts["time limits" if action.is_time_limit else "releases"] += 1
            case RemoveWorkers(rank):
                self.close_worker(self.of_rank(rank))
            case actions.Send(rank, order) if rank > 0 and type(order) not in (job := self.of_rank(rank)).told:
                job.told.add(type(order))
                self.obey(job, order)

    def obey(self, job, order):
        if type(order) is messages.Begin:
            info = NodeInfo(rank=job.rank, name=job.name, workers=1, threads=1, versions={})
            self.events.append(events.Received(job.rank, messages.Joined(info)))
        elif type(order) is messages.Start:
            job.has_worker = True
            self.events.append(events.Received(job.rank, messages.Ready()))
        elif type(order) is messages.Stop:
            self.end(job)

    def close_worker(self, job):
        """What a preemption takes may be past saving: its grace can end before the queue has brought a node."""
        assert not job.results or self.counts["preemptions"], "results were lost"
        self.queued += job.results + (job.task is not None)
        self.counts["cuts"] += job.task is not None
        job.has_worker, job.results, job.task = False, 0, None

    def end(self, job):
        if not job.is_over and job.rank:
            self.events.append(events.Disconnected(job.rank))
        self.close_worker(job)
        job.is_over = True

    def slurm(self):
        for job in self.live:
            running = [other for other in self.live if other.started is not None]
            if job.started is None and self.now >= job.may_start and len(running) < self.room:
                job.started = self.now
            elif job.started is not None and job.rank is None:
                request = messages.JoinRequest(job.name, messages.VERSION, job.name, 1, self.limit - 1)
                reply = self.handle(request)
                assert not reply.problem, "a node that was asked for was refused"
                job.rank = reply.node
                self.handle(messages.Hello(job.rank, job.name, "first"))
            elif self.now >= job.killed_at:
                self.end(job)
            elif job.rank:
                assert self.now < job.started + self.limit, "a job reached its time limit"
                self.handle(events.Received(job.rank, messages.Alive()))
                if self.preempts and job.has_worker and job.killed_at > HORIZON and self.random.random() < 0.005:
                    job.killed_at, self.counts["preemptions"] = self.now + GRACE, self.counts["preemptions"] + 1
                    self.handle(events.Received(job.rank, messages.Leaving("it received SIGTERM")))
        self.billed += sum(job.started is not None for job in self.live)

    def retire(self, job):
        order, takers = job.retire, [other for other in self.workers if not other.retire]
        if order.is_forced and takers and job.results:
            takers[0].results, job.results = takers[0].results + job.results, 0
        if not order.is_forced and (job.task is not None or (job.results and not takers)):
            job.retire = None
            self.handle(Retired(job.rank, StayReason.NO_ROOM if job.task is None else StayReason.NEW_TASK))
        elif job.task is None and (takers or not job.results):
            for taker in takers[:1]:
                taker.results, job.results = taker.results + job.results, 0
            self.close_worker(job)
            self.handle(Retired(job.rank))

    def dask(self):
        kind = self.kinds[-1]
        for job in self.workers:
            if job.task is not None:
                job.task += 1
                if job.task >= self.length:
                    job.task, job.results, kind.runs = None, job.results + 1, kind.runs + 1
            if job.retire:
                self.retire(job)
            elif job.task is None and self.queued:
                job.task, self.queued = 0, self.queued - 1
            job.idle = job.idle + 1 if job.task is None else 0
        ages = sorted((job.task for job in self.workers if job.task is not None), reverse=True)
        kind.pending, kind.seconds = self.queued + len(ages), kind.runs * self.length
        nodes = {
            str(job.rank): NodeSample(1, idle=job.idle or None, has_worked=True, has_results=bool(job.results))
            for job in self.workers
        }
        sample = ClusterSample(workers=len(nodes), seen=1, running=len(ages), waiting=self.queued, nodes=nodes)
        sample.queued = self.queued
        self.handle(Sampled(sample, Work(self.kinds, oldest=[TaskInfo(kind=kind.name, seconds=age) for age in ages])))

    def step(self):
        self.now += 1
        self.handle(Tick(1, self.now))
        self.slurm()
        while self.events:
            self.handle(self.events.pop(0))
        self.dask()
        assert not self.rules.verdict, "the cluster has ended"
        assert len(self.live) <= 2 * self.most + self.counts["preemptions"], "more jobs than replacements explain"
        assert self.now < HORIZON, "the work never finished"

    def play(self):
        for tasks, length, keeps in self.steps:
            self.queued, self.length = tasks, length
            self.kinds.append(Kind(f"step {len(self.kinds)}", pending=tasks))
            while self.kinds[-1].pending or (keeps := keeps - 1) >= 0:
                self.step()
            for job in self.workers:
                job.results = 0
        if not self.adapts:
            assert self.live, "a job was not replaced"
            self.handle(messages.ScaleRequest(0))
        for _ in range(130 if self.adapts else 5):
            self.step()
        assert not self.live, "a job is still billed"
        billed = self.rules.usage.bill().node_seconds
        assert abs(billed - self.billed) <= 4 * len(self.jobs), "the bill is not Slurm's"


def run(seed):
    world = World(seed)
    try:
        world.play()
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {error} (at {world.now} s; {world.story}; adapts={world.adapts})") from None
    return world.counts
