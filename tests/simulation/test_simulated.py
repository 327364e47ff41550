"""The real rules under seeded schedules of faults: see the simulators beside this file."""

from collections import Counter

import pytest

from curator_cluster.coordinator.rules import ending, job
from curator_cluster.coordinator.rules.nodes import (
    admission,
    barriers,
    connections,
    drain,
    lifetimes,
    roster,
    shrinking,
    states,
)
from curator_cluster.coordinator.rules.scaling import autoscaler, demand, node_requests, worker_jobs
from curator_cluster.coordinator.rules.stages import sequence, worker_swap
from curator_cluster.protocol import timeouts
from simulation import simulator, simulator_pipeline, simulator_sizing, simulator_worker_jobs

SCHEDULES, OF_SIZING, OF_PIPELINES, OF_WORKER_JOBS, PARTS = 10_000, 1000, 400, 200, 4


@pytest.mark.parametrize("part", range(PARTS))
def test_every_schedule_ends_with_one_true_verdict(part):
    results = [simulator.run(seed) for seed in range(part, SCHEDULES, PARTS)]
    endings = Counter(ending for ending, _ in results)
    assert min(endings[state] for state in ("succeeded", "failed", "interrupted")) > 300


def last_cause_wins(coordinator, node, outcome, first=job.Coordinator._node_ended):
    first(coordinator, node, outcome)
    if coordinator.verdict:
        coordinator.ending.marker_found(outcome)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "found"),
    [
        (barriers.Barriers, "overdue", lambda *_: [], "never ended"),
        (connections.Connections, "hung_up", lambda _: set(), "not the first cause"),
        (job.Coordinator, "_node_ended", last_cause_wins, "not the first cause|did not reach|did not survive"),
        (ending.Ending, "marker_found", lambda *_: None, "the marker another"),
        (job.Coordinator, "has_nodes_left_behind", False, "keeps the allocation"),
        (roster.Roster, "are_all_finished", lambda self: self.nodes[0].is_in(states.Finished), "did not reach"),
        (timeouts, "REDIAL_AFTER", 999, "blames what never happened|nobody wrote"),
        (timeouts, "HEARTBEAT_STALE_AFTER", 0, "could go on without wrote"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_the_simulator_finds_a_rule_that_is_broken_on_purpose(monkeypatch, owner, name, broken, found):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=found):
        for seed in range(SCHEDULES):
            simulator.run(seed)


@pytest.mark.parametrize("part", range(PARTS))
def test_a_job_that_grows_and_shrinks_keeps_every_rule(part):
    counts = sum((simulator_sizing.run(seed)[1] for seed in range(part, OF_SIZING, PARTS)), Counter())
    assert min(counts[what] for what in ("requests", "joins", "releases")) > 150


def release_at_once(self, node, why, **_):
    return self.stop(node, why)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "found"),
    [
        (autoscaler, "MAX_QUEUED", 99, "too many requests"),
        (autoscaler.Autoscaler, "_grow", lambda _: None, "does not grow|not replaced|fewer than"),
        (autoscaler.Autoscaler, "_shrink", lambda *_: False, "not scaled"),
        (demand.Demand, "nodes", lambda self, *_: self.tasks, "for which there is no task"),
        (node_requests, "BACK_OFF", (0,), "no pause"),
        (node_requests.NodeRequests, "cancel_newest", lambda self: self.queued.popitem(), "in vain|no task"),
        (node_requests.NodeRequests, "cancel_later", lambda *_: None, "still billed"),
        (drain.Drain, "release", release_at_once, "a task was cut"),
        (drain.Drain, "may_try", lambda *_: False, "idle node is kept|not scaled"),
        (drain.Drain, "may_try", lambda _, node: node.id, "Slurm would never take|not given back"),
        (shrinking, "BACK_OFF", (simulator.NEVER,), "not given back|idle node is kept|not scaled"),
        (roster.RosterEntry, "is_dispensable", False, "did not survive"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_the_simulator_finds_a_rule_of_sizing_that_is_broken_on_purpose(monkeypatch, owner, name, broken, found):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=found):
        for seed in range(OF_SIZING):
            simulator_sizing.run(seed)


@pytest.mark.parametrize("seed", [5267, 8912])
def test_a_node_that_joins_before_sbatch_has_answered_costs_no_other_request(seed):
    assert simulator_sizing.run(seed)[0] == "succeeded"


@pytest.mark.parametrize("part", range(PARTS))
def test_stages_requeues_and_scaling_together_keep_every_rule(part):
    counts = sum(map(simulator_pipeline.run, range(part, OF_PIPELINES, PARTS)), Counter())
    assert min(counts[what] for what in ("joins", "releases", "swaps", "requeues", "skips")) > 10


@pytest.mark.parametrize(
    ("owner", "name", "broken", "found"),
    [
        (sequence.StageSequence, "skip", lambda *_: None, "ran again"),
        (sequence.StageSequence, "next_index", lambda self: None if self.index >= 0 else 0, "did not reach"),
        (admission.Admission, "begin_stage", lambda _: None, "lost with no fault"),
        (worker_swap.WorkerSwap, "requested", lambda *_: None, "never ended"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_the_simulator_finds_a_rule_of_stages_that_is_broken_on_purpose(monkeypatch, owner, name, broken, found):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=found):
        for seed in range(OF_PIPELINES):
            simulator_pipeline.run(seed)


@pytest.mark.parametrize("part", range(PARTS))
def test_a_scheduler_outside_its_jobs_keeps_every_rule(part):
    counts = sum(map(simulator_worker_jobs.run, range(part, OF_WORKER_JOBS, PARTS)), Counter())
    assert min(counts[what] for what in ("time limits", "preemptions", "releases")) > 10


@pytest.mark.parametrize(
    ("owner", "name", "broken", "found"),
    [
        (lifetimes.Lifetimes, "add", lambda *_: None, "reached its time limit"),
        (lifetimes.Lifetimes, "_is_last", lambda *_: False, "results were lost"),
        (worker_jobs.WorkerJobRules, "fewest", lambda *_: 0, "results were lost|never finished"),
        (worker_jobs.WorkerJobRules, "end_all", lambda *_: None, "still billed"),
        (roster.RosterEntry, "is_outgoing", False, "results were lost"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_the_simulator_finds_a_rule_of_worker_jobs_that_is_broken_on_purpose(monkeypatch, owner, name, broken, found):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=found):
        for seed in range(OF_WORKER_JOBS):
            simulator_worker_jobs.run(seed)


@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("seconds", [10, 200, 460, 550, 800])
def test_no_task_starts_that_the_time_limit_of_its_job_would_cut(seconds, adapts):
    site = {"limit": 900, "wait": 15, "room": 50, "preempts": False}
    world = simulator_worker_jobs.World(0, **site, most=3, adapts=adapts, steps=[(6000 // seconds, seconds, 0)])
    world.play()
    assert (world.counts["cuts"], bool(world.counts["time limits"])) == (0, True)


def test_one_long_last_task_holds_one_job():
    site = {"limit": 3000, "wait": 15, "room": 50, "preempts": False}
    world = simulator_worker_jobs.World(0, **site, most=3, adapts=True, steps=[(1, 2400, 0)])
    world.play()
    assert len(world.jobs) == 1
