"""Scripts that call `cc.stage`, on the fake GPU driver."""

import textwrap

from support.gpu import rig

START = """
    import curator_cluster as cc, time, warnings
    from distributed import fire_and_forget, wait, worker_client
    client = Client()
    def pids():
        return sorted(client.run(os.getpid).values())
    def refused(*arguments, **settings):
        try:
            cc.stage(*arguments, **settings)
        except cc.Problem as problem:
            return str(problem)
"""
POOLS = textwrap.dedent("""
    def pools(dask_worker):
        import rmm
        asked = getattr(dask_worker, "rmm_asked", {}) if os.environ["DEVICE"] == "gpu" else {}
        return (asked.get("size") or 0) >> 20 if os.environ["DEVICE"] == "gpu" else "cpu"
""")


def on_fake_gpus(box, release="rapids"):
    rig(box, release)
    (box.dir / "ledger").mkdir()
    box.environ.update(FAKE_GPUS="1000,2000", FAKE_GPUS_LEDGER=box.dir / "ledger", CURATOR_CLUSTER_PRELOAD=None)
