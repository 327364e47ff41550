"""A list of hosts: one SSH connection to each, and no shared file system."""

from __future__ import annotations

import random
import shlex
from collections.abc import Mapping, Sequence

from curator_cluster import text
from curator_cluster.jobdir.job import JobDirectory, absolute
from curator_cluster.jobdir.state import JobRecord
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import activation, base, shipping
from curator_cluster.platforms.base import Request, Sending, Traits
from curator_cluster.platforms.ssh import connection, fleet, hosts, launch, links, options
from curator_cluster.platforms.ssh.fleet import cancel, poll
from curator_cluster.platforms.ssh.hosts import Host
from curator_cluster.settings import paths, values

__all__ = ["TRAITS", "cancel", "poll", "request"]

TRAITS = Traits(slowest_poll=2, is_remote=True)  # a question also fetches the logs
DIRECTORY = "~/.curator-cluster"
FIXED_PATHS = ("job_dir", "base_job_dir", "log_dir", "scheduler_log", "done_marker")  # so that they can be fetched
PORTS = range(20000, 32768)  # above SkyPilot's Ray and below the kernel's own picks


def request(spec: JobFile, job: JobDirectory, environ: Mapping[str, str]) -> Request:
    base.needs_run(spec)
    base.needs_no_skypilot(spec)
    listed = hosts.of(spec)
    used = listed[: spec.num_nodes]
    shapes = links.between(spec.sections["ssh"].get("network"), used)
    if any(host.gpus is None for host in used):
        base.needs_gpus(spec, "an SSH fleet")
    counts = [host.gpus if host.gpus is not None else spec.gpus or None for host in used]
    warnings = spec.unhonoured("an SSH fleet", ["file_mounts", "resources.accelerators"])
    warnings += [
        f"{m.item.where}an SSH fleet cannot provide {m.target}: only local files are copied."
        for m in spec.mounts
        if not m.is_local
    ]
    warnings += [
        f"cluster.{name} is ignored on the hosts: see ssh.directory."
        for name in FIXED_PATHS[2:]
        if name in spec.cluster
    ]
    if len(used) < len(listed):
        warnings.append(f"num_nodes is {len(used)}, so the other {len(listed) - len(used)} hosts are unused.")
    parent = spec.option("ssh", "directory", values.clean) or DIRECTORY
    record: JobRecord = {
        "hosts": [{"name": host.host, "ssh": _ssh_command(spec, host)} for host in used],
        "python": spec.option("ssh", "python", values.clean) or "python3",
        "directory": f"{parent}/{paths.literal(job.directory.name)}",
    }
    ports = spec.own_settings.ports
    port = spec.option("ssh", "control_port", hosts.port) or random.choice(ports.all if ports else PORTS)
    python = spec.option("ssh", "python", values.clean)
    variables = {**spec.variables(without=FIXED_PATHS), **activation.variables(spec, python)}

    def send(sending: Sending) -> None:
        sending.note(record)
        job.log_dir.mkdir(exist_ok=True)
        try:
            launch.launch(fleet.of(job, record), spec, used, counts, shapes, variables, port)
            sending.note({"id": job.directory.name})  # only now, or a poll would find no process and end the job
            if not sending.wait:
                fleet.detach(job, record)
        except BaseException:
            fleet.hang_up(job)
            sending.record["id"] = None
            raise

    shown = f"{_describe(spec, used, counts, shapes, record)}\n{shipping.as_comments(spec, job)}"
    shown += "".join(f"{line}\n" for line in base.exports(variables))
    return Request(shown, send, warnings, detach=lambda: fleet.detach(job, record))


def _ssh_command(spec: JobFile, host: Host) -> list[str]:
    """The first value that ssh sees wins, so the user's options come before ours."""
    section = spec.sections["ssh"]
    argv = ["ssh", "-T"]
    for flag, key in (("-F", "config"), ("-i", "key")):
        if path := spec.option("ssh", key, values.clean):
            if not absolute(path).exists():
                raise section[key].error(f"ssh.{key}: there is no {absolute(path)}.")
            argv += [flag, str(absolute(path))]
    if user := host.user or spec.option("ssh", "user", hosts.user):
        argv += ["-l", user]
    if port := host.port or spec.option("ssh", "port", hosts.port):
        argv += ["-p", str(port)]
    if jumps := spec.option("ssh", "jump", lambda typed: [name for name in values.names(typed) if hosts.login(name)]):
        argv += ["-J", ",".join(jumps)]
    own = options.of(section["options"]) if "options" in section else []
    return [*argv, *(word for option in (*own, *connection.DEFAULTS) for word in ("-o", option)), "--", host.host]


def _describe(
    spec: JobFile,
    used: Sequence[Host],
    counts: Sequence[int | None],
    shapes: Sequence[Mapping[int, links.Shape]],
    record: JobRecord,
) -> str:
    if spec.mode == "per-gpu" and None not in counts:
        held = launch.number_ranks(spec, [count or 0 for count in counts])
        rows = sorted(
            (rank, host.host, gpu, host.site or "")
            for host, own in zip(used, held, strict=True)
            for gpu, rank in enumerate(own)
        )
        table = text.table([("rank", "host", "GPU", "site"), *rows])
    else:
        gpus = ("found at launch" if count is None else count for count in counts)
        nodes = (
            (i, h.host, h.address or h.host, n, h.site or "") for i, (h, n) in enumerate(zip(used, gpus, strict=True))
        )
        table = text.table([("node", "host", "address", "GPUs", "site"), *nodes])
    shaped = {
        (*sorted((used[i].site or "any", used[j].site or "any")), f"{delay:g}", f"{rate:g}" if rate else "unlimited")
        for i, own in enumerate(shapes)
        for j, (delay, rate) in own.items()
    }
    parts = [table, text.table([("site", "site", "delay_ms", "rate_gbit"), *sorted(shaped)]) if shaped else ""]
    parts.append(f"# On each host, in {record['directory']}/work, by {shlex.join(record['hosts'][0]['ssh'])}")
    return "\n\n".join(filter(None, parts))
