"""A log keeps its start and its end within its limit, and whoever follows it sees each line at most once."""

import itertools
import random
import re

import pytest

from curator_cluster.jobdir.log_file import START, LogFile
from curator_cluster.jobs import log_reader
from curator_cluster.settings import resolve
from support.log_limit import CUT, LIMIT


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
