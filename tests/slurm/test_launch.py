"""Real Slurm, as an ordinary user."""

import json
import re

import pandas as pd
import pytest

from support import environments
from support.harness import until, until_exists

# Prints one line: the hosts that have workers, once per worker.
HOSTS = """
    import socket
    client = Client()
    client.submit(abs, 1).result()
    print("hosts", json.dumps(sorted(client.run(socket.gethostname).values())), flush=True)
"""


def hosts_seen(output):
    return [json.loads(line) for line in re.findall(r"^hosts (.*)", output, re.MULTILINE)]


@pytest.mark.extras
def test_the_job_script_runs_the_example_on_three_nodes(slurm, testbed):
    slurm.copy("scripts", "examples")
    code, job_id, output = slurm.sbatch("--nodes=3", "scripts/start-slurm.sh")
    assert (code, testbed.ended_job(job_id)) == (0, ("COMPLETED", 0)), output
    curated = pd.read_parquet(slurm.dir / f"curator-jobs/{job_id}/curated")
    assert len(curated) == curated["text"].nunique() == 24 * 350 + 50
    assert set(curated["host"]) == {"n1", "n2", "n3"}
    assert re.findall(r"(n\d) +10\.77\.0\.\d +2 ", output) == ["n1", "n2", "n3"]
    assert {path.name for path in slurm.job.glob("logs/worker*")} == {f"worker_{n}-0.log" for n in range(3)}
    assert "Traceback" not in slurm.logs() + output
    assert "srun: error" not in output
    slurm.ended("succeeded", 0)
    assert testbed("leftovers") == ""


def test_the_job_script_fails_with_the_scripts_code(slurm, testbed):
    slurm.copy("scripts")
    script = slurm.script("Client(scheduler_file=sys.argv[2]); sys.exit(7)", "a b/my script.py")
    environ = {"SCRIPT_PATH": script, "BASE_JOB_DIR": slurm.dir / "my jobs"}
    code, job_id, output = slurm.sbatch("--nodes=3", "scripts/start-slurm.sh", env=environ)
    assert (code, testbed.ended_job(job_id)) == (7, ("FAILED", 7)), output
    slurm.ended("failed", 7, job=slurm.dir / "my jobs" / job_id)


@pytest.mark.parametrize(
    ("shape", "hosts"),
    [
        ("-N2 --ntasks-per-node=2", ["n1", "n1", "n2", "n2"]),
        ("-N2 -c2", ["n1", "n1", "n2", "n2"]),
        ("-N1 -n2 : -N2", ["n1", "n1", "n2", "n3"]),
    ],
)
def test_any_shape_of_step_gives_one_cluster_sized_from_the_grant(slurm, shape, hosts):
    job = slurm.run(HOSTS, launcher=["srun", *shape.split()]).exits(0)
    assert hosts_seen(job.stdout) == [hosts]
    assert slurm.logs().count("Scheduler at:") == 1
    slurm.ended("succeeded", 0)


def test_each_element_of_an_array_is_its_own_cluster(slurm):
    line = f"srun curator-cluster run -- python {slurm.script(HOSTS)}"
    submitted = slurm.start("sbatch", "--parsable", "-N2", "--array=0-1", "--wrap", line).exits(0)
    until(lambda: not slurm.testbed("run", "squeue", "--noheader"), "the array")
    assert [len(hosts) for out in slurm.dir.glob("slurm-*.out") for hosts in hosts_seen(out.read_text())] == [2, 2]
    assert [slurm.marker(job)["state"] for job in (slurm.dir / "curator-jobs").iterdir()] == ["succeeded"] * 2
    assert slurm.cli("status", f"{submitted.stdout.strip()}_1", "--json").json()["state"] == "succeeded"


@pytest.mark.parametrize("job_dir", [None, "shared"])
def test_two_steps_of_one_job_run_side_by_side(slurm, job_dir):
    script = """
        client = Client(scheduler_file=os.environ["SCHEDULER_FILE"])
        assert json.load(open(os.environ["SCHEDULER_FILE"]))["address"] == client.scheduler.address
        open("up" + sys.argv[1], "w")
        hold("up0"), hold("up1")
        print("hosts", json.dumps([client.submit(abs, -1).result(), len(client.nthreads()), client.scheduler.address]))
    """
    step = f"srun --overlap -N2 --mem=2G curator-cluster run --workers 1 -- python {slurm.script(script)}"
    line = f"{step} 0 & {until_exists('up0')}; {step} 1 && wait $!"
    code, _, output = slurm.sbatch("-N2", "--exclusive", "--mem=0", "--wrap", line, env={"JOB_DIR": job_dir})
    first, second = hosts_seen(output)
    assert (code, first[:2], second[:2]) == (0, [1, 2], [1, 2]), output
    assert first[2] != second[2]


def test_a_batch_script_without_srun_is_told_what_to_type(slurm):
    code, _, output = slurm.sbatch("-N3", "--wrap", f"curator-cluster run -- python {slurm.script(HOSTS)}")
    assert (code, hosts_seen(output)) == (0, [["n1"]])
    assert "other 2 nodes are unused. Use: srun --ntasks-per-node=1 curator-cluster run" in output


def test_the_interface_and_the_memory_grant_are_honoured(slurm):
    script = "print(json.dumps(Client().run(lambda dask_worker: dask_worker.memory_manager.memory_limit)))"
    limits = slurm.run(script, launcher=["srun", "-N2", "--mem=2G"], env={"INTERFACE": "ib0"}).json()
    assert {address.split(":")[1]: limit for address, limit in limits.items()} == {
        "//10.78.0.1": 1.5 * 2**30,
        "//10.78.0.2": 2 * 2**30,
    }


def test_real_nemo_curator_runs_from_its_own_kind_of_job_script(slurm):
    slurm.use(environments.build("nemo"))
    slurm.copy("scripts")
    for shard in range(4):  # 20 long documents of its own, 5 that all shards have, and 3 short ones
        texts = [f"{shard} {n} " + "word " * 30 for n in range(20)] + [f"{n} " + "same " * 30 for n in range(5)]
        lines = [json.dumps({"id": f"{shard}-{n}", "text": text}) for n, text in enumerate([*texts, *["hi"] * 3])]
        slurm.write(f"data/{shard}.jsonl", "\n".join(lines))
    script = """
        import argparse, dask, glob, socket
        from nemo_curator import ExactDuplicates, ScoreFilter, get_client
        from nemo_curator.datasets import DocumentDataset
        from nemo_curator.filters import WordCountFilter
        from nemo_curator.utils.script_utils import ArgumentHelper

        args = ArgumentHelper(argparse.ArgumentParser()).add_distributed_args().parse_args()
        client = get_client(**ArgumentHelper.parse_client_args(args))
        data = DocumentDataset.read_json(sorted(glob.glob("data/*")), files_per_partition=1, blocksize=None)
        long = ScoreFilter(WordCountFilter(min_words=10))(data)
        duplicates = ExactDuplicates(id_field="id", text_field="text")(long)
        nodes = sorted(set(client.run(socket.gethostname).values()))
        print("hosts", json.dumps([nodes, dask.__version__, len(data.df), len(long.df), len(duplicates.df)]))
    """
    batch = f"""\
        #!/bin/bash
        export JOB_DIR=$PWD/nemo-curator-jobs/$SLURM_JOB_ID
        export LOGDIR=$JOB_DIR/logs PROFILESDIR=$JOB_DIR/profiles
        export SCHEDULER_FILE=$LOGDIR/scheduler.json SCHEDULER_LOG=$LOGDIR/scheduler.log DONE_MARKER=$LOGDIR/done.txt
        export DEVICE=cpu INTERFACE=eth0 CPU_WORKER_MEMORY_LIMIT=0 RAPIDS_NO_INITIALIZE=1 CUDF_SPILL=1
        export SCRIPT_COMMAND="python {slurm.script(script)} --scheduler-file $SCHEDULER_FILE --device $DEVICE"
        srun scripts/container-entrypoint.sh
    """
    code, job_id, output = slurm.sbatch("-N2", slurm.write("nemo.sh", batch), env={"HF_HUB_OFFLINE": 1})
    assert (code, hosts_seen(output)) == (0, [[["n1", "n2"], "2025.2.0", 112, 100, 20]]), output
    assert "Traceback" not in slurm.logs()
    slurm.ended("succeeded", 0, job=slurm.dir / "nemo-curator-jobs" / job_id)
