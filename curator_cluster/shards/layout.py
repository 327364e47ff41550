"""The folders of one call: its output, its side folders and its state.

A published file is named by its path relative to the output, in which a side folder begins with `..`. So one table of
names covers all of them, and a project can move.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from curator_cluster.shards import storage
from curator_cluster.shards.worker.content import OWN_FOLDER

RECORDS, RUNS, WITHDRAWN = "records", "runs", "withdrawn"  # under the state folder
POINTER = "side-of-"  # begins the name of a file in a side folder, which holds the way to the state


@dataclass(frozen=True)
class Layout:
    """All three are real paths, with no link in them."""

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
        return os.path.relpath(path, self.output)

    def path_of(self, name: str) -> str:
        path = f"{self.output}/{name}"
        return os.path.normpath(path) if name.startswith("..") else path

    def in_state(self, *names: str) -> str:
        return os.path.join(self.state, *names)

    def work_folders(self, run: str) -> list[str]:
        """Where a run's shards write. Each lies in its destination, so that a rename can publish from there."""
        return [os.path.join(folder, OWN_FOLDER, f"work-{run}") for folder in self.destinations]

    def make(self) -> None:
        """Make the folders, and leave in each destination the way to the state."""
        for folder in (*self.destinations, self.in_state(RECORDS), self.in_state(RUNS)):
            storage.make_folder(folder)
        if self.state != default_state(self.output):  # the user wants no file of ours among the data
            for folder in self.destinations:
                storage.set_label(folder, os.path.relpath(self.state, folder))
            return
        for folder in self.sides.values():
            way = os.fsencode(os.path.relpath(self.state, folder))
            storage.make_folder(default_state(folder))
            storage.create(os.path.join(folder, OWN_FOLDER, POINTER + hashlib.sha256(way).hexdigest()[:8]), way)


def default_state(output: str) -> str:
    return os.path.join(output, OWN_FOLDER)


def states_of(folder: str) -> list[str]:
    """The state folders of the calls that have written to this real folder, as their output or on the side."""
    own = default_state(folder)
    names = storage.names_in(own) if storage.is_readable(own) else []
    ways = [os.fsdecode(storage.read(os.path.join(own, name))) for name in sorted(names) if name.startswith(POINTER)]
    ways += filter(None, [storage.label_of(folder)])
    states = [own, *(os.path.normpath(os.path.join(folder, way)) for way in ways)]
    return [state for state in dict.fromkeys(states) if storage.is_folder(os.path.join(state, RECORDS))]


def is_inside(path: str, folder: str) -> bool:
    """Whether it is that folder, or lies somewhere under it."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def parents_of(path: str) -> list[str]:
    """The parents of an absolute or a relative path, the nearest first."""
    parents = []
    while path := path.rpartition(os.sep)[0]:
        parents.append(path)
    return parents
