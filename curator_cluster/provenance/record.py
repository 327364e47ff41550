"""JOB_DIR/record/: what a job ran, for anyone who may read the job. See docs/record.md."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import files, records, text
from curator_cluster.files import Json
from curator_cluster.provenance import git, search
from curator_cluster.provenance.code import Code, Limit, digest_of, read, why_private
from curator_cluster.provenance.redaction import Redactor

FOLDER = "record"
OUTSIDE = "_outside_workdir"  # in an archive: the folder for files with an absolute name
LIMIT = Limit(1000, 4 * 2**20)  # of an archive
MAX_LISTED = 200  # names in each list of an entry
LARGEST_TEXT_IN_PATCH = 2**16
LARGEST_PATCH = 2**20


@dataclass
class Repository:
    path: str
    commit: str | None = None
    uncommitted: list[str] = field(default_factory=list)  # the files that are edited, and the code that is new
    patch: str | None = None  # the file with the edits
    trouble: str | None = field(default=None, metadata=records.OMIT_NONE)  # why the commit or the patch is missing


@dataclass
class RecordedCode:
    archive: str
    workdir: str = ""
    roots: list[str] = field(default_factory=list)
    repositories: list[Repository] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # files and folders, each with the reason
    withheld: list[str] = field(default_factory=list)  # of those, the files that are private
    is_whole: bool = True  # no program that the job may run was over the limit

    @property
    def commit(self) -> str | None:
        return self.repositories[0].commit if self.repositories else None


@dataclass
class SubmitEntry:
    format: int = 1
    submitted: float = 0
    user: str = ""
    file: str = ""
    platforms: list[str] = field(default_factory=list)
    from_stage: str | None = None
    to_stage: str | None = None
    again_of: str | None = None  # the directory of the job that this one repeats
    variables: dict[str, str] = field(default_factory=dict)  # our settings that came from the submitter's shell
    settings: dict[str, str] = field(default_factory=dict)  # job.yaml, by the keys of --set
    code: RecordedCode | None = None
    code_of_stage: dict[str, RecordedCode] = field(default_factory=dict)  # by its number, where that is other code
    sent_code: RecordedCode | None = None  # if it was copied to the nodes only later, as with --after

    def keep_code(self, stage_number: int, recorded: RecordedCode) -> None:
        self.code = self.code or recorded
        if recorded != self.code:
            self.code_of_stage[str(stage_number)] = recorded


@dataclass
class StageEntry:
    """One run of a stage. A job with no stages is one stage with no name."""

    format: int = 1
    stage: str = ""
    number: int = 1  # its place in the job file
    job_id: str = ""
    attempt: str = ""
    version: int = 1  # counts on if a later script of the stage has met other code
    started: float = 0
    command: str = ""
    commit: str | None = None
    code: RecordedCode | None = None
    differs: list[str] = field(default_factory=list)  # from what was submitted
    python: str = ""  # the prefix of the environment that has the packages
    python_version: str | None = None
    packages: list[str] = field(default_factory=list)
    job_file: Json | None = field(default=None, metadata=records.OMIT_NONE)  # of a job that was not started by `submit`

    @property
    def file_name(self) -> str:
        parts = [f"{self.number:02}", self.stage or "run", self.attempt, *[str(self.version)] * (self.version > 1)]
        return "stage-" + re.sub(r"[^\w.-]+", "_", "-".join(parts), flags=re.ASCII) + ".json"


@dataclass(frozen=True)
class Record:
    folder: Path

    @classmethod
    def of(cls, job_dir: Path) -> Record:
        return cls(job_dir / FOLDER)

    @property
    def job_file(self) -> Path:
        return self.folder / "job.yaml"

    def write(self, name: str, content: bytes | Iterable[bytes]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        files.publish(self.folder / name, content)

    def add(self, entry: SubmitEntry | StageEntry) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = entry.file_name if isinstance(entry, StageEntry) else "submit.json"
        files.publish_json(self.folder / name, records.to_json(entry))

    def submit_entry(self) -> SubmitEntry | None:
        content = files.read_json(self.folder / "submit.json")
        return records.from_json(SubmitEntry, content) if content else None

    def stage_entries(self) -> list[StageEntry]:
        """Oldest first."""
        found = (files.read_json(self.folder / name) for name in files.names_in(self.folder) if name[:6] == "stage-")
        return sorted((records.from_json(StageEntry, one) for one in found if one), key=lambda entry: entry.started)

    def describe_code(self, code: Code, redactor: Redactor) -> RecordedCode:
        """Writes the patches. `add_archive` must follow, and takes longer."""
        over = sorted(code.files.keys() - code.private.keys() - set(_archived_names(code)))
        return RecordedCode(
            f"code-{secrets.token_hex(4)}.tar",
            code.workdir,
            code.roots,
            [self._repository(checkout, code, redactor) for checkout in code.checkouts],
            _abridged(code.private | code.left_out | dict.fromkeys(over, f"over the limit of {LIMIT}")),
            list(code.private)[:MAX_LISTED],
            is_whole=not (over or code.over_limit),
        )

    def add_archive(self, recorded: RecordedCode, code: Code, redactor: Redactor) -> None:
        """Stages with the same code share one."""
        if recorded.archive not in files.names_in(self.folder):
            masked = ((name, redactor.of_file(name, code.files[name])) for name in sorted(_archived_names(code)))
            self.write(recorded.archive, _archived(masked))

    def digest_of_code(self, recorded: RecordedCode) -> str:
        """Equal for equal code, in any job. Empty if the archive cannot be read."""
        content = read(str(self.folder / os.path.basename(recorded.archive)))
        return digest_of(content)[:8] if content else ""

    def read_code(self, recorded: RecordedCode) -> dict[str, bytes]:
        """Raises OSError or `tarfile.TarError`."""
        with tarfile.open(self.folder / os.path.basename(recorded.archive), "r:") as archive:
            opened = ((member.name, archive.extractfile(member)) for member in archive if member.isfile())
            return {name.removeprefix(OUTSIDE): file.read() for name, file in opened if file}

    def copy_code(self, recorded: RecordedCode, source: Record) -> None:
        for name in filter(None, [recorded.archive, *(repository.patch for repository in recorded.repositories)]):
            if (name := os.path.basename(name)) not in files.names_in(self.folder):
                self.write(name, (source.folder / name).read_bytes())

    def _repository(self, checkout: git.Checkout, code: Code, redactor: Redactor) -> Repository:
        inside = (path for path in map(code.path_of, code.files) if search.is_inside(path, [checkout.top]))
        new = [] if checkout.trouble else sorted({*inside} - checkout.tracked - checkout.ignored)
        names = [os.path.relpath(path, checkout.top) for path in [*checkout.edited, *new][:MAX_LISTED]]
        repository = Repository(checkout.top, checkout.commit, names, trouble=checkout.trouble or None)
        if checkout.commit and (shown := [path for path in checkout.edited if _fits_a_patch(path, code)]):
            try:
                edits = git.patch(checkout, shown[: LIMIT.files])
            except git.NoAnswer as trouble:
                repository.trouble = str(trouble)
                return repository
            # A file's digest would let others test their guesses of a password in it.
            pieces = re.split(rb"(?m)^(?=diff --git )", re.sub(rb"(?m)^index \w+\.\.\w+.*\n", b"", edits))
            masked = b"".join(redactor.of_file(os.fsdecode(one.partition(b"\n")[0]), one) for one in pieces)
            if len(masked) > LARGEST_PATCH:
                repository.trouble = f"the edits are over {text.size(LARGEST_PATCH)}"
            else:
                repository.patch = f"edits-{digest_of(masked)[:8]}.patch"
                self.write(repository.patch, masked)
        return repository


def _archived_names(code: Code) -> list[str]:
    names: list[str] = []
    room = LIMIT.size
    for name, content in code.files.items():
        if name not in code.private and len(content) <= room and len(names) < LIMIT.files:
            names.append(name)
            room -= len(content)
    return names


def _fits_a_patch(path: str, code: Code) -> bool:
    """Code, and short lists such as one of stop words. Data and whatever may be private are only named."""
    name = code.name_of(path)
    if name in code.files:
        return name not in code.private
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        is_short = status.st_size <= LARGEST_TEXT_IN_PATCH
        return path.endswith(".txt") and is_short and not why_private(path, status.st_mode)
    return path.endswith(search.PROGRAMS) and not why_private(path, 0o644)


def _archived(contents: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    """A tar file, piece by piece. It is not compressed, so that grep finds a line in it, and it holds no times."""
    for name, content in contents:
        member = tarfile.TarInfo(OUTSIDE * name.startswith("/") + name)
        member.size, member.mode = len(content), 0o755 if content.startswith(b"#!") else 0o644
        yield from (member.tobuf(), content, bytes(-len(content) % tarfile.BLOCKSIZE))
    yield bytes(tarfile.RECORDSIZE)


def _abridged(left_out: Mapping[str, str]) -> dict[str, str]:
    rest = Counter(list(left_out.values())[MAX_LISTED:])
    listed = dict(list(left_out.items())[:MAX_LISTED])
    return listed | {f"and {count:,} more ({number})": why for number, (why, count) in enumerate(rest.items(), 1)}
