"""Shows how far `map_shards` is: to the job that it runs in, and as a bar in a terminal or a notebook."""

from __future__ import annotations

import contextlib
import html
import json
import os
import sys
import time
from typing import Any

import click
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
        self._bar: Any = None
        self._cell: Any = None

    def connect(self, client: Client) -> None:
        self._client, self.shards.client = client, client.id

    @property
    def is_heard_by_job(self) -> bool:
        """Whether the client is that of the job around the script."""
        address = self._client and self._client.scheduler and self._client.scheduler.address
        return INSIDE in os.environ and address == os.environ.get("SCHEDULER_ADDRESS")

    def say(self, message: str) -> None:
        self.end_bar()
        with contextlib.suppress(OSError, ValueError):  # a closed pipe must not end the run
            print(f"{text.PREFIX}{self.shards.function}: {message}", file=sys.stderr, flush=True)

    def update(self, *, at_once: bool = False) -> None:
        now = time.monotonic()
        if not self._client or (not at_once and now - self._shown < SHOW_EVERY):
            return
        self._shown, words = now, task_text.shards_done(self.shards)
        if (content := json.dumps(records.to_json(self.shards))) != self._told:
            with contextlib.suppress(OSError, AttributeError):  # the cluster is gone, which is for the run to find
                self._client.log_event(SHARDS_TOPIC, content)
            self._told = content
        if _is_in_notebook():
            self._in_notebook(words)
        elif sys.stderr.isatty():
            self._in_terminal()
        elif INSIDE not in os.environ and now - self._said > LINE_EVERY:
            self._said = now
            self.say(words)

    def end_bar(self) -> None:
        if self._bar:
            self._bar.render_finish()
        self._bar = None

    def _in_terminal(self) -> None:
        shards = self.shards
        self._bar = self._bar or click.progressbar(
            length=shards.total,
            label=shards.function,
            item_show_func=lambda _: task_text.shards_done(shards),
            show_eta=False,
            file=sys.stderr,
        )
        self._bar.update(shards.total - shards.left - self._bar.pos)
        self._bar.render_progress()

    def _in_notebook(self, words: str) -> None:
        shards, label = self.shards, f"{self.shards.function}: {words}"
        bar = f'<progress max="{shards.total}" value="{shards.total - shards.left}"></progress>'
        content = {"text/html": f"{bar} {html.escape(label)}", "text/plain": label}
        if self._cell:
            self._cell.update(content, raw=True)
        else:
            self._cell = sys.modules["IPython"].display.display(content, raw=True, display_id=True)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))
