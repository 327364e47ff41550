"""Slows a host's traffic to the job's other hosts, with `tc`, and undoes that. It runs on the hosts.

One HTB class for each peer holds the rate, and a netem under it the delay. Traffic to any other
address passes untouched, and so does SSH, which carries the launcher's heartbeat.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence

from curator_cluster.errors import Problem
from curator_cluster.remote.ssh_messages import Links

HANDLE = "cc1:"  # marks the root as ours
DEFAULT_HANDLE = "0:"  # what the kernel attaches by itself
UNLIMITED_GBIT = 1000


def commands(device: str, links: Links, ssh_port: int = 22) -> list[str]:
    """Lines for `tc -batch`."""
    lines = [f"qdisc add dev {device} root handle {HANDLE} htb"]
    match = f"filter add dev {device} parent {HANDLE} protocol ip"
    lines.append(f"{match} prio 1 u32 match ip sport {ssh_port} 0xffff flowid {HANDLE}0")
    for number, (address, (delay, rate)) in enumerate(links.items(), 1):
        bits, flow = round((rate or UNLIMITED_GBIT) * 1e9), f"{HANDLE}{number:x}"
        burst = max(bits // 8000, 131072)  # a millisecond's worth, and never less than two offloaded packets
        limits = f"rate {bits}bit burst {burst} cburst {burst} quantum 60000"
        lines.append(f"class add dev {device} parent {HANDLE} classid {flow} htb {limits}")
        if delay:  # the queue has to hold all that is in flight, twice over
            packets = max(1000, round(2 * min(bits, 1e11) * delay / 1000 / 8 / 1500))
            lines.append(f"qdisc add dev {device} parent {flow} netem delay {round(delay * 1000)}us limit {packets}")
        lines.append(f"{match} prio 2 u32 match ip dst {address}/32 flowid {flow}")
    return lines


def check(links: Links) -> None:
    """Raise what would stop `applied`, and change nothing."""
    for device in _by_device(links):
        with _claim(device):
            pass
    # In a network namespace of its own, a trial touches no real interface.
    if any(delay for delay, _ in links.values()):
        isolated = [*_sudo(), _program("unshare"), "--net", _program("tc")]
        trial = _run([*isolated, "qdisc", "add", "dev", "lo", "root", "netem"])
        if "unknown" in trial.stderr.lower() or "No such file" in trial.stderr:
            raise Problem("its kernel has no netem, which delay_ms needs: load sch_netem, or shape the rate only.")


@contextlib.contextmanager
def applied(links: Links) -> Iterator[None]:
    ssh_port = int(os.environ.get("SSH_CONNECTION", "22").split()[-1])
    with contextlib.ExitStack() as stack:
        for device, own in _by_device(links).items():
            stale, lock = stack.enter_context(_claim(device))
            undo = _tc("qdisc", "del", "dev", device, "root", "handle", HANDLE)
            if stale:
                _run(undo)
            # The undoing waits on a pipe in a process of its own, so that even a SIGKILL of us sets it off.
            script = f"trap '' HUP INT TERM; read -r _; exec {shlex.join(undo)}"
            quiet = subprocess.DEVNULL
            stack.enter_context(
                subprocess.Popen(
                    ["sh", "-c", script], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet,
                    start_new_session=True, pass_fds=[lock],
                )
            )  # fmt: skip
            done = _run(_tc("-batch", "-"), "\n".join(commands(device, own, ssh_port)) + "\n")
            if done.returncode:
                raise Problem(f"tc could not shape {device}: {' '.join(done.stderr.split())}")
        yield


@contextlib.contextmanager
def _claim(device: str) -> Iterator[tuple[bool, int]]:
    """Hold the right to shape a device. Yields whether a dead job of ours left shaping there, and the lock."""
    shown = _run(_tc("-json", "qdisc", "show", "dev", device, "root"))
    # Deleting what is not there fails either way, but the message tells whether we were allowed to.
    refusal = shown.stderr if shown.returncode else _run(_tc("qdisc", "del", "dev", device, "parent", "cc2:1")).stderr
    if shown.returncode or "not permitted" in refusal:
        said = " ".join(refusal.split())
        raise Problem(f"shaping needs root, or sudo with no password for tc ({said}).")
    root = next(iter(json.loads(shown.stdout or "[]")), {"handle": DEFAULT_HANDLE})
    if root["handle"] not in (HANDLE, DEFAULT_HANDLE):
        raise Problem(
            f"{device} already has a {root['kind']} qdisc from another program: remove it, or drop ssh.network."
        )
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0curator-cluster-shaping-{device}")  # the kernel frees it when its holders die
        except OSError:
            raise Problem(f"another job is shaping {device}: wait for it, or stop it.") from None
        yield root["handle"] == HANDLE, lock.fileno()


def _by_device(links: Links) -> dict[str, Links]:
    devices: dict[str, Links] = {}
    for address, link in links.items():
        route = _run([_program("ip"), "-4", "-json", "route", "get", address])
        if route.returncode:
            raise Problem(f"it has no IPv4 route to its peer {address}: correct that host's address.")
        devices.setdefault(json.loads(route.stdout)[0]["dev"], {})[address] = link
    return devices


def _tc(*argv: str) -> list[str]:
    return [*_sudo(), _program("tc"), *argv]


def _sudo() -> list[str]:
    if os.geteuid() and not shutil.which("sudo"):
        raise Problem("shaping needs root, or sudo with no password for tc (there is no sudo).")
    return ["sudo", "-n"] if os.geteuid() else []


def _program(name: str) -> str:
    if found := shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"):
        return found
    raise Problem(f"shaping needs `{name}`: install iproute2 and util-linux.")


def _run(argv: Sequence[str], feed: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(argv, input=feed, capture_output=True, text=True, timeout=60)
