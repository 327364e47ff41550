"""Pins one version of the code: a private file with its text, and the variables that lead each Python to that."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import files, records
from curator_cluster.provenance.record import RecordedCode
from curator_cluster.records import StringEnum
from curator_cluster.settings.variables import CODE, CODE_HOOK, CODE_ROLE, CODE_WORKDIR

HOOK = str(Path(__file__).parent / "hook")
SNAPSHOT = "snapshot.json"
WRITTEN = ".written"  # the ending of the list, beside a pin, of the files that the command itself has written


class Role(StringEnum):
    """hook/sitecustomize.py knows these by their values."""

    SERVER = "server"  # the scheduler and the workers
    COMMAND = "command"  # which may also write code of its own
    FOLLOWER = "follower"  # the same, but if the code was edited before it starts, it runs the live folder


@dataclass
class PinnedCode:
    """The file's content. The hook reads the first three keys."""

    files: dict[str, str] = field(default_factory=dict)  # each byte as one character
    stamps: dict[str, tuple[int, int]] = field(default_factory=dict)
    is_snapshot: bool = False
    # Of a snapshot:
    roots: list[str] = field(default_factory=list)
    runs_live: list[str] = field(default_factory=list)  # programs that we cannot serve, though the job may run them
    recorded: RecordedCode | None = None
    packages: list[str] = field(default_factory=list)  # that the stage had in the job which this one repeats

    @classmethod
    def of(cls, contents: Mapping[str, bytes]) -> PinnedCode:
        return cls({name: content.decode("latin-1") for name, content in contents.items()})

    @classmethod
    def read(cls, path: Path) -> PinnedCode | None:
        content = files.read_json(path) if files.is_listed(path) else {}
        return records.from_json(cls, content) if content else None

    def contents(self) -> dict[str, bytes]:
        return {name: words.encode("latin-1") for name, words in self.files.items()}

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(WRITTEN).touch(mode=0o600)
        files.publish(path, json.dumps(records.to_json(self)).encode(), mode=0o600)


def snapshot_of_stage(number: int) -> str:
    """A job that repeats another has one for each stage, as those may have run different code."""
    return f"snapshot-{number}.json"


@dataclass(frozen=True)
class Pin:
    file: Path
    workdir: str
    command_role: Role = Role.COMMAND
    scripts: Mapping[str, bytes] | None = None  # a snapshot's shell scripts, by their paths

    def applied(self, environ: Mapping[str, str], role: Role) -> dict[str, str]:
        python_path = os.pathsep.join(filter(None, [HOOK, environ.get("PYTHONPATH")]))
        own = {CODE: str(self.file), CODE_WORKDIR: self.workdir, CODE_ROLE: str(role), CODE_HOOK: HOOK}
        return {**environ, **own, "PYTHONPATH": python_path}
