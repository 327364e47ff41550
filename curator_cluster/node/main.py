"""`curator-cluster run`: the guard, and under it the supervisor."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections.abc import Mapping

from curator_cluster import text
from curator_cluster.errors import Outcome, Problem, cluster_failed, how_ended
from curator_cluster.jobdir.job import Layout
from curator_cluster.jobdir.writer import Record
from curator_cluster.machine import resources
from curator_cluster.machine.placement import Placement
from curator_cluster.node import guard
from curator_cluster.node.context import Node
from curator_cluster.node.scratch import Scratch
from curator_cluster.node.supervisor import Supervisor
from curator_cluster.plan import environment
from curator_cluster.settings import SECRET_ENV, Settings

LAST_RESORT = 90  # seconds after the grace period at which the guard kills a node that will not end


def run(settings: Settings, place: Placement, environ: Mapping[str, str]) -> int:
    held = guard.hold_signals()
    _open_standard_streams()
    resources.raise_open_files()
    if place.cpu_set and sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, place.cpu_set)
    layout = Layout.of(settings, place)
    job_environ = {**environ, **environment.for_job(settings, place, layout, environ)}
    job_environ.pop(SECRET_ENV, None)
    try:
        scratch = Scratch.create(settings, layout, job_environ)
    except Problem as problem:
        return _last_word(problem.outcome, layout, place)
    job_environ.update(environment.for_caches(job_environ, scratch.spill / "caches"))
    with contextlib.suppress(OSError):  # a full scratch disk is reported when the key is written
        job_environ.update(environment.for_python(job_environ, scratch.short / "bin"))

    async def live(signals: int) -> int:
        code = await Supervisor(Node(settings, place, layout, scratch, job_environ)).live(signals)
        scratch.remove()
        return code

    # Not asyncio.run: it would wait for every task and thread, and some may hang on a dead network.
    status = guard.guard(
        lambda signals: asyncio.new_event_loop().run_until_complete(live(signals)),
        held,
        settings.grace_period + LAST_RESORT,
    )
    if status < 0:
        scratch.remove()
        reason = f"the supervisor of {place.name} (rank {place.rank}) {how_ended(status)}."
        status = _last_word(cluster_failed(reason), layout, place)
    return place.exit_codes.get(status, status)


def _last_word(outcome: Outcome, layout: Layout, place: Placement) -> int:
    """End without a supervisor. A marker that it wrote before it died still holds."""
    if place.rank == 0 and not place.spare:
        record = Record(layout, place)
        outcome = record.verdict() or outcome
        record.retire()
        record.mark(outcome)
    text.say(str(outcome))
    return outcome.exit_code


def _open_standard_streams() -> None:
    """If one is closed, a pipe of ours would take its number and be handed to the command."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
