"""The values under a task's `resources`, as SkyPilot spells them."""

from __future__ import annotations

import re

from curator_cluster.jobfile.document import Item
from curator_cluster.jobfile.model import Amount, Section
from curator_cluster.settings import values

ALTERNATIVES = ("any_of", "ordered")
KEYS = (
    *("accelerators", "cpus", "memory", "image_id", "instance_type", "use_spot", "disk_size", "labels"),
    *("infra", "cloud", "region", "zone", *ALTERNATIVES, "ports", "autostop", "job_recovery", "volumes"),
    *("disk_tier", "network_tier", "local_disk", "ephemeral_storage", "accelerator_args", "max_hourly_cost"),
    *("priority", "priority_class", "hooks"),
)
MAX_GPUS = 1024


def section(item: Item) -> Section:
    """`gpus` is another name for `accelerators`."""
    keys = item.section((*KEYS, "gpus"))
    if "gpus" in keys and "accelerators" in keys:
        raise keys["gpus"].twice(keys["accelerators"])
    return {"accelerators" if key == "gpus" else key: inner for key, inner in keys.items()}


def first_choice(keys: Section) -> Section:
    """The first alternative, for a platform that cannot choose."""
    chosen = {key: item for key, item in keys.items() if key not in ALTERNATIVES}
    for alternatives in filter(None, map(keys.get, ALTERNATIVES)):
        for first in alternatives.items()[:1]:
            chosen |= section(first)
    return chosen


def cpus(typed: str) -> Amount:
    found = re.fullmatch(r"(\d{1,5}(?:\.\d+)?)\s*(\+?)", values.clean(typed), re.ASCII)
    if not found or not float(found[1]):
        raise ValueError("use a number of CPUs, such as 16 or 16+")
    return Amount(float(found[1]), bool(found[2]))


def memory(typed: str) -> Amount:
    if found := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)\s*x", values.clean(typed).lower(), re.ASCII):
        return Amount(float(found[1]), or_more=True, per_cpu=True)
    try:
        return size(typed)
    except ValueError:
        raise ValueError("use a size, such as 64 (GiB), 64+, 512MB, or 4x for 4 GiB a CPU") from None


def size(typed: str) -> Amount:
    """A bare number is GiB. SkyPilot and Slurm both take GB for 2^30 bytes."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*(?:([kmgtp])i?b?)?\s*(\+?)", values.clean(typed).lower(), re.ASCII)
    if not found:
        raise ValueError("use a size, such as 256 (GiB) or 1TB")
    return Amount(float(found[1]) * 1024 ** ("kmgtp".index(found[2] or "g") - 2), bool(found[3]))


def accelerators(item: Item | None) -> list[tuple[str, float]]:
    """`V100`, `V100:2`, `{V100: 2}`, or a list or set of such: each name, with its count."""
    if not item:
        return []
    if isinstance(item.value, dict):
        typed = [f"{name}:{count.text()}" if count.value else name for name, count in item.value.items()]
    else:
        typed = [choice.text() for choice in item.items()]
    parts = [values.clean(choice).partition(":") for choice in typed]
    return [(name.strip(), item.parse(_count, count or "1")) for name, _, count in parts]


def _count(typed: str) -> float:
    if not re.fullmatch(rf"\+?{values.NUMBER}", values.clean(typed), re.ASCII) or float(values.clean(typed)) > MAX_GPUS:
        raise ValueError(f"use a number from 0 to {MAX_GPUS}")
    return float(values.clean(typed))


def docker_image(item: Item | None) -> str | None:
    """None for the image of a virtual machine."""
    typed = values.clean(item.value) if item and isinstance(item.value, str) else ""
    return typed[len("docker:") :].removeprefix("//") if typed.lower().startswith("docker:") else None
