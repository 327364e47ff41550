"""Matches the names along a path against a pattern such as `raw/**/*.jsonl`, one name at a time."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence

HIDDEN = (".", "_")  # what readers of a data set skip
ANY_DEPTH = "**"
WILDCARD = re.compile(r"[*?[]")

Positions = frozenset[int]  # the parts of the pattern that the next name may match


class Pattern:
    def __init__(self, parts: Sequence[str], *, only_folders: bool = False) -> None:
        self.parts = [*parts, "*"] if parts[-1] == ANY_DEPTH else list(parts)
        # `**/*` means every file. Any other pattern names the folders that it matches, too.
        self.takes_folders = self.parts[-2:] != [ANY_DEPTH, "*"]
        self.takes_files = not (only_folders and self.takes_folders)
        self._matchers = [re.compile(fnmatch.translate(part)).match for part in self.parts]
        self.start = self._from(0)

    def _from(self, position: int) -> Positions:
        """`**` may also stand for no name at all."""
        is_optional = self.parts[position : position + 1] == [ANY_DEPTH]
        return frozenset([position, *(self._from(position + 1) if is_optional else ())])

    def after(self, positions: Positions, name: str, *, with_hidden: bool = False) -> Positions:
        """A hidden name matches only a part that is spelled as hidden."""
        is_hidden = name.startswith(HIDDEN) and not with_hidden
        following: Positions = frozenset()
        for position in positions:
            if position == len(self.parts) or (is_hidden and not self.parts[position].startswith(HIDDEN)):
                continue
            if self.parts[position] == ANY_DEPTH:
                following |= self._from(position)
            elif self._matchers[position](name):
                following |= self._from(position + 1)
        return following

    def takes(self, positions: Positions, *, is_folder: bool) -> bool:
        """Whether the name that has led to these positions is an input."""
        return len(self.parts) in positions and (self.takes_folders if is_folder else self.takes_files)

    def goes_on(self, positions: Positions) -> bool:
        """Whether there may be inputs inside the folder that has led to these positions."""
        return bool(positions) and min(positions) < len(self.parts)

    def is_at_any_depth(self, positions: Positions) -> bool:
        return any(part == ANY_DEPTH for index, part in enumerate(self.parts) if index in positions)

    def covers(self, relative: str) -> bool:
        """Whether a file of this path would be an input, or a part of one."""
        positions = self.start
        *folders, file = relative.split("/")
        for name in folders:
            positions = self.after(positions, name)
            if self.takes(positions, is_folder=True):
                return True
        return len(self.parts) in self.after(positions, file)
