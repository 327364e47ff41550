"""Reruns of `map_shards` beside datatrove and Snakemake, and a first run beside that of release 0.2.0.

    python benchmarks/reruns.py [--only campaign|first]

It needs `pip install datatrove snakemake`, and a clone that has the release's commit. The text is the docstrings of
the installed Dask.
"""

import argparse
import ast
import contextlib
import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
import psutil

ROOT, RELEASE = Path(__file__).absolute().parents[1], "607eb1c"
SHARDS, PATIENCE = 24, 600
FIRST_SHARDS, FIRST_BYTES, FIRST_PAIRS = 8, 64 * 2**20, 9

# All three tools call these two functions, each over the output of the one before.
STEPS = """
import json, os, time
def note(*words):
    with open(os.environ["SHARD_LOG"], "a") as log:
        log.write(" ".join(words) + "\\n")
def is_good(text):
    return len(text.split()) >= int(os.environ["MIN_WORDS"]) and "Deprecated" not in text
def clean(source, target):
    note("start", "clean", source.name), time.sleep(0.1)
    lines = source.read_text().splitlines(keepends=True)
    target.write_text("".join(line for line in lines if is_good(json.loads(line)["text"])))
    note("end", "clean", source.name)
def score(source, target):
    note("start", "score", source.name)
    target.write_text("".join(f"{len(set(line.split()))}\\n" for line in source.read_text().splitlines()))
    note("end", "score", source.name)
"""
PLAIN = """
import pathlib, steps
for source in pathlib.Path("raw").iterdir():
    steps.clean(source, clean := pathlib.Path("../clean", source.name))
    steps.score(clean, pathlib.Path("../score", source.name))
"""
OURS = """
import curator_cluster as cc, steps
cc.map_shards(steps.clean, "raw", "clean", orphans="remove")
cc.map_shards(steps.score, "clean", "score")
"""
DATATROVE = """
import functools, pathlib, steps
from datatrove.executor import LocalPipelineExecutor
from datatrove.io import get_datafolder
def run(documents, rank, world_size, inputs, stage):
    for name in get_datafolder(inputs).get_shard(rank, world_size):
        getattr(steps, stage)(pathlib.Path(inputs, name), pathlib.Path(stage, name))
    yield from ()
if __name__ == "__main__":
    for inputs, stage in (("raw", "clean"), ("clean", "score")):
        pathlib.Path(stage).mkdir(exist_ok=True)
        step, tasks = functools.partial(run, inputs=inputs, stage=stage), len(get_datafolder(inputs).list_files())
        LocalPipelineExecutor([step], tasks=tasks, workers=2, logging_dir=f"logs/{stage}", start_method="fork").run()
"""
# It is told of the module and of the variable, as a careful user would tell it.
SNAKEFILE = """
import os, sys
from pathlib import Path
sys.path.insert(0, ".")
import steps
rule all:
    input: expand("score/{name}", name=os.listdir("raw"))
rule clean:
    input: "raw/{name}", "steps.py"
    output: "clean/{name}"
    params: os.environ["MIN_WORDS"]
    run: steps.clean(Path(input[0]), Path(output[0]))
rule score:
    input: "clean/{name}", "steps.py"
    output: "score/{name}"
    run: steps.score(Path(input[0]), Path(output[0]))
"""
RUN = [sys.executable, "-m", "curator_cluster", "run", "--workers", "2", "--", sys.executable]
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--cores=2", "--force-use-threads", "--rerun-incomplete", "--nolock"]
TOOLS = {"map_shards": [*RUN, "ours.py"], "datatrove": [sys.executable, "peer.py"], "Snakemake": SNAKEMAKE}


def documents():
    for path in sorted(Path(dask.__file__).parent.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                yield json.dumps({"text": text}) + "\n"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


class Campaign:
    """One tool's project, in the current folder. A step returns True if it has changed what `clean` does."""

    def __init__(self, command, home, texts):
        self.command, self.home, self.texts, self.log = command, home, texts, home / "shards.log"
        self.environ = {**os.environ, "MIN_WORDS": "20", "SHARD_LOG": str(self.log), "PYTHONDONTWRITEBYTECODE": "1"}
        self.redone = []  # the shards that had ended when the run was killed
        (home / "project/raw").mkdir(parents=True), os.chdir(home / "project")
        for name, text in {"steps.py": STEPS, "ours.py": OURS, "peer.py": DATATROVE, "Snakefile": SNAKEFILE}.items():
            Path(name).write_text(text)
        for index in range(SHARDS):
            self.write(2 * index)

    def write(self, index, offset=0):
        Path(f"raw/{index:02}.jsonl").write_text("".join(self.texts[index + offset :: 61]))

    def edit(self, old, new):
        Path("steps.py").write_text(Path("steps.py").read_text().replace(old, new))
        return True

    def logged(self, what):
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [tuple(line.split()[1:]) for line in lines if line.startswith(what)]

    def run(self):
        self.log.unlink(missing_ok=True)
        done = subprocess.run(self.command, env=self.environ, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr

    def first_run(self):
        """What the two functions give with no tool around them."""
        for name in ("../clean", "../score"):
            shutil.rmtree(name, ignore_errors=True), os.mkdir(name)
        subprocess.run([sys.executable, "-c", PLAIN], env={**self.environ, "SHARD_LOG": os.devnull}, check=True)
        return contents("../clean"), contents("../score")

    def add_a_comment(self):
        self.edit("def is_good", "# What we keep.\ndef is_good")

    def mend_a_called_function(self):
        return self.edit('"Deprecated"', '">>> import numpy"')

    def move_a_threshold_by_a_variable(self):
        self.environ["MIN_WORDS"] = "22"
        return True

    def add_two_shards(self):
        self.write(7), self.write(21)

    def replace_an_input(self):
        self.write(10, offset=1)

    def take_an_input_down(self):
        os.remove("raw/04.jsonl")

    def copy_the_project(self):
        shutil.copytree(".", self.home / "copy", copy_function=shutil.copyfile), os.chdir(self.home / "copy")
        for path in Path("raw").iterdir():  # the order of a copy is chance; here the inputs come last
            path.touch()

    def cut_an_output(self):
        os.truncate("score/12.jsonl", 3)

    def tidy_the_code_with_equal_results(self):
        return self.edit("lines = source.read_text()", "lines = source.read_bytes().decode()")

    def kill_a_run_after_an_edit(self):
        self.edit('">>> import numpy"', '">>> import pandas"'), self.log.unlink(missing_ok=True)
        run = subprocess.Popen(self.command, env=self.environ, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + PATIENCE
        while run.poll() is None and len(self.logged("start")) < SHARDS // 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        time.sleep(0.05)  # into the middle of a shard
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
            family = [one for one in family if "resource_tracker" not in " ".join(one.cmdline())]  # it frees semaphores
            for number, process in itertools.product((signal.SIGSTOP, signal.SIGKILL), family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        run.wait()
        self.redone = self.logged("end")
        return True

    def measure(self, step):
        """Returns the wrong final outputs and the needless shards. Then the project is made right for the next step."""
        raw, clean = contents("raw"), contents("clean")
        is_new_function = step(self)
        score = contents("score")
        self.run()
        started, (right_clean, right_score), found = self.logged("start"), self.first_run(), contents("score")
        needed = {("clean", name) for name, text in contents("raw").items() if is_new_function or raw.get(name) != text}
        needed |= {("score", name) for name, text in right_clean.items() if clean.get(name) != text}
        needed |= {("score", name) for name, text in right_score.items() if score.get(name) != text}
        needed -= set(self.redone)
        wrong = sum(found.get(name) != right_score.get(name) for name in found.keys() | right_score.keys())
        if wrong:
            for folder in ("clean", "score", "logs", ".snakemake"):
                shutil.rmtree(folder, ignore_errors=True)
            self.run()
        return wrong, len(started) - len(needed.intersection(started))


def campaign(home):
    steps = [Campaign.add_a_comment, Campaign.mend_a_called_function, Campaign.move_a_threshold_by_a_variable]
    steps += [
        Campaign.add_two_shards,
        Campaign.replace_an_input,
        Campaign.take_an_input_down,
        Campaign.copy_the_project,
    ]
    steps += [Campaign.cut_an_output, Campaign.tidy_the_code_with_equal_results, Campaign.kill_a_run_after_an_edit]
    texts, columns = list(documents()), []
    for name, command in TOOLS.items():
        project = Campaign(command, home / name, texts)
        project.run()
        columns.append([project.measure(step) for step in steps])
    print(f"| Wrong outputs, needless shards | {' | '.join(TOOLS)} |\n|---|---|---|---|")
    totals = [tuple(map(sum, zip(*column, strict=True))) for column in columns]
    for title, *cells in [*zip((step.__name__ for step in steps), *columns, strict=True), ("in all", *totals)]:
        print(f"| {title.replace('_', ' ')} | {' | '.join(f'{wrong}, {needless}' for wrong, needless in cells)} |")


FIRST = """
import json, shutil, sys, time, curator_cluster as cc, corpus
from distributed import Client
def filter(source, target):
    with source.open() as lines, target.open("w") as kept:
        kept.writelines(line for line in lines if corpus.is_good(json.loads(line)["text"], 20))
def parse(source, target):
    with source.open() as lines, target.open("w") as kept:
        kept.writelines(line for line in lines if len(json.loads(line)["text"]) > 100)
with Client():
    shutil.rmtree("out", ignore_errors=True)
    map_shards, began = cc.map_shards, time.perf_counter()
    map_shards(globals()[sys.argv[1]], "raw", "out")
    print(time.perf_counter() - began)
"""


def first(home):
    os.chdir(home), os.mkdir("raw"), os.mkdir("released")
    subprocess.run(
        ["tar", "-xCreleased"], input=subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT), check=True
    )
    shutil.copy(ROOT / "examples/corpus.py", "."), Path("first.py").write_text(FIRST)
    text = "".join(documents())
    for index in range(FIRST_SHARDS):
        Path(f"raw/{index:02}.jsonl").write_text(text * (FIRST_BYTES // len(text)))

    def seconds(function, source):
        environ = {**os.environ, "PYTHONPATH": str(source)}
        done = subprocess.run(
            [*RUN, "first.py", function], env=environ, capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, done.stderr
        return float(done.stdout)

    print("| Function | Release 0.2.0, s | Today, s | Median ratio | Its range |\n|---|---|---|---|---|")
    for function in ("filter", "parse"):
        pairs = []
        for index in range(FIRST_PAIRS):
            order = [home / "released", ROOT][:: 1 if index % 2 else -1]
            times = {source: seconds(function, source) for source in order}
            pairs.append((times[home / "released"], times[ROOT]))
        ratios = sorted(today / released for released, today in pairs)
        medians = " | ".join(f"{statistics.median(times):.1f}" for times in zip(*pairs, strict=True))
        print(f"| {function} | {medians} | {statistics.median(ratios):.3f} | {ratios[0]:.2f} to {ratios[-1]:.2f} |")


def run_parts(parts, description):
    """Gives each part, or the one that --only names, a folder of its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [only] if only else parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TMPDIR"] = folder  # a job that is killed whole cannot remove its scratch
            parts[part](Path(folder))
            print(flush=True)


if __name__ == "__main__":
    run_parts({"campaign": campaign, "first": first}, __doc__)
