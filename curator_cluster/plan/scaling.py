"""Decides whether a job can change its size, and words the refusal if it cannot."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.errors import BadInput
from curator_cluster.machine.placement import Placement
from curator_cluster.settings import Settings

NAMES = {"local": "this machine", "ssh": "SSH hosts", "vertex": "Vertex AI", "skypilot": "SkyPilot"}
JOINABLE = ("slurm", "local", "ssh")


def platform_refusal(platform: str, *, needs_slurm: bool) -> str:
    if platform not in JOINABLE:
        return f"a job on {NAMES.get(platform, platform)} cannot change its size: submit it with other num_nodes."
    if needs_slurm and platform != "slurm":
        hint = "add one with `curator-cluster run --join JOB`, and end that to take it out again."
        return f"a job on {NAMES[platform]} cannot get or give back nodes by itself: {hint}"
    return ""


def refusal(settings: Settings, placement: Placement, *, needs_slurm: bool) -> str:
    """Empty if there is none. Only to take in a joiner, or to let one go, a job needs no Slurm."""
    for stage in settings.each_stage:
        if not stage.settings.can_resize:
            part = f"stage {stage.name}" if stage.name else "the job"
            return f"{part} runs in {stage.settings.mode} mode, in which the nodes are fixed."
    if needs_slurm and placement.platform == "slurm" and not placement.has_broker:
        hint = "start it with `submit`, or with the job scripts that `curator-cluster scripts` writes."
        return f"the job cannot call Slurm from {placement.name}, as in a container: {hint}"
    return "" if placement.is_scheduler_only else platform_refusal(placement.platform, needs_slurm=needs_slurm)


def check_range(settings: Settings, size: int) -> None:
    """`size` is that of the first allocation."""
    least, most = settings.min_nodes or 1, settings.max_nodes
    if most and most < max(least, size):
        other = f"{settings.named('min_nodes')}={least}" if most < least else f"the {size} that the job starts with"
        raise BadInput(f"{settings.named('max_nodes')}={most} is less than {other}: raise it.")
    if not most and least > size:
        raise BadInput(
            f"{settings.named('min_nodes')}={least} is more than the job's {text.count(size, 'node')}: lower it."
        )
