"""The folders of one call: its output, its side folders and its state.

A published file is named by its path relative to the output, in which a side folder begins with `..`. So one table of
names covers all of them, and a project can move. Where no relative path leads, as to another bucket, the name is the
file's whole location.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from curator_cluster.shards.storage import Storage, disk
from curator_cluster.shards.worker.content import OWN_FOLDER
from curator_cluster.shards.worker.locations import is_url, relative, resolve

RECORDS, RUNS, WITHDRAWN = "records", "runs", "withdrawn"  # under the state folder
POINTER = "side-of-"  # begins the name of a file in a side folder, which holds the way to the state


@dataclass(frozen=True)
class Layout:
    """The folders are URLs, or real paths with no link in them."""

    storage: Storage
    output: str
    state: str
    sides: Mapping[str, str] = field(default_factory=dict)  # by the function's keyword

    @property
    def destinations(self) -> list[str]:
        return [self.output, *self.sides.values()]

    @property
    def prefixes(self) -> list[str]:
        """What the names in each destination begin with."""
        return ["", *(self.name_of(folder) + os.sep for folder in self.sides.values())]

    def name_of(self, path: str) -> str:
        return relative(path, self.output)

    def path_of(self, name: str) -> str:
        return resolve(self.output, name) if name.startswith(("..", "/")) or is_url(name) else f"{self.output}/{name}"

    def in_state(self, *names: str) -> str:
        return os.path.join(self.state, *names)

    def work_folders(self, run: str) -> list[str]:
        """Where a run's shards write. Each lies in its destination, so that a move can publish from there."""
        return [os.path.join(folder, OWN_FOLDER, f"work-{run}") for folder in self.destinations]

    def make(self) -> None:
        """Make the folders, and leave in each destination the way to the state."""
        for folder in (*self.destinations, self.in_state(RECORDS), self.in_state(RUNS)):
            self.storage.make_folder(folder)
        if self.state != default_state(self.output):  # the user wants no file of ours among the data
            for folder in itertools.filterfalse(is_url, self.destinations):
                disk.set_label(folder, relative(self.state, folder))
            return
        for folder in self.sides.values():
            way = os.fsencode(relative(self.state, folder))
            self.storage.make_folder(default_state(folder))
            self.storage.create(os.path.join(folder, OWN_FOLDER, POINTER + hashlib.sha256(way).hexdigest()[:8]), way)


def default_state(output: str) -> str:
    return os.path.join(output, OWN_FOLDER)


def states_of(storage: Storage, folder: str) -> list[str]:
    """The readable state folders of the calls that have written to this real folder, as their output or on the side."""
    own = default_state(folder)
    has_own = storage.is_readable_folder(own)
    pointers = [name for name, _, _ in storage.entries(own) if name.startswith(POINTER)] if has_own else []
    ways = [os.fsdecode(storage.read(os.path.join(own, name))) for name in pointers]
    ways += filter(None, [] if is_url(folder) else [disk.label_of(folder)])
    states = dict.fromkeys([*[own] * has_own, *(resolve(folder, way) for way in ways)])
    return [state for state in states if storage.is_readable_folder(os.path.join(state, RECORDS))]
