"""Tells the workers' transfer processes which stores a call uses, and which objects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import cloudpickle

from curator_cluster.errors import BadInput
from curator_cluster.shards.dispatch.cluster import pickled
from curator_cluster.shards.layout import Layout
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.storage.access import Access
from curator_cluster.shards.worker.libraries import WEB
from curator_cluster.shards.worker.locations import is_url, root_of
from curator_cluster.shards.worker.transfer_server import serve
from curator_cluster.shards.worker.transfers import Remote, Setup, Stores


def setup_of(run: str, layout: Layout, shards: Iterable[Shard], *, is_writing: bool) -> Setup | None:
    """None if the workers need no store."""
    access, urls = layout.storage.access, defaultdict(list)
    for shard in shards if layout.storage.has_urls else ():
        urls[root_of(shard.path)].append(shard.path)
    work_folders = list(filter(is_url, layout.work_folders(run))) if is_writing else []
    if not (roots := {*urls, *map(root_of, work_folders)} - {""}):
        return None
    buckets = [some for root, some in urls.items() if root and not root.startswith(WEB)]
    stores = Stores(
        options={root: access.options_for(root) for root in roots},
        hidden=list(access.secrets.values()),
        work_folders=work_folders,
        witnesses=[[some[0], some[len(some) // 2], some[-1]] for some in buckets],
    )
    try:
        cloudpickle.dumps(stores)
    except Exception as error:
        why = type(error).__name__
        raise BadInput(f"storage_options cannot be sent to the workers ({why}): use plain values.") from None
    return Setup(run=run, server=pickled(serve), stores=stores)


def remotes_of(shards: Iterable[Shard], access: Access) -> dict[str, Remote]:
    return {
        url: Remote(url=url, address=access.addresses.get(url, url), stamp=shard.stamp, is_folder=shard.is_folder)
        for shard in shards
        if is_url(url := shard.path)
    }
