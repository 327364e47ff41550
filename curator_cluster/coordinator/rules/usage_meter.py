"""Keeps the bill: how long each node has been in the job, and what it has used."""

from __future__ import annotations

import dataclasses
import functools

from curator_cluster.coordinator.rules.clock import LONGEST_GAP
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.roster import RosterEntry
from curator_cluster.jobdir.bill import Bill, NodeBill
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.reports import Usage
from curator_cluster.protocol.work import NodeLoad


class UsageMeter:
    def __init__(self, job: JobContext) -> None:
        self.roster, self.clock = job.roster, job.clock
        self._generation, self._began = 0, 0.0
        self._used = {node.id: NodeBill(node.id) for node in job.roster.counted(*states.ACTIVE)}  # in this generation
        self._earlier: dict[int, dict[int, NodeBill]] = {}  # by generation and node
        self._measured: dict[int, float] = {}
        self._came: dict[int, float] = {}  # of joiners
        self._gone: dict[int, float] = {}

    def begin(self, generation: int) -> None:
        """Call it while the roster still describes the workers of the generation before."""
        if generation != self._generation:
            self._earlier[self._generation] = self._current()
            self._generation, self._began = generation, self.clock.billed
            self._used = {node: NodeBill(node) for node in self._used}

    def measured(self, node: RosterEntry, usage: Usage | None) -> None:
        node.usage, billed = usage, self.clock.billed
        if usage and node.id in self._used:
            span = billed - self._measured.get(node.id, billed - timeouts.MEASURE)
            self._measured[node.id] = billed
            self._used[node.id].add(usage, min(span, 2 * LONGEST_GAP))

    def loaded(self, loads: dict[str, NodeLoad]) -> None:
        for rank, load in loads.items():
            nodes = self._used if load.generation == self._generation else self._earlier.get(load.generation, {})
            if used := nodes.get(int(rank)):
                used.task_seconds, used.worker_peaks = load.task_seconds, load.worker_peaks

    def add(self, node: int, billed_before: float) -> None:
        self._used[node], self._came[node] = NodeBill(node), self.clock.billed - billed_before

    def stop_billing(self, node: int) -> None:
        self._gone.setdefault(node, self.clock.billed)

    def bill(self) -> Bill:
        generations = [*self._earlier.values(), self._current()]
        parts = ([nodes[node] for nodes in generations if node in nodes] for node in self._used)
        return Bill([functools.reduce(NodeBill.plus, own) for own in parts])

    def of_generation(self, generation: int) -> Bill:
        return Bill(list((self._earlier.get(generation) or self._current()).values()))

    def _current(self) -> dict[int, NodeBill]:
        return {node: self._of(node) for node in self._used}

    def _of(self, node: int) -> NodeBill:
        entry, used = self.roster.nodes[node], self._used[node]
        like = entry.info or self.roster.typical_node()  # one that never joined was held all the same
        was_there = any(node in nodes for nodes in self._earlier.values())
        began = self._began if was_there else self._came.get(node, self._began)
        if like:
            used = dataclasses.replace(used, cpus=like.cpus, gpus=like.gpus_held or 0, threads=like.threads or 0)
        return dataclasses.replace(
            used,
            name=entry.info.name if entry.info else entry.label,
            seconds=round(max(0, self._gone.get(node, self.clock.billed) - began), 2),
            cpu_seconds=round(used.cpu_seconds, 2),
            peak_memory=max([used.peak_memory, *used.worker_peaks]),
        )
