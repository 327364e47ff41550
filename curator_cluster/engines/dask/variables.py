"""The variables that configure Dask's servers and clients. This file imports no Dask."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from curator_cluster.plan import Plan
from curator_cluster.plan.environment import THREAD_POOLS
from curator_cluster.settings import (
    Settings,
    values,
)

DASHBOARD_LINK = "DASK_DISTRIBUTED__DASHBOARD__LINK"
# Read while a process starts, so Dask's own pre-spawn-environ comes too late for forked workers.
WORKER_DEFAULTS = {
    **dict.fromkeys(THREAD_POOLS, "1"),
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # a thread would not survive the fork
}
HASH_SEED = "6640"  # Dask's own: hash() must agree between workers for a shuffle to be right


def for_security(protocol: str, key_file: Path) -> dict[str, str]:
    if protocol != "tls":
        return {}
    # Every key is set: a key, cipher or version from the user's own configuration would not fit our certificate.
    files = [
        "CA_FILE",
        "SCHEDULER__CERT",
        "SCHEDULER__KEY",
        "WORKER__CERT",
        "WORKER__KEY",
        "CLIENT__CERT",
        "CLIENT__KEY",
    ]
    keys = {**dict.fromkeys(files, str(key_file)), "CIPHERS": "None", "MAX_VERSION": "None"}
    return {f"DASK_DISTRIBUTED__COMM__TLS__{key}": value for key, value in keys.items()}


def for_dashboard(port: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    """What `client.dashboard_link` gives. Dask's own link names an address where nothing listens."""
    if not port:
        return {DASHBOARD_LINK: "none; to have a dashboard, start the job with --dashboard"}
    return {DASHBOARD_LINK: environ.get(DASHBOARD_LINK, "http://localhost:{port}/status")}


def for_client(address: str, scheduler_file: Path, key_file: Path) -> dict[str, str]:
    """The variables with which Client(), Client(scheduler_file=...) and Client(address) all join."""
    return {
        "SCHEDULER_FILE": str(scheduler_file),
        "SCHEDULER_ADDRESS": address,
        "DASK_SCHEDULER_ADDRESS": address,
        **for_security(address.partition(":")[0], key_file),
    }


def for_servers(environ: Mapping[str, str], temporary: Path) -> dict[str, str]:
    """The scheduler's and the workers' variables. The user's own values stay."""
    result = {**environ, "TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
    for name, default in WORKER_DEFAULTS.items():
        result[name] = values.clean(result.get(name, "")) or default
    if result.get("PYTHONHASHSEED", "") in ("", "0", "random"):
        result["PYTHONHASHSEED"] = HASH_SEED
    return result


def for_scheduler(settings: Settings, plan: Plan) -> dict[str, str]:
    if not plan.pools:
        return {}
    result = {}
    if settings.rmm_scheduler_pool_size:  # distributed-ucxx reads the old names too
        result["DASK_DISTRIBUTED__RMM__POOL_SIZE"] = str(settings.rmm_scheduler_pool_size.of(plan.pools[0].gpu.total))
    if settings.protocol == "ucx":
        result["DASK_DISTRIBUTED__COMM__UCX__CREATE_CUDA_CONTEXT"] = "True"
    return result
