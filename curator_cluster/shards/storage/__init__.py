"""Every call that the user's script makes to the storage of inputs, outputs and state.

disk.py      for paths
access.py    for URLs: which store, with which options. worker/store.py makes the requests
listings.py  what the stores' listings have said
"""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from curator_cluster.errors import BadInput, Problem
from curator_cluster.shards.storage import disk
from curator_cluster.shards.storage.access import READ_ONLY, Access
from curator_cluster.shards.storage.disk import ABSENT as ABSENT
from curator_cluster.shards.storage.disk import Entry as Entry
from curator_cluster.shards.storage.disk import Sizes as Sizes
from curator_cluster.shards.storage.listings import Listings
from curator_cluster.shards.worker import content, copies, stamps, store_errors
from curator_cluster.shards.worker.content import Stamp
from curator_cluster.shards.worker.copies import Item, Result
from curator_cluster.shards.worker.locations import is_url, root_of


def problem_of(error: OSError) -> Problem | None:
    """For the error of a store, which has its own words for the cause and the fix."""
    if not is_url(str(error.filename)):
        return None
    return (Problem if isinstance(error, ConnectionError) else BadInput)(f"{error.filename}: {error.strerror}.")


class Storage:
    """The storage of one call."""

    def __init__(self, options: object = None) -> None:
        self.access = Access(options)
        self.listings = Listings(self.access)

    @property
    def has_urls(self) -> bool:
        return bool(self.access.roots)

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Side by side, where each call may wait for a store."""
        return self.access.at_once(function, items) if self.has_urls else list(map(function, items))

    # Asking the stores ahead. A disk is asked when the question comes.

    def list_ahead(self, folders: Iterable[str], *, at_any_depth: bool) -> None:
        self.listings.list_ahead(filter(is_url, folders), at_any_depth=at_any_depth)

    def list_again(self, folders: Iterable[str]) -> None:
        self.listings.forget()
        self.list_ahead(folders, at_any_depth=True)

    def look_up(self, paths: Iterable[str]) -> None:
        self.listings.look_up(filter(is_url, paths))

    # Questions that a listing answers, if there is one

    def entries(self, folder: str) -> list[Entry]:
        if not is_url(folder):
            return disk.entries(folder)
        listed = self.listings.folder(folder)
        names = {False: listed.files, True: listed.folders}
        return sorted(Entry(name, is_folder, is_link=False) for is_folder, some in names.items() for name in some)

    def exists(self, path: str) -> bool:
        return self.listings.found(path) is not None if is_url(path) else os.path.lexists(path)

    def is_folder(self, path: str) -> bool:
        return self.listings.is_folder(path) if is_url(path) else os.path.isdir(path)

    def is_readable_folder(self, path: str) -> bool:
        if not is_url(path):
            return os.path.isdir(path) and os.access(path, os.R_OK)
        with contextlib.suppress(PermissionError):  # a user may be allowed only one folder of a bucket
            return path.partition(":")[0] not in READ_ONLY and self.is_folder(path)
        return False

    def is_link(self, path: str) -> bool:
        return not is_url(path) and os.path.islink(path)

    def real_path(self, path: str) -> str:
        return path if is_url(path) else os.path.realpath(path)

    def sizes(self, path: str) -> Sizes | None:
        """None if nothing is there. Raises NotADirectoryError if a file stands in the place of one of its folders."""
        if not is_url(path):
            return disk.sizes(path)
        if isinstance(found := self.listings.found(path), dict):
            return {name: stamp[0] for name, stamp in stamps.data_in(found).items()}
        return found and found[0]

    def stamp_of(self, path: str) -> Stamp:
        if not is_url(path):
            return content.stamp_of(path)
        if not (found := self.listings.found(path)):
            raise store_errors.missing(path)
        return stamps.of_found(found)

    def identify(self, path: str) -> tuple[Stamp, str] | None:
        """Reads all of it."""
        if not is_url(path):
            return content.identify([path])[0]
        store = self.access.store_of(path)
        return copies.identify(store, path, self.stamp_of(path), None, is_folder=self.is_folder(path))

    # Reading what is there now

    def names_in(self, folder: str) -> list[str]:
        """A folder that does not exist has none. One that cannot be read raises."""
        if is_url(folder):
            return [name.rstrip("/") for name in self.access.store_of(folder).children(folder)]
        return disk.names_in(folder)

    def has_file(self, path: str) -> bool:
        return bool(self.access.store_of(path).describe(path)) if is_url(path) else disk.has_file(path)

    def read(self, path: str) -> bytes:
        return self.access.store_of(path).read(path) if is_url(path) else Path(path).read_bytes()

    def lines(self, path: str) -> Iterable[bytes]:
        return self.read(path).splitlines() if is_url(path) else disk.lines(path)

    # Writing

    def make_folder(self, path: str) -> None:
        if not is_url(path):
            os.makedirs(path, exist_ok=True)

    def create(self, path: str, data: bytes, *, is_durable: bool = False) -> None:
        """The file appears whole. A durable one is on the disk by then, and must be new."""
        if is_url(path):
            self.access.store_of(path).write(path, data)
        else:
            disk.create(path, data, is_durable=is_durable)

    def move(self, source: str, target: str, sizes: Sizes) -> Stamp | None:
        """Each file appears whole, and replaces a file of its name. Returns the new stamp, if that is a store's."""
        if not (is_url(source) or is_url(target)):
            disk.move(source, target)
            return None
        if not isinstance(sizes, dict):
            return self._move_file(source, target, sizes)
        moved = self.each(lambda name: self._move_file(f"{source}/{name}", f"{target}/{name}", sizes[name]), sizes)
        return stamps.of_found({name: stamp for name, stamp in zip(sizes, moved, strict=True) if stamp})

    def _move_file(self, source: str, target: str, size: int) -> Stamp | None:
        if root_of(source) == root_of(target):
            return self.access.store_of(source).move(source, target, size)
        with tempfile.TemporaryDirectory(prefix="curator-move-") as folder:
            if is_url(local := source):
                self.access.store_of(source).download(source, local := os.path.join(folder, "file"))
            if os.path.islink(local):
                self.access.store_of(target).write(target, os.fsencode(os.readlink(local)))
            elif is_url(target):
                self.access.store_of(target).upload(local, target)
            else:
                disk.move(local, target)
        if is_url(source):
            self.access.store_of(source).remove(source)
        else:
            os.unlink(source)
        return None

    def move_with_ending(self, source: str, target: str, ending: str) -> str:
        """Returns the new place. Each file of a folder gets the ending too, and nothing is replaced."""
        if not (is_url(source) or is_url(target)):
            return disk.move_with_ending(source, target, ending)
        if (sizes := self.sizes(source)) is None:
            raise store_errors.missing(source)
        place = target + ending if not self.exists(target + ending) else f"{target}.{secrets.token_hex(4)}{ending}"
        if isinstance(sizes, dict):
            self.each(lambda name: self._move_file(f"{source}/{name}", f"{place}/{name}{ending}", sizes[name]), sizes)
            (self.access.store_of(source).remove_empty_folder if is_url(source) else disk.remove_folder)(source)
        else:
            self._move_file(source, place, sizes)
        return place

    def remove(self, path: str) -> None:
        """For our own files. What cannot be removed stays."""
        with contextlib.suppress(OSError):
            if is_url(path):
                self.access.store_of(path).remove(path)
            else:
                os.unlink(path)

    def remove_folder(self, path: str) -> None:
        """With all that it holds."""
        if not is_url(path):
            disk.remove_folder(path)
            return
        with contextlib.suppress(OSError):
            store = self.access.store_of(path)
            self.each(self.remove, [f"{path}/{name}" for name in store.find(path)])
            store.remove_empty_folder(path)

    def remove_empty_parents(self, path: str, roots: Collection[str]) -> None:
        """Removes the empty parents that lie inside one of `roots`."""
        if not is_url(path):
            disk.remove_empty_parents(path, roots)

    def abort_uploads(self, folders: Sequence[str], is_ours: Callable[[str], bool]) -> None:
        for folder in filter(is_url, folders):
            with contextlib.suppress(OSError):  # it needs a permission of its own
                self.access.store_of(folder).abort_uploads(folder, is_ours)
