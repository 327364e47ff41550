"""What the command's calls of `map_shards` say of themselves, and what follows for a requeue."""

from __future__ import annotations

import dataclasses

from curator_cluster.errors import KILLED_BY_WARNING, TRY_AGAIN, Cause, Outcome, State
from curator_cluster.protocol.work import Shards, ShardsState
from curator_cluster.render import task_text

MAX_CALLS = 20


class ShardCalls:
    def __init__(self) -> None:
        self.calls: dict[str, Shards] = {}  # by output, the latest last
        self.has_finished_any = False
        self.last: Shards | None = None  # of the command that runs now

    def reported(self, shards: Shards) -> None:
        self.calls[shards.output] = self.last = shards
        self.has_finished_any |= bool(shards.done or shards.compared)
        if len(self.calls) > MAX_CALLS:  # the verdict is to name the shards that were set aside
            del self.calls[min(list(self.calls)[:-1], key=lambda output: bool(self.calls[output].failed))]

    def warned(self) -> None:
        """A call that has failed by now was caught, and is not what the command will die of."""
        if self.last and self.last.state is ShardsState.FAILED:
            self.last = None

    def stop_for_time_limit(self) -> Outcome | None:
        """Once a call has stopped for it, nothing more of the command may run: its work is only half there."""
        states = {call.state for call in self.calls.values()}
        if ShardsState.OUT_OF_TIME not in states or ShardsState.RUNNING in states:
            return None
        reason = "the command has stopped for the time limit."
        return Outcome(State.INTERRUPTED, TRY_AGAIN, reason, out_of_time=True, cause=Cause.TIME_LIMIT)

    def is_death_by_warning(self, outcome: Outcome) -> bool:
        """A call has taken the warning, and the same signal has killed the shell around its script."""
        return bool(self.last and self.last.took_warning) and outcome.exit_code == KILLED_BY_WARNING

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
        outcome = outcome.adding(f"; {last.function} was at {task_text.shards_done(last)}")
        if outcome.out_of_time and not (self.has_finished_any or has_other_progress):
            hint = "raise the time limit, or split the largest inputs"
            fruitless = outcome.adding(f", and this attempt finished no shard, so it is not requeued: {hint}")
            return dataclasses.replace(fruitless, out_of_time=False)
        is_own_failure = outcome.cause is Cause.COMMAND and outcome.exit_code != KILLED_BY_WARNING
        if last.failures and is_own_failure and outcome.state is State.FAILED:
            return outcome.adding(": {} ({})".format(*last.failures[0]))
        return outcome

    def with_set_aside(self, outcome: Outcome) -> Outcome:
        """A success must not hide them."""
        lacking = task_text.set_aside(self.calls.values())
        return outcome.adding(f"; {lacking}") if lacking and not outcome.exit_code else outcome
