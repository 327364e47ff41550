"""Asks git about the repository that holds the user's code. No call changes it."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import programs, user_files
from curator_cluster.errors import BadInput
from curator_cluster.provenance import search
from curator_cluster.user_files import Patterns

TIMEOUT = 5  # seconds for each call
MODE_OF_A_SUBMODULE = "160000"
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
    is_trusted: bool = False  # though another user may own it


def top_of(folder: str) -> str | None:
    """A repository of a whole home holds its settings, and says nothing of a project inside."""
    top = next((str(one) for one in (Path(folder), *Path(folder).parents) if os.path.lexists(one / ".git")), None)
    return None if top and top != folder and search.holds_many_projects(top) else top


def inspect(top: str, roots: Sequence[str], found: Collection[str]) -> Checkout:
    """Of the files in `found`, one counts as ignored only if the root around it is not ignored as a whole."""
    checkout = Checkout(top)
    with contextlib.suppress(OSError):  # whoever owns the code that is about to run may as well own its repository
        checkout.is_trusted = all(os.stat(root).st_uid == os.stat(f"{top}/.git").st_uid for root in roots)
    try:
        listed = [line.split("\t", 1) for line in _names(_call(checkout, "ls-files", "-z", "--stage"))]
        submodules = [f"{top}/{name}" for mode, name in listed if mode.startswith(MODE_OF_A_SUBMODULE)]
        checkout.tracked = {f"{top}/{name}" for _, name in listed}
        checkout.tracked |= {path for path in found if search.is_inside(path, submodules)}
        if untracked := [path for path in found if path not in checkout.tracked]:
            asked = [*(root for root in roots if root != top and not search.is_inside(root, submodules)), *untracked]
            answer = _call(checkout, "check-ignore", "-z", "--stdin", given=b"\0".join(map(os.fsencode, asked)))
            wanted = set(_names(answer)).intersection(roots)
            checkout.ignored = {path for path in _names(answer) if not search.is_inside(path, wanted)}
        checkout.commit = _call(checkout, "rev-parse", "--verify", "--quiet", "HEAD").decode().strip() or None
        status = _call(checkout, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
        checkout.edited = [f"{top}/{line[3:]}" for line in _names(status)]
    except NoAnswer as trouble:
        checkout.trouble = str(trouble)
    return checkout


def ignored_by_files(root: str, found: Iterable[str]) -> set[str]:
    """Where there is no git or no repository, the .gitignore files below `root` decide."""

    @functools.cache
    def patterns(folder: Path) -> list[Patterns]:
        above = patterns(folder.parent) if folder != Path(root) else []
        with contextlib.suppress(ImportError, BadInput):  # a node that lacks pathspec has the submitter's answer
            return [*above, *user_files.read_patterns(folder / ".gitignore")]
        return above

    inside = (Path(path) for path in found if path != root and search.is_inside(path, [root]))
    return {str(path) for path in inside if user_files.is_ignored(patterns(path.parent), path)}


def patch(checkout: Checkout, paths: Sequence[str]) -> bytes:
    """Raises `NoAnswer`."""
    return _call(checkout, "--literal-pathspecs", "diff-index", "--patch", "HEAD", "--", *paths)


def _names(listed: bytes) -> list[str]:
    return [name for name in os.fsdecode(listed).split("\0") if name]


def _call(checkout: Checkout, *words: str, given: bytes = b"") -> bytes:
    environ = {name: value for name, value in os.environ.items() if name not in OF_ANOTHER_REPOSITORY}
    top, trust = checkout.top, ["-c", f"safe.directory={checkout.top}"] * checkout.is_trusted
    argv = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", *trust, *words]
    try:
        done = programs.run(argv, TIMEOUT, given, stdin=subprocess.PIPE, cwd=top, env=environ)
    except OSError as error:
        raise NoAnswer(f"git could not be started ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"git gave no answer in {TIMEOUT} s") from None
    if done.returncode not in (0, 1):  # 1 is how two of these commands say "none"
        raise NoAnswer("git: " + done.stderr.decode(errors="replace").partition("\n")[0])
    return bytes(done.stdout)
