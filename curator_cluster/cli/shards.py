"""`shards`: what an output folder of `map_shards` holds, as text and as JSON."""

from __future__ import annotations

import json
import math
import shlex
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from curator_cluster import text
from curator_cluster.errors import Problem
from curator_cluster.files import Json
from curator_cluster.jobs import job_record
from curator_cluster.render import task_text
from curator_cluster.shards.folder import OutputFolder, OutputFolders, Summary
from curator_cluster.shards.record import Record
from curator_cluster.shards.storage import Storage, problem_of

MAX_NAMED = 10  # lines of each kind, in text


def show(output: str, *, as_json: bool) -> None:
    storage = Storage()
    try:
        described = as_dict(OutputFolders(storage).named(storage.access.locate(output, "OUTPUT")))
    except OSError as error:
        raise problem_of(error) or Problem(f"cannot read {error.filename} ({error.strerror}).") from None
    click.echo(json.dumps(described, indent=2) if as_json else as_text(described))


def as_dict(folder: OutputFolder) -> Json:
    summary, recipe = Summary.of(folder), folder.recipe

    def named(record: Record) -> Json:
        return {"name": record.name, "source": folder.layout.path_of(record.source) if record.source else None}

    counters: Counter[str] = Counter()
    for record in summary.done:
        counters.update(record.counters)
    return {
        "output": folder.layout.output,
        "done": len(summary.done),
        "failed": len(summary.failed),
        "outdated": len(summary.outdated),
        "unfinished": len(summary.unfinished),
        "deferred": len(summary.deferred),
        "counters": {name: total for name, total in counters.items() if math.isfinite(total)},
        "function": recipe.function or None,
        "version": recipe.version,
        "values": {part.label: part.shown for part in recipe.parts.values() if part.shown},
        "not_compared": recipe.not_compared,
        "libraries": folder.latest.libraries,
        "side": {key: folder.layout.path_of(name) for key, name in recipe.sides.items()},
        "failures": [{**named(record), **(record.failure or {})} for record in summary.failed],
        "outdated_shards": [{**named(record), "reason": reason} for record, reason in summary.outdated],
        "jobs": _jobs(folder, [*summary.done, *(record for record, _ in summary.outdated)]),
    }


def _jobs(folder: OutputFolder, records: Sequence[Record]) -> list[Json]:
    """The jobs that made these outputs, oldest first. A call outside any job stands for itself."""
    made = Counter(record.made_by for record in records)
    jobs: dict[object, Json] = {}
    for run in sorted(folder.state.runs.values(), key=lambda run: run.started):
        if made[run.id]:
            job = {"job_id": run.job_id or None, "job_dir": run.job_dir or None, "host": run.host or None}
            record = job_record.find(Path(run.job_dir), run.started) if run.job_dir else None
            if record:  # which has moved, if a later job has taken the directory
                job["job_dir"] = str(record.folder.parent)
            job["record"] = str(record.folder) if record else None
            key = (run.job_id, job["job_dir"]) if run.job_id else run.id
            jobs.setdefault(key, {**job, "started": run.started or None, "shards": 0})["shards"] += made[run.id]
    return list(jobs.values())


def as_text(described: Json) -> str:
    def pairs(key: str, between: str) -> str:
        return ", ".join(f"{name}{between}{value}".strip() for name, value in described[key].items())

    words = {"failed": "set aside", "deferred": "left by `limit`"}
    states = [
        key for key in ("done", "failed", "outdated", "unfinished", "deferred") if described[key] or key == "done"
    ]
    rows = [
        ("output", described["output"]),
        ("side", pairs("side", " in ")),
        ("shards", ", ".join(f"{described[key]:,} {words.get(key, key)}" for key in states)),
        ("counters", task_text.counters(described["counters"])),
        ("function", described["function"] or "not recorded by release 0.2.0"),
        ("version", described["version"]),
        ("values", pairs("values", "=")),
        ("libraries", pairs("libraries", " ")),
        *(("not compared", words) for words in described["not_compared"]),
    ]
    failures = [f"set aside: {one['source'] or one['name']}: {one['cause']}" for one in described["failures"]]
    outdated = [f"outdated: {one['name']}: {one['reason']}" for one in described["outdated_shards"]]
    overview = text.table([(title, text.short(content, 1000)) for title, content in rows if content])
    return "\n\n".join(filter(None, [overview, _first(failures), _first(outdated), _jobs_table(described["jobs"])]))


def _first(lines: Sequence[str]) -> str:
    rest = [f"and {len(lines) - MAX_NAMED:,} more: --json has all"] if len(lines) > MAX_NAMED else []
    return "\n".join([*(text.short(line, 600) for line in lines[:MAX_NAMED]), *rest])


def _jobs_table(jobs: Sequence[Json]) -> str:
    rows = [("made by job", "started", "shards", "where")]
    for job in jobs:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["started"])) if job["started"] else ""
        where = text.short(job["job_dir"] or job["host"] or "release 0.2.0", 300)
        rows.append((text.short(job["job_id"] or "(none)", 100), started, f"{job['shards']:,}", where))
    newest = next((job for job in reversed(jobs) if job["record"]), None)
    hints = (
        [
            f"what the newest job ran: {text.short(newest['record'], 300)}",
            f"to run it again: curator-cluster submit --again {shlex.quote(text.short(newest['job_dir'], 300))}",
        ]
        if newest
        else []
    )
    return "\n".join([text.table(rows), *hints]) if jobs else ""
