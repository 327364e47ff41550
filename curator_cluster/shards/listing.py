"""Lists a folder, a pattern or a list as shards, each with the name of its output."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from curator_cluster.errors import BadInput
from curator_cluster.shards.layout import Layout
from curator_cluster.shards.pattern import ANY_DEPTH, HIDDEN, WILDCARD, Pattern, Positions
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.result import NamedInput
from curator_cluster.shards.storage import Entry, problem_of
from curator_cluster.shards.storage.access import AROUND_URL, URL, text_of
from curator_cluster.shards.storage.listings import WITH_QUERY
from curator_cluster.shards.worker.content import OWN_FOLDER
from curator_cluster.shards.worker.copies import local_name
from curator_cluster.shards.worker.libraries import WEB
from curator_cluster.shards.worker.locations import is_inside, is_url, root_of

Location = str | os.PathLike[str]

COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4")


def renamed(name: str, suffix: str | None) -> str:
    """A compressed file has two endings, as in .jsonl.gz, and loses both."""
    if suffix is None:
        return name
    stem, ending = os.path.splitext(name)
    if ending.lower() in COMPRESSED:
        stem = re.sub(r"(?<=[^/])\.[A-Za-z]\w*$", "", stem)
    return stem + (f".{suffix}" if suffix[:1].isalnum() else suffix)


class Listed(NamedTuple):
    location: str
    name: str  # of its output, if an earlier call has given it one


class Listing:
    def __init__(self, layout: Layout, inputs: Location | Iterable[Location], suffix: str | None) -> None:
        """It reads nothing yet."""
        self.layout, self.storage, self.suffix = layout, layout.storage, suffix
        self.shards: dict[str, Shard] = {}  # by the name of the output
        self.left_out: list[str] = []
        self.roots: set[str] = set()  # the folders to which the names are relative
        self.folders: set[str] = set()  # real paths: where inputs were looked for, and the inputs that are folders
        self.why_empty = "the list is empty"
        self._inputs = self._locate(inputs)
        self._pattern: Pattern | None = None
        self._real_root = ""
        self._real_folder = functools.cache(self.storage.real_path)
        self._source_prefix = functools.cache(
            lambda folder: os.path.join(layout.name_of(folder), "").removeprefix("./")
        )

    def _locate(self, inputs: Location | Iterable[Location]) -> list[Listed] | tuple[str, str]:
        """A list; or one location, and the same as it was typed."""
        locate = self.storage.access.locate
        if not isinstance(inputs, str | os.PathLike) and isinstance(inputs, Iterable):
            return [Listed(locate(one, "an input"), one.name if isinstance(one, NamedInput) else "") for one in inputs]
        if (path := locate(inputs, "inputs")).startswith(WEB):
            return [Listed(path, "")]
        typed = text_of(inputs, "inputs")
        if URL.match(typed.strip(AROUND_URL)):
            return path, path + "/" * typed.endswith("/")
        return path, os.path.expanduser(typed)

    def list_ahead(self) -> None:
        """The slow part of `find`, which needs no state."""
        if isinstance(self._inputs, list):
            self.storage.look_up(one.location for one in self._inputs)
        elif not WILDCARD.search(self._inputs[0]):
            self.storage.list_ahead([self._inputs[0]], at_any_depth=True)

    def find(self, known_name: Callable[[str], str]) -> None:
        """`known_name` gives the name of the output that an input has in the state, if it has one."""
        try:
            if isinstance(self._inputs, list):
                self._add_listed(self._inputs, known_name)
            else:
                self._add_one_location(*self._inputs, known_name)
        except OSError as error:
            hint = "correct the path or its permissions, or mount it"
            unreadable = BadInput(f"cannot read the input {error.filename} ({error.strerror}): {hint}.")
            raise problem_of(error) or unreadable from None

    def _add_one_location(self, path: str, typed: str, known_name: Callable[[str], str]) -> None:
        has_wildcard = WILDCARD.search(typed)
        if self.storage.is_folder(path) or (is_url(path) and not has_wildcard and not self._is_object(path)):
            self.why_empty = f"{path} has no files, except any that begin with . or _"
            self._add_matching(path, Pattern([ANY_DEPTH]))
        elif not has_wildcard or (self._is_object(path) if is_url(path) else self.storage.exists(path)):
            self._add_listed([Listed(path, "")], known_name)
        else:
            self.why_empty = f"no file matches {path}"
            parts = Path(typed[len(root_of(path)) :]).parts
            fixed = list(itertools.takewhile(lambda part: not WILDCARD.search(part), parts))
            root = (root_of(path) + os.path.abspath(os.path.join("", *fixed))).rstrip("/") or "/"
            self._add_matching(root, Pattern(parts[len(fixed) :], only_folders=typed.endswith(os.sep)))

    def _is_object(self, url: str) -> bool:
        if url == root_of(url) or "?" in url:
            return False
        self.storage.listings.look_up_each([url])
        return self.storage.exists(url)

    def would_find(self, real_path: str) -> bool:
        """Whether a new file there would become an input of this folder or pattern."""
        root = os.path.join(self._real_root, "")
        return bool(self._pattern and real_path.startswith(root) and self._pattern.covers(real_path[len(root) :]))

    def _add_listed(self, inputs: Iterable[Listed], known_name: Callable[[str], str]) -> None:
        """A list has no common folder, so an input keeps the subfolder that an earlier call has given it."""
        for path, given_name in inputs:
            folder, _, name = path.rpartition("/")
            earlier = given_name or known_name(self._source_of(folder := folder or "/", name))
            if folder not in self.roots:
                self.roots.add(folder)
                self._enter(self._real_folder(folder), at_any_depth=False)
            entry = Entry(name, self.storage.is_folder(path), self.storage.is_link(path))
            self._add(folder, entry, os.path.join(os.path.dirname(earlier), ""))

    def _add_matching(self, root: str, pattern: Pattern) -> None:
        self._pattern, self._real_root = pattern, self._real_folder(root)
        self.roots.add(root)
        if is_url(root) or self.storage.exists(root):
            self._walk(root, "", pattern, pattern.start, ())

    def _walk(self, folder: str, prefix: str, pattern: Pattern, positions: Positions, above: tuple[str, ...]) -> None:
        if (real := self._real_folder(folder)) in above:  # a link that leads back
            return
        at_any_depth = pattern.is_at_any_depth(positions)
        if at_any_depth or len(pattern.parts) == 1:
            self._enter(real, at_any_depth=at_any_depth)
        elif len(pattern.parts) - 1 in positions:  # the output may be among these, if its names do not match
            self.folders.add(real)
        if is_url(folder):
            self._list_folders_ahead(folder, pattern, positions)
        for entry in self.storage.entries(folder):
            is_hidden = entry.name.startswith(HIDDEN)
            following = pattern.after(positions, entry.name)
            if is_hidden and entry.name.startswith(OWN_FOLDER):
                continue
            if pattern.takes(following, is_folder=entry.is_folder):
                self._add(folder, entry, prefix)
            elif pattern.goes_on(following) and entry.is_folder:
                self._walk(
                    os.path.join(folder, entry.name), f"{prefix}{entry.name}/", pattern, following, (*above, real)
                )
            elif pattern.goes_on(following) and entry.is_link:  # raises for a link to a folder that is not mounted
                self.storage.stamp_of(os.path.join(folder, entry.name))
            elif is_hidden:
                unhidden = pattern.after(positions, entry.name, with_hidden=True)
                if pattern.takes(unhidden, is_folder=False) or (entry.is_folder and unhidden):
                    self.left_out.append(os.path.join(folder, entry.name))

    def _list_folders_ahead(self, folder: str, pattern: Pattern, positions: Positions) -> None:
        """Lists only the parts of a bucket that the pattern can match, and those side by side."""
        self.storage.list_ahead([folder], at_any_depth=pattern.is_at_any_depth(positions))
        whole, shallow = [], []
        for name in self.storage.listings.folder(folder).folders:
            if following := pattern.after(positions, name):
                local_name(f"{folder}/{name}")  # which raises for a name that no folder can have
            if pattern.takes(following, is_folder=True) or pattern.is_at_any_depth(following):
                whole.append(f"{folder}/{name}")
            elif pattern.goes_on(following):
                shallow.append(f"{folder}/{name}")
        self.storage.list_ahead(whole, at_any_depth=True)
        self.storage.list_ahead(shallow, at_any_depth=False)

    def _source_of(self, folder: str, name: str) -> str:
        has_query = "?" in self.storage.access.addresses.get(f"{folder}/{name}", "")
        return self._source_prefix(folder) + name + WITH_QUERY * has_query

    def _enter(self, folder: str, *, at_any_depth: bool) -> None:
        self.folders.add(folder)
        for own in (*self.layout.destinations, self.layout.state):
            is_seen = own != self.layout.state or not os.path.basename(own).startswith(HIDDEN)
            if own == folder or (at_any_depth and is_seen and is_inside(own, folder)):
                raise BadInput(
                    f"the {'state' if own == self.layout.state else 'output'} {own} lies inside the inputs, {folder}, "
                    "so the next run would take it for input: choose a folder beside them."
                )

    def _add(self, folder: str, entry: Entry, prefix: str) -> None:
        path = f"{folder.rstrip('/')}/{entry.name}"
        real = (
            self.storage.real_path(path) if entry.is_link else f"{self._real_folder(folder).rstrip('/')}/{entry.name}"
        )
        if entry.is_folder:
            self._enter(real, at_any_depth=True)
        base = local_name(path).rpartition("/")[2] if is_url(path) else entry.name
        name, source = renamed(prefix + base, self.suffix), self._source_of(folder, entry.name)
        shard = Shard(name, path, path if real == path else real, source, self.storage.stamp_of(path), entry.is_folder)
        if (first := self.shards.setdefault(name, shard)) is not shard:
            raise BadInput(
                f"{first.path} and {path} would share the output {self.layout.path_of(name)}: list each file once, "
                "and rename one, or give their common folder, whose subfolders are kept."
            )
