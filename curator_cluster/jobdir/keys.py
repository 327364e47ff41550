"""Gets the job's key for a node.

Where the platform names rank 0 and a port, each node derives the key from a secret. Otherwise rank 0
makes a key, and leaves it with its address in the attempt's directory.
"""

from __future__ import annotations

import ssl
from pathlib import Path

from curator_cluster import files
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import absolute
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import credentials
from curator_cluster.settings import Settings, values


def read_secret(settings: Settings, placement: Placement, from_variable: str) -> str:
    """Empty if the job has none, and needs none."""
    secret = values.clean(from_variable)
    if settings.secret_file:
        try:
            secret = values.clean(absolute(settings.secret_file).read_text(errors="replace"))
        except OSError as error:
            name = settings.named("secret_file")
            raise BadInput(f"{name}: cannot read {settings.secret_file} ({error.strerror}).") from None
    if secret:
        return credentials.checked(secret)
    if placement.leader and placement.size > 1:
        raise BadInput(
            f"nodes on {placement.platform} share no private files, so they need a secret: start the job with "
            f"`curator-cluster submit`, or give all nodes one {credentials.SECRET_VARIABLE} "
            f"({credentials.HOW_TO_MAKE})."
        )
    return ""


def keep(key_file: Path, key: bytes, is_server: bool) -> ssl.SSLContext:
    """Write the key to the node's scratch, where Dask's processes read it."""
    try:
        files.publish(key_file, key, mode=0o600)
    except OSError as error:
        raise Problem(f"cannot write to {key_file.parent} ({error.strerror}): set --scratch-dir.") from None
    return credentials.context(key_file, server=is_server)
