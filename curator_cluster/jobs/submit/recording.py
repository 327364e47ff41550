"""The submitter's part of the record, and the files that it leaves for the nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import platforms, settings, text
from curator_cluster.errors import BadInput, in_brief
from curator_cluster.jobdir.job import JobDirectory, absolute
from curator_cluster.jobfile import JobFile, resolved
from curator_cluster.jobs.submit import submitted_code
from curator_cluster.jobs.submit.submitted_code import Project
from curator_cluster.machine.placement import user
from curator_cluster.provenance import history, pinning, plain_run
from curator_cluster.provenance.code import Code
from curator_cluster.provenance.history import History
from curator_cluster.provenance.pinning import PinnedCode
from curator_cluster.provenance.record import Record, RecordedCode, SubmitEntry
from curator_cluster.provenance.redaction import Redactor


@dataclass(frozen=True)
class Snapshot:
    by_stage: Mapping[int, PinnedCode]  # by the stage's number
    code: Sequence[Code] = ()  # what it was made of, for each project
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Repetition:
    """What a job takes from the one that it repeats, beside its file."""

    job_dir: str
    record: Record
    snapshot: Snapshot | None
    secrets: Mapping[str, str] = field(default_factory=dict)  # what was masked there, and must be here too
    warnings: Sequence[str] = ()


def is_remote(platform_names: Sequence[str]) -> bool:
    return all(platforms.named(name).TRAITS.is_remote for name in platform_names)


def take_snapshot(spec: JobFile, platform_names: Sequence[str], environ: Mapping[str, str]) -> Snapshot:
    projects = submitted_code.projects_of(spec, is_remote=is_remote(platform_names))
    if not projects:
        raise BadInput(f"{spec.path}: with no `workdir`, no code of yours goes to the nodes: leave out `snapshot`.")
    by_stage: dict[int, PinnedCode] = {}
    found, warnings = [], []
    for project in projects:
        found.append(submitted_code.read(project, environ, for_snapshot=True))
        by_stage |= dict.fromkeys(project.stages, submitted_code.snapshot_of(project, found[-1]))
        warnings += submitted_code.warnings(project, found[-1])
    return Snapshot(by_stage, found, warnings)


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        text.log.warning(f"the record of what this job ran is incomplete ({in_brief(error)}).")


@dataclass
class Recorder:
    spec: JobFile
    platform_names: Sequence[str]
    job: JobDirectory
    environ: Mapping[str, str]
    repeats: Repetition | None = None

    def __post_init__(self) -> None:
        self.record, self.history = Record.of(self.job.directory), History()
        self._to_archive: list[tuple[RecordedCode, Code]] = []
        self.redactor = Redactor(self.environ, {**(self.repeats.secrets if self.repeats else {}), **self.spec.secrets})

    def note_moved_aside(self, earlier: Path) -> None:
        """A job that repeats another may take that one's very directory."""
        if self.repeats and self.repeats.record == self.record:
            self.repeats = dataclasses.replace(self.repeats, job_dir=str(earlier), record=Record.of(earlier))

    def write(self, submitted: float, snapshot: Snapshot | None) -> None:
        """Raises OSError if the snapshot cannot be written. Nothing else stops the job."""
        spec, names = self.spec, [stage.name for stage in self.spec.stages]
        entry = SubmitEntry(
            submitted=submitted,
            user=user(),
            file=str(absolute(str(spec.path))),
            platforms=list(self.platform_names),
            from_stage=names[spec.first_stage] if spec.first_stage else None,
            to_stage=None if spec.last_stage is None else names[spec.last_stage],
            again_of=self.repeats.job_dir if self.repeats else None,
        )
        with _never_failing():
            self._write_job_file(entry)
        with _never_failing():
            self._write_code(entry, snapshot)
        with _never_failing():
            self.record.add(entry)
        with contextlib.nullcontext() if snapshot else _never_failing():
            self._write_for_nodes(snapshot)

    def write_archives(self) -> None:
        """Once the job is on its way, which need not wait for them."""
        with _never_failing():
            while self._to_archive:
                self.record.add_archive(*self._to_archive.pop(), self.redactor)

    def add_code_as_sent(self) -> None:
        """For a job that has waited here, and whose nodes get their copy only now."""
        with _never_failing():
            if is_remote(self.platform_names) and not self.spec.snapshot and (entry := self.record.submit_entry()):
                for project in self._projects():
                    code = submitted_code.read(project, self.environ, for_snapshot=False)
                    entry.sent_code = self.record.describe_code(code, self.redactor)
                    self._to_archive.append((entry.sent_code, code))
                    self.record.add(entry)

    def _projects(self) -> list[Project]:
        return submitted_code.projects_of(self.spec, is_remote=is_remote(self.platform_names))

    def _write_job_file(self, entry: SubmitEntry) -> None:
        workdir = None if is_remote(self.platform_names) else absolute(os.curdir)
        document = resolved.masked(resolved.of(self.spec, workdir), self.redactor)
        self.record.write(self.record.job_file.name, resolved.as_yaml(document).encode())
        entry.settings = dict(resolved.by_key(document))
        if not is_remote(self.platform_names):  # other nodes inherit no variables
            entry.variables = {one: self.redactor.of_text(self.environ[one]) for one in inherited_from(self.environ)}

    def _write_code(self, entry: SubmitEntry, snapshot: Snapshot | None) -> None:
        if self.repeats and snapshot:
            for number, pinned in snapshot.by_stage.items():
                if pinned.recorded:
                    self.record.copy_code(pinned.recorded, self.repeats.record)
                    entry.keep_code(number, pinned.recorded)
            return
        for index, project in enumerate(self._projects()):
            code = snapshot.code[index] if snapshot else submitted_code.read(project, self.environ, for_snapshot=False)
            recorded = self.history.describe(code, self.record, self.redactor)
            self.history.add_baseline(code, list(project.stages)).repositories = recorded.repositories
            self._to_archive.append((recorded, code))
            for number in project.stages:
                entry.keep_code(number, recorded)
                if snapshot:
                    snapshot.by_stage[number].recorded = recorded

    def _write_for_nodes(self, snapshot: Snapshot | None) -> None:
        folder = self.job.directory / history.FOLDER
        self.history.write(folder / history.NAME)
        usual = None
        for number, pinned in snapshot.by_stage.items() if snapshot else ():
            if pinned != usual:
                pinned.write(folder / (pinning.snapshot_of_stage(number) if usual else pinning.SNAPSHOT))
                usual = usual or pinned


def inherited_from(environ: Mapping[str, str]) -> list[str]:
    """The variables of the submitter's shell that are settings of the job."""
    counted = (declared for name, declared in settings.SETTINGS.items() if name not in plain_run.OF_ONE_JOB)
    return [variable for declared in counted for variable in declared.variables if variable in environ]
