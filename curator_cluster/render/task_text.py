"""A job's tasks in words, for its own output, its verdict, `status`, `tasks` and the report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from curator_cluster import text
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.protocol.work import ErrorGroup, Failure, Fate, Kind, Shards, TaskInfo, Work

GROUPS_IN_A_VERDICT = 3
TASKS_IN_A_VERDICT = 5
SHARDS_IN_A_VERDICT = 3


def on_node(task: TaskInfo) -> str:
    return f"{task.title} (on {task.node})" if task.node else task.title


def subject(task: TaskInfo) -> str:
    """What tells it from the others of its function."""
    return text.some(task.inputs, 3) or task.arguments or task.key


def heading(group: ErrorGroup) -> str:
    tasks = text.count(group.count, "task")
    if not group.examples:
        return f"{tasks} failed in other ways"
    how = {
        Fate.RAISED: f"failed with {group.error}" + (f" at {group.where}" if group.where else ""),
        Fate.KILLED_WORKER: f"ran on a worker that {group.error}",
        Fate.GIVEN_UP: "failed with KilledWorker, because too many of their workers died",
    }
    return f"{tasks} of {group.function} {how[group.fate]}"


def what_happened(group: ErrorGroup, failure: Failure) -> str:
    """The words that follow the task's name in a sentence."""
    if group.fate is Fate.KILLED_WORKER:
        again = f", {failure.times} times" if failure.times > 1 else ""
        return f"was running when its worker {group.error}{again}"
    if group.fate is Fate.GIVEN_UP:
        return f"was given up with KilledWorker: {failure.message} died while it was assigned to them"
    return f"failed with {group.error}" + (f": {failure.message}" if failure.message else "")


def sentence(group: ErrorGroup, failure: Failure) -> str:
    return f"task {on_node(failure.task)} {what_happened(group, failure)}"


def by_blame(groups: Sequence[ErrorGroup]) -> list[ErrorGroup]:
    """The likeliest cause of a command's failure comes first: the latest, but not a mere bystander."""
    latest_first = groups[::-1]
    return sorted(latest_first, key=lambda group: (not group.examples, group.fate is Fate.GIVEN_UP))


def failures(groups: Sequence[ErrorGroup], max_groups: int, max_tasks: int) -> list[str]:
    lines = []
    for group in by_blame(groups)[:max_groups]:
        shown = group.examples[:max_tasks]
        lines += [sentence(group, failure) for failure in shown]
        if not shown:
            lines.append(heading(group))
        elif group.count > len(shown):
            lines.append(f"  and {text.count(group.count - len(shown), 'more task')} of {group.function} like that")
        if group.where:
            lines.append(f"  at {group.where}")
    if rest := by_blame(groups)[max_groups:]:
        lines.append(f"and {sum(group.count for group in rest)} more: `curator-cluster tasks --errors` lists them")
    return lines


def full_disks(work: Work, nodes: Sequence[NodeInfo]) -> list[str]:
    hint = "point --scratch-dir at a larger disk, or give the workers more memory"
    full = [node for node in nodes if node.rank in work.full_disks]
    return [f"the scratch disk of {node.name} is full, at {node.scratch}: {hint}" for node in full]


def still_running(work: Work) -> list[str]:
    shown = work.oldest[:TASKS_IN_A_VERDICT]
    lines = [f"task {on_node(task)} had been running for {text.duration(task.seconds)}" for task in shown]
    if shown and work.running > len(shown):  # with none to show, all that were counted have ended since
        lines.append(f"  and {text.count(work.running - len(shown), 'younger task')}")
    return lines


def shards_done(shards: Shards) -> str:
    failed = f", {shards.failed:,} failed" if shards.failed else ""
    deferred = f", {shards.deferred:,} left by `limit`" if shards.deferred else ""
    return f"{shards.done + shards.skipped:,} of {shards.total:,}{failed}{deferred}"


def counters(sums: Mapping[str, float]) -> str:
    return ", ".join(f"{text.short(name, 60)} {number(value)}" for name, value in sums.items())


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.10g}"


def set_aside(calls: Iterable[Shards]) -> str:
    """For the verdict of a job that has gone on without them. Empty if there are none."""
    failing = [call for call in calls if call.failed]
    count = sum(call.failed for call in failing)
    sources = [source for call in failing for source, _ in call.failures][:SHARDS_IN_A_VERDICT]
    more = f" and {count - len(sources):,} more" if count > len(sources) else ""
    return f"{text.count(count, 'shard')} set aside: {', '.join(sources)}{more}" if count else ""


def failed_shards(shards: Shards, most: int) -> list[str]:
    """Lines for the failed shards, and for the nodes on which good shards have failed."""
    lines = [f"shard {source} failed: {cause}" for source, cause in shards.failures[:most]]
    if shards.failed > len(lines):
        lines.append(f"  and {shards.failed - len(lines):,} more of {shards.function}")
    for place in shards.barred:
        lines.append(f"{place} failed shards of {shards.function} that others finished, and got no more")
    return lines


def done_of_total(kind: Kind) -> str:
    return f"{kind.done:,} of {kind.total:,}" + (f" ({kind.failed:,} failed)" if kind.failed else "")


BAR_WIDTH = 30


def bar(ended: int, total: int) -> str:
    filled = BAR_WIDTH * ended // (total or 1)
    return "\N{FULL BLOCK}" * filled + "\N{LIGHT SHADE}" * (BAR_WIDTH - filled)
