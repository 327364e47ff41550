"""A job's record, seen from outside: finding it, completing it, and comparing the records of several jobs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from curator_cluster import files, records
from curator_cluster.jobdir import job_output
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobfile import changes, resolved
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status.facts import Scope
from curator_cluster.provenance.record import Record, StageEntry, SubmitEntry


def of(ref: JobRef) -> tuple[Record, SubmitEntry | None, list[StageEntry]]:
    """A directory may hold the entries of other jobs too."""
    record = Record.of(ref.job.directory)
    entries = record.stage_entries()
    if ref.scope is Scope.SUBMITTED:
        return record, record.submit_entry(), [entry for entry in entries if not entry.job_file]
    own = [entry for entry in entries if entry.job_id == ref.job_id]
    return record, None, own or [entry for entry in entries if entry.job_file][-1:]


def find(job_dir: Path, started: float) -> Record | None:
    """That of the job which ran there at this time. `submit` moves an earlier job aside when it takes a directory."""
    candidates = [Record.of(folder) for folder in (job_dir, *sorted(job_dir.glob("earlier-*"), reverse=True))]
    present = [record for record in candidates if files.names_in(record.folder)]
    return next((one for one in present if (one.submit_entry() or SubmitEntry()).submitted <= started), None)


def add_remote_entries(job: JobDirectory, *, is_cloud: bool) -> None:
    """Those that rank 0 could not write here. Its code is the copy that the submitter sent. Raises OSError."""
    record = Record.of(job.directory)
    submitted = record.submit_entry() or SubmitEntry()
    entries = [entry for attempt in job.attempts() for entry in Record.of(attempt.directory).stage_entries()]
    if is_cloud:
        entries += [records.from_json(StageEntry, entry) for entry in job_output.records_in(job.output)]
    for entry in (entry for entry in entries if entry.file_name not in files.names_in(record.folder)):
        code = submitted.sent_code or submitted.code_of_stage.get(str(entry.number), submitted.code)
        record.add(dataclasses.replace(entry, code=code, commit=code.commit if code else None, job_file=None))


def settings_of(ref: JobRef) -> dict[str, str] | None:
    """All that may tell it from a like job, by the keys of --set. None if it has no record."""
    record, submitted, entries = of(ref)
    if submitted:
        found = {**submitted.settings, **{f"${name}": value for name, value in submitted.variables.items()}}
        found |= {"--from": submitted.from_stage or "", "--to": submitted.to_stage or ""}
    elif entries:
        found = dict(resolved.by_key(changes.from_python(entries[-1].job_file or {}, "the record")))
    else:
        return None
    codes = [entry.code for entry in entries if entry.code] or (
        [submitted.code] if submitted and submitted.code else []
    )
    found["commit"] = " ".join(dict.fromkeys((code.commit or "")[:12] for code in codes))
    found["code"] = " ".join(dict.fromkeys(map(record.digest_of_code, {code.archive: code for code in codes}.values())))
    return {key: value for key, value in found.items() if value and key != "name"}


def differing(settings: Sequence[Mapping[str, str] | None]) -> list[str]:
    """The keys in which those jobs differ that have a record. A key with more values comes first.

    So a variable that was swept comes before the many keys that an early version of the job file only lacked.
    """
    known = [one for one in settings if one is not None]
    keys = dict.fromkeys(key for one in known for key in one)
    found = [key for key in keys if len({one.get(key) for one in known}) > 1]
    return sorted(found, key=lambda key: -len({one[key] for one in known if key in one}))
