"""The further rules for the size of a job whose rank 0 runs only the scheduler, and which may so have no workers."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.nodes.drain import Drain
from curator_cluster.coordinator.rules.scaling.node_requests import NodeRequests
from curator_cluster.errors import Outcome, cluster_failed
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import warning
from curator_cluster.protocol.reports import ClusterSample, NodeSample

FIRST_FAILURES = 2  # in a row, after which a cluster that has never had a worker ends
# In seconds:
WITHOUT_WORKERS = 60  # after which a node's workers are not restarting, but were closed
UNSCALED = 10  # for which tasks wait before the user is told that no job has been asked for


class WorkerJobRules:
    def __init__(self, job: JobContext, drain: Drain, requests: NodeRequests) -> None:
        self.roster, self.clock, self.out, self.drain, self.requests = job.roster, job.clock, job.out, drain, requests
        self.has_had_workers = False
        self._holders = 0  # nodes with results, before the present ones began to hand theirs over
        self._empty_since: dict[int, float] = {}  # by node
        self._unscaled_since: float | None = None

    def fewest(self, sample: ClusterSample, loads: dict[int, NodeSample]) -> int:
        """One node while there is any task or result. A node that must go with results needs another for them."""
        holders = sum(load.has_results for load in loads.values())
        is_handing_over = any(node.is_outgoing for node in self.roster.in_state(*states.WITH_WORKERS))
        self._holders = min(self._holders, holders) if is_handing_over else holders
        return max(bool(holders or sample.running or sample.waiting), self._holders if is_handing_over else 0)

    def end_all(self) -> None:
        """For a size of 0. No task is waited for, because its result would have nowhere to go."""
        while self.requests.queued:
            self.requests.cancel_newest()
        for node in self.roster.counted(*states.ACTIVE):
            self.drain.force(node, "it was scaled to 0", timeouts.PROMPT_LEAVE)

    def check(self, sample: ClusterSample, loads: dict[int, NodeSample], *, wants_nodes: bool) -> None:
        empty = [node for node in self.roster.counted(states.Working) if node.id not in loads]
        self._empty_since = {node.id: self._empty_since.get(node.id, self.clock.age) for node in empty}
        for node in empty:
            if self.clock.since(self._empty_since[node.id]) > WITHOUT_WORKERS:
                self.drain.stop(node, "its workers were closed")

        if wants_nodes or not sample.waiting:
            self._unscaled_since = None
        elif self._unscaled_since is None:
            self._unscaled_since = self.clock.age
        elif self.clock.since(self._unscaled_since) > UNSCALED:
            waiting = f"{text.count(sample.waiting, 'task')} cannot run, because the cluster has asked for no job"
            self.out.note(warning("unscaled", f"{waiting}: call its scale() or adapt()."))

    def hopeless(self) -> Outcome | None:
        """Whoever waits for the first worker would otherwise wait for ever."""
        is_failing = self.requests.failures >= FIRST_FAILURES and self.requests.last_failure
        if self.has_had_workers or not is_failing or self.requests.count or self.roster.counted(*states.ACTIVE):
            return None
        return cluster_failed(f"no job has brought a worker: {self.requests.last_failure}.")
