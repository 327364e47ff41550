"""Real NeMo Curator 1.4, with its own SlurmRayClient left in the script, on two nodes of real Slurm."""

import json

import pytest

from support import environments
from support.ray_jobs import ended


@pytest.mark.parametrize("executor", ["xenna", "ray-data"])
def test_a_read_filter_and_write_pipeline_runs_unchanged(ray, executor):
    ray.use(environments.build("curator"))
    ray.copy("examples")
    changes = ["--set", f"run=python examples/curate_ray.py --executor {executor}", "--set", "cluster.workers=3"]
    job = ray.cli("submit", "examples/jobs/ray.yaml", *changes, "--wait").exits(0, 600)

    def documents(folder):
        lines = (line for path in (ray.dir / folder).glob("*.jsonl") for line in path.read_text().splitlines())
        return sorted((one["id"], one["text"]) for one in map(json.loads, lines))

    expected = [(name, text) for name, text in documents("curated-input") if len(text.split()) >= 50]
    assert documents("curated") == expected
    assert f"kept {8 * 460} documents" in job.stdout
    nodes = ray.cli("report", "--json").json()["nodes"]
    assert [node["task_seconds"] > 0 for node in nodes] == [True, True]
    ended(ray, "succeeded", 0)
