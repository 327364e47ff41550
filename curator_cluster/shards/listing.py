"""From a folder, a pattern or a list to shards, each with the name of its output. All bad input is found here."""

from __future__ import annotations

import glob
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import absolute

Location = str | os.PathLike[str]

HIDDEN = (".", "_")  # what readers of a data set skip
COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
URL = re.compile(r"[A-Za-z][\w+.-]+:(:\w+:)?/")  # Path() leaves one slash of the two
WILDCARD = re.compile(r"[*?[]")


class Shard(NamedTuple):
    source: str
    name: str  # of its output, under the output folder
    size: int
    changed: int  # in nanoseconds


def local_path(given: object, what: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise BadInput(f"{what} must be a path, not {given!r:.80}.")
    typed = os.fsdecode(given)
    if url := URL.match(typed):
        raise BadInput(
            f"{what} is a URL ({url[0]}/...), but map_shards works on files: mount the bucket, or copy the files to a "
            "folder that every node sees."
        )
    return absolute(typed)


def find(inputs: Location | Iterable[Location], output: Path, suffix: str | None) -> list[Shard]:
    if suffix and (not isinstance(suffix, str) or os.sep in suffix):
        raise BadInput(f"suffix={suffix!r} is not valid: use a file's ending, such as '.parquet'.")
    if not isinstance(inputs, str | os.PathLike) and isinstance(inputs, Iterable):
        named, where = _listed(inputs, output), "the list is empty"
    elif (path := local_path(inputs, "inputs")).is_dir():
        _demand_outside(output, path, at_any_depth=True)
        named, where = _walk(str(path), "", ()), f"{path} has no files, except any that begin with . or _"
    elif path.exists() or not WILDCARD.search(os.fsdecode(inputs)):
        named, where = _listed([path], output), ""
    else:
        named, where = _matching(os.path.expanduser(os.fsdecode(inputs)), output), f"no file matches {path}"

    shards: dict[str, Shard] = {}
    try:
        for source, name in named:
            status = os.stat(source)
            if not stat.S_ISREG(status.st_mode):
                raise BadInput(f"the input {source} is not a file: list files, or give one folder by itself.")
            shard = Shard(source, name if suffix is None else renamed(name, suffix), status.st_size, status.st_mtime_ns)
            if (first := shards.setdefault(shard.name, shard)) is not shard:
                raise BadInput(
                    f"{first.source} and {source} would share the output {output / shard.name}: list each file once, "
                    "and rename one, or give their common folder, whose subfolders are kept."
                )
    except OSError as error:
        raise BadInput(f"cannot read the input {error.filename} ({error.strerror}): correct the path.") from None
    if not shards:
        raise BadInput(f"there are no inputs: {where}.")
    _demand_no_overwriting(shards, output)
    return list(shards.values())


def renamed(name: str, suffix: str) -> str:
    """A compressed file has two endings, as in .jsonl.gz, and loses both."""
    stem, ending = os.path.splitext(name)
    if ending.lower() in COMPRESSED:
        stem = re.sub(r"(?<=[^/])\.[A-Za-z]\w*$", "", stem)
    return stem + (f".{suffix}" if suffix[:1].isalnum() else suffix)


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if (real := os.path.realpath(folder)) in above:  # a link that leads back
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(HIDDEN):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, prefix + entry.name + os.sep, (*above, real))
        else:
            yield entry.path, prefix + entry.name


def _matching(pattern: str, output: Path) -> Iterator[tuple[str, str]]:
    """Names are relative to the folder before the first wildcard."""
    parts = Path(pattern).parts
    fixed = list(itertools.takewhile(lambda part: not WILDCARD.search(part), parts))
    root, rest = absolute(os.path.join("", *fixed)), parts[len(fixed) :]
    _demand_outside(output, root, at_any_depth="**" in rest)
    for name in sorted(set(glob.iglob(os.path.join(*rest), root_dir=root, recursive=True))):
        is_hidden = any(part.startswith(HIDDEN) for part in name.split(os.sep))
        is_asked_for = any(part.startswith(HIDDEN) for part in rest)
        source = os.path.join(root, name)
        if (is_asked_for or not is_hidden) and not os.path.isdir(source):
            yield source, name


def _listed(paths: Iterable[object], output: Path) -> Iterator[tuple[str, str]]:
    sources = [os.path.split(local_path(path, "an input")) for path in paths]
    for folder in {folder for folder, _ in sources}:
        _demand_outside(output, Path(folder), at_any_depth=False)
    return ((os.path.join(folder, name), name) for folder, name in sources)


def _demand_outside(output: Path, folder: Path, *, at_any_depth: bool) -> None:
    inner, outer = Path(os.path.realpath(output)), Path(os.path.realpath(folder))
    if inner == outer or (at_any_depth and inner.is_relative_to(outer)):
        raise BadInput(
            f"the output {output} lies inside the inputs, {folder}, so the next run would take it for input: "
            "choose a folder beside them."
        )


def _demand_no_overwriting(shards: dict[str, Shard], output: Path) -> None:
    """The inputs may lie somewhere under the output."""
    inside = os.path.join(os.path.realpath(output), "")
    folders: dict[str, str] = {}
    for shard in shards.values():
        folder, name = os.path.split(shard.source)
        if folder not in folders:
            folders[folder] = os.path.join(os.path.realpath(folder), "")
        if folders[folder].startswith(inside) and folders[folder].removeprefix(inside) + name in shards:
            raise BadInput(f"an output would replace the input {shard.source}: choose another output folder.")
