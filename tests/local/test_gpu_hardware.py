"""What only a real GPU can show. Run with `make test-gpu`."""

import re

import pandas as pd
import pytest

from support.gpu import pass_on_real_gpus
from support.harness import ROOT

pytestmark = [pytest.mark.hardware, pytest.mark.extras]


@pytest.fixture(autouse=True)
def granted_gpus(box):
    pass_on_real_gpus(box)


@pytest.mark.parametrize(
    ("flag", "kind"),
    [
        ("--rmm-async=off", "PoolMemoryResource"),
        ("--rmm-async", "CudaAsyncMemoryResource"),
        ("--rmm-managed-memory", "PoolMemoryResource"),
    ],
)
def test_each_worker_allocates_from_its_pool_on_a_gpu_of_its_own(box, flag, kind):
    script = """
        def report():
            import rmm
            from cuda.bindings import driver
            buffer = rmm.DeviceBuffer.to_device(b"curator")
            assert buffer.tobytes() == b"curator"
            uuid = driver.cuDeviceGetUuid(driver.cuCtxGetDevice()[1])[1].bytes.hex()
            return [uuid, type(rmm.mr.get_current_device_resource()).__name__]
        print(json.dumps(list(Client().run(report).values())))
    """
    workers = box.run(script, "--device", "gpu", "--rmm-pool-size", "1GiB", flag).json()
    assert len({uuid for uuid, _ in workers}) == len(workers) > 0
    assert {name for _, name in workers} == {kind}


def test_cudf_spills_when_the_pool_is_full(box):
    script = """
        def fill():
            import cudf, numpy
            from cudf.core.buffer.spill_manager import get_global_manager
            kept = [cudf.Series(numpy.ones(2**24)) for _ in range(16)]
            return sum(buffer.is_spilled for buffer in get_global_manager().buffers()) * bool(kept)
        print(Client().submit(fill).result())
    """
    flags = ["--device", "gpu", "--gpus", 1, "--rmm-pool-size", "1GiB", "--rmm-maximum-pool-size", "1GiB"]
    assert box.run(script, *flags).json() > 0


def test_the_gpu_example_curates(box):
    box.cli("run", "--device", "gpu", "--", "python", ROOT / "examples/curate_gpu.py").exits(0)
    curated = pd.read_parquet(box.job / "curated")
    assert len(curated) == curated["text"].nunique() == 24 * 350 + 50 + 2  # two of the poor texts are long


def test_stages_take_most_of_the_gpu_one_after_the_other(box):
    script = """
        import curator_cluster as cc
        def pool():
            import rmm
            return rmm.mr.get_current_device_resource().pool_size()
        client, sizes = Client(), []
        for share in ("80%", "60%"):
            cc.stage(share, device="gpu", gpus=1, rmm_pool_size=share)
            sizes.append(client.submit(pool, pure=False).result())
        print(json.dumps(sizes))
    """
    first, second = box.run(script, "--device", "cpu", "--workers", 1).json()
    assert first / second == pytest.approx(80 / 60, 0.01)


def test_a_script_scatters_a_frame(box):
    script = """
        import cudf
        client = Client()
        print(client.submit(len, client.scatter(cudf.DataFrame({"a": [1, 2, 3]}))).result())
    """
    assert box.run(script, "--device", "gpu").json() == 3


def test_cudf_polars_runs_a_query_as_the_manual_shows(box):
    pytest.importorskip("cudf_polars.engine.dask")
    (example,) = re.findall(r"(?s)```python\n(.*?DaskEngine.*?)```", (ROOT / "docs/gpus.md").read_text())
    (box.dir / "curated").mkdir()
    pd.DataFrame({"text": ["a", "b", "a"]}).to_parquet(box.dir / "curated/0.parquet")
    flags = ["--device", "gpu", "--rmm-pool-size", 0]
    assert box.cli("run", *flags, "--", "python", box.write("query.py", example)).json() == 2
