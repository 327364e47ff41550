"""What happens in a job without ending it. All is counted, but a flood is not printed."""

from __future__ import annotations

from collections import Counter

from curator_cluster.coordinator.rules.actions import Action, Record, Say
from curator_cluster.protocol.messages import Note
from curator_cluster.protocol.reports import NoteKind

MAX_PRINTED = 200
ALWAYS_PRINTED = (NoteKind.NODE_LOST, NoteKind.INFO, NoteKind.TASK_ERROR)  # there are only so many


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[NoteKind] = Counter()
        self._topics: set[str] = set()

    def add(self, note: Note) -> list[Action]:
        if note.topic in self._topics:
            return []
        if note.topic:
            self._topics.add(note.topic)
        self.counts[note.kind] += 1
        total = self.counts.total()
        actions: list[Action] = [Record(note.text)]
        if total <= MAX_PRINTED or note.topic or note.kind in ALWAYS_PRINTED:
            actions.append(Say(note.text))
        if total == MAX_PRINTED:
            actions.append(Say("further restarts of workers are not printed; `curator-cluster status` counts them"))
        return actions
