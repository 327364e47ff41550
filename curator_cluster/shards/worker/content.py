"""Tells whether a file or a folder has changed: quickly by its stamp, and for certain by its digest."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Iterator, Sequence

OWN_FOLDER = ".shards"  # our files in an output folder
CHUNK = 2**18  # bytes
SECOND = 10**9

# The size in bytes, the modification time and the inode's change time, both in nanoseconds. The change time shows
# an edit whose author has put the modification time back, as `cp -p` does.
Stamp = tuple[int, int, int]


def walk(folder: str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """All that a folder holds at any depth, by relative name and in order. Links to folders are not followed."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name != OWN_FOLDER:
            yield prefix + entry.name, entry
            if entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path, f"{prefix}{entry.name}/")


def sizes_in(folder: str) -> dict[str, int]:
    """The size of each file or link in a folder."""
    files = ((name, entry) for name, entry in walk(folder) if not entry.is_dir(follow_symlinks=False))
    return {name: entry.stat(follow_symlinks=False).st_size for name, entry in files}


def stamp_of(path: str) -> Stamp:
    """A folder has the sum of its files' sizes, and the latest times of all that it holds."""
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode):
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if not stat.S_ISDIR(status.st_mode):
        raise OSError(0, "it is neither a file nor a folder", path)
    inside = [status, *(entry.stat() for _, entry in walk(path))]
    size = sum(one.st_size for one in inside if stat.S_ISREG(one.st_mode))
    return size, max(one.st_mtime_ns for one in inside), max(one.st_ctime_ns for one in inside)


def fresh_stamp_of(path: str) -> Stamp:
    """NFS may answer `stat` from its cache, but asks the server when a file is opened."""
    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    return stamp_of(path)


def to_record(stamp: Stamp) -> Stamp:
    """Lustre counts whole seconds, so a second edit may get the same stamp. One that young must match no other."""
    size, modified, changed = stamp
    is_young = changed % SECOND == 0 and abs(time.time_ns() - changed) < 2 * SECOND
    return size, modified, 0 if is_young else changed


def digest_of(path: str) -> str:
    """A CRC would be quicker, but blind to an edit of data that its own CRC follows, as in gzip."""
    digest = hashlib.sha256()
    if os.path.isdir(path):
        for name, entry in walk(path):
            if entry.is_file():
                digest.update(os.fsencode(name) + b"\0" + digest_of(entry.path).encode())
    else:
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
    return digest.hexdigest()[:32]


def identify(paths: Sequence[str]) -> list[tuple[Stamp, str] | None]:
    """The stamp and the digest of each. None for one that cannot be read, or that changes meanwhile."""

    def of(path: str) -> tuple[Stamp, str] | None:
        try:
            stamp = fresh_stamp_of(path)
            found = to_record(stamp), digest_of(path)
            return found if fresh_stamp_of(path) == stamp else None
        except OSError:
            return None

    return [of(path) for path in paths]
