"""Vertex AI custom jobs: each region in turn, until one has room."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import fcntl
import functools
import re
import time
from collections.abc import Mapping
from typing import Any

from curator_cluster import files, text
from curator_cluster.errors import BadInput, Outcome, Problem, State, cluster_failed
from curator_cluster.files import Json
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobdir.state import JobRecord
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import base, shipping
from curator_cluster.platforms.base import NoCapacity, PlatformState, PlatformStatus, Request, Sending, Traits
from curator_cluster.platforms.vertex import custom_job
from curator_cluster.platforms.vertex.api import Api, Refused, Unanswered
from curator_cluster.settings import values

TRAITS = Traits(slowest_poll=10, is_remote=True, is_cloud=True)
LOG_CURSOR = "vertex_log.json"  # how far the logs have been fetched
DEFAULT_REGION = "us-central1"
LABEL = "curator-cluster-id"
QUEUE_TIMEOUT = 900  # seconds, where there is another place to try
WAIT_TIMEOUT = 300  # seconds for a cancellation to take effect, or for Google to answer again
CREATE_SETTLES = 30  # seconds for a job whose creation went unanswered to be listed
LOG_DELAY = 30  # seconds by which Cloud Logging may lag
WAITING = ("UNSPECIFIED", "QUEUED", "PENDING")
FINAL = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED", "PARTIALLY_SUCCEEDED")
NO_ROOM = re.compile(
    r"Resources are insufficient|exceed quota limits|not supported (in|for) (this|the) (region|location)"
    r"|[Mm]achine type .* not supported"
)

_api = functools.cache(Api)


def request(spec: JobFile, job: JobDirectory, environ: Mapping[str, str]) -> Request:
    section, name = spec.sections.get("vertex", {}), job.directory.name
    native = custom_job.is_native(spec)
    staging = None if native else spec.option("vertex", "staging", _bucket)
    archive = f"{staging}/{name}.tar.gz" if staging else None
    job_spec = custom_job.build(spec, name, archive)
    regions = [r for item in (section["regions"].items() if "regions" in section else ()) for r in item.parse(_regions)]
    queue_timeout = spec.option("vertex", "queue_timeout", values.seconds(1))
    endpoint = spec.option("vertex", "endpoint", values.clean) or environ.get("CURATOR_CLUSTER_VERTEX_ENDPOINT")
    labels = {
        key: item.text()
        for key, item in (spec.resources["labels"].mapping() if "labels" in spec.resources else {}).items()
    }

    warnings = [] if spec.vertex_spec else spec.unhonoured("Vertex AI", custom_job.HONOURED)
    if not regions:
        regions = [environ.get("CLOUDSDK_AI_REGION") or DEFAULT_REGION]
        warnings.append(f"no vertex.regions or --region is given, so the job goes to {regions[0]}.")
    if not native and not archive:
        warnings.append("with no vertex.staging, the image itself has to hold curator-cluster.")
    if spec.secrets:
        warnings.append("Vertex AI has no secret fields: whoever can view the project's jobs can read `secrets`.")

    def send(sending: Sending) -> None:
        api = _api(spec.option("vertex", "project", values.clean), endpoint)
        checked = api.job_spec(job_spec)
        sending.note({"project": api.project, "endpoint": endpoint, "native": native})
        if archive:
            with shipping.packed(spec, job, with_package=True) as path:
                api.upload(path, archive)
        for region in regions:
            sending.check_not_stopped()
            last = region == regions[-1] and not sending.has_fallback
            try:
                created = _create(api, region, spec.name, checked, {**labels, LABEL: name[-63:].lower()})
                files.remove(job.directory / LOG_CURSOR)
                sending.note({"id": created.split("/")[-1], "resource": created})
                text.log.info(f"Vertex AI accepted the job in {region}")
                if sending.wait or not last or queue_timeout:
                    _await_start(api, created, queue_timeout or (None if last else QUEUE_TIMEOUT))
                return
            except NoCapacity as refusal:
                sending.note({"id": None})
                sending.refusals.append(f"vertex {region}: {refusal}")
                text.log.info(sending.refusals[-1])
        raise NoCapacity("no region of Vertex AI has room")

    shown = custom_job.build(spec.with_secrets_hidden(), name, archive) if spec.secrets else job_spec
    return Request(base.as_yaml(shown), send, warnings)


def _bucket(typed: str) -> str:
    if not re.fullmatch(r"gs://[a-z0-9][\w.-]+(/.*)?", values.clean(typed)):
        raise ValueError("use gs://BUCKET or gs://BUCKET/FOLDER")
    return values.clean(typed).rstrip("/")


def _regions(typed: str) -> tuple[str, ...]:
    regions = values.names(typed.lower())
    if not all(re.fullmatch(r"[a-z]+(-[a-z]+)+\d+", region) for region in regions):
        raise ValueError("use a region such as us-central1, not a zone")
    return regions


def _create(api: Api, region: str, name: str, spec: Any, labels: Json) -> str:
    """Create takes no request id, so an unanswered one is looked up by its label, and never sent again."""
    try:
        return api.create(region, name, spec, labels)
    except Refused as refusal:
        if refusal.status == 429 or NO_ROOM.search(str(refusal)):
            raise NoCapacity(str(refusal)) from None
        raise BadInput(f"Vertex AI refused the job in {region}: {refusal}") from None
    except Unanswered as silence:
        deadline = time.monotonic() + CREATE_SETTLES
        for _ in base.ticks(lambda: time.monotonic() < deadline):
            with contextlib.suppress(Problem):
                if found := api.labelled(region, LABEL, labels[LABEL]):
                    return found[0]
        raise Problem(
            f"{silence}, and does not list the job in {region}. It may still appear, so it was not sent again: "
            f"look for the label {LABEL}={labels[LABEL]} before you resubmit."
        ) from None


def _await_start(api: Api, name: str, timeout: float | None) -> None:
    """Return once the job has run, or has ended for a reason of its own. Raise NoCapacity if it never will."""
    began = heard = time.monotonic()
    cancelled, shown = None, ""
    for _ in base.ticks():
        if time.monotonic() - (cancelled or heard) > WAIT_TIMEOUT:
            break
        try:
            state, error, has_run = api.get(name)
        except Problem:
            continue
        heard = time.monotonic()
        if (state == "EXPIRED" and not has_run) or (state == "FAILED" and NO_ROOM.search(error) and not has_run):
            raise NoCapacity(error or "its wait for machines expired")
        if cancelled and state == "CANCELLED" and not has_run:
            raise NoCapacity(f"still queued after {text.duration(timeout or 0)} (vertex.queue_timeout)")
        if state in FINAL or (state not in WAITING and not cancelled):
            return
        if state != shown:
            shown = state
            text.log.info(f"the job is {state} on Vertex AI")
        if timeout and not cancelled and heard - began > timeout:
            cancelled = heard
            with contextlib.suppress(Problem):  # it may have just ended, which the next look shows
                api.cancel(name)
    raise Problem(f"cannot tell whether {name} will run, so no other place was tried: check it with `status`.")


def poll(job: JobDirectory, record: JobRecord) -> PlatformStatus:
    api = _api(record["project"], record["endpoint"])
    try:
        state, error, _ = api.get(record["resource"])
    except Problem as trouble:
        return PlatformStatus(PlatformState.UNKNOWN, str(trouble))
    if state in WAITING:
        return PlatformStatus(PlatformState.QUEUED, state)
    readable = _fetch_logs(api, job, record)
    if state not in FINAL:
        return PlatformStatus(PlatformState.RUNNING, state)

    if readable and not record["native"] and job.output.stat().st_size and state != "CANCELLED":
        deadline = time.monotonic() + LOG_DELAY
        for _ in base.ticks(lambda: not base.printed_verdict(job) and time.monotonic() < deadline):
            _fetch_logs(api, job, record)
    outcome = base.printed_verdict(job)
    if not outcome or (outcome.exit_code == 0) != (state == "SUCCEEDED"):
        outcome = _outcome(state, error)
    return PlatformStatus(PlatformState.ENDED, outcome=outcome)


def _outcome(state: str, error: str) -> Outcome:
    said = f"Vertex AI ended the job as {state}" + (f": {' '.join(error.split()).rstrip('.')}." if error else ".")
    if state == "SUCCEEDED":
        return Outcome(State.SUCCEEDED, 0, said)
    if state == "CANCELLED":
        return Outcome(State.INTERRUPTED, 143, said)
    code = re.search(r"non-zero status of (\d+)", error)
    return dataclasses.replace(cluster_failed(said), exit_code=int(code[1])) if code else cluster_failed(said)


def _fetch_logs(api: Api, job: JobDirectory, record: JobRecord) -> bool:
    """Append new entries to the job's output. Entries arrive late and out of order, so windows overlap."""
    with job.output.open("a") as output:
        fcntl.flock(output, fcntl.LOCK_EX)  # `logs -f` and `submit --wait` may both be here
        path = job.directory / LOG_CURSOR
        cursor = files.read_json(path) or {"since": record.get("log_since"), "seen": record.get("log_seen", {})}
        seen: dict[str, str] = cursor.get("seen", {})
        try:
            entries = api.log_entries(record["resource"], cursor.get("since") or _stamp(record["submitted"] - 600))
        except Problem as trouble:
            if cursor.get("trouble") != str(trouble):
                files.publish_json(path, {**cursor, "trouble": str(trouble)})
                text.log.warning(trouble)
            return False
        for entry in entries:
            if entry["insertId"] not in seen:
                seen[entry["insertId"]] = entry["timestamp"]
                line = entry.get("textPayload", entry.get("jsonPayload", {}).get("message", ""))
                task = entry.get("resource", {}).get("labels", {}).get("task_name", "")
                print(*([] if task in ("", "workerpool0-0") else [f"[{task}]"]), line.rstrip("\n"), file=output)
        if entries:
            newest = datetime.datetime.fromisoformat(entries[-1]["timestamp"][:19] + "+00:00").timestamp()
            # After a full batch there is more to come, and an overlap might never get past it.
            since = _stamp(newest - (LOG_DELAY if len(entries) < 10_000 else 0))
            recent = {key: at for key, at in seen.items() if at[:19] >= since[:19]}
            files.publish_json(path, {"since": since, "seen": recent})
    return True


def _stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def cancel(job: JobDirectory, record: JobRecord) -> None:
    _api(record["project"], record["endpoint"]).cancel(record["resource"])
