"""Shows how far `map_shards` is: to the job that it runs in, and as a bar in a terminal or a notebook."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time

from distributed import Client

from curator_cluster import records, text
from curator_cluster.jobdir.job import INSIDE
from curator_cluster.protocol.work import SHARDS_TOPIC, Shards
from curator_cluster.render import task_text

SHOW_EVERY = 0.2  # seconds
LINE_EVERY = 30  # where there is neither a bar nor a job's progress line


class Display:
    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self._client: Client | None = None  # a dry run has none
        self._shown, self._said, self._told = 0.0, time.monotonic(), ""
        self._bar = ""  # the line that it has drawn last

    def connect(self, client: Client) -> None:
        self._client, self.shards.client = client, client.id

    @property
    def is_heard_by_job(self) -> bool:
        """Whether the client is that of the job around the script."""
        address = self._client and self._client.scheduler and self._client.scheduler.address
        return INSIDE in os.environ and address == os.environ.get("SCHEDULER_ADDRESS")

    def say(self, message: str) -> None:
        self.end_bar()
        _write(f"{text.PREFIX}{self.shards.function}: {message}\n")

    def update(self, *, at_once: bool = False) -> None:
        now = time.monotonic()
        if not self._client or (not at_once and now - self._shown < SHOW_EVERY):
            return
        self._shown, words = now, task_text.shards_done(self.shards)
        if (content := json.dumps(records.to_json(self.shards))) != self._told:
            with contextlib.suppress(OSError, AttributeError):  # the cluster is gone, which is for the run to find
                self._client.log_event(SHARDS_TOPIC, content)
            self._told = content
        if _is_in_notebook() or sys.stderr.isatty():
            self._draw_bar(words)
        elif INSIDE not in os.environ and now - self._said > LINE_EVERY:
            self._said = now
            self.say(words)

    def end_bar(self) -> None:
        if self._bar:
            self._bar = ""
            _write("\n")

    def _draw_bar(self, words: str) -> None:
        shards = self.shards
        line = f"{shards.function} {task_text.bar(shards.total - shards.left, shards.total)} {words}"
        if line != self._bar:
            _write(f"\r{line.ljust(len(self._bar))}")
            self._bar = line


def _write(words: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed pipe must not end the run
        print(words, end="", file=sys.stderr, flush=True)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))
