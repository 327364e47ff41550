"""A job file's `activate` and `python`: the workers and the command share the user's own environment."""

import json

import environments
import pytest

from curator_cluster.settings import shell_text

WHO = """
    import curator_cluster
    def who():
        return [sys.prefix, os.environ.get("MARK")]
    print("who", json.dumps([who(), Client().submit(who).result()]))
"""


def seen(job):
    (line,) = [line for line in job.exits(0).stdout.splitlines() if line.startswith("who ")]
    return json.loads(line[4:])


def activating(sandbox, **more):
    """The environment has Dask, but not this package."""
    home = environments.build("dependencies").parent
    sandbox.write("work/env.sh", f'. {home}/bin/activate\nexport MARK="$MARK and activated"\n')
    sandbox.script(WHO, "work/who.py")
    content = {"workdir": "work", "envs": {"MARK": "it's set"}, "activate": "source env.sh", "run": "python who.py"}
    return sandbox.job_file(**content, cluster={"workers": 1}, **more), [[str(home), "it's set and activated"]] * 2


def test_activate_on_this_machine(box):
    file, expected = activating(box)
    assert seen(box.cli("submit", file, "--wait")) == expected
    box.cli("doctor", file).exits(0).says(f"{expected[0][0]}/bin/python3")
    box.ended("succeeded", 0)


@pytest.mark.parametrize("section", [{"slurm": {}}, {"ssh": {"hosts": ["n1", "n2"]}}], ids=["slurm", "ssh"])
def test_activate_on_nodes(slurm, section):
    if "ssh" in section:
        section = {"ssh": {**section["ssh"], "directory": str(slurm.dir / "hosts")}}
    file, expected = activating(slurm, num_nodes=2, **section)
    assert seen(slurm.cli("submit", file, "--wait")) == expected


def test_an_activate_that_brings_no_python_leaves_the_submitters(slurm):
    home = environments.build("bare").parent
    file = slurm.job_file(activate="export MARK=x", run=f"python {slurm.script(WHO)}", cluster={}, slurm={})
    job = slurm.start(home / "bin/curator-cluster", "submit", file, "--wait", env={"PATH": "/usr/bin:/bin:/usr/sbin"})
    assert seen(job) == [[str(home), "x"]] * 2


@pytest.mark.parametrize(("text", "code"), [("source no-such.sh", 1), ("exit 4", 4), ("set -e; false; true", 1)])
def test_an_activate_that_fails_on_one_node_fails_the_job(slurm, text, code):
    file = slurm.job_file(num_nodes=2, activate=f"if [ $SLURM_NODEID = 1 ]; then {text}; fi", run="touch ran", slurm={})
    slurm.cli("submit", file, "--wait").exits(code)
    assert not (slurm.dir / "ran").exists()
    slurm.ended("failed", code, "activate on n2")


@pytest.mark.parametrize("name", ["python", "another-name"])
def test_the_named_python_runs_the_workers_and_the_command(slurm, name):
    python = environments.build("dependencies") / "python"
    home = str(python.parents[1])
    if name != "python":  # its folder's own `python` is another one
        environments.uv("venv", "--python", environments.SYSTEM_PYTHON, home := slurm.dir / "own")
        (site,) = python.parents[1].glob("lib/*/site-packages")
        (next(home.glob("lib/*/site-packages")) / "dask.pth").write_text(str(site))
        (python := home / "bin" / name).symlink_to(environments.SYSTEM_PYTHON)
        (home / "bin/python").unlink()
        slurm.write("own/bin/python", "#!/bin/sh\nexit 99\n").chmod(0o755)
    file = slurm.job_file(run=f"python {slurm.script(WHO)}", cluster={"workers": 1}, slurm={"python": str(python)})
    assert seen(slurm.cli("submit", file, "--wait")) == [[str(home), None]] * 2


def test_doctor_runs_the_nodes_python(slurm):
    def doctor(python=None, **more):
        return slurm.cli("doctor", slurm.job_file(run="x", cluster={}, slurm={"python": python}, **more))

    doctor(str(environments.build("oldest") / "python")).exits(0).says("with Dask 2025.2.0")
    doctor(str(environments.build("empty") / "python")).exits(2).says("pip install click cryptography psutil 'dask[")
    doctor("/no/such/python").exits(2).says("there is no Python /no/such/python")
    doctor(activate="source no-such.sh").exits(2).says("no-such.sh: No such file")


def test_a_script_on_another_dask_than_the_workers_gets_a_warning(box):
    job = box.cli("run", "--workers", 1, "--", environments.build("oldest") / "python", box.script("Client()"))
    job.says("and Dask 2025.2.0").says("use one environment for both")


def test_setup_that_activates_is_warned_of_before_and_in_the_job(box):
    box.write("env.sh", "")
    job = box.cli("submit", box.job_file(setup="source env.sh", run="true"), "--wait").exits(0)
    for stream in (job.stderr, job.stdout):
        assert "`source env.sh` in setup lasts only until setup ends" in stream


@pytest.mark.parametrize(
    ("setup", "run", "named"),
    [
        ("source env.sh", "python a.py", "source env.sh"),
        ("cd x &&  . venv/bin/activate\r\npip install y", "python a.py", ". venv/bin/activate"),
        ("module load cuda/12", "python a.py", "module load cuda/12"),
        ("conda create -n a\nconda activate a", "python a.py", "conda activate a"),
        ("pip install x\nexport HF_HOME=/data  # models\n", "python a.py", "export HF_HOME"),
        ("export CC=gcc\npip install .", "python a.py", None),
        ("conda activate a\npip install x", "conda activate a; python a.py", None),
        ("pip install . && echo source done\n# source env.sh", "python a.py", None),
    ],
)
def test_setup_that_looks_like_an_activation(setup, run, named):
    assert [warning.split("`")[1] for warning in shell_text.lost_activation(setup, run)] == ([named] if named else [])


@pytest.mark.parametrize(
    ("run", "starts"),
    [
        ("curator-cluster run -- python a.py", True),
        ("cd x && DEVICE=gpu exec venv/bin/curator-cluster run a", True),
        ("echo hi\npython3 -m curator_cluster run a", True),
        ("srun curator-cluster run a", False),
        ("curator-cluster status # not curator-cluster run", False),
    ],
)
def test_a_command_that_starts_a_cluster_of_its_own(run, starts):
    assert shell_text.starts_cluster(run) == starts


def test_a_cluster_on_each_node_is_warned_of_even_if_a_script_hides_it(slurm):
    warning = "starts a private cluster on each node"
    file = slurm.job_file(num_nodes=2, run="curator-cluster run -- true", slurm={})
    assert "add a `cluster:` section" in slurm.cli("submit", file, "--dry-run").exits(0).says(warning).stderr
    slurm.write("hidden.sh", "curator-cluster run --workers 1 -- true")
    job = slurm.cli("submit", slurm.job_file(num_nodes=2, run="sh hidden.sh", slurm={}), "--wait").exits(0)
    assert (job.stderr.count(warning), job.stdout.count(warning)) == (0, 1)
