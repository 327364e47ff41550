"""The batch script of a worker job: a joiner, for a rank 0 that runs only the scheduler.

It names the attempt that it joins, and gets the job's settings and secrets from there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.errors import Problem
from curator_cluster.jobdir.job import JobDirectory, Layout
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import base
from curator_cluster.platforms.slurm import batch_script, options, warnings_for
from curator_cluster.platforms.slurm.batch_script import Runtime
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import values
from curator_cluster.settings.variables import JOIN, PREFIX
from curator_cluster.slurm import hostlist, queue, worker_jobs


@dataclass(frozen=True)
class OwnLines:
    """The user's own lines of the script, in place of those that a job file's `slurm` section would give."""

    shebang: str
    directives: Sequence[str]  # each without its "#SBATCH"
    skipped: Sequence[str]  # a directive of ours that holds one of these is left out
    prologue: Sequence[str]
    python: str | None  # shell text
    partition: str | None
    node: NodeInfo  # the workers of one job


class WorkerJob:
    def __init__(
        self, spec: JobFile, job: JobDirectory, layout: Layout, environ: Mapping[str, str], own: OwnLines | None
    ) -> None:
        self.spec, self.job, self.layout, self.own = dataclasses.replace(spec, num_nodes=1), job, layout, own
        self.runtime = Runtime.of(spec)
        if own and own.python:
            self.runtime = dataclasses.replace(self.runtime, brings_package=True)
        self.path, self.cluster = job.directory / worker_jobs.SCRIPT, options.clusters(spec, environ)
        # A job that ends is replaced by a new one, so Slurm need not requeue it.
        ours = {"output": str(layout.log_dir).replace("%", "%%") + "/joiner_%j.log", "no-requeue": None}
        if own:
            asked: options.Options = {}
            kept = [line for line in batch_script.directives(ours) if not any(word in line for word in own.skipped)]
            self.header, self.flags = [*kept, *(f"#SBATCH {line}" for line in own.directives)], []
        else:
            asked = options.of(self.spec, job, environ) | ours
            asked = {name: value for name, value in asked.items() if name not in ("requeue", "no-kill")}
            self.header, self.flags = batch_script.directives(asked), options.flags(asked)
        self.environ = options.environment(spec, asked, environ)
        self.warnings = warnings_for(spec, self.runtime.container, asked)
        kind = _kind_of_node(own.partition if own else asked.get("partition"), self.cluster)
        self.some_host = hostlist.expand(kind.hosts)[0] if kind else None
        self.node = own.node if own else _expected_node(spec, asked, kind)

    @property
    def script(self) -> str:
        spec, own = self.spec, self.own
        variables = {**self.runtime.variables(spec), JOIN: str(self.layout.attempt.directory)}
        variables |= base.places(self.job, spec.workdir) if spec.activate else {}
        if "scratch_dir" in spec.cluster:  # for the container's mounts
            variables[f"{PREFIX}SCRATCH_DIR"] = spec.cluster["scratch_dir"]
        variables |= batch_script.warning_variables(spec)
        last = batch_script.last_line(spec, self.job, self.runtime, own.python if own else None)
        if own and own.prologue and self.runtime.container == "none":  # which may have changed the folder
            last += ' --workdir "${PWD//\\$/\\$\\$}"'
        lines = [
            own.shebang if own else "#!/bin/bash",
            *self.header,
            *([self._link_to_output(), *own.prologue] if own else []),
            *batch_script.preamble(self.job, variables),
            *batch_script.places(spec, self.job, self.layout, {}, self.runtime),
            *([f"# The scheduler tells the job to start {_in_words(own.node)}."] if own else []),
            last,
        ]
        return "".join(f"{line}\n" for line in lines)

    def _link_to_output(self) -> str:
        """Where the user's directives send the output elsewhere, `logs` and our messages still find it."""
        log = shlex.quote(str(self.layout.log_dir / "joiner_"))
        return f'ln -s "$(readlink /proc/$$/fd/2)" {log}"$SLURM_JOB_ID.log" 2>/dev/null || true'

    def write(self) -> None:
        batch_script.publish(self.script, self.path, self.runtime)


def _in_words(node: NodeInfo) -> str:
    each = f"{text.count((node.threads or 0) // node.workers, 'thread')} and {text.size(node.memory_limit)}"
    return f"{text.count(node.workers, 'worker')} with {each} each"


def _kind_of_node(partitions: str | None, cluster: str | None) -> queue.NodeKind | None:
    """The smallest in those partitions, or in the default one. It is only for guesses, so Slurm need not answer."""
    with contextlib.suppress(Problem):
        kinds, named = queue.node_kinds(cluster), values.names(partitions or "")
        fitting = [kind for kind in kinds if (kind.partition in named if named else kind.is_default)]
        return min(fitting, key=lambda kind: kind.cpus, default=None)
    return None


def _expected_node(spec: JobFile, asked: options.Options, kind: queue.NodeKind | None) -> NodeInfo:
    """What `scale` counts with, until a node has joined."""
    own, per_task, mib = spec.own_settings, asked.get("cpus-per-task") or "", (asked.get("mem") or "").removesuffix("M")
    cpus = int(per_task) if per_task.isdecimal() else kind.cpus if kind else 1
    memory = (int(mib) if mib.isdecimal() else 0) or (math.ceil(kind.mib * cpus / kind.cpus) if kind else 0)
    gpus = (spec.option("slurm", "gpus", values.whole(0, 1024)) or spec.gpus) if own.device != "cpu" else 0
    workers = own.workers or own.gpus or gpus or max(1, cpus // own.threads)
    return NodeInfo(workers=workers, threads=workers * own.threads, memory=memory * 2**20)
