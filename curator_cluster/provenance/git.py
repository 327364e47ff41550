"""Asks git about the repository that holds the user's code. No call changes it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster.provenance import search

TIMEOUT = 5  # seconds for each call
OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # as in a git hook


class NoAnswer(Exception):
    """There is no git here, or it is slow, or it does not trust the repository's owner."""


@dataclass
class Checkout:
    """All its paths are absolute."""

    top: str
    commit: str | None = None
    tracked: set[str] = field(default_factory=set)
    edited: list[str] = field(default_factory=list)
    ignored: set[str] = field(default_factory=set)
    trouble: str = ""


def top_of(folder: str) -> str | None:
    """A repository of a whole home holds its settings, and says nothing of a project inside."""
    top = next((str(one) for one in (Path(folder), *Path(folder).parents) if os.path.lexists(one / ".git")), None)
    return None if top and top != folder and search.holds_many_projects(top) else top


def inspect(top: str, roots: Sequence[str], found: Collection[str]) -> Checkout:
    """Of the files in `found`, one counts as ignored only if the root around it is not ignored as a whole."""
    checkout = Checkout(top)
    try:
        checkout.tracked = {f"{top}/{name}" for name in _names(_call(top, "ls-files", "-z"))}
        if untracked := [path for path in found if path not in checkout.tracked]:
            asked = b"\0".join(map(os.fsencode, [*(root for root in roots if root != top), *untracked]))
            ignored = set(_names(_call(top, "check-ignore", "-z", "--stdin", given=asked)))
            wanted = ignored.intersection(roots)
            checkout.ignored = {path for path in ignored if not search.is_inside(path, wanted)}
        checkout.commit = _call(top, "rev-parse", "--verify", "--quiet", "HEAD").decode().strip() or None
        status = _call(top, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
        checkout.edited = [f"{top}/{line[3:]}" for line in _names(status)]
    except NoAnswer as trouble:
        checkout.trouble = str(trouble)
    return checkout


def patch(top: str, paths: Sequence[str]) -> bytes:
    """Raises `NoAnswer`."""
    return _call(top, "--literal-pathspecs", "diff-index", "--patch", "HEAD", "--", *paths)


def _names(listed: bytes) -> list[str]:
    return [name for name in os.fsdecode(listed).split("\0") if name]


def _call(top: str, *words: str, given: bytes = b"") -> bytes:
    environ = {name: value for name, value in os.environ.items() if name not in OF_ANOTHER_REPOSITORY}
    argv = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", *words]
    try:
        done = subprocess.run(argv, cwd=top, env=environ, input=given, capture_output=True, timeout=TIMEOUT)
    except OSError as error:
        raise NoAnswer(f"git could not be started ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"git gave no answer in {TIMEOUT} s") from None
    if done.returncode not in (0, 1):  # 1 is how two of these commands say "none"
        raise NoAnswer("git: " + done.stderr.decode(errors="replace").partition("\n")[0])
    return done.stdout
