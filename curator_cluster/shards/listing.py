"""Lists a folder, a pattern or a list as shards, each with the name of its output."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import absolute
from curator_cluster.shards import storage
from curator_cluster.shards.layout import Layout, is_inside
from curator_cluster.shards.pattern import ANY_DEPTH, HIDDEN, WILDCARD, Pattern, Positions
from curator_cluster.shards.plan import Shard
from curator_cluster.shards.result import NamedInput
from curator_cluster.shards.worker.content import OWN_FOLDER

Location = str | os.PathLike[str]

COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
URL = re.compile(r"[A-Za-z][\w+.-]+:(:\w+:)?/")  # Path() leaves one slash of the two


def local_path(given: object, what: str) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise BadInput(f"{what} must be a path, not {given!r:.80}.")
    typed = os.fsdecode(given)
    if url := URL.match(typed):
        raise BadInput(
            f"{what} is a URL ({url[0]}/...), but map_shards works on files: mount the bucket, or copy the files to a "
            "folder that every node sees."
        )
    return str(absolute(typed))


def renamed(name: str, suffix: str | None) -> str:
    """A compressed file has two endings, as in .jsonl.gz, and loses both."""
    if suffix is None:
        return name
    stem, ending = os.path.splitext(name)
    if ending.lower() in COMPRESSED:
        stem = re.sub(r"(?<=[^/])\.[A-Za-z]\w*$", "", stem)
    return stem + (f".{suffix}" if suffix[:1].isalnum() else suffix)


class Listing:
    def __init__(self, layout: Layout, suffix: str | None) -> None:
        self.layout, self.suffix = layout, suffix
        self.shards: dict[str, Shard] = {}  # by the name of the output
        self.left_out: list[str] = []
        self.roots: set[str] = set()  # the folders to which the names are relative
        self.folders: set[str] = set()  # real paths: where inputs were looked for, and the inputs that are folders
        self.why_empty = "the list is empty"
        self._pattern: Pattern | None = None
        self._real_root = ""
        self._real_folder = functools.cache(storage.real_path)
        self._source_prefix = functools.cache(
            lambda folder: os.path.join(layout.name_of(folder), "").removeprefix("./")
        )

    def find(self, inputs: Location | Iterable[Location], known_name: Callable[[str], str]) -> None:
        """`known_name` gives the name of the output that an input has in the state, if it has one."""
        try:
            if not isinstance(inputs, str | os.PathLike) and isinstance(inputs, Iterable):
                self._add_listed(inputs, known_name)
            elif storage.is_folder(path := local_path(inputs, "inputs")):
                self.why_empty = f"{path} has no files, except any that begin with . or _"
                self._add_matching(path, Pattern([ANY_DEPTH]))
            elif storage.exists(path) or not WILDCARD.search(typed := os.path.expanduser(os.fsdecode(inputs))):
                self._add_listed([path], known_name)
            else:
                self.why_empty = f"no file matches {path}"
                fixed = list(itertools.takewhile(lambda part: not WILDCARD.search(part), Path(typed).parts))
                pattern = Pattern(Path(typed).parts[len(fixed) :], only_folders=typed.endswith(os.sep))
                self._add_matching(os.path.abspath(os.path.join("", *fixed)), pattern)
        except OSError as error:
            hint = "correct the path or its permissions, or mount it"
            raise BadInput(f"cannot read the input {error.filename} ({error.strerror}): {hint}.") from None

    def would_find(self, real_path: str) -> bool:
        """Whether a new file there would become an input of this folder or pattern."""
        root = os.path.join(self._real_root, "")
        return bool(self._pattern and real_path.startswith(root) and self._pattern.covers(real_path[len(root) :]))

    def _add_listed(self, inputs: Iterable[object], known_name: Callable[[str], str]) -> None:
        """A list has no common folder, so an input keeps the subfolder that an earlier call has given it."""
        for given in inputs:
            folder, name = os.path.split(path := local_path(given, "an input"))
            earlier = given.name if isinstance(given, NamedInput) else known_name(self._source_prefix(folder) + name)
            if folder not in self.roots:
                self.roots.add(folder)
                self._enter(self._real_folder(folder), at_any_depth=False)
            entry = storage.Entry(name, storage.is_folder(path), storage.is_link(path))
            self._add(folder, entry, os.path.join(os.path.dirname(earlier), ""))

    def _add_matching(self, root: str, pattern: Pattern) -> None:
        self._pattern, self._real_root = pattern, self._real_folder(root)
        self.roots.add(root)
        if storage.exists(root):
            self._walk(root, "", pattern, pattern.start, ())

    def _walk(self, folder: str, prefix: str, pattern: Pattern, positions: Positions, above: tuple[str, ...]) -> None:
        if (real := self._real_folder(folder)) in above:  # a link that leads back
            return
        at_any_depth = any(part == ANY_DEPTH for index, part in enumerate(pattern.parts) if index in positions)
        if at_any_depth or len(pattern.parts) == 1:
            self._enter(real, at_any_depth=at_any_depth)
        elif len(pattern.parts) - 1 in positions:  # the output may be among these, if its names do not match
            self.folders.add(real)
        for entry in storage.entries(folder):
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
            elif pattern.goes_on(following) and entry.is_link:
                storage.stamp_of(os.path.join(folder, entry.name))  # raises for a link to a folder that is not mounted
            elif is_hidden:
                unhidden = pattern.after(positions, entry.name, with_hidden=True)
                if pattern.takes(unhidden, is_folder=False) or (entry.is_folder and unhidden):
                    self.left_out.append(os.path.join(folder, entry.name))

    def _enter(self, folder: str, *, at_any_depth: bool) -> None:
        self.folders.add(folder)
        for own in (*self.layout.destinations, self.layout.state):
            is_seen = own != self.layout.state or not os.path.basename(own).startswith(HIDDEN)
            if own == folder or (at_any_depth and is_seen and is_inside(own, folder)):
                raise BadInput(
                    f"the {'state' if own == self.layout.state else 'output'} {own} lies inside the inputs, {folder}, "
                    "so the next run would take it for input: choose a folder beside them."
                )

    def _add(self, folder: str, entry: storage.Entry, prefix: str) -> None:
        path = f"{folder.rstrip('/')}/{entry.name}"
        real = storage.real_path(path) if entry.is_link else f"{self._real_folder(folder).rstrip('/')}/{entry.name}"
        if entry.is_folder:
            self._enter(real, at_any_depth=True)
        name, source = renamed(prefix + entry.name, self.suffix), self._source_prefix(folder) + entry.name
        shard = Shard(name, path, path if real == path else real, source, storage.stamp_of(path))
        if (first := self.shards.setdefault(name, shard)) is not shard:
            raise BadInput(
                f"{first.path} and {path} would share the output {self.layout.path_of(name)}: list each file once, "
                "and rename one, or give their common folder, whose subfolders are kept."
            )
