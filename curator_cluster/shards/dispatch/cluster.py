"""The requests of `map_shards` to the scheduler, the workers and the Nannies, besides running shards."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import cloudpickle
from distributed import Client

from curator_cluster.errors import Problem
from curator_cluster.shards import worker as code_for_workers
from curator_cluster.shards.worker import requests

ASK_TIMEOUT = 5  # seconds for a worker or a Nanny to answer
KEY_MARK = "5a4d5a4d"  # in a task's key, by which calls know each other's batches
BATCH_KEY = re.compile(rf".*-[0-9a-f]{{8}}{KEY_MARK}[0-9a-f]{{16}}")
OVERDUE = "curator-cluster-overdue"  # in the scheduler's metadata: by run, the keys of its overdue batches by worker
RESTART = "curator-cluster-restart"  # the action of an event: a call has restarted this worker for a timeout
CLOSING = ("closing", "closing_gracefully")

cloudpickle.register_pickle_by_value(code_for_workers)


class Cluster:
    def __init__(self, client: Client, run: str) -> None:
        self.client, self.run = client, run
        self._overdue: Mapping[str, list[str]] = {}

    def batch_key(self, function: str, number: int) -> str:
        """Dask takes the part before 32 hexadecimal digits for the kind of the task."""
        return f"{function}-{self.run[:8]}{KEY_MARK}{number:016x}"

    def check(self) -> None:
        if self.client.status != "running":
            raise Problem("the client has lost its cluster. What has finished is kept, so run it again.")

    def threads(self) -> dict[str, int]:
        """The threads of each worker. A worker that takes no task, as when Dask has paused it, has 0."""
        self.check()
        alive, taking = self.client.nthreads(), self.client.sync(self.client.scheduler.ncores_running)
        return {address: taking.get(address, 0) for address in alive}

    def batches_on(self, worker: str) -> set[str]:
        """The keys of any call's."""
        with contextlib.suppress(KeyError):  # it has just left
            keys = self.client.processing([worker]).get(worker, ())
            return {key for key in keys if isinstance(key, str) and BATCH_KEY.fullmatch(key)}
        return set()

    def announce_overdue(self, overdue: Mapping[str, list[str]]) -> None:
        if overdue != self._overdue:
            self.client.set_metadata([OVERDUE, self.run], overdue)
            self._overdue = overdue

    def overdue_of_others(self) -> dict[str, set[str]]:
        """By worker. Those of a call that has died are not running any more, and do not count."""
        found: dict[str, set[str]] = {}
        for run, by_worker in self.client.get_metadata([OVERDUE], {}).items():
            for worker, keys in by_worker.items() if run != self.run else ():
                if running := self.batches_on(worker).intersection(keys):
                    found.setdefault(worker, set()).update(running)
        return found

    def restart(self, worker: str, mark: str) -> bool:
        self.client.log_event(worker, {"action": RESTART})
        return self.ask(requests.restart_worker, mark, workers=[worker], nanny=True)

    def was_ended_on_purpose(self, worker: str) -> bool:
        """Whether its node has left in good order, or another call has restarted it."""
        latest_first = [event for _, event in reversed(self.client.get_events(worker)) if isinstance(event, dict)]
        # Its successor may have the same address.
        since_its_end = itertools.dropwhile(lambda event: event.get("action") != "remove-worker", latest_first)
        own = itertools.takewhile(lambda event: event.get("action") != "add-worker", since_its_end)
        return any(one.get("action") == RESTART or one.get("status") in CLOSING or one.get("expected") for one in own)

    def is_answering(self, nanny: str) -> bool:
        """The scheduler asks, because the script may not reach the nodes."""
        with contextlib.suppress(Exception):
            ask = {"msg": {"op": "identity"}, "workers": [nanny], "callback_timeout": ASK_TIMEOUT}
            return bool(self.client.sync(self.client.scheduler.broadcast, **ask))
        return False

    def ask(
        self, request: Callable[..., None], *arguments: object, workers: Collection[str] | None, nanny: bool = False
    ) -> bool:
        """Returns whether all did it in time. None stands for every worker."""
        program = pickled(request)

        def run(*arguments: object, dask_worker: Any) -> None:
            pickle.loads(program)(dask_worker, *arguments)

        with contextlib.suppress(Exception):
            self.client.run(
                run,
                *arguments,
                workers=workers if workers is None else list(workers),
                nanny=nanny,
                callback_timeout=ASK_TIMEOUT,
            )
            return True
        return False


@functools.cache
def pickled(function: Callable[..., object]) -> bytes:
    return bytes(cloudpickle.dumps(function))


def as_task(function: Callable[..., object], name: str, *arguments: object) -> Callable[[Sequence[str]], Any]:
    """A local function travels by value. `tasks` shows it by this name.

    It holds the arguments after the first, because Dask logs those of a task that fails, and they may have secrets.
    """
    program, held = pickled(function), cloudpickle.dumps(arguments)

    def run(sources: Sequence[str]) -> Any:
        return pickle.loads(program)(sources, *pickle.loads(held))

    run.__name__ = name
    return run
