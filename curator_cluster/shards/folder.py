"""Reads a folder that `map_shards` wrote, for `curator-cluster shards` and for a call that takes it as input."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from curator_cluster.errors import BadInput
from curator_cluster.shards import migration, plan, survey
from curator_cluster.shards.layout import Layout, default_state, states_of
from curator_cluster.shards.plan import Identity, Shard
from curator_cluster.shards.recipes import OF_THE_RECIPE, Comparison
from curator_cluster.shards.record import Recipe, Record, Run, Status
from curator_cluster.shards.state import State
from curator_cluster.shards.storage import ABSENT, Storage
from curator_cluster.shards.worker.locations import is_inside, is_url, parents_of, relative, resolve
from curator_cluster.shards.worker.stamps import UNSURE

INPUT_WITHDRAWN = "the input was withdrawn"


class OutputFolder:
    def __init__(self, layout: Layout, state: State, others: OutputFolders) -> None:
        self.layout, self.state, self.others = layout, state, others
        self.storage = layout.storage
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
                return path != published and relative(path, published) not in inside
        return True

    def targets_of(self, record: Record) -> list[str]:
        return [self.layout.path_of(os.path.join(side, record.name)) for side in ("", *self.recipe.sides.values())]

    def look_ahead(self, records: Iterable[Record]) -> None:
        """Asks the stores for all that `why_outdated` will need."""
        names = (name for record in records for name in (record.source, *record.files) if name)
        self.storage.look_up(map(self.layout.path_of, names))

    def why_outdated(self, record: Record) -> str | None:
        """None if the call that wrote this folder last would skip the shard. An input that is gone is no reason."""
        is_same_input = True
        if record.source:
            path = self.layout.path_of(record.source)
            try:
                shard = Shard(record.name, path, path, record.source, self.storage.stamp_of(path))
                identity = self.others.identify(shard) if plan.needs_digest(shard, record) else None
                is_same_input = plan.has_same_input(shard, record, identity)
            except ABSENT:
                if self.others.was_withdrawn(path):
                    return INPUT_WITHDRAWN
            except OSError as error:  # a colleague's input, or one in a store that we cannot reach
                if not self.storage.access.is_beyond_reach(error):
                    raise
        is_damaged = survey.is_damaged(record, self.layout)
        reason = plan.reason_to_do(record, self.comparison, is_same_input=is_same_input, is_damaged=is_damaged)
        if reason in OF_THE_RECIPE:
            return f"{reason}: {self.comparison.change(record.recipe)}"
        return reason and str(reason)


class OutputFolders:
    """Finds the folders of other calls, and reads each state once."""

    def __init__(self, storage: Storage, own_state: str = "") -> None:
        self.storage, self._own_state = storage, own_state
        self._real_folder = functools.cache(self.storage.real_path)
        self._states_of = functools.cache(functools.partial(states_of, storage))
        self._opened: dict[str, OutputFolder] = {}

    def open(self, state_folder: str) -> OutputFolder:
        if state_folder not in self._opened:
            state = State(self.storage, state_folder)
            state.read()
            output = resolve(state_folder, state.latest.output if state.latest else "..")
            self._opened[state_folder] = OutputFolder(Layout(self.storage, output, state_folder), state, self)
        return self._opened[state_folder]

    def around(self, folders: Iterable[str]) -> list[OutputFolder]:
        """The outputs that are, or hold, one of these real folders."""
        places = {place for folder in folders for place in (folder, *parents_of(folder))}
        states = {state for some in self.storage.each(self._states_of, places) for state in some} - {self._own_state}
        return list(map(self.open, sorted(states)))

    def recorded_identity(self, shard: Shard) -> Identity | None:
        """The digest that the call before has taken of an object, if the object is still the one that it uploaded."""
        for folder in self.around([os.path.dirname(shard.path)]) if is_url(shard.path) else ():
            if record := folder.owner_of(shard.path):
                for name, (stamp, digest) in record.uploaded.items():
                    if folder.layout.path_of(name) == shard.path and tuple(stamp) == shard.stamp and stamp[2] != UNSURE:
                        return shard.stamp, digest
        return None

    def identify(self, shard: Shard) -> Identity | None:
        """Reads the input in this process, if it must."""
        return self.recorded_identity(shard) or self.storage.identify(shard.path)

    def was_withdrawn(self, path: str) -> bool:
        folder, name = os.path.split(path)
        real = self._real_folder(folder)
        return any(one.has_withdrawn(os.path.join(real, name)) for one in self.around([real]))

    def named(self, given: str) -> OutputFolder:
        """The output that a path names: itself, or one of its side folders or its state folder."""
        real = self.storage.real_path(given)
        if migration.has_journal(layout := Layout(self.storage, real, default_state(real))):
            state = State(self.storage, layout.state)
            migration.read_into(state, layout, Recipe())
            state.read()
            return OutputFolder(layout, state, self)
        found = [self.open(state) for state in self._states_of(real) or [real]]
        if folder := next((folder for folder in found if folder.state.runs), None):
            return folder
        if not self.storage.is_folder(given):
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
        folder.look_ahead(folder.state.records.values())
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
