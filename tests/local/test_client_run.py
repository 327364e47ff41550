"""A call of `client.run` is work. cudf-polars runs every query so."""

from support.harness import until
from support.join import TOOLS


def with_joiner(box, script, *flags, **options):
    job = box.run(TOOLS + script, "--workers", 1, *flags, **options).says("is ready after")
    box.cli("run", "--join", box.job)
    return job


def test_a_node_that_is_released_finishes_its_call_first(box):
    script = """
    async def query():
        import asyncio
        noted("query")
        while not os.path.exists("finish"):
            await asyncio.sleep(0.05)
        return 7
    print("answer", *client.run(query, workers=of_joiner()).values())
    step("answered")
    """
    job = with_joiner(box, script)
    until((box.dir / "starts").exists)
    box.cli("scale", "--nodes", 1).exits(0)
    began = box.state()["sample"]["time"]
    until(lambda: box.state()["sample"]["time"] > began + 3, "samples of the job while it waits")
    assert len(box.status()["sizing"]["leaving"]) == 1
    (box.dir / "finish").touch()
    job.says("answer 7").says("has left the job")
    (box.dir / "answered").touch()
    assert "never ran a task" not in job.exits(0).stderr


def test_a_call_may_outlast_dasks_patience_with_a_silent_worker(box):
    script = """
        client = Client()
        before = client.run(os.getpid)
        client.run(time.sleep, 9)
        assert client.run(os.getpid) == before
    """
    environ = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "5s"}
    job = box.run(script, "--workers", 1, "--stall-timeout", 4, env=environ).exits(0)
    assert "warning" not in job.stderr


def test_a_node_stays_for_as_long_as_an_engine_of_cudf_polars_is_open(box):
    """The attribute is the one that DaskEngine 26.10 keeps on each worker, from its start to its shutdown."""
    script = """
    of_joiner()
    client.run(lambda dask_worker: setattr(dask_worker, "_cudf_polars_mp_context_1", object()))
    step("open")
    print("ranks", len(client.run(lambda dask_worker: delattr(dask_worker, "_cudf_polars_mp_context_1"))))
    step("closed")
    """
    job = with_joiner(box, script)
    until(lambda: "open" in job.stdout)
    box.cli("scale", "--nodes", 1).exits(0)
    job.says("stays for now: it is part of a DaskEngine")
    (box.dir / "open").touch()
    job.says("ranks 2").says("has left the job")
    (box.dir / "closed").touch()
    job.exits(0)
