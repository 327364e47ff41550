"""The interface of a platform's module, and the helpers that such modules share."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import psutil
import yaml

from curator_cluster.errors import BadInput, Outcome, Problem, State
from curator_cluster.files import Json
from curator_cluster.jobdir import job_output
from curator_cluster.jobdir.job import JobDirectory, outcome_of
from curator_cluster.jobdir.state import JobRecord, Process
from curator_cluster.jobfile import JobFile
from curator_cluster.jobfile.task import GIT_WORKDIR
from curator_cluster.machine import resources
from curator_cluster.machine.placement import hostname
from curator_cluster.records import StringEnum
from curator_cluster.settings import paths
from curator_cluster.settings.variables import PREFIX

STOPPED_EARLY = Outcome(State.INTERRUPTED, 143, "the job was stopped before it started.")
NOT_A_GPU = re.compile("tpu|inferentia|trainium|gaudi", re.IGNORECASE)


@dataclass(frozen=True)
class Traits:
    """What `submit` and the commands that follow a job need to know of a platform."""

    slowest_poll: float  # seconds between two questions, once a job has run for a while
    is_remote: bool = False  # its nodes do not write to the job directory, and its rank 0 is not ours to dial
    is_cloud: bool = False  # only its output comes back, and it reports a lack of capacity
    keeps_files: bool = False  # the job's logs and our upload outlast the job there, so it has `collect`
    has_queue: bool = False  # Slurm's, which is asked about many jobs at once and lets one wait for another


@dataclass(frozen=True)
class Request:
    """A dry run prints `text`; a real one calls `send`, which sends that very text."""

    text: str
    send: Callable[[Sending], None]
    warnings: Sequence[str] = ()
    trial: Callable[[], str] | None = None  # for `doctor`: ask the platform's opinion, and start nothing
    detach: Callable[[], None] | None = None  # where a job would end with the submitter: let it go on


@dataclass
class Sending:
    """One submission. While it lasts, it is the one writer of job.json."""

    job: JobDirectory
    wait: bool = False  # the submitter stays until the job ends
    has_fallback: bool = False  # another platform is next, so stay until it is clear that this one took the job
    refusals: list[str] = field(default_factory=list)  # each place that had no capacity, and why
    record: JobRecord = field(default_factory=JobRecord)

    def note(self, keys: JobRecord) -> None:
        self.record.update(keys)
        self.job.write_record(self.record)

    def check_not_stopped(self) -> None:
        """Call it before each new place is tried."""
        if self.job.stop_request.name in os.listdir(self.job.directory):
            raise Problem.of(STOPPED_EARLY)


class PlatformState(StringEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"
    ENDING = "ending"  # it is stopping the job's processes
    ENDED = "ended"
    FORGOTTEN = "forgotten"  # it answers, and does not know the job
    UNKNOWN = "unknown"  # it does not answer
    ABSENT = "absent"  # there is none to ask from here


@dataclass(frozen=True)
class PlatformStatus:
    """A job as its platform sees it."""

    state: PlatformState
    reason: str = ""
    outcome: Outcome | None = None  # for a job that ended with no marker
    # The rest is Slurm's alone.
    script: Outcome | None = None  # how the batch script ended
    exit_code: int | None = None  # of a failure that was no signal
    unmet: str = ""  # the dependency for which it ended the job
    restarts: int = 0
    may_requeue: bool = False
    time_left: float | None = None
    ended: float | None = None


class NoCapacity(Problem):
    """The job has not run and will not, so another place may be tried."""


class Platform(Protocol):
    """A platform's module. Slurm has no `poll` or `cancel`: `slurm/queue.py` asks about many jobs at once."""

    TRAITS: Traits

    def request(self, spec: JobFile, job: JobDirectory, environ: Mapping[str, str]) -> Request:
        """Decide what to send. This changes nothing, here or there."""

    def poll(self, job: JobDirectory, record: JobRecord) -> PlatformStatus:
        """Ask about the job, and bring its output into the job directory."""

    def cancel(self, job: JobDirectory, record: JobRecord) -> None: ...

    def collect(self, job: JobDirectory, record: JobRecord) -> None:
        """Once the job has ended: fetch the logs that came late, and remove what we uploaded."""


def detach(
    argv: Sequence[str], job: JobDirectory, environ: Mapping[str, str], stdin: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    """Start a process that outlives us, writing to the job's output."""
    with job.output.open("ab") as output:
        child = subprocess.Popen(argv, env=environ, stdin=stdin, stdout=output, stderr=output, start_new_session=True)
    threading.Thread(target=child.wait, daemon=True).start()  # or a notebook would collect zombies
    return child


def identify(pid: int) -> JobRecord:
    """The keys by which `running` knows a process again."""
    birth = resources.birth_of(pid)
    return {"host": hostname()} if birth is None else {"pid": pid, "pid_age": birth, "host": hostname()}


def running(noted: Process) -> psutil.Process | None:
    """The recorded process, if it still runs here."""
    with contextlib.suppress(psutil.Error, KeyError):
        if noted["host"] == hostname() and resources.is_running(noted["pid"], noted["pid_age"]):
            return psutil.Process(noted["pid"])
    return None


def terminate(noted: Process) -> bool:
    """Returns whether it was still running."""
    if process := running(noted):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    return process is not None


def printed_verdict(job: JobDirectory, start: int = 0) -> Outcome | None:
    """The one in the job's output, where rank 0's files are out of reach."""
    return next(filter(None, map(outcome_of, job_output.markers_in(job.output, start))), None)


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


def needs_no_skypilot(spec: JobFile) -> None:
    """Only SkyPilot can look up a secret that has no value here, or clone a workdir."""
    for name, item in spec.stored_secrets.items():
        if name not in spec.secrets:
            raise item.lacks_value(name)
    if repository := spec.given.get(GIT_WORKDIR):  # or the job would run whatever code lies here
        raise repository.error("only SkyPilot can take a workdir from git: clone it, and give that folder as workdir.")


def needs_gpus(spec: JobFile, platform: str) -> None:
    """For a platform that takes `accelerators` only for a number of GPUs."""
    if spec.gpus and NOT_A_GPU.search(spec.accelerator or ""):
        raise spec.resources["accelerators"].error(
            f"{spec.accelerator} is not a GPU, and {platform} can be asked only for those: name one, or use SkyPilot."
        )


def places(job: JobDirectory, workdir: Path | None) -> dict[str, str]:
    """For nodes that see the submitter's files."""
    given = {"JOB_DIR": job.directory, "WORKDIR": workdir or Path.cwd()}
    return {PREFIX + name: paths.literal(path) for name, path in given.items()}


def exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
