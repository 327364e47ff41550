"""The order in which shards start, and the pause before a further try. It reads no clock."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Collection, Sequence

from curator_cluster.shards.plan import Shard

FIRST_PAUSE, LONGEST_PAUSE = 1, 60  # seconds


def pause_before(further_try: int) -> float:
    return float(min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(further_try - 1, 30)))


class Waiting:
    """Largest first, so that none is left to run alone at the end. But one that cannot fit yields to one that can."""

    def __init__(self, shards: Sequence[Shard], last: Collection[str]) -> None:
        """`last` names those that have failed or were cut off before."""
        self._places = {shard.name: place for place, shard in enumerate(shards)}
        self._last = last
        ascending = sorted(shards, key=self._rank)
        self._tiers = [[shard for shard in ascending if (shard.name in last) == is_last] for is_last in (False, True)]
        self._pausing: list[tuple[float, Shard]] = []  # a heap, by the end of the pause
        self.due: list[Shard] = []  # for a further try, which goes ahead of any first one; in the order of the first

    def __bool__(self) -> bool:
        return bool(self.untried or self._pausing or self.due)

    @property
    def untried(self) -> int:
        return sum(map(len, self._tiers))

    def _rank(self, shard: Shard) -> tuple[int, float]:
        return shard.size, -self._places[shard.name]

    def take(self, fitting: float = math.inf) -> Shard:
        """The largest shard of at most that many bytes, or else the smallest."""
        tier = self._tiers[0] or self._tiers[1]
        most = max(fitting, tier[0].size)
        end = len(tier) if tier[-1].size <= most else bisect.bisect(tier, (most, math.inf), key=self._rank)
        return tier.pop(end - 1)

    def put_back(self, shard: Shard) -> None:
        bisect.insort(self._tiers[shard.name in self._last], shard, key=self._rank)

    def try_again(self, shard: Shard, at: float) -> None:
        heapq.heappush(self._pausing, (at, shard))

    def advance(self, now: float) -> None:
        """Ends the pauses that are over. The first shard to fail goes first, so a broken function shows early."""
        while self._pausing and self._pausing[0][0] <= now:
            bisect.insort(
                self.due, heapq.heappop(self._pausing)[1], key=lambda one: (-one.size, self._places[one.name])
            )
