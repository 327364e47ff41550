"""A job file's stages as text, on their way to the nodes, and which settings a stage may change."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from curator_cluster import records
from curator_cluster.settings import values

# `cc.stage` may change these.
OF_WORKERS = (
    *("device", "workers", "threads", "memory_limit", "resources", "preload", "warm_imports", "fork", "log_level"),
    *("gpus", "rmm_pool_size", "rmm_maximum_pool_size", "rmm_async", "rmm_managed_memory", "device_memory_limit"),
    *("cudf_spill", "task_timeout", "stall_timeout"),
)
# A stage of a job file may change these. Any other holds for a whole allocation.
OF_A_STAGE = (
    *OF_WORKERS,
    *("command", "script_path", "setup", "env", "mode", "engine", "object_store_memory"),
    *("rank_map", "master_port", "progress"),
)
LONGEST_NAME = 60
JOINER, NON_JOINER = "\u200d", "\u200c"  # within an emoji, or a word of Persian or Hindi


@dataclass(frozen=True)
class StageText:
    name: str
    settings: dict[str, str] = field(default_factory=dict)  # as their flags take them. An empty one is the default.


@dataclass(frozen=True)
class StageList:
    here: list[StageText]  # those of this allocation
    before: int = 0  # how many the file has before them
    after: list[str] = field(default_factory=list)  # each of these has another allocation
    left_out: list[str] = field(default_factory=list)  # by --to

    def as_text(self) -> str:
        content = {key: value for key, value in records.to_json(self).items() if value or key != "left_out"}
        return json.dumps(content, indent=2, ensure_ascii=False)

    @classmethod
    def of(cls, content: str) -> StageList:
        return records.from_json(cls, json.loads(content))


def stage_name(value: str) -> str:
    name = values.clean(value)
    if not 0 < len(name) <= LONGEST_NAME or not name.replace(JOINER, "").replace(NON_JOINER, "").isprintable():
        raise ValueError(f"use a name of 1 to {LONGEST_NAME} characters, on one line")
    return name
