"""The variables that configure Ray's servers and drivers."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path

from curator_cluster.engines.ray.launch.credentials import Credentials
from curator_cluster.machine import network
from curator_cluster.settings import SETTINGS, Settings
from curator_cluster.settings.variables import CODE

# These would lead to another cluster: the user's own, or the one in which SkyPilot runs the job.
OF_ANOTHER_CLUSTER = (
    *("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", "RAY_AUTH_TOKEN"),
    *("RAY_JOB_ID", "RAY_NODE_ID", "RAY_RAYLET_PID", "RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_ENABLE_K8S_TOKEN_AUTH"),
)
SERVER_DEFAULTS = {
    # NeMo Curator's default executor lists this many actors, and a head refuses more than it was started for.
    "RAY_MAX_LIMIT_FROM_API_SERVER": "40000",
    "RAY_MAX_LIMIT_FROM_DATA_SOURCE": "40000",
}
HEALTH_CHECK = 13  # seconds that each of Ray's checks of a silent node takes, with the pause before the next
FAILED_CHECKS = 5  # after which Ray calls it dead, by default
WORKER_SIGNALS = "curator_cluster.engines.ray.worker.signals"


def without_other_cluster(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name not in OF_ANOTHER_CLUSTER}


def for_all(settings: Settings, credentials: Credentials, address: str) -> dict[str, str]:
    """What the servers and the drivers on one node share."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(credentials.token),
        "RAY_USE_TLS": "1" if settings.protocol == "tls" else "0",
        "RAY_TLS_CA_CERT": str(credentials.authority),
        "RAY_TLS_SERVER_CERT": str(credentials.certificate),
        "RAY_TLS_SERVER_KEY": str(credentials.key),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",  # no URL, or the dashboard would report that reports are turned off
        # Despite its name, this decides on every system whether Ray swaps loopback for an address on the network.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if network.is_loopback(address) else "1",
    }


def for_servers(settings: Settings, environ: Mapping[str, str], temporary: Path) -> dict[str, str]:
    """The user's own values stay."""
    checks = max(FAILED_CHECKS, math.ceil(settings.silence_timeout / HEALTH_CHECK) + 1)  # so that ours comes first
    preloads = filter(None, [WORKER_SIGNALS, environ.get("RAY_preload_python_modules")])
    return {
        **SERVER_DEFAULTS,
        "RAY_health_check_failure_threshold": str(checks),
        **environ,
        "RAY_preload_python_modules": ",".join(preloads),
        "TMPDIR": str(temporary),
        "PYTHONUNBUFFERED": "1",
    }


def for_driver(head: str) -> dict[str, str]:
    return {"RAY_ADDRESS": head, SETTINGS["engine"].variables[0]: "ray"}


def for_live_code() -> dict[str, str]:
    """For a driver that runs the live folder in a job whose code is pinned: its workers must run the same."""
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": {CODE: ""}}})}
