"""examples/pipeline.py on real Slurm and on real text, through the changes that a corpus meets."""

import ast
import json
import re
import shutil
from pathlib import Path

import distributed
import pandas as pd
import pytest

from support.harness import LONG_PATIENCE, until

# Added to the example, so that the test sees the scorer's shards and can hold one.
WATCHED = """
score = Scorer.__call__
def watched(self, source, target):
    with open("scorer.log", "a") as log:
        log.write(source.name + "\\n")
    while os.path.exists("hold") and len(open("scorer.log").readlines()) > 1:
        __import__("time").sleep(0.05)
    return score(self, source, target)
Scorer.__call__ = watched
"""


def docstrings(path):
    nodes = [
        node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef | ast.ClassDef)
    ]
    return list(filter(None, map(ast.get_docstring, nodes)))


@pytest.mark.waits
@pytest.mark.extras
def test_after_each_change_the_output_is_a_first_runs_and_only_changed_bytes_are_scored(slurm, testbed):
    slurm.copy("examples")
    example = slurm.dir / "examples/pipeline.py"
    example.write_text(
        example.read_text().replace('\nif __name__ == "__main__"', WATCHED + '\nif __name__ == "__main__"')
    )
    package, log = Path(distributed.__file__).parent, slurm.dir / "scorer.log"

    def add(module, name, least_words=0):
        texts = [text for text in docstrings(package / f"{module}.py") if len(text.split()) >= least_words][:40]
        slurm.write(f"in/{name}.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts).encode())

    def contents(folder):
        return {path.name: path.read_bytes() for path in (slurm.dir / folder).glob("*.parquet")}

    def submit(**envs):
        log.unlink(missing_ok=True)
        sets = [
            "--set=slurm.cpus=1",
            "--set=slurm.time=60",
            "--set=slurm.requeue=1",
            "--env=INPUT=in",
            "--env=WORK=work",
        ]
        envs = [f"--env={name}={value}" for name, value in envs.items()]
        return slurm.cli("submit", "examples/jobs/pipeline.yaml", "--wait", *sets, *envs)

    def check(job, min_words, before):
        """Returns the scorer's inputs."""
        job.exits(0, LONG_PATIENCE)
        now, scored = contents("work/unique"), sorted(log.read_text().split()) if log.exists() else []
        assert scored == sorted(name for name, content in now.items() if before.get(name) != content)
        shutil.rmtree(slurm.dir / "first", ignore_errors=True)
        words = ["python", example, "--input=in", "--work=first", f"--min-words={min_words}"]
        slurm.cli("run", "--workers", 1, "--", *words).exits(0)
        assert contents("work/scored") == contents("first/scored")
        assert len(pd.read_parquet(slurm.dir / "work/scored")) > 20
        print(f"scored {len(scored)} of {len(now)}")
        return now, len(scored)

    add("client", "b"), add("scheduler", "c"), add("worker", "d"), add("utils", "e", least_words=40)
    unique, count = check(submit(), 20, {})
    assert count == 4

    job = submit(MIN_WORDS=40)
    unique, count = check(job, 40, unique)
    assert "4 to do: `min_words` was 20, is 40" in job.stdout and count == 3

    add("core", "f"), add("worker", "a")  # the second has the texts of a later shard, which so changes
    unique, count = check(submit(MIN_WORDS=40), 40, unique)
    assert count == 3

    (slurm.dir / "in/a.jsonl").unlink()
    assert re.search(r'in/a.jsonl.*orphans="remove"', submit(MIN_WORDS=40).exits(1).stdout)
    unique, count = check(submit(MIN_WORDS=40, ORPHANS="remove"), 40, unique)
    assert (count, len(unique)) == (1, 5)

    (slurm.dir / "hold").touch()
    job = submit(MIN_WORDS=20)
    until(lambda: log.exists() and len(log.read_text().split()) == 2, lambda: job.output, LONG_PATIENCE)
    testbed("run", "scancel", "--signal=USR1", testbed("run", "squeue", "--noheader", "--format=%i").strip())
    job.says("the time limit is near"), (slurm.dir / "hold").unlink()
    assert (check(job, 20, unique)[1], job.stdout.count("out of time; requeueing")) == (4, 1)
