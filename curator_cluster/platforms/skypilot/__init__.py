"""SkyPilot, through its `sky` program.

A cluster bills until it is taken down, and `--down` misses a failed setup. So `sky launch` runs under
a supervisor, which outlives the submitter, follows the job through lost connections, and ends with `sky down`.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping
from secrets import token_hex
from typing import cast

from curator_cluster import files, pauses, text
from curator_cluster.errors import BadInput, Outcome, State, cluster_failed
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobdir.state import JobRecord, SkyResult
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms import base, shipping
from curator_cluster.platforms.base import NoCapacity, PlatformState, PlatformStatus, Request, Sending, Traits
from curator_cluster.platforms.skypilot import output, sky, supervisor, task
from curator_cluster.platforms.skypilot.supervisor import RESULT

__all__ = ["RESULT", "TRAITS", "cancel", "poll", "request"]

TRAITS = Traits(slowest_poll=2, is_remote=True, is_cloud=True)  # a question reads only files here
NO_ROOM = re.compile(r"ResourcesUnavailableError|Failed to provision all possible|No launchable resource found")


def request(spec: JobFile, job: JobDirectory, environ: Mapping[str, str]) -> Request:
    base.needs_run(spec)
    content, warnings = task.build(spec, job)
    cluster = f"cc-{spec.slug[:16].strip('-')}-{token_hex(4)}"

    def send(sending: Sending) -> None:
        if not shutil.which("sky", path=environ.get("PATH")):
            raise BadInput("there is no `sky` on PATH here: pip install 'skypilot[gcp]', then run `sky check`.")
        content["file_mounts"] |= task.mounts_of_code(spec, job)
        files.publish(job.directory / shipping.PACKAGE, shipping.package())
        files.publish(job.directory / supervisor.TASK, base.as_yaml(content).encode(), mode=0o600)
        offset = job.output.stat().st_size if job.output.exists() else 0
        pid = supervisor.start(job, cluster, offset, {**environ, **spec.secret_variables()})
        sending.note({"id": cluster, "offset": offset, **base.identify(pid)})
        if not (sending.wait or sending.has_fallback):
            return
        text.log.info(f"SkyPilot is looking for machines; its output is in {job.output}")
        for _ in pauses.polling(
            lambda: bool(base.running(sending.record)) and not output.has_started(job, offset), longest=1
        ):
            pass
        result = _result(job, sending.record)
        if result and not result["billing"] and (why := _no_room(job, offset, result)):
            sending.refusals.append(f"skypilot: {why}")
            text.log.info(sending.refusals[-1])
            raise NoCapacity(why)

    hidden = {name: "<hidden>" if name in spec.secrets else value for name, value in content.get("secrets", {}).items()}
    return Request(base.as_yaml({**content, "secrets": hidden} if hidden else content), send, warnings)


def _result(job: JobDirectory, record: JobRecord) -> SkyResult | None:
    found = files.read_json(job.directory / RESULT)
    return cast(SkyResult, found) if found.keys() >= SkyResult.__required_keys__ else record.get("sky")


def _no_room(job: JobDirectory, offset: int, result: SkyResult) -> str | None:
    """Only a launch that failed before anything ran on a node counts, whatever the command may print."""
    if result["status"] != sky.ERROR or result["stopped"]:
        return None
    if output.has_started(job, offset) or base.printed_verdict(job, offset):
        return None
    lines = reversed(output.end(job, offset).splitlines())
    return next((line.strip() for line in lines if NO_ROOM.search(line)), None)


def poll(job: JobDirectory, record: JobRecord) -> PlatformStatus:
    offset = record.get("offset", 0)
    if base.running(record):
        if output.has_started(job, offset):
            return PlatformStatus(PlatformState.RUNNING)
        return PlatformStatus(PlatformState.QUEUED, "SkyPilot is provisioning")
    result = _result(job, record)
    if not result and record.get("host") != hostname():
        return PlatformStatus(PlatformState.UNKNOWN, f"it was submitted from {record.get('host')}")
    if not result:
        return PlatformStatus(
            PlatformState.UNKNOWN, f"its supervisor was killed, and cluster {record['id']} may be billing: run `stop`"
        )
    outcome = base.printed_verdict(job, offset)
    if not outcome or (result["status"] in sky.ENDED and (outcome.exit_code == 0) != (result["status"] == 0)):
        outcome = _outcome(job, offset, result)
    if result["billing"]:
        warning = f"cluster {record['id']} could not be taken down and may be billing: run `sky down {record['id']}`"
        outcome = Outcome(State.FAILED, outcome.exit_code or 125, text.extended(outcome.reason, f", but {warning}"))
    return PlatformStatus(PlatformState.ENDED, outcome=outcome)


def _outcome(job: JobDirectory, offset: int, result: SkyResult) -> Outcome:
    """For a job whose rank 0 has printed no verdict."""
    printed = output.end(job, offset)
    if code := re.search(re.escape(output.SETUP_FAILED) + r" (\d+)", printed):
        return Outcome(State.FAILED, int(code[1]), f"setup exited with code {code[1]}.")
    if result["stopped"] or result["status"] == sky.CANCELLED:
        return Outcome(State.INTERRUPTED, 143, "the job was cancelled.")
    if result["status"] == sky.SUCCEEDED:
        return Outcome(State.SUCCEEDED, 0, "SkyPilot ended the job as SUCCEEDED, but the end of its output is lost.")
    why = _no_room(job, offset, result) or f"`sky launch` exited with code {result['status']}."
    if result["status"] == sky.NOT_FOUND:
        why = "its cluster was preempted, or went down while out of reach, so SkyPilot cannot tell how the job ended."
    return cluster_failed(why, "\n".join(line[:300] for line in printed.splitlines()[-8:]))


def cancel(job: JobDirectory, record: JobRecord) -> None:
    if not base.terminate(record) and not _result(job, record):
        supervisor.finish(job, str(record["id"]), sky.CANCELLED, stopped=True)
