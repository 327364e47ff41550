"""Every call that the user's script makes to the storage of inputs, outputs and state. Paths are absolute strings."""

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
from curator_cluster.shards.worker.content import fresh_stamp_of as fresh_stamp_of
from curator_cluster.shards.worker.content import identify as identify
from curator_cluster.shards.worker.content import stamp_of as stamp_of

Sizes = int | dict[str, int]  # of a file; or of each file in a folder, by its relative name
ABSENT = (FileNotFoundError, NotADirectoryError)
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
    """A folder that does not exist has none. One that cannot be read raises."""
    try:
        return os.listdir(folder)
    except ABSENT:
        return []


def exists(path: str) -> bool:
    return os.path.lexists(path)


def is_folder(path: str) -> bool:
    return os.path.isdir(path)


def is_link(path: str) -> bool:
    return os.path.islink(path)


def is_readable(path: str) -> bool:
    return os.access(path, os.R_OK)


def real_path(path: str) -> str:
    return os.path.realpath(path)


def sizes(path: str) -> Sizes | None:
    """None if nothing is there. Raises NotADirectoryError if a file stands in the place of one of its folders."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return content.sizes_in(path) if stat.S_ISDIR(status.st_mode) else status.st_size


def lines(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from file


def read(path: str) -> bytes:
    return Path(path).read_bytes()


# Writing


def make_folder(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def create(path: str, data: bytes, *, is_durable: bool = False) -> None:
    """The file appears whole. A durable one is on the disk by then, and must be new."""
    files.publish(Path(path), data, exclusive=is_durable)


def move(source: str, target: str) -> None:
    """The target appears whole, also on another file system. It replaces a file of its name."""
    folder = os.path.dirname(target)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno == errno.ENOENT and exists(source) and not is_folder(folder):
            make_folder(folder)
            move(source, target)
        elif error.errno == errno.EXDEV:
            os.replace(shutil.move(source, f"{folder}/{content.OWN_FOLDER}.copy-{secrets.token_hex(4)}"), target)
        else:
            raise


def move_with_ending(source: str, target: str, ending: str) -> str:
    """Returns the new place. Each file of a folder gets the ending too, and nothing is replaced."""
    place = with_ending(target, ending)
    move(source, place)
    if is_folder(place) and not is_link(place):
        for name in content.sizes_in(place):
            path = os.path.join(place, name)
            os.replace(path, with_ending(path, ending))
    return place


def with_ending(path: str, ending: str) -> str:
    folder, name = os.path.split(path)
    if len(os.fsencode(name + ending)) > LONGEST_NAME or exists(path + ending):
        name = f"{name[:50]}.{secrets.token_hex(4)}"
    return os.path.join(folder, name + ending)


def remove(path: str) -> None:
    """For our own files and folders. What cannot be removed stays."""
    if is_folder(path) and not is_link(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        files.remove(Path(path))


def remove_if_empty(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True


def remove_empty_parents(path: str, roots: Collection[str]) -> None:
    """Removes the empty parents that lie inside one of `roots`."""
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
