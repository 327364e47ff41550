"""Downloads an input, which is one object or a folder of them, to a local copy with the same names."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
import urllib.parse
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from curator_cluster.shards.worker import stamps, store_errors
from curator_cluster.shards.worker.content import Stamp, digest_of
from curator_cluster.shards.worker.libraries import WEB
from curator_cluster.shards.worker.store import Store

Item = TypeVar("Item")
Result = TypeVar("Result")

AT_ONCE = 8  # files of one shard


def at_once(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    most: int = AT_ONCE,
    on_interrupt: Callable[[], None] = lambda: None,
) -> list[Result]:
    """After an error, the calls that have begun end first, and no other begins."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(most) as threads:
        try:
            return list(threads.map(function, items))
        except KeyboardInterrupt:
            on_interrupt()
            raise


def local_name(url: str) -> str:
    """The bucket or host and the whole key, since a function may go by the name of an input's folder."""
    scheme, _, rest = url.partition("://")
    parts = [urllib.parse.unquote(part) for part in rest.split("/") if part] if scheme in WEB else rest.split("/")
    if any(part in ("", ".", "..") or "/" in part or "\0" in part for part in parts):
        raise OSError(errno.EINVAL, "no file can have this name, as with //, /./ or /../ in it: rename it", url)
    return "/".join(parts)


def download(store: Store, url: str, folder: str, *, is_folder: bool) -> str:
    """Returns the path of the copy."""
    urls = [f"{url}/{name}" for name in stamps.data_in(store.find(url))] if is_folder else [url]
    if not urls:
        raise store_errors.missing(url)
    at_once(lambda one: store.download(one, os.path.join(folder, local_name(one))), urls)
    return os.path.join(folder, local_name(url))


def stamp_now(store: Store, url: str) -> Stamp:
    if found := store.describe(url):
        return stamps.of_found(found)
    raise store_errors.missing(url)


def identify(
    store: Store, url: str, listed: Stamp, scratch: str | None, *, is_folder: bool
) -> tuple[Stamp, str] | None:
    """Like `content.identify`."""
    folder = tempfile.mkdtemp(prefix="curator-compare-", dir=scratch)
    try:
        with contextlib.suppress(FileNotFoundError):
            digest = digest_of(download(store, url, folder, is_folder=is_folder))
            return (listed, digest) if stamp_now(store, url)[:2] == listed[:2] else None
        return None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
