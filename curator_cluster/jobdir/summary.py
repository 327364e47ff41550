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
    free = f" ({text.size(node['scratch_free'])} free)" if "scratch_free" in node else ""
    row.update(workers=node["workers"], memory=limit, scratch=node["scratch"] + free)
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


def _tunnel(state: Json, host: str, port: int) -> list[str]:
    """The ssh line that brings a port of rank 0 to the user's own machine, if it is elsewhere."""
    known = state.get("notebook") or {**state, "node": state["nodes"][0]["name"]}
    login, node, user = known.get("login"), known["node"], f"{known['user']}@" if known.get("user") else ""
    start = f"on your laptop: ssh -N -L {port}:{host}:{port}"
    if login and host != "127.0.0.1":
        return [f"{start} {user}{login}"]
    if state["platform"] == "local":
        return []
    jump = f"-J {user}{login} " if login not in (None, node) else ""
    return [f"{start} {jump}{user}{node}"]


def how_to_open_dashboard(state: Json) -> list[str]:
    if not (port := state.get("dashboard")):
        return []
    return [*_tunnel(state, "127.0.0.1", port), f"dashboard: http://localhost:{port}/status"]


def how_to_connect(state: Json, job: str, token: str | None) -> str:
    quoted = shlex.quote(job)
    lines = []
    book = state.get("notebook")
    if book:
        root = f"{'https' if book.get('secure') else 'http'}://localhost:{book['port']}{book.get('base_url', '/')}"
        lines += _tunnel(state, book["host"], book["port"])
        lines.append(f"JupyterLab: {root}lab" + (f"?token={token}" if token else ""))
        if book["proxied"] and state.get("dashboard"):
            lines.append(f"dashboard: {root}proxy/{state['dashboard']}/status")
        if not token:
            lines.append(f"the job's owner gets the token from: curator-cluster status {quoted}")
    if not (book and book["proxied"]):
        lines += how_to_open_dashboard(state)
    lines.append(f"from Python: client = curator_cluster.connect({job!r})")
    lines.append(f"to end the job: curator-cluster stop {quoted}")
    return "\n".join(lines)
