"""One Dask task: a batch of shards. Each writes into a private folder, from which the script publishes.

The batch answers through a file of receipts, one line for each step, and not through its result: a worker whose shard
holds the GIL or kills it sends nothing more through Dask. Removing that file calls the batch off. remote_batch.py has
the same for inputs and outputs in a store.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import numbers
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypedDict

import distributed

from curator_cluster.shards.worker.content import Stamp, digest_of, fresh_stamp_of, sizes_in, to_record, walk
from curator_cluster.shards.worker.store_errors import without

BATCH_SECONDS = 0.1  # a batch starts no shard after this long, so only quick shards share one
FUNCTIONS = "curator_cluster_functions"  # the worker's attribute that holds each run's `UserCode`
STARTED_BY = "MAP_SHARDS_WORKER"  # a variable with the worker's id, which marks the programs that it starts
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)  # which Slurm may send to every process of a job


class Input(TypedDict):
    name: str  # of its target
    stamp: Stamp  # when it was listed


class Order(TypedDict):
    run: str
    number: int
    receipts: str  # the file, or a topic of the scheduler's events
    work_folders: list[str]  # one for the output, then one for each of `sides`
    sides: list[str]
    inputs: list[Input]
    code: bytes  # a pickled `UserCode`; empty once the worker has it
    has_timeout: bool


# The lines of the receipts


class Begun(TypedDict):
    batch: int
    nanny: str | None  # its address
    node: str
    mark: str  # in `STARTED_BY`
    thread: int  # as the kernel numbers it


class Started(TypedDict):
    start: int  # the index of a shard that starts, unless `Ended` follows at once


class Written(TypedDict):
    folder: str  # under each work folder
    files: list[dict[str, int | dict[str, int]]]  # for each of those, as in a record
    uploaded: dict[str, str]  # the digest of each that lies in a store, by its URL
    stamp: Stamp
    digest: str
    counters: dict[str, float]
    seconds: float


class Raised(TypedDict):
    cause: str
    traceback: str
    is_excused: bool  # as when a signal to the job has ended a program that the function ran


class Changed(TypedDict):
    new_stamp: Stamp  # the input was not, or did not stay, as it was listed


class Ended(TypedDict):
    batch_seconds: float


Outcome = Written | Raised | Changed
Receipt = Begun | Started | Outcome | Ended


class Call(NamedTuple):
    """One call of the user's function."""

    function: Callable[..., object]
    name: str  # of the target
    folder: str  # the name of its private folders
    folders: list[str]  # their paths: for the output, then for each of `sides`
    sides: list[str]
    in_scratch: Sequence[str] = ()  # those folders whose files will be uploaded
    secrets: Sequence[str] = ()  # of the stores, which no log may show


def private_folder(batch: int, index: int) -> str:
    return f"{batch}-{index}"


def run_batch(sources: Sequence[str], order: Order) -> None:
    worker, receipts = distributed.get_worker(), order["receipts"]
    with open(receipts) as file:
        if json.loads(file.readline() or "{}").get("batch", -1) >= order["number"]:
            return  # Dask runs a task again once its worker has died
    _note(receipts, os.O_TRUNC, [begun(worker, order)])
    if function := load_function(worker, order):
        note = functools.partial(_note, receipts, os.O_APPEND)
        run_each(worker, sources, note, functools.partial(_try_shard, function, order))


def _note(receipts: str, flag: int, lines: Sequence[Receipt]) -> None:
    """The file is closed each time, because only then does NFS show it to others."""
    with open(os.open(receipts, os.O_WRONLY | flag), "w") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines))


def _try_shard(function: Callable[..., object], order: Order, source: str, index: int) -> Outcome:
    name, folder = order["inputs"][index]["name"], private_folder(order["number"], index)
    folders = [os.path.join(work, folder) for work in order["work_folders"]]
    make_folders(folders, name)
    outcome = try_on_file(
        Call(function, name, folder, folders, order["sides"]), source, order["inputs"][index]["stamp"]
    )
    for path in folders if "files" not in outcome else ():
        shutil.rmtree(path, ignore_errors=True)
    return outcome


def begun(worker: Any, order: Order) -> Begun:
    node, thread = os.environ.get("SLURMD_NODENAME") or socket.gethostname(), threading.get_native_id()
    return {"batch": order["number"], "nanny": worker.nanny, "node": node, "mark": worker.id, "thread": thread}


def load_function(worker: Any, order: Order) -> Callable[..., object] | None:
    """One object serves all the worker's shards, so a model that it loads stays loaded. None if it was never sent."""
    codes = vars(worker).setdefault(FUNCTIONS, {})
    if order["run"] not in codes and order["code"]:
        codes.setdefault(order["run"], pickle.loads(order["code"]))
    if order["run"] not in codes:
        return None
    if order["has_timeout"] and worker.nanny:
        os.environ[STARTED_BY] = worker.id
    function: Callable[..., object] = codes[order["run"]].load(worker)
    if order["has_timeout"] and not worker.nanny:
        distributed.secede()  # nothing can end a shard that hangs here, so it must hold none of the worker's threads
    return function


def run_each(
    worker: Any,
    sources: Sequence[str],
    note: Callable[[Sequence[Receipt]], None],
    try_shard: Callable[[str, int], Outcome],
) -> None:
    began = time.monotonic()
    last: list[Outcome] = []
    for index, source in enumerate(sources):
        note([*last, {"start": index}])
        last = []
        # Only now: if the note was slow to write, the client may have given this shard to another worker.
        if index and time.monotonic() - began > BATCH_SECONDS:
            break
        if len(sources) > 1 and hasattr(worker, "curator_cluster_note_input"):  # so that `tasks` names the right one
            worker.curator_cluster_note_input(source)
        last = [try_shard(source, index)]
    note([*last, {"batch_seconds": time.monotonic() - began}])


def make_folders(folders: Sequence[str], name: str) -> None:
    """An error here is the disk's, and not the shard's."""
    for path in folders:
        os.mkdir(path)
        if os.sep in name:
            os.makedirs(os.path.join(path, os.path.dirname(name)))


def try_on_file(call: Call, source: str, listed: Stamp) -> Outcome:
    stamp = None
    try:
        began, stamp = time.monotonic(), fresh_stamp_of(source)
        if stamp[:2] == listed[:2]:
            written = write_outputs(call, source, to_record(stamp), digest_of(source), began)
            if not _has_changed(source, stamp):
                return written
        return {"new_stamp": fresh_stamp_of(source)}
    except BaseException as error:  # sys.exit() too, which would end the worker
        with contextlib.suppress(OSError):
            if stamp and _has_changed(source, stamp):
                return {"new_stamp": fresh_stamp_of(source)}
        return raised(error, source, call.secrets)


def write_outputs(call: Call, source: str, stamp: Stamp, digest: str, began: float) -> Written:
    """Calls the function. `stamp` and `digest` are those of the input."""
    targets = [Path(path, call.name) for path in call.folders]
    counters = _call(call.function, Path(source), targets[0], dict(zip(call.sides, targets[1:], strict=True)))
    files = [_files_in(path, call.name) for path in call.folders]
    if counters is None and not any(files):
        raise FileNotFoundError("the function did not write its target: write it, or return counters")
    if (seconds := time.monotonic() - began) > BATCH_SECONDS:  # for a quicker one, it would cost too much
        _sync([folder for folder in call.folders if folder not in call.in_scratch])
    return {
        "folder": call.folder,
        "files": files,
        "uploaded": {},
        "stamp": stamp,
        "digest": digest,
        "counters": counters or {},
        "seconds": round(seconds, 6),
    }


def _has_changed(source: str, stamp: Stamp) -> bool:
    """`cp -p` over a file moves its change time alone. So does a hard link to it, which a function may well make."""
    now = fresh_stamp_of(source)
    if now[:2] != stamp[:2] or now == stamp:
        return now != stamp
    files = [entry.path for _, entry in walk(source) if entry.is_file()] if os.path.isdir(source) else [source]
    return any(status.st_ctime_ns > stamp[2] and status.st_nlink == 1 for status in map(os.stat, files))


def _call(
    function: Callable[..., object], source: Path, target: Path, sides: dict[str, Path]
) -> dict[str, float] | None:
    worker = os.getpid()
    try:
        returned = function(source, target, **sides)
    except BaseException as error:
        if os.getpid() != worker:
            _end_forked_child(error)
        raise
    if os.getpid() != worker:
        _end_forked_child(SystemExit())
    return _counters(returned)


def _end_forked_child(error: BaseException) -> NoReturn:
    """A child that the function has forked must not go on as a second worker."""
    if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
        os._exit(int(error.code or 0))
    traceback.print_exception(error)
    os._exit(1)


def raised(error: BaseException, source: str, secrets: Sequence[str]) -> Raised:
    trace = without(secrets, _traceback(error))
    logging.getLogger("distributed.worker").warning("The shard %s failed\n%s", source, trace.rstrip())
    cause = type(error).__name__
    with contextlib.suppress(Exception):  # its __str__ is the user's code
        cause = f"{cause}: {error}".removesuffix(": ")
    statuses = [status for number in STOP_SIGNALS for status in (-number, 128 + number)]
    was_stopped = vars(error).get("returncode") in statuses
    # The script keeps less. It masks secrets first, and would not know half of one.
    return {"cause": without(secrets, cause)[:8000], "traceback": trace[-16000:], "is_excused": was_stopped}


def _traceback(error: BaseException) -> str:
    """cloudpickle sends a function without the name of its file, but its globals keep that."""
    described = traceback.TracebackException.from_exception(error, limit=sys.maxsize)
    for index, (frame, line) in enumerate(traceback.walk_tb(error.__traceback__)):
        if frame.f_code.co_filename == "<dynamic-code>" and "__file__" in frame.f_globals:
            described.stack[index] = traceback.FrameSummary(frame.f_globals["__file__"], line, frame.f_code.co_name)
    return "".join(described.format())


def _counters(returned: Any) -> dict[str, float] | None:
    if not hasattr(returned, "items") or hasattr(returned, "columns"):  # a mapping or a Series, but no DataFrame
        return None
    counters: dict[str, float] = {}
    for name, value in returned.items():
        number = value.item() if hasattr(value, "item") else value  # NumPy's, CuPy's or PyTorch's
        if not isinstance(number, numbers.Real):
            raise TypeError(f"the counter {name!r} is a {type(value).__name__}: counters must be numbers")
        if isinstance(number, numbers.Integral) and int(number).bit_length() > 1000:
            raise OverflowError(f"the counter {name!r} is too large")
        counters[str(name)] = int(number) if isinstance(number, numbers.Integral) else float(number)
    return counters


def _files_in(folder: str, target: str) -> dict[str, int | dict[str, int]]:
    """A target that is a folder is published as one piece. Any other folder may be shared with other shards."""
    files: dict[str, int | dict[str, int]] = {}
    for name, entry in walk(folder):
        if entry.is_dir(follow_symlinks=False):
            if name == target:
                files[name] = sizes_in(entry.path)
        elif not name.startswith(target + os.sep):
            files[name] = entry.stat(follow_symlinks=False).st_size
    return files


def _sync(folders: Sequence[str]) -> None:
    """Flushes the outputs to storage, so that they are whole even if this node is lost."""
    for _, entry in (found for folder in folders for found in walk(folder)):
        if entry.is_file(follow_symlinks=False):
            with open(entry.path, "rb") as file:
                os.fsync(file.fileno())
