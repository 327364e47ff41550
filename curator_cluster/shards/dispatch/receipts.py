"""Reads what a worker has written of one batch; see worker/batch.py."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field

from curator_cluster.shards import storage
from curator_cluster.shards.worker.batch import Begun, Outcome


@dataclass
class Receipts:
    begun: Begun | None = None
    started: int = 0  # how many shards have
    outcomes: list[Outcome] = field(default_factory=list)  # of those that have ended
    seconds: float | None = None  # once the batch is complete

    @classmethod
    def read(cls, path: str) -> Receipts:
        receipts = cls()
        with contextlib.suppress(FileNotFoundError, ValueError):  # the last line may be half written
            for line in map(json.loads, storage.read(path).splitlines()):
                if "batch" in line:
                    receipts.begun = line
                elif "start" in line:
                    receipts.started += 1
                elif "batch_seconds" in line:
                    receipts.seconds = line["batch_seconds"]
                else:
                    receipts.outcomes.append(line)
        return receipts
