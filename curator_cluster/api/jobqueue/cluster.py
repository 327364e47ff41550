"""`SLURMCluster` itself."""

from __future__ import annotations

import os
from typing import Any

import dask.config

from curator_cluster.api.cluster import QUEUE_TIMEOUT, Adapting, Cluster
from curator_cluster.api.jobqueue import translation
from curator_cluster.api.jobqueue.arguments import Arguments, BadArgument
from curator_cluster.errors import BadInput
from curator_cluster.protocol.reports import NodeInfo


class SLURMCluster(Cluster):
    """dask-jobqueue's `SLURMCluster`, with its arguments, its units and its jobqueue.yaml.

    One job has `cores` and `memory`, which are cut into `processes` workers. `queue`, `account`, `walltime`, `job_cpu`,
    `job_mem`, `job_name`, `log_directory`, `job_extra_directives` and `job_directives_skip` make its directives, and
    `shebang`, `job_script_prologue` and `python` the rest of its script. `interface`, `protocol`, `local_directory`,
    `death_timeout`, `worker_command` and `worker_extra_args` describe the workers, and `scheduler_options` the
    scheduler. `cluster={...}` takes the settings of a job file, and `slurm={"image": ...}` a container.

    An argument that cannot be honoured raises a `ValueError` that names it. The rest is `Cluster(scheduler="here")`.
    """

    def __init__(
        self,
        n_workers: int = 0,
        *,
        name: str | None = None,
        config_name: str | None = None,
        silence_logs: str | int | None = None,
        asynchronous: bool = False,
        loop: Any = None,
        **arguments: Any,
    ) -> None:
        try:
            self._arguments = Arguments(arguments, config_name)
            plan = translation.plan(self._arguments, n_workers, name, silence_logs)
        except BadInput as problem:
            raise BadArgument(problem.outcome.reason, problem.outcome.detail) from None
        if logs := self._arguments.word("log_directory"):
            os.makedirs(os.path.expanduser(logs), exist_ok=True)
        self._open(plan, QUEUE_TIMEOUT, asynchronous, loop)

    @property
    def job_header(self) -> str:
        """The #SBATCH lines of `job_script()`."""
        assert self._plan.worker_job
        return "\n".join(self._plan.worker_job.header)

    @property
    def job_name(self) -> str | None:
        return self._arguments.word("job_name")

    def adapt(self, **options: Any) -> Adapting:
        """As `Cluster.adapt`, but a job goes after Dask's own time of idleness: 3 times an `interval` of a second."""
        defaults = {key: dask.config.get(f"distributed.adaptive.{key}") for key in ("interval", "wait_count")}
        return super().adapt(**defaults | {key: value for key, value in options.items() if value is not None})

    def _typical_node(self) -> NodeInfo:
        """By `cores`, `memory` and `processes`, whatever Slurm grants."""
        assert self._plan.worker_job
        return self._plan.worker_job.node
