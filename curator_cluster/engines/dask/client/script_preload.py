"""Tells the job's scheduler where a script runs, so that the workers find its modules and relative paths.

Dask runs this in each Client of the job's command, whose Python may not have our package. So the job
keeps a copy in its directory, and it imports nothing of ours.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import io
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

import dask
from distributed import Security, rpc

TELL_TIMEOUT = 1  # seconds
IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+([A-Za-z_][\w.]*)", re.MULTILINE)


def _pin() -> Any:
    """The job's pinned code, if this Python has the hook for it."""
    return getattr(sys.modules.get("curator_cluster_pinned_code"), "pin", None)


def _is_the_users(folder: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(folder.parts)
    is_there = folder.is_dir() or (_pin() and _pin().has_code_below(str(folder)))
    return bool(is_there) and not installed and not folder.is_relative_to(sysconfig.get_path("stdlib"))


def _own_modules(folders: list[Path], script: str | None) -> dict[str, str]:
    """The files of the modules that the script has imported or will, by their paths below their folder."""
    names = set(sys.modules)
    with contextlib.suppress(OSError):
        names.update(map(bytes.decode, IMPORT.findall(Path(script or "").read_bytes())))
    present = {name.partition(".")[0] for name in names}
    found: dict[str, str] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            here = present.intersection(name.removesuffix(".py") for name in os.listdir(folder)) - {"__main__"}
            for stem in (name.replace(".", os.sep) for name in names if name.partition(".")[0] in here):
                for file in filter(lambda file: (folder / file).is_file(), (f"{stem}.py", f"{stem}/__init__.py")):
                    found.setdefault(file, str(folder / file))
    return found


def _digest(file: str) -> bytes | None:
    with contextlib.suppress(OSError), io.open_code(file) as opened:
        return hashlib.sha256(opened.read()).digest()
    return None


async def dask_setup(client: Any) -> None:
    ours = os.environ.get("SCHEDULER_ADDRESS")
    if client.scheduler.address == ours:
        folders = list(filter(_is_the_users, (Path(os.path.abspath(entry)) for entry in sys.path)))
        script = getattr(sys.modules["__main__"], "__file__", None)
        modules, pin = _own_modules(folders, script), _pin()
        is_snapshot = os.path.basename(os.environ.get("CURATOR_CLUSTER_CODE", "")).startswith("snapshot")
        if is_snapshot and script and not pin:  # it has lost our PYTHONPATH, so it must be compared too
            modules[os.path.basename(script)] = os.path.abspath(script)
        await client.scheduler.curator_cluster_connected(
            client=client.id,
            directory=os.getcwd() if "CURATOR_CLUSTER_JOB" in os.environ else None,  # not under `exec`
            paths=list(map(str, folders)),
            file=script,
            modules={name: _digest(file) for name, file in modules.items()},
            module_folders=sorted({file[: -len(name) - 1] for name, file in modules.items()}),
            is_pinned=bool(pin and pin.is_loaded),
            python=sys.executable,
            versions=[*sys.version_info[:2], dask.__version__],
        )
        if pin and not pin.is_loaded:  # it began after an edit, which the job has now pinned for all nodes
            pin.load()
        if pin:
            pin.has_connected = True
    elif ours:  # the script has a cluster of its own, and the job may want to say so
        with contextlib.suppress(Exception):
            async with rpc(ours, connection_args=Security().get_connection_args("client")) as scheduler:
                await asyncio.wait_for(scheduler.curator_cluster_other_cluster(), TELL_TIMEOUT)
