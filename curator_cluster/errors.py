"""Outcomes, causes and expected errors. Whose fault an end is decides the exit code.

- The command's: its own code, or 128 + the signal that killed it.
- The settings': 2, found before anything starts.
- The cluster's (a node, the scheduler, a deadline): 125.
- Nobody's: a signal from outside, 128 + its number.
"""

from __future__ import annotations

import difflib
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field

from curator_cluster import masking
from curator_cluster.records import OMIT_NONE, StringEnum

BAD_INPUT = 2
TRY_AGAIN = 75  # EX_TEMPFAIL of sysexits.h: `map_shards` has stopped for the time limit
CLUSTER_FAILED = 125
KILLED_BY_WARNING = 128 + signal.SIGUSR1  # as a shell reports it


class State(StringEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Cause(StringEnum):
    """What the rules go by. An exit code cannot tell: a command may exit with 2 or 125 too."""

    COMMAND = "command"
    SETUP = "setup"  # `activate` too
    SETTINGS = "settings"
    CLUSTER = "cluster"
    SIGNAL = "signal"
    TIME_LIMIT = "time limit"
    REQUEST = "request"


@dataclass(frozen=True)
class Outcome:
    state: State
    exit_code: int
    reason: str  # one sentence on the first cause
    detail: str = ""  # a log's tail or a table
    out_of_time: bool = False  # the time limit ended the job, so a requeue may continue it
    cause: Cause = Cause.CLUSTER  # the marker does not keep it
    stage: str | None = field(default=None, metadata=OMIT_NONE)  # of the job file, which it has cut short
    last_succeeded: str | None = field(default=None, metadata=OMIT_NONE)  # the stage before that, if it has run

    def __str__(self) -> str:
        verdict = f"{self.state} (exit code {self.exit_code}): {self.reason}"
        return f"{self.detail.rstrip()}\n{verdict}" if self.detail else verdict


class Problem(Exception):
    """An expected failure: it is shown as its message, with no traceback."""

    exit_code = CLUSTER_FAILED
    cause = Cause.CLUSTER

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}\n{detail.rstrip()}" if detail.strip() else reason)
        self.outcome = Outcome(State.FAILED, self.exit_code, reason, detail, cause=self.cause)

    @classmethod
    def of(cls, outcome: Outcome) -> Problem:
        problem = cls(outcome.reason, outcome.detail)
        problem.outcome, problem.exit_code = outcome, outcome.exit_code
        return problem


class BadInput(Problem):
    exit_code = BAD_INPUT
    cause = Cause.SETTINGS


class StillRunning(Problem, TimeoutError):
    """A wait reached its timeout. The job goes on."""

    exit_code = 124  # as timeout(1) has it


def cluster_failed(reason: str, detail: str = "") -> Outcome:
    return Outcome(State.FAILED, CLUSTER_FAILED, reason, detail)


def memory_advice(usual: str, *, cudf_spill: bool) -> str:
    """For workers that are out of host memory."""
    to_disk = "cuDF spills frames only to host memory, so pass --cudf-spill=off to let them reach the scratch disk; or "
    return to_disk + usual if cudf_spill else usual


def exited_early(node: str, container_error: str) -> Outcome:
    why = "as when its container or its Python does not start: see the messages above"
    if container_error:
        why = f"as its container did not start: {container_error}"
    return cluster_failed(f"the task on {node} ended before it joined the job, {why}.")


def interrupted(number: int, node: str) -> Outcome:
    why = ": the job was cancelled, preempted or out of time" if number == signal.SIGTERM else ""
    return Outcome(State.INTERRUPTED, 128 + number, f"{node} received {signal_name(number)}{why}.", cause=Cause.SIGNAL)


def command_ended(who: str, status: int, detail: str = "", cause: Cause = Cause.COMMAND) -> Outcome:
    """`status` is an exit code, or minus the number of a signal."""
    code = status if status >= 0 else 128 - status
    hint = " (SIGKILL often means that memory ran out)" if code == 128 + signal.SIGKILL else ""
    state = State.FAILED if code else State.SUCCEEDED
    return Outcome(state, code, f"{who} {how_ended(status)}{hint}.", detail, cause=cause)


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
    return " ".join(masking.own().apply(f"{type(root).__name__}: {root}").split())[:300].rstrip(".")
