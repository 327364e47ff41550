"""The nodes that the job has asked Slurm for, one Slurm job each, until they come."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import CancelJoiner, ListQueue, QueueNode
from curator_cluster.coordinator.rules.events import NodeQueued, QueueListed
from curator_cluster.protocol.messages import Note
from curator_cluster.protocol.reports import NoteKind

BACK_OFF = (15, 60, 300, 900)  # seconds, after each failure in a row
LIST_EVERY = 30  # the whole site shares one controller
CANCEL_AFTER = 15  # in which a joiner that has failed may end by itself

Result = QueueNode | ListQueue | CancelJoiner | Note


class NodeRequests:
    def __init__(self, start_timeout: float) -> None:
        self.start_timeout = start_timeout
        self.queued: dict[str, float | None] = {}  # by Slurm's id, oldest first: when it was first seen to run
        self.is_asking = False
        self.failures = 0
        self.refusal = ""
        self._came: set[str] = set()
        self._to_cancel: dict[str, float] = {}  # when to cancel each
        self._being_listed: set[str] | None = None
        self._age = self._not_before = self._next_list = 0.0

    @property
    def count(self) -> int:
        return len(self.queued) + self.is_asking

    def ask(self) -> list[Result]:
        """One at a time, so that a refusal is met once."""
        if self.is_asking or self._age < self._not_before:
            return []
        self.is_asking = True
        return [QueueNode()]

    def answered(self, answer: NodeQueued) -> list[Result]:
        self.is_asking, self.refusal = False, answer.refusal
        if not answer.slurm_id:
            return self.failed(f"Slurm refused a further node ({answer.refusal})")
        if not self.queued:
            self._next_list = self._age + LIST_EVERY
        if answer.slurm_id not in self._came:
            self.queued[answer.slurm_id] = None
        return [Note(NoteKind.INFO, f"asked for a further node, as Slurm job {answer.slurm_id}")]

    def came(self, slurm_id: str) -> None:
        self._came.add(slurm_id)
        self.queued.pop(slurm_id, None)

    def failed(self, what: str) -> list[Result]:
        """Requests that were made together fail together, which counts once."""
        if self._age >= self._not_before:
            self._not_before = self._age + BACK_OFF[min(self.failures, len(BACK_OFF) - 1)]
            self.failures += 1
        pause = text.duration(self._not_before - self._age)
        return [Note(NoteKind.WARNING, f"warning: {what}, so no other is asked for in the next {pause}.")]

    def forget_failures(self) -> None:
        self.failures, self._not_before, self.refusal = 0, 0, ""

    def cancel_newest(self) -> list[Result]:
        slurm_id, _ = self.queued.popitem()
        return [
            CancelJoiner(slurm_id),
            Note(NoteKind.INFO, f"cancelled Slurm job {slurm_id}, whose node is not needed"),
        ]

    def cancel_later(self, slurm_id: str) -> None:
        """Its node is out of the job, but may be frozen. Only a job that we have queued is ever cancelled."""
        if slurm_id:
            self._to_cancel[slurm_id] = self._age + CANCEL_AFTER

    def tick(self, seconds: float) -> list[Result]:
        self._age += seconds
        due = [slurm_id for slurm_id, when in self._to_cancel.items() if when <= self._age]
        found: list[Result] = [*map(CancelJoiner, due)]
        for slurm_id in due:
            del self._to_cancel[slurm_id]
        if self.queued and self._being_listed is None and self._age >= self._next_list:
            self._being_listed = set(self.queued)
            found.append(ListQueue())
        return found

    def listed(self, listing: QueueListed) -> list[Result]:
        asked_about, self._being_listed, self._next_list = self._being_listed or set(), None, self._age + LIST_EVERY
        found: list[Result] = []
        for slurm_id, since in list(self.queued.items()):
            if listing.states is None or slurm_id not in asked_about or listing.states.get(slurm_id) == "PENDING":
                continue
            if slurm_id not in listing.states:
                why = "ended before its node joined"
            elif since is not None and self._age - since > self.start_timeout:
                why = f"has run for {text.duration(self.start_timeout)} without joining"
                found.append(CancelJoiner(slurm_id))
            else:
                self.queued[slurm_id] = self._age if since is None else since
                continue
            del self.queued[slurm_id]
            found += self.failed(f"Slurm job {slurm_id} {why} (see `curator-cluster logs --role joiner`)")
        return found
