"""Reads and writes the state of an output: files of JSON lines, each of which is created whole and never changed.

So several runs can write at once, with no lock on any file. A shard's record with the highest serial counts, in
whichever file it stands, and so a file may be removed once another holds its lines.
"""

from __future__ import annotations

import errno
import itertools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from curator_cluster import records
from curator_cluster.errors import Problem
from curator_cluster.shards.layout import RECORDS
from curator_cluster.shards.record import Recipe, Record, Run, Status
from curator_cluster.shards.storage import Storage

FORMAT = 2  # format 1 is the journal of release 0.2.0
ENDING = ".records"  # which no reader of data takes
MAX_FILES = 32  # that are left side by side before they are merged
MAX_READS = 100  # of a folder in which other runs keep merging files
DEFAULTS = Record("")
CONVERSIONS: dict[str, Callable[[Any], object]] = {
    "status": Status,
    "stamp": tuple,
    "withdrawn": tuple,
    **dict.fromkeys(("run", "made_by", "recipe"), sys.intern),  # which most records share
}


class State:
    def __init__(self, storage: Storage, folder: str) -> None:
        self.storage, self.folder = storage, os.path.join(folder, RECORDS)
        self.records: dict[str, Record] = {}
        self.recipes: dict[str, Recipe] = {}
        self.runs: dict[str, Run] = {}
        self._known: set[str] = set()  # the files that were read or written
        self._line_count = 0
        self._writer = ""  # the id of our own run
        self._numbers = itertools.count()
        self._own: defaultdict[int, list[str]] = defaultdict(list)  # our files, by how often they have been merged

    @property
    def latest(self) -> Run | None:
        return max(self.runs.values(), key=lambda run: (run.serial, run.id), default=None)

    def read(self) -> bool:
        """Take in the files that are new, and return whether there were any."""
        before = len(self._known)
        self._read_listed()
        self._read_listed()  # a listing can miss both the files that another run is merging, and their successor
        return len(self._known) > before

    def _read_listed(self) -> None:
        for _ in range(MAX_READS):
            names = sorted({name for name in self.storage.names_in(self.folder) if name.endswith(ENDING)} - self._known)
            try:
                for name, lines in zip(names, self.storage.each(self.storage.lines, self._paths(names)), strict=True):
                    self._read_file(name, lines)
                return
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):  # else another run has merged it into a new one
                    raise
        raise Problem(f"the files in {self.folder} keep changing, so they cannot be read: try again.")

    def _paths(self, names: Iterable[str]) -> list[str]:
        return [os.path.join(self.folder, name) for name in names]

    def _read_file(self, name: str, lines: Iterable[bytes]) -> None:
        for line in lines:
            self._line_count += 1
            try:
                self._take(json.loads(line.decode()))
            except (ValueError, TypeError, KeyError):  # a damaged line costs only its own shard
                continue
        self._known.add(name)

    def _take(self, line: Any) -> None:
        if "name" in line:
            self.keep(_record_of(line))
        elif "recipe" in line:
            self.recipes[line["id"]] = records.from_json(Recipe, line["recipe"])
        elif "run" in line:
            run = records.from_json(Run, line["run"])
            self.runs[run.id] = run
        elif line["format"] > FORMAT:
            raise Problem(f"a later release of curator-cluster has written {self.folder}: upgrade this one.")

    def keep(self, record: Record) -> None:
        """Keeps records in memory only."""
        known = self.records.get(record.name)
        if not known or (known.serial, known.run) <= (record.serial, record.run):
            self.records[record.name] = record

    def begin(self, run: Run, recipe: Recipe, to_do: Sequence[Record]) -> None:
        """The run and its shards appear together."""
        self._writer, self.runs[run.id], self.recipes[run.recipe] = run.id, run, recipe
        self._write([*self._header([run], [run.recipe]), *map(self._supersede, to_do)], is_durable=False)

    def add(self, changed: Sequence[Record], *, is_durable: bool = False) -> None:
        """Each record takes the place of its shard's record, so the caller must hold the claim on that shard."""
        if changed:
            self._write(list(map(self._supersede, changed)), is_durable=is_durable)

    def _supersede(self, record: Record) -> str:
        self.records[record.name] = record._replace(serial=self.records.get(record.name, DEFAULTS).serial + 1)
        return _line_of(self.records[record.name])

    def compact_if_due(self) -> None:
        """Reading must not grow slower with each run."""
        if len(self._known) > MAX_FILES or self._line_count > 1.5 * len(self.records) + MAX_FILES:
            self.compact()

    def compact(self) -> None:
        """Replace all the files that we know with one."""
        latest, in_use = self.latest, {run for one in self.records.values() for run in (one.run, one.made_by)}
        runs = [run for run in self.runs.values() if run.id in in_use or run.accepted or run is latest]
        recipes = {record.recipe for record in self.records.values()} | {run.recipe for run in runs}
        lines = [*self._header(runs, recipes), *map(_line_of, self.records.values())]
        self._replace(list(self._known), "".join(lines).encode())
        self._own.clear()
        self._line_count = len(lines)

    def _header(self, runs: Iterable[Run], recipes: Iterable[str]) -> list[str]:
        lines: list[object] = [{"format": FORMAT}, *({"run": records.to_json(run)} for run in runs)]
        lines += [{"id": one, "recipe": records.to_json(self.recipes[one])} for one in recipes if one in self.recipes]
        return [json.dumps(line) + "\n" for line in lines]

    def _write(self, lines: Sequence[str], *, is_durable: bool) -> None:
        self._own[0].append(self._create("".join(lines).encode(), is_durable=is_durable))
        self._line_count += len(lines)
        for level in itertools.takewhile(lambda level: len(self._own[level]) >= MAX_FILES, itertools.count()):
            names = self._own.pop(level)
            try:
                merged = b"".join(self.storage.each(self.storage.read, self._paths(names)))
            except FileNotFoundError:  # another run has compacted them
                return
            self._own[level + 1].append(self._replace(names, merged))

    def _replace(self, names: Sequence[str], data: bytes) -> str:
        new = self._create(data, is_durable=True)
        self.storage.each(self.storage.remove, self._paths(names))
        self._known.difference_update(names)
        return new

    def _create(self, data: bytes, *, is_durable: bool) -> str:
        name = f"{self._writer}-{next(self._numbers):06}{ENDING}"
        self.storage.create(os.path.join(self.folder, name), data, is_durable=is_durable)
        self._known.add(name)
        return name


def _line_of(record: Record) -> str:
    fields = zip(Record._fields, record, DEFAULTS, strict=True)
    return json.dumps({key: value for key, value, default in fields if value != default}) + "\n"


def _record_of(line: dict[str, Any]) -> Record:
    """`records.from_json` would take ten times as long, and there may be a million."""
    for key in line.keys() & CONVERSIONS.keys():
        line[key] = CONVERSIONS[key](line[key])
    return Record(**line)
