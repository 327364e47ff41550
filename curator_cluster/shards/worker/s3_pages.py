"""Reads the listings of S3 page by page. `call` makes one request, and repeats it if need be.

s3fs would start anew after one throttled page, and for an empty folder it would list all of the parent.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any


def objects(
    call: Callable[..., Any], prefix: str, interrupted: threading.Event, *, at_any_depth: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each name after the prefix, with a description like fsspec's."""
    asked = {"Prefix": prefix} | ({} if at_any_depth else {"Delimiter": "/"})
    while True:
        try:
            page = call("list_objects_v2", **asked)
        except FileNotFoundError:  # the bucket
            return
        for folder in page.get("CommonPrefixes", ()):
            yield folder["Prefix"][len(prefix) : -1], {"type": "directory"}
        for one in page.get("Contents", ()):
            if one["Key"] != prefix:
                yield one["Key"][len(prefix) :], {"type": "file", "size": one["Size"], **one}
        if not page.get("IsTruncated"):
            return
        if interrupted.is_set():
            raise InterruptedError("the listing was interrupted")
        asked["ContinuationToken"] = page["NextContinuationToken"]


def open_uploads(call: Callable[..., Any]) -> Iterator[tuple[str, str]]:
    """The key and the id of each in the whole bucket, because MinIO takes no prefix but a whole key."""
    asked: dict[str, str] = {}
    while True:
        page = call("list_multipart_uploads", **asked)
        yield from ((upload["Key"], upload["UploadId"]) for upload in page.get("Uploads", ()))
        if not page.get("IsTruncated"):
            return
        asked = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
