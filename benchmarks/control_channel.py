"""Rank 0's real control channel against simulated nodes on loopback: `control_channel.py NODES`.

Each simulated node is a real Follower with a TLS connection of its own, and no workers. Prints rank 0's
seconds and added memory for all to join, meet twice and leave.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
from curator_cluster.node.control import Follower, Leader

from curator_cluster.control import credentials
from curator_cluster.errors import Outcome
from curator_cluster.machine import resources
from curator_cluster.machine.placement import Placement
from curator_cluster.node.context import Node
from curator_cluster.settings import Settings

FACTS = {"name": "node", "padding": "x" * 400}  # about the size of a real node's


def node(rank, size):
    return Node(Settings(), Placement("local", "j", "a", rank, size), None, None, {})


async def lead(size, key):
    leader = Leader(node(0, size), lambda request: {}, print)
    port = await leader.listen("127.0.0.1", 0, credentials.context(key, server=True))
    words = [sys.executable, __file__, str(size), str(key), str(port)]
    others = await asyncio.create_subprocess_exec(*words, stdout=asyncio.subprocess.PIPE)
    await others.stdout.readline()
    began, before = time.perf_counter(), psutil.Process().memory_info().rss
    for stage in ("joined", "ready"):
        await leader.meet(stage, FACTS, lambda nodes: {"nodes": len(nodes)})
    memory = psutil.Process().memory_info().rss - before
    leader.node.end(outcome := Outcome("succeeded", 0, "done."))
    leader.dismiss(outcome)
    await leader.all_gone()
    print(json.dumps({"seconds": time.perf_counter() - began, "memory": memory}))
    assert await others.wait() == 0


async def follow(size, key, port):
    tls = credentials.context(key, server=False)

    async def live(follower):
        await follower.connect("127.0.0.1", port, tls)
        for stage in ("joined", "ready"):
            assert await follower.meet(stage, FACTS, None) == {"nodes": size}
        assert (await follower.verdict).state == "succeeded"
        follower.link.abort()

    followers = [Follower(node(rank, size)) for rank in range(1, size)]
    print(flush=True)
    await asyncio.gather(*map(live, followers))


if __name__ == "__main__":
    resources.raise_open_files()
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # the pings are still pending at the end
    if sys.argv[2:]:
        loop.run_until_complete(asyncio.wait_for(follow(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])), 120))
    else:
        with tempfile.TemporaryDirectory() as folder:
            (key := Path(folder, "key.pem")).write_bytes(credentials.derive(credentials.new_secret(), "a"))
            loop.run_until_complete(asyncio.wait_for(lead(int(sys.argv[1]), key), 120))
