"""Compares today's recipe with earlier ones, and names what has changed. It reads no file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from curator_cluster import text
from curator_cluster.records import StringEnum
from curator_cluster.shards.record import Part, Recipe, Run

MAX_CHANGES = 3  # that one line names
PYTHON = "Python"  # the part that holds its version


class Reason(StringEnum):
    """Why a shard is to do."""

    NEW = "the input is new"
    INPUT = "the input has changed"
    OUTPUT = "the output is missing, or not of its recorded size"
    UNFINISHED = "an earlier run has not finished it"
    FAILED = "it has failed before"
    RENAMED = "the output has another name"
    VERSION = "the version has changed"
    SIDES = "the side folders have changed"
    FUNCTION = "the function has changed"


OF_THE_RECIPE = (Reason.VERSION, Reason.SIDES, Reason.FUNCTION)  # `Comparison.change` puts these in words


class Comparison:
    def __init__(self, today: Recipe, earlier: Mapping[str, Recipe], runs: Iterable[Run], accept: bool | str) -> None:
        self.today, self.earlier = today, earlier
        same = {key for key, recipe in earlier.items() if accept is True or today.has_same_function(recipe)}
        codes = re.findall(r"\w+", accept.lower()) if isinstance(accept, str) else []
        self.accepted = sorted(key for key, recipe in earlier.items() if codes and recipe.accept_code(today) in codes)
        same.update(self.accepted)
        # An accepted change stays accepted, also across the next one.
        accepting = [run for run in runs if run.accepted]
        while more := {key for run in accepting if run.recipe in same for key in run.accepted} - same:
            same |= more
        self.accepted = [key for key in self.accepted if not any(self._has_accepted(run, key) for run in accepting)]
        self._reasons = {key: self._reason(recipe, is_same=key in same) for key, recipe in earlier.items()}

    def _has_accepted(self, run: Run, key: str) -> bool:
        return key in run.accepted and self.today.has_same_function(self.earlier.get(run.recipe, Recipe()))

    def _reason(self, recipe: Recipe, *, is_same: bool) -> Reason | None:
        if recipe.version != self.today.version:
            return Reason.VERSION
        if recipe.sides != self.today.sides:
            return Reason.SIDES
        return None if is_same else Reason.FUNCTION

    def reason(self, recipe: str) -> Reason | None:
        """None if the outputs of that recipe are current."""
        return self._reasons.get(recipe, Reason.UNFINISHED)

    def accept_code(self, recipes: Iterable[str]) -> str:
        return "-".join(sorted({self.earlier[key].accept_code(self.today) for key in recipes}))

    def change(self, key: str) -> str:
        """From that recipe to today's, in words."""
        old, new, reason = self.earlier[key], self.today, self.reason(key)
        if reason is Reason.VERSION:
            return text.short(f"`version` was {old.version}, is {new.version}", 200)
        if reason is Reason.SIDES:
            return text.short(f"`side` was {old.sides or None}, is {new.sides or None}", 200)
        keys = [key for key, part in new.parts.items() if key in old.parts and not part.matches(old.parts[key])]
        if PYTHON in keys:  # then all bytecode differs
            keys = [key for key in keys if new.parts[key].shown]
        changes = [_changed(old.parts[key], new.parts[key]) for key in keys]
        if not changes:
            changes += [_added(part) for key, part in new.parts.items() if key not in old.parts]
            changes += [f"`{part.label}` is gone" for key, part in old.parts.items() if key not in new.parts]
        return text.some(dict.fromkeys(changes), MAX_CHANGES)


def _changed(old: Part, new: Part) -> str:
    if old.shown and new.shown and old.shown != new.shown:
        return f"`{new.label}` was {old.shown}, is {new.shown}"
    return f"`{new.label}` has changed"


def _added(part: Part) -> str:
    return f"`{part.label}` is new" + (f", and is {part.shown}" if part.shown else "")
