"""The process that the platform sees: it forwards signals and returns the status.

The node proper runs in a child. Both adopt orphans, so whichever of the two survives a SIGKILL can
sweep up what the other started. The guard also does all that PID 1 of a container has to.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import traceback
from collections.abc import Callable

from curator_cluster import programs
from curator_cluster.errors import CLUSTER_FAILED
from curator_cluster.node import processes


def hold_signals() -> set[signal.Signals]:
    """From here on signals wait to be collected, so none can end us between two steps."""
    wanted = {*processes.ENDING, *processes.WARNING, signal.SIGCHLD, signal.SIGALRM}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        wanted.remove(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # with no handler, macOS would discard it
    return wanted


def die_after(seconds: float) -> None:
    """The last resort against a wait in the kernel, as on a hung file system: SIGALRM ends this process."""
    signal.alarm(math.ceil(seconds))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


def guard(node: Callable[[int], int], held: set[signal.Signals], timeout: float) -> int:
    """Run `node` in a child, and return its exit code or minus the signal that killed it.

    `node` gets a pipe that yields one byte per signal, and end of file if the guard dies. After an
    ending signal it has `timeout` seconds.
    """
    signal.alarm(0)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    strangers = processes.descendants()  # such as the `tee` of a shell that exec'd us
    processes.adopt_orphans()
    signals, forward = os.pipe()
    pid = os.fork()
    if pid == 0:
        code = CLUSTER_FAILED
        try:
            os.close(forward)
            os.setsid()  # a SIGKILL of the guard's whole group must miss us
            processes.adopt_orphans()
            code = node(signals)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    os.close(signals)

    status, ending = None, False
    while status is None:
        number = signal.sigwait(held)
        if number == signal.SIGCHLD:
            status = dict(programs.reap()).get(pid)
        elif number == signal.SIGALRM:
            os.kill(pid, signal.SIGKILL)
        else:
            with contextlib.suppress(BrokenPipeError):
                os.write(forward, bytes([number]))
            if number in processes.ENDING and not ending:
                ending = True
                signal.alarm(math.ceil(timeout))
    signal.alarm(0)
    processes.sweep(kept=strangers)
    return status
