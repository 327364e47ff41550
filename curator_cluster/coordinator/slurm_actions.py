"""Carries out the rules' actions for Slurm, and turns each answer into an event. All of it blocks."""

from __future__ import annotations

import contextlib

from curator_cluster.coordinator.rules import actions, events
from curator_cluster.protocol import timeouts
from curator_cluster.slurm.broker import Broker, Refused


def carry_out(slurm: Broker, action: actions.ForSlurm) -> events.FromSlurm | None:
    match action:
        case actions.QueueNode():
            try:
                return events.NodeQueued(slurm.queue_joiner())
            except Refused as refusal:
                return events.NodeQueued("", str(refusal), refusal.will_pass or refusal.is_submit_limit)
        case actions.ListQueue(awaited):
            with contextlib.suppress(Refused):
                states, reasons = slurm.list_joiners()
                last_words = {job: slurm.last_words(job) for job in awaited if job not in states}
                return events.QueueListed(states, reasons, slurm.never_starting(reasons), last_words)
            return events.QueueListed(None)
        case actions.CheckNodes():
            with contextlib.suppress(Refused):
                return events.NodesChecked(slurm.nodes(timeouts.SCONTROL))
            return events.NodesChecked(None)
        case actions.GiveBack(names):
            try:
                return events.GivenBack(batch_host=slurm.give_back(names))
            except Refused as refusal:
                return events.GivenBack(str(refusal), refusal.will_pass)
        case actions.CancelJoiner(slurm_id):
            with contextlib.suppress(Refused):
                slurm.cancel_joiner(slurm_id)
            return None


def deadline(slurm: Broker, known: int | None) -> int | None:
    """The job's time limit as it is now."""
    with contextlib.suppress(Refused):
        job = slurm.job(timeouts.SCONTROL)
        return (job.end_time or known) if job.has_time_limit else None
    return known
