"""The caller's side of an `exec` whose command runs on rank 0. node/remote_command.py is the other."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
import signal
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.background import off_loop
from curator_cluster.errors import Problem, command_ended, in_brief
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.protocol import channel, credentials
from curator_cluster.protocol.channel import Link
from curator_cluster.protocol.messages import ExecRequest, Exited, SendSignal, StreamData

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PIECE = 2**16


def run(live: AttemptFiles, argv: Sequence[str]) -> int:
    """Returns the command's exit code, as a shell would."""
    return asyncio.run(_run(live, argv))


async def _run(live: AttemptFiles, argv: Sequence[str]) -> int:
    assert live.snapshot.control
    request = ExecRequest(list(argv), os.getcwd())
    try:
        tls = credentials.context(live.attempt.key, server=False)
        link = Link(*await channel.dial(live.snapshot.control, tls, request))
    except (OSError, asyncio.TimeoutError) as error:
        raise Problem(f"{live.snapshot.host} cannot be reached from here ({in_brief(error)}).") from None

    def pass_on(number: signal.Signals) -> None:
        """The second time, the signal ends us, and the end of the connection ends the command."""
        link.send(SendSignal(number.name))
        signal.signal(number, signal.SIG_DFL)

    for number in PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, pass_on, number)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in a shell's background, a read then fails in place of stopping us
    confirmed = asyncio.Semaphore(0)
    sending = asyncio.ensure_future(_send_input(link, confirmed))
    try:
        while isinstance(message := await link.receive(StreamData | Exited), StreamData):
            if message.stream:
                _write(message.stream, base64.b64decode(message.data))
            else:
                confirmed.release()
    finally:
        sending.cancel()
        link.abort()
    if not message:
        raise Problem("the job or its stage has ended before the command did: see `curator-cluster status`.")
    return command_ended("the command", message.status).exit_code


def _write(stream: int, data: bytes) -> None:
    """A closed pipe, as after `| head`, ends us as it would end the command."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    text.write_all(stream, data)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


async def _send_input(link: Link, confirmed: asyncio.Semaphore) -> None:
    with contextlib.suppress(OSError):
        while data := await off_loop(os.read, 0, PIECE):
            link.send(StreamData(0, base64.b64encode(data).decode()))
            await confirmed.acquire()
    link.send(StreamData(0))
