"""Refuses the settings that only the other engine has."""

from __future__ import annotations

from curator_cluster.engines.registry import DASK, RAY
from curator_cluster.errors import BadInput
from curator_cluster.settings import Settings
from curator_cluster.settings.variables import STAGES


def check(settings: Settings) -> None:
    """A job file's stages inherit such settings, so its reader checks those."""
    engine = settings.active_engine
    if engine is RAY and settings.protocol == "ucx":
        raise BadInput(f"{settings.named('protocol')}=ucx needs Dask, but the engine is Ray: use tls.")
    if STAGES in settings.variables:
        return
    if not engine and settings.engine != DASK.name:
        raise BadInput(
            f"{settings.named('engine')}={settings.engine} needs a cluster, which {settings.mode} mode lacks."
        )
    for name, origin in settings.origins.items():
        is_unused = origin == "CUDF_SPILL" or (name == "script_path" and (settings.argv or settings.command))
        if engine and name in engine.lacks and not is_unused:  # cuDF and the command may read those two themselves
            raise BadInput(engine.refusal(name, origin))
