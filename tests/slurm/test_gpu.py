"""Real dask-cuda and the real RMM pool, on the fake driver in support/fakes/. No test here meets a GPU."""

from support.cluster import python
from support.gpu import SHOW, rig


def test_two_slurm_nodes_give_four_workers_on_four_gpus(slurm):
    rig(slurm)
    environ = {"DEVICE": "gpu", "RMM_WORKER_POOL_SIZE": "512MiB", "CUDF_SPILL": "1"}
    workers = slurm.run(SHOW, launcher=["srun", "-N2", "--gres=gpu:2"], env=environ).json()
    assert [(w["host"], w["gpu"], w["pool"]) for w in workers] == [(n, g, 512) for n in ("n1", "n2") for g in "01"]
    assert all(worker["asked"]["asynchronous"] and worker["spill"] for worker in workers)
    slurm.ended("succeeded", 0)


def test_nodes_may_have_different_numbers_of_gpus_and_the_default_pool_leaves_room(slurm):
    rig(slurm)
    environ = {"FAKE_GPUS": "2000,2000", "FAKE_GPUS_USED": "1000,0"}
    workers = slurm.run(SHOW, launcher=["srun", "--gres=gpu:1", ":", "--gres=gpu:2"], env=environ).json()
    assert [(w["gpu"], w["pool"]) for w in workers] == [("0", 700), ("0", 850), ("1", 1700)]


def test_a_scheduler_on_a_login_host_with_no_gpu_serves_gpu_workers(slurm):
    rig(slurm)
    opening = """
    flags = {"job_extra_directives": ["--gres=gpu:2"], "worker_extra_args": ["--rmm-pool-size", "512MiB"]}
    cluster = cc.SLURMCluster(2, cores=2, processes=2, memory="4GB", worker_command="dask_cuda.cli", **flags)
    cluster.wait_for_workers(2, timeout=170)
    """
    workers = python(slurm, opening.rstrip(" ") + SHOW.replace("Client()", "Client(cluster)")).json()
    assert [(w["host"], w["gpu"], w["pool"]) for w in workers] == [("n1", "0", 512), ("n1", "1", 512)]
