"""Vertex AI custom jobs: each region in turn, until one has room."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import re
import time
from collections.abc import Mapping

from curator_cluster import files, pauses, text
from curator_cluster.errors import BadInput, Outcome, Problem, State, cluster_failed
from curator_cluster.files import Json
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobdir.state import JobRecord
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import base, google, shipping
from curator_cluster.platforms.base import NoCapacity, PlatformState, PlatformStatus, Request, Sending, Traits
from curator_cluster.platforms.vertex import cloud_logging, custom_job, start
from curator_cluster.platforms.vertex.api import Api, Job
from curator_cluster.settings import values

TRAITS = Traits(slowest_poll=10, is_remote=True, is_cloud=True, keeps_files=True)
LOG_CURSOR = cloud_logging.CURSOR
DEFAULT_REGION = "us-central1"
QUEUE_TIMEOUT = 900  # seconds, where there is another place to try

_api = functools.cache(Api)


def request(spec: JobFile, job: JobDirectory, environ: Mapping[str, str]) -> Request:
    name, native = job.directory.name, custom_job.is_native(spec)
    staging = None if native else spec.option("vertex", "staging", _bucket)
    archive = f"{staging}/{name}.tar.gz" if staging else None
    secrets = {} if native else custom_job.secret_variables(spec)
    secrets_file = f"{staging}/{name}.secrets.json" if staging and secrets else None
    job_spec, around = custom_job.build(spec, name, archive, secrets_file), custom_job.around_spec(spec)
    regions = google.regions(spec)
    queue_timeout = spec.option("vertex", "queue_timeout", values.seconds(1))
    endpoint = spec.option("vertex", "endpoint", values.clean) or environ.get("CURATOR_CLUSTER_VERTEX_ENDPOINT")

    warnings = custom_job.warnings(spec)
    if not regions:
        regions = [environ.get("CLOUDSDK_AI_REGION") or DEFAULT_REGION]
        warnings.append(f"no vertex.regions or --region is given, so the job goes to {regions[0]}.")
    if not native and not archive:
        warnings.append("with no vertex.staging, the image itself has to hold curator-cluster.")

    def try_regions(api: Api, body: object, sending: Sending) -> None:
        for region in regions:
            sending.check_not_stopped()
            last = region == regions[-1] and not sending.has_fallback
            try:
                created = start.create(api, region, body)
                files.remove(job.directory / LOG_CURSOR)
                sending.note({"id": created.split("/")[-1], "resource": created})
                text.log.info(f"Vertex AI accepted the job in {region}")
                if sending.wait or not last or queue_timeout:
                    start.wait(api, created, queue_timeout or (None if last else QUEUE_TIMEOUT))
                return
            except NoCapacity as refusal:
                sending.note({"id": None})
                sending.refusals.append(f"vertex {region}: {refusal}")
                text.log.info(sending.refusals[-1])
        raise NoCapacity("no region of Vertex AI has room")

    def send(sending: Sending) -> None:
        api = _api(spec.option("vertex", "project", values.clean), endpoint)
        labels = {**around.get("labels", {}), start.LABEL: name[-63:].lower()}
        body = api.checked({**around, "jobSpec": job_spec, "labels": labels})
        sending.note({"project": api.project, "endpoint": endpoint, "native": native})
        sending.note({"upload": archive, "secrets_upload": secrets_file})
        try:
            if archive:
                with shipping.packed(spec, job, with_package=True) as path, path.open("rb") as file:
                    api.upload(file, archive)
            if secrets_file:
                api.upload(io.BytesIO(json.dumps(secrets).encode()), secrets_file)
        except BaseException:
            _remove_uploads(api, sending.record)
            raise
        try:
            try_regions(api, body, sending)
        except Problem as problem:
            if isinstance(problem, NoCapacity | BadInput) or problem.outcome == base.STOPPED_EARLY:  # it is nowhere
                _remove_uploads(api, sending.record)
            raise

    return Request(_heading(around) + shipping.as_comments(spec, job) + base.as_yaml(job_spec), send, warnings)


def _heading(around: Json) -> str:
    """The fields around the spec. They are comments, so that `gcloud ai custom-jobs create` takes the text."""
    return "".join(f"# {key}: {json.dumps(value)}\n" for key, value in around.items())


def _bucket(typed: str) -> str:
    if not re.fullmatch(r"gs://[a-z0-9][\w.-]+(/.*)?", values.clean(typed)):
        raise ValueError("use gs://BUCKET or gs://BUCKET/FOLDER")
    return values.clean(typed).rstrip("/")


def poll(job: JobDirectory, record: JobRecord) -> PlatformStatus:
    api = _api(record["project"], record["endpoint"])
    try:
        found = api.get(record["resource"])
    except Problem as trouble:
        return PlatformStatus(PlatformState.UNKNOWN, str(trouble))
    if found.is_waiting:
        return PlatformStatus(PlatformState.QUEUED, found.state)
    is_readable = cloud_logging.fetch(api, job, record)
    if not found.has_ended:
        return PlatformStatus(PlatformState.RUNNING, found.state)

    if is_readable or job.output.stat().st_size:  # else this account may never be allowed to read it
        deadline = time.monotonic() + _log_delay(job, record, found)
        for _ in pauses.polling(lambda: not base.printed_verdict(job) and time.monotonic() < deadline, first=1):
            cloud_logging.fetch(api, job, record)
    outcome = base.printed_verdict(job)
    if not outcome or (outcome.exit_code == 0) != (found.state == "SUCCEEDED"):
        outcome = _outcome(found.state, found.error)
    return PlatformStatus(PlatformState.ENDED, outcome=outcome)


def _log_delay(job: JobDirectory, record: JobRecord, found: Job) -> float:
    """How long the end of the log is worth waiting for: it holds our verdict, or else the cause of a failure."""
    if not record["native"]:
        return cloud_logging.DELAY if job.output.stat().st_size and found.state != "CANCELLED" else 0
    return (
        min(cloud_logging.DELAY, (found.ended or 0) + cloud_logging.DELAY - time.time())
        if found.state == "FAILED"
        else 0
    )


def _outcome(state: str, error: str) -> Outcome:
    said = f"Vertex AI ended the job as {state}" + (f": {' '.join(error.split()).rstrip('.')}." if error else ".")
    if state == "SUCCEEDED":
        return Outcome(State.SUCCEEDED, 0, said)
    if state == "CANCELLED":
        return Outcome(State.INTERRUPTED, 143, said)
    code = re.search(r"non-zero status of (\d+)", error)
    return dataclasses.replace(cluster_failed(said), exit_code=int(code[1])) if code else cluster_failed(said)


def collect(job: JobDirectory, record: JobRecord) -> None:
    api = _api(record["project"], record["endpoint"])
    _remove_uploads(api, record)
    cloud_logging.fetch(api, job, record)


def _remove_uploads(api: Api, record: JobRecord) -> None:
    for upload in filter(None, [record.get("secrets_upload"), record.get("upload")]):
        try:
            api.remove(upload)
        except Problem as trouble:
            text.log.warning(trouble)


def cancel(job: JobDirectory, record: JobRecord) -> None:
    _api(record["project"], record["endpoint"]).cancel(record["resource"])
