"""`submit`: a dry run for each platform, and then sending the first that has room."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import plan as planning
from curator_cluster import platforms, settings, text
from curator_cluster.errors import BadInput, Outcome, Problem, State, cluster_failed, in_brief, suggestion
from curator_cluster.jobdir.job import LATER_SLURM_ENDING, SLURM_ENDING, JobDirectory, absolute
from curator_cluster.jobdir.state import JobRecord, slurm_ids
from curator_cluster.jobfile import JobFile, stages
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.lookup.search import Search
from curator_cluster.jobs.status import collect, poll
from curator_cluster.jobs.status.evaluate import unmet_dependency
from curator_cluster.jobs.status.facts import JobStatus, Scope
from curator_cluster.jobs.submit import dask_calls, recording
from curator_cluster.jobs.submit.after_check import Awaited, checking_command
from curator_cluster.jobs.submit.recording import Recorder, Repetition, Snapshot
from curator_cluster.jobs.submit.sweep import Place
from curator_cluster.machine.placement import Placement, hostname, new_id
from curator_cluster.plan import engine_settings, environment
from curator_cluster.platforms import base, shipping, skypilot, vertex
from curator_cluster.platforms.base import NoCapacity, Request, Sending
from curator_cluster.platforms.slurm import chain, options
from curator_cluster.platforms.slurm.batch_script import Runtime
from curator_cluster.provenance import history
from curator_cluster.provenance import record as job_records
from curator_cluster.settings import values
from curator_cluster.slurm import library, queue


@dataclass(frozen=True)
class Submission:
    """All that is decided before anything is sent or written."""

    spec: JobFile
    job: JobDirectory
    requests: Mapping[str, Request]  # by platform, in the order in which they are tried
    recorder: Recorder
    after: Sequence[JobRef] = ()  # the jobs that must succeed first, less those that have
    behind: Sequence[JobRef] = ()  # those of its sweep that must end first
    is_deferred: bool = False  # the platform cannot wait for them, so a process of ours does
    unmet: Outcome | None = None  # one of them has failed already
    snapshot: Snapshot | None = None
    place: Place | None = None  # in a sweep

    @property
    def awaited(self) -> str:
        return text.some(one.name for one in (*self.after, *self.behind))

    @property
    def warnings(self) -> list[str]:
        of_platforms = (warning for request in self.requests.values() for warning in request.warnings)
        of_code = (
            warning for source in (self.snapshot, self.recorder.repeats) if source for warning in source.warnings
        )
        return list(dict.fromkeys([*self.spec.warnings(), *of_platforms, *of_code]))


class OnLoginHost(BadInput):
    """The default platform is this machine, which is shared and not meant for work."""


def choose(spec: JobFile, on: str | None) -> list[str]:
    names = list(dict.fromkeys(values.names(on.lower()) if on else spec.sections))
    if not on and len(names) > 1:
        raise BadInput(f"{spec.path} has sections for {' and '.join(names)}: choose one with --on.")
    for name in names:
        if name not in platforms.NAMES:
            raise BadInput(f"--on {name!r} is not a platform: {suggestion(name, platforms.NAMES)}")
    for name in names[:-1]:
        if not platforms.named(name).TRAITS.is_cloud:
            raise BadInput(f"--on: {name} never reports a lack of capacity, so it can only come last.")
    if not (names or spec.vertex_spec) and spec.engines and queue.is_login_host(os.environ):
        raise OnLoginHost(
            f"{spec.path} names no platform, so its workers would start on {hostname()}, a login host of Slurm: add a "
            '`slurm` section. To start them here all the same, give --on local, or on="local" in Python.'
        )
    return names or ["vertex" if spec.vertex_spec else "local"]


def predecessor(name: str, flag: str = "--after") -> JobRef:
    """A job may be queued behind the Slurm job that submits it, so that one is seen as from outside."""
    if not values.clean(name):
        raise BadInput(f"{flag} needs a job, and was given an empty name.")
    return Search({key: value for key, value in os.environ.items() if not key.startswith("SLURM_")}).find(name)


def plan(
    spec: JobFile,
    names: Sequence[str],
    after: Sequence[JobRef] = (),
    job: JobDirectory | None = None,
    *,
    place: Place | None = None,
    repeats: Repetition | None = None,
) -> Submission:
    """Every platform's request is made first, so that a mistake shows now and not after an hour's queue.

    `job` is the directory of one that has been waiting here, and so has its snapshot.
    """
    environ = environment.outside_any_job(os.environ)
    traits = [platforms.named(name).TRAITS for name in names]
    own = spec.settings_on_nodes(environ)
    if own.errors:
        raise BadInput(" ".join(own.errors))
    if any(platform.is_cloud for platform in traits):  # there, cluster.job_dir is a path on the nodes
        own = dataclasses.replace(settings.resolve({}, environ), job_dir=None, errors=())
    own = own.expanded(environ, ["job_dir" if own.job_dir else "base_job_dir"])
    if own.errors:
        raise BadInput(f"{' '.join(own.errors)} The job's directory is made here, before the job has an id.")
    if not all(map(values.is_utf8, [os.getcwd(), own.base_job_dir, own.job_dir or ""])):
        raise BadInput("the path of this folder, or of the job's, is not UTF-8 text: rename it, or use another.")
    for part in stages.allocations(spec):
        _check(part, part.settings_on_nodes(environ), names)
    if not (repeats or job):  # else the code that runs may not be the live folder's
        dask_calls.check(spec)
    snapshot = repeats.snapshot if repeats else None
    if spec.snapshot and not (job or snapshot):
        snapshot = recording.take_snapshot(spec, names, environ)
    fresh = absolute(own.base_job_dir) / f"{spec.slug}-{new_id()}"
    job = job or JobDirectory(absolute(own.job_dir) if own.job_dir else fresh)

    judged = list(zip(after, collect.read_all(after), strict=True))
    failed = [collect.describe_failure(ref, status) for ref, status in judged if status.has_ended and status.exit_code]
    pending = [(ref, status) for ref, status in judged if not status.has_ended or status.exit_code]
    cluster = options.clusters(spec, environ)
    in_line = place.behind if place else []
    is_native = traits[0].has_queue and all(_can_queue_behind(*entry, cluster) for entry in (*pending, *in_line))
    of_scripts = [Awaited.of(ref, status) for ref, status in pending if not status.facts.record]
    if is_native and of_scripts:
        is_native = _do_nodes_have_our_python(spec)
    if is_native:
        ids, check = tuple(str(_last_id(status)) for _, status in pending), checking_command(of_scripts)
        of_sweep = tuple(str(one) for _, status in in_line for one in slurm_ids(status.facts.record))
        spec = dataclasses.replace(spec, after=ids, after_check=check if of_scripts else (), after_any=of_sweep)
    return Submission(
        spec,
        job,
        {name: _request(name, spec, job, environ) for name in names},
        Recorder(spec, names, job, environ, repeats),
        after=[ref for ref, _ in pending],
        behind=[ref for ref, _ in in_line],
        is_deferred=bool(pending or in_line) and not is_native,
        unmet=unmet_dependency(failed[0]) if failed else None,
        snapshot=snapshot,
        place=place,
    )


def _check(part: JobFile, resolved: settings.Settings, platform_names: Sequence[str]) -> None:
    """Refuse now what the nodes of one allocation would."""
    size = part.num_nodes or (values.MAX_RANKS if "ssh" in part.sections else 1)
    engine_settings.check(resolved)
    for in_file, stage in zip(part.stages, resolved.stages, strict=False):
        try:
            planning.check(stage.settings, Placement("slurm", "", "", size=size, has_broker=True))
        except BadInput as problem:
            raise in_file.item.error(f"stage {stage.name}: {problem}") from None
    for name in platform_names if resolved.sizes_itself else ():
        planning.check(resolved, Placement(name, "", "", size=part.num_nodes or 1, has_broker=True))


def _request(platform: str, spec: JobFile, job: JobDirectory, environ: Mapping[str, str]) -> Request:
    parts, module = stages.allocations(spec), platforms.named(platform)
    if len(parts) == 1 and module.TRAITS.is_remote:
        return module.request(dataclasses.replace(parts[0], submitted_in=str(job.directory)), job, environ)
    if len(parts) == 1:
        return module.request(parts[0], job, environ)
    if not module.TRAITS.has_queue:
        raise stages.refusal(parts[0], parts[1], platform)
    return chain.request(parts, job, environ)


def _last_id(status: JobStatus) -> str | None:
    """The allocation whose success is the whole job's."""
    return slurm_ids(status.facts.record)[-1] if status.facts.record else status.facts.job_id


def _can_queue_behind(ref: JobRef, status: JobStatus, cluster: str | None) -> bool:
    """Slurm waits for whole jobs on the same cluster, once they have an id."""
    record = status.facts.record
    is_in_queue = ref.is_on_slurm
    if record:
        is_in_queue = bool(_last_id(status)) and poll.traits_of(record).has_queue
    return is_in_queue and ref.scope is not Scope.CLUSTER and status.facts.cluster == cluster


def _do_nodes_have_our_python(spec: JobFile) -> bool:
    """A batch script of the user's own is judged with it, before the job that waits for it goes on."""
    return "SLURMD_NODENAME" in os.environ or not Runtime.of(stages.allocations(spec)[0]).brings_package


def begin(submission: Submission, *, wait: bool = False) -> Sending:
    """Claim the job's directory. With `wait`, the caller stays with the job until it ends."""
    job, spec = submission.job, submission.spec
    sending = Sending(job, wait)
    record: JobRecord = {"submitted": time.time(), "name": spec.name, "platform": next(iter(submission.requests))}
    record |= {"id": None, "submitter": base.identify(os.getpid())}
    if spec.stages:
        where = {stage.name: number for number, part in enumerate(stages.allocations(spec)) for stage in part.stages}
        record["stages"] = [{"name": stage.name, "allocation": where.get(stage.name)} for stage in spec.stages]
    if submission.after:
        record["after"] = [{"name": one.name, "directory": str(one.job.directory)} for one in submission.after]
    if submission.behind:
        record["in_line_behind"] = [one.name for one in submission.behind]
    if job.exists() and not collect.read_status(JobRef.of_directory(job)).has_ended:
        raise BadInput(f"a job is still using {job.directory}: stop it, or choose another job_dir.")
    try:
        if job.exists():
            submission.recorder.note_moved_aside(_move_aside(job))
        job.directory.mkdir(parents=True, exist_ok=True)
        job.write_record(record, exclusive=True)
        submission.recorder.write(record["submitted"], submission.snapshot)
        if submission.place:
            submission.place.take(job, record["submitted"])
    except FileExistsError:
        raise BadInput(f"another job or a file has taken {job.directory}: choose another job_dir.") from None
    except OSError as error:
        raise BadInput(f"cannot write to {job.directory} ({error.strerror}): set BASE_JOB_DIR.") from None
    sending.record = record
    return sending


def ref_of(sending: Sending) -> JobRef:
    return JobRef.of_submitted(sending.job, sending.record["submitted"])


def _move_aside(job: JobDirectory) -> Path:
    """A directory that the file names may hold an earlier job, whose files must not pass for this one's."""
    earlier = job.directory / f"earlier-{new_id()}"
    earlier.mkdir()
    of_later = [path.name for path in job.directory.glob(LATER_SLURM_ENDING.format("*"))]
    names: tuple[str, ...] = (
        "logs",
        SLURM_ENDING,
        *of_later,
        library.NAME,
        shipping.PACKAGE,
        skypilot.RESULT,
        vertex.LOG_CURSOR,
    )
    names += (job_records.FOLDER, history.FOLDER)
    for path in (job.output, job.stop_request, job.log_dir_note, *(job.directory / name for name in names), job.record):
        with contextlib.suppress(FileNotFoundError):
            path.rename(earlier / path.name)
    return earlier


def send(submission: Submission, sending: Sending) -> None:
    """Whatever happens here, job.json is left saying whether anything is out there."""
    try:
        if submission.unmet:
            _close(sending, submission.unmet)
        elif submission.is_deferred:
            _defer(submission, sending)
        else:
            _try_each(submission, sending)
            sending.note({"submitter": None})
    except BaseException as error:
        give_up(sending, error)
        if isinstance(error, OSError):
            raise Problem(f"the job could not be sent ({in_brief(error)}).") from None
        raise
    finally:
        if submission.place:
            submission.place.lock.close()
        submission.recorder.write_archives()


def give_up(sending: Sending, error: BaseException) -> None:
    may_be_out_there = sending.record.get("id") or "sent" in sending.record
    with contextlib.suppress(OSError):
        if may_be_out_there and not isinstance(error, BadInput):
            sending.note({"submitter": None})
        elif isinstance(error, Problem):
            _close(sending, error.outcome)
        elif isinstance(error, KeyboardInterrupt):
            _close(sending, Outcome(State.INTERRUPTED, 130, "the launch was interrupted."))
        else:
            _close(sending, cluster_failed(f"the job could not be sent ({in_brief(error)})."))


def _close(sending: Sending, outcome: Outcome) -> None:
    sending.note({"marker": poll.show_verdict(sending.job, sending.record, outcome), "submitter": None})


def _try_each(submission: Submission, sending: Sending) -> None:
    names = list(submission.requests)
    for name in names:
        sending.check_not_stopped()
        sending.has_fallback = name != names[-1]
        sending.note({"platform": name, "id": None})
        try:
            submission.requests[name].send(sending)
            return
        except NoCapacity:
            sending.note({"id": None})
    raise Problem("no place had room for the job.", "\n".join(f"  {refusal}" for refusal in sending.refusals))


def _defer(submission: Submission, sending: Sending) -> None:
    """Hand the submission to a process that outlives us. It goes through a pipe, because it holds the secrets."""
    child = base.detach(
        [sys.executable, "-m", "curator_cluster.jobs.submit.deferred"], sending.job, os.environ, subprocess.PIPE
    )
    assert child.stdin
    with child.stdin as pipe:  # the child writes nothing until it has read all, so job.json has one writer at a time
        sending.note({"submitter": base.identify(child.pid), "is_deferred": True})
        pickle.dump((submission.spec, list(submission.requests), submission.after, submission.behind, sending), pipe)
    text.log.info(f"a process on this machine waits for {submission.awaited}, and then sends the job")
