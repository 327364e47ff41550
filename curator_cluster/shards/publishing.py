"""Moves what a shard has written from its private folders to its destinations, and withdraws what is out of date.

The state names a file before the file appears, and calls a shard done only when all its files are there. So whenever a
run is killed, each file is known as ours, and none is taken for current.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from curator_cluster.errors import BadInput
from curator_cluster.shards import survey
from curator_cluster.shards.collisions import Names
from curator_cluster.shards.layout import WITHDRAWN, Layout
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.record import Record, Run, Stamp, Status
from curator_cluster.shards.state import State
from curator_cluster.shards.storage import ABSENT
from curator_cluster.shards.worker.batch import Written
from curator_cluster.shards.worker.locations import is_url

ENDING = ".withdrawn"  # which no reader of data takes


class Delivery(NamedTuple):
    old: Record
    new: Record
    places: dict[str, str]  # where each of the new files is now
    digests: dict[str, str]  # of those that lie in a store


class Publisher:
    def __init__(self, layout: Layout, state: State, names: Names, run: Run) -> None:
        self.layout, self.state, self.names, self.run = layout, state, names, run
        self.storage = layout.storage
        self._prefixes, self._work_folders = layout.prefixes, layout.work_folders(run.id)

    def publish(self, finished: Sequence[tuple[Shard, Written]]) -> None:
        """If one shard may not have a name, it raises once the others are published."""
        proposed = [(shard, self._delivery(shard, written)) for shard, written in finished]
        self._look_afresh(name for _, (old, new, _, _) in proposed for name in {*old.files, *new.files})
        deliveries, refusal = [], None
        for shard, delivery in proposed:
            try:
                self.names.take(shard, delivery.new.files)
                deliveries.append(delivery)
            except BadInput as error:
                refusal = refusal or error
        intents = [self._unsure(old)._replace(files={**old.files, **new.files}) for old, new, _, _ in deliveries]
        # After a power cut, a new file must not stand under its old record.
        self.state.add(intents, is_durable=any(delivery.old.files for delivery in deliveries))
        published: list[Record] = []
        try:
            self.storage.each(lambda delivery: published.append(self._deliver(delivery)), deliveries)
        finally:
            self.state.add(published)
        for _, written in finished:
            for work in itertools.filterfalse(is_url, self._work_folders):
                self.storage.remove_folder(os.path.join(work, written["folder"]))
        if refusal:
            raise refusal

    def _look_afresh(self, names: Iterable[str]) -> None:
        """A store's listing is from the start of the run, which may be hours ago."""
        if self.storage.has_urls:
            self.storage.listings.forget()
            self.storage.listings.look_up_each(filter(is_url, map(self.layout.path_of, names)))

    def withdraw(self, changed: Sequence[Record]) -> None:
        """Withdraw the files of these shards, and then give them these records."""
        old = [self.state.records.get(record.name, record) for record in changed]
        self.state.add([self._unsure(record) for record in old if record.files])
        self._look_afresh(names := [name for record in old for name in record.files])
        self.storage.each(self._withdraw_file, names)
        self.state.add(changed)

    def _unsure(self, record: Record) -> Record:
        return record._replace(status=Status.TO_DO, run=self.run.id, recipe="", failure=None)

    def _delivery(self, shard: Shard, written: Written) -> Delivery:
        files, places = {}, {}
        for prefix, work, found in zip(self._prefixes, self._work_folders, written["files"], strict=True):
            for name, sizes in found.items():
                files[prefix + name], places[prefix + name] = sizes, f"{work}/{written['folder']}/{name}"
        old = self.state.records[shard.name]
        size, modified, changed = written["stamp"]
        new = Record(
            name=shard.name,
            run=self.run.id,
            source=shard.source,
            stamp=(size, modified, changed),
            digest=written["digest"],
            recipe=self.run.recipe,
            made_by=self.run.id,
            files=files,
            counters=written["counters"],
            seconds=written["seconds"],
            withdrawn=tuple(sorted({*old.withdrawn, *old.files} - files.keys())),
        )
        digests = {name: digest for name, place in places.items() if (digest := written["uploaded"].get(place))}
        return Delivery(old, new, places, digests)

    def _deliver(self, delivery: Delivery) -> Record:
        """The old target goes first and the new one comes last, so it never stands beside sidecars of another run."""
        old, new, places, digests = delivery
        for name in sorted(old.files, key=lambda name: name != old.name):
            self._make_way(name, old, new)
        moved: dict[str, Stamp | None] = {}
        try:
            for name in sorted(places, key=lambda name: name == new.name):
                moved[name] = self.storage.move(places[name], self.layout.path_of(name), new.files[name])
        except BaseException:  # all of a shard's files, or none
            for name in moved:
                remove = self.storage.remove_folder if isinstance(new.files[name], dict) else self.storage.remove
                remove(self.layout.path_of(name))
            raise
        return new._replace(uploaded={name: (stamp, digests[name]) for name, stamp in moved.items() if stamp})

    def _make_way(self, name: str, old: Record, new: Record) -> None:
        """A file is replaced only by its own successor, and only if it is as we wrote it. Any other is withdrawn."""
        path, before, after = self.layout.path_of(name), old.files[name], new.files.get(name)
        is_ours = old.is_whole and self.storage.exists(path) and survey.is_intact(self.storage.sizes(path), before)
        if is_ours and isinstance(before, int) and isinstance(after, int):
            if len(new.files) > 1:  # a single file is replaced in one step
                self.storage.remove(path)
            return
        place = self._withdraw_file(name)
        if place and is_ours and isinstance(before, dict) and isinstance(after, dict):
            for successor in before.keys() & after.keys():
                self.storage.remove(replaced := os.path.join(place, successor + ENDING))
                self.storage.remove_empty_parents(replaced, [self.layout.state])

    def _withdraw_file(self, name: str) -> str | None:
        """Returns its new place, unless it was not there."""
        path, place = self.layout.path_of(name), None
        target = self.layout.in_state(
            WITHDRAWN, self.run.id, *(part for part in name.split("/") if part not in ("..", ""))
        )
        try:
            place = self.storage.move_with_ending(path, target, ENDING)
        except ABSENT:
            if self.storage.has_file(path) if is_url(path) else self.storage.exists(path):  # something else is missing
                raise
        self.storage.remove_empty_parents(path, self.layout.destinations)
        return place
