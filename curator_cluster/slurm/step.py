"""Freeing an allocation whose job has its verdict, while a frozen node keeps the step alive."""

from __future__ import annotations

import contextlib
import os

from curator_cluster.jobdir.writer import AttemptWriter
from curator_cluster.slurm import scontrol


def cut_short(writer: AttemptWriter) -> None:
    """Give the step the shortest time limit. If its tasks end by themselves first, that changes nothing.

    Otherwise Slurm wakes them, sends SIGTERM and at last SIGKILL, so a node that can still clean up does.
    A container has no scontrol. There, the batch script's task epilog sees the file and does the same.
    """
    placement, layout = writer.placement, writer.layout
    if not placement.step or writer.attempts.is_replaced():  # the next attempt's step has the same id
        return
    with contextlib.suppress(OSError):
        layout.attempt.cut_short.touch()
    scontrol.scontrol(["update", f"StepId={placement.job_id}.{placement.step}", "TimeLimit=1"], os.environ)
