"""Counts what a call has done, for its result, for the lines that it prints, and for the job that it runs in."""

from __future__ import annotations

import heapq
import itertools
import math
import os
import zlib
from collections import Counter
from collections.abc import Mapping

from curator_cluster import masking, text
from curator_cluster.protocol.work import MAX_COUNTERS, MAX_FAILED_SHARDS, SAMPLED_SHARDS, ShardsState
from curator_cluster.shards import plan as planning
from curator_cluster.shards.display import Display
from curator_cluster.shards.layout import Layout
from curator_cluster.shards.plan import Plan, Shard
from curator_cluster.shards.recipes import OF_THE_RECIPE, Reason
from curator_cluster.shards.record import Failure, Recipe, Record
from curator_cluster.shards.result import MAX_NAMED, FailedShard, PendingShard, ShardResult, path_or_url
from curator_cluster.shards.time_limit import TimeLimit

IN_BRIEF = {
    Reason.NEW: "new",
    Reason.INPUT: "changed",
    Reason.OUTPUT: "with a missing or damaged output",
    Reason.UNFINISHED: "unfinished",
    Reason.FAILED: "failed before",
    Reason.RENAMED: "renamed",
}


class Counts:
    def __init__(
        self,
        plan: Plan,
        shards: Mapping[str, Shard],
        recipe: Recipe,
        layout: Layout,
        display: Display,
        limit: TimeLimit,
    ) -> None:
        self.plan, self.shards, self.recipe, self.layout = plan, shards, recipe, layout
        self.display, self.progress, self.limit = display, display.shards, limit
        self.result = ShardResult(skipped=len(plan.skipped))
        self._left = {task.shard.name: task for task in (*plan.to_do, *plan.deferred)}
        self._side_prefixes = tuple(layout.prefixes[1:])
        self._has_told_of_first = False
        self.progress.total, self.progress.deferred = len(shards), len(plan.deferred)
        self.progress.sample = heapq.nsmallest(SAMPLED_SHARDS, map(zlib.crc32, map(os.fsencode, shards)))
        self.progress.compared = len(plan.refreshed)
        self.progress.bytes_left = sum(task.shard.weight for task in plan.to_do)
        for record in plan.skipped:
            self._count(record)

    def say_plan(self, *, is_dry: bool) -> None:
        plan, say = self.plan, self.display.say
        if withdrawn := [record for record in plan.withdrawn if record.files]:  # one that was set aside has none
            names = text.some((text.short(record.name, 100) for record in withdrawn), 3)
            verb = "would withdraw" if is_dry else "withdrawing"
            say(f"{verb} the outputs of {text.count(len(withdrawn), 'shard')} ({names}) to {self.layout.state}")
        if plan.kept:
            say(f"keeping the outputs of {text.count(plan.kept, 'shard')} whose input is gone")
        reasons = Counter(task.reason for task in self._left.values())
        others = ", ".join(f"{reasons[reason]:,} {words}" for reason, words in IN_BRIEF.items() if reasons[reason])
        why = "; ".join(filter(None, [plan.change, others]))
        if reasons[Reason.NEW] == len(self.shards):
            line = f"{text.count(len(self.shards), 'shard')} to do"
        else:
            skipped = f"{len(plan.skipped):,} of {text.count(len(self.shards), 'shard')} already done, and skipped"
            line = f"{skipped}; {len(self._left):,} to do: {why}" if why else f"{skipped}; nothing to do"
        say(line + (f"; `limit` allows {len(plan.to_do):,} now" if plan.deferred else ""))
        for shard, record in plan.set_aside:
            assert record.failure
            self.set_aside(shard, record.failure)

    def finished(self, shard: Shard, record: Record) -> None:
        self.result.done += 1
        self._ended(shard)
        self._count(record)

    def set_aside(self, shard: Shard, failure: Failure) -> None:
        failed = FailedShard(path_or_url(shard.path), shard.name, **failure, _address=self._address_of(shard))
        self.result.failed.append(failed)
        self._ended(shard)
        if len(self.result.failed) <= MAX_FAILED_SHARDS:
            self.progress.failures.append((masking.short(shard.path, 300), masking.short(failed.cause, 300)))
        if len(self.result.failed) <= MAX_NAMED:
            self.display.say(f"set aside after {failed.tries} {'try' if failed.tries == 1 else 'tries'}: {failed}")

    def barred(self, place: str) -> None:
        self.display.say(f"{place} fails shards that others finish, so it gets no more")
        self.progress.barred = [*self.progress.barred, text.short(place, 200)][:MAX_FAILED_SHARDS]

    def stopping(self) -> None:
        self.show(at_once=True)
        self.display.say(f"{'the time limit is near' if TimeLimit.is_near else 'SIGTERM'}, so no more shards start")

    def show(self, *, at_once: bool = False) -> None:
        result, progress = self.result, self.progress
        if result.done and not self._has_told_of_first:  # which earns the job a requeue
            at_once = self._has_told_of_first = True
        progress.done, progress.skipped, progress.failed = result.done, result.skipped, len(result.failed)
        finite = ((name, value) for name, value in result.counters.items() if math.isfinite(value))
        progress.counters = {masking.short(name, 60): value for name, value in itertools.islice(finite, MAX_COUNTERS)}
        progress.took_warning = self.limit.took_warning
        self.display.update(at_once=at_once)

    def end(self, state: ShardsState) -> None:
        self.progress.state = state
        self.show(at_once=True)
        self.display.end_bar()

    def complete(self, records: Mapping[str, Record]) -> ShardResult:
        """Fill in what is left to do."""

        def in_words(reason: Reason) -> str:
            return f"{reason}: {self.plan.change}" if reason in OF_THE_RECIPE else str(reason)

        left = self._left.values()
        self.result.todo = [
            PendingShard(path_or_url(shard.path), shard.name, in_words(reason), _address=self._address_of(shard))
            for shard, reason in left
        ]
        self.result.seconds = planning.estimate([task.shard for task in left], records)
        return self.result

    def _address_of(self, shard: Shard) -> str | None:
        return self.layout.storage.access.addresses.get(shard.path)

    def _ended(self, shard: Shard) -> None:
        if task := self._left.pop(shard.name, None):
            self.progress.bytes_done += task.shard.weight
            self.progress.bytes_left -= task.shard.weight

    def _count(self, record: Record) -> None:
        counters = self.result.counters
        for name, value in record.counters.items():
            counters[name] = counters.get(name, 0) + value
        own = (name for name in record.files if not name.startswith(self._side_prefixes))
        self.result._outputs += (f"{self.layout.output}{os.sep}{name}" for name in own)
