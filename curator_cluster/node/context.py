"""What the parts of a node share: who we are, and the way to the coordinator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from curator_cluster.background import Console, Inbox, Tasks
from curator_cluster.coordinator.rules.membership import Exit
from curator_cluster.coordinator.service import CoordinatorService
from curator_cluster.errors import Outcome
from curator_cluster.jobdir.job import Layout
from curator_cluster.jobdir.writer import AttemptWriter
from curator_cluster.machine.placement import Placement
from curator_cluster.node.control_client import ControlClient
from curator_cluster.node.log_writer import Logs
from curator_cluster.node.processes import Processes
from curator_cluster.node.scratch import Scratch
from curator_cluster.plan import Plan
from curator_cluster.protocol.messages import Ended, Report, Stop
from curator_cluster.settings import Settings


class Control(Protocol):
    """A node's way to the coordinator: over the network, or on rank 0 within the process."""

    inbox: Inbox  # its orders
    writer: AttemptWriter

    async def open(self, read_secret: Callable[[], str]) -> None: ...

    def report(self, report: Report) -> None: ...

    async def own_address(self, planned: str) -> str:
        """The address at which the other nodes reach this one."""

    async def wait_for_others(self) -> None:
        """Called once this node's command needs no cluster any more."""

    async def close(self) -> Exit:
        """Called once all else has stopped."""


class Node:
    def __init__(
        self, settings: Settings, placement: Placement, layout: Layout, scratch: Scratch, environ: dict[str, str]
    ) -> None:
        self.settings, self.placement, self.layout, self.scratch = settings, placement, layout, scratch
        self.stage_settings = settings  # those over which `cc.stage` lays its own
        self.environ = environ  # of the command
        self.stage_environ = environ  # the same, before the device was chosen
        self.stage, self.generation = "", 0  # of the job file's stage that runs
        self.plan: Plan | None = None  # of the workers or ranks that started last
        self.label = placement.label
        self.processes = Processes()
        self.console = Console()
        self.tasks = Tasks(self.label, self.console, self.end)
        self.coordinator: CoordinatorService | None = None
        self.control: Control
        if placement.leads:
            self.control = self.coordinator = CoordinatorService(settings, placement, layout, scratch.key, self.tasks)
        else:
            self.control = ControlClient(settings, placement, layout, scratch.key, self.tasks)
        self.logs = Logs(self.control.writer, settings.log_limit)

    @property
    def is_stopping(self) -> bool:
        return self.control.inbox.has(Stop)

    def end(self, outcome: Outcome) -> None:
        """Report what has ended this node's part. The coordinator decides what that means for the job."""
        self.control.report(Ended(outcome))
