"""Reading and writing small files that other machines watch."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def publish(
    path: Path,
    data: bytes | Iterable[bytes],
    *,
    mode: int = 0o666,
    reserved: Path | None = None,
    exclusive: bool = False,
) -> None:
    """Write a file whole, by rename, so that no reader sees half of it.

    `reserved` is a file whose blocks were claimed earlier: writing over it works on a full disk.
    With `exclusive` the first writer wins, and any other gets FileExistsError.
    """
    temporary = reserved or path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    flags = os.O_WRONLY | os.O_CREAT | (0 if reserved else os.O_EXCL)
    try:
        with open(os.open(temporary, flags, mode), "wb") as file:
            if mode != 0o666:
                with contextlib.suppress(OSError):  # buckets have no modes
                    os.fchmod(file.fileno(), mode)
            file.writelines([data] if isinstance(data, bytes) else data)
            file.truncate()
            if reserved or exclusive:  # the marker has to outlast a power cut; for the rest, closing is enough
                os.fsync(file.fileno())
        if not exclusive or not _linked(temporary, path):
            os.replace(temporary, path)
    finally:
        remove(temporary)


def _linked(temporary: Path, path: Path) -> bool:
    """A link never replaces a file, on NFS too. False where there are no links, as in a bucket."""
    try:
        os.link(temporary, path)
    except OSError:
        if not is_listed(path):
            return False
        if not os.path.samefile(temporary, path):  # NFS may repeat a call that has worked, and report that failure
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
    return True


def publish_json(path: Path, content: Json, *, reserved: Path | None = None, exclusive: bool = False) -> None:
    publish(path, json.dumps(content, indent=2).encode() + b"\n", reserved=reserved, exclusive=exclusive)


class Damaged(Exception):
    """A file is there, but cannot be read. Unlike one that is missing, it may have held something."""


def load_json(path: Path) -> Json:
    """The file's object, which is empty if there is no such file. Raises `Damaged`."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise Damaged(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise Damaged(f"{path} is damaged")
    return content


def read_json(path: Path) -> Json:
    """For a file that we can do without: a damaged one reads as empty too."""
    try:
        return load_json(path)
    except Damaged:
        return {}


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def is_listed(path: Path) -> bool:
    """Whether a file exists, asked so that NFS cannot remember a "no".

    A failed lookup is cached for up to a minute, and listing the parent drops that cache. So no name
    is looked up before its parent has listed it.
    """
    try:
        return path.name in os.listdir(path.parent)
    except PermissionError:
        return os.path.lexists(path)
    except OSError:
        if path.parent == path or not is_listed(path.parent):
            return False
        with contextlib.suppress(OSError):
            return path.name in os.listdir(path.parent)
        return False


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def read_end(path: Path, size: int, start: int = 0) -> str:
    """At most the last `size` bytes after offset `start`. A file that cannot be read has none."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - size))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def read_start(path: Path, size: int) -> str:
    try:
        with path.open("rb") as file:
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""
