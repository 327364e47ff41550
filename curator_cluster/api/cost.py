"""A job's bill and its work, added up over all its attempts."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass

from curator_cluster import records
from curator_cluster.api import tasks
from curator_cluster.api.facts import JobStatus
from curator_cluster.control.work import MOST_SLOWEST, ErrorGroup, Kind, TaskInfo
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobdir.bill import Bill, NodeBill
from curator_cluster.jobdir.state import JobState, Sample


@dataclass(frozen=True)
class Cost:
    bills: dict[str, Bill]  # by attempt, oldest first
    kinds: list[Kind]  # those that took longest first
    slowest: list[TaskInfo]
    errors: list[ErrorGroup]
    is_estimate: bool  # some attempt kept no counters

    @property
    def total(self) -> Bill:
        """It has a node once for each attempt."""
        return Bill([node for bill in self.bills.values() for node in bill.nodes])

    def by_node(self) -> list[NodeBill]:
        """By place in the job. A requeue may give a place to another machine, and then both are listed."""
        merged: dict[tuple[int, str], NodeBill] = {}
        for node in self.total.nodes:
            before = merged.get((node.rank, node.name))
            merged[node.rank, node.name] = _added(before, node) if before else node
        return sorted(merged.values(), key=lambda node: node.rank)


def of(status: JobStatus) -> Cost:
    attempts = status.all_attempts
    works = [attempt.account.work for attempt in attempts if attempt.account.work]
    kinds: dict[str, Kind] = {}
    for kind in (kind for work in works for kind in work.kinds):
        before = kinds.get(kind.name, Kind())
        kinds[kind.name] = dataclasses.replace(
            kind,
            done=before.done + kind.done,
            failed=before.failed + kind.failed,
            runs=before.runs + kind.runs,
            seconds=before.seconds + kind.seconds,
            longest=max(before.longest, kind.longest),
        )
    return Cost(
        bills={one.name: one.account.bill or estimate(one.account, samples(one), one.seen) for one in attempts},
        kinds=sorted(kinds.values(), key=lambda kind: -kind.seconds),
        slowest=sorted((task for work in works for task in work.slowest), key=lambda task: -task.seconds)[
            :MOST_SLOWEST
        ],
        errors=tasks.errors(attempts),
        is_estimate=any(not attempt.account.bill for attempt in attempts),
    )


def _added(before: NodeBill, node: NodeBill) -> NodeBill:
    gpu_busy = [seconds for seconds in (before.gpu_busy_seconds, node.gpu_busy_seconds) if seconds is not None]
    return dataclasses.replace(
        node,
        seconds=before.seconds + node.seconds,
        task_seconds=before.task_seconds + node.task_seconds,
        cpu_seconds=before.cpu_seconds + node.cpu_seconds,
        gpu_busy_seconds=sum(gpu_busy) if gpu_busy else None,
        peak_memory=max(before.peak_memory, node.peak_memory),
        worker_peaks=list(map(max, itertools.zip_longest(before.worker_peaks, node.worker_peaks, fillvalue=0))),
    )


def samples(attempt: AttemptFiles) -> list[Sample]:
    found = []
    with contextlib.suppress(OSError):
        for line in attempt.attempt.samples.read_bytes().splitlines():
            with contextlib.suppress(ValueError, RecursionError):  # a killed job may have written half a line
                found.append(records.from_json(Sample, json.loads(line)))
    return found


def estimate(account: JobState, samples: Sequence[Sample], ended: float) -> Bill:
    """For the first release. Its samples thin out as a job ages, so each counts for the time since the one before."""
    started = account.started or ended
    given = next((value for name, value, _ in account.settings or [] if name == "threads"), "1")
    threads, seconds = int(given) if given.isdecimal() else 1, max(0, ended - started)
    nodes = {
        str(node.rank): NodeBill(node.rank, node.name, seconds, node.cpus, len(node.gpu_ids), node.workers * threads)
        for node in account.nodes or []
    }
    limits = {str(node.rank): node.memory_limit for node in account.nodes or []}
    all_threads = sum(node.threads for node in nodes.values())
    for before, sample in itertools.pairwise([Sample(started), *samples]):
        span, dask = max(0, sample.time - before.time), sample.dask
        for rank, node in nodes.items():
            if usage := sample.usage.get(rank):
                node.add(usage, span)
            if dask and all_threads:
                node.task_seconds += min(1, dask.running / all_threads) * node.threads * span
            if dask and (seen := dask.nodes.get(rank)) and seen.fullest:  # it does not say which worker that was
                node.worker_peaks = [max([*node.worker_peaks, seen.fullest * limits[rank] // 100])]
    never_joined = [NodeBill(rank, f"rank {rank}", seconds) for rank in range(account.size)]
    return Bill(list(nodes.values()) or never_joined)
