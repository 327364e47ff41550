"""Every example runs here, on one node. Other tests take them to Slurm, SSH hosts, containers and the fake clouds."""

import json
import shutil

import pytest

from support import environments
from support.harness import ROOT

# Its arguments, and what it must print.
EXAMPLES = {
    "all_reduce.py": ("", "rank 0 of 1: the sum is 0"),
    "count_unique.py": ("", "8450 unique documents, from 1 nodes"),
    "curate.py": ("--input two", "read 3 documents; 2 passed the filter; 1 are unique"),
    "curate_gpu.py": ("--input two --device gpu", "read 3 documents; 1 are long enough and unique"),
    "notebook.ipynb": ("", "tasks ran on "),
    "pipeline.py": ("--shards 1", "1 loads of the model"),
}
NOT_RUN_HERE = {"corpus.py", "curate_ray.py"}  # one is imported, and with_ray/ runs the other


@pytest.mark.parametrize("name", sorted({path.name for path in ROOT.glob("examples/*.*")} - NOT_RUN_HERE))
@pytest.mark.extras
def test_each_example_runs(box, name):
    arguments, result = EXAMPLES[name]
    box.copy("examples")
    long = "river stone light garden window market letter winter bridge paper music " * 2
    for shard, texts in {"a": [long, "short"], "b": [long]}.items():
        box.write(f"two/{shard}.jsonl", "".join(json.dumps({"id": shard, "text": text}) + "\n" for text in texts))
    flags, command = ["--workers", 1], ["python", f"examples/{name}"]
    if name == "all_reduce.py":
        box.use(environments.build("torch"))
        flags = ["--mode", "per-node"]
    elif name == "curate_gpu.py":  # on pandas; only test_gpu_hardware.py runs it on cuDF
        flags += ["--preload", shutil.copy(ROOT / "tests/support/fakes/dask_cudf.py", box.dir / "examples")]
    elif name == "notebook.ipynb":
        box.environ["HOME"] = box.dir
        command = ["jupyter", "nbconvert", "--execute", "--to=markdown", "--no-input", "--stdout", f"examples/{name}"]
    job = box.cli("run", *flags, "--", *command, *arguments.split()).exits(0)
    assert result in job.stdout
    box.ended("succeeded", 0)
