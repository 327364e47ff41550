"""Refuses any output that would replace or hold an input, another shard's output, or a file that we did not write."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from typing import NoReturn

from curator_cluster.errors import BadInput
from curator_cluster.shards.listing import Listing
from curator_cluster.shards.plan import Plan, Shard
from curator_cluster.shards.record import Record
from curator_cluster.shards.worker.content import OWN_FOLDER
from curator_cluster.shards.worker.locations import is_inside, parents_of


class Paths:
    """Real paths, each with an owner. It finds the one that a path equals, lies in or holds."""

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}
        self._owners_below: dict[str, str] = {}  # for each folder, the first owner of something in it

    def add(self, path: str, owner: str) -> None:
        self._owners[path] = owner
        while (path := path.rpartition(os.sep)[0]) and path not in self._owners_below:
            self._owners_below[path] = owner

    def owner_of(self, path: str) -> str | None:
        return self._owners.get(path)

    def overlap(self, path: str, *, except_of: str = "") -> str | None:
        owners = (self._owners.get(path), self._owners_below.get(path), *map(self._owners.get, parents_of(path)))
        return next((owner for owner in owners if owner and owner != except_of), None)


class Names:
    """Knows who has each name in the destinations. The plan's names are checked first, and sidecars as they come."""

    def __init__(self, listing: Listing, records: Mapping[str, Record]) -> None:
        self.listing, self.layout, self.records = listing, listing.layout, records
        self._real_folder = functools.cache(self.layout.storage.real_path)
        self._inputs, self._outputs = Paths(), Paths()
        self._withdrawn: set[str] = set()  # the files that go before any shard starts

    def check(self, plan: Plan) -> None:
        if not (plan.to_do or plan.withdrawn):
            return
        for shard in self.listing.shards.values():
            self._inputs.add(shard.real_path, shard.path)
        for record in plan.withdrawn:
            self._check_own_folders(record)
            self._withdrawn.update(record.files)
        for record in self.records.values():
            for name in record.files:
                if source := self._inputs.overlap(path := self._real(name)):
                    self._refuse_input(name, source)
                if name not in self._withdrawn:
                    self._outputs.add(path, record.name)
        prefixes = self.layout.prefixes
        for shard, _ in plan.to_do:
            if shard.name in self.records:
                self._check_own_folders(self.records[shard.name])
            self.take(shard, [prefix + shard.name for prefix in prefixes])

    def take(self, shard: Shard, names: Iterable[str]) -> None:
        """Raises unless the shard may publish under these names."""
        record = self.records.get(shard.name)
        own = record.files if record else {}
        for name in names:
            path = self._real(name)
            if self._outputs.owner_of(path) != shard.name:
                self._check_place(shard, name, path)
            if name not in own and name not in self._withdrawn:
                self._check_vacant(shard, name, own)
            self._outputs.add(path, shard.name)

    def _check_place(self, shard: Shard, name: str, path: str) -> None:
        if source := self._inputs.overlap(path):
            self._refuse_input(name, source)
        if self.listing.would_find(path):
            raise BadInput(
                f"the output {path} lies inside the inputs, so the next run would take it for input: "
                "choose a folder beside them."
            )
        if is_inside(path, self.layout.state) or OWN_FOLDER in name.split(os.sep):
            raise BadInput(
                f"the output {path} of {shard.path} would lie among map_shards' own files: rename that input."
            )
        if other := self._outputs.overlap(path, except_of=shard.name):
            source = self.listing.shards[other].path if other in self.listing.shards else f"the input of {other}"
            raise BadInput(
                f"the output {self.layout.path_of(name)} of {shard.path} would replace, hold or lie in an output of "
                f"{source}: rename one input, choose another suffix, or name what the function writes after its target."
            )

    def _check_vacant(self, shard: Shard, name: str, own: Iterable[str]) -> None:
        path = self.layout.path_of(name)
        try:
            found = self.layout.storage.sizes(path)
            inside = [f"{name}/{file}" for file in found] if isinstance(found, dict) else []
            if found is None or (inside and all(file in own or file in self._withdrawn for file in inside)):
                return
        except NotADirectoryError:
            if any(parent in own or parent in self._withdrawn for parent in parents_of(name)):
                return
            path = next(filter(self.layout.storage.exists, parents_of(path)))
        raise BadInput(
            f"map_shards did not write {path}, and the output of {shard.path} would replace it: move it away, or "
            "choose another output."
        )

    def _check_own_folders(self, record: Record) -> None:
        """Checks the folders of a record, which are about to be replaced or withdrawn."""
        for name, recorded in record.files.items():
            path = self.layout.path_of(name)
            found = self.layout.storage.sizes(path) if record.is_whole and self.layout.storage.is_folder(path) else None
            ours = recorded if isinstance(recorded, dict) else {}
            if isinstance(found, dict) and (foreign := sorted(found.keys() - ours.keys())):
                raise BadInput(
                    f"map_shards did not write {path}/{foreign[0]}, and the output that holds it is out of date: "
                    "move that file away."
                )

    def _refuse_input(self, name: str, source: str) -> NoReturn:
        raise BadInput(
            f"the output {self.layout.path_of(name)} would replace the input {source}, hold it or lie in it: "
            "choose another output folder."
        )

    def _real(self, name: str) -> str:
        folder, _, base = self.layout.path_of(name).rpartition(os.sep)
        return f"{self._real_folder(folder)}/{base}"
