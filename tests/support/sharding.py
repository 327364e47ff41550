"""What the tests of `map_shards` on stock Dask clusters share."""

import collections
import json
import os
import sys
import time
from pathlib import Path

import dask
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster

import curator_cluster as cc
from curator_cluster import cli
from curator_cluster.shards.dispatch import waiting
from support.harness import PATIENCE, until


def cluster(**options):
    return LocalCluster(host="127.0.0.1", protocol="tcp://", dashboard_address=None, **options)


@pytest.fixture(scope="module", autouse=True)
def nannies_stay():
    """15 s after a death, LocalCluster closes the Nanny if it has no worker just then, as after the next death."""
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}):
        yield


@pytest.fixture(scope="module")
def shared():
    with cluster(n_workers=2, threads_per_worker=1) as made, Client(made, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(shared):
    shared.wait_for_workers(2, timeout=PATIENCE)
    with shared.as_current():
        yield shared


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(waiting, "FIRST_PAUSE", 0.05)


def make(*names, folder="in"):
    for name in names or [f"{index:02}.txt" for index in range(12)]:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)


def outputs(folder="out"):
    """With any work in progress that was left behind."""
    found = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*") if path.is_file()}
    kept = (".shards/records/", ".shards/withdrawn/", ".shards/side-of-", ".shards/format-1")
    return {name: path.read_text() for name, path in found.items() if not name.startswith(kept)}


def withdrawn(folder="out"):
    return sorted(path.read_text() for path in Path(folder, ".shards/withdrawn").rglob("*") if path.is_file())


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def shards_command(folder="out"):
    shown = CliRunner().invoke(cli.main, ["shards", folder, "--json"], catch_exceptions=False)
    assert shown.exit_code == 0, shown.output
    return json.loads(shown.stdout)


def starts():
    log = Path("starts")
    counted = collections.Counter(log.read_text().split()) if log.exists() else {}
    log.unlink(missing_ok=True)
    return counted


def upper(**misbehaving):
    """It notes each start, and writes half before it misbehaves.

    How it does is in a file that it finds by listing a folder, so that the fingerprint leaves that out.
    """
    log = Path("starts").absolute()
    Path("faults.json").write_text(json.dumps(misbehaving))

    def shout(source, target):
        with log.open("a") as file:
            file.write(f"{source.name}\n")
        text = source.read_text()
        target.write_text("half")
        (faults,) = log.parent.glob("faults.*")
        fault = json.loads(faults.read_text()).get(f"on_{source.stem}", "")
        exec(fault, {"os": os, "time": time, "sys": sys, "source": source, "target": target, "Path": Path})
        target.write_text(text.upper())
        return {"files": 1, "bytes": len(text)}

    return shout


def waiting_until(condition):
    """A line of Python for a worker to run. It finds the harness, as it was started with this process's path."""
    return f"from support.harness import until; import glob, os; until(lambda: {condition}, {condition!r})\n"


def waiting_for_file(name):
    return waiting_until(f"os.path.exists({os.path.abspath(name)!r})")


def waiting_for_outputs(count):
    """What a shard of `upper` does to wait until that many others have finished."""
    return waiting_until(f"len(glob.glob({os.path.abspath('out/*')!r})) >= {count}")


SCRIPT = """
    import curator_cluster as cc, pathlib, time
    def copy(source, target):
        with open("starts", "a") as log:
            log.write(source.name + "\\n")
        target.write_text("half")
        if 30 <= int(source.stem) < 60:
            hold()
        target.write_text("whole")
    if __name__ == "__main__":
        {before}
        client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        try:
            print(cc.map_shards(copy, sys.argv[1] if sys.argv[1:] else "in", "out"))
        except Exception as error:
            sys.exit(f"caught: {{error}}")
"""


def holding(box, before=""):
    """Sixty shards, of which the first thirty are done and two are running."""
    os.chdir(box.dir)
    make(*(f"{index:02}.txt" for index in range(60)))
    script = box.script(SCRIPT.format(before=before), "script.py")
    run = box.start("python", script)
    until(lambda: Path("starts").exists() and len(Path("starts").read_text().split()) == 32, lambda: run.output)
    until(lambda: shards_command()["done"] == 30)
    return run, script


def run(bucket, function=None, inputs="in", output="out", **options):
    options = {"storage_options": bucket.options, **options}
    return cc.map_shards(function or upper(), bucket / inputs, bucket / output, **options)
