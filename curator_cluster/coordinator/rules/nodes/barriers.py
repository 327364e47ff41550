"""The start of a job, or of a stage in its file: two barriers, and what the nodes must agree on.

Once all have `Joined`, they get `Start`. With a cluster, once all are then `Ready`, rank 0 gets `Run`.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Record, Say
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.roster import Loss, RosterEntry, labels
from curator_cluster.errors import Problem, cluster_failed
from curator_cluster.plan import ranks
from curator_cluster.protocol.messages import Joined, Note, Run, Start, warning
from curator_cluster.protocol.reports import NodeInfo

FIRST_REPORT = 5.0  # seconds until a start says what it waits for. Each later pause is twice as long.
LONGEST_PAUSE = 120


class Barriers:
    """The barriers of one stage."""

    def __init__(self, job: JobContext, generation: int, log_dir: str) -> None:
        self.roster, self.clock, self.out, self.settings = job.roster, job.clock, job.out, job.settings
        self.generation, self.log_dir = generation, log_dir
        self.start: Start | None = None  # once the first is passed
        self._has_run = False
        self._scheduler = ""
        self._began, self._next_report, self._deadline = self.clock.age, FIRST_REPORT, self.settings.start_timeout

    def joined(self, node: RosterEntry, report: Joined) -> None:
        if node.state in (states.Planning(), states.Arriving(has_plan=False)):  # else the report has come twice
            self.roster.move(node, states.Starting() if node.is_in(states.Planning) else states.Arriving(has_plan=True))
            node.info, self._scheduler = report.info, self._scheduler or report.scheduler
            self.out.note(*(warning(topic, warned) for topic, warned in report.warnings.items()))

    def pass_first(self) -> Start:
        """Raises Problem if the nodes cannot work together."""
        nodes = self.roster.infos()
        if self.settings.has_cluster:
            require_same_versions(nodes)
            self.out.note(*mixed_devices(nodes))
            self.start = Start(scheduler=self._scheduler, generation=self.generation)
        else:
            held = ranks.assign([node.processes or 0 for node in nodes], self.settings.rank_map)
            addresses, port = [node.address for node in nodes], nodes[ranks.master(held)].port or 0
            self.start = Start(ranks=held, addresses=addresses, port=port, generation=self.generation)
            nodes = [dataclasses.replace(node, ranks=own) for node, own in zip(nodes, held, strict=True)]
        self.roster.shown = nodes
        self.out.add(Record("all nodes have joined", is_milestone=True))
        return self.start

    def pass_second_if_ready(self) -> None:
        if not self._has_run and not self.roster.lagging():
            self._has_run, self.roster.shown = True, self.roster.infos()
            self.out.add(Record("all workers are ready", is_milestone=True))
            self.out.send(0, Run(self.generation))

    def overdue(self) -> list[Loss]:
        waited = self.clock.since(self._began)
        if waited < min(self._deadline, self._next_report):
            return []
        lagging = self.roster.lagging() or [self.roster.nodes[0]]
        absent = [node for node in lagging if node.is_in(states.Expected)]
        if waited < self._deadline:
            self._next_report += min(self._next_report, LONGEST_PAUSE)
            waiting = f"{labels(absent)} to arrive" if absent else f"{labels(lagging)} to get ready"
            self.out.add(Say(f"waiting for {waiting} ({waited:.0f} s)"))
            return []
        self._deadline += self.settings.start_timeout  # for the rest, if the job may go on without these
        limit = self.settings.time_in_words("start_timeout")
        if absent:
            reason = f"{labels(absent)} never arrived within {limit}: check that `curator-cluster run` starts there."
        else:
            reason = f"{labels(lagging)} did not get ready within {limit}: see the logs in {self.log_dir}."
        return [Loss(absent or lagging, cluster_failed(reason))]


def require_same_versions(nodes: Sequence[NodeInfo]) -> None:
    """Pickles do not travel between versions, and the errors that follow name neither."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for node in nodes:
        groups[tuple((node.versions or {}).values())].append(node.name)
    if len(groups) > 1:
        rows = [(text.some(names), *versions) for versions, names in groups.items()]
        raise Problem(
            "the nodes differ in the version of Python or of the engine: run the same image or environment on all.",
            text.table([("nodes", *(nodes[0].versions or {})), *rows]),
        )


def mixed_devices(nodes: Sequence[NodeInfo]) -> list[Note]:
    on_cpu = [node.name for node in nodes if node.device == "cpu"]
    if len(on_cpu) in (0, len(nodes)) or nodes[0].runs_ray:  # Ray places tasks by the GPUs that they ask for
        return []
    mixed = f"{text.some(on_cpu)} started CPU workers beside other nodes' GPU workers"
    return [warning("mixed devices", f"{mixed}: set DEVICE to have one kind.")]
