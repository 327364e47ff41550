"""The types of the state: a record for each shard, an entry for each run, and the recipes that they name."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from curator_cluster.records import StringEnum

Stamp = tuple[int, int, int]  # see worker/content.py, and worker/stamps.py for an object in a store
# What a shard has published, by its name relative to the output: a file's size, or the size of each file in a folder.
Files = Mapping[str, int | dict[str, int]]
NOTHING: Mapping[str, Any] = {}


class Status(StringEnum):
    DONE = "done"
    TO_DO = "to_do"  # a run has set out to do it, and has not finished it
    DEFERRED = "deferred"  # `limit` has left it for a later call
    FAILED = "failed"  # it was set aside
    GONE = "gone"  # its input is gone, or its output has another name by now


class Failure(TypedDict):
    cause: str
    tries: int
    traceback: str


class Record(NamedTuple):
    """One shard. While it is to do, the fields from `source` to `seconds` still describe its old files."""

    name: str  # of its target
    serial: int = 0  # of two records of one shard, the higher counts
    status: Status = Status.DONE
    run: str = ""  # the last that set out to do it
    source: str = ""  # its input, relative to the output. Release 0.2.0 did not record that.
    stamp: Stamp = (0, 0, 0)
    digest: str = ""
    recipe: str = ""  # that made its files, or that it failed with. Empty while the files may be half published.
    made_by: str = ""  # the run that published its files
    files: Files = NOTHING
    # The stamp and the digest of each that lies in a store, so that the next stage need not download it to compare it.
    uploaded: Mapping[str, tuple[Sequence[int], str]] = NOTHING
    counters: Mapping[str, float] = NOTHING
    seconds: float | None = None
    withdrawn: tuple[str, ...] = ()  # the files that it had, and has no more
    failure: Failure | None = None
    was_cut_off: bool = False  # it was running when a job had to stop

    @property
    def is_whole(self) -> bool:
        """Whether its files, if any, are all that one call of the function wrote."""
        return bool(self.recipe) and not self.failure

    def without_files(self, status: Status) -> Record:
        withdrawn = tuple(sorted({*self.withdrawn, *self.files}))
        return Record(self.name, self.serial, status, self.run, self.source, withdrawn=withdrawn)


@dataclass(frozen=True)
class Part:
    """One piece of a function's fingerprint: a function, a class, a value or a variable."""

    label: str
    # The first is of the part as it is. The others leave out where the project lies, each in its own way.
    digests: list[str]
    shown: str | None = None  # its value, if that is short and no secret

    def matches(self, other: Part) -> bool:
        return not set(self.digests).isdisjoint(other.digests)


@dataclass(frozen=True)
class Recipe:
    """All that decides an output, besides its input."""

    function: str = ""  # its name
    version: str | None = None
    sides: dict[str, str] = field(default_factory=dict)  # each side folder, relative to the output
    parts: dict[str, Part] = field(default_factory=dict)
    not_compared: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        return _digest([self.version, self.sides, {key: part.digests for key, part in self.parts.items()}], 16)

    def has_same_function(self, other: Recipe) -> bool:
        ours, theirs = self.parts, other.parts
        return ours.keys() == theirs.keys() and all(part.matches(theirs[key]) for key, part in ours.items())

    def accept_code(self, new: Recipe) -> str:
        """The name of the change from this function to that one, which is the same in any job."""
        return _digest([{key: part.digests[-1] for key, part in one.parts.items()} for one in (self, new)], 8)


@dataclass(frozen=True)
class Run:
    """One call of `map_shards` that has changed the state."""

    id: str
    recipe: str
    serial: int = 0  # the run with the highest is the latest
    output: str = ".."  # relative to the state folder
    started: float = 0
    host: str = ""
    job_id: str = ""
    job_dir: str = ""
    slurm_job: str = ""
    restart: int = 0
    accepted: list[str] = field(default_factory=list)  # the recipes whose outputs count as those of its own
    accepts_any: bool = False
    libraries: dict[str, str] = field(default_factory=dict)  # their versions


def _digest(content: object, length: int) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]
