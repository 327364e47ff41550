"""`list`: the jobs here, newest first."""

from __future__ import annotations

import itertools
import json
import os
import time

import click

from curator_cluster import text
from curator_cluster.cli.status import as_dict, platform_of, time_run
from curator_cluster.jobs import cost
from curator_cluster.jobs.lookup.search import Search
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.render import task_text


def show(limit: int | None, *, as_json: bool) -> None:
    newest = Search(os.environ).newest_first()
    refs = list(itertools.islice(newest, limit))
    jobs = list(zip(refs, collect.read_all(refs, thorough=False), strict=True))
    if as_json:
        click.echo(json.dumps([as_dict(*job) for job in jobs], indent=2))
        return
    rows = [("job", "platform", "id", "started", "time", "state", "reason")]
    for ref, status in jobs:
        job_id = "" if status.facts.job_id == ref.name and not ref.is_on_slurm else status.facts.job_id
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(ref.created))
        platform, reason = platform_of(ref, status), _reason(status)
        rows.append((ref.name, platform, job_id, started, time_run(status), status.state, reason))
    click.echo(text.table(rows, widest=60) if jobs else "no jobs here")
    if next(newest, None):
        text.say(f"these are the newest {len(jobs)}; --all lists the older ones too")


def _reason(status: JobStatus) -> str:
    """Shards that were set aside matter more than how a success came about."""
    set_aside = task_text.set_aside(cost.shards_of(status.all_attempts))
    reason = " ".join(status.reason.split())[:80] if status.exit_code != 0 or not set_aside else ""
    return "; ".join(filter(None, [reason.removesuffix(".") if set_aside else reason, set_aside]))
