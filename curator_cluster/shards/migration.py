"""Reads the journal of release 0.2.0, format 1, into today's state. Its shards count as made by today's function.

That journal has one JSON line for each shard, of which the last counts: `name`, the input's `size`, its modification
time as `changed`, `version`, and either `counters` or an `error`. A killed run has also left files of receipts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from curator_cluster.shards.layout import Layout
from curator_cluster.shards.record import Failure, Recipe, Record, Run, Status
from curator_cluster.shards.state import State
from curator_cluster.shards.storage import Sizes

JOURNAL = ".shards.journal"
RECEIPTS = ".shards.receipts-"
LEFTOVER = re.compile(r"\.shards\.(receipts|lock)-.*|\.partial-[0-9a-f]{8}-\d+-.*", re.DOTALL)
KEPT_JOURNAL = "format-1.journal"


def has_journal(layout: Layout) -> bool:
    """Release 0.2.0 took no URL, but could write to a mounted bucket."""
    return layout.storage.exists(layout.path_of(JOURNAL))


def read_into(state: State, layout: Layout, today: Recipe) -> bool:
    """Returns whether there is such a journal. Nothing is written."""
    if not has_journal(layout):
        return False
    entries = {entry["name"]: entry for entry in _entries(layout, JOURNAL)}
    for name in layout.storage.names_in(layout.output):
        if name.startswith(RECEIPTS):
            entries.update({entry["name"]: entry for entry in _entries(layout, name) if "counters" in entry})
    recipes: dict[str | None, str] = {}
    for entry in entries.values():
        version = entry.get("version")
        if version not in recipes:
            recipe = dataclasses.replace(today, version=version, sides={})
            recipes[version] = recipe.id
            state.recipes[recipe.id] = recipe
        slurm_job, restart = entry.get("slurm_job", ""), entry.get("restart", 0)
        run = Run(f"0.2.0-{slurm_job}-{restart}", recipes[version], slurm_job=slurm_job, restart=restart)
        state.runs.setdefault(run.id, run)
        state.keep(_record_of(entry, run, layout))
    return True


def unrecorded(layout: Layout, names: Iterable[str]) -> Iterator[Record]:
    """0.2.0 dropped a shard's line before it did the shard again, so a file with no line may be its output."""
    for name in names:
        if isinstance(size := _sizes(layout, name), int):
            yield Record(name, status=Status.TO_DO, files={name: size})


def finish(state: State, layout: Layout) -> None:
    """Write all records in today's format, and take the old files out of the output."""
    state.compact()
    with contextlib.suppress(FileNotFoundError):  # another run was quicker
        layout.storage.move(layout.path_of(JOURNAL), layout.in_state(KEPT_JOURNAL), _sizes(layout, JOURNAL) or 0)
    for folder in {"", *map(os.path.dirname, state.records)}:
        for name in filter(LEFTOVER.fullmatch, layout.storage.names_in(layout.path_of(folder))):
            layout.storage.remove(leftover := layout.path_of(os.path.join(folder, name)))
            layout.storage.remove_folder(leftover)


def _entries(layout: Layout, name: str) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError):
        for line in layout.storage.lines(layout.path_of(name)):
            try:
                entry = json.loads(line.decode())
            except ValueError:  # a kill has cut it
                continue
            if isinstance(entry, dict) and isinstance(entry.get("name"), str):
                yield entry


def _record_of(entry: dict[str, Any], run: Run, layout: Layout) -> Record:
    name, sizes = entry["name"], _sizes(layout, entry["name"])
    stamp = (entry.get("size", -1), entry.get("changed", 0), 0)
    record = Record(
        name, run=run.id, stamp=stamp, recipe=run.recipe, made_by=run.id, files={} if sizes is None else {name: sizes}
    )
    if "error" in entry:
        failure = Failure(cause=entry["error"], tries=entry.get("tries", 1), traceback=entry.get("traceback", ""))
        return record._replace(status=Status.FAILED, failure=failure)
    if sizes is None or not isinstance(entry.get("counters"), dict):
        return record._replace(status=Status.DEFERRED, recipe="")
    return record._replace(counters=entry["counters"])


def _sizes(layout: Layout, name: str) -> Sizes | None:
    try:
        return layout.storage.sizes(layout.path_of(name))
    except NotADirectoryError:
        return None
