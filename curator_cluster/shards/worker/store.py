"""Every request to one bucket or host, through fsspec. A request that fails for a passing reason is repeated.

The script uses this, and so does each worker's transfer process. A worker's own process never does.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import random
import re
import secrets
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from curator_cluster.shards.worker import s3_pages, stamps, store_errors
from curator_cluster.shards.worker.content import Stamp
from curator_cluster.shards.worker.libraries import WEB, open_library

Result = TypeVar("Result")

OBJECT_STORES = ("s3", "gs", "abfs", "abfss")  # they have no folders, and an object appears whole
LISTED_WHOLE = (*OBJECT_STORES, "hf")  # in one go. For the others, fsspec would skip a folder that it cannot read.
PATIENCE = 600  # seconds for which a request is repeated
FIRST_CONTACT = 5  # the same, while the store has never answered
FIRST_PAUSE, LONGEST_PAUSE = 0.2, 20  # seconds
PART, MAX_PARTS = 2**24, 9000  # of an upload to S3, which holds four parts in memory
SIGNATURE = re.compile(r"x-(amz|goog)-.*|.*(sig|token|key|expires|policy|accessid).*|s[a-z]|sk[a-z]+", re.IGNORECASE)


class Store:
    def __init__(
        self, root: str, options: Mapping[str, Any], hidden: Sequence[str], first_contact: float = FIRST_CONTACT
    ) -> None:
        """No error shows a text among `hidden`."""
        self.root, self.scheme, self.options, self.hidden = root, root.partition(":")[0], options, hidden
        self.addresses: dict[str, str] = {}  # the web addresses with their logins and queries, by the URL without
        self.hurry = threading.Event()  # once it is set, no request is repeated
        self._library: Any = None
        self._opening = threading.Lock()
        # The clients for SFTP and the like serve one request at a time.
        self._turn = contextlib.nullcontext() if self.scheme in (*WEB, *LISTED_WHOLE) else threading.Lock()
        self._patience = first_contact
        self._given_up: OSError | None = None

    # Reading

    def describe(self, url: str) -> stamps.Found | None:
        """None if nothing is there."""
        try:
            info = self._request(url, lambda fs, key: fs.info(key))
        except FileNotFoundError:
            return None
        if info["type"] == "directory":
            return self.find(url) or None
        query = urllib.parse.parse_qsl(urllib.parse.urlsplit(self.addresses.get(url, "")).query, keep_blank_values=True)
        return stamps.of_object(info, "".join(f"&{key}={one}" for key, one in query if not SIGNATURE.fullmatch(key)))

    def children(self, url: str) -> dict[str, Stamp | None]:
        """What lies directly in a folder. A folder among them has a `/` at the end of its name, and no stamp."""
        listed = self._list(url, at_any_depth=False)
        return dict(
            (f"{name.rstrip('/')}/", None) if info["type"] == "directory" else (name, stamps.of_object(info))
            for name, info in listed
        )

    def find(self, url: str) -> dict[str, Stamp]:
        """The objects in a folder at any depth, by their relative names."""
        if self.scheme in LISTED_WHOLE:
            listed = self._list(url, at_any_depth=True)
            return {name: stamps.of_object(info) for name, info in listed if not name.endswith("/")}
        found: dict[str, Stamp] = {}
        for name, stamp in self.children(url).items():
            inside = {"": stamp} if stamp else self.find(f"{url}/{name[:-1]}")
            found |= {name + inner: one for inner, one in inside.items()}
        return found

    def _list(self, url: str, *, at_any_depth: bool) -> Iterable[tuple[str, Any]]:
        """Each relative name, with fsspec's description."""

        def request(fs: Any, key: str) -> list[tuple[str, Any]]:
            found = fs.find(key, detail=True) if at_any_depth else fs.ls(key, detail=True)
            prefix, infos = f"{key.rstrip('/')}/", found.values() if isinstance(found, dict) else found
            inside = (one for one in infos if isinstance(one, dict) and one["name"].startswith(prefix))
            named = ((info["name"][len(prefix) :], info) for info in inside if info["name"] != prefix)
            return [(name, _behind_link(fs, prefix + name) if info["type"] == "link" else info) for name, info in named]

        if self.scheme == "s3":
            return s3_pages.objects(
                functools.partial(self._call_s3, url),
                f"{url}/"[len(self.root) + 1 :],
                self.hurry,
                at_any_depth=at_any_depth,
            )
        try:
            return self._request(url, request)
        except FileNotFoundError:
            return []

    def require_bucket(self) -> None:
        """The libraries tell no empty folder from a missing bucket. A user may be allowed a folder, and not to ask."""
        try:
            if self.scheme == "s3":  # an older s3fs takes an empty bucket for a missing one
                self._call_s3(self.root, "head_bucket")
            elif self.scheme in OBJECT_STORES:
                self._request(self.root, lambda fs, key: fs.info(key))
        except FileNotFoundError:
            raise OSError(errno.ENODEV, "there is no such bucket: create it, or correct the URL", self.root) from None
        except OSError:
            return

    def read(self, url: str) -> bytes:
        return bytes(self._request(url, lambda fs, key: fs.cat_file(key)))

    def download(self, url: str, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # By itself, s3fs would hold several parts of 50 MiB in memory, for every worker of the node.
        streams = {"max_concurrency": self.options.get("max_concurrency", 1)} if self.scheme == "s3" else {}
        self._request(url, lambda fs, key: fs.get_file(key, path, **streams))

    # Writing. No call opens a file of fsspec's, which would publish a cut object after an exception.

    def write(self, url: str, data: bytes) -> None:
        self._put(url, lambda fs, key: fs.pipe_file(key, data))

    def upload(self, path: str, url: str) -> None:
        parts = {"chunksize": max(PART, os.path.getsize(path) // MAX_PARTS)} if self.scheme == "s3" else {}
        self._put(url, lambda fs, key: fs.put_file(path, key, **parts))

    def _put(self, url: str, put: Callable[[Any, str], object]) -> None:
        def by_renaming(fs: Any, key: str) -> None:
            fs.makedirs(folder := os.path.dirname(key), exist_ok=True)
            put(fs, temporary := f"{folder}/.partial-{secrets.token_hex(4)}")
            fs.mv(temporary, key)

        self._request(url, put if self.scheme in OBJECT_STORES else by_renaming)

    def move(self, source: str, target: str, size: int) -> Stamp:
        """The store copies the bytes itself. Returns the stamp that they have in their new place."""

        def copy(fs: Any, key: str) -> None:
            if self.scheme in OBJECT_STORES:
                fs.cp_file(self._key(fs, source), key)
            else:
                fs.makedirs(os.path.dirname(key), exist_ok=True)
                fs.mv(self._key(fs, source), key)

        def copied(fs: Any, key: str) -> Stamp:
            if (stamp := stamps.of_object(fs.info(key)))[0] != size:  # Azure may answer before its copy is complete
                raise TimeoutError(f"the copy has {stamp[0]} bytes of {size}")
            return stamp

        self._request(target, copy)
        stamp = self._request(target, copied)
        self.remove(source)
        return stamp

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(url, lambda fs, key: fs.rm_file(key))

    def remove_empty_folder(self, url: str) -> None:
        if self.scheme not in OBJECT_STORES and not self.find(url):
            with contextlib.suppress(OSError):
                self._request(url, lambda fs, key: [fs.rmdir(one) for one, _, _ in fs.walk(key, topdown=False)])

    def abort_uploads(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """S3 bills the parts of an unfinished upload for ever. Google and Azure drop them within a week."""
        uploads = list(s3_pages.open_uploads(functools.partial(self._call_s3, folder))) if self.scheme == "s3" else []
        for key, upload in uploads:
            if (url := f"{self.root}/{key}").startswith(f"{folder}/") and is_ours(url):
                with contextlib.suppress(FileNotFoundError):
                    self._call_s3(url, "abort_multipart_upload", Key=key, UploadId=upload)

    def _call_s3(self, url: str, method: str, **arguments: str) -> Any:
        bucket = self.root.rpartition("/")[2]
        return self._request(url, lambda fs, _: fs.call_s3(method, Bucket=bucket, **fs.req_kw, **arguments))

    # Requests

    def _request(self, url: str, request: Callable[[Any, str], Result]) -> Result:
        """`request` gets the library's file system, and the library's name for the URL."""
        began, pause = time.monotonic(), FIRST_PAUSE
        while not self._given_up:
            try:
                with self._turn:
                    fs = self._open()
                    result = request(fs, self._key(fs, url))
                self._patience = PATIENCE
                return result
            except Exception as error:
                translated = store_errors.translated(error, url, self.hidden)
                is_passing = isinstance(translated, ConnectionError)
                if not is_passing or store_errors.status_of(error):
                    self._patience = PATIENCE
            if not is_passing:
                raise translated
            is_late = time.monotonic() - began > self._patience
            if is_late or self.hurry.wait(pause * random.uniform(0.5, 1.5)):
                self._given_up = translated  # or each step of the clean-up would wait as long again
            pause = min(2 * pause, LONGEST_PAUSE)
        raise ConnectionError(self._given_up.errno, self._given_up.strerror, self._given_up.filename)

    def _key(self, fs: Any, url: str) -> str:
        if self.scheme in WEB:
            return urllib.parse.quote(self.addresses.get(url, url), safe="%/:=&?~+!$,;'@()*[]")
        key: str = fs._strip_protocol(url)
        if not key.endswith(url[len(self.root) + 1 :]):
            raise ValueError("the library reads a part of this name as something else, as after # or ?")
        return key

    def _open(self) -> Any:
        with self._opening:
            if self._library is None:
                self._library = open_library(self.root, self.options)
            return self._library


def _behind_link(fs: Any, key: str) -> Any:
    try:
        return fs.info(key)
    except FileNotFoundError:  # which would read as an empty folder
        raise ValueError(f"{key} is a link that leads nowhere") from None
