"""Variables in the paths of settings."""

import json
import subprocess

import environments
import pytest
from harness import ROOT
from hypothesis import example, given, settings
from hypothesis import strategies as st

from curator_cluster.settings import PATHS, paths, resolve

ENVIRON = {"A": "/a b", "A_B": "$A", "EMPTY": ""}
WHERE = "print(*sorted(Client().run(lambda dask_worker: dask_worker.local_directory).values()), flush=True)"


@pytest.mark.parametrize(
    ("typed", "expanded"),
    [
        ("$A/x", "/a b/x"),
        ("${A}_B/$A_B", "/a b_B/$A"),
        ("$$A/5$/$1/$(id)/`id`", "$A/5$/$1/$(id)/`id`"),
        ("$B/x", r"\$B is not set"),
        ("$EMPTY/x", r"\$EMPTY is not set"),
        ("${A:-/tmp}", "write a variable as"),
        ("${A", "write a variable as"),
    ],
)
def test_the_rule(typed, expanded):
    if expanded.startswith(("\\", "write")):
        with pytest.raises(ValueError, match=expanded):
            paths.expand(typed, ENVIRON)
    else:
        assert paths.expand(typed, ENVIRON) == expanded


typed_paths = st.lists(st.sampled_from([*"$${}/ *&\\(", "A", "B", "_B", "EMPTY", "$A", "${A}"]), max_size=7).map(
    "".join
)


def attempt(typed):
    try:
        return paths.expand(typed, ENVIRON)
    except ValueError:
        return None


@given(typed_paths)
def test_a_literal_path_stays_and_filling_in_early_changes_nothing(typed):
    assert paths.expand(paths.literal(typed), {}) == typed
    assert attempt(paths.fill_in(typed, {"A": ENVIRON["A"], "A_B": ENVIRON["A_B"]})) == attempt(typed)


@settings(max_examples=150)
@given(typed_paths)
@example("${A")
@example("${{A}")
def test_the_batch_script_reads_a_path_as_the_nodes_do(typed):
    script = '. "$0"; expand "$1"'
    words = ["bash", "-c", script, ROOT / "curator_cluster/platforms/slurm/step.sh", typed]
    done = subprocess.run(words, env={**ENVIRON, "PATH": "/usr/bin:/bin"}, capture_output=True, text=True)
    assert (None if done.returncode else done.stdout) == attempt(typed)


@pytest.mark.parametrize("name", [*PATHS, "preload"])
def test_every_path_is_expanded_or_refused(name):
    flags = {name: "$A/$OWN.py", "env": '{"OWN": "own"}'}
    assert getattr(resolve(flags, {}).expanded(ENVIRON), name) in ("/a b/own.py", ("/a b/own.py",))
    lacking = resolve(flags, {}).expanded({})
    assert "$A is not set" in lacking.errors[0]
    assert "$" not in str(getattr(lacking, name))


def test_a_stages_paths_are_expanded_with_its_own_variables():
    stage = resolve({}, {}).expanded(ENVIRON).changed({"script_path": "$A/$OWN.py", "env": '{"OWN": "own"}'})
    assert stage.script_path == "/a b/own.py"


def literal_folders(sandbox):
    return [path for path in sandbox.dir.rglob("*") if "$" in path.name]


def test_each_node_expands_the_paths_in_the_jobs_own_environment(slurm):
    cluster = {
        "workers": 1,
        "scratch_dir": "$LOCAL/$USER/${SLURM_JOB_ID}_$SLURMD_NODENAME",
        "log_dir": "$SHARED/$SLURM_JOB_ID",
        "base_job_dir": "$SHARED/jobs",
    }
    file = slurm.job_file(
        num_nodes=2,
        activate="export LOCAL=/scratch",
        envs={"SHARED": str(slurm.dir / "shared")},
        run=f"python {slurm.script(WHERE)} && ls -d $LOGDIR/.broker-*",
        cluster=cluster,
        slurm={"nodelist": "n1,n2"},
    )
    job = slurm.cli("submit", file, "--wait", "--json")
    status = job.json()
    number = status["job_id"]
    for node in ("n1", "n2"):
        job.says(f"/scratch/hpcuser/{number}_{node}/curator-")
    assert (status["state"], status["job_dir"].rpartition("/")[0]) == ("succeeded", str(slurm.dir / "shared/jobs"))
    assert json.loads((slurm.dir / f"shared/{number}/done.txt").read_text())["state"] == "succeeded"
    job.says(f"/shared/{number}/.broker-{number}-")  # the batch script has found the same folder
    assert literal_folders(slurm) == []


@pytest.mark.parametrize(
    ("cluster", "words"),
    [
        ({"scratch_dir": "$LOCAL/x"}, "='$LOCAL/x' is not valid on n"),
        ({"log_dir": "$LOCAL/x"}, "$LOCAL/x is not valid in the batch script"),
        ({"job_dir": "$LOCAL/x"}, "The job's directory is made here"),
    ],
)
def test_a_variable_that_is_not_set_fails_the_job(slurm, cluster, words):
    job = slurm.cli("submit", slurm.job_file(run="touch ran", cluster=cluster, slurm={}), "--wait")
    assert job.says(words).says("$LOCAL is not set").code
    assert not (slurm.dir / "ran").exists()
    assert literal_folders(slurm) == []


def test_the_job_scripts_expand_them_too(slurm):
    slurm.copy("scripts")
    environ = {"LOGDIR": "$SLURM_SUBMIT_DIR/logs-$SLURM_JOB_ID", "DASK_TEMPORARY_DIRECTORY": "/scratch/$SLURM_JOB_ID"}
    environ["SCRIPT_COMMAND"] = f"python {slurm.script(WHERE)} && ls -a $LOGDIR"
    code, number, output = slurm.sbatch("-N1", "scripts/start-slurm.sh", env=environ)
    assert code == 0
    assert f"\n/scratch/{number}/curator-" in output
    assert (f"\n.broker-{number}-" in output, (slurm.dir / f"logs-{number}/done.txt").exists()) == (True, True)
    assert literal_folders(slurm) == []


@pytest.mark.parametrize("way", ["local", "slurm", "ssh", "script"])
def test_a_folder_with_a_dollar_sign_in_its_name_is_still_a_folder(slurm, way):
    folder = slurm.dir / "a$HOME$$b"
    slurm.write(f"{folder.name}/here", "")
    slurm.copy("scripts")
    folder.chmod(0o777)
    content = {"run": "ls here", "workdir": ".", "activate": "ls here", **({way: {}} if way == "slurm" else {})}
    if way == "ssh":
        python = str(environments.build("dependencies") / "python")
        content["ssh"] = {"hosts": ["n1"], "python": python, "directory": "/scratch/$USER$$"}
    line = f"curator-cluster submit {slurm.job_file(**content)} --wait"
    if way == "script":
        line = "sbatch --wait -N1 ../scripts/start-slurm.sh ls here"
    slurm.start("sh", "-c", f'cd "$0" && {line}', folder).exits(0)
    assert len(list(folder.glob("curator-jobs/*/logs/done.txt"))) == 1
    assert literal_folders(slurm) == [folder]
