"""The parent of Ray's processes on one node. On rank 0 it also watches the cluster, and obeys the coordinator.

The agent starts it with the job's signals blocked, and they stay so. Ray's servers inherit that, and outlive a signal
that Slurm sends to every process. They die with this process, which ends when its socket to the agent does.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback

from curator_cluster import __version__
from curator_cluster.engines.process import AgentSocket, set_title
from curator_cluster.errors import Problem, in_brief
from curator_cluster.protocol import engine_messages as messages
from curator_cluster.protocol.engine_messages import RaySpec

AGENT = 3  # the descriptor that the agent hands over
OLDEST_RAY = (2, 57)
INSTALL = "pip install 'curator-cluster[ray]'"


class Agent(AgentSocket):
    """Several threads report."""

    _lock = threading.Lock()
    has_failed = False

    def send(self, message: object) -> None:
        self.has_failed |= isinstance(message, messages.Failed)
        with self._lock:
            super().send(message)


def main(role: str) -> None:
    set_title(f"ray-{role}")
    agent = Agent(AGENT)
    try:
        spec = agent.receive(RaySpec)
        try:
            _serve(agent, spec)
        except Problem as problem:
            agent.send(messages.Failed(str(problem)))
            agent.receive(messages.Close)
        except Exception as error:
            traceback.print_exc()
            agent.send(messages.Failed(f"Ray could not start on {spec.node} ({in_brief(error)}).", quote_log=True))
            agent.receive(messages.Close)
    finally:
        os._exit(0)  # Ray's threads would hold up the interpreter's own exit


def _serve(agent: Agent, spec: RaySpec) -> None:
    agent.send(messages.Loaded(_versions(spec.node)))
    from curator_cluster.engines.ray.server.head import Head  # late: these need the Ray that was just checked
    from curator_cluster.engines.ray.server.servers import Servers

    if spec.rank:
        Servers(spec, agent.send, head=agent.receive(messages.StartWorkers).scheduler)
        agent.send(messages.WorkersUp())
        agent.receive(messages.Close)
        return
    servers = Servers(spec, agent.send, head=None)
    head = Head(spec, servers.gcs_address, agent.send)
    agent.send(messages.SchedulerUp(servers.cluster_id.hex(), servers.gcs_address))
    agent.send(messages.WorkersUp(dashboard=servers.start_dashboard()))  # while the other nodes start their raylets
    servers.start_monitor()
    while not isinstance(order := agent.receive(messages.SchedulerOrder | messages.StartWorkers), messages.Close):
        head.obey(order)
    if not agent.has_failed:  # else the head may never answer
        head.close()


def _versions(node: str) -> dict[str, str]:
    """Ray itself wants the same Python on every node, down to its last digit."""
    import ray

    if tuple(map(int, ray.__version__.split(".")[:2])) < OLDEST_RAY:
        raise Problem(
            "{} has Ray {}, and {}.{} or later is needed: {}.".format(node, ray.__version__, *OLDEST_RAY, INSTALL)
        )
    if ray._private.utils.get_dashboard_dependency_error():
        raise Problem(f"{node} has Ray without its `default` extra: {INSTALL}.")
    return {"Python": "{}.{}.{}".format(*sys.version_info), "ray": ray.__version__, "curator-cluster": __version__}
