"""What `submit` and the commands ask of a platform's module, and what such modules share."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil
import yaml

from curator_cluster import files, text
from curator_cluster.errors import BadInput, Outcome, Problem
from curator_cluster.files import Json
from curator_cluster.jobdir import summary
from curator_cluster.jobdir.job import Job, marker_of, outcome_of
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import hostname
from curator_cluster.records import StringEnum


@dataclass(frozen=True)
class Request:
    """A dry run prints `text`; a real one calls `send`, which sends that very text."""

    text: str
    send: Callable[[Sending], None]
    warnings: Sequence[str] = ()
    trial: Callable[[], str] | None = None  # for `doctor`: ask the platform's opinion, and start nothing
    detach: Callable[[], None] | None = None  # where a job would end with the submitter: let it go on


@dataclass(frozen=True)
class Sending:
    wait: bool  # the submitter stays until the job ends
    has_fallback: bool  # another platform is next, so stay until it is clear that this one took the job
    refusals: list[str]  # each place that had no capacity, and why


class PlatformState(StringEnum):
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class PlatformStatus:
    """A job as its platform sees it."""

    state: PlatformState
    reason: str = ""
    outcome: Outcome | None = None  # for a job that ended with no marker


class NoCapacity(Problem):
    """The job has not run and will not, so another place may be tried."""


class Platform(Protocol):
    def request(self, spec: JobFile, job: Job, environ: Mapping[str, str]) -> Request:
        """Decide what to send. This changes nothing, here or there."""

    def poll(self, job: Job) -> PlatformStatus:
        """Ask about the job, and bring its output into the job directory."""

    def cancel(self, job: Job) -> None: ...


def call(words: Sequence[str], timeout: float, **options: Any) -> subprocess.CompletedProcess[str]:
    options.setdefault("stdin", subprocess.DEVNULL)
    try:
        return subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=timeout, **options)
    except FileNotFoundError:
        raise BadInput(
            f"there is no `{words[0]}` on PATH here: install it, or submit from a machine that has it."
        ) from None
    except subprocess.TimeoutExpired:
        raise Problem(f"`{words[0]}` gave no answer in {text.duration(timeout)}.") from None


def detach(words: Sequence[str], job: Job, environ: Mapping[str, str], cwd: Path | None = None) -> None:
    """Start a process that outlives us, writing to the job's output, and note which one it is."""
    with job.output.open("ab") as output:
        child = subprocess.Popen(
            words, env=environ, cwd=cwd, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    job.save({"pid": child.pid, "pid_age": _birth(psutil.Process(child.pid)), "host": hostname()})


def detached(job: Job) -> psutil.Process | None:
    """That process, if it still runs. Its id alone might be a stranger's by now."""
    record = job.record
    with contextlib.suppress(psutil.Error, KeyError):
        process = psutil.Process(record["pid"])
        if abs(_birth(process) - record["pid_age"]) < 1 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _birth(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # setting the clock moves both


def marker_in(output: str) -> Outcome | None:
    """The verdict that rank 0 printed, where its files are out of reach."""
    for line in reversed(re.findall(re.escape(text.PREFIX + summary.MARKER_LINE) + r"(\{.*\})", output)):
        with contextlib.suppress(ValueError, TypeError):
            return outcome_of(json.loads(line))
    return None


def keep_outcome(job: Job, outcome: Outcome) -> PlatformStatus:
    """Give a job that ran elsewhere its marker here."""
    job.log_dir.mkdir(exist_ok=True)
    job_id = str(job.record.get("id"))
    files.publish_json(job.log_dir / "done.txt", marker := marker_of(outcome, job_id, job_id, "submit"))
    job.save({"marker": marker})
    return PlatformStatus(PlatformState.ENDED, outcome=outcome)


def as_yaml(content: Json) -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def readable(dumper: Dumper, value: str) -> yaml.Node:
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style="|" if "\n" in value else None)

    Dumper.add_representer(str, readable)
    return yaml.dump(content, Dumper=Dumper, sort_keys=False, width=10**6)


def needs_run(spec: JobFile) -> None:
    """A Vertex AI file may leave things to Vertex AI that no other platform can know."""
    if spec.vertex_spec and not spec.run:
        raise BadInput(f"{spec.path} has no containerSpec.command: add the image's entrypoint there.")
    if item := spec.given.get("pools that differ"):
        raise item.error("this pool differs from the first, but here all nodes are alike: make them the same.")


def places(job: Job, workdir: Path | None) -> dict[str, str]:
    """For nodes that see the submitter's files."""
    return {"CURATOR_CLUSTER_JOB_DIR": str(job.directory), "CURATOR_CLUSTER_WORKDIR": str(workdir or Path.cwd())}


def exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def ticks(wanted: Callable[[], bool] = lambda: True, longest: float = 10) -> Iterator[None]:
    """Paces the polling of a platform while `wanted`: quickly at first, then sparingly."""
    pause = 0.2
    while wanted():
        yield
        if wanted():
            time.sleep(pause)
            pause = min(longest, pause * 1.2)
