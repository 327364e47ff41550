"""`ssh.network`: the delay and the rate between each two hosts."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from curator_cluster.errors import suggestion
from curator_cluster.jobfile.document import Item
from curator_cluster.platforms.ssh.hosts import Host
from curator_cluster.settings import values

Shape = tuple[float, float]  # ms one way, and Gbit/s; 0 for no change


def between(network: Item | None, hosts: Sequence[Host]) -> list[dict[int, Shape]]:
    """For each host, the shape of its link to each other host that has one."""
    if not network:
        return [{} for _ in hosts]
    keys = network.section(["delay_ms", "rate_gbit", "links"])
    default = _shape(keys, (0, 0))
    sites = sorted({host.site for host in hosts if host.site})
    pairs: dict[frozenset[str | None], Shape] = {}
    listed = keys["links"].items() if "links" in keys else []
    for item in listed:
        link = item.section(["sites", "delay_ms", "rate_gbit"])
        given = link["sites"].items() if "sites" in link else []
        names = [name.lower() for site in given for name in site.parse(values.names)]
        if len(names) != 2:
            raise item.error("a link needs `sites: [A, B]`. Name one site twice for the links inside it.")
        for name in names:
            if name not in sites:
                raise item.error(
                    f"no host has the site {name!r}: {suggestion(name, sites) if sites else 'give each a `site`.'}"
                )
        if frozenset(names) in pairs:
            raise item.error(f"the link between {names[0]} and {names[1]} is given twice: it holds both ways.")
        pairs[frozenset(names)] = _shape(link, default)

    def links_of(host: Host) -> dict[int, Shape]:
        shapes = [pairs.get(frozenset((host.site, peer.site)), default) for peer in hosts]
        return {rank: shape for rank, shape in enumerate(shapes) if any(shape) and hosts[rank] is not host}

    return [links_of(host) for host in hosts]


def _shape(keys: dict[str, Item], default: Shape) -> Shape:
    delay = keys["delay_ms"].parse(_number("ms", 0, 10_000)) if "delay_ms" in keys else default[0]
    rate = keys["rate_gbit"].parse(_number("gbit", 0.0001, 1000)) if "rate_gbit" in keys else default[1]
    return delay, rate


def _number(unit: str, least: float, most: float) -> Callable[[str], float]:
    def parse(typed: str) -> float:
        found = re.fullmatch(rf"{values.NUMBER}\s*(?:{unit})?", values.clean(typed).lower(), re.ASCII)
        if not found or not least <= float(found[1]) <= most:
            raise ValueError(f"use a number from {least:g} to {most:g}, with a point for decimals")
        return float(found[1])

    return parse
