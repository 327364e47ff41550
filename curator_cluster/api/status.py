"""What state a job is in, from its files, its rank 0 and its platform."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import click

from curator_cluster import platforms, text
from curator_cluster.control import channel
from curator_cluster.errors import BadInput, Outcome, cluster_failed
from curator_cluster.files import Json
from curator_cluster.jobdir import summary
from curator_cluster.jobdir.job import STALE_AFTER, Job, absolute, find, jobs_here, outcome_of
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms import slurm
from curator_cluster.platforms.base import Standing
from curator_cluster.settings import resolve

REMOTE = ("ssh", "vertex", "skypilot")  # their rank 0 is not ours to dial


@dataclass(frozen=True)
class View:
    state: str  # queued, starting, running, stopping, unknown; or succeeded, failed, interrupted, killed
    reason: str = ""
    outcome: Outcome | None = None  # once it has ended
    facts: Json = field(default_factory=dict)  # rank 0's latest account of the job
    settled: bool = False  # it has ended, and its platform will add nothing more


def locate(name: str | None, environ: Mapping[str, str]) -> Job:
    """Like `find`, but a job that was queued with plain sbatch has no directory yet, and counts too."""
    try:
        return find(name, environ)
    except BadInput:
        if name and name.isdecimal() and shutil.which("squeue") and slurm.standing(name).state in ("queued", "running"):
            return Job(absolute(resolve({}, environ).base_job_dir) / name)
        raise


def standing(job: Job) -> Standing:
    record = job.record
    if record.get("marker"):
        return Standing("ended")
    if record.get("id"):
        return platforms.named(record["platform"]).poll(job)
    if record.get("platform"):
        return (
            Standing("queued", "it is being submitted")
            if time.time() - record["submitted"] < 3600
            else Standing("ended")
        )
    if not job.attempt() and job.directory.name.isdecimal():
        return slurm.standing(job.directory.name)
    return Standing("unknown")


def look(job: Job, known: Standing | None = None) -> View:
    """`known` spares the platform a question that was asked a moment ago."""
    known = known or standing(job)
    if known.state == "queued":  # after a requeue too, whatever the last attempt left
        return View("queued", known.reason)
    attempt, facts, refused = job.attempt(), job.state(), False
    remote = job.record.get("platform") in REMOTE
    if attempt and "control" in facts and not job.marker() and not remote and os.access(attempt.key, os.R_OK):
        try:
            live = channel.ask(facts, attempt.key, "status")
            return View(live["phase"], _waiting(live), facts=live)
        except OSError as error:
            refused = isinstance(error, ConnectionRefusedError) and _could_reach(facts)
            facts = job.state()
    age = time.time() - facts.get("updated", time.time())
    if outcome := outcome_of(job.marker()):
        # An interrupted job writes its marker first, and stops afterwards.
        stopping = known.state == "unknown" and facts.get("phase") == "stopping" and age < STALE_AFTER
        return View(outcome.state, outcome.reason, outcome, facts, settled=known.state != "running" and not stopping)
    if known.state == "unknown" and facts.get("platform") == "slurm" and shutil.which("squeue"):
        asked = slurm.standing(facts["job_id"])  # it came by plain sbatch, so there is no record to go by
        known = Standing("ended", asked.reason) if asked.state == "ended" else known
    if known.outcome:
        return View(known.outcome.state, known.outcome.reason, known.outcome, facts, settled=True)
    # A job that is stopping has closed its port, and says so in its state.
    vanished = not remote and (age > STALE_AFTER or (refused and facts["phase"] in ("starting", "running")))
    if known.state == "ended" or (vanished and known.state != "running"):
        last = f", last seen {text.duration(age)} ago" if facts else f": see {job.output}"
        why = f" ({known.reason})" if known.state == "ended" and known.reason else ""
        outcome = cluster_failed(f"the job was killed before it could write its marker{why}{last}.")
        return View("killed", outcome.reason, outcome, facts, settled=True)
    if known.state == "unknown" and known.reason and (remote or not facts):
        return View("unknown", known.reason, facts=facts)
    phase = facts.get("phase") or ("running" if remote and job.record["platform"] != "ssh" else "starting")
    return View("stopping" if phase == "ended" else phase, _waiting(facts), facts=facts)


def _could_reach(facts: Json) -> bool:
    """A firewall refuses too, and another machine's loopback is not ours. So only our own host counts."""
    return bool(facts.get("host") == hostname())


def _waiting(facts: Json) -> str:
    return f"waiting for {text.some(facts['waiting_for'])}" if facts.get("waiting_for") else ""


def as_dict(job: Job, view: View) -> Json:
    facts, record = view.facts, job.record
    sample = facts.get("sample", {})
    dask, usage = sample.get("dask", {}), sample.get("usage", {})
    live = not view.outcome
    nodes = [
        {
            **{key: value for key, value in node.items() if key != "warnings"},
            "lost": node["rank"] in facts.get("lost", ()),
            "usage": usage.get(str(node["rank"]), {}) if live else {},
            "dask": dask.get("nodes", {}).get(str(node["rank"]), {}) if live else {},
        }
        for node in facts.get("nodes", ())
    ]
    return {
        "job_id": facts.get("job_id") or record.get("id") or job.directory.name,
        "job_dir": str(job.directory),
        "platform": record.get("platform") or facts.get("platform"),
        "attempt": facts.get("attempt"),
        "state": view.state,
        "reason": view.reason,
        "exit_code": view.outcome.exit_code if view.outcome and view.state != "killed" else None,
        "started": facts.get("started"),
        "finished": None if live else job.marker().get("finished"),
        "time_left": max(0, facts["deadline"] - time.time()) if live and facts.get("deadline") else None,
        "nodes": nodes,
        "workers": dask.get("workers", 0) if live else 0,
        "tasks": {key: dask[key] for key in ("done", "running", "waiting", "erred")} if dask else None,
        "last_progress": facts.get("last_progress"),
        "scheduler": facts.get("scheduler") if live else None,
        "notebook": {**facts["notebook"], "token": _token(job)} if live and "notebook" in facts else None,
        "events": [note for _, note in facts.get("notes", ())],
    }


def _token(job: Job) -> str | None:
    attempt = job.attempt()
    return attempt.token.read_text() if attempt and os.access(attempt.token, os.R_OK) else None


def as_text(job: Job, view: View) -> str:
    info, now = as_dict(job, view), time.time()
    code = "" if info["exit_code"] is None else f" (exit code {info['exit_code']})"
    rows = [
        ("job", f"{info['job_id']} in {job.directory}"),
        ("state", f"{view.state}{code}" + f": {view.reason}" * bool(view.reason)),
    ]
    if info["started"] and view.state != "killed":
        left = "" if info["time_left"] is None else f"; {text.duration(info['time_left'])} left"
        rows.append(("time", text.duration((info["finished"] or now) - info["started"]) + left))
    if info["tasks"]:
        progress = f"{text.duration(max(0, now - info['last_progress']))} ago" if info["last_progress"] else "none yet"
        tasks = ", ".join(f"{count} {key}" for key, count in info["tasks"].items())
        rows.append(("tasks", tasks if view.outcome else f"{tasks}; last progress {progress}"))
    parts = [text.table(rows), view.outcome.detail if view.outcome else ""]
    if info["nodes"]:
        parts.append(summary.nodes(info["nodes"]) if view.outcome else _usage_table(info["nodes"]))
    parts.append("\n".join(info["events"][-5:]))
    if view.state == "running" and view.facts.get("serves"):
        parts.append(summary.how_to_connect(view.facts, str(job.directory), _token(job)))
    elif view.state == "running":
        parts.append("\n".join(summary.how_to_open_dashboard(view.facts)))
    return "\n\n".join(filter(None, parts))


def _usage_table(nodes: list[Json]) -> str:
    rows: list[tuple[object, ...]] = [("node", "address", "workers", "CPUs busy", "memory", "spilled", "GPUs")]
    for node in nodes:
        usage, dask, gpus = node["usage"], node["dask"], len(node["gpu_ids"])
        workers = f"{dask.get('workers', 0)} of {node['workers']}" if node["workers"] else "none"
        memory = f"{text.size(usage['memory']) if usage else '?'} of {text.size(node['memory'])}"
        busy = f", {usage['gpu_busy']}% busy, {text.size(usage['gpu_memory'])} used" if "gpu_busy" in usage else ""
        cells = (
            f"{usage.get('cpus', '?')} of {node['cpus']}",
            memory,
            text.size(dask.get("spilled", 0)),
            f"{gpus}{busy}",
        )
        rows.append((node["name"], node["address"], "lost" if node["lost"] else workers, *cells))
    return text.table(rows)


def show(job: Job, *, as_json: bool, watch: bool) -> None:
    while True:
        view = look(job)
        if watch and sys.stdout.isatty() and not as_json:
            click.clear()
        click.echo(
            json.dumps(as_dict(job, view), indent=None if watch else 2)
            if as_json
            else as_text(job, view) + "\n" * watch
        )
        if view.outcome or not watch:
            return
        time.sleep(2)


def show_all(environ: Mapping[str, str], *, as_json: bool) -> None:
    """From the files alone where a platform is slow to ask."""
    unasked = Standing("unknown", "`status` asks its platform")
    jobs = jobs_here(environ)
    views = [look(job, unasked if job.marker() or job.record.get("platform") in REMOTE else None) for job in jobs]
    listed = [as_dict(job, view) for job, view in zip(jobs, views, strict=True)]
    if as_json:
        click.echo(json.dumps(listed, indent=2))
        return
    rows = [
        (
            job.directory.name,
            info["platform"] or "",
            time.strftime("%Y-%m-%d %H:%M", time.localtime(job.created())),
            info["state"],
            info["reason"][:80],
        )
        for job, info in zip(jobs, listed, strict=True)
    ]
    click.echo(text.table([("job", "platform", "started", "state", "reason"), *rows]) if rows else "no jobs here")
