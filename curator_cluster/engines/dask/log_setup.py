"""Sets up logging in Dask's processes: keeps all that tasks log, and drops Dask's warnings at an orderly end."""

from __future__ import annotations

import logging
from collections.abc import Callable


def show_tasks_logging(worker: str, level: str) -> None:
    """Through Python's handler of last resort, so that a task's own `logging.basicConfig` still takes effect."""
    logging.lastResort = logging.StreamHandler()
    title = worker.replace("%", "%%")
    logging.lastResort.setFormatter(
        logging.Formatter(f"%(asctime)s - {title} - %(name)s - %(levelname)s - %(message)s")
    )
    if logging.root.level == logging.WARNING:  # else a preload has chosen one
        logging.root.setLevel(level.upper())


def drop_false_alarm(has_closed: Callable[[], bool]) -> None:
    """A worker that has closed shuts a queue that one of its threads may be reading, and Dask calls that a death."""
    alarm = "Worker process died unexpectedly"
    logging.getLogger("distributed.nanny").addFilter(lambda record: not (record.msg == alarm and has_closed()))


def mute_when(is_closing: Callable[[], bool]) -> None:
    """Dask says several lines about each worker that closes. Only those with a traceback are news."""
    for handler in logging.getLogger("distributed").handlers:
        handler.addFilter(lambda record: bool(record.exc_info) or not is_closing())
