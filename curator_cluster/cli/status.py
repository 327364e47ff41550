"""`status` and `list`: a job's state as text and as JSON."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Mapping

import click

from curator_cluster import records, text
from curator_cluster.api.status import REMOTE, Condition, JobStatus, read_status
from curator_cluster.control.reports import NodeInfo, NodeSample, NoteKind, Usage
from curator_cluster.files import Json
from curator_cluster.jobdir import summary
from curator_cluster.jobdir.job import Job, jobs_here
from curator_cluster.jobdir.state import JobState
from curator_cluster.platforms.base import PlatformState, PlatformStatus

LAST_EVENTS = 5
WATCH_EVERY = 2  # seconds


def as_dict(job: Job, status: JobStatus) -> Json:
    account, record = status.account, job.record
    dask, is_live = account.sample.dask, not status.outcome
    tasks = dask and {"done": dask.done, "running": dask.running, "waiting": dask.waiting, "erred": dask.erred}
    notebook = account.notebook and {**records.to_json(account.notebook), "token": _token(job)}
    return {
        "job_id": account.job_id or record.get("id") or job.directory.name,
        "job_dir": str(job.directory),
        "platform": record.get("platform") or account.platform or None,
        "attempt": account.attempt or None,
        "state": str(status.state),
        "reason": status.reason,
        "exit_code": status.outcome.exit_code if status.outcome and status.state is not Condition.KILLED else None,
        "started": account.started,
        "finished": None if is_live else job.marker().get("finished"),
        "time_left": max(0, account.deadline - time.time()) if is_live and account.deadline else None,
        "nodes": [_node_as_dict(node, account, is_live) for node in account.nodes or []],
        "workers": dask.workers if dask and is_live else 0,
        "tasks": tasks,
        "last_progress": account.last_progress,
        "scheduler": account.scheduler if is_live else None,
        "notebook": notebook if is_live else None,
        "events": [note for _, note in account.notes],
        "event_counts": {str(kind): account.count(kind) for kind in NoteKind},
    }


def _readings(node: NodeInfo, account: JobState) -> tuple[Usage | None, NodeSample | None]:
    sample, rank = account.sample, str(node.rank)
    return sample.usage.get(rank), sample.dask.nodes.get(rank) if sample.dask else None


def _node_as_dict(node: NodeInfo, account: JobState, is_live: bool) -> Json:
    usage, dask = _readings(node, account) if is_live else (None, None)
    described = records.to_json(node)
    del described["warnings"]
    return {
        **described,
        "lost": node.rank in account.lost,
        "usage": records.to_json(usage) if usage else {},
        "dask": records.to_json(dask) if dask else {},
    }


def _token(job: Job) -> str | None:
    attempt = job.attempt()
    return attempt.token.read_text() if attempt and os.access(attempt.token, os.R_OK) else None


def as_text(job: Job, status: JobStatus) -> str:
    account = status.account
    parts = [_overview(job, status)]
    if status.outcome:
        parts += [status.outcome.detail, summary.nodes(account.nodes) if account.nodes else ""]
    elif account.nodes:
        parts.append(_usage_table(account))
    parts.append(_last_events(account))
    if status.state is Condition.RUNNING and account.serves:
        parts.append(summary.how_to_connect(account, str(job.directory), _token(job)))
    elif status.state is Condition.RUNNING:
        parts.append("\n".join(summary.how_to_open_dashboard(account)))
    return "\n\n".join(filter(None, parts))


def _overview(job: Job, status: JobStatus) -> str:
    info, now = as_dict(job, status), time.time()
    code = "" if info["exit_code"] is None else f" (exit code {info['exit_code']})"
    reason = f": {status.reason}" if status.reason else ""
    rows = [("job", f"{info['job_id']} in {job.directory}"), ("state", f"{status.state}{code}{reason}")]
    if info["started"] and status.state is not Condition.KILLED:
        left = "" if info["time_left"] is None else f"; {text.duration(info['time_left'])} left"
        rows.append(("time", text.duration((info["finished"] or now) - info["started"]) + left))
    if info["tasks"]:
        progress = f"{text.duration(max(0, now - info['last_progress']))} ago" if info["last_progress"] else "none yet"
        tasks = ", ".join(f"{count} {key}" for key, count in info["tasks"].items())
        rows.append(("tasks", tasks if status.outcome else f"{tasks}; last progress {progress}"))
    return text.table(rows)


def _last_events(account: JobState) -> str:
    lines = [note for _, note in account.notes[-LAST_EVENTS:]]
    if len(account.notes) > LAST_EVENTS:
        nouns = {
            NoteKind.NODE_LOST: "lost node",
            NoteKind.MEMORY_KILL: "memory kill",
            NoteKind.WORKER_CRASH: "worker restart",
        }
        if counted := [text.count(account.count(kind), noun) for kind, noun in nouns.items() if account.count(kind)]:
            lines.insert(0, f"in all: {', '.join(counted)}. The last events:")
    return "\n".join(lines)


def _usage_table(account: JobState) -> str:
    rows = [("node", "address", "workers", "CPUs busy", "memory", "spilled", "GPUs")]
    for node in account.nodes or []:
        usage, dask = _readings(node, account)
        dask = dask or NodeSample()
        workers = f"{dask.workers} of {node.workers}" if node.workers else "none"
        cpus = f"{usage.cpus if usage else '?'} of {node.cpus}"
        memory = f"{text.size(usage.memory) if usage else '?'} of {text.size(node.memory)}"
        gpus = str(len(node.gpu_ids))
        if usage and usage.gpu_busy is not None:
            gpus += f", {usage.gpu_busy}% busy, {text.size(usage.gpu_memory or 0)} used"
        workers = "lost" if node.rank in account.lost else workers
        rows.append((node.name, node.address, workers, cpus, memory, text.size(dask.spilled), gpus))
    return text.table(rows)


def show(job: Job, *, as_json: bool, watch: bool) -> None:
    while True:
        status = read_status(job)
        if as_json:
            click.echo(json.dumps(as_dict(job, status), indent=None if watch else 2))
        elif watch:
            if sys.stdout.isatty():
                click.clear()
            click.echo(as_text(job, status) + "\n")
        else:
            click.echo(as_text(job, status))
        if status.outcome or not watch:
            return
        time.sleep(WATCH_EVERY)


def show_all(environ: Mapping[str, str], *, as_json: bool) -> None:
    jobs = jobs_here(environ)
    listed = [as_dict(job, _quick_status(job)) for job in jobs]
    if as_json:
        click.echo(json.dumps(listed, indent=2))
        return
    rows = [("job", "platform", "started", "state", "reason")]
    for job, info in zip(jobs, listed, strict=True):
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.created()))
        rows.append((job.directory.name, info["platform"] or "", started, info["state"], info["reason"][:80]))
    click.echo(text.table(rows) if jobs else "no jobs here")


def _quick_status(job: Job) -> JobStatus:
    """From the files alone where a platform is slow to ask."""
    if job.marker() or job.record.get("platform") in REMOTE:
        return read_status(job, PlatformStatus(PlatformState.UNKNOWN, "`status` asks its platform"))
    return read_status(job)
