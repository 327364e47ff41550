"""Rank 0's watch on the Ray cluster: its samples, nodes that Ray calls dead, and the release of a node."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ray._raylet import GcsClient
from ray.core.generated import autoscaler_pb2 as autoscaler
from ray.exceptions import RayError

from curator_cluster import masking, text
from curator_cluster.engines.ray.server import load
from curator_cluster.engines.ray.server.servers import ASK_TIMEOUT, DRAINED, RANK_LABEL, death_of
from curator_cluster.engines.ray.server.worker_deaths import WorkerDeaths
from curator_cluster.errors import in_brief
from curator_cluster.protocol import engine_messages as messages
from curator_cluster.protocol.engine_messages import RaySpec, Retire, Retired, StayReason
from curator_cluster.protocol.messages import warning
from curator_cluster.protocol.work import NodeLoad

SAMPLE_EVERY = 0.5  # seconds
LONGEST_GAP = 5  # between two samples, that counts in full. A longer one was a suspension.
FAILED_ASKS = 9  # in a row. After 60 s the raylets give up, and would be blamed in the head's place.


class Head:
    def __init__(self, spec: RaySpec, address: str, report: Callable[[object], None]) -> None:
        self.spec, self.report, self.gcs = spec, report, GcsClient(address=address)
        self._deaths = WorkerDeaths(address, self.gcs, report)
        self._ids: dict[int, bytes] = {}  # Ray's, by rank
        self._leaving: set[int] = set()  # those that we have ever asked Ray to drain
        self._gone: set[int] = set()
        self._reserved_seconds: dict[str, float] = defaultdict(float)  # of CPUs, by rank
        self._has_worked: set[str] = set()
        self._was_used = False
        self._backlog = 0.0
        self._sampled_at = time.monotonic()
        self._is_ending = False
        self._sampling = threading.Lock()
        threading.Thread(target=self._keep_sampling, daemon=True).start()

    def obey(self, order: object) -> None:
        match order:
            case messages.Ending():
                self._is_ending = True
            case Retire():
                threading.Thread(target=self._retire, args=(order,), daemon=True).start()

    def close(self) -> None:
        """The last sample, with the workers whose death may have ended the command."""
        self._is_ending = True
        self._deaths.look()
        with self._sampling, contextlib.suppress(RayError):
            self._sample(is_last=True)

    def _keep_sampling(self) -> None:
        unanswered = 0.0  # not by the clock, which runs on while the job is suspended
        try:
            while unanswered < FAILED_ASKS * ASK_TIMEOUT:
                began = time.monotonic()
                try:
                    with self._sampling:
                        self._sample()
                    unanswered = 0
                except RayError:
                    unanswered += min(time.monotonic() - began + SAMPLE_EVERY, ASK_TIMEOUT)
                time.sleep(SAMPLE_EVERY)
        except Exception as error:
            traceback.print_exc()
            lost = "so `status` shows no load, no node is released, and a raylet that hangs goes unnoticed"
            self.report(warning("ray samples", f"this Ray's state cannot be read ({in_brief(error)}), {lost}."))
            self.report(messages.Sampled(None, generation=self.spec.generation))
            return
        silent = text.duration(FAILED_ASKS * ASK_TIMEOUT)
        self.report(messages.Failed(f"Ray's head (gcs_server) on {self.spec.node} has not answered for {silent}."))

    def _sample(self, *, is_last: bool = False) -> None:
        reply = self.gcs.get_cluster_resource_state(timeout_s=ASK_TIMEOUT)
        state = autoscaler.GetClusterResourceStateReply.FromString(reply).cluster_resource_state
        ours = {int(node.labels[RANK_LABEL]): node for node in state.node_states if RANK_LABEL in node.labels}
        self._ids |= {rank: node.node_id for rank, node in ours.items()}
        alive = [_node(rank, node) for rank, node in ours.items() if node.status != autoscaler.DEAD]
        self._note_gone({*self._ids} - {node.rank for node in alive})

        groups = (request for group in state.pending_gang_resource_requests for request in group.requests)
        waiting = [*_requests(state.pending_resource_requests), *((dict(one.resources_bundle), 1) for one in groups)]
        requested = [one for wish in state.cluster_resource_constraints for one in _requests(wish.resource_requests)]
        sample = load.sample(alive, waiting, requested)
        assert sample.ray

        now = time.monotonic()
        gap, self._sampled_at = min(now - self._sampled_at, LONGEST_GAP), now
        for node in alive:
            self._reserved_seconds[str(node.rank)] += gap * node.reserved
        for rank, of_node in sample.nodes.items():
            self._has_worked |= {rank} if of_node.has_worked else set()
            of_node.has_worked = rank in self._has_worked
        sample.ray.backlog = self._backlog = round(self._backlog + gap, 2) if sample.queued else 0
        sample.ray.memory_kills, sample.ray.crashes = dict(self._deaths.memory_kills), dict(self._deaths.crashes)
        self._was_used |= bool(sample.running or sample.waiting)
        sample.busy = bool(sample.running or sample.waiting) or self._has_pending_calls(is_last)
        sample.seen = int(self._was_used)
        generation = self.spec.generation
        loads = {rank: NodeLoad(round(seconds, 2), [], generation) for rank, seconds in self._reserved_seconds.items()}
        self.report(messages.Sampled(sample, loads=loads, generation=generation, is_last=is_last))

    def _has_pending_calls(self, is_last: bool) -> bool:
        """Most actors reserve nothing, so the head must ask each script. One that is stopped makes that slow."""
        options = {"skip_submission_job_info_field": True, "skip_is_running_tasks_field": is_last}
        try:
            scripts = self.gcs.get_all_job_info(**options, timeout=ASK_TIMEOUT).values()
        except RayError:
            return True
        self._was_used |= bool(scripts)
        return any(script.is_running_tasks for script in scripts)

    def _note_gone(self, ranks: set[int]) -> None:
        """The coordinator ignores the news of a node that it has given up itself."""
        for rank in () if self._is_ending else ranks - self._gone:
            death = death_of(self.gcs, self._ids[rank])
            if rank in self._leaving and death.reason in DRAINED:
                self.report(Retired(rank))
            else:
                self.report(messages.RayletDead(rank, masking.short(death.reason_message, 300), self.spec.generation))
            self._gone.add(rank)

    def _retire(self, order: Retire) -> None:
        """Ray refuses to drain a node that is not idle, unless that is forced. The raylet then exits by itself."""
        reason, deadline, is_accepted = autoscaler.DRAIN_NODE_REASON_IDLE_TERMINATION, 0, False
        if order.is_forced:
            reason, deadline = autoscaler.DRAIN_NODE_REASON_PREEMPTION, int(1000 * (time.time() + order.seconds))
        self._leaving.add(order.rank)
        with contextlib.suppress(RayError, KeyError):  # a node that has only just joined is in no sample yet
            is_accepted, _ = self.gcs.drain_node(self._ids[order.rank].hex(), reason, "it leaves the job", deadline)
        if not is_accepted:
            stays = StayReason.NEW_TASK if order.only_if_idle else StayReason.NOT_IDLE
            self.report(Retired(order.rank, stays, "Ray has tasks, actors or objects there"))


def _node(rank: int, state: Any) -> load.RayNode:
    idle = state.idle_duration_ms / 1000 if state.status == autoscaler.IDLE else None
    return load.RayNode(rank, dict(state.total_resources), dict(state.available_resources), idle)


def _requests(counted: Iterable[Any]) -> load.Requests:
    return [(dict(one.request.resources_bundle), one.count) for one in counted]
