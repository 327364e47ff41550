"""The hosts of an SSH fleet: from `ssh.hosts`, or from a file in one of three forms."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curator_cluster import user_files
from curator_cluster.errors import BadInput
from curator_cluster.jobfile import JobFile, task
from curator_cluster.jobfile.document import Item
from curator_cluster.settings import values

MAX_HOSTS = 2000
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"  # never a leading dash, which ssh would take for an option
_HOST = rf"(?:{_NAME}|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*)"
_LOGIN = re.compile(
    rf"(?:(?P<user>{_NAME}(?:@{_NAME})?)@)?(?:\[(?P<v6>{_HOST})\]|(?P<host>{_HOST}))(?::(?P<port>\d{{1,5}}))?"
)


@dataclass(frozen=True)
class Host:
    host: str  # to log in to
    user: str | None = None
    port: int | None = None
    address: str | None = None  # for its peers, where that is another
    gpus: int | None = None
    site: str | None = None


def login(typed: str) -> Host:
    found = _LOGIN.fullmatch(values.clean(typed).removeprefix("ssh://"))
    if not found:
        raise ValueError("use a host name or an address, as in node1, ubuntu@10.0.0.1 or node1:2222")
    return Host(found["host"] or found["v6"], found["user"], port(found["port"]) if found["port"] else None)


def user(typed: str) -> str:
    if not re.fullmatch(rf"{_NAME}(?:@{_NAME})?", values.clean(typed)):
        raise ValueError("use a user name")
    return values.clean(typed)


port = values.whole(1, 65535)
FIELDS: dict[str, Callable[[str], Any]] = {
    "address": lambda typed: login(typed).host,
    "user": user,
    "port": port,
    "gpus": values.whole(0, 1024),
    "site": lambda typed: values.clean(typed).lower(),
}


def of(spec: JobFile) -> list[Host]:
    section = spec.sections.get("ssh", {})
    if ("hosts" in section) == ("hosts_file" in section):
        raise BadInput(f"{spec.path}: give either ssh.hosts or ssh.hosts_file.")
    source = section.get("hosts") or section["hosts_file"]
    if "hosts" in section:
        hosts = [host for item in source.items() for host in _from_item(item)]
    else:
        path = task.local_path(spec.path, source, source.text())
        hosts = from_text(user_files.read_text(path), path)
    if not 0 < len(hosts) <= MAX_HOSTS:
        raise source.error(f"{source.path} names {len(hosts)} hosts: it takes 1 to {MAX_HOSTS}.")
    seen = set()
    for host in hosts:
        if (place := (host.host.lower(), host.port)) in seen:
            raise source.error(f"{host.host} is listed twice: list it once, with its number of GPUs.")
        seen.add(place)
    if (spec.num_nodes or 0) > len(hosts):
        raise source.error(f"num_nodes is {spec.num_nodes}, but {source.path} names only {len(hosts)}.")
    return hosts


def _from_item(item: Item) -> list[Host]:
    if not isinstance(item.value, dict):
        return [item.parse(_from_line, name) for name in values.names(item.text())]
    keys = item.section(["host", *FIELDS])
    if "host" not in keys:
        raise item.error("this entry needs `host:`, the name to log in to.")
    fields = {key: keys[key].parse(FIELDS[key]) for key in keys if key != "host"}
    return [dataclasses.replace(keys["host"].parse(login), **fields)]


def from_text(content: str, path: Path) -> list[Host]:
    lines = [re.sub(r"(^|\s)#.*", "", line) for line in content.split("\n")]
    script = "\n".join(lines)
    master = None
    # DT-FM's ip_list.sh: a bash array, and rank 0's private address. It is parsed, never run.
    if array := re.search(r"\bips\s*=\s*\((.*?)\)[ \t;]*$", script, re.DOTALL | re.MULTILINE):
        first = script[: array.start(1)].count("\n") + 1
        entries = [(first + n, word) for n, line in enumerate(array[1].split("\n")) for word in line.split()]
        for number, line in enumerate(lines, 1):
            if found := re.match(r"\s*(?:export\s+)?master_ip\s*=(.*)", line):
                master = Item(str(path), number, "master_ip", found[1].rstrip("; \t")).parse(login).host
    else:
        entries = [(number, line) for number, line in enumerate(lines, 1) if values.clean(line)]
    hosts = [Item(str(path), number, "host", entry.rstrip(",; \t")).parse(_from_line) for number, entry in entries]
    if master and hosts:
        hosts[0] = dataclasses.replace(hosts[0], address=master)
    return hosts


def _from_line(line: str) -> Host:
    """`host`, or as in an MPI hostfile, `host slots=4`."""
    name, *options = re.sub(r"\s*=\s*", "=", values.clean(line)).split() or [""]
    host = login(name)
    for option in options:
        key, _, value = option.partition("=")
        key = {"slots": "gpus"}.get(key.lower(), key.lower())
        if key in FIELDS:
            host = dataclasses.replace(host, **{key: FIELDS[key](value)})
        elif key not in ("max_slots", "max-slots"):
            raise ValueError("write one host a line, followed if need be by slots=, address=, site=, user= or port=")
    return host
