"""The few calls that we make to Google, through Google's own clients. Each has a timeout: they have none."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from curator_cluster import text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.files import Json

TIMEOUT = 60
SCOPE = "https://www.googleapis.com/auth/cloud-platform"
LOG_TIMEOUT = 600  # seconds for all pages


@dataclass(frozen=True)
class Job:
    state: str  # less JOB_STATE_
    error: str
    started: float | None
    ended: float | None

    @property
    def is_waiting(self) -> bool:
        return self.state in ("UNSPECIFIED", "QUEUED", "PENDING")

    @property
    def has_ended(self) -> bool:
        return self.state in ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED", "PARTIALLY_SUCCEEDED")


class Refused(Problem):
    """Google answered no, so nothing was made."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Unanswered(Problem):
    """The call may have taken effect, or not."""


class Api:
    def __init__(self, project: str | None, endpoint: str | None) -> None:
        try:
            import google.auth
            from google.cloud import aiplatform_v1
        except ImportError:
            raise BadInput("Vertex AI needs Google's client: pip install 'curator-cluster[vertex]'.") from None
        self.types, self.endpoint = aiplatform_v1, endpoint
        default_project = os.environ.get("GOOGLE_CLOUD_PROJECT")
        if endpoint and urlsplit(endpoint).scheme == "http":  # an emulator: no token may travel in the clear
            self.credentials = google.auth.credentials.AnonymousCredentials()
        else:
            try:
                self.credentials, default_project = google.auth.default(scopes=[SCOPE])
            except google.auth.exceptions.GoogleAuthError:
                raise BadInput("found no Google credentials: run `gcloud auth application-default login`.") from None
        self.project = project or default_project
        if not self.project:
            raise BadInput("Vertex AI needs a project: set vertex.project, or pass --project.")
        self._clients: dict[str, Any] = {}

    def checked(self, job: Json) -> Any:
        try:
            return self.types.CustomJob.from_json(json.dumps(job))
        except Exception as error:
            raise BadInput(f"Google's client does not accept this job: {str(error).splitlines()[0]}") from None

    def create(self, region: str, job: Any) -> str:
        return str(self._call(region, "create_custom_job", parent=self._parent(region), custom_job=job).name)

    def labelled(self, region: str, label: str, value: str) -> list[str]:
        request = {"parent": self._parent(region), "filter": f'labels.{label}="{value}"'}
        found = self._call(region, "list_custom_jobs", request=request).custom_jobs
        return [job.name for job in found if job.labels.get(label) == value]

    def get(self, name: str) -> Job:
        job = self._call(name.split("/")[3], "get_custom_job", name=name)
        state = getattr(job.state, "name", "UNSPECIFIED").removeprefix("JOB_STATE_")
        started, ended = (moment and moment.timestamp() for moment in (job.start_time, job.end_time))
        return Job(state, job.error.message, started, ended)

    def cancel(self, name: str) -> None:
        self._call(name.split("/")[3], "cancel_custom_job", name=name)

    def upload(self, file: BinaryIO, address: str) -> None:
        try:
            size = file.seek(0, os.SEEK_END)
            self._blob(address).upload_from_file(file, rewind=True, size=size, timeout=10 * TIMEOUT)
        except Exception as error:
            raise Problem(f"cannot upload to {address} ({error}): check vertex.staging.") from None

    def remove(self, address: str) -> None:
        from google.api_core.exceptions import NotFound

        try:
            with contextlib.suppress(NotFound):
                self._blob(address).delete(timeout=TIMEOUT, retry=None)
        except Exception as error:
            raise Problem(f"cannot remove {address} ({error}): run `gcloud storage rm {address}`") from None

    def _blob(self, address: str) -> Any:
        from google.cloud import storage

        options = {"api_endpoint": self.endpoint} if self.endpoint else None
        bucket, _, name = address.removeprefix("gs://").partition("/")
        client = storage.Client(self.project, credentials=self.credentials, client_options=options)
        return client.bucket(bucket).blob(name)

    def log_pages(self, name: str, since: str) -> Iterator[list[Json]]:
        return self._log_pages(name, f'timestamp>="{since}"')

    def has_replica_logged(self, name: str) -> bool:
        """Vertex AI's own lines, about provisioning, are those of the task `service`."""
        return any(self._log_pages(name, 'resource.labels.task_name!="service"'))

    def _log_pages(self, name: str, condition: str) -> Iterator[list[Json]]:
        """Logs are in Cloud Logging, whose client the extra does not bring. One REST call will do."""
        from google.auth.transport.requests import AuthorizedSession

        body = {
            "resourceNames": [f"projects/{self.project}"],
            "filter": f'resource.type="ml_job" AND resource.labels.job_id="{name.split("/")[-1]}" AND {condition}',
            "orderBy": "timestamp asc",
            "pageSize": 1000,
        }
        url = f"{self.endpoint or 'https://logging.googleapis.com'}/v2/entries:list"
        deadline = time.monotonic() + LOG_TIMEOUT
        with AuthorizedSession(self.credentials) as session:
            while time.monotonic() < deadline:
                try:
                    response = session.post(url, json=body, timeout=TIMEOUT)
                    response.raise_for_status()
                    page = response.json()
                except Exception as error:
                    raise Unanswered(f"cannot read the job's logs ({error})") from None
                if page.get("entries"):  # a search that is still going on gives an empty page
                    yield page["entries"]
                if not (token := page.get("nextPageToken")):
                    return
                body["pageToken"] = token
        raise Unanswered(f"the job's logs are not all read after {text.duration(LOG_TIMEOUT)}")

    def _parent(self, region: str) -> str:
        return f"projects/{self.project}/locations/{region}"

    def _call(self, region: str, method: str, **arguments: object) -> Any:
        from google.api_core.exceptions import ClientError
        from google.auth.exceptions import RefreshError

        if region not in self._clients:
            options = {"api_endpoint": self.endpoint or f"{region}-aiplatform.googleapis.com"}
            self._clients[region] = self.types.JobServiceClient(
                credentials=self.credentials, transport="rest", client_options=options
            )
        try:
            return getattr(self._clients[region], method)(**arguments, timeout=TIMEOUT)
        except ClientError as error:
            kind = Unanswered if error.code in (408, 499) else None
            message = str(error.message).split(": ", 1)[-1] if "http" in str(error.message)[:12] else str(error.message)
            raise (kind(message) if kind else Refused(int(error.code or 400), message)) from None
        except RefreshError as error:
            raise Refused(401, f"{error}: run `gcloud auth application-default login`") from None
        except Exception as error:
            raise Unanswered(f"Vertex AI gave no answer ({error})") from None
