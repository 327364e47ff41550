"""The actions that the rules ask for. A rule adds them as it changes its state, so none can be dropped."""

from __future__ import annotations

from collections import Counter

from curator_cluster.coordinator.rules.actions import Action, Record, Say, Send
from curator_cluster.protocol.messages import Note, Order
from curator_cluster.protocol.reports import NoteKind

MAX_PRINTED = 200
ALWAYS_PRINTED = (NoteKind.NODE_LOST, NoteKind.INFO, NoteKind.TASK_ERROR)  # there are only so many


class Outbox:
    def __init__(self) -> None:
        self.note_counts: Counter[NoteKind] = Counter()
        self._topics: set[str] = set()
        self._actions: list[Action] = []

    def take(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def add(self, *actions: Action) -> None:
        self._actions += actions

    def send(self, node: int, order: Order) -> None:
        self._actions.append(Send(node, order))

    def info(self, text: str, topic: str = "") -> None:
        self.note(Note(NoteKind.INFO, text, topic))

    def note(self, *notes: Note) -> None:
        """What happens in a job without ending it. All is counted, but a flood is not printed."""
        for note in notes:
            if note.topic in self._topics:
                continue
            if note.topic:
                self._topics.add(note.topic)
            self.note_counts[note.kind] += 1
            total = self.note_counts.total()
            self.add(Record(note.text))
            if total <= MAX_PRINTED or note.topic or note.kind in ALWAYS_PRINTED:
                self.add(Say(note.text))
            if total == MAX_PRINTED:
                self.add(Say("further restarts of workers are not printed; `curator-cluster status` counts them"))
