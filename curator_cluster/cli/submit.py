"""`submit`: its flags, and what it prints."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from curator_cluster import jobfile, text
from curator_cluster.cli.logs import printer
from curator_cluster.cli.status import as_dict
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.state import slurm_ids
from curator_cluster.jobfile import JobFile, changes, stages
from curator_cluster.jobs import log_reader
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.jobs.submit import submitter
from curator_cluster.jobs.submit.submitter import Submission
from curator_cluster.platforms import base
from curator_cluster.settings import values

FLAGS = "the command line"


def read(file: Path, envs: Sequence[str], vertex: Mapping[str, str | None], sets: Sequence[str]) -> JobFile:
    overrides = {}
    for entry in envs:
        name, equals, value = entry.partition("=")
        if not values.is_variable_name(name) or not (equals or name in os.environ):
            raise BadInput(f"--env {name[:40]!r} is not valid: use NAME=VALUE, or the NAME of an exported variable.")
        overrides[name] = value if equals else os.environ[name]
    spec = jobfile.read(file, os.environ, overrides, sets)
    flags = {key: changes.from_python(value, FLAGS, f"vertex.{key}") for key, value in vertex.items() if value}
    if flags:
        spec = dataclasses.replace(
            spec, sections={**spec.sections, "vertex": {**spec.sections.get("vertex", {}), **flags}}
        )
    return spec


def plan(spec: JobFile, on: str | None, after: Sequence[str], from_stage: str | None) -> Submission:
    spec = spec if from_stage is None else stages.starting_from(spec, from_stage)
    submission = submitter.plan(spec, submitter.choose(spec, on), list(map(submitter.predecessor, after)))
    text.say(f"{' or '.join(submission.requests)}, {spec.mode_in_words}")
    for warning in submission.warnings:
        text.say(f"warning: {warning}")
    has_flags = any(item.file == FLAGS for item in spec.sections.get("vertex", {}).values())
    if has_flags and not ({"vertex", "skypilot"} if spec.vertex_spec else {"vertex"}) & submission.requests.keys():
        text.say("warning: --project and --region are for Vertex AI and its files, so they are ignored.")
    return submission


def show(submission: Submission, *, as_json: bool) -> None:
    if submission.unmet:
        text.say(f"warning: the job would fail at once: {submission.unmet.reason}")
    elif submission.is_deferred:
        text.say(f"this would be sent after {text.some(ref.name for ref in submission.after)}")
    texts = {name: request.text for name, request in submission.requests.items()}
    if as_json:
        click.echo(json.dumps({"requests": texts, "warnings": submission.warnings}, indent=2))
    else:
        click.echo("---\n".join(texts.values()), nl=False)


def send(submission: Submission, *, wait: bool, as_json: bool) -> int:
    sending = submitter.begin(submission, wait=wait)
    ref, quoted, status = submitter.ref_of(sending), shlex.quote(str(submission.job.directory)), None
    try:
        submitter.send(submission, sending)
        if not submission.unmet:
            ids = [job_id for job_id in slurm_ids(sending.record) if job_id not in (None, ref.name)]
            known_as = f" as {sending.record['platform']} job {', then '.join(map(str, ids))}" if ids else ""
            text.say(f"submitted job {ref.name}{known_as}; see: curator-cluster status {quoted}")
        if wait:
            reader = printer(sys.stderr.buffer if as_json else sys.stdout.buffer, headings=False)
            status = log_reader.follow(ref, reader, lambda log: log.role == "output")
    except KeyboardInterrupt:
        if (
            sending.record.get("id") or submission.is_deferred or "sent" in sending.record
        ) and "marker" not in sending.record:
            if sending.record.get("id") and (detach := submission.requests[sending.record["platform"]].detach):
                detach()
            text.say(f"detached; the job goes on. To end it: curator-cluster stop {quoted}")
        raise
    if as_json:
        click.echo(json.dumps(as_dict(ref, status or collect.read_status(ref)), indent=2))
    elif not wait:
        click.echo(submission.job.directory)
    if wait and sending.refusals:
        text.say("\n".join(["places that refused the job:", *(f"  {refusal}" for refusal in sending.refusals)]))
    outcome = status.outcome if status else submission.unmet
    if outcome and not (status and _has_printed_verdict(ref, status)):
        text.say(str(outcome))
    return outcome.exit_code if outcome else 0


def _has_printed_verdict(ref: JobRef, status: JobStatus) -> bool:
    """A node prints the verdict that it writes. One that the platform or we have reached, nobody has shown yet."""
    if status.files and status.files.marker:
        return status.files.marker.outcome == status.outcome
    return status.outcome is not None and base.printed_verdict(ref.job) == status.outcome
