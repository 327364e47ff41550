"""The processes that import Dask's servers: the scheduler, and each node's pool of workers.

The node's agent starts them through `main`, with a socket that carries protocol/engine_messages.py. They
exit only when it says `Close`, so to the agent any other exit is a failure.
"""

from __future__ import annotations

import gc
import importlib
import os

from curator_cluster.engines.process import AgentSocket, set_title, shield
from curator_cluster.protocol import channel
from curator_cluster.protocol.engine_messages import Forked, ServerSpec, WorkerSpec

# The descriptors that the agent hands over. A pool that is to fork the scheduler gets the last two too.
AGENT, SCHEDULERS_AGENT, SCHEDULERS_LOG = 3, 4, 5


def main(role: str) -> None:
    shield()
    set_title(f"dask-{role}")
    gc.disable()  # imports make no garbage worth finding, and looking costs a fifth of their time
    agent = AgentSocket(AGENT)
    spec = agent.receive(WorkerSpec | ServerSpec)
    module = importlib.import_module(f"curator_cluster.engines.dask.{role}.main")
    if isinstance(spec, WorkerSpec) and spec.forks_scheduler:
        _fork_scheduler(agent)
    module.main(agent, spec)


def _fork_scheduler(pools_agent: AgentSocket) -> None:
    """Saves the scheduler its own import of Dask.

    It is forked twice and the process in between exits, so that the agent adopts it and learns how it ends.
    """
    in_between = os.fork()
    if in_between == 0:
        scheduler = os.fork()
        if scheduler == 0:
            _become_scheduler(pools_agent)
        else:
            os.setpgid(scheduler, scheduler)
            os.write(SCHEDULERS_AGENT, channel.pack(Forked(scheduler)))
        os._exit(0)
    os.waitpid(in_between, 0)
    os.close(SCHEDULERS_AGENT)
    os.close(SCHEDULERS_LOG)


def _become_scheduler(pools_agent: AgentSocket) -> None:
    pools_agent.socket.detach()  # or collecting the object would close the descriptor that takes its number
    os.dup2(SCHEDULERS_AGENT, AGENT)
    os.dup2(SCHEDULERS_LOG, 1)
    os.dup2(SCHEDULERS_LOG, 2)
    os.close(SCHEDULERS_AGENT)
    os.close(SCHEDULERS_LOG)
    main("scheduler")
