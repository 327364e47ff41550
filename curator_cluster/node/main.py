"""`curator-cluster run`: the guard, and under it the node's agent."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import importlib
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

from curator_cluster import files, text
from curator_cluster.errors import CLUSTER_FAILED, Outcome, Problem, cluster_failed, how_ended
from curator_cluster.jobdir.job import Layout
from curator_cluster.jobdir.state import Phase
from curator_cluster.jobdir.writer import AttemptWriter
from curator_cluster.machine import resources
from curator_cluster.machine.placement import Placement
from curator_cluster.masking import SECRET_ENV
from curator_cluster.node import guard
from curator_cluster.node.agent import NodeAgent
from curator_cluster.node.context import Node
from curator_cluster.node.scratch import Scratch
from curator_cluster.plan import environment
from curator_cluster.protocol import timeouts
from curator_cluster.settings import Settings


def run(settings: Settings, placement: Placement, environ: Mapping[str, str]) -> int:
    held = guard.hold_signals()
    _open_standard_streams()
    resources.raise_open_files()
    if placement.cpu_set and sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, placement.cpu_set)
    guard.die_after(settings.start_timeout + timeouts.LAST_RESORT)  # should a file system hang already
    layout = Layout.of(settings, placement)
    writer = AttemptWriter(layout, placement)  # now, so that it knows the agent's files from an older job's
    job_environ = {**environ, **environment.for_job(settings, placement, layout, environ)}
    job_environ.pop(SECRET_ENV, None)
    try:
        scratch, problem = _make_scratch(settings, layout, job_environ, placement.label)
    except Problem as fatal:
        return _last_word(fatal.outcome, writer)
    job_environ.update(environment.for_caches(job_environ, scratch.spill / "caches"))
    with contextlib.suppress(OSError):  # a full scratch disk is reported when the key is written
        job_environ.update(environment.for_python(job_environ, scratch.short / "bin"))

    engines = filter(None, (stage.settings.active_engine for stage in settings.each_stage))
    launchers = {engine.name: importlib.import_module(engine.launcher).Launcher for engine in engines}

    async def run_agent(signals: int) -> int:
        code = await NodeAgent(Node(settings, placement, layout, scratch, job_environ), launchers, problem).run(signals)
        guard.die_after(timeouts.REMOVE_SCRATCH)
        scratch.remove()
        return code

    # Not asyncio.run: it would wait for every task and thread, and some may hang on a dead network.
    status = guard.guard(
        lambda signals: asyncio.new_event_loop().run_until_complete(run_agent(signals)),
        held,
        settings.grace_period + timeouts.LAST_RESORT + (timeouts.FORCED_LEAVE if placement.is_joiner else 0),
    )
    guard.die_after(timeouts.REMOVE_SCRATCH)
    if status < 0:
        how = "did not end in time" if status == -signal.SIGALRM else how_ended(status)
        status = _last_word(cluster_failed(f"the agent of {placement.label} {how}."), writer)
    scratch.remove()  # the agent may have been killed, or one of its threads may have written there at the last moment
    if placement.upload and placement.leads:
        guard.die_after(timeouts.REMOVE_SCRATCH)
        _remove_uploads(placement, status)
    return placement.exit_codes.get(status, status)


def _remove_uploads(placement: Placement, status: int) -> None:
    """The platform may start the nodes again after one was lost or preempted. The submitter removes what stays."""
    if placement.secrets_upload and status not in (CLUSTER_FAILED, 128 + signal.SIGTERM):
        files.remove(Path(placement.secrets_upload))
    if not status:
        files.remove(Path(placement.upload))


def _make_scratch(
    settings: Settings, layout: Layout, environ: Mapping[str, str], node: str
) -> tuple[Scratch, Problem | None]:
    """If the user's place fails, another serves for the key, without which the job could not be told why."""
    try:
        return Scratch.create(settings, layout, environ, node), None
    except Problem as problem:
        return Scratch.create(dataclasses.replace(settings, scratch_dir=None), layout, environ, node), problem


def _last_word(outcome: Outcome, writer: AttemptWriter) -> int:
    """End without an agent. A marker that was written before still holds."""
    layout, placement = writer.layout, writer.placement
    if placement.leads:
        outcome, _ = writer.finish(outcome)
    elif not (placement.is_extra_task or placement.is_joiner) and layout.attempt.read_state().phase in (
        None,
        Phase.STARTING,
    ):
        writer.leave_note(outcome)
    text.say(str(outcome))
    return outcome.exit_code


def _open_standard_streams() -> None:
    """If one is closed, a pipe of ours would take its number and be handed to the command."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
