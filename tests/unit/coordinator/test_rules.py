"""The rules of the coordinator and of the other nodes, and the types that they speak in. No process, no clock."""

import typing

import pytest

from curator_cluster import files, records
from curator_cluster.coordinator.rules import actions, events, membership
from curator_cluster.coordinator.rules.membership import Exit, Looked, Membership, Tick
from curator_cluster.coordinator.rules.nodes import states
from curator_cluster.errors import BadInput, Cause, cluster_failed, command_ended
from curator_cluster.jobdir.state import AttemptSnapshot
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import channel, messages, timeouts
from curator_cluster.protocol.engine_messages import RemoveWorkers
from curator_cluster.protocol.messages import Ended, Hello, Joined, Note, Ping, Ready, Stop, Warn
from curator_cluster.protocol.reports import ClusterSample, NodeInfo, NoteKind
from curator_cluster.settings import Settings
from support.coordinator import NAMES, SIGTERM, Job


def test_a_node_that_dials_again_in_time_is_told_what_it_missed():
    job = Job()
    job.silent = {1}
    job.wait(24)
    assert actions.Send(1, messages.Start()) in job.hello(1)
    job.silent = set()
    job.wait(100)
    assert job.verdict is None


@pytest.mark.parametrize(("closed", "seconds", "words"), [(True, 4, "died"), (False, 26, "fell silent for 25 s")])
def test_a_node_that_does_not_come_back_is_lost(closed, seconds, words):
    job = Job()
    job.silent = {1}
    if closed:
        job(events.Disconnected(1))
    job.wait(seconds - 1)
    assert job.verdict is None
    job.wait(1)
    assert f"n2 (rank 1) {words}" in job.rules.verdict.reason


@pytest.mark.parametrize(("comes_back", "code"), [(False, 125), (True, 1)])
def test_a_command_that_fails_while_a_node_has_hung_up_may_be_its_echo(comes_back, code):
    job = Job()
    job.silent = {1}
    job(events.Disconnected(1))
    job.tell(0, Ended(command_ended("the command", 1)))
    if comes_back:
        job.hello(1)
    job.wait(4)
    assert job.verdict == ("failed", code)


def test_a_failure_that_waits_for_one_node_is_not_displaced_by_a_later_death():
    job = Job()
    job(events.Disconnected(1))
    job.tell(2, Ended(first := cluster_failed("no pool.")))
    job(events.Disconnected(2))
    job.hello(1)
    assert job.rules.verdict == first


FAILURES = [BadInput("no driver.").outcome, command_ended("setup", 2, cause=Cause.SETUP), cluster_failed("no pool.")]


@pytest.mark.parametrize("failure", FAILURES, ids=lambda outcome: outcome.cause)
@pytest.mark.parametrize("by_note", [False, True])
def test_min_nodes_survives_any_failure_of_another_node(failure, by_note):
    job = Job(started=False, min_nodes=2)
    if by_note:
        made = job(events.NoteFound(1, failure))
    else:
        job.hello(1)
        made = job.tell(1, Ended(failure))
    assert RemoveWorkers(1) in made
    job.start()
    assert (job.verdict, job.rules.phase, len(job.rules.roster.shown)) == (None, "running", 2)
    assert job.hello(1)[-1] == actions.Send(1, Stop(failure))
    job.tell(2, Ended(failure))
    assert job.verdict == ("failed", 2 if failure.cause is Cause.SETTINGS else 125)


@pytest.mark.parametrize(
    ("hello", "words"),
    [(Hello(0), "no place"), (Hello(3), "no place"), (Hello(1, incarnation="second", version=2), "no place")],
)
def test_a_stranger_is_refused_and_harms_nothing(hello, words):
    job = Job()
    (refusal,) = job(hello)
    assert (words in refusal.outcome.reason, job.verdict) == (True, None)


def test_a_node_of_another_release_is_named():
    job = Job(started=False)
    job(Hello(1, "n2 (rank 1)", version=1))
    assert "n2 (rank 1) runs another release" in job.rules.verdict.reason


@pytest.mark.parametrize(("later", "code"), [(0, 143), (1, 3)])
def test_a_signal_overrules_only_a_command_that_has_just_ended(later, code):
    job = Job()
    job.tell(0, Ended(command_ended("the command", 3)))
    job.wait(later)
    job.tell(0, Ended(SIGTERM))
    assert job.rules.verdict.exit_code == code


def test_a_marker_that_another_node_wrote_first_stays():
    job = Job()
    job.tell(0, Ended(command_ended("the command", 0)))
    job(events.VerdictFound(first := cluster_failed("n1 fell silent.")))
    assert job.rules.verdict is first


@pytest.mark.parametrize(
    ("warn_before", "code", "verdict", "out_of_time"),
    [
        (300, 1, ("failed", 1), False),  # the warning's moment was before the command's start
        (60, 1, ("interrupted", 1), True),
        (60, 125, ("interrupted", 125), True),  # the command's own code, whatever it means to us
        (60, 0, ("succeeded", 0), False),
        (10, 1, ("failed", 1), False),
    ],
)
def test_a_failure_is_out_of_time_only_after_a_warning_that_the_command_got(warn_before, code, verdict, out_of_time):
    job = Job(started=False, deadline=120, warn_before=warn_before)
    job.wait(1)
    job.start()
    job.wait(70)
    job.tell(0, Ended(command_ended("the command", code)))
    assert (job.verdict, job.rules.verdict.out_of_time) == (verdict, out_of_time)
    assert (actions.Send(0, Warn()) in job.actions) == (warn_before == 60)


@pytest.mark.parametrize(
    ("limit_now", "warned_at"),
    [(120, 60), (200, 140), (100, 60), (None, None)],
    ids=["the same", "raised", "lowered", "lifted"],
)
def test_slurm_is_asked_for_the_time_limit_again_before_the_warning(limit_now, warned_at):
    job, warnings = Job(slurms_limit=120, warn_before=60), []
    for _ in range(150):
        job.actions.clear()
        job.wait(1)
        while actions.CheckDeadline() in job.actions:
            assert actions.Send(0, Warn()) not in job.actions
            job.actions.clear()
            job(events.DeadlineChecked(limit_now))
        warnings += [job.now] * job.actions.count(actions.Send(0, Warn()))
    assert warnings == ([warned_at] if warned_at else [])
    assert job.verdict == (("interrupted", 143) if limit_now in (100, 120) else None)


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (ClusterSample(workers=0, clients=1), None),
        (ClusterSample(workers=0, clients=1, waiting=1), "gone"),
        (ClusterSample(workers=2, paused=2), None),
        (ClusterSample(workers=2, paused=1, running=1), None),
        (ClusterSample(workers=2, paused=2, running=1), "paused"),
        (ClusterSample(closed=True, waiting=1), None),
    ],
)
def test_a_cluster_is_stalled_only_while_work_waits(sample, words):
    job = Job(stall_timeout=5)
    job.wait(10, sample)
    assert words in job.rules.verdict.reason if words else job.verdict is None


def test_a_node_changes_its_state_only_as_the_table_allows():
    assert {*states.TRANSITIONS} == {*typing.get_args(states.NodeState)}
    job = Job()
    with pytest.raises(AssertionError, match="cannot go from"):
        job.rules.roster.move(job.rules.roster.nodes[1], states.Expected())


@pytest.mark.parametrize(
    ("notebook_idle", "sample", "words"),
    [
        (None, ClusterSample(), "10 s of idleness"),
        (None, ClusterSample(busy=True), ""),
        (None, ClusterSample(closed=True), "a client's shutdown()"),
        (60, ClusterSample(), "10 s of idleness"),
        (0, ClusterSample(), ""),  # a kernel is busy
        (0, ClusterSample(closed=True), ""),  # the notebook may still hold unsaved work
    ],
)
def test_when_a_job_with_no_command_ends_by_itself(notebook_idle, sample, words):
    job = Job(command=None, idle_timeout=10)
    job(events.Holding(has_notebook=notebook_idle is not None))
    for _ in range(15):
        job.actions.clear()
        job.wait(1, sample)
        if actions.CheckNotebook() in job.actions:
            job(events.NotebookChecked(notebook_idle))
    assert (job.verdict == ("succeeded", 0) and words in job.rules.verdict.reason) if words else job.verdict is None


@pytest.mark.parametrize("busy", [None, ClusterSample(busy=True), ClusterSample(waiting=1, workers=1)])
def test_a_scheduler_that_is_blocked_or_busy_is_not_idle(busy):
    job = Job()
    job.wait(10, ClusterSample())
    assert job.rules.watch.health.idle == 9
    job.wait(3, busy)
    assert job.rules.watch.health.idle == 0
    job.wait(1, ClusterSample())
    assert job.rules.watch.health.idle <= 1


def test_a_flood_of_events_is_counted_and_hides_no_later_one():
    job = Job(min_nodes=1)
    for number in range(1, 301):
        for _ in range(2):  # as after a new connection
            job.tell(1, Note(NoteKind.MEMORY_KILL, "killed", number=number))
    job.tell(2, Ended(cluster_failed("n3 failed.")))
    job.tell(0, Ended(command_ended("the command", 1)))
    assert (job.said.count("killed"), "n3 failed. The job goes on" in job.said) == (200, True)
    assert "memory limit 300 times" in job.rules.verdict.reason


def test_a_warning_that_many_nodes_give_is_shown_once():
    job = Job(started=False)
    job.hello(1), job.hello(2)
    for rank in range(3):
        job.tell(rank, Joined(NodeInfo(), {"disk": f"{NAMES[rank]} is full"}))
    assert job.said == "warning: n1 is full"


def member(leader=None, **settings):
    rules = Membership(Settings(**settings), Placement("t", "j", "a", 1, 3, "n2", NAMES, leader=leader), "first")
    rules.handle(membership.Connected())
    rules.handle(Ping(backup_writer=1))
    return rules


def exit_of(rules, files_at, seconds=120):
    """Let it hear nothing, while the files show `files_at(second)`."""
    for second in range(seconds):
        actions = rules.handle(Tick(1))
        if rules.wants_files:
            actions += rules.handle(files_at(second))
        if exits := [action for action in actions if isinstance(action, Exit)]:
            return exits[0].code, exits[0].is_verdict
    return None


@pytest.mark.parametrize(
    ("files_at", "ending"),
    [
        (lambda _: Looked(heartbeat=5), (125, True)),
        (lambda second: Looked(heartbeat=second // 5), (125, False)),
        (lambda second: Looked(heartbeat=min(second, 30)), (125, True)),
        (lambda second: Looked(heartbeat=5, lists_us_as_lost=second > 20), (0, False)),
        (lambda _: Looked(command_ended("the command", 0), 5), (0, False)),
    ],
    ids=["rank 0 is gone", "it lives", "it dies later", "it went on without us", "it has ended"],
)
def test_an_orphan_writes_the_marker_only_when_the_files_show_that_rank_0_is_gone(files_at, ending):
    assert exit_of(member(), files_at) == ending


@pytest.mark.parametrize(("min_nodes", "writes"), [(None, True), (1, False)])
def test_with_no_shared_files_an_orphan_that_may_have_been_dropped_writes_nothing(min_nodes, writes):
    assert exit_of(member(("n1", 1), min_nodes=min_nodes), lambda _: Looked()) == (125, writes)


def test_the_backup_writer_keeps_a_verdict_that_rank_0_did_not_live_to_write():
    rules = member()
    rules.handle(Stop(command_ended("the command", 7), is_verdict=True))
    assert exit_of(rules, lambda _: Looked(heartbeat=5)) == (7, True)


def test_rank_0_tells_each_node_how_long_it_has_not_heard_it():
    job = Job()
    job.silent = {1}
    job.wait(10)
    sent = [action for action in job.actions if isinstance(action, actions.Send)]
    unheard = {send.node: send.order.unheard for send in sent if isinstance(send.order, Ping)}
    assert unheard[2] < timeouts.REDIAL_AFTER < unheard[1]


def test_a_node_that_hears_rank_0_but_is_not_heard_dials_again():
    rules = member()
    rules.handle(Ping(unheard=timeouts.REDIAL_AFTER))
    assert rules.wants_connection
    rules.handle(Ping())
    assert not rules.wants_connection


def test_a_node_says_again_all_that_has_not_been_confirmed():
    rules = member()
    for report in (Ready(), Note(NoteKind.INFO, "a"), Note(NoteKind.INFO, "b")):
        rules.handle(report)
    rules.handle(Ping(notes_received=1))
    assert not rules.wants_connection
    rules.handle(Tick(timeouts.REDIAL_AFTER))
    assert rules.wants_connection
    assert rules.handle(membership.Connected())[1:] == [Ready(), Note(NoteKind.INFO, "b", number=2)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"op": "hello", "rank": 1, "later": []}', Hello(1)),
        (b'{"op": "hello", "rank": 1, "label": 5}', Hello(1)),
        (b'{"op": "of a later release"}', None),
        (b'{"op": "hello"}', ValueError),
        (b'{"op": "hello", "rank": true}', ValueError),
        (b"[]", ValueError),
    ],
)
def test_a_reader_takes_unknown_and_missing_fields(line, message):
    if message is ValueError:
        with pytest.raises(ValueError):
            channel.unpack(line, messages.Opening)
    else:
        assert channel.unpack(line, messages.Opening) == message


@pytest.mark.parametrize(
    "message", [Ended(SIGTERM), Joined(NodeInfo(ranks=[1]), {"a": "b"}), messages.Alive(), Ready()]
)
def test_a_message_round_trips(message):
    assert channel.unpack(channel.pack(message), messages.Report) == message


def test_memory_kills_of_the_first_release_are_still_counted():
    state = records.from_json(
        AttemptSnapshot, {"notes": [[1, "worker w passed its memory limit of 1 GiB"], [2, "other"]]}
    )
    assert state.count(NoteKind.MEMORY_KILL) == 1


@pytest.mark.parametrize("has_links", [True, False])
def test_the_first_writer_of_an_exclusive_file_wins(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:  # as in a bucket
        monkeypatch.setattr("os.link", refuse)
    files.publish(tmp_path / "marker", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        files.publish(tmp_path / "marker", b"second", exclusive=True)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("marker", b"first")]
