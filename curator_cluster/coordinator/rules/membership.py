"""The rules of a node other than rank 0: `handle(event) -> actions`, with no socket, file or clock.

    seeking --an order arrives--> joined --`Stop`--> over
       |                            |
       '--- rank 0 is out of reach -'--> orphaned --the files tell--> over

Silence does not show which side is gone. So an orphan stops its work at once, but writes the marker in
rank 0's place only when state.json has stopped changing too. A node that the job went on without finds
itself listed there as lost, and leaves. The backup writer watches the files after a `Stop` too, until the
marker is there. A joiner writes no file: it says why it ends, and ends.
"""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass

from curator_cluster.errors import CLUSTER_FAILED, Cause, Outcome, cluster_failed, exited_early
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import VERSION, Alive, Ended, Hello, Note, Order, Ping, Report, Stop
from curator_cluster.protocol.reports import Usage
from curator_cluster.settings import Settings

# Events. An `Order` from the coordinator and a `Report` of the node's own are events too.


@dataclass
class Tick:
    seconds: float
    now: float = 0  # by the wall clock, which only a time limit is measured on


@dataclass
class Connected:
    pass


@dataclass
class Closed:
    """The newest connection has ended."""


@dataclass
class DialFailed:
    refusal: str
    refused: bool = False  # the host answered, and nothing listens


@dataclass
class Looked:
    """What the attempt's directory shows."""

    marker: Outcome | None = None
    heartbeat: float | None = None  # when state.json was written, by rank 0's clock; None if there is none
    lists_us_as_lost: bool = False
    coordinator_exited: bool = False
    container_error: str = ""  # from the job's output, if it has


@dataclass
class NoKey:
    """Without the job's secret, this node can never dial."""


Event = Tick | Connected | Closed | DialFailed | NoKey | Looked | Order | Report

# Actions. An `Order` is handed to the node's agent; a `Hello` or a `Report` is sent on the newest connection.


@dataclass
class LeaveNote:
    outcome: Outcome


@dataclass
class Exit:
    """A node's last step, once its work has stopped."""

    code: int
    outcome: Outcome | None = None  # to print
    is_verdict: bool = False  # this node writes it to the marker
    nodes_left_behind: bool = False  # some may never end by themselves
    bill: str = ""  # to print after the outcome


Action = Order | Hello | Report | LeaveNote | Exit


class Contact(enum.Enum):
    SEEKING = enum.auto()
    JOINED = enum.auto()
    ORPHANED = enum.auto()
    OVER = enum.auto()


class Membership:
    def __init__(self, settings: Settings, placement: Placement, incarnation: str, state_file: str = "") -> None:
        self.settings, self.placement = settings, placement
        self.contact = Contact.SEEKING
        self._hello = Hello(placement.rank, placement.label, incarnation, placement.is_extra_task, VERSION)
        self._reports: list[Report] = []  # to say again on each new connection
        self._notes: list[Note] = []  # those that the coordinator has not confirmed
        self._notes_made = 0
        self._usage: Usage | None = None
        self._is_connected = self._was_told = self._was_refused = False
        self._is_unheard = False  # we hear rank 0, but it does not hear us
        self._has_key = True
        self.is_backup_writer = placement.rank == 1 and not placement.is_joiner
        self._refusal = f"{state_file} never appeared: is LOGDIR shared by all nodes, and mounted in the container?"
        self._own_end: Outcome | None = None
        self._loss: Outcome | None = None
        self._heartbeat: float | None = None
        self._marker_is_old: bool | None = False if placement.is_joiner else None

        self._age = 0.0  # the sum of the ticks. The rest are ages at which something happened.
        self._heard = self._pinged = self._ended = self._orphaned = self._last_change = 0.0
        self._failing_since: float | None = None  # dials have failed; once joined, they have been refused
        self._signalled: float | None = None

    @property
    def wants_connection(self) -> bool:
        is_silent = self._age - self._heard >= min(timeouts.REDIAL_AFTER, self.settings.silence_timeout)
        is_broken = is_silent or self._is_unheard or not self._is_connected
        return self.contact in (Contact.SEEKING, Contact.JOINED) and is_broken

    @property
    def wants_files(self) -> bool:
        if self.contact is Contact.SEEKING and self.placement.leader:
            return False  # the platform says where rank 0 is
        return self.contact is Contact.ORPHANED or self.wants_connection

    def handle(self, event: Event) -> list[Action]:
        if self.contact is Contact.OVER:
            return []
        if isinstance(event, Tick):
            return self._tick(event.seconds)
        if isinstance(event, Order):
            return self._obey(event)
        if isinstance(event, Report):
            return self._report(event)
        if isinstance(event, Looked):
            return self._read(event)
        if isinstance(event, Connected):
            self._is_connected = True
            return [self._hello, *self._reports, *self._notes]
        if isinstance(event, Closed):
            self._is_connected = False
        elif isinstance(event, NoKey):
            self._has_key = False
        else:
            self._dial_failed(event)
        return []

    def _obey(self, order: Order) -> list[Action]:
        if isinstance(order, Stop):
            return self._stop(order)
        if self.contact is Contact.ORPHANED:
            return []
        self.contact, self._heard, self._failing_since, self._heartbeat = Contact.JOINED, self._age, None, None
        self._marker_is_old = self._was_refused = False
        if not isinstance(order, Ping):
            return [order]
        self.is_backup_writer = order.backup_writer == self.placement.rank
        self._is_unheard = order.unheard >= timeouts.REDIAL_AFTER
        if self._notes:
            self._notes = [note for note in self._notes if note.number > order.notes_received]
        return []

    def _stop(self, order: Stop) -> list[Action]:
        if order.is_release or self.placement.is_joiner:
            self.contact, code = Contact.OVER, 0 if order.is_verdict else order.outcome.exit_code
            return [order, Exit(code, order.outcome if self.placement.is_joiner else None)]
        if not (order.is_verdict and self.is_backup_writer) or self.placement.leader or self.placement.is_extra_task:
            return self._leave(order.outcome, Exit(0))  # srun reports the highest code, which must be the command's
        # Rank 0 may yet die before it has written its verdict down.
        self.contact, self._orphaned, self._loss, self._was_told = Contact.ORPHANED, self._age, order.outcome, True
        self._marker_is_old = False
        return [order]

    def _report(self, report: Report) -> list[Action]:
        if isinstance(report, Alive):
            self._usage = report.usage
            return []
        if isinstance(report, Note):
            self._notes_made += 1
            self._notes.append(dataclasses.replace(report, number=self._notes_made))
            return [self._notes[-1]]
        if isinstance(report, Ended):
            return self._end(report)
        self._reports = [*(earlier for earlier in self._reports if type(earlier) is not type(report)), report]
        return [report]

    def _end(self, report: Ended) -> list[Action]:
        is_first_signal = report.outcome.cause is Cause.SIGNAL and self._signalled is None
        if is_first_signal:
            self._signalled = self._age
        if self.contact is Contact.ORPHANED or (self._own_end and not is_first_signal):
            return []  # this end only follows from the first
        self._reports.append(report)
        if self._own_end:
            return [report]  # the signal may be what killed the command
        self._own_end, self._ended = report.outcome, self._age
        if self.placement.is_extra_task:
            return self._leave(report.outcome, Exit(0))  # the node's first task speaks for it
        needs_note = self.contact is Contact.SEEKING and not self.placement.is_joiner
        return [report, LeaveNote(report.outcome)] if needs_note else [report]

    def _dial_failed(self, failure: DialFailed) -> None:
        self._refusal, self._was_refused = failure.refusal, failure.refused
        if self.contact is not Contact.SEEKING and not failure.refused:
            self._failing_since = None
        elif self._failing_since is None:
            self._failing_since = self._age

    def _tick(self, seconds: float) -> list[Action]:
        self._age += seconds
        if self.contact is Contact.SEEKING:
            return self._keep_seeking()
        if self.contact is Contact.ORPHANED:
            assert self._loss
            # A job that cannot spare us is over, whether or not rank 0 lives.
            must_write = self.is_backup_writer and not self._was_told and not self.settings.fewest_nodes
            if self._is_out_of_time() and must_write:
                return self._leave_with_verdict(self._loss)
            if self._is_out_of_time() or self._age - self._orphaned > timeouts.WATCH_FILES:
                return self._leave_unheard(self._loss)
            return []

        coordinator = self.placement.name_of(0)
        if self._has_failed_for(timeouts.RECONNECT):
            return self._orphan(f"{coordinator} died: its entrypoint was killed, or its node failed.")
        if self._age - self._heard > self.settings.silence_timeout + timeouts.COORDINATOR_FIRST:
            return self._orphan(f"{coordinator} fell silent for {self.placement.label}: a node or the network is down.")
        actions: list[Action] = []
        if self._own_end and self._age - self._ended > self.settings.grace_period + timeouts.VERDICT:
            if not self.wants_connection:
                return self._leave_unheard(self._own_end)
            actions.append(Stop(self._own_end))  # and wait on: the marker may fall to us
        if self._age - self._pinged >= timeouts.PING:
            self._pinged = self._age
            actions.append(Alive(self._usage))
        return actions

    def _keep_seeking(self) -> list[Action]:
        coordinator, limit = self.placement.name_of(0), self.settings.start_timeout
        if self._own_end:
            is_due = self._age - self._ended > self._time_to_report(self._own_end)
            return self._leave_unheard(self._own_end) if is_due or self._is_out_of_time() else []
        if self._age > limit:
            waited = self.settings.time_in_words("start_timeout")
            return self._orphan(f"{coordinator} did not appear within {waited}; {self._refusal}")
        # Rank 0 publishes its address only once it listens, so there is nothing more to wait for.
        if not self.placement.leader and self._has_failed_for(self.settings.silence_timeout):
            hint = "Check --interface, and any firewall between the nodes (--ports)."
            return self._orphan(f"{self.placement.label} cannot reach {coordinator}: {self._refusal} {hint}")
        return []

    def _time_to_report(self, outcome: Outcome) -> float:
        """Unless rank 0 hears of our failure, it waits out its whole deadline for us."""
        if not self.placement.leader:
            return timeouts.REPORT_BY_NOTE
        if not self._has_key:
            return 0
        if outcome.cause is Cause.SETTINGS:
            return min(timeouts.REPORT_SETTINGS, self.settings.start_timeout)
        return self.settings.start_timeout

    def _is_out_of_time(self) -> bool:
        return self._signalled is not None and self._age - self._signalled > timeouts.REPORT_SIGNAL

    def _has_failed_for(self, seconds: float) -> bool:
        return self._failing_since is not None and self._age - self._failing_since > seconds

    def _orphan(self, reason: str) -> list[Action]:
        was_seeking = self.contact is Contact.SEEKING
        self.contact, self._orphaned = Contact.ORPHANED, self._age
        self._loss = cluster_failed(reason)
        # Our own end was the first cause only if it would have ended the job, and was not caused by rank 0's.
        if self._own_end and not self.settings.fewest_nodes:
            came_first = self._heard > self._ended or self._own_end.cause is Cause.SIGNAL
            self._loss = self._own_end if came_first else self._loss
        if self.placement.is_extra_task or self.placement.is_joiner:
            return self._leave(
                self._loss, Exit(self._loss.exit_code, None if self.placement.is_extra_task else self._loss)
            )
        # A rank 0 that was only frozen finds the cause on the old connection, or in the note.
        return [LeaveNote(self._loss) if was_seeking else Ended(self._loss), Stop(self._loss)]

    def _read(self, files: Looked) -> list[Action]:
        if self._marker_is_old is None or not files.marker:
            self._marker_is_old = files.marker is not None
        if files.marker:
            if self._marker_is_old and self._age <= timeouts.OLD_MARKER and not self._own_end:
                return []
            has_lost_rank_0 = self.contact is not Contact.SEEKING and not self._was_told
            is_failure = has_lost_rank_0 and files.marker.exit_code == CLUSTER_FAILED
            to_print = files.marker if self.placement.is_joiner else None
            return self._leave(files.marker, Exit(CLUSTER_FAILED if is_failure else 0, to_print))
        if files.lists_us_as_lost:
            dropped = cluster_failed(f"the job went on without {self.placement.label}.")
            return self._leave(dropped, Exit(dropped.exit_code, dropped) if self.placement.is_joiner else Exit(0))
        if files.heartbeat != self._heartbeat:
            self._heartbeat, self._last_change = files.heartbeat, self._age
        if self.contact is Contact.SEEKING and files.coordinator_exited:
            return self._orphan(exited_early(self.placement.name_of(0), files.container_error).reason)
        return self._stand_in(files) if self.contact is Contact.ORPHANED else []

    def _stand_in(self, files: Looked) -> list[Action]:
        """Write the marker in rank 0's place, once it is clear that the job has not gone on without us."""
        assert self._loss
        if files.heartbeat is None and self.placement.leader:  # no shared files: there is no more to learn
            may_go_on = self.settings.fewest_nodes and not self._was_refused
            if self.is_backup_writer and not may_go_on:
                return self._leave_with_verdict(self._loss)
            return self._leave_unheard(self._loss)
        place_in_line = 0 if self.is_backup_writer else self.placement.rank
        turn = min(place_in_line * timeouts.BACKUP_STAGGER, timeouts.MAX_STAGGER)
        is_still = files.heartbeat is None or self._age - self._last_change >= timeouts.HEARTBEAT_STALE_AFTER + turn
        return self._leave_with_verdict(self._loss) if is_still and self._age - self._orphaned >= turn else []

    def _leave_with_verdict(self, outcome: Outcome) -> list[Action]:
        return self._leave(outcome, Exit(outcome.exit_code, outcome, is_verdict=True, nodes_left_behind=True))

    def _leave_unheard(self, outcome: Outcome) -> list[Action]:
        if self._was_told:
            return self._leave(outcome, Exit(0))
        # The others would all say the same.
        is_news = self.is_backup_writer or self.placement.is_joiner or outcome is self._own_end
        return self._leave(outcome, Exit(outcome.exit_code, outcome if is_news else None))

    def _leave(self, outcome: Outcome, how: Exit) -> list[Action]:
        self.contact = Contact.OVER
        return [Stop(outcome), how]
