"""Passes a warning signal, SIGUSR1 or SIGUSR2, to the command.

Such a signal kills a process that does not listen for it. Around a program that does listen, there may be a shell
script, `tee` or `time`, whose death would end the command while the program is still saving its work.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

import psutil

from curator_cluster.node.processes import Child, descendants

SHELLS = ("bash", "sh", "dash", "ash", "busybox", "zsh", "ksh")


def send(command: Child, number: int) -> None:
    """If a program listens, the signal goes only to the listeners. Otherwise it goes to the whole group."""
    if not has_listening_program(command, number):
        command.signal(number)
        return
    for process in _listeners(command, number):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def has_listening_program(command: Child, number: int) -> bool:
    """A shell with a trap is none: it waits for the signal to end the program that it runs."""
    for process in _listeners(command, number):
        with contextlib.suppress(psutil.Error):
            if os.path.basename(process.exe()) not in SHELLS:
                return True
    return False


def _listeners(command: Child, number: int) -> list[psutil.Process]:
    found = []
    for process in descendants():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == command.pid and _listens(process, number):
                found.append(process)
    return found


def _listens(process: psutil.Process, number: int) -> bool:
    """Whether the process catches the signal, or has blocked it to collect it later. Only Linux tells."""
    masks = re.findall(
        r"^Sig(?:Cgt|Blk):\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text("latin-1"), re.MULTILINE
    )
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
