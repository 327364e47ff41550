"""A task in its user's words, for the graphs that Dask really builds."""

import dataclasses
import functools
import json
import pickle
import time
from pathlib import Path

import dask
import dask.bag
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from curator_cluster import text
from curator_cluster.engines.dask.pool import stacks
from curator_cluster.engines.dask.pool.worker_monitor import NodeLoad, NodeReport, Run
from curator_cluster.engines.dask.scheduler import describe, error_groups
from curator_cluster.engines.dask.scheduler.error_groups import ErrorGroups
from curator_cluster.engines.dask.scheduler.task_monitor import TaskMonitor
from curator_cluster.engines.dask.scheduler.task_stats import TaskStats
from curator_cluster.protocol.work import ErrorGroup, Failure, Fate, TaskInfo
from support.harness import until


@pytest.fixture(scope="module")
def client():
    """With no worker, every task stays on the scheduler."""
    with (
        LocalCluster(n_workers=0, processes=False, dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my data")
    (folder / "tables").mkdir()
    for number in range(3):
        frame = pd.DataFrame({"a": range(100)})
        frame.to_json(folder / f"{number}.jsonl", orient="records", lines=True)
        frame.to_csv(folder / f"{number}.csv", index=False)
        frame.to_parquet(folder / f"{number}.parquet")
        frame.to_parquet(folder / f"tables/{number}.parquet")
    return folder


def described(client, futures):
    tasks = client.cluster.scheduler.tasks
    until(lambda: all(future.key in tasks for future in futures))
    return [describe.task(tasks[future.key], tasks) for future in futures]


def clean(part, *more, **options):
    return part


READERS = {
    "jsonl": lambda pattern: dd.read_json(pattern),
    "jsonl in blocks": lambda pattern: dd.read_json(pattern, blocksize=500),
    "jsonl as text": lambda pattern: dask.bag.read_text(pattern).map(json.loads),
    "csv": lambda pattern: dd.read_csv(pattern),
    "csv by from_map": lambda pattern: dd.from_map(pd.read_csv, sorted(map(str, Path(pattern).parent.glob("*.csv")))),
    "parquet": lambda pattern: dd.read_parquet(pattern),
    "parquet by Arrow": lambda pattern: dd.read_parquet(f"{Path(pattern).parent}/tables", filesystem="arrow"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("then", ["nothing", "a function of the user's"])
def test_each_partition_is_traced_to_its_own_file(client, data, reader, then):
    suffix = reader.split()[0]
    collection = READERS[reader](f"{data}/*.{suffix}")
    if then != "nothing":
        meta = {} if isinstance(collection, dask.bag.Bag) else {"meta": collection._meta}
        collection = collection.map_partitions(clean, "/models/lid.bin", **meta)
    persisted = client.persist(collection)
    tasks = described(client, client.futures_of(persisted))
    folder = data / "tables" if "Arrow" in reader else data
    assert {path for task in tasks for path in task.inputs} == {f"{folder}/{number}.{suffix}" for number in range(3)}
    assert "Arrow" in reader or {len(task.inputs) for task in tasks} == {1}  # which reads small files together
    if then != "nothing":
        assert all("clean" in task.function for task in tasks)


def test_a_task_after_a_shuffle_claims_no_input(client, data):
    many = dd.concat([dd.read_csv(f"{data}/*.csv")] * 3)
    persisted = client.persist(many.shuffle("a", shuffle_method="p2p"))
    assert {tuple(task.inputs) for task in described(client, client.futures_of(persisted))} == {()}


@dataclasses.dataclass
class Batch:
    files: list

    def __repr__(self):
        raise AssertionError("the user's code ran in the scheduler")

    def __dask_tokenize__(self):
        return self.files


class Scorer:
    def __call__(self, path):
        return path


def fetch(name, api_key):
    return name


@pytest.mark.parametrize(
    ("call", "title"),
    [
        (lambda submit: submit(clean, Path("/d/a.gz")), "clean on /d/a.gz"),
        (lambda submit: submit(clean, "a.jsonl", out="/out/x"), "clean on a.jsonl"),
        (lambda submit: submit(clean, 1, path="/d/a b.txt"), "clean on /d/a b.txt"),
        (lambda submit: submit(clean, ("/d/a", "/d/b")), "clean on /d/a, /d/b"),
        (lambda submit: submit(clean, Batch(["s3://b/k"])), "clean on s3://b/k"),
        (lambda submit: submit(clean, "https://u:pw@h/a?sig=1"), "clean on https://...@h/a?..."),
        (lambda submit: submit(functools.partial(clean, lang="en"), "d/a"), "clean on d/a"),
        (lambda submit: submit(Scorer(), "/d/a"), "Scorer on /d/a"),
        (lambda submit: submit(clean, submit(fetch, "/d/first", 1), out="/out"), "clean on /d/first"),
        (lambda submit: submit(clean, 7, 0.5, None, lang="en"), "clean(7, 0.5, None, lang='en')"),
        (
            lambda submit: submit(clean, "Yes/no.txt? So it is" * 999),
            "clean('Yes/no.txt? So it is.../no.txt? So it is')",
        ),
        (
            lambda submit: submit(clean, b"x" * 999, pd.DataFrame(), Batch([])),
            "clean(<bytes of 999>, <DataFrame>, <Batch>)",
        ),
        (
            lambda submit: submit(
                fetch,
                "wiki",
                "sk-123",
            ),
            "fetch('wiki', ...)",
        ),
        (lambda submit: submit(clean, *range(50)), "clean(0, 1, 2, 3, 4, 5, ...)"),
    ],
)
def test_a_call_is_shown_by_its_files_or_else_its_arguments_in_short(client, call, title):
    (task,) = described(client, [call(functools.partial(client.submit, pure=False))])
    assert task.title == title


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("plain é", "plain é"),
        ("a\nb\tc", "a b c"),
        ("\x1b[2J", "\\x1b[2J"),
        ("\udcff", "\\udcff"),
        ("ab" * 50, "ababababab...bababab"),
    ],
)
def test_anyones_text_becomes_part_of_one_line(words, shown):
    assert text.short(words, 20) == shown


def test_error_groups_stay_bounded_keep_the_newest_and_lose_no_count():
    groups = ErrorGroups()
    for number in range(5000):
        groups.add(ErrorGroup(f"f{number // 100}", "E"), Failure(TaskInfo(key=str(number))))
    kept = groups.all()
    assert sum(group.count for group in kept) == 5000
    assert len(kept) <= error_groups.MAX_GROUPS + 1
    assert sum(len(group.examples) for group in kept) < 200
    assert (kept[-1].function, kept[-1].examples[0].task.key) == ("f49", "4900")


def test_of_a_workers_threads_the_task_that_was_there_at_each_death_comes_first():
    groups = ErrorGroups()
    for key in ("bystander 1", "guilty", "bystander 2", "guilty"):
        groups.add(ErrorGroup("f", "died", fate=Fate.KILLED_WORKER), Failure(TaskInfo(key=key)))
    groups.add(ErrorGroup("f", "KilledWorker", fate=Fate.GIVEN_UP), Failure(TaskInfo(key="guilty")))
    (group,) = groups.all()
    assert (group.count, group.examples[0].task.key, group.examples[0].times) == (3, "guilty", 2)


def test_a_dump_of_python_3_14_is_read_too():
    dump = "Thread 0x00ff [Dask-Default] (most recent call first):\n"
    dump += '  File "/a.py", line 3 in f\n  File "/b.py", line ??? in g\n'
    assert stacks.parse(dump) == {255: [("/b.py", "???", "g"), ("/a.py", "3", "f")]}


def test_a_task_that_has_ended_since_its_nodes_last_reading_is_not_named_as_running():
    """Dask has forgotten both. But the cancelled one still holds its thread."""
    with Client(processes=False, n_workers=1, dashboard_address=None, set_as_default=False) as own:
        scheduler, stats = own.cluster.scheduler, TaskStats(lambda _: None)
        own.sync(stats.start, scheduler)
        scheduler.add_plugin(stats)
        monitor = TaskMonitor(scheduler, stats, None, lambda: None)
        scheduler.aliases["n1-0-0"] = next(iter(scheduler.workers))
        own.submit(time.sleep, 0.3, key="ended").result()
        own.submit(int, key="cancelled", resources={"absent": 1}).cancel()
        until(lambda: not scheduler.tasks, "Dask to forget them")
        node_report = NodeReport("n1-0", NodeLoad(), [Run(key, "n1-0-0", 5, 0) for key in ("ended", "cancelled")])
        scheduler.handlers["curator_cluster_node_report"](pickle.dumps(node_report))
        assert [task.key for task in monitor.work().oldest] == ["cancelled"]
