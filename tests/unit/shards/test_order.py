"""The pure rules of `map_shards` for the order of shards and for the place of a further try."""

import pytest

from curator_cluster.shards.dispatch.tries import Place, Tries
from curator_cluster.shards.dispatch.waiting import Waiting, pause_before
from curator_cluster.shards.plan import Shard

SHARDS = [Shard(name, "", "", "", (size, 0, 0)) for name, size in zip("abcde", (5, 90, 5, 20, 1), strict=True)]
A1, A2, B1, C1 = Place("a", "a1"), Place("a", "a2"), Place("b", "b1"), Place("c", "c1")


@pytest.mark.parametrize(
    ("fitting", "last", "order"),
    [(1000, "", "bdace"), (20, "", "daceb"), (0, "", "eacdb"), (1000, "b", "daceb"), (5, "ae", "cdbae")],
)
def test_the_largest_shard_that_fits_goes_first(fitting, last, order):
    waiting = Waiting(SHARDS, last)
    waiting.put_back(waiting.take(fitting))
    assert ("".join(waiting.take(fitting).name for _ in SHARDS), bool(waiting)) == (order, False)


def test_a_further_try_is_due_after_a_pause_that_doubles_up_to_a_minute():
    assert [pause_before(count) for count in (1, 2, 3, 7, 10**6)] == [1, 2, 4, 60, 60]
    waiting = Waiting(SHARDS, ())
    waiting.try_again(SHARDS[0], 10), waiting.try_again(SHARDS[1], 20)
    assert [(waiting.advance(now), len(waiting.due))[1] for now in (9, 10, 20)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("failures", "places", "best"),
    [
        ([], [A1, B1], [A1, B1]),
        ([("x", A1)], [A1, A2, B1], [B1]),
        ([("x", A1)], [A1, A2], [A2]),
        ([("x", A1)], [A1], [A1]),
        ([("x", A1), ("other", B1)], [A2, B1, C1], [C1]),
    ],
)
def test_a_further_try_goes_to_another_node(failures, places, best):
    tries = Tries(3)
    for shard, place in failures:
        tries.failed(shard, place)
    assert tries.best_places("x", places) == best


@pytest.mark.parametrize(
    ("good", "has_successes", "barred"), [(B1, False, {"a"}), (A2, False, {"a1"}), (B1, True, set())]
)
def test_a_place_is_barred_only_if_it_finishes_nothing_while_others_finish_what_it_fails(good, has_successes, barred):
    tries = Tries(2)
    tries.failed("waiting", A1)
    for shard in "xyz":
        tries.failed(shard, A1), tries.finished(shard, good)
        if has_successes:
            tries.finished("own", A1)
    assert (tries.barred, tries.count("waiting")) == (barred, int(not barred))
