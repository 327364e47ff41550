"""One Dask task: a batch of shards whose inputs or outputs lie in a store. It shares no folder with the script.

The function works in the worker's scratch folder. The transfer process brings the next batch's inputs meanwhile, and
uploads the outputs to the run's work folder in the store while the next batch runs. The receipts go through the
scheduler, and a shard starts only once the scheduler has its receipt.
"""

from __future__ import annotations

import errno
import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypedDict, cast

import distributed
from distributed.utils import sync

from curator_cluster.shards.worker import batch
from curator_cluster.shards.worker.batch import Order, Outcome, Raised, Receipt, Written
from curator_cluster.shards.worker.content import OWN_FOLDER, Stamp, walk
from curator_cluster.shards.worker.locations import is_url
from curator_cluster.shards.worker.transfers import (
    LONGEST_WAIT,
    NO_ROOM,
    Answer,
    Download,
    Remote,
    Setup,
    Transfers,
    deadline_for,
    using,
)


class RemoteOrder(TypedDict):
    setup: Setup
    remotes: dict[str, Remote]  # the inputs that are no files, by URL
    ahead: list[Remote]  # inputs of a later batch
    dropped: list[str]  # inputs that were announced as `ahead`, and that another worker has got
    is_last: bool  # no batch follows yet. So this one waits for its uploads, or its worker would look idle.


class Message(TypedDict, total=False):
    batch: int
    receipts: Sequence[Receipt]
    index: int  # of the shard that `finish` is about
    finish: Answer
    unusable: str


def run_remote_batch(sources: Sequence[str], order: Order, remote: RemoteOrder) -> None:
    worker = distributed.get_worker()
    with using(worker, remote["setup"]) as transfers:
        RemoteBatch(worker, transfers, order, remote).run(sources)


class RemoteBatch:
    def __init__(self, worker: Any, transfers: Transfers, order: Order, remote: RemoteOrder) -> None:
        self.worker, self.transfers, self.order, self.remote = worker, transfers, order, remote
        self._downloads: dict[str, Download] = {}  # by URL, until the shard has had its try
        self._finishing: list[Future[Answer]] = []
        self._is_alone = transfers.is_short_of_room and transfers.users == len(order["inputs"]) == 1  # in scratch

    def run(self, sources: Sequence[str]) -> None:
        transfers, remotes = self.transfers, self.remote["remotes"]
        transfers.drop(self.remote["dropped"])
        if transfers.is_short_of_room:
            transfers.make_room()
        for url, source in remotes.items():
            self._downloads[url] = transfers.download(source)
        transfers.download_ahead(self.remote["ahead"])
        try:
            self._note([batch.begun(self.worker, self.order)])
            if not (function := batch.load_function(self.worker, self.order)):
                return
            answers = [transfers.ask("check").result(LONGEST_WAIT), *map(self._downloaded, remotes.values())]
            if why := next(filter(None, (answer.get("unusable") for answer in answers)), None):
                self._tell({"batch": self.order["number"], "unusable": why, "receipts": [{"batch_seconds": 0}]})
                return
            batch.run_each(self.worker, sources, self._note, functools.partial(self._try_shard, function))
        finally:
            for download in self._downloads.values():
                transfers.keep(download)
        if self.remote["is_last"] or self.worker.status.name != "running":
            wait(self._finishing, LONGEST_WAIT)

    def _downloaded(self, source: Remote) -> Answer:
        """A download that was ahead of its turn may have failed for that reason."""
        url, timeout = source["url"], deadline_for(source["stamp"][0])
        if "cause" in self._downloads[url].answer.result(timeout):
            self._downloads[url] = self.transfers.download(source)
        return self._downloads[url].answer.result(timeout)

    def _note(self, receipts: Sequence[Receipt]) -> None:
        self._tell({"batch": self.order["number"], "receipts": receipts})

    def _tell(self, message: Message) -> None:
        event = {"topic": self.order["receipts"], "msg": json.dumps(message)}
        sync(self.worker.loop, self.worker.scheduler.log_event, callback_timeout=LONGEST_WAIT, **event)

    def _try_shard(self, function: Callable[..., object], source: str, index: int) -> Outcome:
        order, remote = self.order, self.remote["remotes"].get(source)
        name, private = order["inputs"][index]["name"], batch.private_folder(order["number"], index)
        folders, urls = self._private_folders(private)
        batch.make_folders([folder for folder in folders if folder not in urls], name)
        function, secrets = self._without_links(function, folders, urls), self.remote["setup"]["stores"]["hidden"]
        call = batch.Call(function, name, private, folders, order["sides"], [*urls], secrets)
        in_scratch = [*urls, self._downloads[source].folder] if remote else [*urls]
        outcome = self._try(call, source, order["inputs"][index]["stamp"])
        if "files" not in outcome:
            for folder in {*folders, *in_scratch}:
                shutil.rmtree(folder, ignore_errors=True)
            return self._explained(cast(Raised, outcome), urls) if "cause" in outcome else outcome
        uploads = _uploads_of(cast(Written, outcome), folders, urls)
        finishing = self.transfers.ask("finish", source=remote, uploads=uploads, folders=in_scratch)
        finishing.add_done_callback(functools.partial(self._finished, index))
        self._finishing.append(finishing)
        return outcome

    def _private_folders(self, name: str) -> tuple[list[str], dict[str, str]]:
        """One for each destination; and for those that stand in for a folder in a store, its URL."""
        folders, urls = [], {}
        for work in self.order["work_folders"]:
            folders.append(self.transfers.new_folder() if is_url(work) else f"{work}/{name}")
            if is_url(work):
                urls[folders[-1]] = f"{work}/{name}"
        return folders, urls

    def _try(self, call: batch.Call, source: str, listed: Stamp) -> Outcome:
        copy: Answer = self._downloads.pop(source).answer.result() if source in self._downloads else {}
        if "cause" in copy:
            return {"cause": copy["cause"], "traceback": "", "is_excused": False}
        try:
            batch.make_folders(call.in_scratch, call.name)
            if not copy:
                return batch.try_on_file(call, source, listed)
            return batch.write_outputs(call, copy["path"], listed, copy["digest"], time.monotonic())
        except BaseException as error:
            raised = batch.raised(error, source, call.secrets)
        remote = self.remote["remotes"].get(source)
        now = self.transfers.ask("finish", source=remote, uploads={}, folders=[]).result(LONGEST_WAIT)
        if "new_stamp" in now:
            return {"new_stamp": now["new_stamp"]}
        return _replaced(raised, {copy.get("path", source): source})

    def _explained(self, raised: Raised, urls: dict[str, str]) -> Raised:
        """Names each output as the user knows it, and excuses what the transfers are to blame for."""
        if is_full := f"[Errno {errno.ENOSPC}]" in raised["cause"]:
            raised["cause"] += f" (the function works in the scratch folder {self.worker.local_directory})"
        if is_full or raised["cause"].startswith(NO_ROOM):
            self.transfers.is_short_of_room = True
            raised["is_excused"] |= not self._is_alone
        raised["is_excused"] |= self.transfers.is_closed  # which has removed the scratch folder
        destinations = {folder: url.rpartition(f"/{OWN_FOLDER}/")[0] for folder, url in urls.items()}
        return _replaced(raised, destinations)

    def _without_links(
        self, function: Callable[..., object], folders: Sequence[str], uploaded: Collection[str]
    ) -> Callable[..., object]:
        """A store has no links, and a link into the scratch folder would soon lead nowhere."""
        scratch = os.path.join(os.path.realpath(self.transfers.scratch), "")

        def call(*arguments: object, **sides: object) -> object:
            returned = function(*arguments, **sides)
            for folder in folders:
                for link in [entry.path for _, entry in walk(folder) if entry.is_symlink()]:
                    if (real := os.path.realpath(link)).startswith(scratch) or folder in uploaded:
                        os.unlink(link)
                        (shutil.copytree if os.path.isdir(real) else shutil.copyfile)(real, link)
            return returned

        return call

    def _finished(self, index: int, finishing: Future[Answer]) -> None:
        message: Message = {"batch": self.order["number"], "index": index, "finish": finishing.result()}
        self.worker.log_event(self.order["receipts"], json.dumps(message))


def _uploads_of(written: Written, folders: Sequence[str], urls: dict[str, str]) -> dict[str, str]:
    """The URL for each path. A store has no empty folders, so those are taken out of `written`."""
    uploads = {}
    for folder, files in zip(folders, written["files"], strict=True):
        for name in list(files) if folder in urls else ():
            if files[name] == {}:
                del files[name]
            else:
                uploads[f"{folder}/{name}"] = f"{urls[folder]}/{name}"
    return uploads


def _replaced(raised: Raised, urls: dict[str, str]) -> Raised:
    for path in sorted(urls, key=len, reverse=True):
        raised["cause"] = raised["cause"].replace(path, urls[path])
        raised["traceback"] = raised["traceback"].replace(path, urls[path])
    return raised
