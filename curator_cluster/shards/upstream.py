"""Refuses inputs that another `map_shards` wrote, if they are outdated or if that call has not finished."""

from __future__ import annotations

from collections.abc import Iterable

from curator_cluster import text
from curator_cluster.errors import BadInput
from curator_cluster.shards import survey
from curator_cluster.shards.folder import OutputFolder
from curator_cluster.shards.listing import Listing
from curator_cluster.shards.recipes import Reason
from curator_cluster.shards.record import Record, Status
from curator_cluster.shards.worker.locations import is_url, parents_of


def check(folder: OutputFolder, listing: Listing) -> list[str]:
    """Returns what the user should know about the shards that these inputs lack."""
    inputs = {shard.real_path for shard in listing.shards.values()}
    taken = {record.name: record for path in inputs if (record := folder.owner_of(path))}
    runs = {record.run for record in taken.values()}

    def is_among_inputs(record: Record) -> bool:
        targets = folder.targets_of(record)
        return any(listing.would_find(target) or not inputs.isdisjoint(parents_of(target)) for target in targets)

    # A list may name the outputs of one element of an array, while the other elements still run.
    others = [record for name, record in folder.state.records.items() if name not in taken]
    others = [one for one in others if (one.run in runs and one.status is not Status.DONE) or is_among_inputs(one)]
    records, output = [*taken.values(), *others], folder.layout.output
    if unfinished := [record for record in records if record.status is Status.TO_DO]:
        raise BadInput(
            f"map_shards has not finished {output}: it has {_some(unfinished)} still to do. Let that call finish, or "
            "run it again. To go on without those shards, run it with limit=0."
        )
    folder.look_ahead(records)
    deleted = {one.name: one for one in others if one.files and not survey.has_any_file(one, folder.layout)}
    _refuse_if_published_meanwhile(folder, deleted.values())
    for record in records:
        has_output = (record.is_whole or record.files) and record.name not in deleted
        if has_output and (reason := folder.why_outdated(record)):
            is_function = folder.comparison.reason(record.recipe) is Reason.FUNCTION
            accept = f', or with accept="{folder.comparison.accept_code([record.recipe])}"' if is_function else ""
            raise BadInput(
                f"{output} holds outdated outputs, such as {text.short(record.name, 300)} ({reason}): run the call "
                f"that writes it again, on all its inputs{accept}. For inputs that are gone, pass it "
                f'orphans="remove". `curator-cluster shards {output}` lists those outputs.'
            )
    lacks = {Status.FAILED: "that map_shards has set aside", Status.DEFERRED: "that `limit` has left to do"}
    lacking = {why: [record for record in records if record.status is status] for status, why in lacks.items()}
    lacking["whose output was deleted"] = list(deleted.values())
    return [f"{output} lacks {_some(some, f' {why}')}" for why, some in lacking.items() if some]


def _refuse_if_published_meanwhile(folder: OutputFolder, absent: Iterable[Record]) -> None:
    """A bucket's listing may take minutes, in which the call before may have finished."""
    urls = [url for record in absent for name in record.files if is_url(url := folder.layout.path_of(name))]
    if any(folder.storage.each(folder.storage.has_file, urls)):
        raise BadInput(f"map_shards wrote to {folder.layout.output} while it was listed: run this call again.")


def _some(records: list[Record], which: str = "") -> str:
    names = text.some((text.short(record.name, 100) for record in records), 3)
    return f"{text.count(len(records), 'shard')}{which} ({names})"


def has_emptied(folders: Iterable[OutputFolder], listing: Listing) -> bool:
    """Whether there are no inputs because the call before has published none, or has withdrawn them all."""
    records = [(folder, record) for folder in folders for record in folder.state.records.values()]
    seen = [record for folder, record in records if any(map(listing.would_find, folder.targets_of(record)))]
    return bool(seen) and not any(record.files for record in seen)
