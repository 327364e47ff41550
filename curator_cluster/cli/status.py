"""`status`: a job's state as text."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Mapping, Sequence

import click

from curator_cluster import text
from curator_cluster.engines import registry
from curator_cluster.jobdir.state import AttemptSnapshot
from curator_cluster.jobs import cost
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobState, JobStatus, StageStatus
from curator_cluster.jobs.status.summary import as_dict, in_words, is_up, notebook_token, readings, time_run
from curator_cluster.jobs.status.watch import Watcher
from curator_cluster.protocol.reports import NodeSample, NoteKind
from curator_cluster.protocol.work import Kind, Shards, Work
from curator_cluster.render import cluster_text, task_text

LAST_EVENTS = 5
MAX_PARTS = 30  # rows of attempts or elements
WATCH_EVERY = 2  # seconds
STALE = 5  # seconds
MAX_KINDS = 10


def time_of_stage(stage: StageStatus) -> str:
    """Empty if it has not begun. One that ran between two ticks of the bill's clock has workers and no seconds."""
    return text.duration(stage.cost.seconds) if stage.workers or stage.cost.seconds else ""


def as_text(ref: JobRef, status: JobStatus, *, with_bars: bool = False) -> str:
    snapshot = status.snapshot
    parts = [_overview(ref, status)]
    if status.elements:
        return "\n\n".join([*parts, _parts_table("element", status.elements)])
    parts.append(_stages_table(status) if status.stages else "")
    is_between = status.attempts and not status.outcome and not is_up(status) and not status.allocations
    if is_between or any(len(part.attempts) > 1 for part in status.allocations or [status]):
        parts.append(_attempts_table(status))
    shards = cost.shards_of(status.all_attempts)
    parts.append(_shards(shards, with_bars, with_failures=not status.detail))
    if status.outcome:
        parts += [status.outcome.detail, cluster_text.nodes(snapshot.nodes) if snapshot.nodes else ""]
    elif snapshot.nodes is not None and is_up(status):
        parts.append(_usage_table(snapshot) if snapshot.nodes else "")
        if snapshot.work:
            parts += _work(snapshot.work, shards, with_bars)
    parts.append(_last_events(snapshot))
    if status.files and status.state is JobState.RUNNING and is_up(status):
        directory = str(status.files.job.directory)
        connecting = cluster_text.how_to_connect(snapshot, directory, notebook_token(status))
        parts.append(connecting if snapshot.serves else "\n".join(cluster_text.how_to_open_dashboard(snapshot)))
    return "\n\n".join(filter(None, parts))


def _overview(ref: JobRef, status: JobStatus) -> str:
    info, facts = as_dict(ref, status), status.facts
    is_named_by_id = ref.name.startswith(facts.job_id)
    title = ref.name if is_named_by_id else f"{ref.name} ({info['platform']} job {facts.job_id})"
    rows = [
        ("job", f"{title} in {ref.job.directory}" if ref.job.exists() else title),
        ("state", in_words(status)),
    ]
    tries = len({attempt.restart for attempt in facts.attempts}) if not status.elements else 0
    ran = time_run(status) + (f" in {tries} attempts" if tries > 1 and status.duration is not None else "")
    left = "" if status.time_left is None else f"{text.duration(status.time_left)} left"
    requeued = (
        f"requeued {text.count(facts.platform.restarts, 'time')}" if facts.platform.restarts >= max(tries, 1) else ""
    )
    if times := "; ".join(filter(None, [ran, "" if status.elements else requeued, left])):
        rows.append(("time", times))
    if info["stage"]:
        rows.append(("stage", f"{info['stage']}, with {status.snapshot.stages[-1].workers or 'no workers yet'}"))
    if info["sizing"] and (size := _size(status.snapshot)):
        rows.append(("size", size))
    if info["tasks"] and not status.elements:
        last = info["last_progress"]
        progress = f"{text.duration(max(0, facts.now - last))} ago" if last else "none yet"
        tasks = ", ".join(f"{count} {key}" for key, count in info["tasks"].items())
        rows.append(("tasks", f"{tasks}; last progress {progress}" if is_up(status) else tasks))
    if (load := info["load"]) and not status.elements:
        reserved = (
            f"{load['reserved']} of {text.count(load['cpus'], 'CPU')} reserved, or that share of another resource"
        )
        rows.append(("load", f"{reserved}; tasks and actors waiting: {load['waiting']}"))
    if is_up(status) and not status.elements and (silent := status.snapshot.sample.dask_age) > STALE:
        rows.append(("scheduler", f"busy or stuck for {text.duration(silent)}, so its figures here are that old"))
    rows += [("warning", problem) for problem in facts.damage[:LAST_EVENTS]]
    return text.table(rows)


def _size(snapshot: AttemptSnapshot) -> str:
    """Empty for a job that has the nodes that it started with, and wants no others."""
    sizing, nodes = snapshot.sizing, [node for node in snapshot.nodes or [] if node.rank not in snapshot.lost]
    assert sizing
    parts = [
        (snapshot.is_scheduler_only, f"the scheduler runs on {snapshot.host}"),
        (sizing.target not in (None, len(nodes)), f"going to {sizing.target}"),
        (sizing.most, f"sizes itself from {sizing.least} to {sizing.most}"),
        (sizing.queued, cluster_text.queued_nodes(sizing)),
        (sizing.arriving, f"arriving: {text.some(sizing.arriving)}"),
        (sizing.leaving, f"leaving: {text.some(sizing.leaving)}"),
        (snapshot.left, f"left: {text.some(node.name for node in snapshot.left)}"),
        (sizing.refusal, f"Slurm refuses more: {sizing.refusal}"),
    ]
    told = [words for is_so, words in parts if is_so]
    return "; ".join([text.count(len(nodes), "node"), *told]) if told else ""


def _stages_table(status: JobStatus) -> str:
    rows = [("stage", "Slurm job" if status.allocations else None, "time", "workers", "state")]
    for stage in status.stages:
        job_id = (stage.job_id or "") if status.allocations else None
        rows.append((stage.name, job_id, time_of_stage(stage), stage.workers, stage.state))
    return text.table(rows)


def _shards(calls: Sequence[Shards], with_bars: bool, *, with_failures: bool) -> str:
    rows, failures = [("function", "" if with_bars else None, "shards", "output")], []
    for call in calls:
        bar = task_text.bar(call.total - call.left, call.total) if with_bars else None
        rows.append((call.function, bar, task_text.shards_done(call), call.output))
        if with_failures:
            failures += task_text.failed_shards(call, task_text.TASKS_IN_A_VERDICT)
    counters = [f"{call.function} counted: {task_text.counters(call.counters)}" for call in calls if call.counters]
    return "\n".join([text.table(rows), *failures, *counters]) if calls else ""


def _work(work: Work, shards: Sequence[Shards], with_bars: bool) -> list[str]:
    def bar(kind: Kind) -> str | None:
        return task_text.bar(kind.done + kind.failed, kind.total) if with_bars else None

    own = [kind for kind in work.kinds if kind.name not in {call.function.strip("_") for call in shards}]
    kinds = sorted(own, key=lambda kind: bool(kind.pending))[-MAX_KINDS:]  # then the latest that are done
    rows = [(kind.name, bar(kind), task_text.done_of_total(kind)) for kind in own if kind in kinds]
    oldest = [f"oldest task: {task_text.on_node(one)}, for {text.duration(one.seconds)}" for one in work.oldest[:1]]
    failures = task_text.failures(work.errors, task_text.GROUPS_IN_A_VERDICT, 1)
    return [text.table(rows), "\n".join([*oldest, *failures])]


def _attempts_table(status: JobStatus) -> str:
    """Steps go by the names that Slurm and our commands take, unless a requeue has used those twice."""
    attempts = status.facts.attempts
    if status.facts.platform.restarts or any(one.restart or not one.step for one in attempts):
        return _parts_table("attempt", status.attempts)
    steps = {f"{one.label}.{one.step}": status.attempts[one.name] for one in attempts}
    return _parts_table("step", steps)


def _parts_table(kind: str, parts: Mapping[str, JobStatus]) -> str:
    """A table of a job's attempts or elements. Of many, those that have not succeeded come first."""
    kept = set(
        sorted(parts, key=lambda name: (parts[name].exit_code == 0, parts[name].state is JobState.QUEUED))[:MAX_PARTS]
    )
    rows = [(name, time_run(part), in_words(part)) for name, part in parts.items() if name in kept]
    rest = f"\nand {len(parts) - len(kept)} more: --json has all" if len(parts) > len(kept) else ""
    return text.table([(kind, "time", "state"), *rows]) + rest


def _last_events(snapshot: AttemptSnapshot) -> str:
    lines = [note for _, note in snapshot.notes[-LAST_EVENTS:]]
    if len(snapshot.notes) > LAST_EVENTS:
        nouns = {
            NoteKind.NODE_LOST: "lost node",
            NoteKind.MEMORY_KILL: "memory kill",
            NoteKind.WORKER_CRASH: "worker restart",
        }
        if counted := [text.count(snapshot.count(kind), noun) for kind, noun in nouns.items() if snapshot.count(kind)]:
            lines.insert(0, f"in all: {', '.join(counted)}. The last events:")
    return "\n".join(lines)


def _usage_table(snapshot: AttemptSnapshot) -> str:
    is_ray = snapshot.active_engine is registry.RAY
    rows = [
        (
            "node",
            "address",
            "Ray CPUs" if is_ray else "workers",
            "CPUs busy",
            "memory",
            "objects" if is_ray else "spilled",
            "GPUs",
        )
    ]
    for node in snapshot.nodes or []:
        usage, dask = readings(node, snapshot)
        dask = dask or NodeSample()
        workers = f"{dask.workers} of {node.workers}" if node.workers else "none"
        cpus = f"{usage.cpus if usage else '?'} of {node.cpus}"
        memory = f"{text.size(usage.memory) if usage else '?'} of {text.size(node.memory)}"
        gpus = str(len(node.gpu_ids))
        if usage and usage.gpu_busy is not None:
            gpus += f", {usage.gpu_busy}% busy, {text.size(usage.gpu_memory or 0)} used"
        workers = "lost" if node.rank in snapshot.lost else workers
        held = f"{text.size(dask.memory)} of {text.size(node.object_store or 0)}" if is_ray else text.size(dask.spilled)
        rows.append((node.name, node.address, workers, cpus, memory, held, gpus))
    return text.table(rows)


def show(ref: JobRef, *, as_json: bool, watch: bool) -> None:
    watcher = Watcher([ref])
    while True:
        (status,) = watcher.look(with_rank_0=True) if watch else collect.read_all([ref])
        if as_json:
            click.echo(json.dumps(as_dict(ref, status), indent=None if watch else 2))
        elif watch:
            if sys.stdout.isatty():
                click.clear()
            click.echo(as_text(ref, status, with_bars=sys.stdout.isatty()) + "\n")
        else:
            click.echo(as_text(ref, status))
        if status.has_ended or not watch:
            return
        time.sleep(WATCH_EVERY)
