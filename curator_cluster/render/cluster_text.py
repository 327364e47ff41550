"""A job's state in words, for the job's own output and for `status`."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.engines import registry
from curator_cluster.errors import Outcome, State
from curator_cluster.jobdir.state import AttemptSnapshot, SizeState
from curator_cluster.protocol.reports import NodeInfo

MAX_ROWS = 16


def nodes(described: Sequence[NodeInfo]) -> str:
    rest = described[MAX_ROWS:]
    return text.table(rows(described[:MAX_ROWS])) + (f"\nand {text.count(len(rest), 'more node')}" if rest else "")


def workers_of(described: Sequence[NodeInfo]) -> str:
    """As in "8 GPU workers"."""
    counts: Counter[str] = Counter()
    for node in described:
        if node.runs_ray:
            counts += Counter({"Ray CPU": node.workers, "GPU": len(node.gpu_ids)})
        elif node.ranks is None:
            counts[f"{node.device.upper()} worker"] += node.workers
        else:
            counts["rank"] += len(node.ranks)
    return " and ".join(text.count(count, noun) for noun, count in counts.items())


def rows(described: Sequence[NodeInfo]) -> list[list[str]]:
    """A header, and a row for each node."""
    cells = list(map(_row, described))
    columns = list(dict.fromkeys(name for row in cells for name in row))
    return [columns, *([row.get(name, "") for name in columns] for row in cells)]


def _row(node: NodeInfo) -> dict[str, str]:
    row = {"node": node.name, "address": node.address}
    if node.ranks is not None:
        return {**row, "ranks": text.some(node.ranks), "GPUs": ",".join(node.gpu_ids) or "none"}
    limit = f"{text.size(node.memory_limit)} each" if node.memory_limit else "no limit"
    free = "" if node.scratch_free is None else f" ({text.size(node.scratch_free)} free)"
    if node.object_store:
        sizes = {"CPUs": str(node.workers), "GPUs": ",".join(one[:12] for one in node.gpu_ids) or "none"}
        return {**row, **sizes, "object store": text.size(node.object_store), "scratch": node.scratch + free}
    row.update(workers=str(node.workers), memory=limit, scratch=node.scratch + free)
    if node.gpus:
        kinds = dict.fromkeys(gpu.name for gpu in node.gpus)
        pools = [text.size(gpu.pool) if gpu.pool else "none" for gpu in node.gpus]
        row["GPUs"] = f"{','.join(gpu.id[:12] for gpu in node.gpus)} ({', '.join(kinds)})"
        listed = f"{len(pools)} x {pools[0]}" if len(set(pools)) == 1 else ", ".join(pools)
        row["RMM pools"] = listed if any(gpu.pool for gpu in node.gpus) else "none"
    return row


def _tunnel(state: AttemptSnapshot, host: str, port: int) -> list[str]:
    """The ssh line that brings a port of rank 0 to the user's own machine, if it is elsewhere."""
    login, user = state.login, f"{state.user}@" if state.user else ""
    node = state.nodes[0].name if state.nodes else state.host
    start = f"on your laptop: ssh -N -L {port}:{host}:{port}"
    if login and host != "127.0.0.1":
        return [f"{start} {user}{login}"]
    if state.platform == "local":
        return []
    jump = f"-J {user}{login} " if login not in (None, node) else ""
    return [f"{start} {jump}{user}{node}"]


def how_to_open_dashboard(state: AttemptSnapshot) -> list[str]:
    if not state.dashboard:
        return []
    page = "status"
    if state.active_engine is registry.RAY:
        page = f" (its token: curator-cluster exec {shlex.quote(state.job_id)} -- ray get-auth-token)"
    return [*_tunnel(state, "127.0.0.1", state.dashboard), f"dashboard: http://localhost:{state.dashboard}/{page}"]


def how_to_connect(state: AttemptSnapshot, job: str, token: str | None) -> str:
    quoted = shlex.quote(job)
    lines = []
    book = state.notebook
    if book:
        root = f"{'https' if book.secure else 'http'}://localhost:{book.port}{book.base_url}"
        lines += _tunnel(state, book.host, book.port)
        lines.append(f"JupyterLab: {root}lab" + (f"?token={token}" if token else ""))
        if book.proxied and state.dashboard:
            lines.append(f"dashboard: {root}proxy/{state.dashboard}/status")
        if not token:
            lines.append(f"the job's owner gets the token from: curator-cluster status {quoted}")
    if not (book and book.proxied):
        lines += how_to_open_dashboard(state)
    if state.active_engine is registry.RAY:
        lines.append(f"to run a script on the cluster: curator-cluster exec {quoted} -- python SCRIPT")
    else:
        lines.append(f"from Python: client = curator_cluster.connect({job!r})")
    lines.append(f"to end the job: curator-cluster stop {quoted}")
    return "\n".join(lines)


def queued_nodes(sizing: SizeState) -> str:
    reasons = dict.fromkeys(sizing.reasons[job] for job in sizing.queued if job in sizing.reasons)
    return f"queued: Slurm job {text.some(sizing.queued)}" + (f" ({text.some(reasons)})" if reasons else "")


def has_ended(outcome: Outcome, *, is_in_slurm_job: bool) -> str:
    """For the owner of a `cc.Cluster`. `is_in_slurm_job` is said of its scheduler."""
    cure = ' Its scheduler ran in that job. With scheduler="here", a cluster outlives its jobs.'
    was_slurms_doing = is_in_slurm_job and outcome.state is State.INTERRUPTED
    return f"the cluster has ended: {outcome.reason}" + cure * was_slurms_doing
