"""Starting, signalling and reaping children. One `waitpid` serves all: a second waiter would lose statuses."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import psutil

from curator_cluster import programs
from curator_cluster.background import off_loop
from curator_cluster.protocol import timeouts

ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
WARNING = (signal.SIGUSR1, signal.SIGUSR2)
PR_SET_CHILD_SUBREAPER = 36
POLL = 0.01  # a process that is not our own child sends no SIGCHLD, so its end has to be looked for


@dataclass(frozen=True)
class Child:
    pid: int  # also the id of its process group
    exited: asyncio.Future[int]  # its exit code, or minus its signal

    async def wait(self) -> int:
        return await asyncio.shield(self.exited)

    def signal(self, number: int) -> bool:
        """Signal its whole group. False once the group is empty."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True


class Processes:
    def __init__(self) -> None:
        self.children: dict[int, Child] = {}
        self._unclaimed: dict[int, int] = {}  # statuses of orphans, in case one is adopted after its end
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._collect)

    def spawn(
        self,
        program: str,
        argv: Sequence[str],
        environ: Mapping[str, str],
        files: Mapping[int, int],
        *,
        shielded: bool = False,
    ) -> Child:
        """Start a child in a group of its own. `files` maps its descriptors to ours.

        A shielded child starts with the job's signals blocked: some Slurm sites signal every descendant.
        """
        pid = os.posix_spawn(
            program,
            list(argv),
            environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in files.items()],
            setpgroup=0,
            setsigmask=(*ENDING, *WARNING) if shielded else (),
            setsigdef=(signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ),
        )
        self._unclaimed.pop(pid, None)  # an earlier holder of this id
        return self.adopt(pid)

    def adopt(self, pid: int) -> Child:
        """Watch a child, or an orphan that has become ours."""
        child = Child(pid, asyncio.get_running_loop().create_future())
        if pid in self._unclaimed:
            child.exited.set_result(self._unclaimed.pop(pid))
        else:
            self.children[pid] = child
        return child

    def kill_groups(self) -> None:
        """Where there is no subreaper (macOS), orphans can be found only through their group."""
        if sys.platform != "linux":
            for child in self.children.values():
                child.signal(signal.SIGKILL)

    def _collect(self) -> None:
        for pid, status in programs.reap():
            child = self.children.get(pid)
            if not child or child.exited.done():
                self._unclaimed[pid] = status
                continue
            child.exited.set_result(status)
            if not child.signal(0):
                del self.children[pid]  # the id is free now, and may become a stranger's


def find_program(name: str, environ: Mapping[str, str]) -> str:
    """On the job's PATH, not ours. It may block, and spares `spawn` the wait for a slow file system."""
    found = name if os.sep in name else shutil.which(name, path=os.pathsep.join(os.get_exec_path(environ)))
    if not found:
        raise FileNotFoundError(2, "no such program on PATH", name)
    with contextlib.suppress(OSError), open(found, "rb") as program:
        program.read(4096)
    return found


def adopt_orphans() -> None:
    """Make descendants that lose their parent, detached ones too, our children rather than init's."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[psutil.Process]:
    """Parents before their children, so that killing in this order lets nobody restart a child."""
    return psutil.Process().children(recursive=True)


def sweep(kept: Collection[psutil.Process] = ()) -> list[int]:
    """Kill and reap all descendants. Returns those that would not die, as in a hung file system."""
    deadline = time.monotonic() + timeouts.SWEEP
    trackers_until = None
    while True:
        programs.reap()
        alive = list(filter(_is_alive, all_but(kept)))
        if not alive or time.monotonic() > deadline:
            programs.reap()
            return [process.pid for process in alive]
        # Once the rest are dead, multiprocessing's tracker removes their semaphores and exits.
        doomed = [process for process in alive if not _is_tracker(process)]
        if not doomed:
            trackers_until = trackers_until or time.monotonic() + 3
            doomed = alive if time.monotonic() > trackers_until else []
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(POLL)


async def end_all(find: Callable[[], Iterable[psutil.Process]]) -> None:
    """Like `sweep`, for a part of them and while the job goes on. What will not die is left to the sweep."""
    deadline = time.monotonic() + timeouts.SWEEP
    while (alive := list(filter(_is_alive, await off_loop(find)))) and time.monotonic() < deadline:
        for process in alive:
            with contextlib.suppress(psutil.Error):
                process.kill()
        await asyncio.sleep(POLL)


def in_group(group: int, known: Collection[psutil.Process] = ()) -> list[psutil.Process]:
    """Our descendants in a process group or among `known`, with all that descend from them."""
    found: dict[int, psutil.Process] = {}
    for process in descendants():
        with contextlib.suppress(psutil.Error, OSError):
            if process in known or process.ppid() in found or os.getpgid(process.pid) == group:
                found[process.pid] = process
    return list(found.values())


def with_children(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children()]
    return []


def all_but(kept: Collection[psutil.Process]) -> list[psutil.Process]:
    families = {*kept, *(child for process in kept for child in _family(process))}
    return [process for process in descendants() if process not in families]


def _family(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):  # a zombie's other threads may still be running
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def _is_tracker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any("resource_tracker import main" in word for word in process.cmdline())
    return False
