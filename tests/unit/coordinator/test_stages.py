"""Stages as tables: the job file, the coordinator's rules and the status that follows. No process runs."""

import json
from pathlib import Path

import pytest
import yaml

from curator_cluster import jobfile, settings
from curator_cluster.cli.status import time_of_stage
from curator_cluster.coordinator.rules import actions, events
from curator_cluster.errors import BadInput, Outcome, State, cluster_failed, command_ended
from curator_cluster.jobdir.bill import BriefBill
from curator_cluster.jobfile import stages
from curator_cluster.jobs.status.facts import Facts, JobState, JobStatus, StageStatus
from curator_cluster.jobs.status.stage_status import with_stages
from curator_cluster.jobs.submit import submitter
from curator_cluster.protocol import messages
from curator_cluster.protocol.engine_messages import PauseWorkers, StageAnswer, StageRequested, WorkersPaused
from curator_cluster.protocol.messages import (
    Begin,
    Done,
    Ended,
    Joined,
    Prepare,
    Prepared,
    Ready,
    Running,
    Switch,
    Switched,
)
from curator_cluster.protocol.reports import ClusterSample, NodeInfo
from curator_cluster.settings.stages import StageList, StageText
from support.coordinator import SIGTERM
from support.coordinator import Job as PlainJob


def parse(content, *sets):
    return jobfile.parse(content, Path("job.yaml"), {}, {}, sets)


def with_keys(*keys, file=""):
    listed = [f"- {{name: {name}, run: echo {name}, {own}}}" for name, own in zip("abcd", keys, strict=False)]
    return "\n".join([file, "stages:", *listed])


@pytest.mark.parametrize(
    ("file", "keys", "groups"),
    [
        (
            "",
            ["", "cluster: {device: gpu, rmm_pool_size: 0}", "envs: {A: b}, setup: x", "cluster: {mode: per-gpu}"],
            "abcd",
        ),
        ("", ["", "num_nodes: 1", "num_nodes: 2", "num_nodes: 2"], "ab cd"),
        ("slurm: {partition: cpu}", ["", "slurm: {Partition: cpu}", "slurm: {gpus: 8}", ""], "ab c d"),
        ("", ["slurm: {partition: gpu, gpus: 8}", "slurm: {gpus: '8', partition: gpu}"], "ab"),
        (
            "",
            ["resources: {accelerators: H100:8}", "resources: {accelerators: h100:8}", "resources: {cpus: 4}"],
            "ab c",
        ),
        ("slurm: {partition: cpu}\ncluster: {protocol: tcp}", ["", "slurm: , cluster: "], "ab"),
        ("", ["slurm: {time: 1h}", "slurm: {time: 2h}"], "a b"),
        ("", ["", "activate: . env", "activate: . env, cluster: {protocol: tcp}"], "a b c"),
    ],
)
def test_neighbours_that_ask_for_the_same_machines_share_an_allocation(file, keys, groups):
    parts = stages.allocations(parse(with_keys(*keys, file=file)))
    assert ["".join(stage.name for stage in part.for_nodes.here) for part in parts] == groups.split()


def test_a_stages_keys_are_laid_over_the_files():
    file = """
envs: {A: file, b: file}
cluster: {threads: 2, resources: {GPU: 1}, rmm_pool_size: 90%, protocol: tcp}
slurm: {partition: cpu, account: me, options: {mail-type: END, nice: 1}}
"""
    own = "envs: {B: own}, cluster: {THREADS: 4, resources: {CPU: 1}, rmm-pool-size: }, slurm: {options: {nice: 2}}"
    spec = parse(with_keys("", own, file=file), "stages.b.slurm.partition=gpu", "stages.0.cluster.workers=3")
    first, second = (settings.resolve({}, part.variables()).stages[0].settings for part in stages.allocations(spec))
    assert (first.workers, first.threads, first.rmm_pool_size.share, first.command) == (3, 2, 0.9, "echo a")
    assert (second.threads, second.resources, second.rmm_pool_size, second.protocol) == (4, {"CPU": 1}, None, "tcp")
    assert second.env == {"A": "file", "b": "file", "B": "own"}
    script = submitter.plan(spec, ["slurm"]).requests["slurm"].text.partition("# Allocation 2 of 2")[2]
    assert all(f"#SBATCH --{flag}\n" in script for flag in ("partition=gpu", "account=me", "mail-type=END", "nice=2"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (with_keys("", file="run: x"), "line 2: `stages` stands in place of `run`"),
        ("stages: []", "must be a list"),
        ("stages: {a: {run: x}}", "must be a list"),
        ("stages: [python a.py]", "key: value"),
        ("stages: [{run: x}]", "stage 1 has no name"),
        ("stages: [{name: a}]", "stage a has no `run`"),
        ("stages: [{name: a, cluster: {}}]", "stage a has no `run`"),
        ("stages: [{name: a, run: x}, {name: A, run: y}]", "two stages are called A"),
        ('stages: [{name: "a\\nb", run: x}]', "on one line"),
        (with_keys("", "clustre: {}"), "line 4: unknown key stages.clustre: did you mean cluster"),
        (with_keys("", "stages: []"), "unknown key stages.stages"),
        (with_keys("", "cluster: {threads: none}"), "line 4: stages.cluster.threads: 'none' is not valid"),
        (with_keys("", "cluster: {job_dir: x}"), "stage b sets cluster.job_dir"),
        (with_keys("", "cluster: {rmm_async: on, rmm_managed_memory: on}"), "stage b: RMM cannot"),
        (with_keys("", "num_nodes: 1", file="num_nodes: 2\ncluster: {min_nodes: 2}"), "stage b: .*more than the job's"),
        (with_keys("", "slurm: {time: soon}"), "stages.slurm.time: 'soon'"),
        (with_keys("", "slurm: {options: {clusters: other}}"), "only within a cluster"),
    ],
)
def test_a_bad_stage_is_refused_before_anything_is_sent(content, words):
    with pytest.raises(BadInput, match=words):
        submitter.plan(parse(content), ["slurm"])


SECTIONS = "ssh: {hosts: [a, b]}\nvertex: {project: p, image: i, staging: 'gs://b/x', regions: [us-central1]}"


@pytest.mark.parametrize("platform", ["local", "ssh", "vertex", "skypilot"])
@pytest.mark.parametrize("own", ["num_nodes: 2", "resources: {cpus: 4}", "slurm: {gpus: 1}"])
def test_only_slurm_gives_a_stage_other_machines(platform, own):
    spec = parse(with_keys("", own, file=SECTIONS))
    with pytest.raises(BadInput, match=f"stage b differs from stage a in {own.partition(':')[0]}.* not {platform}"):
        submitter.plan(spec, [platform])


def test_from_names_a_stage_and_a_stage_may_choose_the_platform():
    spec = parse(with_keys("", "slurm: {gpus: 1}", "slurm: {gpus: 1}"))
    assert submitter.choose(spec, None) == ["slurm"]
    (part,) = stages.allocations(stages.between(spec, " B ", None))
    assert (part.for_nodes.before, len(part.for_nodes.here)) == (1, 2)
    for bad, name, words in ((spec, "bb", "did you mean b"), (parse("run: x"), "b", "has no `stages`")):
        with pytest.raises(BadInput, match=words):
            stages.between(bad, name, None)


def test_a_gpu_stage_that_asks_slurm_for_no_gpu_gets_a_warning():
    spec = parse(with_keys("cluster: {device: gpu}, slurm: {gpus: 1}", "cluster: {device: gpu}"))
    (warning,) = submitter.plan(spec, ["slurm"]).warnings
    assert "stage b has GPU workers" in warning


def test_a_file_as_users_type_it_reads_like_a_clean_one(tmp_path):
    clean = {"stages": [{"name": "a", "run": "x\ny\n", "cluster": {"device": "cpu"}}]}
    typed = "\ufeffStages:\r\n- Name: ' a '\r\n  RUN: |\r\n    x\r\n    y\r\n  Cluster: {Device: cpu}\r\n"
    (tmp_path / "job.yaml").write_bytes(typed.encode())
    files = [jobfile.read(tmp_path / "job.yaml", {}), parse(yaml.dump(clean)), parse(json.dumps(clean))]
    assert len({stages.allocations(spec)[0].for_nodes.as_text() for spec in files}) == 1


class Job(PlainJob):
    def all_tell(self, report):
        return [action for node in self.rules.roster.active() for action in self.tell(node.id, report)]

    def run_stage(self, generation):
        for report in (Joined(NodeInfo(versions={}), generation=generation), Ready(generation)):
            self.all_tell(report)
        self.tell(0, Running(generation))

    def sent(self, kind):
        return [
            one.order
            for one in self.actions
            if isinstance(one, actions.Send) and one.node == 0 and type(one.order) is kind
        ]

    @property
    def answers(self):
        return [action for action in self.actions if isinstance(action, StageAnswer)]


def staged(finished=(), after=(), **settings):
    listed = StageList([StageText(name, {"command": name}) for name in "abc"], after=list(after))
    job = Job(started=False, stages=listed, **settings)
    job.hello(1), job.hello(2), job(events.StagesRead(set(finished)))
    return job


@pytest.mark.parametrize(("finished", "indexes"), [("", [0, 1, 2]), ("a", [1, 2]), ("abc", [])])
def test_stages_that_an_earlier_attempt_has_finished_are_skipped(finished, indexes):
    job = staged(finished)
    for generation in range(len(indexes)):
        job.run_stage(generation), job.tell(0, Done(generation))
    assert ([begin.index for begin in job.sent(Begin)], job.verdict) == (indexes, ("succeeded", 0))


def test_reports_that_come_again_from_the_stage_before_pass_no_barrier():
    job = staged()
    job.run_stage(0), job.tell(0, Done(0))
    job.run_stage(0), job.tell(0, Done(0))
    assert (job.rules.phase, len(job.sent(Begin)), len(job.sent(messages.Start))) == ("starting", 2, 1)
    assert [action.order for action in job.hello(1)[2:]] == [Begin(1, 1)]


def test_each_stage_has_the_whole_start_timeout():
    job = staged(start_timeout=10)
    job.run_stage(0), job.wait(100), job.tell(0, Done(0)), job.wait(9)
    assert job.verdict is None
    job.wait(1)
    assert (job.verdict, job.rules.verdict.stage, job.rules.verdict.last_succeeded) == (("failed", 125), "b", "a")


@pytest.mark.parametrize("when", ["while a runs", "while b starts"])
def test_after_the_warning_no_stage_starts(when):
    job = staged(deadline=100, warn_before=60)
    job.run_stage(0), job.wait(45 if when == "while a runs" else 35), job.tell(0, Done(0)), job.wait(10)
    verdict = job.rules.verdict
    assert (verdict.out_of_time, verdict.stage, verdict.last_succeeded) == (True, "b", "a")
    assert "stage b was not started" in verdict.reason


@pytest.mark.parametrize(("seconds", "is_finished"), [(0, False), (1, True)])
def test_a_command_that_exits_with_0_at_a_signal_has_not_finished_its_stage(seconds, is_finished):
    job = staged()
    job.run_stage(0), job.tell(0, Done(0)), job.wait(seconds), job.tell(0, Ended(SIGTERM))
    assert (job.verdict, job.rules.stages.states()[0].has_succeeded) == (("interrupted", 143), is_finished)
    assert (job.rules.verdict.stage == job.rules.stages.states()[0].name) != is_finished


NO_ROOM = cluster_failed("no room.")
INFO = NodeInfo(workers=4, threads=4)


def changing(step, **settings):
    job = Job(**settings)
    job(StageRequested("next", {"workers": "4"}))
    if step != "preparing":
        assert PauseWorkers(1) in job.all_tell(Prepared(1))
    if step == "switching":
        job(WorkersPaused(1, 2, 2048))
    return job


def test_a_change_is_complete_once_every_node_has_switched_and_no_stall_is_seen_meanwhile():
    job = changing("switching", stall_timeout=1)
    job.tell(0, Switched(1, info=INFO)), job.tell(0, Switched(1, info=INFO)), job.tell(1, Prepared(1))
    job.wait(20, ClusterSample(waiting=5))
    assert (job.answers, job.verdict) == ([], None)
    assert [action.order for action in job.hello(2)[-2:]] == [Prepare(1, "next", {"workers": "4"}), Switch(1)]
    job.all_tell(Switched(1, info=INFO))
    (answer,) = job.answers
    assert (answer.problem, "2 results (2 KiB)" in answer.warnings[0], job.rules.job.settings.workers) == (
        None,
        True,
        4,
    )
    job.wait(20, ClusterSample(waiting=5))
    assert job.verdict == ("failed", 125)


@pytest.mark.parametrize(
    ("step", "event", "words"),
    [
        ("preparing", events.Received(2, Prepared(1, NO_ROOM)), "no room"),
        ("preparing", None, "did not get the workers of stage next ready within 10 s"),
        ("draining", WorkersPaused(1, problem="it is scattered."), "it is scattered"),
        ("draining", None, "did not finish within 10 s"),
    ],
)
def test_before_the_switch_any_trouble_calls_the_change_off(step, event, words):
    job = changing(step, start_timeout=10)
    job(event) if event else job.wait(11)
    job.all_tell(Prepared(1)), job(WorkersPaused(1))
    (answer,) = job.answers
    assert (words in answer.problem.reason, job.sent(Switch), job.verdict) == (True, [Switch(1, True)], None)


@pytest.mark.parametrize("again", [None, NO_ROOM])
def test_a_switch_that_fails_is_undone_and_if_that_fails_too_the_job_ends(again):
    job = changing("switching")
    job.tell(1, Switched(1, NO_ROOM)), job.tell(0, Switched(1, info=INFO)), job.tell(2, Switched(1, info=INFO))
    assert job.sent(Prepare)[-1] == Prepare(2, "", {})
    job.all_tell(Prepared(2)), job(WorkersPaused(2)), job.all_tell(Switched(2, again, INFO))
    assert (job.verdict, len(job.answers)) == ((("failed", 125), 0) if again else (None, 1))


@pytest.mark.parametrize("step", ["preparing", "switching"])
def test_a_change_goes_on_without_a_node_that_the_job_can_spare(step):
    job = changing(step, min_nodes=2)
    job.silent = {2}
    for rank in (0, 1):
        job.tell(rank, Prepared(1) if step == "preparing" else Switched(1, info=INFO))
    job.wait(26)
    assert (PauseWorkers(1) in job.actions, len(job.answers), job.verdict) == (True, int(step == "switching"), None)


def ending(code, **keys):
    return Outcome(State.FAILED if code else State.SUCCEEDED, code, "so it went.", **keys)


@pytest.mark.parametrize(
    ("state", "outcome", "shown"),
    [
        ("queued", None, "skipped, queued, waiting"),
        ("running", None, "skipped, unknown, unknown"),
        ("succeeded", ending(0), "skipped, succeeded, succeeded"),
        ("failed", ending(3, stage="b"), "skipped, failed, not run"),
        ("failed", ending(3, stage="c", last_succeeded="b"), "skipped, succeeded, failed"),
        ("failed", ending(2, stage="c"), "skipped, not run, failed"),
        ("failed", command_ended("the cloud", 1), "skipped, unknown, unknown"),
    ],
)
def test_the_stages_of_a_cloud_job(state, outcome, shown):
    record = {"id": "7", "stages": [{"name": name, "allocation": None if name == "a" else 0} for name in "abc"]}
    status = with_stages(JobStatus(JobState(state), outcome=outcome, facts=Facts(0, has_files=False, record=record)))
    assert ", ".join(stage.state for stage in status.stages) == shown


@pytest.mark.parametrize(
    ("workers", "seconds", "shown"), [("1 rank", 2, "2 s"), ("1 rank", 0, "0 s"), ("", 2, "2 s"), ("", 0, "")]
)
def test_a_stage_that_has_run_shows_its_time_however_short(workers, seconds, shown):
    assert time_of_stage(StageStatus("a", "failed", workers=workers, cost=BriefBill(seconds))) == shown
