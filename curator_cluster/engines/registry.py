"""The capabilities of each engine. To add an engine, give it a folder and a record here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    name: str
    launcher: str  # the module whose class `Launcher` starts it on a node; see node/context.py
    packages: Mapping[str, str]  # that a node needs for it, by the module that each brings
    can_resize: bool  # nodes may join, leave and be lost while it runs
    follows_edits: bool  # its workers can move to the code of a script that was edited after the job began
    lacks: Mapping[str, str]  # the settings and calls that only another engine has, each with what to do in its place

    @property
    def title(self) -> str:
        return self.name.capitalize()

    def refusal(self, name: str, spelled: str = "") -> str:
        """For a name in `lacks`. `spelled` is what the user wrote, if that differs."""
        other = RAY if self is DASK else DASK
        return f"{spelled or name} needs {other.title}, but the engine is {self.title}: {self.lacks[name]}."


_IN_THE_ACTOR = "set RMM up in the actor that uses the GPU, with rmm.reinitialize()"
_IN_A_HOOK = "name a worker_process_setup_hook in the runtime_env of ray.init()"

DASK = Engine(
    "dask",
    "curator_cluster.engines.dask.launch.launcher",
    {"distributed": "dask[distributed]"},
    can_resize=True,
    follows_edits=True,
    lacks={"object_store_memory": "use memory_limit, or set `engine: ray`"},
)
RAY = Engine(
    "ray",
    "curator_cluster.engines.ray.launch.launcher",
    {"ray": "ray[default]"},
    can_resize=True,
    follows_edits=False,
    lacks={
        "script_path": "give the script's whole command, as Ray has no scheduler file to pass to it",
        "threads": "give a task or an actor its num_cpus",
        "memory_limit": "give a task or an actor its `memory`, or set object_store_memory",
        **dict.fromkeys(("preload", "warm_imports"), _IN_A_HOOK),
        "fork": "leave it out, as Ray starts its workers itself",
        **dict.fromkeys(("rmm_pool_size", "rmm_maximum_pool_size", "rmm_async", "rmm_managed_memory"), _IN_THE_ACTOR),
        "rmm_scheduler_pool_size": "leave it out, as Ray's head uses no GPU",
        "device_memory_limit": "set cuDF's own CUDF_SPILL_DEVICE_LIMIT under `envs`",
        "cudf_spill": "set cuDF's own CUDF_SPILL under `envs`",
        "task_timeout": "call ray.wait() with a timeout, and ray.cancel()",
        "log_level": "give ray.init() a logging_config",
        "map_shards": "use Ray Data, or run the script in a stage with `engine: dask`",
        "cc.stage": "give each of a job file's `stages` its own settings",
        "cc.connect": "run the script with `curator-cluster exec`, and call ray.init() in it",
        "cc.Cluster": "submit a job file with `engine: ray` and no `run`, and use `curator-cluster exec`",
        "tasks": "run `curator-cluster exec -- ray list tasks`",
    },
)
BY_NAME = {engine.name: engine for engine in (DASK, RAY)}


def active(mode: str, engine: str) -> Engine | None:
    """None for the modes that run the command on every node, with no cluster."""
    return BY_NAME.get(engine) if mode == "dask" else None
