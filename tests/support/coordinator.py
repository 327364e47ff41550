"""Drives the coordinator's rules with events, with no process and no clock."""

import signal

from curator_cluster.coordinator.rules import actions, events
from curator_cluster.coordinator.rules.job import Coordinator
from curator_cluster.coordinator.rules.membership import Tick
from curator_cluster.errors import interrupted
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import messages
from curator_cluster.protocol.engine_messages import Sampled
from curator_cluster.protocol.messages import Hello, Joined, Ready, Running
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import Settings
from curator_cluster.settings.stages import StageList

NAMES = ("n1", "n2", "n3")
SIGTERM = interrupted(signal.SIGTERM, "n1")


class Job:
    """Three nodes, which answer every ping unless they are in `silent`."""

    def __init__(self, *, started=True, slurms_limit=None, stages=None, **settings):
        placement = Placement("slurm" if slurms_limit else "t", "j", "a", 0, 3, "n1", NAMES, deadline=slurms_limit)
        self.rules = Coordinator(
            Settings(**{"command": "x", **settings}).with_stages(stages or StageList([])), placement
        )
        self.actions, self.now, self.silent = [], 0, set()
        if started:
            self.start()

    def __call__(self, event):
        self.actions += (made := self.rules.handle(event))
        return made

    def hello(self, rank, incarnation="first"):
        return self(Hello(rank, f"{NAMES[rank]} (rank {rank})", incarnation, version=messages.VERSION))

    def tell(self, rank, report):
        return self(events.Received(rank, report))

    def start(self):
        self.hello(1), self.hello(2)
        for report in (Joined(NodeInfo(versions={})), Ready()):
            for rank in range(3):
                self.tell(rank, report)
        self.tell(0, Running())

    def wait(self, seconds, sample=None, work=None):
        for _ in range(seconds):
            self.now += 1
            for rank in {1, 2} - self.silent:
                self.tell(rank, messages.Alive())
            self(Tick(1, self.now))
            if sample:
                self(Sampled(sample, work))

    @property
    def verdict(self):
        return self.rules.verdict and (self.rules.verdict.state, self.rules.verdict.exit_code)

    @property
    def said(self):
        return "\n".join(action.text for action in self.actions if isinstance(action, actions.Say))
