"""A node's placement: its rank, the number of nodes, and the address of rank 0."""

from __future__ import annotations

import contextlib
import getpass
import os
import secrets
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field


def hostname() -> str:
    return socket.gethostname().split(".")[0]


def user() -> str:
    """The name outside the container, where there is one."""
    with contextlib.suppress(KeyError, OSError):
        return os.environ.get("SLURM_JOB_USER") or getpass.getuser()
    return ""


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


@dataclass(frozen=True)
class Holding:
    """What a Slurm job holds: its nodes, and on this one its CPUs, GPUs and memory. 0 is unknown."""

    nodes: int = 0
    cpus: int = 0
    gpus: int = 0
    memory: int = 0


@dataclass(frozen=True)
class WorkerJobs:
    """The Slurm jobs that run the workers, for a rank 0 that runs only the scheduler."""

    script: str  # the batch script of each
    flags: list[str] = field(default_factory=list)  # for sbatch, beside the script's own directives
    threads: int = 1  # that the workers of one job are expected to have in all
    lifetime: float | None = None  # seconds after which a job is replaced, if the user has chosen that
    lifetime_stagger: float = 0  # the most by which one job's lifetime is longer or shorter
    import_paths: list[str] = field(default_factory=list)  # the owner's, because the scheduler unpickles the graphs


@dataclass(frozen=True)
class Placement:
    platform: str
    job_id: str
    attempt: str  # one cluster: a requeue or another step of the same job is another attempt
    rank: int = 0
    size: int = 1
    name: str = field(default_factory=hostname)
    names: tuple[str, ...] = ()  # of all nodes by rank, where known
    step: str = ""  # the Slurm step that we run in
    directory: str = ""  # the default job directory's name, if that is not the job id
    aliases: tuple[str, ...] = ()  # other ids that people know the job by
    task_id: str = ""  # SkyPilot's own, where it runs the job
    upload: str = ""  # the file that brought the job here, which nobody needs once the job has succeeded
    secrets_upload: str = ""  # the same for its secrets, which a job that has failed by itself needs no more either
    cluster: str = ""  # Slurm's name for the cluster, within which the id is unique
    array_size: int = 0
    outputs: tuple[str, ...] = ()  # the files that the batch script writes to

    leader: tuple[str, int] | None = None  # rank 0's host and port; None: see the shared job directory
    address: str | None = None  # how the other nodes know this one
    addresses: tuple[str, ...] = ()  # the same for every node by rank, where that is not its name
    is_behind_nat: bool = False  # `address` is none of this machine's own
    neighbour: str | None = None  # an address on the cluster's network, to choose an interface by
    login: str | None = None  # the host that users log in to

    cpus: int | None = None
    cpu_set: frozenset[int] = frozenset()  # CPUs of all this node's tasks, where there are several
    is_bound: bool = False  # the platform has tied this task to some of the CPUs
    memory: int | None = None
    gpu_ids: tuple[str, ...] | None = None  # as the whole machine numbers them; None if it hands out no GPUs
    job_holds: Holding = Holding()  # of which the fields above may be only a part
    deadline: int | None = None
    billed_since: int | None = None  # if the allocation began before us, and is ours alone

    is_whole_task: bool = False  # Slurm's task is this very process, so nothing of the user's runs after it
    is_extra_task: bool = False  # a further task on a node that already has one: it only waits for the end
    is_joiner: bool = False  # it came to a live job, which gave it `attempt` and `rank`. The rest is its own.
    batch_folder: str = ""  # under LOGDIR: where the nodes and a batch script of ours talk through plain files
    has_broker: bool = False  # Slurm can be called, by the batch script or by this node
    worker_jobs: WorkerJobs | None = None  # for `cc.Cluster(scheduler="here")`
    restarts_failures: bool = False  # the platform starts a failed node again under the same attempt
    prints_marker: bool = False  # the submitter sees our output, but none of our files
    exit_codes: Mapping[int, int] = field(default_factory=dict)  # codes that the platform would misread
    warnings: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.name} (rank {self.rank})"

    @property
    def leads(self) -> bool:
        return self.rank == 0 and not self.is_extra_task

    @property
    def is_scheduler_only(self) -> bool:
        """Whether this is a rank 0 with no workers, outside any allocation. All other nodes are then joiners."""
        return self.worker_jobs is not None

    def name_of(self, rank: int) -> str:
        return f"{self.names[rank]} (rank {rank})" if rank < len(self.names) else f"rank {rank}"
