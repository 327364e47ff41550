"""The request of many_workers.py: stand-ins, which register and send heartbeats as a worker does, but run nothing."""

import asyncio
import re
import resource
import time
from collections import Counter

from distributed.comm import connect
from distributed.core import send_recv
from distributed.versions import get_versions

EACH_NODE = 100
PATIENCE = 600
beating = set()


async def stand_in(client, number, metrics, versions):
    node, index = divmod(number, EACH_NODE)
    address = f"{client.scheduler.address.partition(':')[0]}://127.1.{node}.1:{20000 + index}"
    stream = await connect(client.scheduler.address, PATIENCE, **client.connection_args)
    greeting = {
        "op": "register-worker",
        "reply": False,
        "address": address,
        "status": "running",
        "nthreads": 1,
        "name": f"standin-{node + 1}-{index}",
        "now": time.time(),
        "resources": {},
        "memory_limit": 2**32,
        "local_directory": "",
        "services": {},
        "nanny": None,
        "versions": versions,
        "metrics": metrics,
        "extra": {},
        "stimulus_id": f"worker-connect-{number}",
        "server_id": f"Worker-{number}",
    }
    await stream.write(greeting, serializers=["msgpack"])
    answer = await stream.read(deserializers=["msgpack"])
    assert answer["status"] == "OK", answer

    async def beat(answer):
        calls = None
        while not stream.closed():
            await asyncio.sleep(answer["heartbeat-interval"] if calls else 1)
            calls = calls or await connect(client.scheduler.address, PATIENCE, **client.connection_args)
            answer = await send_recv(calls, op="heartbeat_worker", address=address, now=time.time(), metrics=metrics)

    beating.add(asyncio.ensure_future(beat(answer)))


def stand_ins(client, count):
    """Seconds until all have registered. They start at one moment, and last as long as this process."""
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)

    async def metrics_of(dask_worker):
        return await dask_worker.get_metrics()

    (metrics,), versions = client.run(metrics_of).values(), get_versions()

    async def start():
        await asyncio.gather(*(stand_in(client, number, metrics, versions) for number in range(int(count))))

    began = time.perf_counter()
    client.sync(start)
    return time.perf_counter() - began


def dropped(client):
    """How many stand-ins have stopped, by their error."""
    return Counter(re.sub(r"\d+", "N", repr(task.exception()))[:200] for task in beating if task.done())
