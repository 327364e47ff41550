"""Seeing the work, on real jobs: which input failed, what runs, and why nothing moves."""

import re

import pytest

from support.task_watching import ours, shards


def test_on_two_slurm_nodes_the_output_alone_names_three_bad_shards_and_the_bill_is_slurms(slurm, testbed):
    slurm.copy("scripts")
    script = shards("""
        from distributed import wait
        futures = client.map(load, make(corrupt=2, hanging=5, greedy=9))
        wait(futures)
        client.gather(client.map(time.sleep, [3] * 20, pure=False))
        client.gather(futures)
    """)
    settings = {"STALL_TIMEOUT": 5, "TASK_TIMEOUT": 20, "MEMORY_LIMIT": "600MiB"}
    environ = {f"CURATOR_CLUSTER_{name}": value for name, value in settings.items()}
    code, job, output = slurm.sbatch("-N2", "scripts/start-slurm.sh", "python", slurm.script(script), env=environ)
    assert code == 1
    for shard, fate in (
        ("02-corrupt", "JSONDecodeError"),
        ("05-hanging", "TimeoutError"),
        ("09-greedy", "memory limit"),
    ):
        named = rf"task load on {slurm.dir}/in/{shard}.jsonl \(on n[12]\) .*{fate}"
        assert re.search(named, "\n".join(ours(output).splitlines()[-12:])), output
    assert re.search(
        r"Bill: 2 nodes for \d+ s, [\d.]+ node-hours, [\d.]+ GPU-hours, workers \d+% busy\.$", ours(output)
    )

    record = testbed("run", "env", "SLURM_TIME_FORMAT=%s", "scontrol", "show", "job", job)
    started, ended = (int(re.search(rf"\b{name}=(\d+)", record)[1]) for name in ("StartTime", "EndTime"))
    report = slurm.cli("report", job, "--json").json()
    print("billed", report["node_seconds"], "by us, and by Slurm", 2 * (ended - started))
    assert report["node_seconds"] == pytest.approx(2 * (ended - started), rel=0.05, abs=6)
    assert report["gpu_seconds"] == pytest.approx(2 * report["node_seconds"], abs=0.1)  # held, though not used
    slurm.assert_clean()
