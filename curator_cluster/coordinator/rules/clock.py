"""The one clock of the rules. It moves only with a `Tick`, so a job that is suspended as a whole notices nothing."""

from __future__ import annotations

from dataclasses import dataclass

LONGEST_GAP = 5  # seconds between two ticks. For a longer one the job was suspended, which Slurm does not bill.


@dataclass
class Clock:
    billed: float = 0  # seconds, with those that passed before rank 0 began
    age: float = 0  # the sum of the ticks, on which every timeout is measured
    step: float = 0  # the length of the last tick
    now: float = 0  # by the wall clock, for time limits

    def advance(self, seconds: float, now: float) -> None:
        """Ticks come late on a busy node, so the bill goes by the wall clock wherever that can be believed."""
        self.billed += now - self.now if self.age and 0 <= now - self.now <= LONGEST_GAP else seconds
        self.age, self.step, self.now = self.age + seconds, seconds, now

    def since(self, earlier_age: float) -> float:
        return self.age - earlier_age
