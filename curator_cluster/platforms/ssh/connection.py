"""One SSH connection to one host, with our agent at its far end."""

from __future__ import annotations

import contextlib
import math
import os
import random
import re
import select
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import TypeVar

from curator_cluster import pauses
from curator_cluster.errors import BadInput, Problem
from curator_cluster.platforms import shipping
from curator_cluster.protocol import channel
from curator_cluster.remote.ssh_messages import Refusal, Request

T = TypeVar("T")
# sshd drops logins beyond ten in progress, and a jump host sees all of ours.
HANDSHAKES = threading.Semaphore(8)
TRIES = 6
# From OpenSSH 9.6 on, a connection that is closed before the banner gives only the last of these.
DROPPED = re.compile(r"(kex|ssh)_exchange_identification|Connection (closed|reset) by \S+ port \d+")
# A jump host's own refusal also shows as a dropped handshake. Retrying that would get us locked out.
FINAL = re.compile(r"Permission denied|Host key verification|open failed|Could not resolve|refused|No route")
DEFAULTS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=15", "RemoteCommand=none")
HELLO = "curator-cluster agent"
# One line, for any login shell and any Python: say hello, read our package from standard input, run it.
BOOT = (
    "import os,sys,tempfile;"
    "sys.version_info>=(3,10) or sys.exit('its Python is %d.%d: set ssh.python to 3.10 or later'%sys.version_info[:2]);"
    f"os.write(1,b'\\n{HELLO}\\n');"
    "z=sys.stdin.buffer.read(int(sys.argv[1]));p=tempfile.mkdtemp(prefix='curator-')+'/curator_cluster.zip';"
    "f=open(p,'wb');f.write(z);f.close();sys.path[0]=p;"
    f"os.write(1,b'{HELLO}\\n');"
    "from curator_cluster.remote.ssh_agent import main;main(p)"
)


class Connection:
    def __init__(self, name: str, ssh: Sequence[str], python: str, package: bytes) -> None:
        """`ssh` is the command up to and including the host."""
        self.name = name
        remote = f"exec {shipping.quoted(python)} {shlex.join(['-c', BOOT, str(len(package))])}"
        for attempt, pause in enumerate(pauses.growing(0.35, math.inf, 2)):
            try:
                with HANDSHAKES:
                    self._open([*ssh, remote])
                break
            except Problem as refusal:
                if attempt == TRIES - 1 or not DROPPED.search(str(refusal)) or FINAL.search(str(refusal)):
                    raise
                time.sleep(pause * random.uniform(0.6, 1.4))  # out of step with the others
        self._write(package)
        self._line(60)

    def ask(self, request: Request, reply: type[T], timeout: float = 60) -> T:
        self._write(channel.pack(request))
        answer: T | Refusal = channel.unpack(self._line(timeout), reply | Refusal)
        if isinstance(answer, Refusal):
            raise Problem(answer.reason)
        return answer

    def close(self) -> None:
        """The far end sees end of input, and an attached job there ends."""
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._errors):
            with contextlib.suppress(OSError):
                assert stream
                stream.close()

    def _open(self, argv: Sequence[str]) -> None:
        self._errors, self._pending = tempfile.TemporaryFile(), b""  # noqa: SIM115
        try:  # in its own session, so that Ctrl-C reaches only us
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise BadInput("there is no `ssh` on PATH here: install OpenSSH's client.") from None
        deadline = time.monotonic() + 90
        while self._line(deadline - time.monotonic()) != HELLO.encode():  # a login script may print first
            pass

    def _write(self, data: bytes) -> None:
        stream = self._process.stdin
        assert stream
        try:
            os.set_blocking(stream.fileno(), False)
            while data and _ready(stream.fileno(), select.POLLOUT, 60):
                data = data[os.write(stream.fileno(), data[:65536]) :]
        except (OSError, ValueError):
            raise self._broken() from None
        if data:
            raise self._broken()

    def _line(self, timeout: float) -> bytes:
        stream, deadline = self._process.stdout, time.monotonic() + timeout
        assert stream
        while b"\n" not in self._pending:
            if not _ready(stream.fileno(), select.POLLIN, deadline - time.monotonic()):
                raise self._broken()
            if not (chunk := os.read(stream.fileno(), 2**20)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)
                raise self._broken()
            self._pending += chunk
        line, _, self._pending = self._pending.partition(b"\n")
        return line

    def _broken(self) -> Problem:
        if self._errors.closed:
            return Problem("the connection is closed")
        lines = os.pread(self._errors.fileno(), 65536, 0).decode(errors="replace").strip().splitlines()
        said = " ".join(line.strip() for line in lines[-3:]) or "no answer"
        fix = {127: " Set ssh.python to a Python 3.10 or later there."}.get(self._process.poll() or 0, "")
        if "Host key verification failed" in said:
            fix = " Log in once by hand, or add StrictHostKeyChecking=accept-new to ssh.options."
        self.close()
        return Problem(said + fix)


def _ready(descriptor: int, event: int, seconds: float) -> bool:
    poller = select.poll()  # select() ends at descriptor 1023, which a few hundred hosts pass
    poller.register(descriptor, event)
    return bool(poller.poll(max(0, seconds) * 1000))
