"""Rank 0's part of the record: an entry for each run of a stage. Every method may block."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import platform
import shlex
import threading
import time
from pathlib import Path

from curator_cluster import records
from curator_cluster.files import Json
from curator_cluster.jobdir import job_output
from curator_cluster.jobdir.attempts import SLURM_ATTEMPT
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobdir.state import slurm_ids
from curator_cluster.node.context import Node
from curator_cluster.provenance import code as reading
from curator_cluster.provenance import history, plain_run
from curator_cluster.provenance.code import Code
from curator_cluster.provenance.environments import Environment
from curator_cluster.provenance.history import Baseline, History
from curator_cluster.provenance.pinning import PinnedCode
from curator_cluster.provenance.record import Record, RecordedCode, StageEntry
from curator_cluster.provenance.redaction import Redactor


class StageRecorder:
    def __init__(self, node: Node, workdir: str) -> None:
        self.node, self.stage, self.workdir, self.record = node, node.stage, workdir, Record.of(node.layout.job_dir)
        settings = self.stage.settings
        self.command = shlex.join(settings.argv) or settings.command or settings.script_path or ""
        self.history = History()
        self._differs: list[str] = []
        self._versions, self._lock = itertools.count(1), threading.Lock()

    @functools.cached_property
    def environment(self) -> Environment:
        """With a cluster, that of its workers."""
        if self.stage.settings.has_cluster:
            return Environment.own()
        return Environment.of_command(self.command, self.workdir, self.stage.environ)

    def code_folders(self) -> list[str]:
        environ, command = self.stage.environ, " ".join([self.command, *self.stage.settings.preload])
        return [*reading.folders_named_in(command, self.workdir, environ), *self.environment.code_folders(environ)]

    @functools.cached_property
    def _shipped(self) -> Path | None:
        """If there is one, the submitter has the record, and this node only a copy of the workdir."""
        return history.shipped_to(self.workdir)

    @functools.cached_property
    def _is_submitted(self) -> bool:
        """A later `run` may use the same directory."""
        record = JobDirectory(self.node.layout.job_dir).read_record()
        return bool(self._shipped or (record and {None, self.node.placement.job_id} & {*slurm_ids(record)}))

    @functools.cached_property
    def _history_file(self) -> Path | None:
        """Read once. A job that was not started by `submit` has one only where it can be requeued."""
        folder = self.node.layout.job_dir / history.FOLDER
        attempt = SLURM_ATTEMPT.fullmatch(self.node.placement.attempt)
        if self._is_submitted:
            file = (self._shipped or folder) / history.NAME
        elif attempt:
            file = folder / f"history-{attempt['job']}.{attempt['step']}.json"
        else:
            return None
        if self._is_submitted or (attempt and attempt["restart"] != "0"):
            self.history = History.read(file)
        return file

    def baseline(self) -> Baseline:
        """Empty if the job has none yet."""
        return (self._history_file and self.history.baseline_of(self.stage.number)) or Baseline()

    def compare(self, code: Code) -> list[str]:
        with self._lock:
            file = self._history_file
            self._differs = self.history.compare(code, self.stage.number, self.command, is_a_copy=bool(self._shipped))
            if file and self._differs:
                self.history.write(file)
            return self._differs

    def compare_live_programs(self, snapshot: PinnedCode) -> list[str]:
        """Those that a snapshot cannot serve."""
        with self._lock:
            file, contents = self._history_file, snapshot.contents
            live = {name: reading.read(os.path.join(self.workdir, name)) for name in snapshot.runs_live}
            self._differs = self.history.note([name for name in live if live[name] not in (None, contents.get(name))])
            if file and self._differs:
                self.history.write(file)
            return self._differs

    def write(self, code: Code | RecordedCode | None) -> None:
        with self._lock:
            node, environment = self.node, self.environment
            redactor = Redactor(self.stage.environ, {}, self.stage.settings.env_names)
            entry = StageEntry(
                stage=self.stage.name,
                number=self.stage.number,
                job_id=node.placement.job_id,
                attempt=node.placement.attempt,
                version=next(self._versions),
                started=time.time(),
                command=redactor.of_text(self.command),
                differs=self._differs,
                python=environment.prefix,
                python_version=platform.python_version() if environment == Environment.own() else None,
                packages=environment.packages(self.stage.environ),
            )
            if node.placement.leader:
                self._hand_to_submitter(entry)
            if self._shipped:
                return
            if not self._is_submitted:
                entry.job_file = self._write_job_file(redactor)
            recorded = self.history.describe(code, self.record, redactor) if isinstance(code, Code) else code
            if recorded and isinstance(code, Code):
                self.record.add_archive(recorded, code, redactor)
                if not (recorded.commit or self._differs) and (submitted := self.baseline().repositories):
                    recorded = dataclasses.replace(recorded, repositories=submitted)  # a container may have no git
            self.record.add(dataclasses.replace(entry, code=recorded, commit=recorded.commit if recorded else None))
            if self._history_file:
                self.history.write(self._history_file)

    def _write_job_file(self, redactor: Redactor) -> Json:
        """As JSON, which is YAML too, because a node need not have PyYAML."""
        node = self.node
        content = plain_run.job_file(node.job_settings, node.placement, self.workdir, node.job_environ, redactor)
        self.record.write(self.record.job_file.name, json.dumps(content, indent=2).encode() + b"\n")
        return content

    def _hand_to_submitter(self, entry: StageEntry) -> None:
        """From SSH hosts, the logs come back. From a cloud, only the output does."""
        if self.node.placement.prints_marker:
            self.node.console.say(job_output.record_line(records.to_json(entry)))
        else:
            Record.of(self.node.layout.attempt.directory).add(entry)
