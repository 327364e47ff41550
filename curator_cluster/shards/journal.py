"""What is done in an output folder: one file of JSON lines, in which the last line on a shard counts."""

from __future__ import annotations

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curator_cluster import files
from curator_cluster.shards import task
from curator_cluster.shards.listing import Shard
from curator_cluster.shards.task import Entry

JOURNAL = ".shards.journal"
RECEIPTS = ".shards.receipts-"


@dataclass
class Receipts:
    """What a worker has written of one batch."""

    batch: int | None = None
    has_nanny: bool = False
    started: int = 0  # how many shards have
    entries: list[Entry] = field(default_factory=list)  # of those that have ended
    seconds: float | None = None  # once it is complete

    @classmethod
    def read(cls, path: Path) -> Receipts:
        receipts = cls()
        for line in _read(path):
            if "name" in line:
                receipts.entries.append(line)
            elif "start" in line:
                receipts.started += 1
            elif "seconds" in line:
                receipts.seconds = line["seconds"]
            elif "batch" in line:
                receipts.batch, receipts.has_nanny = line["batch"], line["has_nanny"]
        return receipts


class Journal:
    """Only the run that holds the folder's lock may use it."""

    def __init__(self, output: Path, version: str | None) -> None:
        self.output, self.version = output, version

    def entry(self, shard: Shard) -> Entry:
        return {"name": shard.name, "size": shard.size, "changed": shard.changed, "version": self.version}

    def open(self, shards: Sequence[Shard]) -> tuple[dict[str, Entry], int]:
        """The entries that still hold for these shards, and how many no longer do because something has changed."""
        lines = _read(self.output / JOURNAL)
        entries: dict[str, Entry] = {line["name"]: line for line in lines if isinstance(line.get("name"), str)}
        left_behind = [self.output / name for name in files.names_in(self.output) if name.startswith(RECEIPTS)]
        for path in left_behind:  # by a run that was killed
            entries.update({entry["name"]: entry for entry in Receipts.read(path).entries if "counters" in entry})

        present, holding, changed = self.sweep(shards), {}, 0
        for shard in shards:
            if entry := entries.pop(shard.name, None):
                if not self.entry(shard).items() <= entry.items():
                    changed += 1
                elif "error" in entry or (shard.name in present and isinstance(entry.get("counters"), dict)):
                    holding[shard.name] = entry
        # The others must go before their outputs are replaced, or a kill could leave a new output under an old entry.
        files.publish(self.output / JOURNAL, _lines([*entries.values(), *holding.values()]).encode())
        for path in left_behind:
            files.remove(path)
        return holding, changed

    def add(self, entries: Sequence[Entry]) -> None:
        with (self.output / JOURNAL).open("a") as file:
            file.write(_lines(entries))

    def sweep(self, shards: Iterable[Shard]) -> set[str]:
        """Remove what is half written. Returns the outputs that are there; each folder is listed once."""
        present: set[str] = set()
        by_folder = defaultdict(list)
        for shard in shards:
            by_folder[os.path.dirname(shard.name)].append(shard.name)
        for folder, names in by_folder.items():
            listed = set(files.names_in(self.output / folder))
            present.update(name for name in names if os.path.basename(name) in listed)
            for name in listed:
                if name.startswith(task.PARTIAL):
                    task.discard(self.output / folder / name)
        return present


def _read(path: Path) -> Iterator[Any]:
    """A line that a kill has cut costs one shard again."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line.decode())
            except ValueError:
                continue
            if isinstance(entry, dict):
                yield entry


def _lines(entries: Iterable[Entry]) -> str:
    return "".join(json.dumps(entry) + "\n" for entry in entries)
