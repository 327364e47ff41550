"""Reads what a worker has written of one batch; see worker/batch.py."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curator_cluster.shards.worker.batch import Begun, Outcome


@dataclass
class Receipts:
    begun: Begun | None = None
    started: int = 0  # how many shards have
    outcomes: list[Outcome] = field(default_factory=list)  # of those that have ended
    seconds: float | None = None  # once the batch is complete
    is_repeated: bool = False  # Dask runs a task again once its worker has died, and that run does not count

    @classmethod
    def read(cls, path: str) -> Receipts:
        receipts = cls()
        with contextlib.suppress(FileNotFoundError, ValueError):  # the last line may be half written
            receipts.add(map(json.loads, Path(path).read_bytes().splitlines()))
        return receipts

    def add(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.is_repeated |= "batch" in line and bool(self.begun)
            if self.is_repeated:
                return
            if "batch" in line:
                self.begun = line
            elif "start" in line:
                self.started += 1
            elif "batch_seconds" in line:
                self.seconds = line["batch_seconds"]
            else:
                self.outcomes.append(line)
