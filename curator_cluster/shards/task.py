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


class Order(TypedDict):
    run: str
    number: int
    receipts: str
    output: str
    entries: list[dict[str, Any]]  # for the journal, each with its output's `name`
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

    began, last = time.monotonic(), list[dict[str, Any]]()
    for index, (source, entry) in enumerate(zip(sources, order["entries"], strict=True)):
        if index and time.monotonic() - began > BATCH_SECONDS:
            break
        _note(receipts, [*last, {"start": index}], os.O_APPEND)
        if len(sources) > 1 and hasattr(worker, "curator_cluster_note_input"):  # so that `tasks` names the right one
            worker.curator_cluster_note_input(source)
        last = [{**entry, **_run_shard(functions[order["run"]], source, entry["name"], order)}]
    _note(receipts, [*last, {"seconds": time.monotonic() - began}], os.O_APPEND)


def _note(receipts: str, lines: Sequence[Mapping[str, object]], flag: int) -> None:
    """The file is closed each time, because only then does NFS show it to others."""
    with open(os.open(receipts, os.O_WRONLY | flag), "w") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines))


def _run_shard(function: Callable[[Path, Path], object], source: str, name: str, order: Order) -> dict[str, Any]:
    target = Path(order["output"], name)
    ending = os.fsdecode(os.fsencode(target.name)[-LONGEST_NAME:])
    partial = target.with_name(f"{PARTIAL}{order['run']}-{order['number']}-{ending}")
    try:
        if os.sep in name:
            target.parent.mkdir(parents=True, exist_ok=True)
        began = time.monotonic()
        counters = _counters(function(Path(source), partial))
        if not os.path.lexists(partial):
            raise FileNotFoundError("the function did not write its target: write an empty file if nothing is left")
        if time.monotonic() - began > BATCH_SECONDS:  # for a quicker one, it would cost more than the shard
            _sync(partial)
        os.stat(order["receipts"])  # raises if the shard has been given up meanwhile
        if partial.is_dir() and os.path.lexists(target):  # a folder replaces nothing
            os.replace(target, earlier := partial.with_name(f"{partial.name}~"))
            discard(earlier)
        os.replace(partial, target)
    except BaseException as error:  # sys.exit() too, which would end the worker
        logging.getLogger("distributed.worker").warning("The shard %s failed", source, exc_info=True)
        discard(partial)
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        return {"error": cause[:1000], "traceback": traceback.format_exc()[-8000:]}
    return {"counters": counters}


def _counters(returned: object) -> dict[str, float]:
    counters: dict[str, float] = {}
    for name, value in returned.items() if isinstance(returned, Mapping) else ():
        number = value.item() if hasattr(value, "item") else value  # NumPy's, CuPy's or PyTorch's
        if not isinstance(number, numbers.Real):
            raise TypeError(f"the counter {name!r} is a {type(value).__name__}: counters must be numbers")
        counters[str(name)] = int(number) if isinstance(number, numbers.Integral) else float(number)
    return counters


def _sync(path: Path) -> None:
    """So that the output is whole after the loss of this node, too."""
    for part in path.rglob("*") if path.is_dir() else [path]:
        if part.is_file():
            with part.open("rb") as file:
                os.fsync(file.fileno())


def discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def forget(worker: Any, run: str) -> None:
    vars(worker).get(FUNCTIONS, {}).pop(run, None)


def kill(nanny: Any) -> None:
    """The Nanny starts another worker. One of ours has a way of its own, after which it reports no crash."""
    if own_way := nanny.handlers.get("curator_cluster_kill"):
        own_way()
    else:
        os.kill(nanny.pid, signal.SIGKILL)
