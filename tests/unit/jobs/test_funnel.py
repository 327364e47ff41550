"""A campaign counts a shard once, however many of its jobs have met it."""

import pytest

from curator_cluster.jobs import cost
from curator_cluster.protocol.work import Shards


def call(output, sample, skipped=0):
    return Shards(output=output, sample=sample, skipped=skipped)


@pytest.mark.parametrize(
    ("calls", "kept"),
    [
        ([call("en", [1]), call("de", [1])], [0, 1]),
        ([call("out", [1, 2]), call("out", [1, 2])], [1]),  # all was done again
        ([call("out", [1, 2]), call("out", [0, 1], skipped=2)], [1]),  # with more inputs
        ([call("out", [8, 9]), call("out", [0, 1], skipped=2)], [1]),  # with very many more
        ([call("out", [1]), call("out", [2])], [0, 1]),  # other inputs, into the same folder
        ([call("out", [1]), call("out", [2]), call("out", [1], skipped=1)], [1, 2]),
        ([call("out", [1]), call("out", [2]), call("out", [1, 2], skipped=2)], [2]),
        ([call("out", []), call("out", [2])], [1]),  # of release 0.2.0
    ],
)
def test_the_calls_that_count(calls, kept):
    assert list(map(id, cost.latest_calls(calls))) == [id(calls[index]) for index in kept]
