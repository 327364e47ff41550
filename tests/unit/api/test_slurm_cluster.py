"""The arguments of `SLURMCluster`, as the script and the settings that they give. Nothing is started."""

import shlex
import subprocess
import warnings

import dask
import dask_jobqueue
import distributed
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator_cluster import SLURMCluster
from curator_cluster.api.jobqueue import translation
from curator_cluster.api.jobqueue.arguments import Arguments

SIZE = {"cores": 8, "memory": "28GB"}


@pytest.fixture(autouse=True)
def own_folder_and_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dask.config, "paths", [str(tmp_path / "dask")])
    with dask.config.set(jobqueue={}):
        yield


def plan(config_name=None, n_workers=0, **arguments):
    return translation.plan(Arguments(arguments, config_name), n_workers, None, None)


def header(**arguments):
    """Less the two lines that only we write."""
    return [line.removeprefix("#SBATCH ") for line in plan(**arguments).worker_job.header[2:]]


def settings(**arguments):
    return plan(**{**SIZE, **arguments}).submission.spec.own_settings


@given(
    cores=st.integers(1, 256),
    memory=st.builds("{}{}".format, st.decimals(256, 999, places=1), st.sampled_from(["MB", " MiB", "GB", "g", "GiB"])),
    more=st.fixed_dictionaries(
        {},
        optional={
            "queue": st.sampled_from(["gpu", "a,b"]),
            "account": st.just("team-1"),
            "walltime": st.sampled_from(["1-00:00:00", 90, "00:02"]),
            "job_cpu": st.integers(1, 512),
            "job_mem": st.sampled_from(["100G", "0"]),
            "job_name": st.just("mine"),
            "job_directives_skip": st.lists(st.sampled_from(["--mem", "-n 1", "-t ", "SBATCH -J"])),
            "job_extra_directives": st.lists(st.sampled_from(['--qos="low"', "-C haswell", "--exclusive", "-N 1"])),
        },
    ),
)
def test_the_directives_and_the_workers_are_those_of_dask_jobqueue(cores, memory, more):
    arguments = {"cores": cores, "memory": memory, **more}
    with dask.config.set(jobqueue=dask.config.merge(*dask.config.defaults)["jobqueue"]):
        peer = dask_jobqueue.SLURMCluster.job_cls(**arguments)
    ours = plan(**arguments)
    assert ours.worker_job.header[2:] == peer.job_header.splitlines()
    own = ours.submission.spec.own_settings
    assert (own.workers, own.threads) == (peer.worker_processes, peer.worker_process_threads)
    assert own.memory_limit.bytes == peer.worker_memory // peer.worker_processes


@pytest.mark.parametrize(
    ("arguments", "name", "value"),
    [
        ({}, "protocol", "tls"),
        ({}, "device", "cpu"),
        ({"security": True, "protocol": "tls://"}, "protocol", "tls"),
        ({"protocol": "tcp://"}, "protocol", "tcp"),
        ({"death_timeout": "5m"}, "silence_timeout", 300),
        ({"local_directory": "$TMPDIR"}, "scratch_dir", "$TMPDIR"),
        ({"shared_temp_directory": "shared"}, "base_job_dir", "shared/curator-jobs"),
        ({"worker_command": "dask_cuda.cli"}, "device", "gpu"),
        ({"worker_command": "dask_cuda.cli", "worker_extra_args": ["--rmm-async"]}, "rmm_async", True),
        ({"worker_extra_args": ['--resources "A=1 B=2"']}, "resources", {"A": 1, "B": 2}),
        ({"worker_extra_args": ["--preload=a", "--preload", "b", "--no-dashboard"]}, "preload", ("a", "b")),
        ({"worker_extra_args": ["--nthreads", 7], "processes": 2}, "threads", 7),
        ({"worker_extra_args": "--nworkers 3"}, "workers", 3),
        ({"scheduler_options": {"dashboard": False}}, "dashboard", False),
        ({"scheduler_options": {"idle_timeout": "1 hour"}}, "idle_timeout", 3600),
        ({"cluster": {"task_timeout": 5}}, "task_timeout", 5),
    ],
)
def test_an_argument_becomes_a_setting(arguments, name, value):
    assert getattr(settings(**arguments), name) == value


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"memory": None}, "needs the cores and memory"),
        ({"memory": "28"}, "memory='28' is not valid"),
        ({"cores": "many"}, "cores='many' is not valid"),
        ({"processes": 9}, "processes=9 is more than cores=8"),
        ({"n_workers": -1}, "n_workers=-1"),
        ({"waltime": "1"}, "unexpected keyword argument 'waltime': did you mean walltime"),
        ({"config_name": "absent"}, "no section jobqueue.absent"),
        ({"protocol": "ws://"}, "protocol='ws' is not valid"),
        ({"death_timeout": 1}, "death_timeout=1.0 is not valid"),
        ({"nanny": False}, "honour nanny=False"),
        ({"security": False}, "honour security=False"),
        ({"security": distributed.Security()}, "honour security"),
        ({"security": True, "protocol": "tcp"}, "security=True needs TLS"),
        ({"scheduler_cls": dict}, "honour scheduler_cls"),
        ({"job_cls": dict}, "honour job_cls"),
        ({"dashboard_address": ":1"}, "dashboard_address: give it in scheduler_options"),
        ({"name": "a-$B"}, "honour name="),
        ({"shebang": "#!/usr/bin/env zsh"}, "honour shebang"),
        ({"python": "srun -n 1 python"}, "honour python="),
        ({"worker_command": "mine"}, "honour worker_command"),
        ({"worker_extra_args": ["--nanny-port=1:2"]}, "honour --nanny-port in worker_extra_args"),
        ({"worker_extra_args": ["--resources"]}, "worker_extra_args is not valid"),
        ({"worker_extra_args": ["--resources 'A=1"]}, "no closing quotation"),
        ({"worker_extra_args": ["--lifetime soon"]}, "--lifetime='soon' is not valid"),
        ({"worker_extra_args": ["--lifetime 1m --lifetime-stagger 2m"]}, "must be less"),
        ({"job_extra_directives": ["--array=0-9"]}, "honour '--array=0-9'"),
        ({"job_extra_directives": ["-N 12"]}, "honour '-N 12'"),
        ({"job_extra_directives": ["--x\nrm -r ~"]}, "line break"),
        ({"job_extra_directives": 3}, "use a list"),
        ({"queue": "a\nrm -r ~"}, "line break"),
        ({"interface": "absent0"}, "interface='absent0': the scheduler runs on"),
        ({"scheduler_options": {"port": 8786}}, r"honour scheduler_options\['port'\].*ports"),
        ({"scheduler_options": {"contact_address": "x"}}, r"honour scheduler_options\['contact_address'\]"),
        ({"scheduler_options": {"dashboard_address": "0.0.0.0:8787"}}, "only to you"),
        ({"scheduler_options": []}, "use a dict"),
        ({"cluster": {"workers": 2}}, "honour cluster.workers"),
        ({"slurm": {"time": 5}}, "honour slurm.time"),
        ({"silence_logs": "loud"}, "silence_logs='loud'"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name_before_anything_is_written(tmp_path, arguments, words):
    with pytest.raises(ValueError, match=words):
        SLURMCluster(**{**SIZE, **arguments})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("older", "value", "directive"),
    [("project", "team", "-A team"), ("job_extra", ["-C a"], "-C a")],
)
def test_an_older_name_counts_with_a_warning_and_a_call_beats_the_configuration(older, value, directive):
    with dask.config.set({"jobqueue.slurm": {"account": "site", "job-extra-directives": ["-C site"]}}):
        with pytest.warns(FutureWarning, match=f"{older} has been renamed"):
            assert directive in header(**SIZE, **{older: value})
        assert {"-A site", "-C site"} <= {*header(**SIZE)}


CLEAN = "jobqueue:\n  slurm:\n    cores: 4\n    memory: 8GB\n    walltime: '12:00:00'\n    job-mem: 9G\n    queue: a\n"


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("'", ""),
        CLEAN.replace("job-mem", "job_mem").replace("4", '"4"').replace("8GB", "' 8 gb '"),
        CLEAN.replace("cores", "Cores").replace("slurm", "SLURM").replace("jobqueue", "JobQueue"),
    ],
)
@pytest.mark.parametrize("has_peers_defaults", [False, True])
def test_a_file_as_users_type_it_reads_like_a_clean_one(tmp_path, typed, has_peers_defaults):
    (tmp_path / "dask").mkdir()
    (tmp_path / "dask/jobqueue.yaml").write_bytes(typed.encode())
    defaults = {"jobqueue": dask.config.merge(*dask.config.defaults)["jobqueue"]} if has_peers_defaults else {}
    with (
        dask.config.set(dask.config.merge(defaults, dask.config.collect(dask.config.paths, {}))),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error")
        assert header() == ["-J dask-worker", "-p a", "-n 1", "--cpus-per-task=4", "--mem=9G", "-t 12:00:00"]


def test_another_section_is_read_by_its_name_and_a_key_with_no_meaning_is_named():
    section = {"cores": 1, "memory": "1GB", "name": "other", "walltime": None, "ncpus": 3}
    with dask.config.set({"jobqueue.my-site": section}), pytest.warns(UserWarning, match="my-site .*: ncpus"):
        assert header(config_name="my-site") == ["-J other", "-n 1", "--cpus-per-task=1", "--mem=954M"]


def test_the_users_text_stays_text_in_the_script():
    job = plan(**SIZE, job_name='a "b" #$(c)', log_directory="100% d", shared_temp_directory="e $$(f)").worker_job
    assert shlex.split(job.header[2].removeprefix("#SBATCH ").replace("\\#", "#")) == ["-J", 'a "b" #$(c)']
    assert '"100%% d/' in job.header[3]
    before_library = job.script.partition("\nsource ")[0] + '\necho "$CURATOR_CLUSTER_JOIN"'
    assert "/e $(f)/curator-jobs/" in subprocess.check_output(["bash", "-c", before_library], text=True)


@pytest.mark.parametrize(("n_workers", "jobs"), [(0, 0), (1, 1), (4, 1), (5, 2)])
def test_n_workers_is_rounded_up_to_whole_jobs(n_workers, jobs):
    assert plan(**SIZE, processes=4, n_workers=n_workers).nodes == jobs
