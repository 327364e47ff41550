"""A list of hosts: one SSH connection to each, and no shared file system."""

from __future__ import annotations

import atexit
import base64
import contextlib
import functools
import json
import os
import random
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from curator_cluster import credentials, files, ranks, resources, settings, text, values
from curator_cluster.errors import BadInput, Outcome, Problem, cluster_failed
from curator_cluster.files import Json
from curator_cluster.job import Job, absolute, outcome_of
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import base, detect, hosts, links, ssh_link
from curator_cluster.platforms.base import Request, Sending, Standing
from curator_cluster.platforms.hosts import Host

DIRECTORY = "~/.curator-cluster"
FIXED_PATHS = (
    "job_dir",
    "base_job_dir",
    "log_dir",
    "scheduler_log",
    "done_marker",
)  # so that they can be fetched
PORTS = range(20000, 32768)  # above SkyPilot's Ray and below the kernel's own picks


class Fleet:
    """Open connections to a job's hosts, by rank."""

    def __init__(self, job: Job) -> None:
        self.job, self.record = job, job.record
        self.names: list[str] = [host["name"] for host in self.record["hosts"]]
        self.connections: dict[int, ssh_link.Connection] = {}
        self.errors: dict[int, str] = {}
        resources.raise_open_files()
        package = base.package()

        def connect(rank: int) -> None:
            ssh = self.record["hosts"][rank]["ssh"]
            self.connections[rank] = ssh_link.Connection(self.names[rank], ssh, self.record["python"], package)

        atexit.register(self.close)
        self.each(connect)

    def each(self, work: Callable[[int], object]) -> None:
        """Do `work` for all hosts that are still well. A failure is kept in `errors`."""

        def attempt(rank: int) -> None:
            try:
                work(rank)
            except Problem as trouble:
                self.errors[rank] = str(trouble)

        with ThreadPoolExecutor(min(len(self.names), 256)) as pool:
            list(pool.map(attempt, [rank for rank in range(len(self.names)) if rank not in self.errors]))

    def ask(self, rank: int, op: str, timeout: float = 60, **fields: object) -> Json:
        return self.connections[rank].ask(op, timeout, directory=self.record["directory"], rank=rank, **fields)

    def demand(self) -> None:
        if self.errors:
            listed = "\n".join(f"  {self.names[rank]}: {error}" for rank, error in sorted(self.errors.items()))
            bad = text.some(self.names[rank] for rank in sorted(self.errors))
            raise BadInput(f"{len(self.errors)} of {len(self.names)} hosts cannot run the job: {bad}.", listed)

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()


_fleets: dict[Path, Fleet] = {}  # kept between polls: one connection to each host serves the whole command


def request(spec: JobFile, job: Job, environ: Mapping[str, str]) -> Request:
    base.needs_run(spec)
    listed = hosts.of(spec)
    used = listed[: spec.num_nodes]
    shapes = links.between(spec.sections["ssh"].get("network"), used)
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
    record = {
        "id": job.directory.name,
        "hosts": [{"name": host.host, "ssh": _ssh_command(spec, host)} for host in used],
        "python": spec.option("ssh", "python", values.clean) or "python3",
        "directory": f"{spec.option('ssh', 'directory', values.clean) or DIRECTORY}/{job.directory.name}",
    }
    port = spec.option("ssh", "control_port", hosts.port) or random.choice(PORTS)
    variables = spec.variables(without=FIXED_PATHS)

    def send(sending: Sending) -> None:
        job.save(record)
        job.log_dir.mkdir(exist_ok=True)
        fleet = _fleets[job.directory] = Fleet(job)
        try:
            _launch(fleet, spec, used, counts, shapes, variables, port)
            if not sending.wait:
                _detach(job)
        except BaseException as error:
            _fleets.pop(job.directory).close()
            if isinstance(error, KeyboardInterrupt):  # there is no job yet to detach from
                base.keep_outcome(job, Outcome("interrupted", 130, "the launch was interrupted."))
            raise

    return Request(_describe(spec, used, counts, shapes, record), send, warnings, detach=lambda: _detach(job))


def _ssh_command(spec: JobFile, host: Host) -> list[str]:
    """The first value that ssh sees wins, so the user's options come before ours."""
    section = spec.sections["ssh"]
    words = ["ssh", "-T"]
    for flag, key in (("-F", "config"), ("-i", "key")):
        if path := spec.option("ssh", key, values.clean):
            if not absolute(path).exists():
                raise section[key].error(f"ssh.{key}: there is no {absolute(path)}.")
            words += [flag, str(absolute(path))]
    if user := host.user or spec.option("ssh", "user", hosts.user):
        words += ["-l", user]
    if port := host.port or spec.option("ssh", "port", hosts.port):
        words += ["-p", str(port)]
    if jumps := spec.option("ssh", "jump", lambda typed: [name for name in values.names(typed) if hosts.login(name)]):
        words += ["-J", ",".join(jumps)]
    options: list[str] = []
    if given := section.get("options"):
        mapping = given.value if isinstance(given.value, dict) else {}
        options = [f"{k}={v.text()}" for k, v in mapping.items()] or [
            i.text().removeprefix("-o").strip() for i in given.items()
        ]
    return [
        *words,
        *(word for option in (*options, *ssh_link.DEFAULTS) for word in ("-o", option)),
        "--",
        host.host,
    ]


def _number(spec: JobFile, counts: Sequence[int]) -> list[list[int]]:
    return ranks.assign(counts, settings.resolve(spec.cluster, {}).rank_map)


def _describe(
    spec: JobFile,
    used: Sequence[Host],
    counts: Sequence[int | None],
    shapes: Sequence[Mapping[int, links.Shape]],
    record: Json,
) -> str:
    if spec.mode == "per-gpu" and None not in counts:
        held = _number(spec, [count or 0 for count in counts])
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
        (
            *sorted((used[i].site or "any", used[j].site or "any")),
            f"{delay:g}",
            f"{rate:g}" if rate else "unlimited",
        )
        for i, own in enumerate(shapes)
        for j, (delay, rate) in own.items()
    }
    parts = [
        table,
        text.table([("site", "site", "delay_ms", "rate_gbit"), *sorted(shaped)]) if shaped else "",
    ]
    parts.append(f"# On each host, in {record['directory']}/work, by {shlex.join(record['hosts'][0]['ssh'])}")
    return "\n\n".join(filter(None, parts)) + "\n" + "\n".join(base.exports(spec.variables(without=FIXED_PATHS))) + "\n"


def _launch(
    fleet: Fleet,
    spec: JobFile,
    used: Sequence[Host],
    counts: list[int | None],
    shapes: Sequence[Mapping[int, links.Shape]],
    variables: Mapping[str, str],
    port: int,
) -> None:
    """Check all hosts, supply all, start all: each step ends everywhere before the next begins."""
    copied = [mount for mount in spec.mounts if mount.is_local]
    targets = [mount.target for mount in copied]
    addresses = [host.address or host.host for host in used]

    def check(rank: int) -> None:
        needs = base.DASK_NEEDS if spec.mode == "dask" and not spec.setup else base.NODE_NEEDS
        outside = [target for target in targets if target.startswith(("/", "~"))]
        found = fleet.ask(rank, "check", needs=needs, targets=outside, port=port if rank == 0 else None)
        addresses[rank] = used[rank].address or found["reached_on"] or addresses[rank]
        wanted = counts[rank]
        if wanted and found["gpus"] is not None and found["gpus"] < wanted:
            raise Problem(f"it has {text.count(found['gpus'], 'GPU')}, not {wanted}.")
        if spec.mode == "per-gpu" and not (found["gpus"] if wanted is None else wanted):
            raise Problem("it has no GPU, or no driver that tells: give its `gpus`, or leave it out.")
        counts[rank] = found["gpus"] if wanted is None and spec.mode == "per-gpu" else wanted

    def own_links(rank: int) -> Json:
        return {addresses[peer]: shape for peer, shape in shapes[rank].items()}

    fleet.each(check)
    fleet.each(lambda rank: shapes[rank] and fleet.ask(rank, "check_links", links=own_links(rank)))
    fleet.demand()
    if spec.mode == "per-gpu":
        _number(spec, [count or 0 for count in counts])

    with tempfile.TemporaryDirectory() as folder:
        sources = {str(index): Path(mount.source) for index, mount in enumerate(copied)}
        base.pack(
            archive := Path(folder, "files.tgz"),
            sources | ({"work": spec.workdir} if spec.workdir else {}),
            fleet.job,
        )
        text.say(f"copying {text.size(archive.stat().st_size)} to {text.count(len(used), 'host')}")

        def supply(rank: int) -> None:
            with archive.open("rb") as file:
                for chunk in iter(functools.partial(file.read, 2**21), b""):
                    fleet.ask(rank, "receive", data=base64.b64encode(chunk).decode())

        fleet.each(supply)
    fleet.each(lambda rank: fleet.ask(rank, "prepare", 600, targets=targets, links=own_links(rank)))
    fleet.demand()

    secret, job_id = credentials.new_secret(), fleet.record["id"]

    def start(rank: int) -> None:
        place = {"platform": "ssh", "job_id": job_id, "attempt": job_id, "rank": rank, "size": len(used)}
        place |= {
            "name": used[rank].host,
            "names": fleet.names,
            "leader": [addresses[0], port],
            "address": addresses[rank],
        }
        own = {detect.PLACEMENT: json.dumps(place), credentials.SECRET_VARIABLE: secret}
        own |= {} if counts[rank] is None else {"CURATOR_CLUSTER_GPUS": str(counts[rank])}
        fleet.ask(rank, "start", variables={**spec.secret_variables(), **own, **variables})

    fleet.each(start)
    fleet.demand()
    attempt = fleet.job.log_dir / "attempts" / job_id
    attempt.mkdir(parents=True, exist_ok=True)
    files.publish(attempt / "key.pem", credentials.derive(secret, job_id), mode=0o600)  # for `connect`


def _fleet(job: Job) -> Fleet:
    if job.directory not in _fleets:
        _fleets[job.directory] = Fleet(job)
    return _fleets[job.directory]


def _detach(job: Job) -> None:
    """From here on the job outlives our connections."""
    fleet = _fleet(job)
    fleet.each(lambda rank: fleet.ask(rank, "detach"))


def poll(job: Job) -> Standing:
    fleet = _fleet(job)
    running: set[int] = set()

    def local(name: str) -> Path:
        return job.output if name == "output_0.log" else job.log_dir / name

    paths = [job.output, *job.log_dir.rglob("*")]
    names = ["output_0.log", *(str(path.relative_to(job.log_dir)) for path in paths[1:])]
    sizes = {}
    for name in names:
        with contextlib.suppress(OSError):
            sizes[name] = local(name).stat().st_size

    def sync(rank: int) -> None:
        reply = fleet.ask(rank, "sync", 30, sizes=sizes)
        if reply["running"]:
            running.add(rank)
        for name, offset, encoded in reply["pieces"]:
            path, data = local(name), base64.b64decode(encoded)
            if not absolute(str(path)).is_relative_to(job.directory):
                raise Problem(f"it sent a file outside the job directory: {name!r}")
            path.parent.mkdir(parents=True, exist_ok=True)
            if offset is not None:  # at its offset, so that two commands may fetch at once
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.seek(offset)
                    file.write(data)
            elif rank == 0 or 0 in fleet.errors or not path.exists():
                files.publish(path, data)

    fleet.each(sync)
    outcome = outcome_of(job.marker())
    if running and outcome and 0 not in running:  # those that never heard the verdict
        fleet.each(lambda rank: rank in running and fleet.ask(rank, "stop", force=True))
    if running:
        return Standing("running")
    if not outcome and 0 in fleet.errors:
        _fleets.pop(job.directory).close()
        return Standing("unknown", f"{fleet.names[0]} cannot be reached: {fleet.errors[0]}")
    for key in job.log_dir.glob("attempts/*/key.pem"):
        files.remove(key)
    if outcome:
        job.save({"marker": job.marker()})
        return Standing("ended", outcome=outcome)
    return base.keep_outcome(job, cluster_failed(f"the job's processes on {fleet.names[0]} are gone, with no marker."))


def cancel(job: Job) -> None:
    fleet = _fleet(job)
    with contextlib.suppress(Problem, KeyError):
        if fleet.ask(0, "stop", force=False).get("orderly"):
            return
    fleet.each(lambda rank: fleet.ask(rank, "stop", force=True))
    if len(fleet.errors) == len(fleet.names):
        raise Problem(f"no host can be reached: {fleet.errors[0]}")
