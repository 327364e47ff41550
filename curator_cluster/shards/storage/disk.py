"""The storage of inputs, outputs and state on a file system. Paths are absolute strings."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from curator_cluster import files
from curator_cluster.shards.worker import content

Sizes = int | dict[str, int]  # of a file; or of each file in a folder, by its relative name
ABSENT = (FileNotFoundError, NotADirectoryError)
MAX_MOVES = 20  # tries of one
LONGEST_NAME = 255  # bytes
STATE_ATTRIBUTE = "user.curator_cluster.state"


class Entry(NamedTuple):
    name: str
    is_folder: bool  # or a link to one
    is_link: bool


# Reading


def entries(folder: str) -> list[Entry]:
    return sorted(Entry(entry.name, entry.is_dir(), entry.is_symlink()) for entry in os.scandir(folder))


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except ABSENT:
        return []


def sizes(path: str) -> Sizes | None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return content.sizes_in(path) if stat.S_ISDIR(status.st_mode) else status.st_size


def has_file(path: str) -> bool:
    """NFS may answer from its cache, unless the file is opened."""
    try:
        content.fresh_stamp_of(path)
    except FileNotFoundError:
        return False
    return True


def lines(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from file


# Writing


def create(path: str, data: bytes, *, is_durable: bool = False) -> None:
    files.publish(Path(path), data, exclusive=is_durable)


def move(source: str, target: str) -> None:
    """The target appears whole, also on another file system. It replaces a file of its name."""
    for _ in range(MAX_MOVES):  # other threads and runs make the target's folder too, and remove it once it is empty
        try:
            return _replace(source, target)
        except FileNotFoundError:
            if not os.path.lexists(source):
                raise
        with contextlib.suppress(FileNotFoundError):
            os.makedirs(os.path.dirname(target), exist_ok=True)
    return _replace(source, target)


def _replace(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy = f"{os.path.dirname(target)}/{content.OWN_FOLDER}.copy-{secrets.token_hex(4)}"
        os.replace(shutil.move(source, copy), target)


def move_with_ending(source: str, target: str, ending: str) -> str:
    place = with_ending(target, ending)
    move(source, place)
    if os.path.isdir(place) and not os.path.islink(place):
        for name in content.sizes_in(place):
            path = os.path.join(place, name)
            os.replace(path, with_ending(path, ending))
    return place


def with_ending(path: str, ending: str) -> str:
    folder, name = os.path.split(path)
    if len(os.fsencode(name + ending)) > LONGEST_NAME or os.path.lexists(path + ending):
        name = f"{name[:50]}.{secrets.token_hex(4)}"
    return os.path.join(folder, name + ending)


def remove_folder(path: str) -> None:
    if not remove_if_empty(path):
        shutil.rmtree(path, ignore_errors=True)


def remove_if_empty(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True


def remove_empty_parents(path: str, roots: Collection[str]) -> None:
    inside = tuple(root + os.sep for root in roots)
    folder = os.path.dirname(path)
    while folder.startswith(inside) and folder not in roots and remove_if_empty(folder):
        folder = os.path.dirname(folder)


# A label tells where a folder's state is without adding a file to it. Not every file system keeps one.


def set_label(folder: str, label: str) -> None:
    with contextlib.suppress(OSError, AttributeError):
        os.setxattr(folder, STATE_ATTRIBUTE, os.fsencode(label))


def label_of(folder: str) -> str | None:
    with contextlib.suppress(OSError, AttributeError):
        return os.fsdecode(os.getxattr(folder, STATE_ATTRIBUTE))
    return None
