"""Failed tasks, grouped by their function and error. All are counted, and the first ones are kept."""

from __future__ import annotations

from collections.abc import Callable

from curator_cluster.protocol.work import ErrorGroup, Failure, Fate, TaskInfo

MAX_GROUPS = 20
MAX_EXAMPLES = 100  # in all, beyond the few that each group may have
FEW_EXAMPLES = 3
OTHERS = "(others)"


class ErrorGroups:
    def __init__(self) -> None:
        self.on_new_group: Callable[[], None] = lambda: None
        self._groups: dict[tuple[str, str, str], ErrorGroup] = {}

    def all(self) -> list[ErrorGroup]:
        return list(self._groups.values())

    def add(self, like: ErrorGroup, failure: Failure) -> None:
        if like.fate is Fate.GIVEN_UP and self._find(Fate.KILLED_WORKER, failure.task.key):
            return  # we know better why
        name = like.name
        if name not in self._groups and len(self._groups) >= MAX_GROUPS:
            self._fold_oldest()
        if name not in self._groups:
            self.on_new_group()
        group = self._groups[name] = self._groups.pop(name, like)
        if earlier := next((one for one in group.examples if one.task.key == failure.task.key), None):
            earlier.task, earlier.message, earlier.times = failure.task, failure.message, earlier.times + 1
            group.examples.sort(key=lambda one: -one.times)  # of a worker's threads, the guilty one is there each time
            return
        group.count += 1
        if len(group.examples) < FEW_EXAMPLES or sum(len(one.examples) for one in self.all()) < MAX_EXAMPLES:
            group.examples.append(failure)

    def recall(self, key: str) -> TaskInfo | None:
        """A task that is now known to have run when its worker died. That takes it out of the KilledWorker group."""
        if not (found := self._find(Fate.GIVEN_UP, key) or self._find(Fate.KILLED_WORKER, key)):
            return None
        group, failure = found
        if group.fate is Fate.GIVEN_UP:
            group.examples.remove(failure)
            group.count -= 1
            self._groups = {name: one for name, one in self._groups.items() if one.count}
        return failure.task

    def _find(self, fate: Fate, key: str) -> tuple[ErrorGroup, Failure] | None:
        groups = [group for group in self._groups.values() if group.fate is fate]
        return next(((group, one) for group in groups for one in group.examples if one.task.key == key), None)

    def _fold_oldest(self) -> None:
        """The newest errors are the likeliest to end the job, so they are the ones to keep."""
        others = self._groups.pop((OTHERS, "", ""), ErrorGroup(OTHERS))
        others.count += self._groups.pop(next(iter(self._groups))).count
        self._groups = {(OTHERS, "", ""): others, **self._groups}
