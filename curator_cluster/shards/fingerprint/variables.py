"""Decides which environment variables count for a fingerprint, and which values may be shown."""

from __future__ import annotations

import contextvars
import os
import re
from collections.abc import Mapping

from curator_cluster.masking import CREDENTIAL, SECRET_NAMES, is_credential_name

READERS = frozenset({"environ", "environb", "getenv"})  # code that has one of these names reads variables
NAME = re.compile(r"[A-Za-z_]\w{0,99}")
# These tell where a job runs, or who it is.
OF_THE_JOB = re.compile(
    r"(SLURM|SLURMD|SRUN|SBATCH|PMIX?|OMPI|CURATOR_CLUSTER|DASK|SCHEDULER|SKYPILOT|CLOUD_ML|AIP|XDG|SSH|NVIDIA)_\w+"
    r"|\w+_(NUM_THREADS|VISIBLE_DEVICES|CACHE|CACHE_DIR)|(?i:(https?|no)_proxy)|HF_HOME"
    r"|TMPDIR|TMP|TEMP|SCRATCH|LOCAL_SCRATCH|HOME|USER|LOGNAME|HOST|HOSTNAME|PWD|PATH|PYTHONPATH|LD_LIBRARY_PATH|_"
    r"|JOB_DIR|BASE_JOB_DIR|LOGDIR|PROFILESDIR|DONE_MARKER|WORKER_LOG"
    r"|RANK|LOCAL_RANK|NODE_RANK|WORLD_SIZE|LOCAL_WORLD_SIZE|MASTER_ADDR|MASTER_PORT"
)
HELD_OF_THE_JOB = ("JOB_DIR", "TMPDIR", "SLURM_JOB_ID", "SLURMD_NODENAME")  # which scripts often copy into a global
MAY_BE_SECRET = re.compile(r"token|secret|pass|pwd?$|credential|auth|key|salt|pin$", re.IGNORECASE)
PLAIN_WORDS = re.compile(r"(?!.*\w{20})(?!.*[A-Za-z]\d+[A-Za-z])[\w ./,+-]{0,40}")
SHORTEST_SECRET = 8  # a shorter value stands in other text by chance

of_storage: contextvars.ContextVar[Mapping[str, str]] = contextvars.ContextVar(
    "the secrets in storage_options, by name"
)


def is_credential(name: str) -> bool:
    return bool(CREDENTIAL.fullmatch(name)) or name in os.environ.get(SECRET_NAMES, "").split()


def is_held_credential(name: str) -> bool:
    """For a name in a pipeline's own code."""
    return is_credential_name(name) or name in os.environ.get(SECRET_NAMES, "").split()


def counts(name: str) -> bool:
    return bool(NAME.fullmatch(name)) and not OF_THE_JOB.fullmatch(name) and not is_credential(name)


def _credentials() -> dict[str, str]:
    return {
        **of_storage.get({}),
        **{name: value for name, value in os.environ.items() if value and is_credential(name)},
    }


def without_credentials(words: str) -> str:
    """For a fingerprint, in which a new token is no change."""
    for name, value in _credentials().items():
        if len(value) >= SHORTEST_SECRET:
            words = words.replace(value, f"<{name}>")
    return words


def without_job(words: str) -> str:
    for name in HELD_OF_THE_JOB:
        if value := os.environ.get(name):
            words = words.replace(f"'{value}'", f"<{name}>").replace(f"'{value}/", f"<{name}>/")
    return words


def shown(label: str, value: object) -> str | None:
    """A value as a message may name it, and as the state may keep it. Any doubt means None."""
    name = label.rpartition(".")[2].lstrip("$")
    if value is None or isinstance(value, bool):
        return str(value)
    if type(value) not in (int, float, str) or (isinstance(value, int) and value.bit_length() > 64):
        return None
    words = str(value)
    if is_credential(name) or any(one in words and (one == words or len(one) > 3) for one in _credentials().values()):
        return None
    is_count = re.fullmatch(r"[\d.-]+", words) and "tokens" in name.lower()
    if (MAY_BE_SECRET.search(name) and not is_count) or not PLAIN_WORDS.fullmatch(words):
        return None
    return words if words and label.startswith("$") else repr(value)
