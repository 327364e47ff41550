"""Writes a job's files. Every call may block, so callers keep it off the event loop."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
import threading
import time
import urllib.parse
from importlib import resources
from pathlib import Path

from curator_cluster import files, records
from curator_cluster.errors import BadInput, Outcome, Problem, State
from curator_cluster.files import Json
from curator_cluster.jobdir.job import FORMAT, Attempt, JobDirectory, Layout, marker_of, outcome_of
from curator_cluster.jobdir.same_id import AttemptsWithOurId
from curator_cluster.jobdir.state import AttemptSnapshot, Phase
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import channel, credentials
from curator_cluster.protocol.engine_messages import SchedulerUp
from curator_cluster.protocol.messages import StatusRequest

MARKER_ROOM = 16384
PROBE_TIMEOUT = 2  # seconds for the owner of a scheduler file to show that it lives
REPLACED = Outcome(State.INTERRUPTED, 143, "Slurm has requeued the job, and its next attempt has taken over.")


class AttemptWriter:
    def __init__(self, layout: Layout, placement: Placement) -> None:
        self.layout, self.placement = layout, placement
        self.attempts = AttemptsWithOurId(layout, placement)
        self._lock = threading.Lock()
        self._has_begun = self._has_started = self._is_finished = False
        self._has_marked = False  # we alone may correct the marker that we wrote

    def make_directories(self) -> None:
        layout = self.layout
        folders = [layout.log_dir]
        if self.placement.rank == 0:
            folders += [layout.attempt.directory, layout.scheduler_file.parent, layout.scheduler_log.parent]
            folders += [layout.done_marker.parent]
        for folder in folders:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                if not os.access(folder, os.W_OK):
                    raise PermissionError(13, "Permission denied")
            except OSError as error:
                raise BadInput(
                    f"{self.placement.name} cannot write to {folder} ({error.strerror}): set JOB_DIR to a place "
                    "that you can write, and mount it if this is a container."
                ) from None

    def begin(self, state: AttemptSnapshot) -> None:
        """Rank 0 clears what earlier attempts left, and claims disk space for the marker."""
        with self._lock:
            if not self._is_finished:  # a signal may end the job while the file system is slow
                self._begin(state)
                self._has_begun = True

    def _begin(self, state: AttemptSnapshot) -> None:
        layout = self.layout
        if self.attempts.is_replaced():
            raise Problem.of(REPLACED)
        markers = (layout.attempt.marker, layout.done_marker)
        for path in (layout.attempt.marker, layout.attempt.state, layout.attempt.samples, layout.attempt.slurm_ending):
            files.remove(path)
        with contextlib.suppress(OSError):  # first, so that an attempt which this one replaces writes no marker after
            files.publish_json(layout.attempt.state, _content(state))
        files.remove(layout.done_marker)  # each earlier attempt has its own copy
        for path in (layout.done_marker, layout.scheduler_file):
            if path.is_dir():
                raise BadInput(f"{path} is a directory: DONE_MARKER and SCHEDULER_FILE name files.")
        if not self._scheduler_file_in_use():
            files.remove(layout.scheduler_file)
        try:
            for marker in markers:
                self._reserved(marker).write_bytes(b" " * MARKER_ROOM)
        except OSError as error:
            raise BadInput(f"cannot write to {marker.parent} ({error.strerror}): free space, or move it.") from None
        with contextlib.suppress(OSError):  # the job needs none of these, and a container may lack JOB_DIR
            JobDirectory(layout.job_dir).note_log_dir(layout.log_dir)
        with contextlib.suppress(OSError):
            layout.profiles_dir.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            os.utime(layout.job_dir)  # `list` looks first at the directories that changed last

    def share_key(self, key: bytes, is_needed: bool) -> None:
        """Writes the key for the other nodes and for `connect`, but never where the file system ignores 0600."""
        shared = self.layout.attempt.key
        try:
            with self._lock:
                if self._is_finished:
                    return
                files.publish(shared, b"", mode=0o600)
                if not shared.stat().st_mode & 0o077:
                    files.publish(shared, key, mode=0o600)
                    return
        except OSError as error:
            raise BadInput(f"cannot write {shared} ({error.strerror}): free space there, or move LOGDIR.") from None
        files.remove(shared)
        if is_needed:
            raise BadInput(
                f"{self.layout.log_dir} cannot keep the job's key private (it ignores mode 0600): move LOGDIR, "
                f"or give all nodes one {credentials.SECRET_VARIABLE} ({credentials.HOW_TO_MAKE})."
            )

    def publish_scheduler(self, scheduler: SchedulerUp) -> Path:
        """Returns the file for the command: the attempt's own, if a live job holds the usual one."""
        layout = self.layout
        services = {"dashboard": scheduler.dashboard} if scheduler.dashboard else {}
        identity = {"type": "Scheduler", "id": scheduler.id, "address": scheduler.address, "services": services}
        content = {**identity, "workers": {}, "job_dir": str(layout.job_dir), "attempt": self.placement.attempt}
        paths = [layout.attempt.scheduler_file]
        if not self._scheduler_file_in_use() and not self.attempts.is_replaced():
            paths.append(layout.scheduler_file)
        try:
            with self._lock:
                if not self._is_finished:
                    for path in paths:
                        files.publish_json(path, content)
        except OSError as error:
            raise BadInput(f"cannot write {layout.scheduler_file} ({error.strerror}): free space there.") from None
        return paths[-1]

    def publish_client_preloads(self) -> bool:
        """Copies the clients' preloads. The copies stay, as a job that the command queues may inherit their names."""
        with contextlib.suppress(OSError):
            for source, copy in self.layout.attempt.client_preloads.items():
                files.publish(copy, (resources.files("curator_cluster") / "engines" / "dask" / source).read_bytes())
            return True
        return False

    def update(self, state: AttemptSnapshot, with_sample: bool) -> str:
        """Returns what went wrong, if anything did: the job can go on without these files."""
        content = _content(state)
        with self._lock:
            if self._is_finished:
                return ""
            if state.phase is not Phase.STARTING and not self._has_started:
                self._has_started = True
                self._tell_batch_script("started")
            try:
                files.publish_json(self.layout.attempt.state, content)
                if with_sample:
                    with self.layout.attempt.samples.open("a") as file:
                        file.write(json.dumps(content["sample"]) + "\n")
            except OSError as error:
                return f"cannot write to {self.layout.log_dir} ({error.strerror})"
        return ""

    def leave_note(self, outcome: Outcome) -> None:
        """Tell rank 0 why this node will not come."""
        attempt = self.layout.attempt
        with contextlib.suppress(OSError):
            if not self.verdict():
                attempt.directory.mkdir(parents=True, exist_ok=True)
                files.publish_json(attempt.exit_note(self.placement.rank), records.to_json(outcome))

    def is_marked_by_hand(self) -> bool:
        path = self.layout.done_marker
        return files.is_listed(path) and "attempt" not in files.read_json(path) and path.exists()

    def ask_epilog_to_cut_step(self) -> bool:
        """For a job that has its verdict, while a frozen node keeps its step alive. Returns whether that is ours."""
        if not self.placement.step or self.attempts.is_replaced():  # the next attempt's step has the same id
            return False
        with contextlib.suppress(OSError):
            self.layout.attempt.cut_short.touch()
        return True

    def verdict(self) -> Outcome | None:
        """What this attempt's marker says, if it has one yet."""
        marker = self.layout.attempt.marker
        return outcome_of(files.read_json(marker)) if files.is_listed(marker) else None

    def verdict_of_another(self) -> Outcome | None:
        """The verdict of a node that lost us. DONE_MARKER may be the only file that the nodes share."""
        with self._lock:
            path = self.layout.done_marker
            marker = files.read_json(path) if files.is_listed(path) else {}
            is_anothers = marker.get("attempt") == self.placement.attempt and not self._has_marked
            return outcome_of(marker) if is_anothers else None

    def mark_early(self, outcome: Outcome) -> None:
        with self._lock:
            if not self._is_finished:
                self._mark(outcome)

    def finish(self, outcome: Outcome) -> tuple[Outcome, str]:
        """Write the marker, unless another node was first. Returns the verdict that stands, and any trouble."""
        with self._lock:
            self._is_finished = True
            # What only a live job should show goes first: its keys and its scheduler's address.
            attempt = self.layout.attempt
            if self._is_ours(files.read_json(self.layout.scheduler_file)):
                files.remove(self.layout.scheduler_file)
            attempt.remove_live_files()
            if self.placement.rank == 0:  # they have been read, and must not mislead a run under the same name
                for rank in attempt.exit_notes():
                    files.remove(attempt.exit_note(rank))
            return self._mark(outcome)

    def _mark(self, outcome: Outcome) -> tuple[Outcome, str]:
        own, shown = self.layout.attempt.marker, self.layout.done_marker
        if self.placement.rank == 0 and not self._has_begun:  # or an older job's marker would stand
            self.attempts.set_older_job_aside()
        content = marker_of(outcome, self.placement.job_id, self.placement.attempt, self.placement.name)
        # Two writers must not share the space that rank 0 has claimed.
        reserved = {path: self._reserved(path) if self.placement.rank == 0 else None for path in (own, shown)}
        try:
            own.parent.mkdir(parents=True, exist_ok=True)
            files.publish_json(own, content, reserved=reserved[own], exclusive=not self._has_marked)
            self._has_marked = True
        except FileExistsError:
            first = files.read_json(own)
            if standing := outcome_of(first):
                outcome, content = standing, first
        except OSError:
            pass  # DONE_MARKER may lie elsewhere, and matters more
        if self.placement.is_whole_task:
            self._tell_batch_script("is_whole_task")
        self._tell_batch_script("exit_code", f"{outcome.exit_code}\n")
        if outcome.out_of_time:
            self._tell_batch_script("out_of_time")
        if self.attempts.is_replaced() or not (outcome.exit_code or self.layout.is_last_allocation):
            files.remove(self._reserved(shown))
            return outcome, ""
        try:
            shown.parent.mkdir(parents=True, exist_ok=True)
            files.publish_json(shown, content, reserved=reserved[shown])
        except OSError as error:
            return outcome, f"cannot write the done marker {shown} ({error.strerror})"
        if self.attempts.is_replaced() and self._is_ours(files.read_json(shown)):  # the next attempt began just now
            files.remove(shown)
        return outcome, ""

    def _tell_batch_script(self, name: str, content: str = "") -> None:
        """A shell reads no JSON, so it gets plain files."""
        if self.placement.batch_folder:
            with contextlib.suppress(OSError):
                files.publish(self.layout.log_dir / self.placement.batch_folder / name, content.encode())

    def _reserved(self, marker: Path) -> Path:
        return marker.with_name(f".{marker.name}.{self.placement.attempt}")

    def _is_ours(self, content: Json) -> bool:
        return content.get("attempt") == self.placement.attempt

    def _scheduler_file_in_use(self) -> bool:
        """Whether it names a live scheduler: another job's, wherever that keeps its files, or a stock one."""
        content = files.read_json(self.layout.scheduler_file)
        if not content or self._is_ours(content):
            return False
        name = Path(str(content.get("attempt"))).name
        with contextlib.suppress(OSError):
            for log_dir in (self.layout.log_dir, JobDirectory(Path(str(content.get("job_dir")))).log_dir):
                attempt = Attempt(log_dir / "attempts" / name)
                if os.access(attempt.key, os.R_OK) and (control := attempt.read_state().control):
                    channel.ask(control, attempt.key, StatusRequest(), channel.Done, PROBE_TIMEOUT)
                    return True
                if attempt.marker.exists():
                    return False
        # With no key to ask with, an open port has to do.
        with contextlib.suppress(OSError, ValueError):
            address = urllib.parse.urlsplit(str(content.get("address")))
            if address.hostname and address.port:
                socket.create_connection((address.hostname, address.port), PROBE_TIMEOUT).close()
                return True
        return False


def _content(state: AttemptSnapshot) -> Json:
    return {"format": FORMAT, **records.to_json(dataclasses.replace(state, updated=time.time()))}
