"""Relates locations to each other. A location is an absolute path, or a URL such as `s3://bucket/key`."""

from __future__ import annotations

import posixpath


def is_url(location: str) -> bool:
    return "://" in location


def root_of(location: str) -> str:
    """The scheme and the bucket or host of a URL. A path has none."""
    return "/".join(location.split("/", 3)[:3]) if is_url(location) else ""


def relative(location: str, start: str) -> str:
    """The way from a folder to a location. If no way leads there, as to another bucket, it is the location itself."""
    root = root_of(location)
    if root != root_of(start):
        return location
    return posixpath.relpath(location[len(root) :] or "/", start[len(root) :] or "/")


def resolve(start: str, way: str) -> str:
    """The opposite of `relative`."""
    if is_url(way) or way.startswith("/"):
        return way
    root = root_of(start)
    path = posixpath.normpath(f"{start[len(root) :].rstrip('/')}/{way}")
    return root + path.rstrip("/") if root else path


def is_inside(location: str, folder: str) -> bool:
    """Whether it is that folder, or lies somewhere under it."""
    return location == folder or location.startswith(posixpath.join(folder, ""))


def parents_of(location: str) -> list[str]:
    """The parents of a location or of a relative name, the nearest first."""
    parents = []
    while (location := location.rpartition("/")[0]) and not location.endswith(":/"):
        parents.append(location)
    return parents
