"""Makes a `Client` for a live job from outside it, with that job's key."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from typing import TYPE_CHECKING

from curator_cluster.engines.dask.patches import quick_tls
from curator_cluster.errors import Problem
from curator_cluster.jobdir.attempts import AttemptFiles

if TYPE_CHECKING:
    from distributed import Client, Security


def security_for(live: AttemptFiles) -> Security:
    from distributed import Security

    key = str(live.attempt.key)
    if not str(live.snapshot.scheduler).startswith("tls://"):
        return Security()
    quick_tls.dask_setup(None)
    # What is left out here would come from the user's Dask configuration, and not fit our certificate.
    ours = {"tls_ca_file": key, "tls_client_cert": key, "tls_client_key": key, "tls_ciphers": None}
    return Security(require_encryption=True, tls_max_version=None, **ours)


def client_at(address: str) -> Client:
    """For a process inside the job, whose variables hold the key."""
    from distributed import Client

    return Client(address)


def client_for(live: AttemptFiles) -> Client:
    from distributed import Client

    address = str(live.snapshot.scheduler)
    try:
        return Client(address, security=security_for(live))
    except OSError as error:
        raise Problem(f"the scheduler at {address} cannot be reached from here ({error}).") from None


def temporary_directory() -> str | None:
    """The temporary directory in the user's Dask configuration."""
    if not importlib.util.find_spec("dask"):
        return None
    import dask.config

    configured: str | None = dask.config.get("temporary-directory", None)
    return configured
