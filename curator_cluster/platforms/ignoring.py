"""Which of the user's files are copied to the nodes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from curator_cluster.errors import BadInput
from curator_cluster.jobfile import document

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

NOT_SHIPPED = {".git", ".venv", "__pycache__", "curator-jobs"}
SKYIGNORE, GITIGNORE = ".skyignore", ".gitignore"


@dataclass(frozen=True)
class Entry:
    path: Path
    git_ignores: Path | None  # it, or the folder above it that .gitignore names


@dataclass(frozen=True)
class Patterns:
    """Those of one file, which hold for its folder."""

    folder: Path
    patterns: GitIgnoreSpec


def walk(source: Path, job_directory: Path) -> Iterator[Entry]:
    """`source` and all below it that is shipped, folders first. Links are not followed."""

    def below(entry: Entry, sky: Sequence[Patterns], git: Sequence[Patterns]) -> Iterator[Entry]:
        yield entry
        if not entry.path.is_dir() or entry.path.is_symlink():
            return
        sky, git = [*sky, *_read(entry.path / SKYIGNORE)], [*git, *_read_if_possible(entry.path / GITIGNORE)]
        for path in sorted(entry.path.iterdir()):
            left_out = _names(sky, path)
            if left_out or path.name in NOT_SHIPPED or path == job_directory or (path / "pyvenv.cfg").exists():
                continue
            is_wanted = left_out is False  # by a pattern that starts with !
            named = None if is_wanted else entry.git_ignores or (path if _names(git, path) else None)
            yield from below(Entry(path, named), sky, [] if is_wanted else git)

    root = next((folder for folder in (source, *source.parents) if (folder / ".git").exists()), source)
    above = itertools.takewhile(lambda folder: folder.is_relative_to(root), source.parents)
    git = [one for folder in reversed(list(above)) for one in _read_if_possible(folder / GITIGNORE)]
    yield from below(Entry(source, None), [], [] if source.is_dir() and _names(git, source) else git)


def _names(files: Sequence[Patterns], path: Path) -> bool | None:
    """True if the last pattern that matches ignores it, False if that keeps it, and None if none matches."""
    ending = "/" if files and path.is_dir() and not path.is_symlink() else ""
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
        raise BadInput(f"{file}: {error}. Write patterns as in .gitignore, with / between folders.") from None


def _read_if_possible(file: Path) -> list[Patterns]:
    """For a file that serves only a warning."""
    with contextlib.suppress(BadInput, ImportError):
        return _read(file)
    return []
