"""Variables in the paths of settings are expanded on the nodes of real jobs."""

import json

import pytest

from support import environments

WHERE = "print(*sorted(Client().run(lambda dask_worker: dask_worker.local_directory).values()), flush=True)"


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
