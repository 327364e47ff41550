"""Reads a node's placement from its platform's variables.

These live apart from the platforms' `submit` halves because every node runs them as it starts.
"""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
from collections.abc import Mapping

from curator_cluster.errors import BadInput
from curator_cluster.machine.placement import Placement, WorkerJobs, new_id
from curator_cluster.settings import Settings
from curator_cluster.settings.variables import PLACEMENT, SECRETS_UPLOAD, UPLOAD
from curator_cluster.slurm import scontrol
from curator_cluster.slurm.variables import slurm

Environ = Mapping[str, str]

CONTROL_PORT = 8785  # beside Dask's usual ports, which SkyPilot's Ray leaves alone
VERTEX_PORT = 2222
VERTEX_RETRIES = (6, 11, 134, 139)  # Vertex AI answers these exit codes by running the whole job again


def locate(environ: Environ) -> Placement:
    for platform in (submitted, vertex, skypilot, slurm):  # SkyPilot may itself be running on Slurm
        try:
            placement = platform(environ)
            if placement and not 0 <= placement.rank < placement.size:
                raise ValueError(f"rank {placement.rank} of {placement.size}")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"the variables of {platform.__name__} do not describe this node ({error!r})"
            raise BadInput(f"{reason}: unset them to run on this machine alone.") from None
        if placement:
            return placement
    job_id = new_id()
    return Placement("local", job_id, job_id)


def refine(placement: Placement, settings: Settings, environ: Environ) -> Placement:
    """What depends on the settings, or takes a question to the platform."""
    if placement.platform == "skypilot" and placement.leader and settings.ports:
        return dataclasses.replace(placement, leader=(placement.leader[0], settings.ports.low))
    # The controller is the whole site's, so the other ranks ask only if they have a command to warn.
    lacks_deadline = settings.warn_before and not (settings.has_cluster or settings.deadline or placement.deadline)
    if placement.platform == "slurm" and not placement.is_extra_task and (placement.rank == 0 or lacks_deadline):
        has_broker = bool(placement.step and (placement.batch_folder or shutil.which("scontrol")))
        return scontrol.complete(dataclasses.replace(placement, has_broker=has_broker), environ)
    return placement


def as_text(placement: Placement) -> str:
    """A placement as text, for `submitted` to read. What is at its default is left out."""
    defaults = vars(Placement("", "", "", name=""))
    given = {name: value for name, value in vars(placement).items() if value != defaults[name]}
    return json.dumps(given, default=vars)


def submitted(environ: Environ) -> Placement | None:
    """On SSH hosts and on this machine, `submit` itself says who is who."""
    if PLACEMENT not in environ:
        return None
    fields = json.loads(environ[PLACEMENT])
    fields.update({name: tuple(value) for name, value in fields.items() if isinstance(value, list)})
    if "worker_jobs" in fields:
        fields["worker_jobs"] = WorkerJobs(**fields["worker_jobs"])
    return Placement(**fields)


def vertex(environ: Environ) -> Placement | None:
    if not environ.get("CLUSTER_SPEC"):
        return None
    spec = json.loads(environ["CLUSTER_SPEC"])
    # With one replica the only pool is "chief", which sorts before "workerpool0" as it should.
    endpoints = {}
    for pool, hosts in sorted(spec["cluster"].items()):
        endpoints.update({f"{pool}-{index}": host for index, host in enumerate(hosts)})
    names = tuple(endpoints)
    rank = names.index(f"{spec['task']['type']}-{int(spec['task'].get('index', 0))}")
    host, colon, port = endpoints[names[0]].rpartition(":")
    if not colon:
        host, port = endpoints[names[0]], VERTEX_PORT
    job_id = _file_name(environ.get("CLOUD_ML_JOB_ID") or host)
    return Placement(
        "vertex",
        job_id,
        attempt=job_id,
        rank=rank,
        size=len(names),
        name=names[rank],
        names=names,
        leader=(host, int((spec.get("open_ports") or [port])[0])),  # only declared ports pass through the name
        address=endpoints[names[rank]].rpartition(":")[0],
        addresses=tuple(endpoint.rpartition(":")[0] or endpoint for endpoint in endpoints.values()),
        upload=environ.get(UPLOAD, ""),
        secrets_upload=environ.get(SECRETS_UPLOAD, ""),
        restarts_failures=True,
        prints_marker=True,
        exit_codes=dict.fromkeys(VERTEX_RETRIES, 1),
    )


def skypilot(environ: Environ) -> Placement | None:
    if "SKYPILOT_NODE_RANK" not in environ:
        return None
    addresses, rank = environ["SKYPILOT_NODE_IPS"].split(), int(environ["SKYPILOT_NODE_RANK"])
    job_id = _file_name(environ.get("SKYPILOT_TASK_ID") or "skypilot")
    return Placement(
        "skypilot",
        job_id,
        attempt=job_id,
        rank=rank,
        size=len(addresses),
        names=tuple(addresses),
        task_id=environ.get("SKYPILOT_TASK_ID", ""),
        leader=(addresses[0], CONTROL_PORT),
        address=addresses[rank],
        prints_marker=True,
    )


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[-120:]
