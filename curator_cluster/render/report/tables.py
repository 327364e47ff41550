"""The report's tables, for its page and its text alike. Their cells are plain text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.jobdir.bill import Bill, BriefBill, NodeBill
from curator_cluster.jobdir.state import AttemptSnapshot, StageState
from curator_cluster.jobs.cost import Cost
from curator_cluster.jobs.status.facts import StageStatus
from curator_cluster.render import cluster_text, task_text
from curator_cluster.render.bill_text import hours

Row = Sequence[str]
MAX_WORKERS = 200
RATES = ("shards/s", "bytes/s")


@dataclass(frozen=True)
class Table:
    title: str
    header: Row
    rows: Sequence[Row]
    most: int = 10  # rows that are shown at first
    remark: str = ""

    @property
    def shown(self) -> Sequence[Row]:
        return self.rows[: self.most]

    @property
    def folded(self) -> Sequence[Row]:
        return self.rows[self.most :]


def figures(total: Bill) -> dict[str, str]:
    shares = {"workers busy": total.busy_share, "CPUs busy": total.cpu_share, "GPUs busy": total.gpu_share}
    times = {"node-hours": total.node_seconds, "GPU-hours": total.gpu_seconds}
    return {
        **{name: hours(seconds) for name, seconds in times.items() if seconds},
        **{name: _percent(share) for name, share in shares.items() if share is not None},
    }


def rates(bill: BriefBill) -> tuple[str, str]:
    shards, size = bill.per_second(bill.shards_done), bill.per_second(bill.bytes_done)
    return (
        ("", "") if shards is None else (f"{shards:,.0f}" if shards >= 100 else f"{shards:.3g}", text.size(size or 0))
    )


def as_text(table: Table) -> str:
    rest = f"\nand {len(table.folded)} more: --json has all" if table.folded else ""
    return f"{table.title}\n{text.table([table.header, *table.shown], widest=60)}{rest}"


def of_work(cost: Cost, stages: Sequence[StageStatus]) -> list[Table]:
    tables = [_stages(cost, stages), _shards(cost), _counters(cost), _failed_shards(cost), _errors(cost)]
    tables += [_kinds(cost), _slowest(cost), _nodes(cost), _workers(cost), _attempts(cost)]
    return [table for table in tables if table.rows]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _span(seconds: float) -> str:
    return f"{1000 * seconds:.2g} ms" if seconds < 0.095 else text.duration(seconds)


def _stages(cost: Cost, stages: Sequence[StageStatus]) -> Table:
    """The stages of the job file, each followed by its calls of `cc.stage`."""

    def figures_of(one: StageState) -> Row:
        bill = one.cost
        times = (text.duration(bill.seconds), hours(bill.node_seconds), hours(bill.gpu_seconds))
        peak = text.size(bill.worker_peak) if bill.worker_peak else ""
        return (one.workers, *times, _percent(bill.busy_share), peak, *(rates(bill) if has_rates else ()))

    rows: list[Row] = []
    has_rates = any(one.cost.shards_done for one in cost.stages)
    of_rates = RATES if has_rates else ()
    for name, state in [(stage.name, stage.state) for stage in stages] or [("", "")]:
        own = [one for one in cost.stages if one.name == name]
        for one in own:
            title = ": ".join(filter(None, [name, one.call])) or "(at the start)"
            rows.append((title, "" if one.call else state, *figures_of(one)))
        if name and not own:
            rows.append((name, state, *[""] * (6 + len(of_rates))))
    header = ("stage", "state", "workers", "time", "node-hours", "GPU-hours", "workers busy", "fullest worker")
    return Table("Stages", (*header, *of_rates), rows, most=30)


def _shards(cost: Cost) -> Table:
    rows = [(one.function, task_text.shards_done(one), f"{one.skipped:,}", one.output) for one in cost.shards]
    return Table("Shards", ("function", "done", "before this job", "output"), rows)


def _counters(cost: Cost) -> Table:
    rows = [
        (one.function, name, task_text.number(total)) for one in cost.shards for name, total in one.counters.items()
    ]
    return Table("Counters", ("function", "counter", "sum"), rows, most=30)


def _failed_shards(cost: Cost) -> Table:
    rows = [(one.function, source, cause) for one in cost.shards for source, cause in one.failures]
    return Table("Shards that were set aside", ("function", "input", "cause"), rows)


def _errors(cost: Cost) -> Table:
    rows = []
    for group in task_text.by_blame(cost.errors):
        first = group.examples[0] if group.examples else None
        about = (task_text.subject(first.task), first.task.node) if first else ("", "")
        rows.append(
            (f"{group.count:,}", group.function, *about, task_text.what_happened(group, first) if first else "")
        )
    return Table("Errors", ("tasks", "function", "first input", "node", "what happened"), rows)


def _kinds(cost: Cost) -> Table:
    whole = sum(kind.seconds for kind in cost.kinds) or 1
    rows = [
        (
            kind.name,
            task_text.done_of_total(kind),
            *(_span(kind.seconds), _percent(kind.seconds / whole)),
            *(_span(kind.seconds / (kind.runs or 1)), _span(kind.longest)),
        )
        for kind in cost.kinds
    ]
    return Table("Time by kind of task", ("kind", "done", "time", "share", "mean", "longest"), rows)


def _slowest(cost: Cost) -> Table:
    rows = [(_span(task.seconds), task.function, task.node, task_text.subject(task)) for task in cost.slowest]
    return Table("Slowest inputs", ("time", "function", "node", "input"), rows, most=5)


def _nodes(cost: Cost) -> Table:
    def row(node: NodeBill) -> Row:
        alone = Bill([node])
        shares = [alone.busy_share, alone.cpu_share]
        if has_gpus:
            shares.append(alone.gpu_share)
        return (node.name, text.duration(node.seconds), *map(_percent, shares), text.size(node.peak_memory))

    has_gpus = cost.total.gpu_share is not None
    of_gpus = ["GPUs busy"] if has_gpus else []
    header = ("node", "time", "workers busy", "CPUs busy", *of_gpus, "peak memory")
    fullest_first = sorted(cost.by_node(), key=lambda node: -node.peak_memory)
    remark = "A node's memory is the sum of its processes', in which pages that they share count again."
    return Table("Nodes, the fullest first", header, list(map(row, fullest_first)), most=8, remark=remark)


def _workers(cost: Cost) -> Table:
    peaks = [(peak, index, node) for node in cost.by_node() for index, peak in enumerate(node.worker_peaks)]
    rows = [
        (f"a worker on {node.name}" if cost.is_estimate else f"{node.name}-{node.rank}-{index}", text.size(peak))
        for peak, index, node in sorted(peaks, key=lambda entry: -entry[0])[:MAX_WORKERS]
    ]
    title = (
        f"The {len(rows)} fullest of {len(peaks):,} workers" if len(rows) < len(peaks) else "Workers, the fullest first"
    )
    return Table(title, ("worker", "peak memory"), rows, most=5)


def _attempts(cost: Cost) -> Table:
    rows = [(name, hours(bill.node_seconds), _percent(bill.busy_share)) for name, bill in cost.bills.items()]
    return Table("Attempts", ("attempt", "node-hours", "workers busy"), rows if len(rows) > 1 else [])


def of_attempt(snapshot: AttemptSnapshot, began: float) -> list[Table]:
    """What only the page has."""
    if not snapshot.phase:
        return []
    events = sorted([(began, "the first node started"), *snapshot.timeline, *snapshot.notes])
    dropped = sum((snapshot.note_counts or {}).values()) - len(snapshot.notes)
    remark = f"{text.count(dropped, 'earlier event')} not kept." if dropped > 0 else ""
    timeline = [(text.duration(max(0, at - began)), what) for at, what in events]
    tables = [Table("Timeline", ("after", "event"), timeline, most=20, remark=remark)]
    if snapshot.nodes:
        header, *rows = cluster_text.rows(snapshot.nodes)
        tables.append(Table("What each node was given", header, rows, most=8))
    if snapshot.settings:
        given_first = sorted(snapshot.settings, key=lambda row: row[2] == "default")
        given = sum(origin != "default" for _, _, origin in snapshot.settings)
        tables.append(Table("Settings", ("setting", "value", "from"), given_first, most=given))
    versions = (snapshot.nodes[0].versions if snapshot.nodes else None) or {"curator-cluster": snapshot.version}
    return [*tables, Table("Versions", list(versions), [list(versions.values())])]
