"""Keeps what the stores' listings have said, so that no question about one object costs a request."""

from __future__ import annotations

import contextlib
import errno
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from curator_cluster.shards.storage.access import Access
from curator_cluster.shards.worker.content import Stamp
from curator_cluster.shards.worker.libraries import WEB
from curator_cluster.shards.worker.locations import parents_of
from curator_cluster.shards.worker.stamps import Found

FIRST_FEW = 3  # objects of a folder that cannot be listed. If all of these fail too, so would the rest.
WITH_QUERY = "?..."  # ends the recorded URL of an input whose query was left out


@dataclass
class Folder:
    files: dict[str, Stamp] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)


class Listings:
    """A question that no listing answers goes to the store, and its answer is not kept."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._folders: dict[str, Folder] = {}
        self._looked_up: dict[str, Found | OSError | None] = {}

    def forget(self) -> None:
        self._folders, self._looked_up = {}, {}

    # Asking ahead

    def list_ahead(self, urls: Iterable[str], *, at_any_depth: bool) -> None:
        if at_any_depth:
            self.access.at_once(self._list_all, [url for url in urls if not self._is_all_known(url)])
        else:
            self.access.at_once(self._list_one, [url for url in urls if not self._known(url)])

    def look_up(self, urls: Iterable[str]) -> None:
        """One listing serves all that lie in one folder. An error waits for the question about its URL."""
        by_folder: defaultdict[str, list[str]] = defaultdict(list)
        for url in urls:
            if url not in self._looked_up:
                by_folder[url.rpartition("/")[0]].append(url)
        alone = self.access.at_once(lambda item: self._look_up_together(*item), by_folder.items())
        self.look_up_each(url for some in alone for url in some)

    def _look_up_together(self, folder: str, urls: list[str]) -> list[str]:
        """Returns the URLs that need a request of their own."""
        if len(urls) > 1 and not self._known(folder) and not folder.startswith(WEB):
            with contextlib.suppress(OSError):  # a public bucket may give out objects, and no listing
                self._list_one(folder)
        if known := self._known(folder):
            return [url for url in urls if url.rpartition("/")[2] in known.folders and not self._is_all_known(url)]
        self.look_up_each(first := urls[:FIRST_FEW])
        if all(isinstance(self._looked_up[url], OSError) for url in first):
            self._looked_up |= dict.fromkeys(urls[FIRST_FEW:], self._looked_up[first[0]])
            return []
        return urls[FIRST_FEW:]

    def look_up_each(self, urls: Iterable[str]) -> None:
        def look_up(url: str) -> None:
            try:
                self._looked_up[url] = self._describe(url)
            except OSError as error:
                self._looked_up[url] = error

        self.access.at_once(look_up, urls)

    # Questions

    def folder(self, url: str) -> Folder:
        self.list_ahead([url], at_any_depth=False)
        return self._known(url) or Folder()

    def found(self, url: str) -> Found | None:
        if url in self._looked_up:
            if isinstance(answer := self._looked_up[url], OSError):
                raise answer.with_traceback(None)
            return answer
        parent, _, name = url.rpartition("/")
        above = self._known(parent)
        if above and name in above.files:
            return above.files[name]
        if self._is_all_known(url):
            return dict(self._files_below(url, "")) or None
        return self._describe(url)

    def is_folder(self, url: str) -> bool:
        parent, _, name = url.rpartition("/")
        if url in self._looked_up or url.startswith(WEB):
            return isinstance(self.found(url), dict)
        if above := self._known(parent):
            return name in above.folders
        return self.folder(url) != Folder()

    def _known(self, url: str) -> Folder | None:
        if folder := self._folders.get(url):
            return folder
        for parent in parents_of(url):
            if above := self._folders.get(parent):
                return None if url[len(parent) + 1 :].partition("/")[0] in above.folders else Folder()
        return None

    def _is_all_known(self, url: str) -> bool:
        folder = self._known(url)
        return bool(folder and all(self._is_all_known(f"{url}/{name}") for name in folder.folders))

    def _files_below(self, url: str, prefix: str) -> Iterator[tuple[str, Stamp]]:
        folder = self._known(url) or Folder()
        yield from ((prefix + name, stamp) for name, stamp in folder.files.items())
        for name in folder.folders:
            yield from self._files_below(f"{url}/{name}", f"{prefix}{name}/")

    # Requests

    def _describe(self, url: str) -> Found | None:
        if url.startswith(WEB) and url.endswith(WITH_QUERY):
            raise PermissionError(errno.EACCES, "its query is not recorded", url)
        return self.access.store_of(url).describe(url)

    def _list_one(self, url: str) -> None:
        children = self.access.store_of(url).children(url)
        files = {name: stamp for name, stamp in children.items() if stamp}
        self._keep({url: Folder(files, {name[:-1] for name, stamp in children.items() if not stamp})})

    def _list_all(self, url: str) -> None:
        folders: defaultdict[str, Folder] = defaultdict(Folder, {url: Folder()})
        for name, stamp in self.access.store_of(url).find(url).items():
            parent, _, base = f"{url}/{name}".rpartition("/")
            folders[parent].files[base] = stamp
        for inner in list(folders):
            while inner != url:
                inner, _, base = inner.rpartition("/")
                folders[inner].folders.add(base)
        self._keep(folders)

    def _keep(self, folders: dict[str, Folder]) -> None:
        for folder in folders.values():
            for name in folder.folders & folder.files.keys():
                if not folder.files[name][0]:  # some tools mark a folder with an empty object of its name
                    del folder.files[name]
        self._folders.update(folders)
