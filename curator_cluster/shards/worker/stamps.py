"""Makes an object's stamp from what a listing says of it: its size, a number for its version, and how sure that is."""

from __future__ import annotations

import email.utils
import hashlib
import re
import time
from collections.abc import Mapping
from typing import Any

from curator_cluster.shards.worker.content import OWN_FOLDER, Stamp

# The last number of the stamp. A file on a disk has a time there, which is never negative.
BY_CONTENT = -1  # an object with the same stamp has the same bytes, wherever it lies
BY_VERSION = -2  # the object with this URL has the same bytes for as long as it has this stamp
UNSURE = -3  # only its digest can tell

CHECKSUMS = ("md5Hash", "xet_hash", "blob_id", "Content-MD5", "Digest")
VERSIONS = ("ETag", "etag", "generation")
TIMES = ("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "updated")
ETAG_OF_S3 = re.compile(r"[0-9a-f]{32}(-\d+)?")  # equal bytes may get two of these, but other bytes never get the same
YOUNG = 2  # seconds. A time in whole seconds that is so recent may yet be that of another edit.

# What a URL leads to: an object, or a folder with the stamp of each object in it, by its relative name.
Found = Stamp | dict[str, Stamp]


def of_object(info: Mapping[str, Any], query: str = "") -> Stamp:
    """`query` is the part of a web address that may choose among several contents."""
    size = info.get("size") or 0
    version = str(_first(info, VERSIONS) or "").strip('"')
    if checksum := version if ETAG_OF_S3.fullmatch(version) else _first(info, CHECKSUMS):
        return size, _number(str(checksum)), BY_CONTENT
    if version:
        return size, _number(version + query), BY_VERSION
    changed = _first(info, TIMES)
    return size, _number(f"{changed}{query}"), BY_VERSION if changed and not _is_young(changed) else UNSURE


def of_found(found: Found) -> Stamp:
    if not isinstance(found, dict):
        return found
    inside = sorted(data_in(found).items())
    version = _number(repr([(name, stamp[:2]) for name, stamp in inside]))
    return sum(stamp[0] for _, stamp in inside), version, min((stamp[2] for _, stamp in inside), default=UNSURE)


def data_in(folder: dict[str, Stamp]) -> dict[str, Stamp]:
    return {name: stamp for name, stamp in folder.items() if OWN_FOLDER not in name.split("/")}


def _first(info: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next(filter(None, map(info.get, keys)), None)


def _number(version: str) -> int:
    return int.from_bytes(hashlib.blake2b(version.encode(), digest_size=7).digest(), "big")


def _is_young(changed: Any) -> bool:
    if isinstance(changed, str):
        parsed = email.utils.parsedate_tz(changed)
        changed = email.utils.mktime_tz(parsed) if parsed else 0
    seconds: float = changed.timestamp() if hasattr(changed, "timestamp") else changed
    return abs(time.time() - seconds) < YOUNG
