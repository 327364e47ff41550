"""Counts each shard's tries, chooses where the next one runs, and finds the nodes that fail what others finish."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

MAX_EXCUSED = 5  # tries of one shard that do not count, after which they do
MAX_STRIKES = 3  # shards that a node has failed and another has finished, with no success of its own between


class Place(NamedTuple):
    """The addresses of a worker and its node. A single worker may be bad too, as when its GPU is."""

    node: str
    worker: str


class Tries:
    def __init__(self, most: float) -> None:
        self.most = most
        self.barred: set[str] = set()  # nodes and workers that get no more shards
        self._failed_on: defaultdict[str, list[Place]] = defaultdict(list)  # by shard
        self._excused: Counter[str] = Counter()
        self._strikes: Counter[str] = Counter()
        self._doubted: set[str] = set()  # their latest shard has failed

    def count(self, shard: str) -> int:
        """A failure on a node that has been barred since was not the shard's."""
        return sum(not self.is_barred(place) for place in self._failed_on.get(shard, ()))

    def count_all(self, shard: str) -> int:
        return len(self._failed_on.get(shard, ())) + self._excused[shard]

    def is_barred(self, place: Place) -> bool:
        return not self.barred.isdisjoint(place)

    def refund_retry(self, shard: str) -> bool:
        """For a try that has ended through no fault of the shard. Returns False if it has to count all the same."""
        self._excused[shard] += 1
        return self._excused[shard] <= MAX_EXCUSED

    def failed(self, shard: str, place: Place) -> bool:
        """Returns whether the shard has a try left."""
        self._failed_on[shard].append(place)
        self._doubted.update(place)
        return self.count(shard) < self.most

    def finished(self, shard: str, place: Place) -> list[str]:
        """Returns the node or the workers that are barred from now on."""
        self._doubted.difference_update(place)
        for address in place:
            self._strikes.pop(address, None)
        newly = []
        for other in set(self._failed_on.pop(shard, ())):
            address = other.node if other.node != place.node else other.worker
            if address in self._doubted and not self.is_barred(other):
                self._strikes[address] += 1
                if self._strikes[address] >= MAX_STRIKES:
                    self.barred.add(address)
                    newly.append(address)
        return newly

    def best_places(self, shard: str, places: Sequence[Place]) -> list[Place]:
        """Another node, else another worker; and among those, any whose latest shard has not failed."""
        failed_on = {address for place in self._failed_on.get(shard, ()) for address in place}

        def drawbacks(place: Place) -> tuple[bool, bool, bool]:
            return place.node in failed_on, place.worker in failed_on, bool(failed_on) and place.node in self._doubted

        least = min(map(drawbacks, places), default=None)
        return [place for place in places if drawbacks(place) == least]
