"""Passes the dispatcher's news on to be published and recorded. No worker may wait for a store meanwhile."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from curator_cluster.shards.dispatch.in_flight import News

QUIET = 3  # seconds after which it records even no news, so that the run checks its claim


class Recorder:
    """In the background, one thread records all news that has come while it recorded the last."""

    def __init__(self, record: Callable[[News], None], *, is_in_background: bool) -> None:
        self._record = record
        self._thread = ThreadPoolExecutor(1, "map_shards") if is_in_background else None
        self._news, self._began = News(), time.monotonic()
        self._recording: Future[None] | None = None

    def add(self, news: News) -> None:
        """Raises the error of any earlier news. A shard that is set aside may end the call, so that is not put off."""
        if not self._thread or news.set_aside:
            self.finish(news)
            return
        self._keep(news)
        if not self._recording or self._recording.done():
            self._wait()
            if self._news != News() or time.monotonic() - self._began > QUIET:
                news, self._news, self._began = self._news, News(), time.monotonic()
                self._recording = self._thread.submit(self._record, news)

    def _keep(self, news: News) -> None:
        self._news.finished += news.finished
        self._news.set_aside += news.set_aside
        self._news.barred += news.barred

    def finish(self, news: News) -> None:
        """Returns when this and all earlier news is recorded."""
        self._keep(news)
        self._wait()
        news, self._news = self._news, News()
        self._record(news)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def _wait(self) -> None:
        """Each request to a store has its own deadline."""
        if self._recording:
            error, self._recording = self._recording.exception(), None
            if error:
                raise error
