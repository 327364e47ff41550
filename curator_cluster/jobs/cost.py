"""A job's bill and its work, added up over all its attempts."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from curator_cluster import records
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobdir.bill import Bill, BriefBill, NodeBill
from curator_cluster.jobdir.state import AttemptSnapshot, Sample, StageState
from curator_cluster.jobs import tasks
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.jobs.status.stage_status import cost_of
from curator_cluster.protocol.work import MAX_SLOWEST, ErrorGroup, Kind, Shards, TaskInfo


@dataclass(frozen=True)
class Cost:
    bills: dict[str, Bill]  # by attempt, oldest first
    kinds: list[Kind]  # those that took longest first
    slowest: list[TaskInfo]
    errors: list[ErrorGroup]
    is_estimate: bool  # some attempt kept no counters
    stages: list[StageState]  # those of the job file and of `cc.stage`, in order
    shards: list[Shards]  # the last call for each output, with all that the job has done there
    shards_done: int = 0  # in a job with no stages, whose attempts keep no figures for each
    bytes_done: int = 0

    @property
    def in_brief(self) -> BriefBill:
        if self.stages:
            return cost_of(self.stages)
        seconds = sum(bill.in_brief().seconds for bill in self.bills.values())
        return BriefBill(seconds, shards_done=self.shards_done, bytes_done=self.bytes_done)

    @property
    def total(self) -> Bill:
        """The bill of all attempts. It lists a node once for each attempt."""
        return Bill([node for bill in self.bills.values() for node in bill.nodes])

    def by_node(self) -> list[NodeBill]:
        """The bills by place in the job. A requeue may give a place to another machine, and then both are listed."""
        merged: dict[tuple[int, str], NodeBill] = {}
        for node in self.total.nodes:
            before = merged.get((node.rank, node.name))
            merged[node.rank, node.name] = before.plus(node) if before else node
        return sorted(merged.values(), key=lambda node: node.rank)


def of(status: JobStatus) -> Cost:
    attempts = status.all_attempts
    works = [work for attempt in attempts for work in attempt.snapshot.works]
    calls = [call for attempt in attempts for call in attempt.snapshot.shards]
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
        bills={one.name: one.snapshot.bill or estimate(one.snapshot, samples(one), one.seen) for one in attempts},
        kinds=sorted(kinds.values(), key=lambda kind: -kind.seconds),
        slowest=sorted((task for work in works for task in work.slowest), key=lambda task: -task.seconds)[:MAX_SLOWEST],
        errors=tasks.errors(attempts),
        is_estimate=any(not attempt.snapshot.bill for attempt in attempts),
        stages=_stages(attempts),
        shards=shards_of(attempts),
        shards_done=sum(call.done for call in calls),
        bytes_done=sum(call.bytes_done for call in calls),
    )


def node_seconds(status: JobStatus) -> float | None:
    """Reads no file. None for a job whose files are out of reach."""
    bills = (one.snapshot.bill or estimate(one.snapshot, [], one.seen) for one in status.all_attempts)
    return round(sum(bill.node_seconds for bill in bills), 2) if status.facts.has_files else None


def _stages(attempts: Sequence[AttemptFiles]) -> list[StageState]:
    alike = defaultdict(list)
    for state in (state for attempt in attempts for state in attempt.snapshot.stages):
        alike[state.name, state.call].append(state)
    return [dataclasses.replace(states[-1], cost=cost_of(states)) for states in alike.values()]


def shards_of(attempts: Sequence[AttemptFiles]) -> list[Shards]:
    """What an earlier attempt did, a later one has skipped."""
    merged: dict[str, Shards] = {}
    for call in (call for attempt in attempts for call in attempt.snapshot.shards):
        before = min(call.skipped, merged.get(call.output, call).skipped)
        merged[call.output] = dataclasses.replace(call, done=call.done + call.skipped - before, skipped=before)
    return list(merged.values())


def latest_calls(calls: Sequence[Shards]) -> list[Shards]:
    """Of the calls of several jobs, oldest first. A call's counters cover the shards that it has skipped too.

    So it takes the place of an earlier one that had its inputs, and adds to one that wrote others into its output.
    """
    kept: list[Shards] = []
    for call in calls:
        earlier = [one for one in kept if one.output == call.output]
        met = [one for one in earlier if not (one.sample and call.sample) or set(one.sample) & set(call.sample)]
        replaced = met or (earlier[-1:] if call.skipped else [])
        kept = [*(one for one in kept if not any(one is other for other in replaced)), call]
    return kept


def samples(attempt: AttemptFiles) -> list[Sample]:
    found = []
    with contextlib.suppress(OSError):
        for line in attempt.attempt.samples.read_bytes().splitlines():
            with contextlib.suppress(ValueError, RecursionError):  # a killed job may have written half a line
                found.append(records.from_json(Sample, json.loads(line)))
    return found


def estimate(snapshot: AttemptSnapshot, samples: Sequence[Sample], ended: float) -> Bill:
    """The bill of a job of 0.1.0. Samples thin out as a job ages, so each counts for the time since the last."""
    started = snapshot.started or ended
    given = next((value for name, value, _ in snapshot.settings or [] if name == "threads"), "1")
    threads, seconds = int(given) if given.isdecimal() else 1, max(0, ended - started)
    nodes = {
        str(node.rank): NodeBill(node.rank, node.name, seconds, node.cpus, len(node.gpu_ids), node.workers * threads)
        for node in snapshot.nodes or []
    }
    limits = {str(node.rank): node.memory_limit for node in snapshot.nodes or []}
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
    never_joined = [NodeBill(rank, f"rank {rank}", seconds) for rank in range(snapshot.size)]
    return Bill(list(nodes.values()) or never_joined)
