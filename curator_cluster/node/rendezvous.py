"""How nodes get the job's key and find rank 0.

Where the platform names rank 0 and a port, each node derives the key from a secret. Otherwise rank 0
makes a key, and leaves it with its address in the attempt's directory.
"""

from __future__ import annotations

import asyncio
import ssl
import time

from curator_cluster import files, text
from curator_cluster.control import credentials
from curator_cluster.errors import BadInput, Outcome, Problem, exited_early
from curator_cluster.jobdir.job import absolute, outcome_of
from curator_cluster.machine import network
from curator_cluster.node.context import Node, off_loop
from curator_cluster.node.control import Follower, Leader
from curator_cluster.settings import Settings, values

OLD_MARKER_GRACE = 5  # seconds for rank 0 to clear a marker that was there before we first looked


def read_secret(node: Node) -> str:
    """Take the secret out of the environment, so that no child sees it."""
    secret = values.clean(node.environ.pop(credentials.SECRET_VARIABLE, ""))
    if node.settings.secret_file:
        try:
            secret = values.clean(absolute(node.settings.secret_file).read_text(errors="replace"))
        except OSError as error:
            name = node.settings.named("secret_file")
            raise BadInput(f"{name}: cannot read {node.settings.secret_file} ({error.strerror}).") from None
    if secret:
        return credentials.checked(secret)
    if node.place.leader and node.place.size > 1:
        raise BadInput(
            f"nodes on {node.place.platform} share no private files, so they need a secret: start the job with "
            f"`curator-cluster submit`, or give all nodes one {credentials.SECRET_VARIABLE} "
            f"({credentials.HOW_TO_MAKE})."
        )
    return ""


def _keep_key(node: Node, key: bytes) -> None:
    try:
        files.publish(node.scratch.key, key, mode=0o600)
    except OSError as error:
        raise Problem(f"cannot write to {node.scratch.short} ({error.strerror}): set --scratch-dir.") from None


def _share_key(node: Node, key: bytes, needed: bool) -> None:
    """For the other nodes and for `connect`; but never where the file system ignores 0600."""
    shared = node.layout.attempt.key
    try:
        files.publish(shared, b"", mode=0o600)
        if not shared.stat().st_mode & 0o077:
            files.publish(shared, key, mode=0o600)
            return
    except OSError as error:
        raise BadInput(f"cannot write {shared} ({error.strerror}): free space there, or move LOGDIR.") from None
    files.remove(shared)
    if needed:
        raise BadInput(
            f"{node.layout.log_dir} cannot keep the job's key private (it ignores mode 0600): move LOGDIR, "
            f"or give all nodes one {credentials.SECRET_VARIABLE} ({credentials.HOW_TO_MAKE})."
        )


async def open_for_others(node: Node, leader: Leader, secret: str) -> tuple[str, int]:
    place = node.place
    try:
        address = await off_loop(network.own_address, node.settings, place)
    except BadInput:  # the plan reports it, and the others must still be able to hear of that
        address = await off_loop(network.own_address, Settings(), place)
    key = await off_loop(credentials.derive, secret or credentials.new_secret(), place.attempt)
    _keep_key(node, key)
    await off_loop(_share_key, node, key, place.size > 1 and not secret)
    host, ports = address, network.candidate_ports(node.settings.ports)
    if place.leader and place.size > 1:
        # The others' name for us may lead to any of our interfaces.
        named = await off_loop(network.resolve, place.leader[0])
        host, ports = named if named and network.is_loopback(named) else "0.0.0.0", [place.leader[1]]
    tls = credentials.context(node.scratch.key, server=True)
    for port in ports:
        try:
            return address if host == "0.0.0.0" else host, await leader.listen(host, port, tls)
        except OSError as error:
            obstacle = error.strerror
    where = f"{host}:{ports[0]}" if len(ports) == 1 else f"{host}, on any of --ports {node.settings.ports}"
    raise Problem(f"{node.label} cannot listen on {where} ({obstacle}).")


async def join(node: Node, follower: Follower, secret: str) -> str:
    """Look for rank 0 until it answers. Returns the address of ours that reaches it."""
    if secret:
        _keep_key(node, credentials.derive(secret, node.place.attempt))
    attempt, began = node.layout.attempt, time.monotonic()
    pause, old_marker, next_report = 0.02, None, 60
    obstacle = f"{attempt.state} never appeared: is LOGDIR shared by all nodes, and mounted in the container?"
    while (waited := time.monotonic() - began) < node.settings.start_timeout:
        target, ended = (node.place.leader, None) if node.place.leader else await off_loop(_look, node, secret)
        old_marker = bool(ended) if old_marker is None else old_marker and bool(ended)
        if ended and (not old_marker or waited > OLD_MARKER_GRACE or node.ended.done()):
            follower.accept(ended)
            return network.LOOPBACK
        if not ended and not node.place.leader and 0 in await off_loop(attempt.exited_early):
            follower.lost = "closed"
            raise Problem(exited_early(node.place.name_of(0)).reason)
        if target and not ended:
            try:
                tls = credentials.context(node.scratch.key, server=False)
                return await asyncio.wait_for(follower.connect(*target, tls), 20)
            except ssl.SSLCertVerificationError:
                obstacle = f"{target[0]}:{target[1]} has another job's key: give all nodes the same secret."
            except (OSError, asyncio.TimeoutError) as error:
                obstacle = f"{target[0]}:{target[1]} did not answer ({str(error) or 'timed out'})."
        if waited > next_report and node.place.rank == 1:
            node.say(f"{node.label} has waited {text.duration(waited)} for {node.place.name_of(0)}")
            next_report *= 2
        await asyncio.sleep(pause)  # each look loads a metadata server that the whole site shares
        pause = min(2, max(pause, waited / 10))
    timeout = f"{text.duration(node.settings.start_timeout)} ({node.settings.named('start_timeout')})"
    follower.lost = "closed"
    raise Problem(f"{node.place.name_of(0)} did not appear within {timeout}; {obstacle}")


def _look(node: Node, secret: str) -> tuple[tuple[str, int] | None, Outcome | None]:
    """Where rank 0 listens, or how the attempt ended."""
    attempt = node.layout.attempt
    if files.is_listed(attempt.marker):
        return None, outcome_of(files.read_json(attempt.marker))
    control = files.read_json(attempt.state).get("control") if files.is_listed(attempt.state) else None
    if control and not secret:
        try:
            _keep_key(node, attempt.key.read_bytes())
        except OSError:
            return None, None
    return (control[0], control[1]) if control else None, None
