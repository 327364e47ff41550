"""Reads the paths and URLs that the user gives, and knows the `storage_options` and the secrets of each store."""

from __future__ import annotations

import os
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import fsspec

from curator_cluster import masking, text
from curator_cluster.errors import BadInput, suggestion
from curator_cluster.jobdir.job import absolute
from curator_cluster.shards.worker import copies
from curator_cluster.shards.worker.copies import Item, Result
from curator_cluster.shards.worker.libraries import WEB
from curator_cluster.shards.worker.locations import is_url, resolve, root_of
from curator_cluster.shards.worker.store import Store
from curator_cluster.shards.worker.store_errors import EXTRAS

URL = re.compile(r"([A-Za-z][\w+.-]+):(//?|:(?=\w+:/))(.*)", re.DOTALL)  # Path() leaves one slash of the two
AROUND_URL = "\ufeff \t\r\n\"'"  # as on a line of a list of URLs
REQUESTS_AT_ONCE = 32
SAME_SCHEME = {"s3a": "s3", "gcs": "gs", "az": "abfs"}
READ_ONLY = (*WEB, "hf")
SECRET_OPTION = re.compile(rf"{masking.SECRET_NAME.pattern}|connection_string|cookie", re.IGNORECASE)


class Access:
    def __init__(self, options: object = None) -> None:
        if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
            raise BadInput(f"storage_options must be a dictionary for fsspec, and is a {type(options).__name__}.")
        given: Mapping[str, Any] = options or {}
        self._keyed: dict[str, Mapping[str, Any]] = {
            _normal_key(key): value for key, value in given.items() if _is_for_one_store(key, value)
        }
        self._plain = {key: value for key, value in given.items() if not _is_for_one_store(key, value)}
        self.secrets = dict(_secrets_in(given))  # by a name for each
        self.roots: set[str] = set()  # of the URLs that the user has given
        self.addresses: dict[str, str] = {}  # the web addresses with a login or a query, by the URL without
        self._stores: dict[str, Store] = {}
        self._lock = threading.Lock()

    def locate(self, given: object, what: str, *, is_written: bool = False) -> str:
        """An absolute path, or a URL with no secret in it."""
        typed = text_of(given, what)
        if not (url := URL.fullmatch(typed.strip(AROUND_URL))):
            return str(absolute(typed))
        scheme, rest = _scheme_of(url, what), url[3]
        if scheme in ("file", "local"):
            return str(absolute(rest if url[2] == "//" else f"/{rest}"))
        if is_written and scheme in READ_ONLY:
            raise BadInput(f"{what} is on {scheme}://, which map_shards can only read: choose a bucket or a folder.")
        location = self._of_web(scheme, rest) if scheme in WEB else _of_bucket(scheme, rest, what)
        self.roots.add(root := root_of(location))
        if own_options := getattr(given, "storage_options", None):  # of a UPath
            self._keyed.setdefault(root, dict(own_options))
            self.secrets |= _secrets_in({root: own_options})
        return location

    def _of_web(self, scheme: str, rest: str) -> str:
        try:
            parts = urllib.parse.urlsplit(f"{scheme}://{rest}")
        except ValueError as error:
            raise BadInput(f"{masking.short(f'{scheme}://{rest}', 300)} is no valid URL ({error}).") from None
        location = f"{scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path}"
        if not (parts.hostname and parts.path) or parts.path.endswith("/") or "*" in parts.path:
            raise BadInput(f"{location} names no file, and a web server lists none: give a list with each file's URL.")
        if parts.query or "@" in parts.netloc:
            self.addresses[location] = parts._replace(fragment="").geturl()
        return location

    def options_for(self, root: str) -> Mapping[str, Any]:
        """Options go only where they were meant to, as a token for one service must not reach another."""
        scheme = root.partition(":")[0]
        if scheme in WEB and root not in self.roots:  # an earlier call has named it
            return self._keyed.get(root, {})
        schemes = {one.partition(":")[0] for one in self.roots}
        meant = schemes - {*WEB} or schemes
        if self._plain and len(meant) > 1 and meant != {*WEB}:
            example = ", ".join(f'"{one}": {{...}}' for one in sorted(meant))
            raise BadInput(
                f"the URLs are of several kinds, so storage_options must say which it is for: {{{example}}}."
            )
        return {**(self._plain if scheme in meant else {}), **self._keyed.get(scheme, {}), **self._keyed.get(root, {})}

    def store_of(self, url: str) -> Store:
        with self._lock:
            if (root := root_of(url)) not in self._stores:
                self._stores[root] = Store(root, self.options_for(root), list(self.secrets.values()))
                self._stores[root].addresses = self.addresses
            return self._stores[root]

    def at_once(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return copies.at_once(function, items, REQUESTS_AT_ONCE, on_interrupt=self.hurry)

    def is_beyond_reach(self, error: OSError) -> bool:
        """For the input of another call, which may have had other credentials or another network."""
        root = root_of(str(error.filename))
        return isinstance(error, PermissionError) or bool(root and root not in self.roots)

    def hurry(self) -> None:
        """From now on, no request that fails is repeated."""
        with self._lock:
            for store in self._stores.values():
                store.hurry.set()


def text_of(given: object, what: str) -> str:
    if getattr(given, "protocol", None) and hasattr(given, "storage_options"):  # a UPath
        return str(given)
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise BadInput(f"{what} must be a path or a URL, not {given!r:.80}.")
    return os.fsdecode(given)


def _scheme_of(url: re.Match[str], what: str) -> str:
    scheme = SAME_SCHEME.get(url[1].lower(), url[1].lower())
    if scheme not in WEB and re.search(r"::\w+:/", url[0]):
        raise BadInput(f"{what} is a chain of URLs, which map_shards does not take: give the store's own URL.")
    if scheme == "memory":
        raise BadInput(f"{what} is on memory://, which no other process sees: choose a bucket or a folder.")
    if scheme not in (*fsspec.available_protocols(), *fsspec.registry):
        raise BadInput(f"{what} begins with {scheme}://, which fsspec does not know: {suggestion(scheme, EXTRAS)}")
    return scheme


def _of_bucket(scheme: str, rest: str, what: str) -> str:
    bucket, _, key = rest.partition("/")
    if ":" in bucket.rpartition("@")[0]:
        raise BadInput(f"the URL of {what} holds a password, which would be recorded: pass it in storage_options.")
    if not bucket or re.search(r"[*?]", bucket):
        raise BadInput(f"{what} names no single bucket in {scheme}://{text.short(rest, 100)}: put one after the //.")
    return resolve(f"{scheme}://{bucket}", key.lstrip("/").replace("://", ":/"))


def _is_for_one_store(key: str, value: object) -> bool:
    return isinstance(value, Mapping) and (is_url(key) or key.lower() in fsspec.available_protocols())


def _normal_key(key: str) -> str:
    scheme, _, rest = key.partition("://")
    scheme = SAME_SCHEME.get(scheme.lower(), scheme.lower())
    if "/" in (bucket := rest.strip("/")):
        raise BadInput(f"storage_options has a key with a folder: use the bucket, {root_of(f'{scheme}://{bucket}')}.")
    return f"{scheme}://{bucket}" if bucket else scheme


def _secrets_in(value: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each is named after all the keys that lead to it. A bucket among those does not make it a secret."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _secrets_in(inner, (*keys, str(key)))
    elif isinstance(value, str) and len(value) >= masking.SHORTEST_GUESSED:
        option = "_".join(key for key in keys if not is_url(key))
        if SECRET_OPTION.search(option):
            yield "_".join(("storage_options", *keys)), value
