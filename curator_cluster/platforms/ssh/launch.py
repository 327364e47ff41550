"""Starting a job on its hosts."""

from __future__ import annotations

import base64
import functools
import json
from collections.abc import Mapping, Sequence

from curator_cluster import files, settings, text
from curator_cluster.control import credentials
from curator_cluster.errors import Problem
from curator_cluster.files import Json
from curator_cluster.jobfile import JobFile
from curator_cluster.plan import ranks
from curator_cluster.platforms import detect, launcher, shipping
from curator_cluster.platforms.ssh import addresses, links
from curator_cluster.platforms.ssh.fleet import Fleet
from curator_cluster.platforms.ssh.hosts import Host


def number_ranks(spec: JobFile, counts: Sequence[int]) -> list[list[int]]:
    return ranks.assign(counts, settings.resolve(spec.cluster, {}).rank_map)


def launch(
    fleet: Fleet,
    spec: JobFile,
    used: Sequence[Host],
    counts: list[int | None],
    shapes: Sequence[Mapping[int, links.Shape]],
    variables: Mapping[str, str],
    port: int,
) -> None:
    """Check all hosts, supply all, start all: each step ends everywhere before the next begins."""
    targets = [mount.target for mount in spec.local_mounts]

    def check(rank: int) -> None:
        outside = [target for target in targets if target.startswith(("/", "~"))]
        needs = {} if spec.activate else shipping.needs(spec)  # what `activate` brings is not there yet
        found = fleet.ask(rank, "check", needs=needs, targets=outside)
        wanted = counts[rank]
        if wanted and found["gpus"] is not None and found["gpus"] < wanted:
            raise Problem(f"it has {text.count(found['gpus'], 'GPU')}, not {wanted}.")
        if spec.mode == "per-gpu" and not (found["gpus"] if wanted is None else wanted):
            raise Problem("it has no GPU, or no driver that tells: give its `gpus`, or leave it out.")
        counts[rank] = found["gpus"] if wanted is None and spec.mode == "per-gpu" else wanted

    def own_links(rank: int) -> Json:
        return {reached[peer].host: shape for peer, shape in shapes[rank].items()}

    fleet.each(check)
    fleet.demand()
    reached = addresses.find(fleet, used, port, settings.resolve(spec.cluster, {}).ports, needs_own=spec.mode == "dask")
    fleet.each(lambda rank: shapes[rank] and fleet.ask(rank, "check_links", links=own_links(rank)))
    fleet.demand()
    if spec.mode == "per-gpu":
        number_ranks(spec, [count or 0 for count in counts])

    with shipping.packed(spec, fleet.job, with_package=False) as archive:
        text.log.info(f"copying {text.size(archive.stat().st_size)} to {text.count(len(used), 'host')}")

        def supply(rank: int) -> None:
            with archive.open("rb") as file:
                for chunk in iter(functools.partial(file.read, 2**21), b""):
                    fleet.ask(rank, "receive", data=base64.b64encode(chunk).decode())

        fleet.each(supply)
    fleet.each(lambda rank: fleet.ask(rank, "prepare", 600, targets=targets, links=own_links(rank)))
    fleet.demand()

    secret, job_id = credentials.new_secret(), fleet.job.directory.name

    def start(rank: int) -> None:
        place = {"platform": "ssh", "job_id": job_id, "attempt": job_id, "rank": rank, "size": len(used)}
        place |= {
            "name": used[rank].host,
            "names": fleet.names,
            "leader": [reached[0].host, port],
            "address": reached[rank].host,
            "addresses": [address.host for address in reached],
            "is_behind_nat": reached[rank].is_behind_nat,
        }
        own = {detect.PLACEMENT: json.dumps(place), credentials.SECRET_VARIABLE: secret}
        own |= {} if counts[rank] is None else {"CURATOR_CLUSTER_GPUS": str(counts[rank])}
        fleet.ask(
            rank, "start", wrapper=launcher.wrapper(spec), variables={**spec.secret_variables(), **own, **variables}
        )

    fleet.each(start)
    fleet.demand()
    attempt = fleet.job.log_dir / "attempts" / job_id
    attempt.mkdir(parents=True, exist_ok=True)
    files.publish(attempt / "key.pem", credentials.derive(secret, job_id), mode=0o600)  # for `connect`
