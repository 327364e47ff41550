"""The transfer process: a child of one worker, which downloads inputs and uploads outputs for one run.

A thread of the worker would get the GIL too seldom beside a busy function, and would break a function that forks.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import shutil
import signal
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from curator_cluster.shards.worker import copies
from curator_cluster.shards.worker.content import digest_of, sizes_in
from curator_cluster.shards.worker.locations import root_of
from curator_cluster.shards.worker.store import Store
from curator_cluster.shards.worker.transfers import NO_ROOM, Answer, Remote, Stores

AT_ONCE = 32  # requests of the worker
FIRST_CONTACT = 60  # seconds. The store has answered the script, so its silence may well pass.
SHARE_AHEAD = 0.1  # of the free scratch space: the most that an input may take before its turn


def serve(descriptor: int, scratch: str, stores: Stores) -> None:
    """Answers the worker's requests. When the worker hangs up or dies, it removes the scratch folder and ends."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # Slurm may send these to every process, and running shards still finish
    connection, worker = Connection(descriptor), os.getppid()
    server, sending, threads = Server(scratch, stores), threading.Lock(), ThreadPoolExecutor(AT_ONCE)

    def answer(number: int, request: str, arguments: dict[str, Any]) -> None:
        reply = server.answer(request, arguments)
        with sending:
            connection.send((number, reply))

    try:
        while os.getppid() == worker:  # a child that the function has forked may keep the connection open
            if connection.poll(1):
                threads.submit(answer, *connection.recv())
    finally:
        for _ in range(3):  # a download may still be making files
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


class Server:
    def __init__(self, scratch: str, stores: Stores) -> None:
        self.scratch, self.witnesses, self.work_folders = scratch, stores["witnesses"], stores["work_folders"]
        self._stores = {
            root: Store(root, one, stores["hidden"], FIRST_CONTACT) for root, one in stores["options"].items()
        }
        self._checked: Future[object] = ThreadPoolExecutor(1).submit(self._check)

    def answer(self, request: str, arguments: Mapping[str, Any]) -> Answer:
        try:
            self._checked.result()
            try:
                reply: Answer = getattr(self, request)(**arguments)
            except Exception as error:
                self._raise_if_store_is_to_blame(error)
                reply = {"cause": f"{type(error).__name__}: {_in_words(error)}"}
        except Exception as error:
            reply = {"unusable": _in_words(error)}
        return reply

    # The requests

    def check(self) -> Answer:
        return {}

    def download(self, source: Remote, folder: str, is_ahead: bool) -> Answer:
        size, free = source["stamp"][0], shutil.disk_usage(self.scratch).free
        try:
            if size > free * (SHARE_AHEAD if is_ahead else 1):
                raise OSError(errno.ENOSPC, "")
            path = copies.download(self._store_of(source), source["url"], folder, is_folder=source["is_folder"])
            return {"path": path, "digest": digest_of(path)}
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            if error.errno == errno.ENOSPC:
                return {"cause": f"{NO_ROOM}: {self._no_room(source['url'], size)}"}
            raise

    def finish(self, source: Remote | None, uploads: Mapping[str, str], folders: list[str]) -> Answer:
        """Makes sure that the input has not changed, uploads each path to its URL, and removes the local folders."""
        try:
            if source:
                stamp = copies.stamp_now(self._store_of(source), source["url"])
                if stamp[:2] != source["stamp"][:2]:
                    return {"new_stamp": stamp}
            return {"uploaded": dict(zip(uploads.values(), copies.at_once(self._upload, uploads.items()), strict=True))}
        finally:
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)

    def identify(self, source: Remote) -> Answer:
        store, url, stamp = self._store_of(source), source["url"], source["stamp"]
        return {"identity": copies.identify(store, url, stamp, self.scratch, is_folder=source["is_folder"])}

    # Their parts

    def _upload(self, path_and_url: tuple[str, str]) -> str:
        """Returns the digest."""
        path, url = path_and_url
        inside = [f"/{name}" for name in sizes_in(path)] if os.path.isdir(path) else [""]
        copies.at_once(lambda name: self._store_at(url).upload(path + name, url + name), inside)
        return digest_of(path)

    def _store_at(self, url: str) -> Store:
        return self._stores[root_of(url)]

    def _store_of(self, source: Remote) -> Store:
        store = self._store_at(source["url"])
        store.addresses[source["url"]] = source["address"]
        return store

    def _check(self) -> None:
        """This node may lack the library, the credentials or the network that the script's node has."""
        for url in self.work_folders:
            self._store_at(url).write(f"{url}/probe-{os.path.basename(self.scratch)}", b"")
        for urls in self.witnesses:
            self._read_any(urls)

    def _read_any(self, urls: list[str]) -> None:
        for url in urls[:-1]:
            with contextlib.suppress(OSError):
                self._store_at(url).describe(url)
                return
        self._store_at(urls[-1]).describe(urls[-1])

    def _raise_if_store_is_to_blame(self, error: Exception) -> None:
        """One refused object is a bad shard. If other objects are refused too, the credentials are bad."""
        if isinstance(error, OSError) and (isinstance(error, ConnectionError) or error.errno == errno.ENOPROTOOPT):
            raise error
        self._check()

    def _no_room(self, url: str, size: int) -> str:
        needed, free = math.ceil(size / 2**20), shutil.disk_usage(self.scratch).free // 2**20
        return (
            f"{url} has {needed:,} MiB, and the scratch folder {os.path.dirname(self.scratch)} on "
            f"{socket.gethostname()} has {free:,} MiB free: give the workers a larger one, or run fewer on a node"
        )


def _in_words(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
