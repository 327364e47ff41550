"""Made-up attempts for the tests of the report."""

from curator_cluster.jobdir.bill import Bill, NodeBill
from curator_cluster.jobdir.state import AttemptSnapshot, Phase
from curator_cluster.jobs import cost
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.render.report import recommendations

GIB = 2**30


def attempt(nodes=4, busy=0.85, peak=1.0, seconds=3600, device="cpu", **rest):
    infos = [NodeInfo(f"n{rank}", rank, "10.0.0.1", device, 8, 64 * GIB, 8, 7 * GIB) for rank in range(nodes)]
    bills = [
        NodeBill(
            rank,
            f"n{rank}",
            seconds,
            8,
            0,
            8,
            8 * seconds * busy,
            8 * seconds * busy,
            None,
            int(8 * peak * GIB),
            [int(peak * GIB)] * 8,
        )
        for rank in range(nodes)
    ]
    given = {"platform": "slurm", "size": nodes, "phase": Phase.ENDED, "started": 1000, "updated": 1000 + seconds}
    return AttemptSnapshot(**{**given, "nodes": infos, "bill": Bill(bills), **rest})


def lines(snapshot, has_succeeded=True):
    return recommendations.lines(
        cost.Cost({"a": snapshot.bill}, [], [], [], False, [], []), snapshot, has_succeeded=has_succeeded
    )
