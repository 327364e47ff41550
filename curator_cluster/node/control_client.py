"""Connects every node but rank 0 to the coordinator: the sockets, timers and files for `Membership`."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from curator_cluster import files, pauses, text
from curator_cluster.background import Inbox, Tasks, off_loop
from curator_cluster.coordinator.rules import membership
from curator_cluster.coordinator.rules.membership import Contact, DialFailed, Exit, LeaveNote, Looked, Membership
from curator_cluster.errors import CLUSTER_FAILED, Problem
from curator_cluster.jobdir import keys
from curator_cluster.jobdir.job import Layout
from curator_cluster.jobdir.state import AttemptSnapshot
from curator_cluster.jobdir.writer import AttemptWriter
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import credentials, timeouts
from curator_cluster.protocol.channel import LONGEST_LINE, Link
from curator_cluster.protocol.messages import Order, Report
from curator_cluster.settings import Settings
from curator_cluster.slurm import container_errors

LONGEST_PAUSE = 2  # seconds


def _pauses() -> Iterator[float]:
    """Between tries. Each look loads a metadata server that the whole site shares."""
    return pauses.growing(0.02, LONGEST_PAUSE, 1.1)


class ControlClient:
    def __init__(self, settings: Settings, placement: Placement, layout: Layout, key_file: Path, tasks: Tasks) -> None:
        self.settings, self.placement, self.attempt, self.key_file = settings, placement, layout.attempt, key_file
        self.tasks = tasks
        self.inbox = Inbox()
        self.rules = Membership(settings, placement, secrets.token_hex(8), str(layout.attempt.state))
        self.writer = AttemptWriter(layout, placement)
        self._target = placement.leader
        self._tls: ssl.SSLContext | None = None
        self._links: list[Link] = []  # the newest last. An older one may yet carry the first answer.
        self._routed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._changed = asyncio.Event()
        self._writing: list[asyncio.Task[object]] = []
        self._began = time.monotonic()
        tasks.start(self._keep_time())

    def handle(self, event: membership.Event) -> None:
        for action in self.rules.handle(event):
            if isinstance(action, Order):
                self.inbox.put(action)
            elif isinstance(action, LeaveNote):
                self._writing.append(self.tasks.start(off_loop(self.writer.leave_note, action.outcome)))
            elif isinstance(action, Exit):
                if action.is_verdict:  # now, while what the files showed still holds
                    self._writing.append(self.tasks.start(off_loop(self.writer.finish, action.outcome)))
                self.inbox.put(action)
            elif self._links:
                self._links[-1].send(action)
        self._changed.set()

    def report(self, report: Report) -> None:
        self.handle(report)

    async def open(self, read_secret: Callable[[], str]) -> None:
        if not self.placement.is_extra_task:  # from an earlier run under the same name
            await off_loop(files.remove, self.attempt.exit_note(self.placement.rank))
        self.tasks.start(self._keep_connected())
        try:
            if secret := await off_loop(read_secret):
                key = await off_loop(credentials.derive, secret, self.placement.attempt)
                self._tls = await off_loop(keys.keep, self.key_file, key, False)
                self._changed.set()
        except Problem:
            self.handle(membership.NoKey())
            raise
        finally:
            self.tasks.start(self._watch_files())
        await off_loop(self.writer.make_directories)

    async def own_address(self, planned: str) -> str:
        routed = await asyncio.shield(self._routed)
        return planned if self.settings.interface or self.placement.address == planned else routed

    async def wait_for_others(self) -> None:
        """Only rank 0 waits."""

    async def close(self) -> Exit:
        for link in self._links:  # which tells rank 0 that our work has stopped
            link.abort()
        if not self.inbox.has(Exit):  # an orphan, which may have to write the marker
            await self.tasks.within(timeouts.WATCH_FILES + self.settings.silence_timeout, self.inbox.get(Exit))
        if self._writing:
            await asyncio.wait(self._writing, timeout=timeouts.FILE)
        return await self.inbox.get(Exit) if self.inbox.has(Exit) else Exit(CLUSTER_FAILED)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _keep_time(self) -> None:
        next_report = 60
        while True:
            await asyncio.sleep(timeouts.TICK)
            self.handle(membership.Tick(timeouts.TICK))
            waited = time.monotonic() - self._began
            if self.rules.contact is Contact.SEEKING and self.placement.rank == 1 and waited > next_report:
                next_report *= 2
                label, coordinator = self.placement.label, self.placement.name_of(0)
                self.tasks.console.say(f"{label} has waited {text.duration(waited)} for {coordinator}")

    async def _watch_files(self) -> None:
        waits = _pauses()
        while True:
            if not self.rules.wants_files:
                await self._until(lambda: self.rules.wants_files)
                waits = _pauses()
            looked, state = await off_loop(self._look)
            if not self.placement.leader and state.control and not looked.marker:
                self._target = state.control
                self._tls = self._tls or await off_loop(self._fetch_key)
            self.handle(looked)
            # Many nodes may lose rank 0 at once, and only one has a reason to hurry.
            is_urgent = self.rules.contact is Contact.SEEKING or self.rules.is_backup_writer
            await asyncio.sleep(next(waits) if is_urgent else LONGEST_PAUSE)

    def _look(self) -> tuple[Looked, AttemptSnapshot]:
        attempt = self.attempt
        state = attempt.read_state() if files.is_listed(attempt.state) else AttemptSnapshot()
        has_exited = files.is_listed(attempt.exit_note(0))
        is_dropped = self.placement.rank in (*state.lost, *(node.rank for node in state.left))
        error = container_errors.reason_in_files(self.placement.outputs) if has_exited else ""
        return Looked(self.writer.verdict(), state.updated, is_dropped, has_exited, error), state

    def _fetch_key(self) -> ssl.SSLContext | None:
        try:
            key = self.attempt.key.read_bytes()
        except OSError:
            return None
        return keys.keep(self.key_file, key, False)

    async def _keep_connected(self) -> None:
        waits = _pauses()
        while True:
            await self._until(lambda: self.rules.wants_connection and self._target and self._tls)
            assert self._target and self._tls
            trying = self.tasks.start(self._try(*self._target, self._tls))
            if self.rules.contact is Contact.SEEKING:  # one at a time: all nodes arrive at once
                await asyncio.wait([trying])
                await asyncio.sleep(next(waits))
            else:
                await asyncio.sleep(timeouts.DIAL_EVERY)

    async def _try(self, host: str, port: int, tls: ssl.SSLContext) -> None:
        try:
            link = await self._dial(host, port, tls)
        except ssl.SSLCertVerificationError:
            self.handle(DialFailed(f"{host}:{port} has another job's key: give all nodes the same secret."))
            return
        except (OSError, asyncio.TimeoutError) as error:
            refusal = f"{host}:{port} did not answer ({str(error) or 'timed out'})."
            self.handle(DialFailed(refusal, refused=isinstance(error, ConnectionRefusedError)))
            return
        if not self.rules.wants_connection:  # another try, or the old connection, got through first
            link.abort()
            return
        self._links.append(link)
        self.tasks.start(self._listen(link))
        self.handle(membership.Connected())
        with contextlib.suppress(asyncio.TimeoutError):  # its answer ends the silence
            await asyncio.wait_for(self._until(lambda: not self.rules.wants_connection), timeouts.DIAL)

    async def _dial(self, host: str, port: int, tls: ssl.SSLContext) -> Link:
        is_first = self.rules.contact is Contact.SEEKING  # when all nodes arrive at once, rank 0 may be slow
        handshake = timeouts.HANDSHAKE if is_first else timeouts.REDIAL_HANDSHAKE
        connecting = off_loop(socket.create_connection, (host, port), timeouts.DIAL)
        connected = await asyncio.wait_for(connecting, timeouts.HANDSHAKE)  # a name server may hang
        streams = await asyncio.open_connection(
            sock=connected, ssl=tls, server_hostname="", ssl_handshake_timeout=handshake, limit=LONGEST_LINE
        )
        return Link(*streams)

    async def _listen(self, link: Link) -> None:
        while order := await link.receive(Order):
            if not self._routed.done():
                self._routed.set_result(link.writer.get_extra_info("sockname")[0])
            while link in self._links and self._links[0] is not link:
                self._links.pop(0).abort()
            self.handle(order)
        if link in self._links:
            was_newest = self._links[-1] is link
            self._links.remove(link)
            link.abort()
            if was_newest:
                self.handle(membership.Closed())
