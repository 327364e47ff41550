"""The start of a job, or of a stage in its file: two barriers, and what the nodes must agree on.

All have `Joined`, so they get `Start`. With Dask, all are then `Ready`, so rank 0 gets `Run`.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Loss, Say
from curator_cluster.coordinator.rules.nodes.roster import NodeState, Roster, RosterEntry, labels
from curator_cluster.errors import Problem, cluster_failed
from curator_cluster.plan import ranks
from curator_cluster.protocol.messages import Joined, Note, Run, Start, warning
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import Settings

FIRST_REPORT = 5.0  # seconds until a start says what it waits for. Each later pause is twice as long.
LONGEST_PAUSE = 120


class Barriers:
    def __init__(self, roster: Roster, settings: Settings, generation: int, log_dir: str) -> None:
        self.roster, self.settings, self.generation, self.log_dir = roster, settings, generation, log_dir
        self.start: Start | None = None  # once the first is passed
        self._has_run = False
        self._scheduler = ""
        self._age, self._next_report, self._deadline = 0.0, FIRST_REPORT, settings.start_timeout

    def joined(self, node: RosterEntry, report: Joined) -> list[Note]:
        node.has_joined, node.info = True, report.info
        self._scheduler = self._scheduler or report.scheduler
        return [warning(topic, warned) for topic, warned in report.warnings.items()]

    def pass_first(self) -> tuple[Start, list[NodeInfo]]:
        """The order, and the nodes with any ranks that it gives them. Raises Problem if they cannot work together."""
        nodes = self.roster.infos()
        if self.settings.mode == "dask":
            require_same_versions(nodes)
            self.start = Start(scheduler=self._scheduler, generation=self.generation)
            return self.start, nodes
        held = ranks.assign([node.processes or 0 for node in nodes], self.settings.rank_map)
        addresses, port = [node.address for node in nodes], nodes[ranks.master(held)].port or 0
        self.start = Start(ranks=held, addresses=addresses, port=port, generation=self.generation)
        return self.start, [dataclasses.replace(node, ranks=own) for node, own in zip(nodes, held, strict=True)]

    def pass_second(self) -> Run | None:
        """The order, the first time that all are ready."""
        if self._has_run or not self.roster.may_run_command():
            return None
        self._has_run = True
        return Run(self.generation)

    def tick(self, seconds: float) -> list[Say | Loss]:
        self._age += seconds
        if self._age < min(self._deadline, self._next_report):
            return []
        lagging = self.roster.lagging() or [self.roster.nodes[0]]
        absent = [node for node in lagging if node.state is NodeState.EXPECTED]
        if self._age < self._deadline:
            self._next_report += min(self._next_report, LONGEST_PAUSE)
            waiting = f"{labels(absent)} to arrive" if absent else f"{labels(lagging)} to get ready"
            return [Say(f"waiting for {waiting} ({self._age:.0f} s)")]
        self._deadline += self.settings.start_timeout  # for the rest, if the job may go on without these
        limit = self.settings.time_in_words("start_timeout")
        if absent:
            reason = f"{labels(absent)} never arrived within {limit}: check that the entrypoint starts there."
        else:
            reason = f"{labels(lagging)} did not get ready within {limit}: see the logs in {self.log_dir}."
        return [Loss([node.id for node in absent or lagging], cluster_failed(reason))]


def require_same_versions(nodes: Sequence[NodeInfo]) -> None:
    """Pickles do not travel between versions, and the errors that follow name neither."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for node in nodes:
        groups[tuple((node.versions or {}).values())].append(node.name)
    if len(groups) > 1:
        rows = [(text.some(names), *versions) for versions, names in groups.items()]
        raise Problem(
            "the nodes differ in their Python or Dask version: run the same image or environment on all.",
            text.table([("nodes", *(nodes[0].versions or {})), *rows]),
        )


def mixed_devices(nodes: Sequence[NodeInfo]) -> list[Note]:
    on_cpu = [node.name for node in nodes if node.device == "cpu"]
    if len(on_cpu) in (0, len(nodes)):
        return []
    mixed = f"{text.some(on_cpu)} started CPU workers beside other nodes' GPU workers"
    return [warning("mixed devices", f"{mixed}: set DEVICE to have one kind.")]
