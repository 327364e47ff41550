"""Chooses the files to copy to the nodes: all but what `.skyignore` names, or else what git ignores."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from curator_cluster.errors import BadInput
from curator_cluster.jobfile import document
from curator_cluster.provenance import history

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

NOT_SHIPPED = {".git", ".venv", "__pycache__", "curator-jobs", history.SHIPPED}
SKYIGNORE, GITIGNORE = ".skyignore", ".gitignore"
GIT_TIMEOUT = 120  # seconds


@dataclass(frozen=True)
class Entry:
    path: Path
    is_ignored: bool = False  # then it stays behind, with all that is below it


@dataclass(frozen=True)
class Patterns:
    """The patterns of one ignore file, which hold for its folder."""

    folder: Path
    patterns: GitIgnoreSpec


def walk(source: Path, job_directory: Path, *, is_workdir: bool) -> Iterator[Entry]:
    """`source` and what is below it, folders first. Links are not followed.

    A repository around the source counts only for a workdir. A mount is often the very data that it ignores.
    """
    follows_git = not (source / SKYIGNORE).is_file()

    def below(folder: Path, sky: list[Patterns], git: list[Patterns], by_git: set[Path] | None) -> Iterator[Entry]:
        """`by_git` is git's own answer. Where there is none, the patterns in `git` decide."""
        sky = [*sky, *_read(folder / SKYIGNORE)]
        if follows_git and ((folder / ".git").exists() or (folder == source and is_workdir)):
            by_git, git = _ask_git(folder), []
            if by_git is None or folder in by_git:
                by_git, git = None, _patterns_above(folder)
        if follows_git and by_git is None:
            git = [*git, *_read(folder / GITIGNORE)]
        for path in sorted(folder.iterdir()):
            if path.name in NOT_SHIPPED or path == job_directory:
                continue
            is_ignored = _names(sky, path)
            if is_ignored is None:
                is_ignored = bool(_names(git, path)) if by_git is None else path in by_git
            if is_ignored or not (path / "pyvenv.cfg").exists():
                yield Entry(path, is_ignored)
                if _is_folder(path) and not is_ignored:
                    yield from below(path, sky, git, by_git)

    yield Entry(source)
    if _is_folder(source):
        yield from below(source, [], [], None)


def _ask_git(folder: Path) -> set[Path] | None:
    """What git ignores there. None if there is no git or no repository, or git does not trust its owner."""
    if not shutil.which("git"):
        return None
    argv = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        done = subprocess.run(argv, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=GIT_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise BadInput(f"git did not list what it ignores in {folder} in time: put a {SKYIGNORE} there.") from None
    return None if done.returncode else {folder / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}


def _patterns_above(folder: Path) -> list[Patterns]:
    """The patterns of the enclosing repository, less any that ignores the whole folder, which the user asked for."""
    root = next((one for one in (folder, *folder.parents) if (one / ".git").exists()), folder)
    found = []
    for parent in (parent for parent in reversed(folder.parents) if parent.is_relative_to(root)):
        name = f"{folder.relative_to(parent).as_posix()}/"
        for file in _read(parent / GITIGNORE):
            kept = [pattern for pattern in file.patterns.patterns if pattern.match_file(name) is None]
            found.append(Patterns(parent, type(file.patterns)(kept)))
    return found


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _names(files: Sequence[Patterns], path: Path) -> bool | None:
    """True if the last pattern that matches ignores it, False if that keeps it, and None if none matches."""
    ending = "/" if files and _is_folder(path) else ""
    for file in reversed(files):
        name = path.relative_to(file.folder).as_posix() + ending
        if (is_ignored := file.patterns.check_file(name).include) is not None:
            return is_ignored
    return None


def _read(file: Path) -> list[Patterns]:
    if not file.is_file():
        return []
    from pathspec import GitIgnoreSpec  # late: a node that submits a job need not have it

    try:
        return [Patterns(file.parent, GitIgnoreSpec.from_lines(map(str.strip, document.read_text(file).split("\n"))))]
    except ValueError as error:
        raise BadInput(f"{file}: {error}. Write patterns as git takes them, with / between folders.") from None
