"""Chooses the address of this machine that the cluster uses."""

from __future__ import annotations

import contextlib
import fnmatch
import ipaddress
import itertools
import random
import socket
import sys
from collections.abc import Mapping

import psutil

from curator_cluster.errors import BadInput, Problem
from curator_cluster.machine.placement import Placement
from curator_cluster.settings import Settings
from curator_cluster.settings.values import Ports

LOOPBACK = "127.0.0.1"
VIRTUAL = ("docker", "virbr", "veth", "br-", "cni")


def interfaces() -> dict[str, list[str]]:
    """Addresses of the interfaces that are up, IPv4 first."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        v4 = [e.address for e in entries if e.family == socket.AF_INET]
        v6 = [e.address for e in entries if e.family == socket.AF_INET6 and "%" not in e.address]
        if name.partition(":")[0] in up and v4 + v6:  # an alias, such as eth0:1, has no state of its own
            found[name] = v4 + v6
    return found


def interface_of(address: str) -> str | None:
    return next((name for name, addresses in interfaces().items() if address in addresses), None)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address(settings: Settings, placement: Placement) -> str:
    """The address to offer to the others. With no INTERFACE, ranks above 0 use their route to rank 0."""
    known = interfaces()
    if settings.interface:
        return _on_chosen_interface(settings, placement, known)
    if placement.platform == "local":
        return placement.address or LOOPBACK
    own = [a for name, addresses in known.items() if not name.startswith(VIRTUAL) for a in addresses]
    if (given := resolve(placement.address)) and (given in own or is_loopback(given)):
        return given
    guesses = [resolve(socket.gethostname()), route_to(placement.neighbour), *own]
    return next((a for a in guesses if a in own and not is_loopback(a)), LOOPBACK)


def _on_chosen_interface(settings: Settings, placement: Placement, known: Mapping[str, list[str]]) -> str:
    assert settings.interface
    refusal = f"is not an interface with an address on {placement.name}"
    address = first_match(settings.interface, known)
    if address and is_loopback(address) and _has_other_hosts(placement, known):
        refusal = f"is the loopback interface of {placement.name}, which the job's other nodes cannot reach"
        known = {name: addresses for name, addresses in known.items() if not is_loopback(addresses[0])}
        address = first_match(settings.interface, known)  # a pattern or a list may fit another too
    if address:
        return address
    listed = in_words(known)
    raise BadInput(
        f"{settings.named('interface')}={settings.interface!r} {refusal}: use one of {listed}, or leave it unset."
    )


def in_words(known: Mapping[str, list[str]]) -> str:
    """Interfaces, each with its first address."""
    return ", ".join(f"{name} ({addresses[0]})" for name, addresses in known.items())


def _has_other_hosts(placement: Placement, known: Mapping[str, list[str]]) -> bool:
    """Several nodes of a job may be one machine. The first two tell."""
    own = {address for addresses in known.values() for address in addresses}
    peers = (placement.addresses or placement.names)[:2]
    others = [resolve(host) for rank, host in enumerate(peers) if rank != placement.rank]
    return any(not address or not (address in own or is_loopback(address)) for address in others)


def first_match(choices: str, known: Mapping[str, list[str]]) -> str | None:
    """An address for the first choice that this machine has: a name, a pattern of names, or a subnet."""
    for choice in choices.split(","):
        if choice in known:
            return known[choice][0]
        for name, addresses in sorted(known.items()):
            if "/" in choice:
                subnet = ipaddress.ip_network(choice, strict=False)
                fitting = [address for address in addresses if ipaddress.ip_address(address) in subnet]
            else:
                fitting = addresses if fnmatch.fnmatchcase(name.lower(), choice.lower()) else []
            if fitting:
                return fitting[0]
    return None


def resolve(host: str | None) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        return socket.gethostbyname(host) if host else None
    return None


def route_to(address: str | None) -> str | None:
    """The local end of the route to `address`. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        if address:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    return None


def candidate_ports(ports: Ports | None) -> list[int]:
    """Shuffled, so that jobs which start together on a node seldom meet. Port 0 is the kernel's choice."""
    return random.sample(ports.all, len(ports.all)) if ports else [0]


def claim(port: int) -> bool:
    """Keeps our other jobs on this machine, of any user, from choosing a port whose server has yet to start.

    The claim is the name of an abstract socket, which only Linux has. It lasts as long as this process.
    """
    if not port or sys.platform != "linux":
        return True
    with socket.socket(socket.AF_UNIX) as lock, contextlib.suppress(OSError):
        lock.bind(f"\0curator-cluster-port-{port}")
        lock.detach()
        return True
    return False


def claim_share(ports: Ports, needed: int, most: int) -> list[int]:
    """Claims `needed` ports if there are that many, then about half of the rest, up to `most` in total."""
    candidates = iter(candidate_ports(ports))
    first = list(itertools.islice(filter(claim, candidates), needed))
    every_second = itertools.islice(candidates, 0, None, 2)
    return [*first, *itertools.islice(filter(claim, every_second), max(0, most - len(first)))]


def free_port(address: str, ports: Ports | None = None) -> int:
    for port in candidate_ports(ports):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address, port))
            return int(probe.getsockname()[1])
    raise Problem(f"no port is free on {address}" + (f" in --ports {ports}: widen the range." if ports else "."))
