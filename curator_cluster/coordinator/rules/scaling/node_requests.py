"""The nodes that the job has asked Slurm for, one Slurm job each, until they come."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import CancelJoiner, ListQueue, QueueNode, Save
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.events import NodeQueued, QueueListed
from curator_cluster.protocol.messages import Note
from curator_cluster.protocol.reports import NoteKind

BACK_OFF = (15, 60, 300, 900)  # seconds, after each failure in a row
LIST_EVERY = 30  # the whole site shares one controller
LIST_AGAIN = 5  # after a new request, for which Slurm's scheduler may not yet have a reason at the first listing
CANCEL_AFTER = 15  # in which a joiner that has failed may end by itself


class NodeRequests:
    def __init__(self, job: JobContext) -> None:
        self.clock, self.out, self.start_timeout = job.clock, job.out, job.job_settings.start_timeout
        self.queued: dict[str, float | None] = {}  # by Slurm's id, oldest first: when it was first seen to run
        self.reasons: dict[str, str] = {}  # why Slurm has not started them, as it last said
        self.is_asking = False
        self.failures = 0
        self.refusal = ""
        self.last_failure = ""  # in words. Empty if it may pass by itself.
        self.queue_wait = 0.0  # seconds from the request until it joined, of the node that came last
        self._asked: dict[str, float] = {}  # every request that Slurm has taken, and when
        self._came: set[str] = set()
        self._to_cancel: dict[str, float] = {}  # and when
        self._being_listed: set[str] | None = None
        self._not_before = self._next_list = 0.0
        self._list_pause = LIST_EVERY

    @property
    def count(self) -> int:
        return len(self.queued) + self.is_asking

    def ask(self) -> bool:
        """One at a time, so that a refusal is met once. Returns whether it has asked."""
        if self.is_asking or self.clock.age < self._not_before:
            return False
        self.is_asking = True
        self.out.add(QueueNode())
        return True

    def answered(self, answer: NodeQueued) -> None:
        self.is_asking = False
        if not answer.slurm_id:
            self._refused(answer.refusal, may_pass=answer.may_pass)
            return
        self.refusal, self._asked[answer.slurm_id] = "", self.clock.age
        # Slurm also takes requests that it can never start.
        self._next_list, self._list_pause = self.clock.age, LIST_AGAIN
        if answer.slurm_id not in self._came:
            self.queued[answer.slurm_id] = None
        self.out.info(f"asked for a further node, as Slurm job {answer.slurm_id}")
        self._list_if_due()

    def _refused(self, refusal: str, *, may_pass: bool = False) -> None:
        self.refusal = refusal
        self.failed(f"Slurm refused a further node ({refusal})", may_pass=may_pass)

    def is_ours(self, slurm_id: str) -> bool:
        """A node may join before sbatch has answered."""
        return slurm_id in self._asked or self.is_asking

    def came(self, slurm_id: str) -> None:
        if slurm_id in self.queued:
            self.queue_wait = self.clock.since(self._asked[slurm_id])
        self._came.add(slurm_id)
        self.queued.pop(slurm_id, None)

    def failed(self, what: str, *, may_pass: bool = False) -> None:
        """Requests that were made together fail together, which counts once."""
        if self.clock.age >= self._not_before:
            self._not_before = self.clock.age + BACK_OFF[min(self.failures, len(BACK_OFF) - 1)]
            self.failures += 1
        pause = text.duration(self._not_before - self.clock.age)
        self.out.note(Note(NoteKind.WARNING, f"warning: {what}, so no other is asked for in the next {pause}."))
        self.out.add(Save())
        self.last_failure = "" if may_pass else what

    def forget_failures(self) -> None:
        self.failures, self._not_before, self.refusal = 0, 0, ""

    def cancel_newest(self) -> None:
        slurm_id, _ = self.queued.popitem()
        self.out.add(CancelJoiner(slurm_id))
        self.out.info(f"cancelled Slurm job {slurm_id}, whose node is not needed")

    def cancel_later(self, slurm_id: str) -> None:
        """Cancels a joiner's Slurm job after a delay, in case its node is frozen. Only jobs that we queued."""
        if slurm_id:
            self._to_cancel[slurm_id] = self.clock.age + CANCEL_AFTER

    def check(self) -> None:
        for slurm_id in [slurm_id for slurm_id, when in self._to_cancel.items() if when <= self.clock.age]:
            del self._to_cancel[slurm_id]
            self.out.add(CancelJoiner(slurm_id))
        self._list_if_due()

    def _list_if_due(self) -> None:
        if self.queued and self._being_listed is None and self.clock.age >= self._next_list:
            self._being_listed = set(self.queued)
            self._next_list, self._list_pause = self.clock.age + self._list_pause, LIST_EVERY
            self.out.add(ListQueue(list(self.queued)))

    def listed(self, listing: QueueListed) -> None:
        asked_about, self._being_listed = self._being_listed or set(), None
        self.reasons = listing.reasons
        for slurm_id in sorted(listing.never_starting & self.queued.keys()):
            del self.queued[slurm_id]
            self.out.add(CancelJoiner(slurm_id))
            self._refused(f"a job of one node would wait for ever, for the reason {listing.reasons[slurm_id]}")
        for slurm_id, since in list(self.queued.items()):
            if listing.states is None or slurm_id not in asked_about or listing.states.get(slurm_id) == "PENDING":
                continue
            evidence = listing.last_words.get(slurm_id) or "see `curator-cluster logs --role joiner`"
            if slurm_id not in listing.states:
                why = "ended before its node joined"
            elif since is not None and self.clock.since(since) > self.start_timeout:
                why = f"has run for {text.duration(self.start_timeout)} without joining"
                self.out.add(CancelJoiner(slurm_id))
            else:
                self.queued[slurm_id] = self.clock.age if since is None else since
                continue
            del self.queued[slurm_id]
            self.failed(f"Slurm job {slurm_id} {why} ({evidence})")
        self._list_if_due()
