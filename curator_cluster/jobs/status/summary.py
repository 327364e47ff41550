"""A job's status as JSON, and the few words of it that several commands show."""

from __future__ import annotations

import os

from curator_cluster import files, records, text
from curator_cluster.files import Json
from curator_cluster.jobdir.state import AttemptSnapshot
from curator_cluster.jobs import cost
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status.facts import JobState, JobStatus, StageStatus
from curator_cluster.protocol.reports import NodeInfo, NodeSample, NoteKind, Usage
from curator_cluster.protocol.work import Shards
from curator_cluster.render import task_text


def as_dict(ref: JobRef, status: JobStatus) -> Json:
    snapshot, facts = status.snapshot, status.facts
    dask, is_live = snapshot.sample.dask, is_up(status)
    tasks = load = None
    if dask and dask.ray:
        load = {"cpus": dask.workers, "reserved": dask.running, "waiting": dask.waiting} if is_live else None
    elif dask:
        tasks = {"done": dask.done, "running": dask.running, "waiting": dask.waiting, "erred": dask.erred}
    notebook = snapshot.notebook and {**records.to_json(snapshot.notebook), "token": notebook_token(status)}
    starts = [attempt.snapshot.started for attempt in status.all_attempts]
    return {
        "name": ref.name,
        "title": facts.title or None,
        "job_id": facts.job_id if status.elements or status.allocations else snapshot.job_id or facts.job_id,
        "job_dir": str(ref.job.directory),
        "platform": platform_of(ref, status) or None,
        "attempt": status.files.name if status.files else None,
        **_verdict(status),
        "detail": status.detail,
        "has_ended": status.has_ended,
        "started": min(filter(None, starts), default=None),
        "finished": status.finished,
        "node_seconds": cost.node_seconds(status),
        "time_left": status.time_left,
        "attempts": [{"name": name, **_verdict(attempt)} for name, attempt in status.attempts.items()],
        "elements": [{"name": name, **_verdict(element)} for name, element in status.elements.items()],
        "stage": stage_now(status) or None,
        "stages": list(map(stage_as_dict, status.stages)),
        "shards": list(map(_shards_as_dict, cost.shards_of(status.all_attempts))),
        "nodes": [_node_as_dict(node, snapshot, is_live) for node in snapshot.nodes or []],
        "left": [{"name": node.name, "rank": node.rank} for node in snapshot.left],
        "sizing": records.to_json(snapshot.sizing) if snapshot.sizing and is_live else None,
        "workers": dask.workers if dask and is_live else 0,
        "engine": snapshot.active_engine.name if snapshot.phase and snapshot.active_engine else None,
        "tasks": tasks,
        "load": load,
        "sampled": snapshot.sample.time - snapshot.sample.dask_age if dask else None,
        "kinds": list(map(records.to_json, snapshot.work.kinds if snapshot.work else [])),
        "errors": list(map(records.to_json, task_text.by_blame(snapshot.work.errors) if snapshot.work else [])),
        "last_progress": snapshot.last_progress,
        "scheduler": snapshot.scheduler if is_live else None,
        "notebook": notebook if is_live else None,
        "events": [note for _, note in snapshot.notes],
        "event_counts": {str(kind): snapshot.count(kind) for kind in NoteKind},
        "warnings": list(facts.damage),
    }


def _shards_as_dict(call: Shards) -> Json:
    return {key: value for key, value in records.to_json(call).items() if key != "sample"}


def _verdict(status: JobStatus) -> Json:
    code = None if status.state is JobState.KILLED else status.exit_code
    return {"state": str(status.state), "reason": status.reason, "exit_code": code, "duration": status.duration}


def stage_as_dict(stage: StageStatus) -> Json:
    described = {key: getattr(stage, key) for key in ("name", "state", "exit_code", "job_id", "workers")}
    return {**described, "duration": round(stage.cost.seconds, 2)}


def stage_now(status: JobStatus) -> str:
    """The name that the live workers have from `cc.stage`, else from the job file."""
    if not status.snapshot.stages or not is_up(status):
        return ""
    last = status.snapshot.stages[-1]
    return last.call or last.name


def platform_of(ref: JobRef, status: JobStatus) -> str:
    return status.facts.record.get("platform") or ("slurm" if ref.is_on_slurm else status.snapshot.platform)


def is_up(status: JobStatus) -> bool:
    """Whether `status.account` is that of a cluster that is still there, and not of the one before."""
    shown = [attempt for part in status.parts for attempt in part.attempts.values() if attempt.files is status.files]
    return not status.outcome and any(not attempt.outcome for attempt in shown)


def in_words(status: JobStatus) -> str:
    code = _verdict(status)["exit_code"]
    return (
        str(status.state)
        + ("" if code is None else f" (exit code {code})")
        + (f": {status.reason}" if status.reason else "")
    )


def time_run(status: JobStatus) -> str:
    return "" if status.duration is None else text.duration(status.duration, in_seconds_below=600)


def readings(node: NodeInfo, snapshot: AttemptSnapshot) -> tuple[Usage | None, NodeSample | None]:
    sample, rank = snapshot.sample, str(node.rank)
    return sample.usage.get(rank), sample.dask.nodes.get(rank) if sample.dask else None


def _node_as_dict(node: NodeInfo, snapshot: AttemptSnapshot, is_live: bool) -> Json:
    usage, dask = readings(node, snapshot) if is_live else (None, None)
    described = records.to_json(node)
    del described["warnings"]
    return {
        **described,
        "lost": node.rank in snapshot.lost,
        "usage": records.to_json(usage) if usage else {},
        "dask": records.to_json(dask) if dask else {},
    }


def notebook_token(status: JobStatus) -> str | None:
    path = status.files.attempt.token if status.files else None
    if not path or not os.access(path, os.R_OK):
        return None
    return files.read_start(path, 4096) or None
