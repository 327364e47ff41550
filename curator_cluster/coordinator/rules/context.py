"""What all the rules of one job share: its settings, its clock, its nodes, and the list of actions."""

from __future__ import annotations

from dataclasses import dataclass, field

from curator_cluster.coordinator.rules.clock import Clock
from curator_cluster.coordinator.rules.nodes.roster import Roster
from curator_cluster.coordinator.rules.outbox import Outbox
from curator_cluster.jobdir.state import Phase
from curator_cluster.machine.placement import Placement
from curator_cluster.settings import Settings


@dataclass
class JobContext:
    job_settings: Settings
    settings: Settings  # those in force: of the stage, with any call of `cc.stage` laid over them
    placement: Placement
    clock: Clock
    roster: Roster
    out: Outbox = field(default_factory=Outbox)
    phase: Phase = Phase.STARTING

    @property
    def is_ending(self) -> bool:
        return self.phase in (Phase.STOPPING, Phase.ENDED)
