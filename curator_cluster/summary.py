"""A job's state in words, for the job's own output and for `status`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.files import Json

MARKER_LINE = "marker: "
MOST_ROWS = 16


def nodes(described: Sequence[Json]) -> str:
    rest = described[MOST_ROWS:]
    return text.table(rows(described[:MOST_ROWS])) + (f"\nand {text.count(len(rest), 'more node')}" if rest else "")


def rows(described: Sequence[Json]) -> list[list[object]]:
    """A header, and a row for each node."""
    cells = list(map(_row, described))
    columns = list(dict.fromkeys(name for row in cells for name in row))
    return [[*columns], *([row.get(name, "") for name in columns] for row in cells)]


def _row(node: Json) -> Json:
    row = {"node": node["name"], "address": node["address"]}
    if "ranks" in node:
        return {**row, "ranks": text.some(node["ranks"]), "GPUs": ",".join(node["gpu_ids"]) or "none"}
    limit = f"{text.size(node['memory_limit'])} each" if node["memory_limit"] else "no limit"
    row.update(workers=node["workers"], memory=limit, scratch=node["scratch"])
    if gpus := node["gpus"]:
        kinds = dict.fromkeys(gpu["name"] for gpu in gpus)
        pools = [text.size(gpu["pool"]) if gpu["pool"] else "none" for gpu in gpus]
        row["GPUs"] = f"{','.join(gpu['id'][:12] for gpu in gpus)} ({', '.join(kinds)})"
        row["RMM pools"] = f"{len(pools)} x {pools[0]}" if len(set(pools)) == 1 else ", ".join(pools)
    return row


def warnings(described: Sequence[Json]) -> list[str]:
    """Each warning once, however many nodes gave it."""
    distinct: dict[str, str] = {}
    for node in described:
        for warning in node["warnings"]:
            distinct.setdefault(warning.replace(f" on {node['name']}", ""), warning)
    found = list(distinct.values())
    if len({node["device"] for node in described}) > 1 and "ranks" not in described[0]:
        on_cpu = text.some(node["name"] for node in described if node["device"] == "cpu")
        found.append(f"{on_cpu} started CPU workers beside other nodes' GPU workers: set DEVICE to have one kind.")
    return found


def memory_kills(state: Json) -> int:
    return sum("passed its memory limit" in note for _, note in state.get("notes", ()))


def how_to_connect(state: Json, job: str, token: str | None) -> str:
    quoted = shlex.quote(job)
    lines = []
    if book := state.get("notebook"):
        port, user = book["port"], f"{book['user']}@" if book["user"] else ""
        if book["login"] and book["host"] != "127.0.0.1":
            lines.append(f"on your laptop: ssh -N -L {port}:{book['host']}:{port} {user}{book['login']}")
        elif state["platform"] != "local":
            jump = f"-J {user}{book['login']} " if book["login"] not in (None, book["node"]) else ""
            lines.append(f"on your laptop: ssh -N -L {port}:{book['host']}:{port} {jump}{user}{book['node']}")
        query = f"?token={token}" if token else ""
        lines.append(f"JupyterLab: http://localhost:{port}/lab{query}")
        if book["proxied"] and state.get("dashboard"):
            lines.append(f"dashboard: http://localhost:{port}/proxy/{state['dashboard']}/status")
        if not token:
            lines.append(f"the job's owner gets the token from: curator-cluster status {quoted}")
    lines.append(f"from Python: client = curator_cluster.connect({job!r})")
    lines.append(f"to end the job: curator-cluster stop {quoted}")
    return "\n".join(lines)
