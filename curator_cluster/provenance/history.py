"""The code that a job was submitted with, and the versions that its stages have met since.

The file is private, as the digest of a file with a password would let others test their guesses.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import files, records
from curator_cluster.provenance import search
from curator_cluster.provenance.code import Code, digest_of, read
from curator_cluster.provenance.record import Record, RecordedCode, Repository
from curator_cluster.provenance.redaction import Redactor

FOLDER = ".code"  # in JOB_DIR, with this file and the snapshot
NAME = "history.json"
SHIPPED = ".curator-cluster-code"  # the folder's name in the workdir of a node that does not see JOB_DIR


def shipped_to(workdir: str) -> Path | None:
    folder = Path(workdir, SHIPPED)
    return folder if NAME in files.names_in(folder) else None


@dataclass
class Baseline:
    """The code that some stages were submitted with."""

    stages: list[int] = field(default_factory=list)  # by their number
    roots: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    repositories: list[Repository] = field(default_factory=list)  # as `submit` saw them

    def compare(self, code: Code, command: str, is_a_copy: bool) -> list[str]:
        """The files that differ. Those of a root that is new to the job count as submitted from here on.

        A copy lacks what was not shipped. A new file counts only if it lies beside known code, and is named.
        """
        now, known = code.digests(), list(map(code.path_of, self.roots))
        differs = []
        for name, submitted in self.digests.items():
            path, digest = code.path_of(name), now.get(name)
            if not digest and (content := read(path)) is not None:  # the search has ended before it
                digest = digest_of(content)
            is_out_of_sight = is_a_copy or (name.startswith("/") and not code.covers(os.path.dirname(path)))
            if digest != submitted and (digest or not is_out_of_sight):
                differs.append(name)
        folders = {os.path.dirname(name) for name in self.digests} | {""}
        for name in sorted(now.keys() - self.digests.keys()):
            if not search.is_inside(code.path_of(name), known):
                self.digests[name] = now[name]
            elif os.path.dirname(name) in folders and _is_named_program(name, code, command):
                differs.append(name)
        self.roots = list(dict.fromkeys([*self.roots, *code.roots]))
        return differs


@dataclass
class History:
    baselines: list[Baseline] = field(default_factory=list)
    private: dict[str, str] = field(default_factory=dict)  # a node may have no git to tell
    recorded: dict[str, RecordedCode] = field(default_factory=dict)  # by the digest of a whole version
    differs: list[str] = field(default_factory=list)  # in any stage so far

    @classmethod
    def read(cls, path: Path) -> History:
        return records.from_json(cls, files.read_json(path) if files.is_listed(path) else {})

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.publish(path, json.dumps(records.to_json(self)).encode(), mode=0o600)

    def add_baseline(self, code: Code, stages: list[int]) -> Baseline:
        self.baselines.append(Baseline(stages, list(code.roots), code.digests()))
        return self.baselines[-1]

    def baseline_of(self, stage: int) -> Baseline | None:
        return next((one for one in self.baselines if stage in one.stages), None)

    def compare(self, code: Code, stage: int, command: str, *, is_a_copy: bool = False) -> list[str]:
        """For a job that was not started by `submit`, the code that it first met stands for the submitted one."""
        return self.note(
            (self.baseline_of(stage) or self.add_baseline(code, [stage])).compare(code, command, is_a_copy)
        )

    def note(self, differs: list[str]) -> list[str]:
        self.differs = list(dict.fromkeys([*self.differs, *differs]))
        return differs

    def describe(self, code: Code, record: Record, redactor: Redactor) -> RecordedCode:
        """A version that the job has met before is described as it was then."""
        version = digest_of(json.dumps(code.digests(), sort_keys=True).encode())
        code.private |= {name: why for name, why in self.private.items() if name in code.files}
        self.private |= code.private
        if version not in self.recorded:
            self.recorded[version] = record.describe_code(code, redactor)
        return self.recorded[version]


def _is_named_program(name: str, code: Code, command: str) -> bool:
    stem = os.fsencode(os.path.splitext(os.path.basename(name))[0])
    others = (content for other, content in code.files.items() if other != name)
    return name.endswith(search.PROGRAMS) and any(stem in words for words in (os.fsencode(command), *others))
