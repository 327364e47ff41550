"""Checks the arguments of `map_shards`, before anything is read or written."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import math
import numbers
import os
from collections.abc import Callable, Mapping

from curator_cluster.errors import BadInput
from curator_cluster.settings import values
from curator_cluster.shards.layout import Layout, default_state
from curator_cluster.shards.listing import Location
from curator_cluster.shards.plan import Choices
from curator_cluster.shards.storage import Storage
from curator_cluster.shards.worker.locations import is_inside, is_url

Time = float | str | datetime.timedelta | None


def layout_of(
    storage: Storage, output: Location, side: Mapping[str, Location] | None, state: Location | None
) -> Layout:
    def real(given: object, what: str) -> str:
        return storage.real_path(storage.access.locate(given, what, is_written=True))

    side = {} if side is None else side
    if not isinstance(side, Mapping) or not all(isinstance(key, str) and key.isidentifier() for key in side):
        raise BadInput(
            f"side={side!r:.80} is not valid: map the function's keywords to folders, as in {{'log': 'logs'}}."
        )
    folder, sides = real(output, "output"), {key: real(given, f"side[{key!r}]") for key, given in side.items()}
    layout = Layout(storage, folder, default_state(folder) if state is None else real(state, "state"), sides)
    if len(set(layout.destinations)) < len(layout.destinations):
        raise BadInput("the output and each side need a folder of their own: their files have the same names.")
    for destination in layout.destinations:
        if is_inside(destination, layout.state):
            raise BadInput(
                f"the state {layout.state} would hold the output {destination}: give it a folder of its own."
            )
        if not is_url(destination) and storage.exists(destination) and not storage.is_folder(destination):
            raise BadInput(f"cannot write to {destination} (it is not a folder): choose another output.")
    return layout


def check_function(function: Callable[..., object], layout: Layout) -> None:
    takes = f"function must take ({', '.join(['source', 'target', *(f'{key}=' for key in layout.sides)])})"
    if not callable(function):
        raise BadInput(f"{takes}, and is a {type(function).__name__}.")
    with contextlib.suppress(ValueError):  # some of Python's own have no signature
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            signature.bind("source", "target", **layout.sides)
        except TypeError as error:
            raise BadInput(f"{takes}: {error}.") from None


def choices_of(orphans: str | None, redo_limit: Time, limit: int | None, max_failed: float) -> Choices:
    if orphans is not None:
        orphans = values.argument("orphans", orphans, values.choice("keep", "remove"))
    if limit is not None:
        limit = values.argument("limit", limit, values.whole(0, 2**62))
    return Choices(orphans, seconds("redo_limit", redo_limit, 0), limit, count("max_failed", max_failed))


def check_others(suffix: object, accept: object) -> None:
    if suffix is not None and (not isinstance(suffix, str) or os.sep in suffix):
        raise BadInput(f"suffix={suffix!r} is not valid: use a file's ending, such as '.parquet'.")
    if not isinstance(accept, bool | str | None):
        raise BadInput(
            f"accept={accept!r:.80} is not valid: use the code from the error or from a dry run, in quotes, or True."
        )


def count(name: str, number: float) -> float:
    if not isinstance(number, numbers.Real) or not float(number) >= 0:
        raise BadInput(f"{name}={number!r} is not valid: use a number from 0 up.")
    return number


def seconds(name: str, given: Time, least: float) -> float | None:
    if given is None or given == math.inf:
        return None
    typed = given.total_seconds() if isinstance(given, datetime.timedelta) else given
    return values.argument(name, f"{typed:f}" if isinstance(typed, float) else typed, values.seconds(least))
