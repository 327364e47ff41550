"""A job's entries in Cloud Logging, appended to its output."""

from __future__ import annotations

import contextlib
import datetime
import fcntl
import json
import time
from dataclasses import dataclass, field, replace

from curator_cluster import files, records, text
from curator_cluster.errors import Problem
from curator_cluster.files import Json
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobdir.state import JobRecord
from curator_cluster.platforms.vertex.api import Api

CURSOR = "vertex_log.json"  # how far the logs have been fetched
DELAY = 30  # seconds by which Cloud Logging may lag
CLOCK_SKEW = 600  # seconds by which the submitter's clock may be ahead of Google's


@dataclass(frozen=True)
class Cursor:
    since: str | None = None
    seen: dict[str, str] = field(default_factory=dict)  # the times of the latest entries, by their ids
    trouble: str = ""  # what the user was last warned of


def fetch(api: Api, job: JobDirectory, record: JobRecord) -> bool:
    """Returns whether it got all that there is. Entries arrive late and out of order, so windows overlap."""
    with job.output.open("a", encoding="utf-8", errors="replace") as output:
        # `logs -f` and `submit --wait` may both be here. With no locks, as on some Lustre, lines may then double.
        with contextlib.suppress(OSError):
            fcntl.flock(output, fcntl.LOCK_EX)
        path = job.directory / CURSOR
        cursor = Cursor(record.get("log_since"), record.get("log_seen", {}))
        if stored := files.read_json(path):
            cursor = records.from_json(Cursor, stored)
        seen = dict(cursor.seen)
        since, newest = cursor.since or _stamp(record["submitted"] - CLOCK_SKEW), None
        try:
            for page in api.log_pages(record["resource"], since):
                output.writelines(_line(entry) for entry in page if entry["insertId"] not in seen)
                output.flush()
                newest = datetime.datetime.fromisoformat(page[-1]["timestamp"][:19] + "+00:00").timestamp()
                seen |= {entry["insertId"]: entry["timestamp"] for entry in page}
                oldest = _stamp(newest - DELAY)[:19]
                seen = {key: at for key, at in seen.items() if at[:19] >= oldest}
                # If the next page fails, as at the limit of 60 a minute, an overlap might never get past this one.
                cursor = Cursor(_stamp(newest), dict(seen))
                files.publish_json(path, records.to_json(cursor))
        except Problem as trouble:
            if cursor.trouble != str(trouble):
                files.publish_json(path, records.to_json(replace(cursor, trouble=str(trouble))))
                text.log.warning(f"{trouble}; `logs` tries again")
            return False
        if newest:
            files.publish_json(path, records.to_json(replace(cursor, since=_stamp(newest - DELAY))))
    return True


def _line(entry: Json) -> str:
    """A line that the job printed as JSON comes back parsed."""
    payload = next((entry[kind] for kind in ("textPayload", "jsonPayload", "protoPayload") if kind in entry), "")
    if isinstance(payload, dict):
        message = payload.get("message")
        payload = message if isinstance(message, str) else json.dumps(payload, ensure_ascii=False)
    task = entry.get("resource", {}).get("labels", {}).get("task_name", "")
    return ("" if task in ("", "workerpool0-0") else f"[{task}] ") + str(payload).rstrip("\n") + "\n"


def _stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
