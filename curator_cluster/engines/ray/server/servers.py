"""Starts Ray's servers on this node, and reports one that dies.

This uses the class behind `ray start`. That command would start the dashboard before any raylet, open a port for Ray
Client, and look only once a second for a server that has died: by then the script may have failed of it first.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ray._private import ray_constants
from ray._private.authentication import http_token_authentication
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.core.generated.common_pb2 import NodeDeathInfo
from ray.exceptions import RayError

from curator_cluster import masking
from curator_cluster.engines.ray import kept_logs
from curator_cluster.errors import Problem, how_ended
from curator_cluster.machine import network
from curator_cluster.plan import ray_node
from curator_cluster.protocol.engine_messages import Failed, RaySpec
from curator_cluster.protocol.messages import warning
from curator_cluster.settings.values import Ports

RANK_LABEL = "curator-cluster/rank"
GCS, RAYLET = ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET
VITAL = {GCS: "Ray's head (gcs_server)", RAYLET: "the raylet"}
DISPENSABLE = {
    ray_constants.PROCESS_TYPE_DASHBOARD: ("Ray's dashboard", "so Ray's state API and NeMo Curator's Xenna will fail"),
    ray_constants.PROCESS_TYPE_LOG_MONITOR: ("Ray's log monitor", "so the output of its tasks is no longer shown"),
}
ERROR_LINE = re.compile(r"^\[[^]]* [CE] \d+ \d+\].*", re.MULTILINE)  # critical, or an error
QUOTED_LINES = 4
ASK_TIMEOUT = 5  # seconds, for the head to answer
DRAINED = (NodeDeathInfo.AUTOSCALER_DRAIN_IDLE, NodeDeathInfo.AUTOSCALER_DRAIN_PREEMPTED)
MOST_WORKER_PORTS = 2000  # each one's claim is an open file
GUARDS_METRICS = hasattr(http_token_authentication, "start_metrics_http_server")  # before 2.61, anyone may read them
# Without this file in its home, the dashboard asks three clouds' metadata addresses, even with usage statistics off.
NO_CLOUD = "ray_bootstrap_config.yaml", "provider: {type: local}\n"


class Servers(Node):
    """Once made, the raylet has registered with `head`, or with the head that it has started here if that is None."""

    def __init__(self, spec: RaySpec, report: Callable[[object], None], head: str | None) -> None:
        self.spec, self.report = spec, report
        if not GUARDS_METRICS:
            os.environ["RAY_enable_metrics_collection"] = "0"  # noqa: SIM112
        own_ports, workers_ports = ray_node.split_ports(Ports(*spec.ports), spec.cpus) if spec.ports else (None, None)
        self._ports = _free_ports(own_ports, spec.node)
        parameters = RayParams(
            gcs_address=head,
            gcs_server_port=None if head else next(self._ports),
            node_ip_address=spec.address,
            node_name=spec.name,
            labels={RANK_LABEL: str(spec.rank)},
            num_cpus=spec.cpus,
            num_gpus=spec.gpus,
            resources={"TPU": 0, **spec.resources},  # Ray would ask a metadata address about any that it finds
            memory=spec.memory,
            object_store_memory=spec.object_store,
            plasma_directory=spec.spill if spec.is_store_on_disk else ray_node.SHARED_MEMORY,
            object_spilling_directory=spec.spill,
            temp_dir=spec.temporary,
            session_name=spec.session,
            node_manager_port=next(self._ports),
            object_manager_port=next(self._ports),
            metrics_agent_port=next(self._ports),
            metrics_export_port=next(self._ports),
            dashboard_agent_listen_port=next(self._ports),
            runtime_env_agent_port=next(self._ports),
            worker_port_list=_worker_port_list(workers_ports, spec) if workers_ports else None,
            dashboard_host=network.LOOPBACK,
            dashboard_port=0,
            no_monitor=True,  # until `start_monitor`, so that it delays no raylet
        )
        super().__init__(parameters, head=not head, shutdown_at_exit=False, spawn_reaper=True)

    def start_gcs_server(self) -> None:
        try:
            super().start_gcs_server()
        finally:
            self._watch(GCS)

    def start_log_monitor(self) -> None:
        super().start_log_monitor()
        self._watch(ray_constants.PROCESS_TYPE_LOG_MONITOR)

    def start_raylet(self, *arguments: Any) -> None:
        super().start_raylet(*arguments)
        self._watch(RAYLET)

    def start_api_server(self, **options: Any) -> None:
        """Put off until `start_dashboard`."""

    def start_dashboard(self) -> int:
        """Returns its port. The raylet is up by now, so no task sees the variables that are changed here."""
        name, content = NO_CLOUD
        Path(self.spec.temporary, name).write_text(content)
        os.environ.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))
        os.environ.update(HOME=self.spec.temporary, DASHBOARD_METRIC_PORT=self._metrics_port())
        super().start_api_server(include_dashboard=True, raise_on_failure=True)
        self._watch(ray_constants.PROCESS_TYPE_DASHBOARD)
        return int(self.webui_url.rpartition(":")[2])

    def start_monitor(self) -> None:
        """It adds no node here. `ray status` reads from it, and it warns of a task that fits no node."""
        os.environ["AUTOSCALER_METRIC_PORT"] = self._metrics_port()
        super().start_monitor()

    def _metrics_port(self) -> str:
        """Ray logs that it cannot listen on port -1, and goes on."""
        return str(next(self._ports) if GUARDS_METRICS else -1)

    def _watch(self, kind: str) -> None:
        for started in self.all_processes.get(kind, ()):
            threading.Thread(target=self._report_end, args=(kind, started.process), daemon=True).start()

    def _report_end(self, kind: str, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        ended = f"on {self.spec.node} {how_ended(status)}"
        if kind in DISPENSABLE:
            title, result = DISPENSABLE[kind]
            self.report(warning(f"{title} {ended}", f"{title} {ended}, {result}."))
            return
        may_have_left = kind == RAYLET and status != -signal.SIGKILL
        death = death_of(self.get_gcs_client(), bytes.fromhex(self.node_id)) if may_have_left else NodeDeathInfo()
        if death.reason in DRAINED:  # whatever its status: a raylet may crash as it cleans up, after it has left
            return
        if kind == RAYLET and not status:
            why = masking.short(death.reason_message, 300).removesuffix(".") or "Ray gives no reason"
            self.report(Failed(f"the raylet on {self.spec.node} has exited ({why})."))
        else:
            logs = (kept_logs.end_of(Path(self.get_logs_dir_path(), f"{kind}.{ending}")) for ending in ("out", "err"))
            errors = [] if status == -signal.SIGKILL else list(dict.fromkeys(ERROR_LINE.findall("".join(logs))))
            print(*errors[-QUOTED_LINES:], sep="\n")
            hint = ": if memory ran out, ask for more" if status == -signal.SIGKILL else ""
            self.report(Failed(f"{VITAL[kind]} {ended}{hint}.", quote_log=bool(errors)))


def death_of(gcs: Any, node_id: bytes) -> NodeDeathInfo:
    """The head's account of why a node is dead. It is empty if the head does not answer."""
    with contextlib.suppress(RayError, StopIteration):
        return next(
            one for one in gcs.get_all_node_info(timeout=ASK_TIMEOUT).values() if one.node_id == node_id
        ).death_info
    return NodeDeathInfo()


def _free_ports(ports: Ports | None, node: str) -> Iterator[int]:
    """With no range, each is 0, for which the kernel chooses."""
    if not ports:
        yield from itertools.repeat(0)
    for port in network.candidate_ports(ports):
        if _can_listen(port) and network.claim(port):
            yield port
    raise Problem(f"too few of the ports {ports} are free on {node} for Ray's servers: widen --ports.")


def _worker_port_list(ports: Ports, spec: RaySpec) -> str:
    """Jobs must not share these: a raylet checks that a port is free long before its worker binds that port."""
    needed = ray_node.ports_needed(spec.cpus) - ray_node.SERVER_PORTS
    claimed = network.claim_share(ports, needed, MOST_WORKER_PORTS)
    if len(claimed) <= spec.cpus:
        raise Problem(f"other jobs on {spec.node} have the ports {ports} for Ray's workers: widen --ports.")
    return ",".join(map(str, claimed))


def _can_listen(port: int) -> bool:
    """Like Ray's servers, this takes a port on which an earlier stage's connections are still closing."""
    with contextlib.suppress(OSError), socket.create_server(("", port)):
        return True
    return False
