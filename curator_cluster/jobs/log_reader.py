"""A job's logs: which there are, and what is new in them. None is ever held in memory whole."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from curator_cluster import files, text
from curator_cluster.errors import BadInput, suggestion
from curator_cluster.jobdir import log_file
from curator_cluster.jobdir.state import AttemptSnapshot
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect, poll, watch
from curator_cluster.jobs.status.facts import JobStatus

ROLES = ("output", "scheduler", "worker", "rank", "setup", "jupyter", "joiner")
CHUNK = 2**20
LINE_END = re.compile(rb"\n|\r(?!\n)")  # a progress bar ends its lines with CR alone


@dataclass(frozen=True)
class Log:
    path: Path
    role: str
    node: int
    node_name: str = ""


def fetch(ref: JobRef) -> JobStatus:
    """Bring here what lies on other machines, and what a cloud has logged since the job ended."""
    status = collect.read_status(ref)
    if status.has_ended:
        poll.collect(ref.job, status.facts.record)
    return status


def of(ref: JobRef, status: JobStatus) -> list[Log]:
    """The job's logs that exist. The output comes last, because it ends with the verdict."""
    parts = list(status.elements.values()) or [status]
    snapshots = {attempt.log_dir: attempt.snapshot for part in parts for attempt in part.facts.attempts}
    snapshots = snapshots or {ref.job.log_dir: AttemptSnapshot()}
    found = [log for log_dir, snapshot in snapshots.items() for log in _in(log_dir, snapshot)]
    for part in parts:
        first = part.snapshot.nodes[0].name if part.snapshot.nodes else ""
        found += [Log(Path(output), "output", 0, first) for output in part.facts.outputs if os.path.isfile(output)]
    return list({log.path: log for log in found}.values())


def _in(log_dir: Path, snapshot: AttemptSnapshot) -> list[Log]:
    nodes = snapshot.all_nodes
    node_of = {rank: node.rank for node in nodes for rank in node.ranks or []}
    names, listed = {node.rank: node.name for node in nodes}, files.names_in(log_dir)
    numbered = []
    for name in listed:
        role, _, number = name.removesuffix(".log").removesuffix("-0").partition("_")
        if name.endswith(".log") and role in ROLES and number.isdecimal():
            node = node_of.get(int(number), 0) if role == "rank" else int(number)
            if role == "joiner":  # the output of a further node's Slurm job, by that job's id
                node = next((one.rank for one in nodes if one.slurm_id == number), -1)
            numbered.append((ROLES.index(role), int(number), Log(log_dir / name, role, node, names.get(node, ""))))
    numbered.sort(key=lambda entry: entry[:2])
    of_rank_0 = {"scheduler": log_dir / snapshot.scheduler_log, "jupyter": log_dir / "jupyter.log"}
    found = [Log(path, role, 0, names.get(0, "")) for role, path in of_rank_0.items() if files.is_listed(path)]
    return [*found, *(log for *_, log in numbered)]


def choice(status: JobStatus, role: str | None, node: str | int | None) -> Callable[[Log], bool]:
    """Raises `BadInput` for a role or a node that the job does not have."""
    role = role and role.strip().lower().removesuffix("s")
    if role and role not in ROLES:
        raise BadInput(f"there is no role {role!r}: {suggestion(role, ROLES)}")
    wanted = "" if node is None else str(node).strip().lower()
    names = dict.fromkeys(one.name.lower() for attempt in status.all_attempts for one in attempt.snapshot.all_nodes)
    if wanted and not wanted.isdecimal() and wanted not in names:
        known = f" or one of {text.some(names)}" if names else ""
        raise BadInput(f"the job has no node {node!r}: use a number{known}.")
    wanted = str(int(wanted)) if wanted.isdecimal() else wanted
    return lambda log: role in (None, "", log.role) and wanted in ("", str(log.node), log.node_name.lower())


class Reader:
    """Passes on what is new in some files, under a heading whenever the file changes."""

    def __init__(self, write: Callable[[bytes], object], *, headings: bool, lines: int | None = None) -> None:
        self.write, self.headings, self.lines = write, headings, lines
        self._offsets: dict[Path, tuple[int, int]] = {}  # each with the shift that the log had then
        self._unreadable: set[Path] = set()
        self._last: Path | None = None

    def catch_up(self, logs: Iterable[Log]) -> bool:
        """Returns whether anything was new."""
        logs, before = list(logs), dict(self._offsets)
        in_several_folders = len({log.path.name for log in logs}) < len(logs)
        for log in logs:
            try:
                file = log.path.open("rb")
            except OSError as error:
                if not isinstance(error, FileNotFoundError) and log.path not in self._unreadable:
                    text.log.warning(f"{log.path} cannot be read ({error.strerror})")
                    self._unreadable.add(log.path)
                continue
            with file:
                self._copy(file, log.path, str(log.path) if in_several_folders else log.path.name)
        self.lines = None
        return self._offsets != before

    def _copy(self, file: BinaryIO, path: Path, heading: str) -> None:
        shift, end = log_file.shift_of(file.fileno()), os.fstat(file.fileno()).st_size
        offset, earlier_shift = self._offsets.get(path, (0, 0))
        if self.lines is not None:
            offset = start_of_last(file, end, self.lines)
        elif shift > earlier_shift and offset > log_file.START:  # the log has been cut since
            moved = offset - (shift - earlier_shift)
            offset = moved if moved >= log_file.START + log_file.NOTE_SIZE else log_file.START
        elif offset > end and (shift or end == log_file.START):  # it is being cut
            return
        elif offset > end:  # after a requeue, Slurm writes the output anew
            offset = 0
        file.seek(offset)
        while offset < end and (chunk := file.read(min(CHUNK, end - offset))):
            if log_file.shift_of(file.fileno()) != shift:
                break
            offset += len(chunk)
            if self.headings and path != self._last:
                gap = "\n" if self._last else ""
                self.write(os.fsencode(f"{gap}==> {heading} <==\n"))
            self._last = path
            self.write(chunk)
        self._offsets[path] = offset, shift


def follow(ref: JobRef, reader: Reader, wanted: Callable[[Log], bool], timeout: float | None = None) -> JobStatus:
    """Pass the logs on until the job has ended for good."""

    def catch_up(statuses: Sequence[JobStatus]) -> bool:
        return reader.catch_up(filter(wanted, of(ref, statuses[0])))

    return watch.wait([ref], timeout, catch_up)[0]


def start_of_last(file: BinaryIO, size: int, lines: int) -> int:
    """Where a file's last lines begin. It is read backwards, and only so far."""
    end = size if not lines else size - 1  # the file's last byte may end a line, but starts none
    while lines and end > 0:
        start = max(0, end - CHUNK // 16)
        file.seek(start)
        block = file.read(end - start + 1)  # one more, to tell CR from CRLF
        starts = [start + found.end() for found in LINE_END.finditer(block) if start + found.start() < end]
        if len(starts) >= lines:
            return starts[-lines]
        lines, end = lines - len(starts), start
    return max(0, end)
