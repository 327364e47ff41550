"""How a job ends. Whose fault it is decides the exit code.

- The command's: its own code, or 128 + the signal that killed it.
- The settings': 2, found before anything starts.
- The cluster's (a node, the scheduler, a deadline): 125.
- Nobody's: a signal from outside, 128 + its number.
"""

from __future__ import annotations

import difflib
import signal
from collections.abc import Iterable
from dataclasses import dataclass

BAD_INPUT = 2
CLUSTER_FAILED = 125


@dataclass(frozen=True)
class Outcome:
    state: str  # succeeded, failed or interrupted
    exit_code: int
    reason: str  # one sentence on the first cause
    detail: str = ""  # a log's tail or a table
    out_of_time: bool = False  # the time limit ended the job, so a requeue may continue it

    def __str__(self) -> str:
        verdict = f"{self.state} (exit code {self.exit_code}): {self.reason}"
        return f"{self.detail.rstrip()}\n{verdict}" if self.detail else verdict


class Problem(Exception):
    """An expected failure: it is shown as its message, with no traceback."""

    exit_code = CLUSTER_FAILED

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.outcome = Outcome("failed", self.exit_code, reason, detail)


class BadInput(Problem):
    exit_code = BAD_INPUT


def cluster_failed(reason: str, detail: str = "") -> Outcome:
    return Outcome("failed", CLUSTER_FAILED, reason, detail)


def exited_early(node: str) -> Outcome:
    return cluster_failed(
        f"the task on {node} ended before it joined the job, as when its container or its Python does not start: "
        "see the messages above."
    )


def interrupted(number: int, node: str) -> Outcome:
    cause = ": the job was cancelled, preempted or out of time" if number == signal.SIGTERM else ""
    return Outcome("interrupted", 128 + number, f"{node} received {signal_name(number)}{cause}.")


def command_ended(who: str, status: int, detail: str = "") -> Outcome:
    """`status` is an exit code, or minus the number of a signal."""
    code = status if status >= 0 else 128 - status
    hint = " (SIGKILL often means that memory ran out)" if code == 128 + signal.SIGKILL else ""
    return Outcome("failed" if code else "succeeded", code, f"{who} {how_ended(status)}{hint}.", detail)


def how_ended(status: int) -> str:
    return f"exited with code {status}" if status >= 0 else f"was killed by {signal_name(-status)}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, else all of them."""
    spellings = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f"did you mean {spellings[near[0]]}?" if near else f"use one of {', '.join(spellings.values())}."


def causes(error: BaseException) -> list[BaseException]:
    """An error and all that lie behind it. Dask wraps the real one twice on its way from a worker."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    return chain


def in_brief(error: BaseException) -> str:
    root = causes(error)[-1]
    return " ".join(f"{type(root).__name__}: {root}".split())[:300].rstrip(".")
