"""The state that the parts of a node share: its placement, its stage, and its link to the coordinator."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from curator_cluster.plan import Plan, environment
from curator_cluster.protocol.messages import Begin, Ended, Report, Stop
from curator_cluster.protocol.reports import GpuInfo, NodeInfo
from curator_cluster.provenance.pinning import Pin
from curator_cluster.settings import Settings, Stage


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


class Launcher(Protocol):
    """An engine's part in the agent. Its constructor takes the `Node` and its `Commands`."""

    async def run(self, plan: Plan) -> None:
        """One stage: start this node's processes, pass the barriers, and on rank 0 run the command."""

    async def end_stage(self) -> None:
        """End those processes, in a job that goes on."""

    async def stop_workers(self, seconds: float) -> None: ...

    async def stop_scheduler(self, seconds: float) -> None: ...


class CodeOfStage(Protocol):
    """What an engine needs of stage_code.py."""

    async def until_pinned(self) -> None:
        """Rank 0 calls it before it reports `Joined`, so that no node starts ahead of the pin."""

    async def follow(self, folders: Sequence[str], takes_edits: bool) -> bool: ...


@dataclass(frozen=True)
class StageContext:
    """What holds on this node for one stage of the job file. A job with no stages is one with no name."""

    name: str
    number: int  # its place in the job file, from 1
    generation: int
    settings: Settings  # with which its workers start
    base_settings: Settings  # over which `cc.stage` lays its own. They differ only for a joiner.
    environ: Mapping[str, str]  # before the device is chosen


class Node:
    def __init__(
        self, settings: Settings, placement: Placement, layout: Layout, scratch: Scratch, environ: dict[str, str]
    ) -> None:
        self.job_settings, self.job_environ = settings, environ
        self.placement, self.layout, self.scratch = placement, layout, scratch
        self.stage = StageContext("", settings.stages_before + 1, 0, settings, settings, environ)
        self.environ: Mapping[str, str] = environ  # of the command: the stage's, with the device once that is chosen
        self.plan: Plan | None = None  # of the workers or ranks that started last
        self.code: CodeOfStage
        self.pin: Pin | None = None  # of the stage's code, for every process that runs it
        self.label, self.loop = placement.label, asyncio.get_running_loop()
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
    def settings(self) -> Settings:
        return self.stage.settings

    def begin_stage(self, order: Begin) -> None:
        job = self.job_settings
        stage = job.stages[order.index] if job.stages else Stage("", replace(job, setup=None))  # that has run
        self.environ = {**self.job_environ, **stage.env, **environment.for_stage(order.call or stage.name)}
        settings = stage.settings.changed(order.settings) if order.settings else stage.settings
        number = job.stages_before + max(0, order.index) + 1
        self.stage = StageContext(stage.name, number, order.generation, settings, stage.settings, self.environ)
        self.pin = None

    def use(self, plan: Plan) -> None:
        self.plan, self.environ = plan, environment.with_device(self.stage.environ, self.settings, plan)

    @property
    def is_stopping(self) -> bool:
        return self.control.inbox.has(Stop)

    def end(self, outcome: Outcome) -> None:
        """Report what has ended this node's part. The coordinator decides what that means for the job."""
        self.control.report(Ended(outcome))


def describe_node(node: Node, plan: Plan, address: str, warnings: dict[str, str]) -> NodeInfo:
    return NodeInfo(
        name=node.placement.name,
        rank=node.placement.rank,
        address=address,
        device=plan.device,
        cpus=plan.grant.cpus,
        memory=plan.grant.memory,
        workers=plan.workers,
        memory_limit=plan.memory_limit,
        scratch=str(node.scratch.spill),
        gpu_ids=list(plan.gpu_ids),
        gpus=[GpuInfo(pool.gpu.id, pool.gpu.uuid, pool.gpu.name, pool.gpu.total, pool.size) for pool in plan.pools],
        cudf_spill=plan.cudf_spill if plan.pools else None,
        object_store=plan.ray_memory.object_store if plan.ray_memory else None,
        warnings=list(warnings.values()),
        slurm_id=node.placement.job_id if node.placement.is_joiner and node.placement.platform == "slurm" else None,
        gpus_held=max(len(plan.gpu_ids), len(node.placement.gpu_ids or ()), node.placement.job_holds.gpus),
    )
