"""The progress line of the job's output."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from curator_cluster import text
from curator_cluster.coordinator.rules.clock import Clock
from curator_cluster.protocol.work import Kind, Shards, Work
from curator_cluster.render import task_text

MAX_KINDS = 4
LINES_AVERAGED = 4  # the rate is that of the time since so many lines ago
SLOWEST_PACE = 20  # times the usual pause, which doubles while nothing changes


class Progress:
    unit = "task"

    def __init__(self, every: float, clock: Clock) -> None:
        self.every, self.clock = every, clock
        self._moved = clock.age
        self._runs = 0
        self._untold_since: float | None = None  # when the first task finished that no line has counted
        self._pause, self._due = every, clock.age + every
        self._marks: deque[tuple[float, int]] = deque([(clock.age, 0)], LINES_AVERAGED)  # an age, and the runs by then

    def line(self, work: Work | None) -> str | None:
        """Call it at each tick."""
        if not work or not self.every:
            return None
        runs = sum(kind.runs for kind in work.kinds)
        has_just_moved = runs != self._runs
        if has_just_moved:
            self._untold_since = self._untold_since or self.clock.age
            self._runs, self._moved, self._pause = runs, self.clock.age, self.every
            self._due = min(self._due, self._marks[-1][0] + self.every)
        if not work.pending:  # the time between two computations is no part of either's rate
            self._marks.clear()
            self._marks.append((self.clock.age, runs))
            self._moved = self.clock.age
            return self._between_computations(work) if has_just_moved else None
        if self.clock.age < self._due or self.clock.age - self._marks[-1][0] < min(self.every, 5) - self.clock.step / 2:
            return None
        has_moved = runs != self._marks[-1][1]
        line = f"progress: {self._subject(work)}; {self._outlook(work) if has_moved else self._standstill(work)}"
        self._marks.append((self.clock.age, runs))
        self._due, self._untold_since = self.clock.age + self._pause, None
        if not has_moved:
            self._pause = min(2 * self._pause, SLOWEST_PACE * self.every)
        return line

    def _subject(self, work: Work) -> str:
        return _kinds(work)

    def _between_computations(self, work: Work) -> str | None:
        """For a script whose computations are each too short for a line of their own."""
        if self.clock.age - (self._untold_since or self.clock.age) < self.every:
            return None
        self._due, self._untold_since = self.clock.age + self.every, None
        failed = f" and {work.failed:,} failed" if work.failed else ""
        return f"progress: {text.count(work.done, 'task')} done{failed} so far; the script has submitted no more"

    def _outlook(self, work: Work) -> str:
        since, runs_then = self._marks[0]
        rate = (self._runs - runs_then) / (self.clock.age - since)
        to_go = max(1, round(self._seconds_to_go(work, rate)))
        outlook = f"{rate_in_words(rate, self.unit)}; about {text.duration(to_go)} to go"
        if work.oldest and (oldest := work.oldest[0]).seconds > max(to_go, self.every):  # the rate says nothing of it
            return f"{outlook}, but {task_text.on_node(oldest)} has been running for {text.duration(oldest.seconds)}"
        return outlook

    def _seconds_to_go(self, work: Work, rate: float) -> float:
        return work.pending / rate

    def _standstill(self, work: Work) -> str:
        still = f"no {self.unit} has finished for {text.duration(self.clock.age - self._moved)}"
        if not work.oldest:
            return f"{still}, and none is running"
        oldest = work.oldest[0]
        running = f"the oldest of {work.running} running" if work.running > 1 else "running"
        return f"{still}; {running}: {task_text.on_node(oldest)}, for {text.duration(oldest.seconds)}"


class ShardProgress(Progress):
    """For one call of `map_shards`, which submits only a few of its shards at a time."""

    unit = "shard"

    def __init__(self, every: float, clock: Clock) -> None:
        super().__init__(every, clock)
        self.shards = Shards()
        self._bytes_by_runs: dict[int, int] = {}  # for the marks: the bytes that were done, by the count of shards

    def line(self, work: Work | None) -> str | None:
        kind = Kind(pending=self.shards.left, runs=self.shards.done + self.shards.failed)
        self._bytes_by_runs = {runs: self._bytes_by_runs.get(runs, 0) for _, runs in self._marks}
        line = super().line(replace(work, kinds=[kind]) if work and kind.pending else None)
        self._bytes_by_runs[kind.runs] = self.shards.bytes_done
        return line

    def _seconds_to_go(self, work: Work, rate: float) -> float:
        """By bytes, as the largest shards go first."""
        since, runs_then = self._marks[0]
        done = self.shards.bytes_done - self._bytes_by_runs[runs_then]
        return (
            self.shards.bytes_left * (self.clock.age - since) / done if done > 0 else super()._seconds_to_go(work, rate)
        )

    def _subject(self, work: Work) -> str:
        return f"{self.shards.function} {task_text.shards_done(self.shards)}"


def _kinds(work: Work) -> str:
    """The kinds of task that have work left, in words. Those under way come first."""
    pending = sorted((kind for kind in work.kinds if kind.pending), key=lambda kind: (not kind.done, -kind.total))
    shown = [f"{kind.name} {task_text.done_of_total(kind)}" for kind in pending[:MAX_KINDS]]
    rest = pending[MAX_KINDS:]
    if rest:
        shown.append(f"{sum(kind.pending for kind in rest):,} to do of {text.count(len(rest), 'more kind')}")
    return ", ".join(shown)


def rate_in_words(per_second: float, noun: str = "task") -> str:
    count, unit = next(
        ((per_second * seconds, unit) for seconds, unit in ((1, "s"), (60, "min")) if per_second * seconds >= 1),
        (per_second * 3600, "h"),
    )
    return f"{count:,.{0 if count >= 10 else 1}f} {noun}s/{unit}"
