"""Plans a job whose scheduler runs on this machine, and whose workers run in Slurm jobs of their own.

To all that follows it, it is a local job. Its rank 0 has no workers, and asks Slurm for joiners.
"""

from __future__ import annotations

import dataclasses
import os
import sys
import sysconfig
from dataclasses import dataclass

from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import Layout
from curator_cluster.jobfile import JobFile
from curator_cluster.jobs.submit import submitter
from curator_cluster.jobs.submit.submitter import Submission
from curator_cluster.machine import network
from curator_cluster.machine.placement import Placement, WorkerJobs, hostname
from curator_cluster.plan import environment
from curator_cluster.platforms import local
from curator_cluster.platforms.base import Request, Sending
from curator_cluster.platforms.slurm.worker_job import OwnLines, WorkerJob
from curator_cluster.provenance.environments import is_code_folder
from curator_cluster.settings import Settings, paths

SIZING = ("min_nodes", "max_nodes", "release_idle")  # the owner asks for these once the scheduler is up


@dataclass(frozen=True)
class Extras:
    """What only `SLURMCluster` can say."""

    lines: OwnLines | None = None
    scheduler_interface: str | None = None
    lifetime: float | None = None
    lifetime_stagger: float = 0
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # for the scheduler


def plan(spec: JobFile, extras: Extras) -> tuple[Submission, WorkerJob]:
    environ = environment.outside_any_job(os.environ) | extras.variables
    settings = {name: value for name, value in spec.cluster.items() if name not in SIZING}
    of_rank_0 = dataclasses.replace(spec, num_nodes=None, activate="", cluster=settings)
    submission = submitter.plan(of_rank_0, ["local"])
    job, name = submission.job, submission.job.directory.name
    placement = Placement("local", name, attempt=name)
    own = of_rank_0.settings_on_nodes(environ, {"CURATOR_CLUSTER_JOB_DIR": paths.literal(job.directory)})
    expanded = own.less_those_of_workers().expanded(environ)
    if expanded.errors:
        raise BadInput(f"{' '.join(expanded.errors)} The scheduler needs that path here, outside any Slurm job.")
    worker_job = WorkerJob(spec, job, Layout.of(expanded, placement, spec.workdir), environ, extras.lines)
    jobs = WorkerJobs(
        str(worker_job.path),
        worker_job.flags,
        worker_job.node.threads or 1,
        extras.lifetime,
        extras.lifetime_stagger,
        _own_import_paths(),
    )
    address = _address(extras.scheduler_interface or own.interface, worker_job.some_host)
    placement = dataclasses.replace(placement, has_broker=True, worker_jobs=jobs, address=address)
    placement = dataclasses.replace(placement, cluster=worker_job.cluster or "")
    start = local.request(of_rank_0, job, worker_job.environ, placement)

    def send(sending: Sending) -> None:
        worker_job.write()
        start.send(sending)

    requests = {"local": Request(worker_job.script, send, worker_job.warnings)}
    recorder = dataclasses.replace(submission.recorder, spec=spec, platform_names=["slurm"])
    return dataclasses.replace(submission, requests=requests, recorder=recorder), worker_job


def _own_import_paths() -> list[str]:
    """The folders of the user's own modules."""
    standard = sysconfig.get_path("stdlib")
    folders = dict.fromkeys([*map(os.path.abspath, sys.path), os.getcwd()])
    return [one for one in folders if os.path.isdir(one) and is_code_folder(one) and not one.startswith(standard)]


def _address(interface: str | None, compute_node: str | None) -> str:
    """A login host's name often leads to its public side, so the route to a compute node comes first."""
    known = network.interfaces()
    if not interface:
        routed = network.route_to(network.resolve(compute_node))
        if routed and not network.is_loopback(routed):
            return routed
        return network.own_address(Settings(), Placement("slurm", "", ""))
    if address := network.first_match(interface, known):
        return address
    listed = network.in_words(known)
    raise BadInput(
        f"interface={interface!r}: the scheduler runs on {hostname()}, which has only {listed}. The scheduler and the "
        "workers must reach each other, so leave `interface` out, or run your Python on a machine that has it. If the "
        f"site routes between the two networks, name both, as in interface='{interface},{[*known][-1]}'."
    )
