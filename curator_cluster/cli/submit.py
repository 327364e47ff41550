"""`submit`: a dry run for each platform, and then sending the first that has room."""

from __future__ import annotations

import dataclasses
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from curator_cluster import jobfile, platforms, settings, text
from curator_cluster.api import status
from curator_cluster.cli import logs
from curator_cluster.errors import BadInput, Problem, suggestion
from curator_cluster.jobdir.job import Job, absolute
from curator_cluster.jobfile import JobFile
from curator_cluster.jobfile.document import Item
from curator_cluster.machine.placement import new_id
from curator_cluster.plan import environment
from curator_cluster.platforms import base
from curator_cluster.platforms.base import NoCapacity, Request, Sending
from curator_cluster.settings import values

CAN_FAIL_OVER = ("vertex", "skypilot")


def read(file: Path, envs: Sequence[str] = (), vertex: Mapping[str, str | None] | None = None) -> JobFile:
    overrides = {}
    for entry in envs:
        name, equals, value = entry.partition("=")
        if not values.is_variable_name(name) or not (equals or name in os.environ):
            raise BadInput(f"--env {name[:40]!r} is not valid: use NAME=VALUE, or the NAME of an exported variable.")
        overrides[name] = value if equals else os.environ[name]
    spec = jobfile.read(file, os.environ, overrides)
    flags = {key: Item("the command line", 1, f"vertex.{key}", v) for key, v in (vertex or {}).items() if v}
    if flags:
        spec = dataclasses.replace(
            spec, sections={**spec.sections, "vertex": {**spec.sections.get("vertex", {}), **flags}}
        )
    return spec


def choose(spec: JobFile, on: str | None) -> list[str]:
    names = list(dict.fromkeys(values.names(on.lower()) if on else spec.sections))
    if not on and len(names) > 1:
        raise BadInput(f"{spec.path} has sections for {' and '.join(names)}: choose one with --on.")
    for name in names:
        if name not in platforms.NAMES:
            raise BadInput(f"--on {name!r} is not a platform: {suggestion(name, platforms.NAMES)}")
    for name in names[:-1]:
        if name not in CAN_FAIL_OVER:
            raise BadInput(f"--on: {name} never reports a lack of capacity, so it can only come last.")
    return names or ["vertex" if spec.vertex_spec else "local"]


def plan_job(spec: JobFile, names: Sequence[str]) -> tuple[Job, list[Request]]:
    """Every platform's request is made first, so that a mistake shows now and not after an hour's queue."""
    environ = environment.outside_any_job(os.environ)
    own = settings.resolve(spec.cluster, {**environ, **spec.envs})
    if own.errors:
        raise BadInput(" ".join(own.errors))
    on_cloud = bool(set(names) & set(CAN_FAIL_OVER))  # there, cluster.job_dir is a path on the nodes
    parent = settings.resolve({}, environ).base_job_dir if on_cloud else own.base_job_dir
    fresh = absolute(parent) / f"{spec.slug}-{new_id()}"
    job = Job(absolute(own.job_dir) if own.job_dir and not on_cloud else fresh)
    return job, [platforms.named(name).request(spec, job, environ) for name in names]


def submit(spec: JobFile, on: str | None, *, dry_run: bool, wait: bool) -> int:
    names = choose(spec, on)
    job, requests = plan_job(spec, names)
    text.say(f"{' or '.join(names)}, in {spec.mode} mode ({spec.mode_why})")
    for warning in dict.fromkeys(
        [*spec.warnings(), *(warning for request in requests for warning in request.warnings)]
    ):
        text.say(f"warning: {warning}")
    if dry_run:
        click.echo("---\n".join(request.text for request in requests), nl=False)
        return 0

    _open(job)
    quoted = shlex.quote(str(job.directory))
    try:
        refusals = _send(spec, job, dict(zip(names, requests, strict=True)), wait)
        text.say(f"submitted job {job.record['id']}; see: curator-cluster status {quoted}")
        if not wait:
            click.echo(job.directory)
            return 0
        job_status = logs.follow_until_end(job, logs.Printer(headings=False), lambda log: log.role == "output")
    except KeyboardInterrupt:
        if job.record.get("id") and not job.marker():
            if detach := requests[names.index(job.record["platform"])].detach:
                detach()
            text.say(f"detached; the job goes on. To end it: curator-cluster stop {quoted}")
        raise
    assert job_status.outcome
    if refusals:
        text.say("\n".join(["places that refused the job:", *(f"  {refusal}" for refusal in refusals)]))
    if not job.output.exists() or job_status.reason not in job.output.read_text(errors="replace")[-20000:]:
        text.say(str(job_status.outcome))
    return job_status.outcome.exit_code


def _open(job: Job) -> None:
    """A directory that the file names may hold an earlier job, whose files must not pass for this one's."""
    if job.exists() and not status.read_status(job).outcome:
        raise BadInput(f"a job is still using {job.directory}: stop it, or choose another job_dir.")
    try:
        if job.exists():
            earlier = job.directory / f"earlier-{new_id()}"
            earlier.mkdir()
            for path in (job.output, job.directory / "logs", job.directory / "job.json"):
                if path.exists():
                    path.rename(earlier / path.name)
        job.directory.mkdir(parents=True, exist_ok=True)
        job.save({"submitted": time.time()})
    except OSError as error:
        raise BadInput(f"cannot write to {job.directory} ({error.strerror}): set BASE_JOB_DIR.") from None


def _send(spec: JobFile, job: Job, requests: Mapping[str, Request], wait: bool) -> list[str]:
    refusals: list[str] = []
    try:
        for left, (name, request) in zip(range(len(requests) - 1, -1, -1), requests.items(), strict=True):
            job.save({"name": spec.name, "platform": name, "id": None})
            try:
                request.send(Sending(wait, bool(left), refusals))
                return refusals
            except NoCapacity:
                job.save({"id": None})
        raise Problem("no place had room for the job.", "\n".join(f"  {refusal}" for refusal in refusals))
    except Problem as problem:
        if not job.record.get("id") or isinstance(problem, BadInput):  # nothing is out there
            base.keep_outcome(job, problem.outcome)
        raise
