"""The results and errors of `map_shards`."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import text
from curator_cluster.errors import Cause, Problem
from curator_cluster.shards.worker.locations import is_url

MAX_NAMED = 10


@dataclass(frozen=True)
class NamedInput:
    """An input that keeps its output's name, when a list of them is given to `map_shards`."""

    source: Path | str
    """A `Path`, or a URL without its login and query."""
    name: str = field(repr=False)
    """The name of its output, under the output folder."""
    _address: str | None = field(default=None, repr=False, compare=False, kw_only=True)  # with those

    def __fspath__(self) -> str:
        return self._address or str(self.source)


@dataclass(frozen=True)
class FailedShard(NamedInput):
    """An input that was set aside."""

    cause: str
    """The exception's type and message, or what happened to the worker."""
    tries: int
    traceback: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{text.short(str(self.source), 300)}: {text.short(self.cause, 300)}"


@dataclass(frozen=True)
class PendingShard(NamedInput):
    """An input that is left to do."""

    reason: str


@dataclass
class ShardResult:
    done: int = 0
    """How many shards this call has finished."""
    skipped: int = 0
    """How many were finished before."""
    failed: list[FailedShard] = field(default_factory=list)
    counters: dict[str, float] = field(default_factory=dict)
    """The sums over every finished shard, the skipped ones included."""
    todo: list[PendingShard] = field(default_factory=list, repr=False)
    """The shards that are left, as after `limit` or `dry_run`."""
    seconds: float | None = 0
    """The workers' time that those would take, by past timings. None if there are no timings."""
    _outputs: list[str] = field(default_factory=list, repr=False)

    @functools.cached_property
    def outputs(self) -> list[Path | str]:
        """The files and folders under `output` that are current for these inputs, in order: `Path`s, or URLs."""
        return list(map(path_or_url, sorted(self._outputs)))


def path_or_url(location: str) -> Path | str:
    return location if is_url(location) else Path(location)


class ShardsFailed(Problem):
    """More shards were set aside than `max_failed` allows. `result` has them, and the work that was finished."""

    exit_code = 1
    cause = Cause.COMMAND

    def __init__(self, result: ShardResult, most: float) -> None:
        failed, self.result = result.failed, result
        rest = [f"  and {len(failed) - MAX_NAMED} more"] if len(failed) > MAX_NAMED else []
        super().__init__(
            f"{text.count(len(failed), 'shard')} failed, and max_failed allows {most:g}. Finished shards are kept: "
            "correct the cause or raise max_failed, and run it again.",
            "\n".join([failed[0].traceback.rstrip(), *(f"  {one}" for one in failed[:MAX_NAMED]), *rest]).lstrip("\n"),
        )
