"""`map_shards`: a function over files, each exactly once. It needs only a Dask client. See docs/pipelines.md."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from distributed import Client

from curator_cluster import text
from curator_cluster.control.work import MOST_FAILED_SHARDS, Shards, ShardsState
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir import work_summary
from curator_cluster.settings import values
from curator_cluster.shards import listing
from curator_cluster.shards.dispatch import Dispatcher
from curator_cluster.shards.display import Display
from curator_cluster.shards.journal import Journal
from curator_cluster.shards.listing import Location, Shard
from curator_cluster.shards.lock import Lock, Owner
from curator_cluster.shards.result import MOST_NAMED, FailedShard, ShardResult, ShardsFailed
from curator_cluster.shards.task import Entry
from curator_cluster.shards.time_limit import OutOfTime, TimeLimit

__all__ = ["FailedShard", "OutOfTime", "ShardResult", "ShardsFailed", "map_shards"]


def map_shards(
    function: Callable[[Path, Path], object],
    inputs: Location | Iterable[Location],
    output: Location,
    version: object = None,
    suffix: str | None = None,
    retries: int = 2,
    timeout: float | str | datetime.timedelta | None = None,
    max_failed: float = 0,
    *,
    client: Client | None = None,
) -> ShardResult:
    """Call `function(source, target)` on the workers for each input file whose output is not there yet.

    The function writes `target`, and may return a mapping of counters. `inputs` is a folder, a pattern
    or a list of files. An output has its input's name under the folder `output`, with `suffix` in place
    of its ending, and is whole or absent. It is made again if its input or `version` has changed.

    A shard that raises, runs for more than `timeout` seconds or kills its worker is tried `retries` more
    times, and then set aside. Past `max_failed` of those, this raises `ShardsFailed`. At the warning of
    a time limit, it lets the running shards finish and ends the script, so that the job is requeued.

    It uses `client`, else the current one, else that of the job around it.
    """
    if not callable(function):
        raise BadInput(f"function must take (source, target), and is a {type(function).__name__}.")
    for name, number in (("retries", retries), ("max_failed", max_failed)):
        if not isinstance(number, numbers.Real) or not float(number) >= 0:
            raise BadInput(f"{name}={number!r} is not valid: use a number from 0 up.")
    seconds, folder = _seconds(timeout), listing.local_path(output, "output")
    journal = Journal(folder, None if version is None else str(version))

    with TimeLimit() as limit, contextlib.ExitStack() as stack:
        shards = listing.find(inputs, folder, suffix)
        client = client or _current_client(stack)
        dispatcher = Dispatcher(client, function, _name_of(function), journal, retries + 1, seconds)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(Lock(folder))
        except OSError as error:
            raise BadInput(f"cannot write to {folder} ({error.strerror}): choose another output.") from None
        try:
            return _Call(dispatcher, shards, max_failed, limit, lock).run()
        except OSError as error:
            raise Problem(f"map_shards cannot go on in {folder} ({error}): mend that, and run it again.") from error


class _Call:
    def __init__(
        self, dispatcher: Dispatcher, shards: Sequence[Shard], max_failed: float, limit: TimeLimit, lock: Lock
    ) -> None:
        self.dispatcher, self.journal, self.shards = dispatcher, dispatcher.journal, shards
        self.max_failed, self.limit, self.lock = max_failed, limit, lock
        self.result = ShardResult()
        self.progress = Shards(dispatcher.name, str(self.journal.output), len(shards), client=dispatcher.client.id)
        self.display = Display(dispatcher.client, self.progress)

    def run(self) -> ShardResult:
        to_do, result, progress = self._plan(), self.result, self.progress
        try:
            if to_do:
                self._work(to_do)
            if len(result.failed) > self.max_failed:
                raise ShardsFailed(result, self.max_failed)
            is_all = result.done + result.skipped + len(result.failed) == len(self.shards)
            progress.state = ShardsState.FINISHED if is_all else ShardsState.OUT_OF_TIME
        finally:
            if progress.state is ShardsState.RUNNING:
                progress.state = ShardsState.FAILED
            self._show(at_once=True)
            self.display.end_bar()
        if progress.state is ShardsState.OUT_OF_TIME:
            self.display.say(f"stopping for the time limit at {work_summary.shards_done(progress)}")
            raise OutOfTime
        if to_do:
            self.display.say(
                f"{work_summary.shards_done(progress)}; {result.done:,} done now, in {self.journal.output}"
            )
        return result

    def _plan(self) -> list[Shard]:
        """Largest first, so that none is left to run alone at the end. Those that have failed before come last."""
        entries, changed = self.journal.open(self.shards)
        failed = {name: entry for name, entry in entries.items() if "error" in entry}
        # A requeue goes on with the same run, so it does not try again what that has set aside.
        kept = {name for name, entry in failed.items() if _is_set_aside_by(self.lock.owner, entry)}
        kept = kept if len(kept) <= self.max_failed else set()
        to_do = []
        for shard in self.shards:
            if shard.name in kept:
                self._set_aside(shard, failed[shard.name])
            elif shard.name in entries and shard.name not in failed:
                self.result.skipped += 1
                self._count(entries[shard.name])
            else:
                to_do.append(shard)
        again = len(failed) - len(kept)
        reasons = {"missing": len(to_do) - changed - again, "changed": changed, "failed before": again}
        doing = ", ".join(f"{count:,} {why}" for why, count in reasons.items() if count)
        skipped = f"{self.result.skipped:,} of {text.count(len(self.shards), 'shard')} already done, and skipped"
        rest = f"to do: {doing}" if to_do else "nothing to do"
        self.display.say(f"{skipped}; {rest}" if entries or changed else f"{text.count(len(to_do), 'shard')} to do")
        return sorted(to_do, key=lambda shard: (shard.name in failed, -shard.size))

    def _work(self, to_do: Sequence[Shard]) -> None:
        def must_stop() -> bool:
            return TimeLimit.is_near or len(self.result.failed) > self.max_failed

        has_told = False
        self._show(at_once=True)
        with contextlib.closing(self.dispatcher.run(to_do, must_stop)) as turns:
            for settled in turns:
                self.lock.check()
                if TimeLimit.is_near and not has_told:
                    has_told = True
                    self._show(at_once=True)
                    self.display.say("the time limit is near, so no more shards start")
                had_none = not self.result.done
                for shard, entry in settled:
                    if "error" in entry:
                        self._set_aside(shard, entry)
                        owner = self.lock.owner
                        self.journal.add([{**entry, "slurm_job": owner.slurm_job, "restart": owner.restart}])
                    else:
                        self.result.done += 1
                        self._count(entry)
                self._show(at_once=had_none and bool(settled))  # the first one earns the job a requeue
        self.journal.sweep(to_do)

    def _count(self, entry: Entry) -> None:
        for name, value in entry["counters"].items():
            self.result.counters[name] = self.result.counters.get(name, 0) + value

    def _set_aside(self, shard: Shard, entry: Entry) -> None:
        failure = FailedShard(Path(shard.source), entry["error"], entry.get("tries", 1), entry.get("traceback", ""))
        self.result.failed.append(failure)
        if len(self.result.failed) <= MOST_FAILED_SHARDS:
            self.progress.failures.append((text.short(shard.source, 300), text.short(failure.cause, 300)))
        if len(self.result.failed) <= MOST_NAMED:
            self.display.say(f"set aside after {failure.tries} {'try' if failure.tries == 1 else 'tries'}: {failure}")

    def _show(self, *, at_once: bool) -> None:
        result, progress = self.result, self.progress
        progress.done, progress.skipped, progress.failed = result.done, result.skipped, len(result.failed)
        progress.took_warning = self.limit.is_ours_alone
        self.display.update(at_once=at_once)


def _is_set_aside_by(owner: Owner, entry: Entry) -> bool:
    return owner.is_requeue_of(entry.get("slurm_job"), entry.get("restart", 0))


def _seconds(timeout: float | str | datetime.timedelta | None) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    typed = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    return values.argument("timeout", typed, values.seconds(0.001))


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))[:60] or "shards"


def _current_client(stack: contextlib.ExitStack) -> Client:
    try:
        client = Client.current()
    except ValueError:
        if "DASK_SCHEDULER_ADDRESS" not in os.environ:
            raise BadInput(
                "map_shards needs a Dask cluster: make a Client first, or start the script with `curator-cluster run`."
            ) from None
        return stack.enter_context(Client(set_as_default=False))
    if client.asynchronous:
        raise BadInput("map_shards waits for its shards, so it needs a Client that is not asynchronous.")
    return client
