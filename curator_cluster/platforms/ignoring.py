"""Chooses the files to copy to the nodes: all but what `.skyignore` names, or else what git ignores."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import user_files
from curator_cluster.errors import BadInput
from curator_cluster.provenance import history
from curator_cluster.user_files import Patterns

NOT_SHIPPED = {".git", ".venv", "__pycache__", "curator-jobs", history.SHIPPED}
SKYIGNORE, GITIGNORE = ".skyignore", ".gitignore"
GIT_TIMEOUT = 120  # seconds


@dataclass(frozen=True)
class Entry:
    path: Path
    is_ignored: bool = False  # then it stays behind, with all that is below it


def walk(source: Path, job_directory: Path, *, is_workdir: bool) -> Iterator[Entry]:
    """`source` and what is below it, folders first. Links are not followed.

    A repository around the source counts only for a workdir. A mount is often the very data that it ignores.
    """
    follows_git = not (source / SKYIGNORE).is_file()

    def below(folder: Path, sky: list[Patterns], git: list[Patterns], by_git: set[Path] | None) -> Iterator[Entry]:
        """`by_git` is git's own answer. Where there is none, the patterns in `git` decide."""
        sky = [*sky, *user_files.read_patterns(folder / SKYIGNORE)]
        if follows_git and ((folder / ".git").exists() or (folder == source and is_workdir)):
            by_git, git = _ask_git(folder), []
            if by_git is None or folder in by_git:
                by_git, git = None, _patterns_above(folder)
        if follows_git and by_git is None:
            git = [*git, *user_files.read_patterns(folder / GITIGNORE)]
        for path in sorted(folder.iterdir()):
            if path.name in NOT_SHIPPED or path == job_directory:
                continue
            is_ignored = user_files.is_ignored(sky, path)
            if is_ignored is None:
                is_ignored = bool(user_files.is_ignored(git, path)) if by_git is None else path in by_git
            if is_ignored or not (path / "pyvenv.cfg").exists():
                yield Entry(path, is_ignored)
                if user_files.is_folder(path) and not is_ignored:
                    yield from below(path, sky, git, by_git)

    yield Entry(source)
    if user_files.is_folder(source):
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
        for file in user_files.read_patterns(parent / GITIGNORE):
            kept = [pattern for pattern in file.patterns.patterns if pattern.match_file(name) is None]
            found.append(Patterns(parent, type(file.patterns)(kept)))
    return found
