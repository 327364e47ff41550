"""A report of one job or of several, in each of its forms, and the file that it goes to."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from curator_cluster import files
from curator_cluster.errors import Problem
from curator_cluster.files import Json
from curator_cluster.jobdir.job import absolute
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.render.report import campaign, one_job
from curator_cluster.render.report.campaign import Campaign
from curator_cluster.render.report.one_job import Report

BY_ENDING = {".json": "json", ".txt": "text"}


def read(refs: Sequence[JobRef]) -> Report | Campaign:
    return one_job.read(refs[0]) if len(refs) == 1 else campaign.read(refs)


def as_dict(report: Report | Campaign) -> Json:
    return one_job.as_dict(report) if isinstance(report, Report) else campaign.as_dict(report)


def in_form(report: Report | Campaign, form: str) -> str:
    """`form` is json, text or page."""
    if form == "json":
        return json.dumps(as_dict(report), indent=2) + "\n"
    if form == "text":
        return (one_job.as_text(report) if isinstance(report, Report) else campaign.as_text(report)) + "\n"
    return one_job.page(report) if isinstance(report, Report) else campaign.page(report)


def write(report: Report | Campaign, output: str | os.PathLike[str] | None, form: str | None = None) -> Path:
    """With no `output`, into the PROFILESDIR of the first job. With no `form`, the file's ending decides."""
    first, name = (report, "report") if isinstance(report, Report) else (report.jobs[0], "campaign")
    path = absolute(os.fspath(output)) if output else one_job.profiles_dir(first)
    if not output or path.is_dir() or os.fspath(output).endswith(os.sep):
        path /= name + next((ending for ending, one in BY_ENDING.items() if one == form), ".html")
    content = in_form(report, form or BY_ENDING.get(path.suffix.lower(), "page")).encode(errors="replace")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
            path.write_bytes(content)
        else:
            files.publish(path, content)
    except OSError as error:
        raise Problem(f"cannot write the report into {path.parent} ({error.strerror}): give --output.") from None
    return path
