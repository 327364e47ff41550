"""Pins one version of the code: a private file with its text, and the variables that lead each Python to that."""

from __future__ import annotations

import dataclasses
import json
import os
import secrets
import zlib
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
    """The hook knows these by their values."""

    SERVER = "server"  # the scheduler and the workers
    COMMAND = "command"  # which may also write code of its own
    FOLLOWER = "follower"  # the same, but if the code was edited before it starts, it runs the live folder


@dataclass
class PinnedCode:
    """On disk it is an index in JSON, and beside that all texts in one file, of which a process reads only its own."""

    contents: dict[str, bytes] = field(default_factory=dict)
    stamps: dict[str, tuple[int, int]] = field(default_factory=dict)
    is_snapshot: bool = False
    # Of a snapshot:
    roots: list[str] = field(default_factory=list)
    runs_live: list[str] = field(default_factory=list)  # programs that we cannot serve, though the job may run them
    recorded: RecordedCode | None = None
    packages: list[str] = field(default_factory=list)  # that the stage had in the job which this one repeats

    @classmethod
    def read(cls, path: Path) -> PinnedCode | None:
        try:
            index = files.read_json(path) if files.is_listed(path) else {}
            texts = (path.parent / index["texts"]).read_bytes()
        except (KeyError, OSError):
            return None
        contents = {name: texts[start : start + size] for name, (start, size, _) in index["files"].items()}
        return dataclasses.replace(records.from_json(cls, index), contents=contents)

    def write(self, path: Path) -> None:
        """A file of texts is never replaced, as processes go on reading the version that they have."""
        places, start = {}, 0
        for name, content in self.contents.items():
            places[name], start = (start, len(content), zlib.crc32(content)), start + len(content)
        name = f"texts-{secrets.token_hex(4)}"
        index = records.to_json(dataclasses.replace(self, contents={})) | {"files": places, "texts": name}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(WRITTEN).touch(mode=0o600)
        files.publish(path.parent / name, self.contents.values(), mode=0o600)
        files.publish(path, json.dumps(index).encode(), mode=0o600)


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
