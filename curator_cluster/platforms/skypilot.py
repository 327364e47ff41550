"""SkyPilot, through its `sky` program.

A cluster bills until it is taken down, and `--down` misses a failed setup. So `sky launch` runs under
a keeper, this module as a program, which outlives the submitter and always ends with `sky down`.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from secrets import token_hex
from typing import cast

import psutil

from curator_cluster import files, text
from curator_cluster.control import credentials
from curator_cluster.errors import BadInput, Outcome, Problem, State, cluster_failed
from curator_cluster.files import Json
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobdir.state import JobRecord, SkyResult
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms import accelerators, base, launcher, shipping
from curator_cluster.platforms.base import NoCapacity, PlatformState, PlatformStatus, Request, Sending, Traits
from curator_cluster.settings import ACTIVATE, values

TRAITS = Traits(slowest_poll=2, is_remote=True, is_cloud=True)  # a question reads only files here
RESULT = "sky.json"  # from the keeper, once it is done
REMOTE_PACKAGE = f"~/.curator-cluster/{shipping.PACKAGE}"
STARTED = "curator-cluster: the nodes are up"
SETUP_FAILED = "curator-cluster: setup exited with code"
NO_ROOM = re.compile(r"ResourcesUnavailableError|Failed to provision all possible|No launchable resource found")
CANCELLED = 103
CHUNK = 2**20  # bytes of the output that are read at once
# Printed in two parts, so that SkyPilot's echo of the script is not taken for the event.
SETUP = """\
printf '%s%s\\n' {started}
{exports}(
{activate}{setup}
)
status=$?
if [ $status -ne 0 ]; then echo {failed} $status; exit $status; fi
"""
# The machines are new, so what `activate` needs may come only from the setup.
TRY_ACTIVATE = f'if (eval "${ACTIVATE}") >/dev/null 2>&1; then eval "${ACTIVATE}"; fi\n'
INSTALL = """\
{python} -c {imports} 2>/dev/null || {python} -m pip install --quiet {packages}
"""
RUN = """\
if [ -f {package} ]; then exec {python} {package} run; fi
exec {python} -m curator_cluster run
"""


def request(spec: JobFile, job: JobDirectory, environ: Mapping[str, str]) -> Request:
    base.needs_run(spec)
    named_python = spec.option("skypilot", "python", values.clean)
    python = " ".join([*map(shlex.quote, launcher.wrapper(spec)), shipping.quoted(named_python or "python3")])
    activation = launcher.variables(dataclasses.replace(spec, envs={}), named_python)  # SkyPilot sets the envs
    needs = shipping.DASK_NEEDS if spec.mode == "dask" else shipping.NODE_NEEDS  # looked for after `setup`
    task = _from_vertex(spec) if spec.vertex_spec else copy.deepcopy(spec.task)
    task["name"] = spec.slug
    if spec.num_nodes:
        task["num_nodes"] = spec.num_nodes
    if spec.workdir:
        task["workdir"] = str(spec.workdir)
    entry = accelerators.find(spec.accelerator or "")
    if entry and not any(key.startswith(("a choice", "resources.any_of", "resources.ordered")) for key in spec.given):
        task["resources"]["accelerators"] = f"{entry.name}:{spec.gpus}"
    if spec.image and "resources.image_id" in spec.given:
        task["resources"]["image_id"] = f"docker:{spec.image}"
    mounts = task["file_mounts"] = task.get("file_mounts") or {}
    mounts.update({m.target: m.source for m in spec.local_mounts if isinstance(mounts.get(m.target), str)})
    mounts[REMOTE_PACKAGE] = str(job.directory / shipping.PACKAGE)
    task["envs"] = dict(spec.envs)
    secrets = {
        **spec.secrets,
        **({credentials.SECRET_VARIABLE: credentials.new_secret()} if (spec.num_nodes or 1) > 1 else {}),
    }
    task["secrets"] = secrets
    # SkyPilot runs the setup itself: it may be what installs Python.
    task["setup"] = SETUP.format(
        started=shlex.join([STARTED[:8], STARTED[8:]]),
        exports="".join(f"{line}\n" for line in base.exports(activation)),
        activate=TRY_ACTIVATE if spec.activate else "",
        setup=f"eval {shlex.quote(spec.setup)}",
        failed=shlex.quote(SETUP_FAILED),
    ) + INSTALL.format(
        python=python, imports=shlex.quote(f"import {', '.join(needs)}"), packages=shlex.join(needs.values())
    )
    variables = {**spec.variables(without=["setup", "env", "base_job_dir"]), **activation}
    task["run"] = "\n".join(base.exports(variables)) + "\n" + RUN.format(python=python, package=REMOTE_PACKAGE)
    task = {key: value for key, value in task.items() if value not in ({}, None)}
    cluster = f"cc-{spec.slug[:16].strip('-')}-{token_hex(4)}"

    def send(sending: Sending) -> None:
        if not shutil.which("sky", path=environ.get("PATH")):
            raise BadInput("there is no `sky` on PATH here: pip install 'skypilot[gcp]', then run `sky check`.")
        files.publish(job.directory / shipping.PACKAGE, shipping.package())
        files.publish(job.directory / "task.yaml", base.as_yaml(task).encode(), mode=0o600)
        offset = job.output.stat().st_size if job.output.exists() else 0
        keeper = base.detach([sys.executable, "-m", __name__, str(job.directory), cluster, str(offset)], job, environ)
        sending.note({"id": cluster, "offset": offset, **base.identify(keeper.pid)})
        if not (sending.wait or sending.has_fallback):
            return
        text.log.info(f"SkyPilot is looking for machines; its output is in {job.output}")
        for _ in base.ticks(lambda: bool(base.running(sending.record)) and not _has_started(job, offset), 1):
            pass
        result = _result(job, sending.record)
        if result and not result["billing"] and (why := _no_room(job, offset, result)):
            sending.refusals.append(f"skypilot: {why}")
            text.log.info(sending.refusals[-1])
            raise NoCapacity(why)

    shown = {**task, "secrets": {**secrets, **spec.with_secrets_hidden().secrets}} if spec.secrets else task
    warnings = (
        spec.unhonoured("SkyPilot", [k for k in spec.given if k.startswith("resources.")]) if spec.vertex_spec else []
    )
    if spec.vertex_spec and (spec.num_nodes or 1) > 1:
        warnings.append("SkyPilot sets no CLUSTER_SPEC: the command gets RANK, WORLD_SIZE and MASTER_ADDR.")
    return Request(base.as_yaml(shown), send, warnings)


def _from_vertex(spec: JobFile) -> Json:
    resources: Json = {key: item.plain() for key, item in spec.resources.items() if key != "accelerators"}
    if spec.accelerator:
        spec.resources["accelerators"].parse(lambda typed: accelerators.named(typed, spec.gpus))
    if machine := accelerators.MACHINES.get(resources.get("instance_type", "")):
        del resources["instance_type"]  # by its size, so that SkyPilot may take an equal one that has room
        resources |= {"cpus": f"{machine.cpus}+", "memory": f"{int(machine.memory)}+"}
    if not spec.image:
        raise BadInput(f"to run on SkyPilot, {spec.path} needs an image: give containerSpec.imageUri.")
    resources |= {"infra": "gcp", "image_id": f"docker:{spec.image}"}
    mounts = {mount.target: {"source": mount.source, "mode": "MOUNT"} for mount in spec.mounts}
    return {"name": spec.slug, "resources": resources, "file_mounts": mounts}


def _last_output(job: JobDirectory, offset: int) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", files.read_end(job.output, CHUNK, offset))


def _has_started(job: JobDirectory, offset: int) -> bool:
    words, seen = STARTED.encode(), b""
    with contextlib.suppress(FileNotFoundError), job.output.open("rb") as file:
        file.seek(offset)
        while words not in seen and (chunk := file.read(CHUNK)):
            seen = seen[-len(words) :] + chunk
    return words in seen


def _result(job: JobDirectory, record: JobRecord) -> SkyResult | None:
    found = files.read_json(job.directory / RESULT)
    return cast(SkyResult, found) if found.keys() >= SkyResult.__required_keys__ else record.get("sky")


def _no_room(job: JobDirectory, offset: int, result: SkyResult) -> str | None:
    """Only a launch that failed before anything ran on a node counts, whatever the command may print."""
    if result["status"] != 1 or result["stopped"] or _has_started(job, offset) or base.printed_verdict(job, offset):
        return None
    lines = reversed(_last_output(job, offset).splitlines())
    return next((line.strip() for line in lines if NO_ROOM.search(line)), None)


def poll(job: JobDirectory, record: JobRecord) -> PlatformStatus:
    offset = record.get("offset", 0)
    if base.running(record):
        if _has_started(job, offset):
            return PlatformStatus(PlatformState.RUNNING)
        return PlatformStatus(PlatformState.QUEUED, "SkyPilot is provisioning")
    # The first release's keeper leaves its result in job.json, perhaps since that was read.
    result = _result(job, job.read_record())
    if not result and record.get("host") != hostname():
        return PlatformStatus(PlatformState.UNKNOWN, f"it was submitted from {record.get('host')}")
    if not result:
        return PlatformStatus(
            PlatformState.UNKNOWN, f"its keeper was killed, and cluster {record['id']} may be billing: run `stop`"
        )
    outcome, output = base.printed_verdict(job, offset), _last_output(job, offset)
    if not outcome or (outcome.exit_code == 0) != (result["status"] == 0):
        tail = "\n".join(line[:300] for line in output.splitlines()[-8:])
        if code := re.search(re.escape(SETUP_FAILED) + r" (\d+)", output):
            outcome = Outcome(State.FAILED, int(code[1]), f"setup exited with code {code[1]}.")
        elif result["stopped"] or result["status"] == CANCELLED:
            outcome = Outcome(State.INTERRUPTED, 143, "the job was cancelled.")
        else:
            why = _no_room(job, offset, result) or f"`sky launch` exited with code {result['status']}."
            outcome = cluster_failed(why, tail)
    if result["billing"]:
        warning = f"cluster {record['id']} could not be taken down and may be billing: run `sky down {record['id']}`"
        outcome = Outcome(State.FAILED, outcome.exit_code or 125, outcome.adding(f", but {warning}").reason)
    return PlatformStatus(PlatformState.ENDED, outcome=outcome)


def cancel(job: JobDirectory, record: JobRecord) -> None:
    if keeper := base.running(record):
        with contextlib.suppress(psutil.NoSuchProcess):
            keeper.terminate()
    elif not _result(job, record):
        _finish(job, str(record["id"]), CANCELLED, stopped=True)


def _finish(job: JobDirectory, cluster: str, status: int, *, stopped: bool) -> None:
    files.remove(job.directory / "task.yaml")  # it holds the secrets
    result: SkyResult = {"status": status, "stopped": stopped, "billing": not _take_down(cluster)}
    files.publish_json(job.directory / RESULT, dict(result))


def _take_down(cluster: str) -> bool:
    """`sky down` can print a failure and still exit 0, so the list of clusters has the last word."""
    for _ in range(3):
        with contextlib.suppress(Problem):
            done = base.call(["sky", "down", "--yes", cluster], 1200)
            listed = base.call(["sky", "status", "--output", "json"], 300)
            if f'"{cluster}"' not in listed.stdout and not (listed.returncode and done.returncode):
                return True
            text.log.warning(f"`sky down {cluster}` left the cluster up: {(done.stderr or done.stdout).strip()}")
    return False


def keep(job: JobDirectory, cluster: str, offset: int) -> None:
    task = job.directory / "task.yaml"
    stopped = False

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True

    signal.signal(signal.SIGTERM, stop)
    status = 1
    try:
        # --down is for the case that this machine goes away.
        launch = subprocess.Popen(["sky", "launch", "--yes", "--down", "--cluster", cluster, str(task)])
        for _ in base.ticks(lambda: launch.poll() is None and not stopped, 0.5):
            pass
        if launch.poll() is None:
            with contextlib.suppress(Problem, subprocess.TimeoutExpired):
                if _has_started(job, offset):  # let the command have its grace period
                    base.call(["sky", "cancel", "--yes", "--all", cluster], 120)
                    launch.wait(60)
            launch.kill()
        status = launch.wait()
    finally:
        _finish(job, cluster, status, stopped=stopped)


if __name__ == "__main__":
    text.show_log()
    keep(JobDirectory(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
