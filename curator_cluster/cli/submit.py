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
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.state import slurm_ids
from curator_cluster.jobfile import JobFile, changes, stages
from curator_cluster.jobs import log_reader
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.jobs.status.summary import as_dict
from curator_cluster.jobs.submit import submitter, sweep
from curator_cluster.jobs.submit.again import EarlierJob
from curator_cluster.jobs.submit.submitter import Submission
from curator_cluster.platforms import base
from curator_cluster.settings import values

FLAGS = "the command line"


@dataclasses.dataclass(frozen=True)
class Flags:
    file: Path | None
    again: str | None
    on: str | None
    after: Sequence[str]
    sets: Sequence[str]
    envs: Sequence[str]
    from_stage: str | None
    to_stage: str | None
    max_running: str | None
    sweep: str | None
    project: str | None
    regions: str | None
    dry_run: bool
    wait: bool
    as_json: bool


def submit(flags: Flags) -> int:
    overrides, on, earlier = _overrides(flags.envs), flags.on, None
    if flags.file and flags.again is None:
        spec = jobfile.read(flags.file, os.environ, overrides, flags.sets)
        spec = stages.between(spec, flags.from_stage, flags.to_stage)
    elif flags.again is not None and not flags.file:
        earlier = EarlierJob(submitter.predecessor(flags.again, "--again"), overrides, _ask)
        spec = earlier.spec(flags.sets, flags.from_stage, flags.to_stage)
        earlier.restore_variables()
        on = on or earlier.platforms(spec)
    else:
        raise click.UsageError("give a job file, or --again with a job")
    spec = _with_vertex_flags(spec, {"project": flags.project, "regions": flags.regions})
    names, after = submitter.choose(spec, on), list(map(submitter.predecessor, flags.after))
    repeats = earlier.repetition(spec, names) if earlier else None
    if repeats and not repeats.snapshot:
        spec = dataclasses.replace(spec, snapshot=False)
    with sweep.place_in(spec, flags.sweep, flags.max_running, is_dry=flags.dry_run) as place:
        submission = submitter.plan(spec, names, after, place=place, repeats=repeats)
        _say_plan(submission)
        if flags.dry_run:
            _show(submission, as_json=flags.as_json)
            return 0
        return _send(submission, wait=flags.wait, as_json=flags.as_json)


def _overrides(envs: Sequence[str]) -> dict[str, str]:
    overrides = {}
    for entry in envs:
        name, equals, value = entry.partition("=")
        if not values.is_variable_name(name) or not (equals or name in os.environ):
            raise BadInput(f"--env {name[:40]!r} is not valid: use NAME=VALUE, or the NAME of an exported variable.")
        overrides[name] = value if equals else os.environ[name]
    return overrides


def _ask(names: Sequence[str]) -> dict[str, str]:
    if not (sys.stdin and sys.stdin.isatty()):
        flags = " ".join(f"--env {name}=VALUE" for name in names)
        raise BadInput(f"the job's record has masked {', '.join(names)}: export each, or pass {flags}.")
    return {name: click.prompt(f"{name} (masked in the record)", hide_input=True, err=True) for name in names}


def _with_vertex_flags(spec: JobFile, given: Mapping[str, str | None]) -> JobFile:
    flags = {key: changes.from_python(value, FLAGS, f"vertex.{key}") for key, value in given.items() if value}
    section = {**spec.sections.get("vertex", {}), **flags}
    return dataclasses.replace(spec, sections={**spec.sections, "vertex": section}) if flags else spec


def _say_plan(submission: Submission) -> None:
    spec = submission.spec
    text.say(f"{' or '.join(submission.requests)}, {spec.mode_in_words}")
    for warning in submission.warnings:
        text.say(f"warning: {warning}")
    has_flags = any(item.file == FLAGS for item in spec.sections.get("vertex", {}).values())
    if has_flags and not ({"vertex", "skypilot"} if spec.vertex_spec else {"vertex"}) & submission.requests.keys():
        text.say("warning: --project and --region are for Vertex AI and its files, so they are ignored.")


def _show(submission: Submission, *, as_json: bool) -> None:
    if submission.unmet:
        text.say(f"warning: the job would fail at once: {submission.unmet.reason}")
    elif submission.is_deferred:
        text.say(f"this would be sent after {submission.awaited}")
    texts = {name: request.text for name, request in submission.requests.items()}
    if as_json:
        click.echo(json.dumps({"requests": texts, "warnings": submission.warnings}, indent=2))
    else:
        click.echo("---\n".join(texts.values()), nl=False)


def _send(submission: Submission, *, wait: bool, as_json: bool) -> int:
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
