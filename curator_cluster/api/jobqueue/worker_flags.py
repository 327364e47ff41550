"""Reads `worker_extra_args`, which are flags of `dask worker` or `dask cuda worker`, as our settings."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from typing import Any, NoReturn

from curator_cluster.api.jobqueue.arguments import BadArgument, refusal

# Each flag with a value, and our name for it.
WITH_VALUE = {
    "--nthreads": "threads",
    "--nworkers": "workers",
    "--memory-limit": "memory_limit",
    "--resources": "resources",
    "--local-directory": "scratch_dir",
    "--interface": "interface",
    "--protocol": "protocol",
    "--worker-port": "ports",
    "--death-timeout": "silence_timeout",
    "--lifetime": "lifetime",
    "--lifetime-stagger": "lifetime_stagger",
    "--rmm-pool-size": "rmm_pool_size",
    "--rmm-maximum-pool-size": "rmm_maximum_pool_size",
    "--device-memory-limit": "device_memory_limit",
}
SWITCHES = {
    "--rmm-async": "rmm_async",
    "--rmm-managed-memory": "rmm_managed_memory",
    "--enable-cudf-spill": "cudf_spill",
}
ALWAYS_SO = ("--nanny", "--no-dashboard", "--lifetime-restart")  # the last, as a job that has had its time is replaced


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadArgument(f"worker_extra_args is not valid: {message}.")


def read(words: Sequence[str]) -> dict[str, Any]:
    """dask-jobqueue joins the words into shell text, so one may hold a flag and its value."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag, name in WITH_VALUE.items():
        parser.add_argument(flag, dest=name)
    for flag, name in SWITCHES.items():
        parser.add_argument(flag, dest=name, action="store_true")
    parser.add_argument("--preload", action="append")
    parser.add_argument(*ALWAYS_SO, dest="always_so", action="store_true")
    try:
        split = shlex.split(" ".join(words))
    except ValueError as error:
        parser.error(str(error).lower())
    found, unknown = parser.parse_known_args(split)
    if unknown:
        known = ", ".join([*WITH_VALUE, *SWITCHES, "--preload", *ALWAYS_SO])
        raise refusal(f"{unknown[0].partition('=')[0]} in worker_extra_args", f"the flags that it takes are {known}")
    return {name: value for name, value in vars(found).items() if name != "always_so"}
