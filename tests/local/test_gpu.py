"""Real dask-cuda and the real RMM pool, on the fake driver in support/fakes/. No test here meets a GPU."""

import os
import re

import pytest

from support.gpu import SHOW, pass_on_real_gpus, rig
from support.harness import require

MIB = 2**20
UUID = "-00000000-0000-0000-0000-00000000000"


def test_a_driver_that_setup_brings_is_found(box):
    rig(box)
    (box.dir / "rig/libnvidia-ml.so.1").rename(box.dir / "driver")
    flags = ["--mode", "per-node", "--setup", "mv driver rig/libnvidia-ml.so.1"]
    box.cli("run", *flags, "--", "sh", "-c", "echo found $SKYPILOT_NUM_GPUS_PER_NODE").exits(0).says("found 3")


def column(workers, key):
    return [worker[key] for worker in workers]


@pytest.mark.parametrize("release", ["rapids", "rapids-25.4"])
def test_each_granted_gpu_gets_a_worker_with_its_own_pool_limit_and_cpus(box, release):
    rig(box, release)
    first, second = sorted(os.sched_getaffinity(0))[:2]
    masks = [0, 1 << first, 1 << second]
    environ = {"CUDA_VISIBLE_DEVICES": "1,2", "FAKE_CUDA_LOG": "cuda.txt", "FAKE_GPUS_CPUS": ",".join(map(str, masks))}
    job = box.run(SHOW, "--rmm-pool-size", "50%", env=environ, launcher=["taskset", "-c", f"{first},{second}"])
    workers = job.json()
    assert column(workers, "gpu") == ["1", "2"]
    assert column(workers, "visible") == [["1", "2"]] * 2
    assert column(workers, "pool") == [1000, 1500]  # dask-cuda alone takes half of GPU 0
    assert column(workers, "spill_at") == [1600, 2400]  # dask-cuda alone gives both those of GPU 1
    assert column(workers, "cpus") == [[first], [second]]  # likewise
    assert column(workers, "spill") == [True, True]
    assert column(workers, "ports") == [1, 1]  # no HTTP
    touched = {int(line.split()[0]) for line in (box.dir / "cuda.txt").read_text().splitlines()}
    assert touched == set(column(workers, "pid"))
    assert "using GPU workers (auto: 2 GPUs allocated" in job.stderr
    assert re.search(r"1,2 \(Fake GPU\) +1000 MiB, 1.5 GiB", job.stderr)
    if release == "rapids":  # 25.4 makes its context through Numba, which needs more driver than the fake is
        assert "Traceback" not in box.logs()
    box.ended("succeeded", 0)


def test_eight_gpus_on_one_node(box):
    rig(box)
    environ = {"FAKE_GPUS": ",".join(["1000"] * 8), "CUDF_SPILL": "off"}
    flags = ["--rmm-pool-size", "2000MiB", "--rmm-managed-memory", "--rmm-maximum-pool-size", "3GiB"]
    workers = box.run(SHOW, *flags, "--device-memory-limit", "0.5", env=environ).json()
    assert column(workers, "gpu") == list("01234567")
    for worker in workers:
        assert (worker["pool"], worker["spill_at"], worker["spill"]) == (2000, 500, False)
        assert (worker["asked"]["managed_memory"], worker["asked"]["maximum"]) == (True, 3072 * MIB)


def test_uuids_and_mig_slices_pass_through_and_are_sized_by_their_own_memory(box):
    rig(box)
    ids = [f"GPU{UUID}2", f"MIG{UUID}1"]  # NVML knows no CPUs for these, which alone makes dask-cuda raise
    environ = {"CUDA_VISIBLE_DEVICES": ",".join(ids), "FAKE_GPUS_MIG": "0,1"}
    workers = box.run(SHOW, "--rmm-pool-size", "0.5", env=environ).json()
    assert [(w["gpu"], w["pool"], w["spill_at"]) for w in workers] == [(ids[0], 1500, 2400), (ids[1], 250, 400)]


def test_explicit_comms_work_under_tls(box):
    rig(box, "rapids-25.4")
    script = """
        from dask_cuda.explicit_comms import comms
        async def greet(state):
            ((_, peer),) = state["eps"].items()
            await peer.write(state["rank"])
            return [peer.peer_address[:6], await peer.read()]
        client = Client()
        print(json.dumps(sorted(comms.default_comms().run(greet))))
    """
    assert box.run(script, "--gpus", 2).json() == [["tls://", 0], ["tls://", 1]]


def test_rapids_variables_keep_their_meaning(box):
    rig(box)
    script = """
        def read():
            names = "CUDF_SPILL RAPIDS_NO_INITIALIZE LIBCUDF_CUFILE_POLICY KVIKIO_COMPAT_MODE"
            names += " DASK_DISTRIBUTED__RMM__POOL_SIZE"
            return [os.environ.get(name) for name in names.split()]
        client = Client()
        print(json.dumps([read(), client.run_on_scheduler(read), client.submit(read).result()[2:]]))
    """
    environ = {
        "CUDF_SPILL": 1,
        "RAPIDS_NO_INITIALIZE": 0,
        "LIBCUDF_CUFILE_POLICY": "off\r",
        "RMM_SCHEDULER_POOL_SIZE": "1GB",
    }
    command, scheduler, worker = box.run(script, "--gpus", 1, env=environ).json()
    assert command == ["on", None, "OFF", "ON", None]
    assert scheduler == ["on", None, "OFF", "ON", "1000000000"]
    assert worker == ["OFF", "ON", None]


def test_cpu_workers_leave_the_gpus_alone(box):
    rig(box)
    environ = {"FAKE_CUDA_LOG": "cuda.txt", "CURATOR_CLUSTER_PRELOAD": None}
    box.run("Client().submit(abs, 1).result()", "--device", "cpu", env=environ).exits(0)
    assert not (box.dir / "cuda.txt").exists()


BOTH = ("libnvidia-ml.so.1", "libcuda.so.1")


@pytest.mark.parametrize(
    ("libraries", "environ", "code", "words"),
    [
        (BOTH, {"FAKE_GPUS": 40960, "RMM_WORKER_POOL_SIZE": "72GiB"}, 2, "72 GiB, but GPU 0 .* has 40 GiB .*use 34GiB"),
        (BOTH, {"FAKE_GPUS_USED": "0,1900"}, 125, "GPU 1 .* is busy, with only 100 MiB of 2 GiB free"),
        (BOTH, {"FAKE_RMM_FULL": "1"}, 125, "GPU 1 .* has no room for a pool of 1.7 GiB"),
        (BOTH, {"FAKE_CUDA_FIRST": "0"}, 125, f"landed on GPU{UUID}0"),
        (BOTH, {"CUDA_VISIBLE_DEVICES": ""}, 2, "no GPU is allocated"),
        (BOTH, {"CUDA_VISIBLE_DEVICES": "0,7"}, 2, "has no GPU 7"),
        (BOTH, {"CUDA_VISIBLE_DEVICES": f"0,GPU{UUID}0"}, 2, "twice"),
        (BOTH, {"PROTOCOL": "ucx"}, 2, "distributed-ucxx"),
        ((), {"CUDA_VISIBLE_DEVICES": "0"}, 2, "NVIDIA driver .* does not load"),
        (BOTH[:1], {"CUDA_VISIBLE_DEVICES": "0"}, 125, "GPU 0 .* gave no CUDA context"),
    ],
    ids=["large pool", "busy", "busy later", "one device", "none", "unknown", "twice", "ucx", "no NVML", "no CUDA"],
)
def test_a_gpu_fault_ends_the_job_with_one_sentence(box, libraries, environ, code, words):
    require(not os.path.exists("/dev/nvidiactl") or libraries == BOTH, "a machine with no real driver")
    rig(box, libraries=libraries)
    job = box.run("open('ran', 'w')", "--device", "gpu", env=environ).exits(code)
    (said,) = [line for line in job.stderr.splitlines() if "waiting for" not in line]
    assert re.search(words, said)
    assert not (box.dir / "ran").exists()
    box.ended("failed", code)


def test_without_dask_cuda_gpu_is_refused_and_auto_says_why(box):
    box.cli("run", "--device", "gpu", "true", env={"CUDA_VISIBLE_DEVICES": "0"}).exits(2).says(
        "curator-cluster[cuda12]"
    )
    plan = box.cli("run", "--dry-run", env={"CUDA_VISIBLE_DEVICES": "0"}).exits(0).stdout
    assert re.search("device +cpu +auto: dask-cuda is not installed", plan)


def test_ucx_is_passed_on_where_its_package_is_installed(box):
    """A stand-in package, so Dask finds no such transport; the point is that nothing falls back."""
    box.write("site/distributed_ucxx/__init__.py", "")
    job = box.cli("run", "--protocol", "ucx", "true", env={"PYTHONPATH": box.dir / "site"}).exits(125)
    assert "ucx" in job.stderr.lower()
    assert "tls://" not in box.logs()


def test_doctor_and_status_show_the_gpus(box):
    rig(box)
    box.cli("doctor").exits(0).says("GPU 2 (Fake GPU) gets a pool of 2.5 GiB")
    box.cli("doctor", env={"RMM_WORKER_POOL_SIZE": "72GiB"}).exits(2).says("use 850MiB")
    job = box.cli("run", "--gpus", 1).says("to end the job")
    watch = box.cli("status", "--watch").says("1, 3% busy")
    box.cli("stop").exits(0)
    job.exits(0), watch.exits(0)


SLICE = "MIG-0000000{}-0000-0000-0000-00000000000{}".format


@pytest.mark.parametrize(
    ("visible", "used"),
    [(None, ["0", SLICE(0, 1), SLICE(1, 1)]), ("1", [SLICE(0, 1)]), (SLICE(1, 1), [SLICE(1, 1)])],
    ids=["unset", "the parent", "a slice"],
)
def test_of_a_gpu_that_mig_splits_only_the_slices_are_used(box, visible, used):
    rig(box)
    environ = {"FAKE_GPUS": "500,2000", "FAKE_GPUS_MIG": "0,2", "CUDA_VISIBLE_DEVICES": visible}
    workers = box.run(SHOW, "--rmm-pool-size", "0.5", env=environ).json()
    assert [(worker["gpu"], worker["pool"]) for worker in workers] == [(name, 250) for name in used]


def test_a_gpu_that_shares_the_hosts_memory_gets_no_pool_and_only_dasks_spilling(box):
    rig(box)
    script = """
        def report(dask_worker):
            import cudf
            return [dask_worker.rmm_asked, cudf.get_option("spill"), type(dask_worker.data).__name__]
        print(json.dumps([os.environ["DEVICE"], os.environ["CUDF_SPILL"], *Client().run(report).values()]))
    """
    job = box.run(script, env={"FAKE_GPUS": 1, "FAKE_GPUS_UNIFIED": 1})
    assert job.json() == ["gpu", "off", [{}, False, "SpillBuffer"]]
    assert "Traceback" not in box.logs()
    box.cli("doctor", env={"FAKE_GPUS_UNIFIED": 1, "CURATOR_CLUSTER_DEVICE_MEMORY_LIMIT": "1GB"}).says("is ignored")


@pytest.mark.parametrize(("used", "code", "words"), [(0, 0, "700 MiB"), (100, 0, "630 MiB"), (600, 125, "is busy")])
def test_cached_files_do_not_make_a_gpu_busy_that_is_a_numa_node(box, used, code, words):
    rig(box)
    environ = {"FAKE_GPUS": 1000, "FAKE_GPUS_CACHED": 900 - used, "FAKE_GPUS_USED": used}
    box.cli("run", "--dry-run", env=environ).exits(code).says(words)


def test_exclusive_mode_runs_tasks_and_says_beforehand_that_the_script_gets_no_context(box):
    rig(box)
    script = """
        from cuda.bindings import driver
        driver.cuInit(0)
        print(json.dumps([Client().submit(abs, -1).result(), driver.cuDevicePrimaryCtxRetain(0)[0].name]))
    """
    job = box.run(script, "--gpus", 2, env={"FAKE_GPUS_EXCLUSIVE": box.dir})
    assert job.json() == [1, "CUDA_ERROR_DEVICE_UNAVAILABLE"]
    assert job.stderr.count("exclusive-process mode") == 1


@pytest.mark.parametrize("release", ["rapids", "rapids-25.4"])
def test_a_script_that_has_not_imported_dask_cuda_scatters_a_frame(box, release):
    rig(box, release)
    script = """
        import cudf
        client = Client()
        doubled = client.submit(lambda frame: cudf.DataFrame(frame.content * 2), client.scatter(cudf.DataFrame(b"ab")))
        print(json.dumps([doubled.result().content.decode(), "dask_cuda" in sys.modules]))
    """
    assert box.run(script, "--gpus", 1).json() == ["abab", False]


@pytest.mark.parametrize(("flags", "limits"), [((), [None, None]), (("--device-memory-limit", "0.5"), [500, 1000])])
def test_the_device_memory_limit_reaches_cudfs_own_spilling(box, flags, limits):
    rig(box)
    script = """
        def limit():
            import cudf
            return os.environ["CUDA_VISIBLE_DEVICES"], cudf.get_option("spill_device_limit")
        print(json.dumps([size and size >> 20 for _, size in sorted(Client().run(limit).values())]))
    """
    assert box.run(script, "--gpus", 2, *flags).json() == limits


@pytest.mark.parametrize("spill", ["on", "off"])
def test_frames_beyond_the_gpu_and_the_host_reach_the_disk_or_the_verdict_names_the_way_there(box, spill):
    rig(box)
    script = """
        from distributed import wait
        def frame(number):
            import cudf
            time.sleep(0.1)
            return cudf.DataFrame(os.urandom(2**24))
        client = Client()
        wait(frames := client.map(frame, range(64)))
        assert all(one.status == "finished" for one in frames)
        print(*client.run(lambda dask_worker: len(dask_worker.data.disk)).values())
    """
    flags = ["--gpus", 1, "--memory-limit", "900MiB", "--device-memory-limit", "50MiB", "--stall-timeout", 3]
    job = box.run(script, *flags, *["--cudf-spill=off"] * (spill == "off"))
    if spill == "off":
        assert job.json() > 0
    else:
        assert job.code
        assert "--cudf-spill=off" in box.marker()["reason"]


def test_a_gpu_stage_of_a_cpu_job_makes_the_script_and_the_scheduler_spill_as_its_workers_do(box):
    rig(box)
    script = """
        import cudf, curator_cluster as cc
        client, seen = Client(), []
        for settings in ({}, {"cudf_spill": False}):
            cc.stage("gpu", device="gpu", gpus=1, **settings)
            on_scheduler = client.run_on_scheduler(lambda: os.environ.get("CUDF_SPILL"))
            seen.append([os.environ.get("CUDF_SPILL"), cudf.get_option("spill"), on_scheduler])
        print(json.dumps(seen))
    """
    assert box.run(script, "--device", "cpu", "--workers", 1).json() == [["on", True, "on"], ["off", False, "off"]]


def test_a_stage_waits_for_what_the_last_one_took_beyond_its_pool(box):
    rig(box)
    script = """
        import curator_cluster as cc
        client = Client()
        client.submit(lambda: pathlib.Path(f"ledger/0-{os.getpid()}-850").touch()).result()
        cc.stage("next", rmm_pool_size=None)
        print(client.submit(lambda: __import__("rmm").mr.get_current_device_resource().pool_size() >> 20).result())
    """
    (box.dir / "ledger").mkdir()
    assert (
        box.run(script, "--gpus", 1, "--rmm-pool-size", 0, env={"FAKE_GPUS_LEDGER": box.dir / "ledger"}).json() == 700
    )


def test_the_hardware_tests_keep_to_the_granted_gpus_and_find_the_driver(box, monkeypatch):
    rig(box)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(box.environ.pop("LD_LIBRARY_PATH")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    pass_on_real_gpus(box)
    assert re.findall(r"GPU (\d) \(Fake GPU\)", box.cli("doctor").exits(0).stdout) == ["2"]
