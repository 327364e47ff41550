"""Turns the arguments of `SLURMCluster` into the plan of a `Cluster` whose scheduler runs here."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler
from distributed.deploy.utils import nprocesses_nthreads

from curator_cluster.api import cluster_plan
from curator_cluster.api.cluster_plan import ClusterPlan
from curator_cluster.api.jobqueue import directives, worker_flags
from curator_cluster.api.jobqueue.arguments import Arguments, BadArgument, refusal
from curator_cluster.engines.dask.client import dask_values, scheduler_config
from curator_cluster.errors import suggestion
from curator_cluster.jobs.submit import scheduler_here
from curator_cluster.jobs.submit.scheduler_here import Extras
from curator_cluster.machine import network
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import MAX_WORKERS, SETTINGS, values

DEVICES = {"distributed.cli.dask_worker": "cpu", "dask_cuda.cli": "gpu", "dask_cuda.cli.dask_cuda_worker": "gpu"}
CONTAINER_KEYS = ("image", "container", "mounts")
DASHBOARD_PORT = 8787
LIFETIME = ("lifetime", "lifetime_stagger")
IN_DASKS_CONFIGURATION = ("allowed_failures", "worker_ttl")  # arguments of its Scheduler
SCHEDULER_OPTIONS = (
    *("interface", "host", "dashboard", "dashboard_address", "idle_timeout", "protocol", "security"),
    *IN_DASKS_CONFIGURATION,
)


@dataclass
class SchedulerOptions:
    interface: str | None = None
    dashboard_port: int = DASHBOARD_PORT
    settings: dict[str, Any] = field(default_factory=dict)  # ours
    configuration: dict[str, Any] = field(default_factory=dict)  # Dask's


def plan(arguments: Arguments, n_workers: int, name: str | None, silence_logs: str | int | None) -> ClusterPlan:
    _refuse_what_is_fixed(arguments, name)
    scheduler, flags = _scheduler_options(arguments), worker_flags.read(arguments.lines("worker_extra_args"))
    lifetime, stagger = (_seconds(f"--{key.replace('_', '-')}", flags.pop(key, None)) for key in LIFETIME)
    if (stagger or 0) >= (lifetime or math.inf):
        raise BadArgument("--lifetime-stagger in worker_extra_args must be less than --lifetime.")
    node = _node(arguments, flags)
    keys = {"name": name or "dask", "cluster": _settings(arguments, node, {**scheduler.settings, **flags})}
    lines = directives.of(arguments, node)
    variables = scheduler_config.as_variables(scheduler.configuration)
    extras = Extras(lines, scheduler.interface, lifetime, stagger or 0, variables)
    submission, worker_job = scheduler_here.plan(cluster_plan.read_job(None, keys | _container(arguments)), extras)
    nodes = math.ceil(values.argument("n_workers", n_workers or 0, values.whole(0, 10**7)) / node.workers)
    return ClusterPlan(
        submission,
        worker_job,
        nodes,
        waits_for_nodes=False,
        name=name,
        dashboard_port=scheduler.dashboard_port,
        log_level=_log_level(silence_logs),
    )


def _refuse_what_is_fixed(arguments: Arguments, name: str | None) -> None:
    if arguments["nanny"] is not None and not arguments["nanny"]:
        raise refusal("nanny=False", "every worker has a Nanny, and its tasks may start processes all the same")
    if arguments["scheduler_cls"] not in (None, Scheduler):
        raise refusal("scheduler_cls", "the scheduler runs in a process of its own. Register a SchedulerPlugin")
    if name and "$" in str(name):
        raise refusal(f"name={name!r}", "it names only the cluster, as each worker is named after its node")
    _refuse_own_keys("security", arguments["security"])


def _refuse_own_keys(name: str, security: object) -> None:
    if security not in (None, True):
        why = (
            "each cluster makes its own TLS key. Leave it out: Client(cluster) and curator_cluster.connect() find that"
        )
        raise refusal(f"{name}={security!r:.30}" if security is False else name, why)


def _node(arguments: Arguments, flags: dict[str, Any]) -> NodeInfo:
    """What one job brings. `flags` loses those that say so."""
    cores, memory = arguments.parsed("cores", values.whole(1, 10**5)), arguments.parsed("memory", dask_values.size)
    if not (cores and memory):
        raise BadArgument(
            "SLURMCluster needs the cores and memory of one job, as in SLURMCluster(cores=8, memory='24GB'), or under "
            "jobqueue.slurm in a jobqueue.yaml."
        )
    processes = arguments.parsed("processes", values.whole(1, MAX_WORKERS)) or nprocesses_nthreads(cores)[0]
    if processes > cores and "threads" not in flags:
        raise BadArgument(f"processes={processes} is more than cores={cores}, which leaves a worker no thread.")
    workers = values.argument("--nworkers", flags.pop("workers", processes), values.whole(1, MAX_WORKERS))
    threads = values.argument("--nthreads", flags.pop("threads", cores // processes), values.whole(1, 1024))
    asked = flags.get("memory_limit", "auto")
    limit = values.argument("--memory-limit", asked, values.or_auto(values.size))
    memory_limit = limit.of(memory) if isinstance(limit, values.Size) else memory // processes
    return NodeInfo(cpus=cores, memory=memory, workers=workers, threads=workers * threads, memory_limit=memory_limit)


def _settings(arguments: Arguments, node: NodeInfo, from_flags: Mapping[str, Any]) -> dict[str, Any]:
    command = " ".join(arguments.lines("worker_command")) or "distributed.cli.dask_worker"
    if command not in DEVICES:
        raise refusal(f"worker_command={command!r}", "the workers are Dask's, or with 'dask_cuda.cli' dask-cuda's")
    settings = {
        "device": DEVICES[command],
        "workers": node.workers,
        "threads": (node.threads or 1) // node.workers,
        "memory_limit": node.memory_limit,
        "interface": arguments.word("interface"),
        "protocol": arguments["protocol"],
        "scratch_dir": arguments["local_directory"],
        "silence_timeout": arguments["death_timeout"],
        "base_job_dir": arguments["shared_temp_directory"] and f"{arguments['shared_temp_directory']}/curator-jobs",
        **from_flags,
    }
    if protocol := str(settings["protocol"] or "").removesuffix("://"):
        settings["protocol"] = values.argument("protocol", protocol, SETTINGS["protocol"].parse)
    if (timeout := _seconds("death_timeout", settings["silence_timeout"])) is not None:
        settings["silence_timeout"] = values.argument("death_timeout", timeout, SETTINGS["silence_timeout"].parse)
    if arguments["security"] and settings["protocol"] not in (None, "tls"):
        raise BadArgument(f"security=True needs TLS, but protocol is {settings['protocol']!r}: leave that out.")
    own = _mapping("cluster", arguments["cluster"])
    if twice := [key for key in ("workers", "threads", *scheduler_here.SIZING) if key in own]:
        raise refusal(f"cluster.{twice[0]}", "use cores and processes, and scale() or adapt()")
    return {name: value for name, value in settings.items() if value is not None} | own


def _container(arguments: Arguments) -> dict[str, Any]:
    section = _mapping("slurm", arguments["slurm"])
    if others := [key for key in section if key not in CONTAINER_KEYS]:
        raise refusal(f"slurm.{others[0]}", f"it takes only {', '.join(CONTAINER_KEYS)}. Use job_extra_directives")
    return {"slurm": section}


def _scheduler_options(arguments: Arguments) -> SchedulerOptions:
    options, found = _mapping("scheduler_options", arguments["scheduler_options"]), SchedulerOptions()
    for name in (name for name, value in options.items() if name not in SCHEDULER_OPTIONS and value is not None):
        two_ports = "the scheduler needs two ports, so give a range, as in cluster={'ports': '8700-8799'}"
        why = two_ports if name == "port" else suggestion(name, SCHEDULER_OPTIONS).rstrip(".?")
        raise refusal(f"scheduler_options[{name!r}]", why)
    _refuse_own_keys("scheduler_options['security']", options.get("security"))
    if options.get("interface"):
        found.interface = values.argument("scheduler_options['interface']", options["interface"], values.interfaces)
    if (host := options.get("host")) and host != "0.0.0.0":
        if not (address := network.resolve(str(host))):
            raise refusal(
                f"scheduler_options['host']={host!r}", "give a name or an address of this machine, with no port"
            )
        found.interface = f"{address}/32"
    if options.get("dashboard_address") is not None:
        found.dashboard_port = _dashboard_port(str(options["dashboard_address"]))
    found.settings = {name: options[name] for name in ("dashboard", "protocol") if options.get(name) is not None}
    found.settings["idle_timeout"] = _seconds("scheduler_options['idle_timeout']", options.get("idle_timeout"))
    found.configuration = {name.replace("_", "-"): options[name] for name in IN_DASKS_CONFIGURATION if name in options}
    return found


def _dashboard_port(address: str) -> int:
    host, _, port = address.rpartition(":")
    if host not in ("", "localhost", network.LOOPBACK) or not port.isdecimal() or int(port) > 65535:
        why = "the dashboard is served only to you, on this machine's loopback. Give ':PORT'"
        raise refusal(f"scheduler_options['dashboard_address']={address!r}", why)
    return int(port)


def _mapping(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise BadArgument(f"{name}={value!r:.80} is not valid: use a dict.")
    return {str(key).lower().replace("-", "_"): entry for key, entry in (value or {}).items()}


def _seconds(name: str, value: object) -> float | None:
    return None if value is None else dask_values.seconds(name, value)


def _log_level(silence_logs: str | int | None) -> int:
    if silence_logs is None or isinstance(silence_logs, int):
        return logging.WARNING if silence_logs is None or silence_logs is True else int(silence_logs)
    return int(logging.getLevelName(values.argument("silence_logs", silence_logs, values.log_level).upper()))
