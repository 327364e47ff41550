"""The Python API, and the keys that come from a mapping or from --set."""

import datetime
import inspect
import json
import os
import pickle
from pathlib import Path

import pytest
import yaml
from harness import HOLDING, ROOT

import curator_cluster as cc
from curator_cluster import jobfile
from curator_cluster.errors import BadInput
from curator_cluster.jobs.submit import submitter


def run(box, body):
    job = box.start("python", box.script(f"        import curator_cluster as cc\n{body}"))
    return job.exits(0)


def test_a_job_is_submitted_joined_read_and_stopped_in_silence(box):
    body = f"""
        import logging, resource, threading, psutil
        def globals_now():
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
            return resource.getrlimit(resource.RLIMIT_NOFILE), dict(os.environ), handlers, logging.root.handlers[:]
        resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        before = globals_now()

        spec = {{"run": "python {box.script(HOLDING)}", "cluster": {{"workers": 1}}, "resources": {{"cpus": 2}}}}
        job = cc.submit(spec)
        assert cc.open_job().directory == cc.open_job(job.id).directory == cc.open_job(job).directory == job.directory
        try:
            job.wait(timeout=0)
        except TimeoutError as error:
            assert isinstance(error, cc.Problem) and job.name in str(error)
        else:
            sys.exit("it did not time out")
        assert globals_now() == before
        with job.connect() as client:
            assert client.submit(abs, -2).result() == 2
        assert (job.status().state, job.status().exit_code) == ("running", None)
        status = job.stop()
        assert (status.state, status.exit_code, status.has_ended) == ("interrupted", 143, True)
        assert repr(job.wait()) == repr(status) and "stop" in status.reason
        assert "==> scheduler.log <==" in job.logs()
        assert job.logs(role="output", lines=1).startswith("curator-cluster: interrupted")
        assert all(child.status() != "zombie" for child in psutil.Process().children())
    """
    assert run(box, body).output == ""
    box.ended("interrupted", 143)


def test_threads_and_a_running_event_loop_may_submit_and_wait(box):
    body = """
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        def code_of(number):
            return cc.submit({"name": "same", "run": f"exit {number}"}).wait().exit_code

        async def as_in_jupyter():
            return code_of(9)

        with ThreadPoolExecutor(6) as pool:
            print(list(pool.map(code_of, range(6))), asyncio.run(as_in_jupyter()))
    """
    assert run(box, body).output == "[0, 1, 2, 3, 4, 5] 9\n"


def test_output_and_messages_come_when_asked_for(box):
    body = """
        import contextlib, io, logging
        logging.basicConfig(level="INFO", format="%(levelname)s %(message)s")
        job = cc.submit({"run": "printf 'caf\\\\303\\\\251\\\\n'", "resources": {"cpus": 2}})
        with contextlib.redirect_stdout(io.StringIO()) as cell:  # a notebook's has no descriptor either
            assert job.wait(follow=True).exit_code == 0
        assert "café\\n" in cell.getvalue()
    """
    assert run(box, body).output == "WARNING job: this machine cannot honour resources.cpus, so it is ignored.\n"


def test_a_job_stays_itself_when_its_directory_is_used_again(box):
    body = """
        jobs, settings = [], {"job_dir": "j", "mode": "per-node"}
        for code in (3, 4):
            jobs.append(cc.submit({"run": f"echo run {code}; exit {code}", "cluster": settings}))
            jobs[-1].wait()
        print([(job.status().exit_code, job.logs(role="rank").strip()) for job in jobs])
    """
    assert run(box, body).stdout == "[(3, 'run 3'), (4, 'run 4')]\n"


def test_a_refusal_raises_what_the_command_line_says(slurm):
    content = {"run": "true", "slurm": {"partition": "nowhere"}, "cluster": {"job_dir": "j"}}
    said = slurm.cli("submit", slurm.job_file(**content)).exits(2).stderr.splitlines()[1:]
    raised = slurm.start("python", "-c", f"import curator_cluster as cc; cc.submit({content})").exits(1).stderr
    assert "invalid partition" in said[0]
    assert all(line.removeprefix("curator-cluster: ") in raised for line in said)


def test_a_job_on_ssh_hosts_is_followed_from_two_threads_and_leaves_no_connection(slurm):
    body = """
        import psutil
        from concurrent.futures import ThreadPoolExecutor
        ssh = {"hosts": ["n1", "n2"], "python": sys.executable, "directory": "/scratch/api"}
        job = cc.submit({"run": "seq 20000; exit 7", "ssh": ssh})
        with ThreadPoolExecutor(3) as pool:
            print(list(pool.map(lambda _: job.wait().exit_code, range(3))), psutil.Process().children())
    """
    assert run(slurm, body).output == "[7, 7, 7] []\n"


def test_the_package_loads_its_api_only_when_used_and_all_of_it_is_documented(box):
    script = "import sys, curator_cluster; print(*[name for name in sys.modules if name.startswith('curator_cluster')])"
    assert box.start("python", "-c", script).exits(0).stdout == "curator_cluster\n"
    page = (ROOT / "docs/python.md").read_text()
    members = {name: member for name, member in vars(cc.Job).items() if not name.startswith("_")}
    for name, member in {**members, "submit": cc.submit, "open_job": cc.open_job}.items():
        assert member.__doc__
        assert "return" in inspect.get_annotations(getattr(member, "fget", member))
        assert f".{name}" in page
    assert not hasattr(cc, "no_such_name")


def test_a_problem_crosses_a_process_pool():
    again = pickle.loads(pickle.dumps(BadInput("refused.", "why")))
    assert (str(again), again.exit_code, again.outcome.reason) == ("refused.\nwhy", 2, "refused.")


def script_of(spec):
    job = submitter.JobDirectory(Path("/jobs/j"))
    return submitter.plan(spec, ["slurm"], job=job).requests["slurm"].text


def test_a_mapping_means_what_the_same_file_means(tmp_path):
    content = {
        "Name": "no",
        "num-nodes": 2,
        "workdir": tmp_path,
        "envs": {"N": 3, "RATE": 0.5, "FLAG": True, "TEXT": "a: b #c\n$(d)"},
        "run": "true",
        "cluster": {"workers": 4, "fork": False, "ports": (20000, 21000), "idle_timeout": None},
        "slurm": {"time": datetime.timedelta(hours=2), "options": {"hold": True}},
    }
    typed = json.dumps(content, default=lambda value: "2h" if isinstance(value, datetime.timedelta) else str(value))
    assert script_of(jobfile.laid_over(content, {}, {})) == script_of(jobfile.parse(typed, Path("job"), {}, {}))


CIRCLE = []
CIRCLE.append(CIRCLE)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"rnu": "x"}, "job: unknown key rnu: did you mean run?"),
        ({"slurm": {"tmie": 1}}, "unknown key slurm.tmie: did you mean time?"),
        ({"slurm": {"time": "soon"}}, "slurm.time: 'soon' is not valid"),
        ({"slurm": "gpu"}, "slurm must be a mapping"),
        ({"cluster": {"workers": -2}}, "cluster.workers: '-2' is not valid"),
        ({"num_nodes": 1.5}, "num_nodes: '1.5' is not valid"),
        ({"run": ["python", "a.py"]}, "run takes one value"),
        ({"run": print}, "run cannot be a builtin_function_or_method"),
        ({"envs": {"A": b"x"}}, "envs.A cannot be a bytes"),
        ({"envs": {"A B": "x"}}, "envs.A B: 'A B' cannot be a variable's name"),
        ({"envs": {"A": "\0"}}, "envs.A holds a character"),
        ({"num_nodes": 1, "NUM-NODES": 2}, "NUM-NODES is given twice, first as num_nodes"),
        ({"slurm": {"mounts": CIRCLE}}, "slurm.mounts: this is nested deeper"),
        ({"run": None}, "job has no `run`"),
    ],
)
def test_a_mappings_errors_name_the_key(content, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_CONF", os.devnull)  # should a mistake get through, sbatch looks for no controller
    with pytest.raises(cc.Problem) as raised:
        cc.submit({"run": "x", **content}, on="slurm")
    assert words in str(raised.value)
    assert "line" not in str(raised.value)


FILE = """\
name: en
Resources: {cpus: 4}
envs: {LANG_ID: en, lang_id: lower}
run: "true"
slurm: {Time: 10, options: [--hold, --nice=1]}
"""


def changed(tmp_path, *sets):
    (tmp_path / "job.yaml").write_text(FILE)
    return jobfile.read(tmp_path / "job.yaml", {}, sets=sets)


@pytest.mark.parametrize(
    ("entry", "there", "gone"),
    [
        ("name=de", "--job-name=de\n", "--job-name=en"),
        ("name=null", "--job-name=null\n", None),
        ("slurm.time=2h", "--time=120\n", "--time=10"),
        ("SLURM.TIME=4:00:00", "--time=4:00:00\n", None),
        ("slurm.time=", "--hold", "--time"),
        ("num-nodes=3", "--nodes=3\n", None),
        ("resources.accelerators=A100:8", "--gres=gpu:8\n", None),
        ("resources.cpus=8", "--cpus-per-task=8\n", None),
        ("slurm.partition=[a, b]", "--partition=a,b\n", None),
        ("slurm.nodelist=n[1-3]", '--nodelist="n[1-3]"\n', None),
        ("slurm.constraint=[a|b]", '--constraint="[a|b]"\n', None),
        ("slurm.options={mail-type: END}", "--mail-type=END\n", "--hold"),
        ("slurm.options.1=--nice=5", "--hold\n#SBATCH --nice=5\n", None),
        ("cluster.workers=2", "CURATOR_CLUSTER_WORKERS=2\n", None),
        ("envs.LANG_ID=de", '"LANG_ID": "de",\n  "lang_id": "lower"', None),
        ("envs.NEW=[1, 2] # a=b", '"NEW": "[1, 2] # a=b"', None),
        ("envs.NEW=", '"NEW": ""', None),
        ("run=[ -f x ]", "COMMAND='[ -f x ]'", None),
        ("run={ a: b; }", "COMMAND='{ a: b; }'", None),
    ],
)
def test_set_takes_any_key(tmp_path, entry, there, gone):
    script = script_of(changed(tmp_path, entry))
    assert there in script
    assert not gone or gone not in script.partition("\n\n")[0]


def test_set_gives_other_programs_the_types_that_a_file_would(tmp_path):
    sets = [
        "resources.use_spot=true",
        "resources.disk_size=100",
        "resources.labels.a.b/c=1",
        f"file_mounts./d/a.txt={tmp_path}",
    ]
    task = yaml.safe_load(submitter.plan(changed(tmp_path, *sets), ["skypilot"]).requests["skypilot"].text)
    assert task["resources"] == {"cpus": 4, "use_spot": True, "disk_size": 100, "labels": {"a.b/c": "1"}}
    assert task["file_mounts"]["/d/a.txt"] == str(tmp_path)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("name", "--set 'name' is not valid: use KEY=VALUE"),
        ("slurm..time=1", "use KEY=VALUE"),
        ("slurm.tmie=1", "--set: unknown key slurm.tmie: did you mean time?"),
        ("slrum.time=1", "--set: unknown key slrum: did you mean slurm?"),
        ("slurm.time=soon", "--set: slurm.time: 'soon' is not valid"),
        ("name.first=x", "name holds one value"),
        ("slurm.options.nice=5", "slurm.options is a list in"),
        ("envs.A=\udcff", "envs.A holds a character"),
    ],
)
def test_a_bad_set_names_itself(tmp_path, entry, words):
    with pytest.raises(BadInput) as raised:
        script_of(changed(tmp_path, entry))
    assert words in str(raised.value)
