"""Carries out a plan: withdraws what is to go, has the workers do the rest, and records each step."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence

from curator_cluster.masking import Mask
from curator_cluster.shards import plan as planning
from curator_cluster.shards.claims import Claim
from curator_cluster.shards.counts import Counts
from curator_cluster.shards.dispatch.cluster import Cluster
from curator_cluster.shards.dispatch.dispatcher import Dispatcher
from curator_cluster.shards.dispatch.in_flight import InFlight, Job, News
from curator_cluster.shards.dispatch.remote_in_flight import RemoteInFlight
from curator_cluster.shards.dispatch.waiting import Waiting
from curator_cluster.shards.plan import Plan, Shard, Task
from curator_cluster.shards.publishing import Publisher
from curator_cluster.shards.recipes import Reason
from curator_cluster.shards.record import Record, Status
from curator_cluster.shards.recording import Recorder
from curator_cluster.shards.time_limit import TimeLimit


class Execution:
    def __init__(self, plan: Plan, publisher: Publisher, claim: Claim, counts: Counts, limit: TimeLimit) -> None:
        self.plan, self.publisher, self.claim, self.counts, self.limit = plan, publisher, claim, counts, limit
        self.state, self.run = publisher.state, publisher.run
        self._earlier_rate = planning.seconds_per_byte(self.state.records.values())
        self._seconds = self._bytes = 0.0  # of the shards that this run has finished

    def prepare(self) -> None:
        """Records what is to do before anything else, so that a kill from here on leaves the output unfinished."""
        plan, taken = self.plan, self.claim.claimed_by_others
        withdrawn = [record for record in plan.withdrawn if record.name not in taken]
        forgotten = [record._replace(files={}) for record in plan.forgotten if record.name not in taken]
        self.state.begin(self.run, self.counts.recipe, self._marked(plan.to_do, Status.TO_DO))
        self.publisher.withdraw([self._emptied(record) for record in withdrawn])
        gone = [record.without_files(Status.GONE) for record in forgotten]
        self.state.add([*plan.refreshed, *gone, *self._marked(plan.deferred, Status.DEFERRED)])

    def _marked(self, tasks: Sequence[Task], status: Status) -> list[Record]:
        marked = []
        for shard, _ in tasks:
            record = self.state.records.get(shard.name) or Record(shard.name)
            if not (record.files or record.is_whole):
                record = record._replace(source=shard.source)
            marked.append(record._replace(status=status, run=self.run.id))
        return marked

    def _emptied(self, record: Record) -> Record:
        """Another input may be about to take its name."""
        shard = self.counts.shards.get(record.name)
        status = self.state.records[record.name].status if shard else Status.GONE
        return record.without_files(status)._replace(run=self.run.id, source=shard.source if shard else record.source)

    def work(self, cluster: Cluster, job: Job, max_failed: float) -> None:
        def must_stop() -> bool:
            return self.limit.is_stopping or len(self.counts.result.failed) > max_failed

        tasks, records = self.plan.to_do, self.state.records
        last = {shard.name for shard, reason in tasks if reason is Reason.FAILED or records[shard.name].was_cut_off}
        sent = (RemoteInFlight if job.setup else InFlight)(cluster, job, Waiting([task.shard for task in tasks], last))
        # Once a shard was cut off, the timings have misled us, and the smallest shards are the surest.
        was_misled = any(records[shard.name].was_cut_off for shard, _ in tasks)
        dispatcher = Dispatcher(sent, (lambda: 0) if was_misled else self._fitting)
        storage, is_stopping = self.publisher.storage, False
        with contextlib.closing(Recorder(self._record, is_in_background=storage.has_urls)) as recorder:
            try:
                with contextlib.closing(dispatcher.run(must_stop)) as turns:
                    for news in turns:
                        recorder.add(news)
                        if self.limit.is_stopping and not is_stopping:
                            is_stopping = True
                            running = sent.running()
                            recorder.finish(News())
                            self._note_cut_off(running)
                            self.counts.stopping()
                        if self.limit.is_up:
                            storage.access.hurry()
                            break
            except BaseException:
                storage.access.hurry()
                with contextlib.suppress(Exception):  # the first error is the cause
                    recorder.finish(sent.close())
                raise
            recorder.finish(sent.close())

    def _fitting(self) -> float:
        """The size of the largest shard that could finish before the time limit. With no timings, that is unknown."""
        if (left := self.limit.seconds_left) == math.inf:
            return math.inf
        rate = self._seconds / self._bytes if self._bytes else self._earlier_rate
        return left / rate if rate else 0

    def _note_cut_off(self, shards: Sequence[Shard]) -> None:
        """Now, as there may be no later chance. A shard that still finishes loses the mark."""
        self.state.add([self.state.records[shard.name]._replace(was_cut_off=True) for shard in shards])

    def _record(self, news: News) -> None:
        self.claim.check()
        try:
            self.publisher.publish(news.finished)
        finally:
            for shard, written in news.finished:
                if (record := self.state.records[shard.name]).status is Status.DONE:
                    self._seconds, self._bytes = self._seconds + written["seconds"], self._bytes + shard.weight
                    self.counts.finished(shard, record)
        failed, mask = [], Mask(os.environ if news.set_aside else {})  # the script may have set variables since
        for shard, failure in () if self.limit.terminated else news.set_aside:  # SIGTERM may be what they died of
            failure["cause"] = mask.apply(failure["cause"])[:1000]
            failure["traceback"] = mask.apply(failure["traceback"])[-8000:]
            record = self.state.records[shard.name].without_files(Status.FAILED)
            failed.append(
                record._replace(source=shard.source, stamp=shard.stamp, recipe=self.run.recipe, failure=failure)
            )
            self.counts.set_aside(shard, failure)
        self.publisher.withdraw(failed)
        for place in news.barred:
            self.counts.barred(place)
        self.counts.show()
