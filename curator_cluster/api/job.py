"""The Python API: `submit`, `open_job` and the `Job` that they give. See docs/python.md."""

from __future__ import annotations

import codecs
import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curator_cluster import jobfile, text
from curator_cluster.api import connect
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobfile import stages
from curator_cluster.jobs import live, log_reader, stop
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.lookup.search import Search
from curator_cluster.jobs.status import collect, watch
from curator_cluster.jobs.status.facts import JobStatus, Scope
from curator_cluster.jobs.submit import submitter as submitting
from curator_cluster.jobs.submit.sweep import place_in
from curator_cluster.protocol.messages import ScaleRequest
from curator_cluster.render.report import campaign, forms
from curator_cluster.render.report.campaign import Campaign
from curator_cluster.render.report.one_job import Report

if TYPE_CHECKING:
    from distributed import Client

__all__ = ["Job", "JobStatus", "Problem", "open_job", "report", "submit"]

Name = str | int | os.PathLike[str]


class Job:
    """A job, queued, live or ended. Get one from `submit` or `open_job`.

    It holds no connection, and the job goes on without it. Any thread may use it.
    """

    def __init__(self, ref: JobRef) -> None:
        self._ref = ref

    @property
    def name(self) -> str:
        """What `curator-cluster list` calls it. `open_job` and every command take it."""
        return self._ref.name

    @property
    def id(self) -> str:
        """The job's id on its platform, such as Slurm's job id. Until it has one, the job's name."""
        return self._ref.find_id()

    @property
    def directory(self) -> Path:
        """The job directory."""
        return self._ref.job.directory

    def status(self) -> JobStatus:
        """How it stands now: an object with `state`, `exit_code` and `reason`.

        Each call asks the platform, so use `wait` rather than a loop over this.
        """
        return collect.read_status(self._ref)

    def wait(self, timeout: float | None = None, *, follow: bool = False) -> JobStatus:
        """Wait until it has ended for good, through any requeue, and return its status.

        A failed job raises nothing: look at `exit_code`. After `timeout` seconds this raises
        `curator_cluster.errors.StillRunning`, which is a `TimeoutError`, and the job goes on.
        With `follow`, the job's output is printed meanwhile.
        """
        if not follow:
            return watch.wait([self._ref], timeout)[0]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        reader = log_reader.Reader(
            lambda data: print(decoder.decode(data), end="", file=sys.stdout, flush=True), headings=False
        )
        return log_reader.follow(self._ref, reader, lambda log: log.role == "output", timeout)

    def logs(self, *, role: str | None = None, node: str | int | None = None, lines: int | None = None) -> str:
        """The job's logs so far, as `curator-cluster logs` prints them. A single log comes with no heading.

        `role` is output, scheduler, worker, rank, setup, jupyter or joiner, and `node` a name or a number.
        `lines` keeps only the end of each log; without it, all is read into memory.
        """
        if lines is not None and lines < 0:
            raise BadInput(f"lines={lines} is not valid: use 0 or more.")
        status, content = log_reader.fetch(self._ref), io.BytesIO()
        chosen = list(filter(log_reader.choice(status, role, node), log_reader.of(self._ref, status)))
        log_reader.Reader(content.write, headings=len(chosen) > 1, lines=lines).catch_up(chosen)
        return content.getvalue().decode(errors="replace")

    def report(self, output: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """What it did and cost, as `curator-cluster report --json` has it. `output` is that command's --output."""
        return _report(forms.read([self._ref]), output)

    def connect(self, timeout: float = live.WAIT_TIMEOUT) -> Client:
        """A `distributed.Client` for its cluster. A job that is queued or starting is waited for."""
        return connect.connect_to(self._ref, timeout)

    def scale(self, nodes: int) -> None:
        """Queue or release nodes until it has this many. It then no longer sizes itself.

        It returns once Slurm has taken the requests, and does not wait for the nodes to come or go.
        """
        text.log.info(live.scale(self._ref, ScaleRequest(live.node_count("nodes", nodes))))

    def stop(self) -> JobStatus:
        """End it, wait until it has ended, and return its status. One that has ended is left as it is."""
        return stop.stop(self._ref)[0]

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        return f"<Job {self.name}>"


def open_job(name: Name | None = None) -> Job:
    """The job with this name, id, directory or scheduler file.

    With none, it is the job that this process runs in, else the newest one here. Raises
    `curator_cluster.errors.Problem` if there is no such job.
    """
    return name if isinstance(name, Job) else Job(Search(os.environ).find(_as_text(name)))


def submit(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    on: str | Sequence[str] | None = None,
    after: Job | Name | Iterable[Job | Name] | None = None,
    *,
    from_stage: str | None = None,
    to_stage: str | None = None,
    max_running: int | None = None,
    sweep: str | None = None,
) -> Job:
    """Send a job to a platform, and return once that has taken it.

    `spec` is the path of a job file, or a mapping with a job file's keys. `on` is slurm, ssh, vertex,
    skypilot or local, or several to try in order; it may be left out if `spec` has at most one
    platform's section. The job starts only once all the jobs in `after` have succeeded, and fails
    with 125 if one of them does not. `from_stage` and `to_stage` leave out the stages before and after
    these. With `max_running`, at most so many jobs of the `sweep` run at once; by default, a sweep is the jobs
    of one file, or all those from mappings.

    Raises `curator_cluster.errors.Problem` if `spec` is not valid or the platform refuses the job.
    """
    read = stages.between(jobfile.laid_over(spec, {}, os.environ), from_stage, to_stage)
    listed = [after] if isinstance(after, Job | str | int | os.PathLike) else list(after or ())
    names = submitting.choose(read, as_list(on))
    with place_in(read, sweep, max_running) as place:
        return send(submitting.plan(read, names, [_predecessor(other) for other in listed], place=place))


def report(jobs: Iterable[Job | Name], output: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """One bill and one funnel of counters for these jobs, with a row for each under `jobs`.

    `output` is a file for it: a page, or by its ending .txt or .json.
    """
    listed = [jobs] if isinstance(jobs, Job | str | int | os.PathLike) else list(jobs)
    if not listed:
        raise BadInput("a report needs at least one job.")
    return _report(campaign.read([open_job(job)._ref for job in listed]), output)


def _report(read: Report | Campaign, output: str | os.PathLike[str] | None) -> dict[str, Any]:
    if output:
        forms.write(read, output)
    return forms.as_dict(read)


def as_list(on: str | Sequence[str] | None) -> str | None:
    """Platforms as the comma-separated text that --on takes."""
    return on if on is None or isinstance(on, str) else ",".join(on)


def send(submission: submitting.Submission) -> Job:
    for warning in submission.warnings:
        text.log.warning(warning)
    sending = submitting.begin(submission)
    submitting.send(submission, sending)
    return Job(submitting.ref_of(sending))


def _predecessor(name: Job | Name) -> JobRef:
    if isinstance(name, Job):
        is_whole = name._ref.scope is not Scope.CLUSTER or not name._ref.is_on_slurm or name._ref.step
        return name._ref if is_whole else submitting.predecessor(name.id)
    return submitting.predecessor(_as_text(name))


def _as_text(name: Name | None) -> str:
    if name is None:
        return ""
    return os.fspath(name) if isinstance(name, os.PathLike) else str(name)
