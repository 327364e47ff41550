"""Which of this machine's addresses the cluster uses."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

import psutil

from curator_cluster.errors import BadInput
from curator_cluster.placement import Placement
from curator_cluster.settings import Settings

LOOPBACK = "127.0.0.1"
VIRTUAL = ("docker", "virbr", "veth", "br-", "cni")


def interfaces() -> dict[str, list[str]]:
    """Addresses of the interfaces that are up, IPv4 first."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        v4 = [e.address for e in entries if e.family == socket.AF_INET]
        v6 = [e.address for e in entries if e.family == socket.AF_INET6 and "%" not in e.address]
        if name in up and v4 + v6:
            found[name] = v4 + v6
    return found


def interface_of(address: str) -> str | None:
    return next((name for name, addresses in interfaces().items() if address in addresses), None)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address(settings: Settings, place: Placement) -> str:
    """The address to offer to the others. With no INTERFACE, ranks above 0 use their route to rank 0."""
    known = interfaces()
    if settings.interface:
        for name in (settings.interface, settings.interface.lower()):
            if name in known:
                return known[name][0]
        listed = ", ".join(f"{name} ({addresses[0]})" for name, addresses in known.items())
        raise BadInput(
            f"{settings.named('interface')}={settings.interface!r} is not an interface with an address on "
            f"{place.name}: use one of {listed}, or leave it unset."
        )
    if place.platform == "local":
        return LOOPBACK
    own = [a for name, addresses in known.items() if not name.startswith(VIRTUAL) for a in addresses]
    if (given := resolve(place.address)) and (given in own or is_loopback(given)):
        return given
    guesses = [resolve(socket.gethostname()), route_to(place.neighbour), *own]
    return next((a for a in guesses if a in own and not is_loopback(a)), LOOPBACK)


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


def free_port(address: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])
