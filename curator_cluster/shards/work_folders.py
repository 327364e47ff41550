"""Looks after the work folders in stores: tries them before any work, and clears what ended runs have left there."""

from __future__ import annotations

import contextlib
import re

from curator_cluster.shards.claims import Claim
from curator_cluster.shards.layout import WITHDRAWN, Layout, default_state
from curator_cluster.shards.record import Status
from curator_cluster.shards.state import State
from curator_cluster.shards.worker.content import OWN_FOLDER
from curator_cluster.shards.worker.locations import is_url, parents_of

OF_A_RUN = re.compile(rf"/(?:{re.escape(OWN_FOLDER)}/work-|{WITHDRAWN}/)([0-9a-f]+)/")


def check(layout: Layout, run: str) -> None:
    """To publish is to write, copy and delete, and a store may allow only some of those."""
    storage = layout.storage

    def try_out(work: str) -> None:
        storage.create(f"{work}/probe", b"")
        storage.move(f"{work}/probe", f"{work}/moved", 0)

    storage.each(try_out, filter(is_url, layout.work_folders(run)))


def clear(layout: Layout, state: State, claim: Claim) -> None:
    """A worker may finish an upload after its run has ended, and a kill leaves uploads in parts open.

    Another output may share a side folder, and another program a bucket. So only what our state knows is touched.
    """
    storage, destinations = layout.storage, list(filter(is_url, layout.destinations))
    if not (destinations or is_url(layout.state)):
        return
    known = set(state.runs)  # each of these had made its claim before the look below
    ended = known - claim.live_runs()
    records = (
        record for name, record in state.records.items() if record.status is Status.TO_DO and name in claim.names
    )
    unfinished = {layout.path_of(name) for record in records for name in record.files}

    def is_ours(url: str) -> bool:
        return not ended.isdisjoint(OF_A_RUN.findall(url)) or not unfinished.isdisjoint([url, *parents_of(url)])

    def clear_one(destination: str) -> None:
        with contextlib.suppress(OSError):
            for name in storage.names_in(own := default_state(destination)):
                if name.removeprefix("work-") in ended:
                    storage.remove_folder(f"{own}/{name}")

    storage.each(clear_one, destinations)
    storage.abort_uploads([*destinations, *[layout.state] * (layout.state != default_state(layout.output))], is_ours)
