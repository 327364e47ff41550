"""Looks into the folders for what the plan needs to know: are the outputs whole, and where are the earlier inputs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from curator_cluster.shards.layout import Layout
from curator_cluster.shards.listing import Listing, renamed
from curator_cluster.shards.plan import Shard, Whereabouts
from curator_cluster.shards.record import Record, Status
from curator_cluster.shards.state import State
from curator_cluster.shards.storage import Sizes
from curator_cluster.shards.worker.locations import is_url, parents_of


def is_intact(found: Sizes | None, recorded: Sizes) -> bool:
    """A file that someone has added to a folder does not damage it."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        return recorded.items() <= found.items()
    return found == recorded


def is_damaged(record: Record, layout: Layout) -> bool:
    try:
        return not all(
            is_intact(layout.storage.sizes(layout.path_of(name)), sizes) for name, sizes in record.files.items()
        )
    except NotADirectoryError:
        return True


def has_any_file(record: Record, layout: Layout) -> bool:
    return any(layout.storage.exists(layout.path_of(name)) for name in record.files)


def whereabouts(listing: Listing, state: State, was_withdrawn: Callable[[str], bool]) -> dict[str, Whereabouts]:
    """For each record whose input is not that of the shard with its name. Each folder is listed once."""
    layout = listing.layout
    names_in = functools.cache(lambda folder: set(layout.storage.names_in(folder)))

    @functools.cache
    def output_names(subfolder: str) -> set[str]:
        folders = (os.path.join(root, subfolder) for root in listing.roots)
        return {renamed(name, listing.suffix) for folder in folders for name in names_in(folder)}

    @functools.cache
    def listed() -> tuple[set[str], set[str]]:
        """The inputs, and the folders above them."""
        paths = {shard.path for shard in listing.shards.values()}
        return paths, {above for folder in set(map(os.path.dirname, paths)) for above in (folder, *parents_of(folder))}

    def is_in_store(url: str) -> bool:
        try:
            return layout.storage.exists(url)
        except OSError as error:
            if not layout.storage.access.is_beyond_reach(error):
                raise
            return True

    def of(record: Record, shard: Shard | None) -> Whereabouts:
        if not record.source:  # of release 0.2.0, so we can only look for an input that would have this name
            subfolder, base = os.path.split(record.name)
            return Whereabouts.PRESENT if base in output_names(subfolder) else Whereabouts.GONE
        folder, base = os.path.split(path := layout.path_of(record.source))
        if not (is_in_store(path) if is_url(path) else base in names_in(folder)):
            return Whereabouts.WITHDRAWN if was_withdrawn(path) else Whereabouts.GONE
        inputs, folders = listed()
        if path in folders or not inputs.isdisjoint(parents_of(path)):
            return Whereabouts.REGROUPED
        return (
            Whereabouts.LISTED if shard and layout.storage.real_path(path) == shard.real_path else Whereabouts.PRESENT
        )

    found, records = {}, []
    for name, record in state.records.items():
        shard = listing.shards.get(name)
        if record.status is not Status.GONE and not (shard and record.source in ("", shard.source)):
            records.append((record, shard))
    layout.storage.look_up(layout.path_of(record.source) for record, _ in records if record.source)
    for record, shard in records:
        found[record.name] = of(record, shard)
        if (shard or found[record.name] is Whereabouts.GONE) and not has_any_file(record, layout):
            found[record.name] = Whereabouts.NO_OUTPUT
    return found
