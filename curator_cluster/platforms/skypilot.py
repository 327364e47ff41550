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

from curator_cluster import files, text
from curator_cluster.control import credentials
from curator_cluster.errors import BadInput, Outcome, Problem, State, cluster_failed
from curator_cluster.files import Json
from curator_cluster.jobdir.job import Job
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms import accelerators, base, launcher, shipping
from curator_cluster.platforms.base import NoCapacity, PlatformState, PlatformStatus, Request, Sending
from curator_cluster.settings import ACTIVATE, values

REMOTE_PACKAGE = f"~/.curator-cluster/{shipping.PACKAGE}"
STARTED = "curator-cluster: the nodes are up"
SETUP_FAILED = "curator-cluster: setup exited with code"
NO_ROOM = re.compile(r"ResourcesUnavailableError|Failed to provision all possible|No launchable resource found")
CANCELLED = 103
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


def request(spec: JobFile, job: Job, environ: Mapping[str, str]) -> Request:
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
        job.save({"id": cluster, "offset": offset, "sky": None})
        base.detach([sys.executable, "-m", __name__, str(job.directory)], job, environ)
        if not (sending.wait or sending.has_fallback):
            return
        text.say(f"SkyPilot is looking for machines; its output is in {job.output}")
        for _ in base.ticks(lambda: bool(base.detached(job)) and STARTED not in _output(job), 1):
            pass
        if (why := _no_room(job)) and (result := job.record["sky"]) and not result["billing"]:
            sending.refusals.append(f"skypilot: {why}")
            text.say(sending.refusals[-1])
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


def _output(job: Job) -> str:
    with job.output.open("rb") as file:
        file.seek(job.record["offset"])
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", file.read().decode(errors="replace"))


def _no_room(job: Job) -> str | None:
    """Only a launch that failed before anything ran on a node counts, whatever the command may print."""
    output, result = _output(job), job.record.get("sky")
    if not result or result["status"] != 1 or result["stopped"] or STARTED in output or base.marker_in(output):
        return None
    return next((line.strip() for line in reversed(output.splitlines()) if NO_ROOM.search(line)), None)


def poll(job: Job) -> PlatformStatus:
    record = job.record
    if record.get("host") != hostname() and not record.get("sky"):
        return PlatformStatus(PlatformState.UNKNOWN, f"it was submitted from {record.get('host')}")
    if base.detached(job):
        return (
            PlatformStatus(PlatformState.RUNNING)
            if STARTED in _output(job)
            else PlatformStatus(PlatformState.QUEUED, "SkyPilot is provisioning")
        )
    result, output = job.record.get("sky"), _output(job)
    if not result:
        return PlatformStatus(
            PlatformState.UNKNOWN, f"its keeper was killed, and cluster {record['id']} may be billing: run `stop`"
        )
    outcome = base.marker_in(output)
    if not outcome or (outcome.exit_code == 0) != (result["status"] == 0):
        tail = "\n".join(output.splitlines()[-8:])
        if code := re.search(re.escape(SETUP_FAILED) + r" (\d+)", output):
            outcome = Outcome(State.FAILED, int(code[1]), f"setup exited with code {code[1]}.")
        elif result["stopped"] or result["status"] == CANCELLED:
            outcome = Outcome(State.INTERRUPTED, 143, "the job was cancelled.")
        else:
            outcome = cluster_failed(_no_room(job) or f"`sky launch` exited with code {result['status']}.", tail)
    if result["billing"]:
        warning = f"cluster {record['id']} could not be taken down and may be billing: run `sky down {record['id']}`"
        outcome = Outcome(State.FAILED, outcome.exit_code or 125, outcome.adding(f", but {warning}").reason)
    return base.keep_outcome(job, outcome)


def cancel(job: Job) -> None:
    if keeper := base.detached(job):
        keeper.terminate()
    else:
        job.save({"sky": {"status": CANCELLED, "stopped": True, "billing": not _take_down(str(job.record["id"]))}})


def _take_down(cluster: str) -> bool:
    """`sky down` can print a failure and still exit 0, so the list of clusters has the last word."""
    for _ in range(3):
        with contextlib.suppress(Problem):
            done = base.call(["sky", "down", "--yes", cluster], 1200)
            listed = base.call(["sky", "status", "--output", "json"], 300)
            if f'"{cluster}"' not in listed.stdout and not (listed.returncode and done.returncode):
                return True
            text.say(f"`sky down {cluster}` left the cluster up: {(done.stderr or done.stdout).strip()}")
    return False


def keep(job: Job) -> None:
    cluster, task = str(job.record["id"]), job.directory / "task.yaml"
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
                if STARTED in _output(job):  # let the command have its grace period
                    base.call(["sky", "cancel", "--yes", "--all", cluster], 120)
                    launch.wait(60)
            launch.kill()
        status = launch.wait()
    finally:
        files.remove(task)  # it holds the secrets
        job.save({"sky": {"status": status, "stopped": stopped, "billing": not _take_down(cluster)}})


if __name__ == "__main__":
    keep(Job(Path(sys.argv[1])))
