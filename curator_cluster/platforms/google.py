"""A job file's machines and GPUs on Google Cloud, for both Vertex AI and SkyPilot."""

from __future__ import annotations

import re

from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import accelerators
from curator_cluster.platforms.accelerators import Accelerator
from curator_cluster.settings import values


def gpus(spec: JobFile, machine: str | None) -> tuple[Accelerator | None, int]:
    """The GPUs that the file names; else those that come with the machine."""
    if spec.accelerator and spec.gpus:
        item = spec.resources["accelerators"]
        return item.parse(lambda typed: accelerators.named(typed, spec.gpus), spec.accelerator), spec.gpus
    entry, count = accelerators.built_into(machine or "")
    if spec.gpus and not entry:
        raise spec.resources["accelerators"].error("this number of GPUs needs their kind: give it, such as NVIDIA_L4.")
    return entry, count


def regions(spec: JobFile) -> list[str]:
    return spec.options("vertex", "regions", _regions)


def _regions(typed: str) -> tuple[str, ...]:
    regions = values.names(typed.lower())
    if not all(re.fullmatch(r"[a-z]+(-[a-z]+)+\d+", region) for region in regions):
        raise ValueError("use a region such as us-central1, not a zone")
    return regions


def labels(spec: JobFile) -> dict[str, str]:
    listed = spec.resources["labels"].mapping() if "labels" in spec.resources else {}
    return {key: item.text() for key, item in listed.items()}
