"""What the command's calls of `map_shards` say of themselves, and what follows for a requeue."""

from __future__ import annotations

import dataclasses

from curator_cluster.control.work import Shards, ShardsState
from curator_cluster.errors import Cause, Outcome, State
from curator_cluster.jobdir import work_summary

MOST_CALLS = 20


class ShardCalls:
    def __init__(self) -> None:
        self.calls: dict[str, Shards] = {}  # by output, the latest last
        self.has_finished_any = False
        self.last: Shards | None = None  # of the command that runs now

    def reported(self, shards: Shards) -> None:
        self.calls[shards.output] = self.last = shards
        self.has_finished_any |= bool(shards.done)
        if len(self.calls) > MOST_CALLS:
            del self.calls[next(iter(self.calls))]

    @property
    def rules_out_time_limit(self) -> bool:
        """Whether a command that fails after the warning has failed for another reason."""
        last = self.last
        if not last or last.state is ShardsState.OUT_OF_TIME:
            return False
        return last.took_warning or last.state is ShardsState.FAILED

    def explained(self, outcome: Outcome, *, has_other_progress: bool) -> Outcome:
        last = self.last
        if not last or not outcome.exit_code or last.state is ShardsState.FINISHED:
            return outcome
        outcome = outcome.adding(f"; {last.function} was at {work_summary.shards_done(last)}")
        if outcome.out_of_time and not (self.has_finished_any or has_other_progress):
            cure = "raise the time limit, or split the largest inputs"
            fruitless = outcome.adding(f", and this attempt finished no shard, so it is not requeued: {cure}")
            return dataclasses.replace(fruitless, out_of_time=False)
        if last.failures and outcome.cause is Cause.COMMAND and outcome.state is State.FAILED:
            return outcome.adding(": {} ({})".format(*last.failures[0]))
        return outcome
