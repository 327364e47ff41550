"""Reads the text files that users write, in any encoding that their editors use; and the patterns in an ignore file."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from curator_cluster import text
from curator_cluster.errors import BadInput

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

LARGEST_FILE = 2**18


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > LARGEST_FILE:
        raise BadInput(f"{path} is over the limit of {text.size(LARGEST_FILE)}: move long scripts into files.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


@dataclass(frozen=True)
class Patterns:
    """The patterns of one ignore file, which hold for its folder."""

    folder: Path
    patterns: GitIgnoreSpec


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def is_ignored(files: Sequence[Patterns], path: Path) -> bool | None:
    """True if the last pattern that matches ignores it, False if that keeps it, and None if none matches."""
    ending = "/" if files and is_folder(path) else ""
    for file in reversed(files):
        name = path.relative_to(file.folder).as_posix() + ending
        if (verdict := file.patterns.check_file(name).include) is not None:
            return verdict
    return None


def read_patterns(file: Path) -> list[Patterns]:
    if not file.is_file():
        return []
    from pathspec import GitIgnoreSpec  # late: a node that submits a job need not have it

    try:
        return [Patterns(file.parent, GitIgnoreSpec.from_lines(map(str.strip, read_text(file).split("\n"))))]
    except ValueError as error:
        raise BadInput(f"{file}: {error}. Write patterns as git takes them, with / between folders.") from None
