"""What runs on a worker: one batch of shards.

It travels by value and imports nothing of ours, because the workers of another cluster may lack this package.

It answers through a file of receipts, one line for each step, and not through its result. So all that it did is
known even if a shard hangs, holds the GIL or kills the worker. Removing that file calls the batch off.
"""

from __future__ import annotations

import contextlib
import json
import logging
import numbers
import os
import pickle
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import distributed

BATCH_SECONDS = 0.1  # a batch starts no shard after this long, so only quick shards share one
PARTIAL = ".partial-"  # begins the name of an output that is being written
LONGEST_NAME = 200  # bytes of a name that fit behind that
FUNCTIONS = "curator_cluster_functions"


class Origin(TypedDict):
    """What an output is made from."""

    name: str  # the output's
    size: int
    changed: int
    version: str | None


class Entry(Origin, total=False):
    """A line of the journal, or of a batch's receipts. It has either `counters` or an `error`."""

    counters: dict[str, float]
    error: str
    traceback: str
    tries: int
    slurm_job: str  # of the run that set it aside
    restart: int


class Step(TypedDict, total=False):
    """Any other line of the receipts."""

    batch: int  # in the first line, with `has_nanny`
    has_nanny: bool
    start: int  # the index of a shard that starts, unless the last line follows at once
    seconds: float  # in the last line


class Order(TypedDict):
    run: str
    number: int
    receipts: str
    output: str
    entries: list[Entry]
    function: bytes  # empty once the worker has it
    has_timeout: bool


def run_batch(sources: Sequence[str], order: Order) -> None:
    worker, receipts = distributed.get_worker(), order["receipts"]
    with open(receipts) as file:
        if json.loads(file.readline() or "{}").get("batch", -1) >= order["number"]:
            return  # Dask runs a task again once its worker has died
    _note(receipts, [{"batch": order["number"], "has_nanny": bool(worker.nanny)}], os.O_TRUNC)

    # One object serves all the worker's shards, so a model that it loads stays loaded.
    functions = vars(worker).setdefault(FUNCTIONS, {})
    if order["run"] not in functions and order["function"]:
        functions.setdefault(order["run"], pickle.loads(order["function"]))
    if order["run"] not in functions:
        return
    if order["has_timeout"] and not worker.nanny:
        distributed.secede()  # nothing can end a shard that hangs here, so it must hold none of the worker's threads

    began = time.monotonic()
    last: list[Entry] = []
    for index, (source, entry) in enumerate(zip(sources, order["entries"], strict=True)):
        _note(receipts, [*last, {"start": index}], os.O_APPEND)
        last = []
        # Only now: if the note was slow to write, the client may have given this shard to another worker.
        if index and time.monotonic() - began > BATCH_SECONDS:
            break
        if len(sources) > 1 and hasattr(worker, "curator_cluster_note_input"):  # so that `tasks` names the right one
            worker.curator_cluster_note_input(source)
        last = [_run_shard(functions[order["run"]], source, entry, order)]
    _note(receipts, [*last, {"seconds": time.monotonic() - began}], os.O_APPEND)


def _note(receipts: str, lines: Sequence[Entry | Step], flag: int) -> None:
    """The file is closed each time, because only then does NFS show it to others."""
    with open(os.open(receipts, os.O_WRONLY | flag), "w") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines))


def _run_shard(function: Callable[[Path, Path], object], source: str, entry: Entry, order: Order) -> Entry:
    target = Path(order["output"], entry["name"])
    ending = os.fsdecode(os.fsencode(target.name)[-LONGEST_NAME:])
    partial = target.with_name(f"{PARTIAL}{order['run']}-{order['number']}-{ending}")
    try:
        if os.sep in entry["name"]:
            target.parent.mkdir(parents=True, exist_ok=True)
        began = time.monotonic()
        counters = _counters(function(Path(source), partial))
        if not os.path.lexists(partial):
            raise FileNotFoundError("the function did not write its target: write an empty file if nothing is left")
        if time.monotonic() - began > BATCH_SECONDS:  # for a quicker one, it would cost more than the shard
            _sync(partial)
        os.stat(order["receipts"])  # raises if the shard has been given up meanwhile
        if partial.is_dir() and os.path.lexists(target):  # a folder replaces nothing
            earlier = partial.with_name(f"{partial.name}~")
            os.replace(target, earlier)
            discard(earlier)
        os.replace(partial, target)
    except BaseException as error:  # sys.exit() too, which would end the worker
        logging.getLogger("distributed.worker").warning("The shard %s failed", source, exc_info=True)
        discard(partial)
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        return {**entry, "error": cause[:1000], "traceback": _traceback(error)[-8000:]}
    return {**entry, "counters": counters}


def _traceback(error: BaseException) -> str:
    """cloudpickle sends a script's functions without the name of their file, but their globals keep it."""
    described = traceback.TracebackException.from_exception(error, limit=sys.maxsize)
    for index, (frame, line) in enumerate(traceback.walk_tb(error.__traceback__)):
        if frame.f_code.co_filename == "<dynamic-code>" and "__file__" in frame.f_globals:
            described.stack[index] = traceback.FrameSummary(frame.f_globals["__file__"], line, frame.f_code.co_name)
    return "".join(described.format())


def _counters(returned: object) -> dict[str, float]:
    if not isinstance(returned, Mapping):
        return {}
    counters: dict[str, float] = {}
    for name, value in returned.items():
        number = value.item() if hasattr(value, "item") else value  # NumPy's, CuPy's or PyTorch's
        if not isinstance(number, numbers.Real):
            raise TypeError(f"the counter {name!r} is a {type(value).__name__}: counters must be numbers")
        counters[str(name)] = int(number) if isinstance(number, numbers.Integral) else float(number)
    return counters


def _sync(path: Path) -> None:
    """So that the output is whole after the loss of this node, too."""
    parts = path.rglob("*") if path.is_dir() else [path]
    for part in parts:
        if part.is_file():
            with part.open("rb") as file:
                os.fsync(file.fileno())


def discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def forget(worker: Any, run: str) -> None:
    vars(worker).get(FUNCTIONS, {}).pop(run, None)


def kill(nanny: Any) -> None:
    """The Nanny starts another worker. One of ours has a way of its own, after which it reports no crash."""
    if own_way := nanny.handlers.get("curator_cluster_kill"):
        own_way()
    else:
        os.kill(nanny.pid, signal.SIGKILL)
