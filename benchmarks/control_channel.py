"""Rank 0's real coordinator against simulated nodes on loopback: `control_channel.py NODES`.

Each simulated node is a real ControlClient with a TLS connection of its own, and no workers. Prints rank 0's
CPU seconds and added memory for all to join, pass both barriers and leave.
"""

import asyncio
import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

from curator_cluster.background import Console, Tasks
from curator_cluster.coordinator.service import CoordinatorService
from curator_cluster.errors import command_ended
from curator_cluster.jobdir.job import Layout
from curator_cluster.machine import network, resources
from curator_cluster.machine.placement import Placement
from curator_cluster.node.control_client import ControlClient
from curator_cluster.protocol import credentials
from curator_cluster.protocol.messages import Ended, Joined, Ready, Run, Start, Stop
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import Settings

INFO = NodeInfo(name="node", scratch="x" * 200, versions={})  # about the size of a real node's


def make(kind, folder, placement, console):
    settings = Settings(command="x", job_dir=folder)
    tasks = Tasks(placement.label, console, lambda outcome: sys.exit(str(outcome)))
    return kind(settings, placement, Layout.of(settings, placement), Path(folder, f"{placement.rank}.pem"), tasks)


async def pass_barriers(control):
    control.report(Joined(INFO))
    await control.inbox.get(Start)
    control.report(Ready())


async def lead(folder, placement, secret):
    coordinator = make(CoordinatorService, folder, placement, Console())
    await coordinator.open(lambda: secret)
    await coordinator.own_address("")
    words = [sys.executable, __file__, str(placement.size), folder, str(placement.leader[1]), secret]
    others = await asyncio.create_subprocess_exec(*words, stdout=asyncio.subprocess.PIPE)
    await others.stdout.readline()
    began, before = time.process_time(), psutil.Process().memory_info().rss
    await pass_barriers(coordinator)
    await coordinator.inbox.get(Run)
    memory = psutil.Process().memory_info().rss - before
    coordinator.report(Ended(command_ended("the command", 0)))
    await coordinator.wait_for_others()
    print(json.dumps({"seconds": time.process_time() - began, "memory": memory}))
    assert not coordinator.rules.has_nodes_left_behind
    assert await others.wait() == 0


async def follow(folder, placement, secret):
    async def live(client):
        await client.open(lambda: secret)
        await pass_barriers(client)
        assert (await client.inbox.get(Stop)).outcome.exit_code == 0
        await client.close()

    console, ranks = Console(), range(1, placement.size)
    clients = [make(ControlClient, folder, dataclasses.replace(placement, rank=rank), console) for rank in ranks]
    print(flush=True)
    await asyncio.gather(*map(live, clients))


def main(size, folder=None, port=None, secret=None):
    resources.raise_open_files()
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # the timers are still pending at the end
    leader = (network.LOOPBACK, int(port or network.free_port(network.LOOPBACK)))
    placement = Placement("local", "j", "a", size=int(size), leader=leader)
    with tempfile.TemporaryDirectory() as own:
        work = follow(folder, placement, secret) if folder else lead(own, placement, credentials.new_secret())
        loop.run_until_complete(asyncio.wait_for(work, 120))


if __name__ == "__main__":
    main(*sys.argv[1:])
