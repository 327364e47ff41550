"""Starting a job on its hosts."""

from __future__ import annotations

import base64
import functools
from collections.abc import Mapping, Sequence

from curator_cluster import files, text
from curator_cluster.errors import Problem
from curator_cluster.jobfile import JobFile
from curator_cluster.machine.placement import Placement
from curator_cluster.plan import ranks
from curator_cluster.platforms import activation, detect, shipping
from curator_cluster.platforms.ssh import addresses, links
from curator_cluster.platforms.ssh.fleet import Fleet
from curator_cluster.platforms.ssh.hosts import Host
from curator_cluster.protocol import credentials
from curator_cluster.remote import ssh_messages as messages
from curator_cluster.settings.variables import PLACEMENT


def number_ranks(spec: JobFile, counts: Sequence[int]) -> list[list[int]]:
    return ranks.assign(counts, spec.own_settings.rank_map)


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
        found = fleet.ask(rank, messages.Check(needs, outside), messages.Checked).gpus
        wanted = counts[rank]
        if wanted and found is not None and found < wanted:
            raise Problem(f"it has {text.count(found, 'GPU')}, not {wanted}.")
        if spec.mode == "per-gpu" and wanted is None:
            counts[rank] = found
        if spec.mode == "per-gpu" and not counts[rank]:
            raise Problem("it has no GPU, or no driver that tells: give its `gpus`, or leave it out.")

    def own_links(rank: int) -> messages.Links:
        return {reached[peer].host: shape for peer, shape in shapes[rank].items()}

    fleet.each(check)
    fleet.demand()
    reached = addresses.find(fleet, used, port, spec.own_settings.ports, needs_own=bool(spec.engine))
    shaped = [rank for rank, own in enumerate(shapes) if own]
    fleet.each(lambda rank: fleet.tell(rank, messages.CheckLinks(own_links(rank))), shaped)
    fleet.demand()
    if spec.mode == "per-gpu":
        number_ranks(spec, [count or 0 for count in counts])

    with shipping.packed(spec, fleet.job, with_package=False) as archive:
        text.log.info(f"copying {text.size(archive.stat().st_size)} to {text.count(len(used), 'host')}")

        def supply(rank: int) -> None:
            with archive.open("rb") as file:
                for chunk in iter(functools.partial(file.read, 2**21), b""):
                    fleet.tell(rank, messages.Receive(base64.b64encode(chunk).decode()))

        fleet.each(supply)
    fleet.each(lambda rank: fleet.tell(rank, messages.Prepare(targets, own_links(rank)), 600))
    fleet.demand()

    secret, job_id = credentials.new_secret(), fleet.job.directory.name

    def start(rank: int) -> None:
        placement = Placement(
            "ssh",
            job_id,
            attempt=job_id,
            rank=rank,
            size=len(used),
            name=used[rank].host,
            names=tuple(fleet.names),
            leader=(reached[0].host, port),
            address=reached[rank].host,
            addresses=tuple(address.host for address in reached),
            is_behind_nat=reached[rank].is_behind_nat,
        )
        own = {PLACEMENT: detect.as_text(placement), credentials.SECRET_VARIABLE: secret}
        if counts[rank] is not None:
            own["CURATOR_CLUSTER_GPUS"] = str(counts[rank])
        fleet.tell(rank, messages.Start(activation.wrapper(spec), {**spec.secret_variables(), **own, **variables}))

    fleet.each(start)
    fleet.demand()
    attempt = fleet.job.log_dir / "attempts" / job_id
    attempt.mkdir(parents=True, exist_ok=True)
    files.publish(attempt / "key.pem", credentials.derive(secret, job_id), mode=0o600)  # for `connect`
