"""`list`: the jobs here, newest first."""

from __future__ import annotations

import itertools
import json
import os
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import click

from curator_cluster import text
from curator_cluster.jobs import cost, job_record
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.lookup.search import Search
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.jobs.status.summary import as_dict, platform_of, time_run
from curator_cluster.provenance.record import Record
from curator_cluster.render import task_text
from curator_cluster.render.bill_text import hours

WIDEST, LONGEST_REASON = 60, 100  # characters
MORE = " ..."


def show(limit: int | None, *, as_json: bool) -> None:
    newest = Search(os.environ).newest_first()
    refs = list(itertools.islice(newest, limit))
    jobs = list(zip(refs, collect.read_all(refs, thorough=False), strict=True))
    if as_json:
        click.echo(json.dumps([as_dict(*job) for job in jobs], indent=2))
        return
    settings = _differences(jobs)
    has_settings = any(settings)
    rows = [
        (
            "job",
            "platform",
            "id",
            "differs" if has_settings else None,
            "started",
            "node-hours",
            "time",
            "state",
            "reason",
        )
    ]
    node_seconds = [cost.node_seconds(status) for _, status in jobs]
    for (ref, status), own, seconds in zip(jobs, settings, node_seconds, strict=True):
        job_id = "" if status.facts.job_id == ref.name and not ref.is_on_slurm else status.facts.job_id
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(ref.created))
        which = (ref.name, platform_of(ref, status), job_id, own if has_settings else None)
        figures = (started, "" if seconds is None else hours(seconds), time_run(status))
        rows.append((*which, *figures, status.state, _reason(status)))
    total = sum(seconds or 0 for seconds in node_seconds)
    click.echo(f"{text.table(rows, widest=WIDEST)}\ntotal: {hours(total)} node-hours" if jobs else "no jobs here")
    if next(newest, None):
        text.say(f"these are the newest {len(jobs)}; --all lists the older ones too")


def _differences(jobs: Sequence[tuple[JobRef, JobStatus]]) -> list[str]:
    """For each job, the settings that tell it from the others of its job file."""
    entries = [Record.of(ref.job.directory).submit_entry() for ref, _ in jobs]
    alike = defaultdict(list)
    for known in filter(None, entries):
        alike[known.file].append(known.settings)
    keys = {file: [key for key in job_record.differing(settings) if key != "name"] for file, settings in alike.items()}
    usual = {file: _shared_by_most(settings) for file, settings in alike.items()}
    return [_in_brief(entry.settings, keys[entry.file], usual[entry.file]) if entry else "" for entry in entries]


def _shared_by_most(alike: Sequence[Mapping[str, str]]) -> dict[str, str]:
    counts = Counter(pair for settings in alike for pair in settings.items())
    return dict(pair for pair, count in counts.items() if count > len(alike) / 2)


def _in_brief(own: Mapping[str, str], keys: Sequence[str], usual: Mapping[str, str]) -> str:
    """If the settings do not all fit, those with their usual value are left out."""
    words = {key: f"{key.removeprefix('envs.')}={own[key]}" for key in keys if key in own}
    shown = sorted(words, key=lambda key: len(own[key]) > 30)  # a command would hide the rest
    if len(" ".join(words.values())) > WIDEST:
        shown = [key for key in shown if own[key] != usual.get(key)]
    line = " ".join(text.short(words[key], WIDEST - len(MORE)) for key in shown)
    return textwrap.shorten(line, WIDEST, placeholder=MORE, break_on_hyphens=False)


def _reason(status: JobStatus) -> str:
    """Shards that were set aside matter more than how a success came about."""
    set_aside = task_text.set_aside(cost.shards_of(status.all_attempts))
    if set_aside and status.exit_code == 0:
        return set_aside
    reason = status.reason.removesuffix(".") if set_aside else status.reason
    return "; ".join(filter(None, [textwrap.shorten(reason, LONGEST_REASON, placeholder=MORE), set_aside]))
