"""Builds the fake GPU driver, and a script that reports each worker's GPU."""

import os
import shutil
import subprocess

from support import environments
from support.harness import ROOT, require_programs

REPORT = """
    def report(dask_worker):
        import cudf, rmm, socket
        pool = rmm.mr.get_current_device_resource()
        return {
            "host": socket.gethostname(),
            "gpu": os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0],
            "visible": sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(",")),
            "pool": pool.pool_size() >> 20,
            "asked": dask_worker.rmm_asked,
            "spill_at": dask_worker.data.device_buffer.n / 2**20,
            "spill": cudf.get_option("spill"),
            "cpus": sorted(os.sched_getaffinity(0)),
            "pid": os.getpid(),
            "ports": len([c for c in __import__("psutil").Process().net_connections() if c.status == "LISTEN"]),
        }
    client = Client()
    assert client.submit(abs, -1).result() == 1
    workers = sorted(client.run(report).values(), key=lambda worker: (worker["host"], worker["gpu"]))
"""
SHOW = REPORT + "    print(json.dumps(workers))"


def rig(sandbox, release="rapids", libraries=("libnvidia-ml.so.1", "libcuda.so.1")):
    require_programs("gcc")
    sandbox.use(environments.build(release))
    folder = sandbox.dir / "rig"
    folder.mkdir()
    for name in libraries:
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / name, ROOT / "tests/support/fakes/gpu.c"], check=True)
    shutil.copy(ROOT / "tests/support/fakes/host_rmm.py", folder)
    shutil.copytree(ROOT / "tests/support/fakes/cudf", folder / "cudf")
    sandbox.environ.update(
        LD_LIBRARY_PATH=folder, PYTHONPATH=folder, CURATOR_CLUSTER_PRELOAD="host_rmm", FAKE_GPUS="1000,2000,3000"
    )


def pass_on_real_gpus(sandbox):
    """The sandbox starts with few variables. Without these it would take other users' GPUs, or miss the driver."""
    prefixes = ("CUDA_", "NVIDIA_", "LD_LIBRARY_PATH")
    sandbox.environ.update({name: value for name, value in os.environ.items() if name.startswith(prefixes)})
