"""Why Slurm keeps a job in its queue, and whether waiting can help. The reasons are those of squeue(1)."""

from __future__ import annotations

import re

# The request itself is outside a limit, whatever else runs.
NEVER_PASSES = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|(QOS|Account)NotAllowed|QOSMin.*"
    r"|(QOS|Assoc)Max.*Per(Job|Node).*|MaxMemPerLimit|ReservationDeleted"
)
PER_USER = re.compile(r"QOSMax.*PerUser.*|AssocMaxJobsLimit")  # these pass when another job of the user's ends
