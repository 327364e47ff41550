"""A log keeps its start and its end within its limit, and whoever follows it sees each line at most once."""

import itertools
import random
import re

import environments
import pytest
from harness import until

from curator_cluster.jobdir.log_file import START, LogFile
from curator_cluster.jobs import log_reader
from curator_cluster.settings import resolve

LIMIT = 2 * 2**20
CUT = re.compile(rb"\n--- +([\d,]+) bytes were cut here, to keep this log within --log-limit ---\n")
FLOOD = """
    def flood(name):
        print("first of", name)
        for number in range(8000):
            print(number, "x" * 1000)
        print("last of", name)
    client = Client()
    client.run(flood, "one")
    print("flooded", flush=True)
    hold(os.environ["GO"])
    client.run(flood, "two")
"""


@pytest.mark.parametrize("seed", range(5))
def test_a_log_and_its_follower_account_for_every_byte(tmp_path, seed):
    chance, path, numbers = random.Random(seed), tmp_path / "worker_0-0.log", itertools.count()
    log, written, followed = LogFile(path, LIMIT), bytearray(), bytearray()
    reader = log_reader.Reader(followed.extend, headings=False)
    for _ in range(120):
        piece = b"".join(b"<%d>%s\n" % (next(numbers), b"x" * 500) for _ in range(chance.randint(1, 400)))
        log.append(piece)
        written += piece
        assert path.stat().st_size <= LIMIT
        if chance.random() < 0.3:
            reader.catch_up([log_reader.Log(path, "worker", 0)])
        if chance.random() < 0.05:  # a requeue
            log.close()
            log = LogFile(path, LIMIT)
    log.close()
    reader.catch_up([log_reader.Log(path, "worker", 0)])

    start, cut, end = CUT.split(path.read_bytes())
    assert (start, end) == (written[:START], written[START + int(cut.replace(b",", b"")) :])
    assert len(end) > (LIMIT - START) / 3
    seen = list(map(int, re.findall(rb"<(\d+)>", followed)))
    assert seen == sorted(set(seen))
    assert seen[-1] == next(numbers) - 1
    assert len(CUT.findall(followed)) >= sum(later != earlier + 1 for earlier, later in itertools.pairwise(seen))


@pytest.mark.parametrize(
    ("typed", "limit"), [("", 64 * 2**20), ("1 GB", 10**9), ("OFF", 0), ("0", 0), ("50%", None), ("1MiB", None)]
)
def test_the_limit_as_it_is_typed(typed, limit):
    settings = resolve({"log_limit": typed}, {})
    assert (None if settings.errors else settings.log_limit) == limit


def holds_both_ends(path):
    content = path.read_bytes()
    assert len(content) <= LIMIT
    start, _, end = CUT.split(content)
    assert b"first of one" in start
    assert b"7999 x" in end
    assert b"last of two" in end
    return content


def test_a_flood_from_tasks_keeps_its_start_and_its_end(box):
    box.release()
    box.run(FLOOD, "--workers", 1, "--log-limit", "2MiB", env={"GO": "release"}).exits(0)
    holds_both_ends(box.job / "logs/worker_0-0.log")


def test_the_copy_from_an_ssh_host_is_cut_in_the_same_way(slurm, testbed):
    python, remote = environments.build("dependencies") / "python", slurm.dir / "remote"
    file = slurm.job_file(
        run=f"python {slurm.script(FLOOD)}",
        envs={"GO": str(slurm.dir / "release"), "TEST_TAG": slurm.environ["TEST_TAG"]},
        cluster={"workers": 1, "log_limit": "2MiB"},
        ssh={"hosts": ["n1"], "python": str(python), "directory": str(remote)},
    )
    job = slurm.cli("submit", file, "--wait").says("flooded")
    until(lambda: "last of one" in (slurm.job / "logs/worker_0-0.log").read_text(), "the first copy")
    slurm.release()
    job.exits(0)
    there = testbed("run", "sh", "-c", f"cat {remote}/*/logs-0/worker_0-0.log")
    assert holds_both_ends(slurm.job / "logs/worker_0-0.log").decode() == there
