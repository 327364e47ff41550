"""The least that a cluster can cost: bare forks of one warm process, with no Nanny, TLS or supervision."""

import asyncio
import gc
import os
import sys

gc.disable()
import dask.dataframe  # noqa: E402, F401
from distributed import Scheduler, Worker  # noqa: E402
from distributed.versions import get_versions  # noqa: E402


async def serve(kind, **options):
    gc.enable()
    quiet = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    await (await kind(scheduler_file=os.environ["SCHEDULER_FILE"], **quiet, **options)).finished()


get_versions()
gc.freeze()
for _ in range(int(sys.argv[1])):
    if os.fork() == 0:
        asyncio.run(serve(Worker, nthreads=1, memory_limit="1GiB"))
        os._exit(0)
asyncio.run(serve(Scheduler, port=0))
