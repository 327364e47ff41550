"""What a job writes into its directory. All of it may block, so callers keep it off the event loop."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import urllib.parse
from importlib import resources
from pathlib import Path

from curator_cluster import files
from curator_cluster.control import channel
from curator_cluster.errors import BadInput, Outcome
from curator_cluster.files import Json
from curator_cluster.jobdir.job import FORMAT, Attempt, Job, Layout, marker_of, outcome_of
from curator_cluster.machine.placement import Placement

MARKER_ROOM = 16384
FILE_PATIENCE = 30  # seconds that a hung file system may hold up the end


class Record:
    def __init__(self, layout: Layout, place: Placement) -> None:
        self.layout, self.place = layout, place
        self.write_error = ""
        self._lock = threading.Lock()
        self._closed = False
        self._markers = (layout.attempt.marker, layout.done_marker)

    def make_directories(self) -> None:
        layout = self.layout
        folders = [layout.log_dir]
        if self.place.rank == 0:
            folders += [layout.attempt.directory, layout.scheduler_file.parent, layout.scheduler_log.parent]
            folders += [layout.done_marker.parent]
        for folder in folders:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                if not os.access(folder, os.W_OK):
                    raise PermissionError(13, "Permission denied")
            except OSError as error:
                raise BadInput(
                    f"{self.place.name} cannot write to {folder} ({error.strerror}): set JOB_DIR to a place "
                    "that you can write, and mount it if this is a container."
                ) from None

    def begin(self) -> None:
        """Rank 0 clears what earlier attempts left, and claims disk space for the marker."""
        layout = self.layout
        for path in (layout.done_marker, layout.scheduler_file):
            if path.is_dir():
                raise BadInput(f"{path} is a directory: DONE_MARKER and SCHEDULER_FILE name files.")
        for path in (*self._markers, layout.attempt.state, layout.attempt.samples):
            files.remove(path)  # each earlier attempt has its own copy of its marker
        if not self._scheduler_file_in_use():
            files.remove(layout.scheduler_file)
        try:
            for marker in self._markers:
                self._reserved(marker).write_bytes(b" " * MARKER_ROOM)
        except OSError as error:
            raise BadInput(f"cannot write to {marker.parent} ({error.strerror}): free space, or move it.") from None
        with contextlib.suppress(OSError):  # the job needs neither, and a container may lack them
            layout.profiles_dir.mkdir(parents=True, exist_ok=True)
            if layout.log_dir not in (layout.job_dir / "logs", layout.job_dir):
                layout.job_dir.mkdir(parents=True, exist_ok=True)
                Job(layout.job_dir).save({"log_dir": os.path.relpath(layout.log_dir, layout.job_dir)})

    def publish_scheduler(self, identity: Json) -> Path:
        """Returns the file for the command: the attempt's own, if a live job holds the usual one."""
        layout = self.layout
        content = {**identity, "job_dir": str(layout.job_dir), "attempt": self.place.attempt}
        try:
            files.publish_json(layout.attempt.scheduler_file, content)
            if self._scheduler_file_in_use():
                return layout.attempt.scheduler_file
            files.publish_json(layout.scheduler_file, content)
        except OSError as error:
            raise BadInput(f"cannot write {layout.scheduler_file} ({error.strerror}): free space there.") from None
        return layout.scheduler_file

    def publish_client_preload(self) -> bool:
        """It stays, because what the command has queued may inherit the variable that names it."""
        source = resources.files("curator_cluster") / "workers" / "client_preload.py"
        with contextlib.suppress(OSError):
            files.publish(self.layout.attempt.client_preload, source.read_bytes())
            return True
        return False

    def update(self, state: Json, sample: Json | None = None) -> None:
        """A failure here is kept for a warning: the job can go on without these files."""
        with self._lock:
            if self._closed:
                return
            try:
                files.publish_json(self.layout.attempt.state, {"format": FORMAT, **state, "updated": time.time()})
                if sample:
                    with self.layout.attempt.samples.open("a") as file:
                        file.write(json.dumps(sample) + "\n")
            except OSError as error:
                self.write_error = f"cannot write to {self.layout.log_dir} ({error.strerror})"

    def is_marked_by_hand(self) -> bool:
        path = self.layout.done_marker
        if not files.is_listed(path):
            return False
        marker = files.read_json(path)
        if marker.get("attempt") == self.place.attempt:  # from a node that lost us, though we live
            for wrong in self._markers:
                files.remove(wrong)
        return "attempt" not in marker and path.exists()

    def verdict(self) -> Outcome | None:
        """What this attempt's marker says, if it has one yet."""
        marker = self.layout.attempt.marker
        return outcome_of(files.read_json(marker)) if files.is_listed(marker) else None

    def leader_is_writing(self) -> bool:
        return time.time() - float(files.read_json(self.layout.attempt.state).get("updated", 0)) < 15

    def mark(self, outcome: Outcome) -> str:
        """Write the marker. Returns what went wrong, if anything did."""
        content = marker_of(outcome, self.place.job_id, self.place.attempt, self.place.name)
        trouble = ""
        for path in self._markers:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                files.publish_json(path, content, reserved=self._reserved(path))
            except OSError as error:
                if path == self.layout.done_marker:
                    trouble = f"cannot write the done marker {path} ({error.strerror})"
        return trouble

    def retire(self) -> None:
        """Remove what only a live job should show: its keys and its scheduler's address."""
        with self._lock:
            self._closed = True
        attempt = self.layout.attempt
        if self._is_ours(files.read_json(self.layout.scheduler_file)):
            files.remove(self.layout.scheduler_file)
        for path in (attempt.key, attempt.token, attempt.scheduler_file):
            files.remove(path)

    def _reserved(self, marker: Path) -> Path:
        return marker.with_name(f".{marker.name}.{self.place.attempt}")

    def _is_ours(self, scheduler_file: Json) -> bool:
        return scheduler_file.get("attempt") == self.place.attempt

    def _scheduler_file_in_use(self) -> bool:
        """Whether it names a live scheduler: another job's, wherever that keeps its files, or a stock one."""
        content = files.read_json(self.layout.scheduler_file)
        if not content or self._is_ours(content):
            return False
        name = Path(str(content.get("attempt"))).name
        with contextlib.suppress(OSError, KeyError):
            for log_dir in (self.layout.log_dir, Job(Path(str(content.get("job_dir")))).log_dir):
                attempt = Attempt(log_dir / "attempts" / name)
                if os.access(attempt.key, os.R_OK):
                    return bool(channel.ask(files.read_json(attempt.state), attempt.key, "status", timeout=2))
                if attempt.marker.exists():
                    return False
        # With no key to ask with, an open port has to do.
        with contextlib.suppress(OSError, ValueError):
            address = urllib.parse.urlsplit(str(content.get("address")))
            if address.hostname and address.port:
                socket.create_connection((address.hostname, address.port), timeout=2).close()
                return True
        return False
