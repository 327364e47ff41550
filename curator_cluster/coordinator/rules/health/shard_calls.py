"""Tracks the command's calls of `map_shards`, and decides whether a failure was caused by the time limit."""

from __future__ import annotations

from curator_cluster.errors import KILLED_BY_WARNING, TRY_AGAIN, Cause, Outcome, State
from curator_cluster.protocol.work import Shards, ShardsState

MAX_CALLS = 20


class ShardCalls:
    def __init__(self) -> None:
        self.calls: dict[str, Shards] = {}  # by output, the latest last
        self.has_finished_any = self._has_warned = False
        self.last: Shards | None = None  # of the command that runs now

    def reported(self, shards: Shards) -> None:
        self.calls[shards.output] = self.last = shards
        self.has_finished_any |= bool(shards.done or shards.compared)
        if len(self.calls) > MAX_CALLS:  # the verdict is to name the shards that were set aside
            del self.calls[min(list(self.calls)[:-1], key=lambda output: bool(self.calls[output].failed))]

    def warned(self) -> None:
        """A call that has failed by now was caught, and is not what the command will die of."""
        self._has_warned = True
        if self.last and self.last.state is ShardsState.FAILED:
            self.last = None

    def stop_for_time_limit(self) -> Outcome | None:
        """Once a call has stopped for it, nothing more of the command may run: its work is only half there."""
        states = {call.state for call in self.calls.values()}
        if ShardsState.OUT_OF_TIME not in states or ShardsState.RUNNING in states:
            return None
        reason = "the command has stopped for the time limit."
        return Outcome(State.INTERRUPTED, TRY_AGAIN, reason, out_of_time=True, cause=Cause.TIME_LIMIT)

    @property
    def unfinished(self) -> Shards | None:
        return self.last if self.last and self.last.state is not ShardsState.FINISHED else None

    def is_answer_to_warning(self, failure: Outcome) -> bool:
        """Whether the command has failed because of the time limit's warning, as against after it."""
        last = self.last
        if last and last.took_warning and failure.exit_code == KILLED_BY_WARNING:
            return True  # a call has taken the warning, and the same signal has killed the shell around its script
        if not last or last.state is ShardsState.OUT_OF_TIME:
            return self._has_warned
        return self._has_warned and not last.took_warning and last.state is not ShardsState.FAILED
