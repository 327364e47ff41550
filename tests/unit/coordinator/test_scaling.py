"""Growing and shrinking as tables: the policy, arrivals and departures. No process runs."""

import itertools
import re
import signal

import pytest

from curator_cluster.coordinator.rules import actions, events
from curator_cluster.coordinator.rules.actions import CancelJoiner, GiveBack, QueueNode
from curator_cluster.coordinator.rules.job import Coordinator
from curator_cluster.coordinator.rules.membership import Tick
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.coordinator.rules.scaling import demand
from curator_cluster.errors import BadInput, cluster_failed, interrupted
from curator_cluster.machine.placement import Placement
from curator_cluster.plan import scaling
from curator_cluster.protocol import messages
from curator_cluster.protocol.engine_messages import (
    PauseWorkers,
    Retire,
    Retired,
    Sampled,
    StageAnswer,
    StageRequested,
    StayReason,
)
from curator_cluster.protocol.messages import Ended, Hello, Joined, JoinRequest, Prepared, Ready, Running, ScaleRequest
from curator_cluster.protocol.reports import ClusterSample, NodeInfo, NodeSample
from curator_cluster.protocol.work import Kind, Shards, TaskInfo, Work
from curator_cluster.settings import Settings

TRIAL = GiveBack([])
TAKEN, BUSY = events.GivenBack(batch_host="n0"), events.GivenBack("try again", will_pass=True)


class Job:
    """Its nodes have two threads each. Slurm answers at once, and starts a request only when the test says so."""

    def __init__(self, size=1, *, platform="slurm", has_broker=True, slurms_limit=None, **settings):
        names = tuple(f"n{rank}" for rank in range(size))
        placement = Placement(platform, "j", "a", 0, size, "n0", names, has_broker=has_broker, deadline=slurms_limit)
        self.rules = Coordinator(Settings(command="x", progress=0, **settings), placement)
        self.log, self.now, self.idle, self.silent = [], 0, {}, set()
        self.refusal, self.queue, self.ids = "", {}, map(str, itertools.count(100))
        self.shrink_answers, self.reasons = [], ()
        for rank in range(1, size):
            self(Hello(rank, names[rank], "first", version=messages.VERSION))
        for rank in range(size):
            self.describe(rank)
        for rank in range(size):
            self.tell(rank, Ready())
        self.tell(0, Running())

    def __call__(self, event):
        made = self.rules.handle(event)
        self.log += [(self.now, action) for action in made]
        for action in made:
            if isinstance(action, QueueNode):
                slurm_id = "" if self.refusal else next(self.ids)
                self.queue |= {slurm_id: "PENDING"} if slurm_id else {}
                self(events.NodeQueued(slurm_id, self.refusal))
            elif isinstance(action, CancelJoiner):
                self.queue.pop(action.slurm_id, None)
            elif isinstance(action, GiveBack) and (self.shrink_answers or not action.names):
                self(self.shrink_answers.pop(0) if self.shrink_answers else TAKEN)
            elif isinstance(action, actions.ListQueue):
                self(events.QueueListed(dict(self.queue), *self.reasons))
        return made

    def tell(self, rank, report):
        return self(events.Received(rank, report))

    def describe(self, rank, versions=None):
        self.tell(rank, Joined(NodeInfo(rank=rank, name=f"n{rank}", workers=1, threads=2, versions=versions or {})))

    def knock(self, slurm_id="", **request):
        return self(JoinRequest("joiner", **{"version": messages.VERSION, "slurm_id": slurm_id, **request}))[0]

    def join(self, slurm_id="", **request):
        rank = self.knock(slurm_id, **request).node
        self(Hello(rank, "", "first", version=messages.VERSION))
        self.describe(rank)
        self.tell(rank, Ready())
        return rank

    def start_requests(self):
        return [self.join(slurm_id) for slurm_id in list(self.rules.autoscaler.requests.queued)]

    def leave(self, rank):
        self(Retired(rank)), self(events.Disconnected(rank))
        self.queue.pop(self.rules.roster.nodes[rank].slurm_id, None)

    def wait(self, seconds, tasks=0, each=10):
        """So many tasks can run, and fill the first nodes first."""
        for _ in range(seconds):
            self.now += 1
            self(Tick(1, self.now))
            ranks = [node.id for node in self.rules.roster.active()]
            for place, rank in enumerate(ranks):
                self.idle[rank] = 0 if tasks > 2 * place else self.idle.get(rank, 0) + 1
                if rank and rank not in self.silent:
                    self.tell(rank, messages.Alive())
            nodes = {str(rank): NodeSample(idle=self.idle[rank] or None, has_worked=tasks > 0) for rank in ranks}
            running = min(tasks, 2 * len(ranks))
            sample = ClusterSample(
                workers=len(ranks), seen=1, done=self.now, running=running, nodes=nodes, queued=tasks - running
            )
            self(Sampled(sample, Work([Kind("task", pending=tasks, runs=1, seconds=each)], running=running)))

    def made(self, kind):
        return [action for _, action in self.log if isinstance(action, kind)]

    def times(self, kind):
        return [when for when, action in self.log if isinstance(action, kind)]

    @property
    def said(self):
        return "\n".join(action.text for action in self.made(actions.Say))


@pytest.mark.parametrize(
    ("most", "tasks", "each", "requests"),
    [
        (9, 1, 3600, 0),  # one last slow task
        (9, 2, 3600, 0),
        (9, 3, 3600, 1),  # a whole node for half a node's work
        (9, 6, 3600, 2),
        (9, 100, 0.1, 0),  # it would be over before a node had started
        (9, 100, 0.3, 2),
        (3, 1000, 10, 2),
        (99, 1000, 10, 4),  # the queue is bounded
    ],
)
def test_the_job_asks_for_the_whole_nodes_that_its_work_can_use(most, tasks, each, requests):
    job = Job(max_nodes=most)
    job.wait(300, tasks, each)
    assert (len(job.made(QueueNode)), job.made(CancelJoiner)) == (requests, [])


def test_each_node_that_comes_makes_room_for_another_request():
    job = Job(max_nodes=7)
    for expected in (4, 6, 6):
        job.wait(2, 1000)
        assert len(job.made(QueueNode)) == expected
        job.start_requests()


@pytest.mark.parametrize(
    ("sample", "work", "calls", "expected"),
    [
        (
            ClusterSample(running=2, queued=8, waiting=50),
            Work([Kind("a", pending=60, runs=2, seconds=6)]),
            [],
            (10, 180),
        ),
        (
            ClusterSample(running=2, queued=8),
            Work([Kind("a", pending=10)], oldest=[TaskInfo(kind="a", seconds=7)]),
            [],
            (10, 70),
        ),
        (
            ClusterSample(running=2),
            Work([Kind("f", pending=2, runs=1, seconds=8)]),
            [Shards("f", total=104, done=4)],
            (100, 200),
        ),
        (
            ClusterSample(running=2),
            Work([Kind("f", pending=2, runs=1, seconds=8)]),
            [Shards("f", total=104, done=4, bytes_done=400, bytes_left=1000)],
            (100, 20),
        ),
        (ClusterSample(running=2), None, [], (0, 0)),
    ],
    ids=[
        "tasks that wait for others",
        "a kind that has never finished",
        "shards not yet submitted",
        "smaller shards",
        "no account",
    ],
)
def test_demand(sample, work, calls, expected):
    assert demand.of(sample, work, calls) == demand.Demand(*expected)


def test_refusals_are_met_with_ever_longer_pauses():
    job = Job(max_nodes=5)
    job.refusal = "QOSMaxSubmitJobPerUserLimit"
    job.wait(2500, 1000)
    assert [after - before for before, after in itertools.pairwise(job.times(QueueNode))] == [15, 60, 300, 900, 900]
    assert "Slurm refused a further node (QOSMaxSubmitJobPerUserLimit)" in job.said
    assert job.rules.verdict is None


@pytest.mark.parametrize(("state", "words"), [(None, "ended before its node joined"), ("RUNNING", "without joining")])
def test_a_request_that_brings_no_node_is_dropped_and_made_again(state, words):
    job = Job(max_nodes=2, start_timeout=20)
    job.wait(1, 1000)
    job.queue = {"100": state} if state else {}
    job.wait(90, 1000)
    assert (words in job.said, job.queue) == (True, {"101": "PENDING"})


def test_scale_gives_up_on_nodes_that_never_join():
    job = Job()
    job(ScaleRequest(2))
    for _ in range(60):
        job.wait(30)
        job.queue.clear()
    assert (len(job.made(QueueNode)), "has given up growing to 2 nodes" in job.said) == (3, True)


@pytest.mark.parametrize(("limit", "requests"), [(50, 0), (500, 1)])
def test_no_node_is_asked_for_in_the_last_minute(limit, requests):
    job = Job(max_nodes=2, slurms_limit=limit)
    job.wait(5, 1000)
    assert len(job.made(QueueNode)) == requests


@pytest.mark.parametrize(("settings", "requests"), [({"min_nodes": 2}, 0), ({"min_nodes": 3, "max_nodes": 3}, 1)])
def test_only_a_job_that_sizes_itself_replaces_a_lost_node(settings, requests):
    job = Job(3, **settings)
    job.silent = {2}
    job.wait(600)
    assert (len(job.made(QueueNode)), job.made(Retire), job.rules.verdict) == (requests, [], None)


@pytest.mark.parametrize(
    ("settings", "tasks", "released"),
    [
        ({"release_idle": 20}, 0, {20: [3, 2, 1]}),
        ({"release_idle": 20}, 3, {20: [3, 2]}),
        ({"release_idle": 20, "min_nodes": 3}, 0, {20: [3]}),
        ({"max_nodes": 4}, 1, {120: [3, 2, 1]}),
        ({"min_nodes": 1}, 0, {}),
        ({}, 0, {}),
    ],
)
def test_idle_nodes_are_released_from_the_last(settings, tasks, released):
    job = Job(4, **settings)
    job.wait(200, tasks)
    found = list(zip(job.times(Retire), (order.rank for order in job.made(Retire)), strict=True))
    assert found == [(when, rank) for when, ranks in released.items() for rank in ranks]


def test_a_request_that_the_work_no_longer_needs_is_cancelled():
    job = Job(max_nodes=3)
    job.wait(5, 1000)
    job.wait(29, 1)
    assert len(job.queue) == 2
    job.wait(3, 1)
    assert job.queue == {}


def test_work_that_comes_in_bursts_does_not_make_the_size_flap():
    job = Job(max_nodes=2, release_idle=1)
    for _ in range(30):
        job.wait(10, 1000)
        job.start_requests()
        job.wait(4)
        for node in job.rules.roster.active():
            if node.is_in(states.Draining):
                job.leave(node.id)
    assert (len(job.made(Retire)), len(job.made(QueueNode))) == (1, 2)


def test_a_node_is_given_back_only_when_it_has_handed_over_and_hung_up():
    job = Job(2)
    job(ScaleRequest(1))
    job.wait(600, 1000)
    assert (len(job.made(Retire)), job.made(GiveBack)) == (1, [TRIAL])
    job(Retired(1))
    assert job.made(GiveBack) == [TRIAL]
    assert job(events.Disconnected(1)) == [GiveBack(["n1"])]


def test_a_passing_refusal_is_tried_again_for_all_that_wait_and_keeps_the_others_at_work():
    job = Job(4)
    job(ScaleRequest(2))
    job.leave(3), job.leave(2)
    job(BUSY), job(ScaleRequest(1))
    job.shrink_answers = [BUSY, BUSY, TAKEN, BUSY]
    job.wait(3, 1000)
    assert [one.rank for one in job.made(Retire)] == [3, 2]
    job.wait(1, 1000)
    assert [one.names for one in job.made(GiveBack)] == [[], *[["n3", "n2"]] * 4, [], []]
    assert [one.rank for one in job.made(Retire)] == [3, 2, 1]
    assert [node.seconds for node in job.rules.usage.bill().nodes] == [4, 4, 3, 3]
    assert "warning" not in job.said


def test_a_job_shrinks_after_all_once_a_ban_is_lifted():
    job = Job(2)
    job.shrink_answers = [events.GivenBack("Invalid authentication credential")]
    job(ScaleRequest(most=2, release_idle=1))
    job.wait(400)
    assert job.times(Retire) == [300]


def test_an_empty_node_waits_only_a_moment_for_one_that_is_slow_to_leave():
    job = Job(3)
    job(ScaleRequest(1)), job.leave(2)
    job.wait(60, 1000)
    assert (job.times(GiveBack), job.made(GiveBack)) == ([0, 5], [TRIAL, GiveBack(["n2"])])


@pytest.mark.parametrize(
    ("answers", "releases", "words"),
    [
        ([BUSY] * 3, 1, ""),
        ([BUSY] * 7, 1, "Slurm cannot shrink the job now (try again)"),
        ([events.GivenBack("Access denied")] * 9, 0, "this site forbids a job to shrink (Access denied)"),
    ],
)
def test_no_node_is_emptied_until_slurm_has_taken_a_trial(answers, releases, words):
    job = Job(2)
    job.shrink_answers = list(answers)
    job(ScaleRequest(1))
    job.wait(2, 1000)
    assert not job.made(Retire)
    job.wait(200, 1000)
    assert (len(job.made(Retire)), job.said.count("warning"), words in job.said) == (releases, bool(words), True)


@pytest.mark.parametrize(("never", "queued"), [(set(), ["100"]), ({"100"}, [])])
def test_a_request_shows_why_it_waits_and_one_that_can_never_start_is_a_refusal(never, queued):
    job = Job()
    job.reasons = ({"100": "SomeLimit"}, never)
    (answer,) = job(events.ScaleSettled(job(ScaleRequest(2))[0]))
    assert "SomeLimit" in (answer.problem.reason if never else answer.told)
    assert (list(job.queue), job.rules.autoscaler.state().queued) == (queued, queued)


def test_a_node_whose_workers_retire_after_the_verdict_is_told_to_stop_with_the_rest():
    job = Job(2)
    job(ScaleRequest(1))
    job.tell(0, Ended(cluster_failed("no pool.")))
    assert job(Retired(1)) == []
    assert actions.Send(1, messages.Stop(job.rules.verdict, is_verdict=True)) in job(events.CommandStopped())


def test_a_node_that_has_to_stay_is_tried_again_and_says_why_once():
    job = Job(2, release_idle=1)
    for _ in range(100):
        job.wait(1)
        job(Retired(1, StayReason.NO_ROOM, "its results do not fit"))
    assert (job.times(Retire), job.said.count("stays for now: its results do not fit")) == ([1, 31, 61, 91], 1)


def test_scaling_down_takes_requests_first_then_idle_joiners_and_busy_nodes_last():
    job = Job(2)
    job(ScaleRequest(5))
    first, second = job.join("100"), job.join("101")
    job.wait(2, tasks=5)
    for size in (4, 3, 2, 1):
        job(ScaleRequest(size))
    gone = [getattr(action, "rank", None) or action.slurm_id for action in job.made(Retire | CancelJoiner)]
    assert gone == ["102", second, first, 1]


@pytest.mark.parametrize(
    ("left", "jobs_limit", "warn_before", "leaves"),
    [(1000, None, None, [700]), (100, None, None, [50]), (1000, None, 30, [970]), (1000, 1030, None, [])],
)
def test_a_joiner_leaves_before_its_own_time_limit(left, jobs_limit, warn_before, leaves):
    job = Job(slurms_limit=jobs_limit)
    job.join(time_left=left, warn_before=warn_before)
    job.wait(left - 20, 1000)
    assert job.times(Retire) == leaves


@pytest.mark.parametrize(
    ("job", "request_", "words"),
    [
        ({}, {"version": 3}, "another release"),
        ({"max_nodes": 1}, {}, "--max-nodes"),
        ({"platform": "vertex"}, {}, "Vertex AI"),
        ({"platform": "skypilot"}, {}, "SkyPilot"),
    ],
)
def test_a_joiner_is_refused_with_the_reason(job, request_, words):
    job = Job(**job)
    assert words in job.knock(**request_).problem.reason
    assert (words in job.said, len(job.rules.roster.nodes), job.rules.verdict) == (True, 1, None)


@pytest.mark.parametrize("step", range(4), ids=["admitted", "said hello", "joined", "ready"])
@pytest.mark.parametrize("fault", ["silence", "failure", "signal"])
def test_a_joiner_that_fails_at_any_step_harms_nothing(step, fault):
    job = Job(2, start_timeout=60)
    rank = job.knock("7").node
    hello = Hello(rank, "", "first", version=messages.VERSION)
    for one in [lambda: job(hello), lambda: job.describe(rank), lambda: job.tell(rank, Ready())][:step]:
        one()
    if step and fault != "silence":
        job.tell(rank, Ended(cluster_failed("no pool.") if fault == "failure" else interrupted(signal.SIGTERM, "j")))
    job.silent = {rank}
    job.wait(200)
    assert (job.rules.verdict, len(job.rules.roster.staying()), job.made(CancelJoiner)) == (
        None,
        2,
        [CancelJoiner("7")],
    )


def test_a_joiner_that_cannot_have_the_workers_of_a_stage_goes_and_the_stage_begins():
    job = Job()
    rank = job.join()
    job(StageRequested("next", {"device": "gpu"}))
    job.tell(rank, Prepared(1, cluster_failed("it has no GPU.")))
    assert len(job.rules.roster.active()) == 2  # the settings themselves may be at fault
    job.tell(0, Prepared(1))
    assert (len(job.rules.roster.active()), job.made(PauseWorkers), job.made(StageAnswer)) == (1, [PauseWorkers(1)], [])


def test_the_bill_has_each_node_for_as_long_as_it_was_held():
    job = Job(2)
    job.wait(10)
    rank = job.join(billed=3)
    job.wait(10)
    job(ScaleRequest(1))
    job.leave(rank)
    job.wait(10)
    job.leave(1), job(events.GivenBack())
    job.wait(10)
    assert [node.seconds for node in job.rules.usage.bill().nodes] == [40, 30, 13]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"platform": "local", "has_broker": False}, "this machine cannot get or give back nodes.*run --join"),
        ({"platform": "ssh", "has_broker": False}, "SSH hosts cannot get or give back nodes"),
        ({"platform": "vertex", "has_broker": False}, "Vertex AI cannot change its size"),
        ({"has_broker": False}, "cannot call Slurm from n0.*job scripts"),
    ],
)
@pytest.mark.parametrize("request_", [ScaleRequest(2), ScaleRequest(most=2)])
def test_a_job_that_cannot_be_scaled_says_why(job, request_, words):
    job = Job(**job)
    (answer,) = job(request_)
    assert re.search(words, answer.problem.reason)


@pytest.mark.parametrize(
    ("least", "most", "size", "words"),
    [
        (3, 2, 1, "--max-nodes=2 is less than --min-nodes=3"),
        (None, 2, 3, "less than the 3 that the job starts with"),
        (3, None, 2, "more than the job's 2 nodes"),
    ],
)
def test_a_range_that_makes_no_sense_is_refused(least, most, size, words):
    with pytest.raises(BadInput, match=words):
        scaling.check_range(Settings(min_nodes=least, max_nodes=most), size)
