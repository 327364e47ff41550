"""A worker's end of its transfer process (transfer_server.py), and the copies of inputs that it has asked for."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from multiprocessing import Pipe
from typing import Any, NamedTuple, TypedDict

import cloudpickle
import distributed

from curator_cluster.shards.worker.content import Stamp, identify

TRANSFERS = "curator_cluster_transfers"  # the worker's attributes: each run's `Transfers`
TRANSFERS_LOCK = "curator_cluster_transfers_lock"
NO_ROOM = "NoRoom"  # begins the cause of a shard that does not fit into the scratch folder
IDLE = 300  # seconds without a shard, after which the script is taken for dead
SLOWEST, LONGEST_WAIT = 100_000, 3600  # bytes a second, and seconds beyond that, after which a transfer is given up
# The process finds modules where the worker does, and then gets its program by value.
START = """
import pickle, sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
sys.path[:], program, arguments = connection.recv()
pickle.loads(program)(connection.fileno(), *pickle.loads(arguments))
"""


class Stores(TypedDict):
    options: dict[str, Mapping[str, Any]]  # by the root of each URL
    hidden: list[str]  # the secrets among those
    work_folders: list[str]  # those that are URLs
    witnesses: list[list[str]]  # a few inputs of each bucket


class Setup(TypedDict):
    run: str
    server: bytes  # the pickled `serve`
    stores: Stores


class Remote(TypedDict):
    """An input in a store."""

    url: str
    address: str  # the same with any login and query
    stamp: Stamp
    is_folder: bool


class Answer(TypedDict, total=False):
    path: str  # of a copy
    digest: str
    identity: tuple[Stamp, str] | None
    uploaded: dict[str, str]  # the digest of each, by its URL
    new_stamp: Stamp  # the input has changed
    cause: str  # of the shard's failure
    is_excused: bool
    unusable: str  # why this worker cannot use a store at all


class Download(NamedTuple):
    source: Remote
    folder: str  # of the copy, which is for the download's owner to remove
    answer: Future[Answer]


def deadline_for(size: int) -> float:
    return LONGEST_WAIT + size / SLOWEST


class Transfers:
    def __init__(self, setup: Setup, local_directory: str) -> None:
        self.scratch = tempfile.mkdtemp(prefix="shards-", dir=local_directory)
        self.users, self.last_used, self.is_closed = 0, time.monotonic(), False
        self.is_short_of_room = False  # then one shard's transfers end before the next one's begin
        self._lock, self._numbers = threading.RLock(), itertools.count()
        self._waiting: dict[int, Future[Answer]] = {}
        self._ahead: dict[str, Download] = {}  # by URL
        self._taken: set[str] = set()
        self._lost: Answer = {"cause": "TransferLost: the worker's transfer process has ended", "is_excused": True}
        self._connection, theirs = Pipe()
        self._ended = threading.Event()
        started = self._waiting[-1] = Future()
        threading.Thread(target=self._run_process, args=(setup, theirs), name="transfers", daemon=True).start()
        started.result(LONGEST_WAIT)

    def ask(self, request: str, **arguments: object) -> Future[Answer]:
        future: Future[Answer] = Future()
        with self._lock:
            if self.is_closed:
                future.set_result(self._lost)
                return future
            self._waiting[number := next(self._numbers)] = future
            with contextlib.suppress(OSError):  # its end answers all requests
                self._connection.send((number, request, arguments))
        return future

    def new_folder(self) -> str:
        return os.path.join(self.scratch, f"{next(self._numbers)}.shard")

    def download(self, source: Remote) -> Download:
        """It may have begun before, unless the input has changed since."""
        with self._lock:
            self._taken.add(url := source["url"])
            if url in self._ahead and self._ahead[url].source["stamp"] != source["stamp"]:
                self.drop([url])
            return self._ahead.pop(url, None) or self._download(source, is_ahead=False)

    def download_ahead(self, sources: Iterable[Remote]) -> None:
        with self._lock:
            for source in () if self.is_short_of_room else sources:
                if source["url"] not in self._taken and source["url"] not in self._ahead:
                    self._ahead[source["url"]] = self._download(source, is_ahead=True)

    def keep(self, download: Download) -> None:
        """For a later batch."""
        with self._lock:
            self._ahead[download.source["url"]] = download

    def drop(self, urls: Iterable[str]) -> None:
        with self._lock:
            dropped = [self._ahead.pop(url) for url in set(urls) if url in self._ahead]
        for download in dropped:
            download.answer.add_done_callback(functools.partial(_remove, download.folder))

    def make_room(self) -> None:
        """Waits for the uploads, and gives up what was downloaded ahead."""
        wait(list(self._waiting.values()), LONGEST_WAIT)
        self.drop(list(self._ahead))

    def _download(self, source: Remote, *, is_ahead: bool) -> Download:
        folder = self.new_folder()
        return Download(source, folder, self.ask("download", source=source, folder=folder, is_ahead=is_ahead))

    def close(self) -> None:
        """The process hears this even if the function has forked, and a child holds the connection too."""
        self.is_closed = True
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)
        self._ended.wait(2)

    def _run_process(self, setup: Setup, theirs: Any) -> None:
        """It is this thread's child, because a timeout ends the programs of the thread that runs a shard."""
        try:
            with theirs:
                words = [sys.executable, "-c", START, str(theirs.fileno())]
                process = subprocess.Popen(words, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            with contextlib.suppress(OSError, EOFError):
                self._connection.send((sys.path, setup["server"], cloudpickle.dumps((self.scratch, setup["stores"]))))
                self._waiting.pop(-1).set_result({})
                self._take_answers()
            self.is_closed = True
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            process.kill()
            if process.wait() > 0:
                self._lost = {"unusable": f"its transfer process exited with code {process.returncode}: see its log"}
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
            with self._lock:
                self.is_closed = True
                self._connection.close()
            while self._waiting:
                self._waiting.popitem()[1].set_result(self._lost)
            self._ended.set()

    def _take_answers(self) -> None:
        while self.users or self._waiting or time.monotonic() - self.last_used < IDLE:
            if self._connection.poll(1):
                number, answer = self._connection.recv()
                self._waiting.pop(number).set_result(answer)


def _remove(folder: str, _: object) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def using(worker: Any, setup: Setup) -> Iterator[Transfers]:
    """Starts the run's process on this worker, unless it is running."""
    lock = vars(worker).setdefault(TRANSFERS_LOCK, threading.Lock())
    with lock:
        known = {run: one for run, one in getattr(worker, TRANSFERS, {}).items() if not one.is_closed}
        transfers = known[setup["run"]] = known.get(setup["run"]) or Transfers(setup, worker.local_directory)
        setattr(worker, TRANSFERS, known)
        transfers.users += 1
    try:
        yield transfers
    finally:
        with lock:
            transfers.users, transfers.last_used = transfers.users - 1, time.monotonic()
        if transfers.is_closed:  # the function may have written on
            shutil.rmtree(transfers.scratch, ignore_errors=True)


def identify_anywhere(paths: Sequence[str], remotes: Mapping[str, Remote], setup: Setup | None) -> list[Answer]:
    """One Dask task. Those among `remotes` are downloaded, and the others are files."""
    if not (setup and remotes):
        return [{"identity": identity} for identity in identify(paths)]
    with using(distributed.get_worker(), setup) as transfers:
        asked = {url: transfers.ask("identify", source=source) for url, source in remotes.items()}
        timeout = deadline_for(sum(source["stamp"][0] for source in remotes.values()))
        return [asked[path].result(timeout) if path in asked else {"identity": identify([path])[0]} for path in paths]
