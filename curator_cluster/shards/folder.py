"""Reads a folder that `map_shards` wrote, for `curator-cluster shards` and for a call that takes it as input."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from curator_cluster.errors import BadInput
from curator_cluster.shards import migration, plan, storage, survey
from curator_cluster.shards.layout import RECORDS, Layout, default_state, is_inside, parents_of, states_of
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.recipes import OF_THE_RECIPE, Comparison
from curator_cluster.shards.record import Recipe, Record, Run, Status
from curator_cluster.shards.state import State

INPUT_WITHDRAWN = "the input was withdrawn"


class OutputFolder:
    def __init__(self, layout: Layout, state: State, others: OutputFolders) -> None:
        self.layout, self.state, self.others = layout, state, others
        self.latest = state.latest or Run("", "")
        self.recipe = state.recipes.get(self.latest.recipe, Recipe())
        self.comparison = Comparison(self.recipe, state.recipes, state.runs.values(), self.latest.accepts_any)

    @functools.cached_property
    def _owners(self) -> dict[str, Record]:
        """The shards, by the path of each file that a shard has, or has had."""
        records = self.state.records.values()
        owners = {self.layout.path_of(name): record for record in records for name in record.withdrawn}
        return owners | {self.layout.path_of(name): record for record in records for name in record.files}

    def owner_of(self, path: str) -> Record | None:
        """The shard whose output is, or holds, this real path."""
        return self._owners.get(path) or next(filter(None, map(self._owners.get, parents_of(path))), None)

    def has_withdrawn(self, path: str) -> bool:
        if not (record := self.owner_of(path)):
            return False
        for name, sizes in record.files.items():
            if is_inside(path, published := self.layout.path_of(name)):
                inside = sizes if isinstance(sizes, dict) else {}
                return path != published and os.path.relpath(path, published) not in inside
        return True

    def targets_of(self, record: Record) -> list[str]:
        return [self.layout.path_of(os.path.join(side, record.name)) for side in ("", *self.recipe.sides.values())]

    def why_outdated(self, record: Record) -> str | None:
        """None if the call that wrote this folder last would skip the shard. An input that is gone is no reason."""
        is_same_input = True
        if record.source:
            path = self.layout.path_of(record.source)
            try:
                shard = Shard(record.name, path, path, record.source, storage.stamp_of(path))
                identity = storage.identify([path])[0] if plan.needs_digest(shard, record) else None
                is_same_input = plan.has_same_input(shard, record, identity)
            except storage.ABSENT:
                if self.others.was_withdrawn(path):
                    return INPUT_WITHDRAWN
            except PermissionError:  # a colleague's input
                pass
        is_damaged = survey.is_damaged(record, self.layout)
        reason = plan.reason_to_do(record, self.comparison, is_same_input=is_same_input, is_damaged=is_damaged)
        if reason in OF_THE_RECIPE:
            return f"{reason}: {self.comparison.change(record.recipe)}"
        return reason and str(reason)


class OutputFolders:
    """Finds the folders of other calls, and reads each state once."""

    def __init__(self, own_state: str = "") -> None:
        self._own_state = own_state
        self._real_folder = functools.cache(storage.real_path)
        self._states_of = functools.cache(states_of)
        self._opened: dict[str, OutputFolder] = {}

    def open(self, state_folder: str) -> OutputFolder:
        if state_folder not in self._opened:
            state = State(state_folder)
            state.read()
            output = os.path.normpath(os.path.join(state_folder, state.latest.output if state.latest else ".."))
            self._opened[state_folder] = OutputFolder(Layout(output, state_folder), state, self)
        return self._opened[state_folder]

    def around(self, folders: Iterable[str]) -> list[OutputFolder]:
        """The outputs that are, or hold, one of these real folders."""
        places = {place for folder in folders for place in (folder, *parents_of(folder))}
        states = {state for place in places for state in self._states_of(place)} - {self._own_state}
        return [self.open(state) for state in sorted(states) if storage.is_readable(os.path.join(state, RECORDS))]

    def was_withdrawn(self, path: str) -> bool:
        folder, name = os.path.split(path)
        real = self._real_folder(folder)
        return any(one.has_withdrawn(os.path.join(real, name)) for one in self.around([real]))

    def named(self, given: str) -> OutputFolder:
        """The output that a path names: itself, or one of its side folders or its state folder."""
        real = storage.real_path(given)
        if storage.exists(os.path.join(real, migration.JOURNAL)):
            layout = Layout(real, default_state(real))
            state = State(layout.state)
            migration.read_into(state, layout, Recipe())
            state.read()
            return OutputFolder(layout, state, self)
        found = [self.open(state) for state in states_of(real) or [real]]
        if folder := next((folder for folder in found if folder.state.runs), None):
            return folder
        if not storage.is_folder(given):
            raise BadInput(f"{given} is not a folder: name the output of map_shards.")
        raise BadInput(f"map_shards has not written to {given}: name its output, or the folder that it got as `state`.")


@dataclass
class Summary:
    done: list[Record] = field(default_factory=list)
    failed: list[Record] = field(default_factory=list)
    outdated: list[tuple[Record, str]] = field(default_factory=list)  # each with the reason
    unfinished: list[Record] = field(default_factory=list)  # these two have no output yet
    deferred: list[Record] = field(default_factory=list)

    @classmethod
    def of(cls, folder: OutputFolder) -> Summary:
        summary = cls()
        without_output = {Status.TO_DO: summary.unfinished, Status.DEFERRED: summary.deferred}
        for _, record in sorted(folder.state.records.items()):
            if record.status is Status.FAILED:
                summary.failed.append(record)
            elif not (record.is_whole or record.files):
                without_output.get(record.status, []).append(record)
            elif reason := folder.why_outdated(record):
                summary.outdated.append((record, reason))
            else:
                summary.done.append(record)
        return summary
