"""`submit --again`: an earlier job's file, settings and code, read back from its record."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import tarfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from curator_cluster import jobfile, text, user_files
from curator_cluster.errors import BadInput, in_brief
from curator_cluster.jobfile import JobFile, changes, document, resolved, stages
from curator_cluster.jobs import job_record
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.submit import recording, submitted_code
from curator_cluster.jobs.submit.recording import Repetition, Snapshot
from curator_cluster.jobs.submit.submitted_code import Project
from curator_cluster.machine.placement import user
from curator_cluster.provenance import code as reading
from curator_cluster.provenance import environments, history, pinning, redaction
from curator_cluster.provenance.pinning import PinnedCode
from curator_cluster.provenance.record import RecordedCode, StageEntry, SubmitEntry

Ask = Callable[[Sequence[str]], Mapping[str, str]]  # for the values of what was masked, by their names


class EarlierJob:
    def __init__(self, ref: JobRef, given: Mapping[str, str], ask: Ask) -> None:
        """`given` are the variables of --env."""
        self.ref, self.given, self.ask = ref, given, ask
        self.record, submit_entry, self.entries = job_record.of(ref)
        self.entry = submit_entry or SubmitEntry()
        self.warnings: list[str] = []
        self._secrets: dict[str, str] = {}
        if submit_entry:
            self._job_file = user_files.read_text(self.record.job_file)
        elif job_file := next((entry.job_file for entry in reversed(self.entries) if entry.job_file), None):
            self._job_file = json.dumps(job_file)
            self.warnings.append(
                f"job {ref.name} was not started by `submit`, so its record has neither its shell's variables nor its "
                "other options of sbatch: give those that it needs with --env and --set."
            )
        else:
            why = "it ran under an older release, or has not started" if ref.job.exists() else "it has no directory"
            raise BadInput(f"job {ref.name} has no record that you may read ({why}): submit its job file instead.")

    def spec(self, sets: Sequence[str], from_stage: str | None, to_stage: str | None) -> JobFile:
        """With neither stage given, those that it was to run."""
        root = document.load(self._job_file, str(self.record.job_file))
        # A colleague's job must not take the directory of this one, or its logs.
        places = [key for key in self.entry.settings if key.replace("-", "_").removeprefix("cluster.") in stages.PLACES]
        for entry in ("snapshot=true", *(f"{key}=" for key in places if self.entry.user != user()), *sets):
            root = changes.apply(root, entry)
        settings = dict(resolved.by_key(root))
        variables = {key.rpartition(".")[2] for key in settings if "envs" in key.split(".")}
        replaced = tuple(f"envs.{name}" for name in self.given)
        kept = [value for key, value in settings.items() if not key.endswith(replaced)]
        masked = redaction.PLACEHOLDER.findall("\n".join([*kept, *self.entry.variables.values()]))
        declared = list(jobfile.secrets_without_value(root))
        is_looked_up = self.entry.platforms == ["skypilot"]  # by its server
        self._need([*masked, *([] if is_looked_up else declared)])
        self._secrets |= {name: value for name, value in self.given.items() if f"<masked:{name}>" in self._job_file}
        root = resolved.with_texts(root, lambda _, value, __: redaction.fill_in(value, self._secrets))
        # A value that only fills a place in a command or in the code is no variable of the job.
        only_filling = {*masked, *self._names_masked_in_code()} - variables - {*declared}
        overrides = {name: value for name, value in self.given.items() if name not in only_filling}
        path = Path(self.entry.file or self.record.job_file)
        spec = jobfile.of_document(root, path, {**os.environ, **self._secrets}, overrides)
        if "lease" in spec.cluster:
            raise BadInput(f"job {self.ref.name} was a Cluster, which has no command: run the Python that made it.")
        if from_stage is None and to_stage is None:
            from_stage, to_stage = self.entry.from_stage, self.entry.to_stage
        return stages.between(spec, from_stage, to_stage)

    def platforms(self, spec: JobFile) -> str | None:
        """Those that it was sent to, unless --set has brought in another."""
        recorded = document.load(self._job_file, "").mapping()
        is_moved = not spec.sections.keys() <= set(map(document.bare, recorded))
        return None if is_moved else ",".join(self.entry.platforms) or None

    def restore_variables(self) -> None:
        """Our settings in this shell give way to those that the job had. It changes this process's variables."""
        for name in recording.inherited_from(os.environ):
            del os.environ[name]
        os.environ.update({name: redaction.fill_in(one, self._secrets) for name, one in self.entry.variables.items()})

    def repetition(self, spec: JobFile, platform_names: Sequence[str]) -> Repetition:
        by_stage: dict[int, PinnedCode] = {}
        names = [stage.name for stage in spec.stages] or [""]
        for project in submitted_code.projects_of(spec, is_remote=recording.is_remote(platform_names)):
            read: dict[str, PinnedCode] = {}
            for number, whole in project.stages.items():
                ran = [entry for entry in self.entries if entry.stage == names[number - 1]]
                self._compare_packages(project, whole, ran)
                if not spec.snapshot:
                    continue
                recorded = self._code_of(number, ran)
                if recorded.archive not in read:
                    read[recorded.archive] = self._pinned(project, recorded, number)
                by_stage[number] = dataclasses.replace(read[recorded.archive], packages=ran[-1].packages if ran else [])
        snapshot = Snapshot(by_stage) if by_stage else None
        return Repetition(str(self.ref.job.directory), self.record, snapshot, self._secrets, self.warnings)

    def _need(self, names: Sequence[str]) -> None:
        known = {**os.environ, **self._secrets, **self.given}
        if missing := [name for name in dict.fromkeys(names) if name not in known]:
            known |= self.ask(missing)
        self._secrets |= {name: known[name] for name in names}

    def _names_masked_in_code(self) -> set[str]:
        every = [self.entry.code, *self.entry.code_of_stage.values(), *(entry.code for entry in self.entries)]
        found = set()
        for recorded in {recorded.archive: recorded for recorded in every if recorded}.values() if self.given else ():
            with contextlib.suppress(OSError, tarfile.TarError):  # which counts only if the code is needed
                found |= {*_placeholders(self.record.read_code(recorded).values())}
        return found

    def _code_of(self, number: int, ran: Sequence[StageEntry]) -> RecordedCode:
        """What the stage ran. One that never started gets what the job ran last, and else what was submitted."""
        own = [entry.code for entry in ran if entry.code]
        last_of_attempts = {entry.attempt: entry.code.archive for entry in ran if entry.code}
        if len({*last_of_attempts.values()}) > 1 or len({tuple(entry.differs) for entry in ran}) > 1:
            what = f"stage {ran[0].stage}" if ran[0].stage else "the job"
            self.warnings.append(f"{what} ran several versions of the code, and now gets the last.")
        submitted = self.entry.code_of_stage.get(str(number), self.entry.code)
        of_others = [entry.code for entry in self.entries if entry.code and not self.entry.code_of_stage]
        if recorded := next(reversed([submitted, *of_others, *own])):
            return recorded
        raise BadInput(
            f"the record of job {self.ref.name} lacks its code. To run your current code, add --set snapshot=false."
        )

    def _pinned(self, project: Project, recorded: RecordedCode, number: int) -> PinnedCode:
        folder = self.record.folder.parent / history.FOLDER
        own = PinnedCode.read(folder / pinning.snapshot_of_stage(number)) or PinnedCode.read(folder / pinning.SNAPSHOT)
        is_whole = own and own.recorded and own.recorded.archive == recorded.archive  # only its owner can read that
        contents = own.contents if own and is_whole else self._from_archive(project, recorded)
        return dataclasses.replace(submitted_code.pinned(project, contents, recorded.roots), recorded=recorded)

    def _from_archive(self, project: Project, recorded: RecordedCode) -> dict[str, bytes]:
        """A secret in the code comes from the live file, if that is otherwise the same."""

        def live(name: str) -> bytes | None:
            found = (reading.read(os.path.join(folder, name)) for folder in (project.workdir, recorded.workdir))
            return next((content for content in found if content is not None), None)

        try:
            contents = self.record.read_code(recorded)
        except (OSError, tarfile.TarError) as error:
            raise BadInput(f"cannot read the code of job {self.ref.name} ({in_brief(error)}).") from None
        masked = {name: os.fsdecode(content) for name, content in contents.items() if b"<masked:" in content}
        for name, words in masked.items():
            found = redaction.values_in(words, os.fsdecode(live(name) or b"")) or {}
            self._secrets = found | self._secrets
        self._need(in_code := list(dict.fromkeys(_placeholders(contents.values()))))
        if taken := [name for name in in_code if name not in self.given]:
            self.warnings.append(
                f"the record masks {text.some(taken)} in the code, so the job gets the value in your current copy."
            )
        contents |= {name: os.fsencode(redaction.fill_in(words, self._secrets)) for name, words in masked.items()}

        lacking = {name: content for name in recorded.withheld if (content := live(name)) is not None}
        if not recorded.is_whole:
            today = reading.capture(str(project.workdir), recorded.roots, project.all_text)
            lacking |= {name: content for name, content in today.files.items() if name not in contents}
        if names := list(dict.fromkeys([*recorded.withheld, *lacking])):
            self.warnings.append(f"the record leaves out {text.some(names)}, so the job gets your current copies.")
        return contents | lacking

    def _compare_packages(self, project: Project, whole: JobFile, ran: Sequence[StageEntry]) -> None:
        """Where the job's Python is out of sight, its rank 0 does this."""
        environ = {**os.environ, **whole.envs}
        environment = not project.is_remote and submitted_code.environment_of(whole, str(project.workdir), environ)
        if ran and environment and (changed := environments.changes(ran[-1].packages, environment.packages(environ))):
            self.warnings.append(f"packages have changed since job {self.ref.name}: {changed}.")


def _placeholders(contents: Iterable[bytes]) -> list[str]:
    return [name for one in contents if b"<masked:" in one for name in redaction.PLACEHOLDER.findall(os.fsdecode(one))]
