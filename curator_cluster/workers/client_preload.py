"""Tells the job's scheduler where a script runs, so that the workers find its modules and relative paths.

Dask runs this in each Client of the job's command, whose Python may not have our package. So the job
keeps a copy in its directory, and it imports nothing of ours.
"""

import asyncio
import contextlib
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

import dask
from distributed import Security, rpc

TELL_TIMEOUT = 1  # seconds


def _is_the_users(folder: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(folder.parts)
    return folder.is_dir() and not installed and not folder.is_relative_to(sysconfig.get_path("stdlib"))


async def dask_setup(client: Any) -> None:
    ours = os.environ.get("SCHEDULER_ADDRESS")
    if client.scheduler.address == ours:
        folders = [Path(os.path.abspath(entry)) for entry in sys.path]
        await client.scheduler.curator_cluster_script(
            directory=os.getcwd(),
            paths=[str(folder) for folder in folders if _is_the_users(folder)],
            python=sys.executable,
            versions=[*sys.version_info[:2], dask.__version__],
        )
    elif ours:  # the script has a cluster of its own, and the job may want to say so
        with contextlib.suppress(Exception):
            async with rpc(ours, connection_args=Security().get_connection_args("client")) as scheduler:
                await asyncio.wait_for(scheduler.curator_cluster_other_cluster(), TELL_TIMEOUT)
