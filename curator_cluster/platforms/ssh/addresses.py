"""Finding, for each host, an address at which its peers reach it.

The one that its sshd saw may be a tunnel's end or lie behind NAT. So each host listens, and its peers try.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.errors import BadInput
from curator_cluster.machine import network
from curator_cluster.platforms.ssh.fleet import Fleet
from curator_cluster.platforms.ssh.hosts import Host
from curator_cluster.remote import ssh_messages as messages
from curator_cluster.settings.values import Ports

TRIED_PORTS = 20  # of cluster.ports


@dataclass(frozen=True)
class Address:
    host: str
    is_behind_nat: bool = False


@dataclass(frozen=True)
class _Listener:
    port: int
    token: str  # its answer, as a private address may be another machine's where the peer is
    candidates: list[Address]


def _is_loopback(address: Address) -> bool:
    return address.host.startswith("127.")


def _candidates(host: Host, reply: messages.Listening, *, needs_own: bool) -> list[Address]:
    if host.address:
        return [Address(host.address, is_behind_nat=not reply.is_named_own)]
    found = list(map(Address, reply.addresses))
    if not needs_own and (login := network.resolve(host.host)) and login not in reply.addresses:
        found.append(Address(login, is_behind_nat=True))
    return found or [Address(host.host)]


def find(fleet: Fleet, hosts: Sequence[Host], port: int, ports: Ports | None, *, needs_own: bool) -> list[Address]:
    """`port` is rank 0's. Dask's servers can give only an address that is their machine's own: `needs_own`."""
    listeners: dict[int, _Listener] = {}
    others = [one for one in network.candidate_ports(ports) if one != port][:TRIED_PORTS]

    def listen(rank: int) -> None:
        token, host = secrets.token_hex(8), hosts[rank]
        request = messages.Listen([*others, 0] if rank else [port], token, host.address)
        reply = fleet.ask(rank, request, messages.Listening)
        listeners[rank] = _Listener(reply.port, token, _candidates(host, reply, needs_own=needs_own))

    def reached_from(rank: int, targets: Sequence[tuple[_Listener, Sequence[Address]]]) -> list[int | None]:
        """For each target, the index of the first of its addresses that answers."""
        asked = [messages.Peer(one.port, one.token, [address.host for address in tried]) for one, tried in targets]
        return fleet.ask(rank, messages.Reach(asked), messages.Reached, 600).indexes

    def cut_off_from(address: Address) -> list[int]:
        ranks: list[int] = []

        def try_from(rank: int) -> None:
            if reached_from(rank, [(leader, [address])]) == [None]:
                ranks.append(rank)

        fleet.each(try_from, range(1, len(hosts)))
        fleet.demand()
        return sorted(ranks)

    fleet.each(listen)
    fleet.demand()
    leader, *peers = (listeners[rank] for rank in range(len(hosts)))
    cut_off = []
    for chosen in leader.candidates:
        cut_off.append([] if hosts[0].address else cut_off_from(chosen))
        if not cut_off[-1]:
            break
    else:
        names = text.some(fleet.names[rank] for rank in min(cut_off, key=len))
        tried = text.some(one.host for one in leader.candidates)
        raise BadInput(
            f"{names} cannot reach port {port} of {fleet.names[0]} at {tried}: open that port, choose another with "
            "ssh.control_port, or give each host an `address` on a network that they share."
        )
    if not _is_loopback(chosen):  # a peer's loopback would then serve rank 0 at most
        for peer in peers:
            peer.candidates.sort(key=_is_loopback)
    # A firewall may close the port that a peer has listened on, and open those that the job will use.
    reached = reached_from(0, [(peer, peer.candidates if len(peer.candidates) > 1 else []) for peer in peers])
    return [chosen, *(peer.candidates[index or 0] for peer, index in zip(peers, reached, strict=True))]
