"""One node on this machine, with real Dask."""

import json
import re

import pandas as pd
import pytest

from support.harness import HOLDING, ROOT

EXAMPLE = ROOT / "examples/curate.py"


@pytest.mark.extras
def test_the_example_curates_and_leaves_nothing(box):
    job = box.cli("run", "--", "python", EXAMPLE, "--shards", 4).exits(0)
    assert "read 2000 documents; 1600 passed the filter; 1450 are unique" in job.stdout
    curated = pd.read_parquet(box.job / "curated")
    assert len(curated) == curated["text"].nunique() == 4 * 350 + 50
    assert re.search(r"node +address +workers +memory +scratch\n.* 127\.0\.0\.1 .* \(\S+ \w+ free\)", job.stderr)
    assert "Traceback" not in box.logs() + job.output
    assert "warning" not in job.output
    assert {path.name for path in (box.job / "logs").iterdir()} == {
        "attempts", "done.txt", "scheduler.log", "worker_0-0.log",
    }  # fmt: skip
    box.ended("succeeded", 0)


@pytest.mark.extras
def test_the_example_reads_a_users_files_as_they_are_saved(box):
    prose = "one two three four five six seven eight"
    lines = [json.dumps({"body": f"{prose} {ending}"}) for ending in ("a", "b", "a")]
    box.write("in/windows.JSONL", ("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").encode())
    box.write("in/wide.jsonl", json.dumps({"body": f"{prose} c"}).encode("utf-16"))
    box.write("in/empty.jsonl", b"")
    flags = ["--input", "in", "--output", "out", "--min-words", 5]
    box.cli("run", "--", "python", EXAMPLE, *flags, "--text-field", "body").exits(0)
    assert sorted(text[-1] for text in pd.read_parquet(box.dir / "out")["text"]) == ["a", "b", "c"]
    box.cli("run", "--", "python", EXAMPLE, *flags).exits(1).says("line 1: expected one JSON object")


def test_every_way_to_make_a_client_joins_over_tls(box):
    script = """
        file, address = os.environ["SCHEDULER_FILE"], os.environ["SCHEDULER_ADDRESS"]
        clients = [Client(), Client(scheduler_file=file), Client(address)]
        import curator_cluster
        clients.append(curator_cluster.connect())
        seen = [[c.scheduler.address, list(c.nthreads().values()), c.submit(abs, -1).result()] for c in clients]
        print(json.dumps(seen))
    """
    seen = box.run(script, "--workers", 3).json()
    assert seen[0][0].startswith("tls://127.0.0.1:")
    assert seen == [[seen[0][0], [1, 1, 1], 1]] * 4


def test_input_output_and_status_pass_through(box):
    job = box.cli("run", "--", "sh", "-c", 'cat; echo "$0" >&2; exit 3', "$(a b);'", stdin="fed in\n").exits(3)
    assert job.stdout == "fed in\n"
    assert "$(a b);'" in job.stderr.splitlines()
    box.ended("failed", 3, "exited with code 3")


@pytest.mark.parametrize(("program", "code"), [("no-such-program", 127), ("./plain.py", 126)])
def test_a_command_that_cannot_start_gets_the_shells_code(box, program, code):
    box.write("plain.py", "print(1)")
    box.cli("run", "--", program).exits(code)
    box.ended("failed", code, program)


@pytest.mark.parametrize("fork", ["on", "off"])
def test_workers_share_the_scripts_directory_modules_and_may_use_multiprocessing(box, fork):
    helper = """
        import multiprocessing, os
        def double(x):
            return 2 * x
        def work(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return [os.getcwd(), pool.map(double, [1, 2]), os.environ["OMP_NUM_THREADS"], hash("text")]
    """
    box.write("code dir/helper.py", helper)
    script = """
        import helper
        client = Client()
        results = [client.submit(helper.work, method, workers=[worker]).result()
                   for method, worker in zip([None, "fork"], client.nthreads())]
        print(json.dumps([results, client.run_on_scheduler(helper.double, 4), os.environ.get("OMP_NUM_THREADS")]))
    """
    box.script(script, "code dir/main.py")
    environ = {"SCRIPT_COMMAND": "python 'code dir/main.py'"}
    (first, second), on_scheduler, own_threads = box.cli("run", "--workers", 2, "--fork", fork, env=environ).json()
    assert first == second
    assert first[:3] == [str(box.dir), [2, 4], "1"]
    assert (on_scheduler, own_threads) == (8, None)
    box.ended("succeeded", 0)


def test_a_script_may_shut_the_cluster_down_and_carry_on(box):
    script = """
        client = Client()
        client.submit(abs, 1).result()
        import psutil
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        client.shutdown()
        psutil.wait_procs(workers)
        print("carried on")
    """
    box.run(script).exits(0).says("carried on")
    box.ended("succeeded", 0)
    assert "Traceback" not in box.logs()


@pytest.mark.extras
def test_data_spills_to_private_scratch_which_is_removed(box):
    script = """
        import numpy, glob
        from distributed import wait
        client = Client()
        kept = client.map(lambda i: numpy.random.default_rng(i).random(2**22), range(14))
        wait(kept)
        (folder,) = glob.glob("local disk/*")
        print(json.dumps([os.stat(folder).st_mode & 0o777, len(glob.glob(folder + "/**/storage/*", recursive=True))]))
    """
    mode, spilled = box.run(script, "--workers", 1, "--memory-limit", "600MB", "--scratch-dir", "local disk").json()
    assert mode == 0o700
    assert spilled > 0
    assert list((box.dir / "local disk").iterdir()) == []


def test_nemo_curators_variables_keep_their_meaning(box):
    places = {
        "JOB_DIR": "my job",
        "LOGDIR": "else/where",
        "PROFILESDIR": "p/q",
        "SCHEDULER_FILE": "s/f.json",
        "SCHEDULER_LOG": "s/l/sched.txt",
        "DONE_MARKER": "m/done",
    }
    script = """
        client = Client(scheduler_file=sys.argv[2])
        limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
        print(json.dumps([sys.argv[1:], client.scheduler.address[:6], list(limits.values()), os.environ["WORKER_LOG"]]))
    """
    environ = {
        **places,
        "SCRIPT_PATH": box.script(script),
        "DEVICE": "cpu",
        "INTERFACE": "lo",
        "PROTOCOL": "tcp",
        "CPU_WORKER_PER_NODE": 3,
        "CPU_WORKER_MEMORY_LIMIT": 0,
        "RMM_WORKER_POOL_SIZE": "72GiB",
        "RMM_SCHEDULER_POOL_SIZE": "1GB",
    }
    copied = box.write("elsewhere/entry point.sh", (ROOT / "scripts/container-entrypoint.sh").read_bytes())
    job = box.start("bash", copied, env=environ)
    arguments, scheme, limits, worker_log = job.json()
    assert arguments == ["--scheduler-file", str(box.dir / "s/f.json"), "--device", "cpu"]
    assert (scheme, [limit or 0 for limit in limits]) == ("tls://", [0, 0, 0])
    assert worker_log == str(box.dir / "else/where/worker_0-0.log")
    assert "leaves the cluster open" not in job.stderr
    assert "Scheduler at" in (box.dir / "s/l/sched.txt").read_text()
    assert json.loads((box.dir / "m/done").read_text())["state"] == "succeeded"
    assert (box.dir / "p/q").is_dir()
    assert box.cli("status", "my job", "--json").json()["state"] == "succeeded"


def test_dry_run_names_each_origin_and_starts_nothing(box):
    environ = {"CPU_WORKER_PER_NODE": 5, "CURATOR_CLUSTER_THREADS": 2, "DEVICE": "gpu", "PROTOCOL": "tls"}
    plan = box.cli("run", "--dry-run", "--device", "cpu", "--", "python", "a b.py", env=environ).exits(0).stdout
    for row in (
        "workers +5 +CPU_WORKER_PER_NODE",
        "threads +2 +CURATOR_CLUSTER_THREADS",
        "device +cpu +--device",
        "command +python 'a b.py' +the command line",
        r"interface +lo \(127.0.0.1\) +default",
    ):
        assert re.search(f"^{row}$", plan, re.MULTILINE), plan
    assert not (box.dir / "curator-jobs").exists()


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"], ["run", "--dry-run"]])
@pytest.mark.extras
def test_help_and_dry_run_import_no_dask(box, words):
    imports = box.start("python", "-X", "importtime", "-m", "curator_cluster", *words).exits(0).stderr
    modules = {line.split("|")[-1].strip().split(".")[0] for line in imports.splitlines()}
    assert "click" in modules
    assert not modules & {"dask", "distributed", "numpy", "pandas"}


def test_a_bad_value_exits_2_with_what_is_allowed(box):
    job = box.cli("run", "--", "touch", "ran", env={"DEVICE": "tpu"}).exits(2)
    assert "DEVICE='tpu' is not valid: use one of auto, cpu, gpu." in job.stderr
    assert not (box.dir / "ran").exists()
    box.ended("failed", 2, "DEVICE")


@pytest.mark.extras
def test_the_agent_holds_no_dask(box):
    job = box.run(HOLDING).says("holding")
    for process in box.guard_and_node():
        assert not [m.path for m in process.memory_maps() if re.search("msgpack|tornado|numpy|libcuda", m.path)]
    box.release()
    job.exits(0)


def test_a_job_inside_a_job_is_its_own(box):
    inner = box.script("print(Client().scheduler.address, os.environ['JOB_DIR'])")
    job = box.cli("run", "--", "sh", "-c", f'echo "$SCHEDULER_ADDRESS $JOB_DIR"; curator-cluster run python {inner}')
    outer, nested = (line.split() for line in job.exits(0).stdout.splitlines())
    assert outer[0] != nested[0]
    assert outer[1] != nested[1]


def test_a_users_file_named_like_a_library_does_not_break_the_cluster(box):
    box.write("tornado.py", "raise SystemExit('shadowed')")
    script = box.script("print(Client().submit(abs, -3).result())", "code/main.py")
    assert box.cli("run", "--", "python", script).exits(0).stdout == "3\n"
