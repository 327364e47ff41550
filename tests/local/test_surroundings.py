"""The user's own surroundings: their directories, their Dask and Jupyter configuration, their site's network."""

import json
import re
import socket

import pytest

from curator_cluster.engines.dask import variables
from curator_cluster.protocol import credentials
from support import environments
from support.harness import HOLDING, require_programs, until

PROJECT = """
    import helper
    client = Client()
    first = client.submit(helper.read).result()
    client.restart()
    print(json.dumps([first, client.submit(helper.read).result(), client.run_on_scheduler(helper.read)]))
"""


@pytest.mark.parametrize("command", ["python main.py", "python -m main", "PYTHONPATH=lib python main.py"])
def test_workers_follow_a_script_into_its_directory(box, command):
    box.write("proj/data.txt", "found")
    box.write(f"proj/{'lib/' if 'lib' in command else ''}helper.py", "def read(): return open('data.txt').read()")
    box.script(PROJECT, "proj/main.py")
    job = box.cli("run", "--workers", 1, env={"SCRIPT_COMMAND": f"cd proj && {command}"})
    assert job.json() == ["found"] * 3
    assert "preload" not in job.stderr


def dask_config(box, content):
    box.environ["DASK_CONFIG"] = box.write("dask.yaml", json.dumps(content))


@pytest.mark.parametrize("logging", [{"logging": {"distributed.core": "error"}}, {"logging-file-config": "log.ini"}])
def test_the_users_own_client_preload_and_logging_stay(box, logging):
    box.write("mine.py", "def dask_setup(client): print('mine ran')")
    ini = "[loggers]\nkeys=root\n[handlers]\nkeys=\n[formatters]\nkeys=\n[logger_root]\nhandlers=\nlevel=ERROR\n"
    box.write("log.ini", ini)
    dask_config(box, {"distributed": {"client": {"preload": ["mine.py"], "preload-argv": [[]]}, **logging}})
    job = box.run("import logging; Client(); print(logging.getLogger('distributed.core').getEffectiveLevel())")
    assert job.exits(0).stdout == "mine ran\n40\n"


WHERE = "print(*Client().run(lambda dask_worker: dask_worker.local_directory).values(), flush=True)"


@pytest.mark.parametrize(
    ("configured", "flags", "used"),
    [("big disk", [], "big disk"), ("big disk", ["--scratch-dir", "flag"], "flag"), ("file/x", [], "tmp")],
)
def test_dasks_temporary_directory_is_honoured_and_cleaned(box, configured, flags, used):
    box.write("file", "")
    dask_config(box, {"temporary-directory": str(box.dir / configured)})
    job = box.run(WHERE, "--workers", 1, *flags).exits(0)
    assert job.stdout.startswith(f"{box.dir / used}/curator-")
    assert f"{box.dir / used}/curator-" in job.stderr
    assert ("cannot be written" in job.stderr) == (used == "tmp")
    assert list((box.dir / used).iterdir()) == []


def test_the_guard_cleans_dasks_temporary_directory_too(box):
    job = box.run(HOLDING, "--workers", 1, env={"DASK_TEMPORARY_DIRECTORY": "big"}).says("holding")
    assert len(list((box.dir / "big").iterdir())) == 1
    box.guard_and_node()[1].kill()
    job.exits(125)
    assert list((box.dir / "big").iterdir()) == []


def test_scratch_prefers_a_disk_and_warns_of_memory(box, tmpfs):
    in_memory = tmpfs("ram", "4g")
    assert box.run(WHERE, "--workers", 1, env={"SLURM_TMPDIR": in_memory}).exits(0).stdout.startswith(str(box.tmp))
    box.run("", "--workers", 1, "--scratch-dir", in_memory).exits(0).says("is in memory, so spilling frees none")
    box.cli("doctor", env={"DASK_TEMPORARY_DIRECTORY": in_memory}).exits(0).says("is in memory")


def test_tls_keys_in_the_users_dask_configuration_do_not_stop_the_job(box):
    theirs = str(box.write("theirs.pem", credentials.derive(credentials.new_secret(), "x")))
    roles = {role: {"cert": theirs, "key": theirs} for role in ("scheduler", "worker", "client")}
    tls = {"ca-file": theirs, "ciphers": "ECDHE-RSA-AES128-GCM-SHA256", "max-version": 1.2, **roles}
    dask_config(box, {"distributed": {"comm": {"tls": tls}}})
    job = box.run(HOLDING, "--workers", 1).says("holding")
    outside = "import curator_cluster; print(curator_cluster.connect().submit(abs, -2).result())"
    assert box.start("python", "-c", outside).exits(0).stdout == "2\n"
    box.release()
    job.exits(0)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.extras
def test_jupyters_own_base_url_and_certificate_are_followed(box, secure):
    require_programs("curl")
    config = "c.ServerApp.base_url = '/user/me'\n"
    if secure:
        config += f"c.ServerApp.certfile = '{box.write('cert.pem', credentials.derive('x', 'y'))}'\n"
    box.write("config/jupyter_config.py", config)
    job = box.cli("run", "--workers", 1, env={"JUPYTER_CONFIG_DIR": box.dir / "config"}).says("to end the job")
    book = box.cli("status", "--json").json()["notebook"]
    root = f"{'https' if secure else 'http'}://localhost:{book['port']}/user/me/"
    assert f"JupyterLab: {root}lab" in job.stderr
    (dashboard,) = re.findall(rf"dashboard: ({root}proxy/\d+/status)", job.stderr)
    curl = ["curl", "-fsk", "--noproxy", "*", "-H", f"Authorization: token {book['token']}"]
    box.start(*curl, dashboard).exits(0).says("Dask")
    box.start(*curl, "-X", "POST", f"{root}api/kernels").exits(0)
    (kernel,) = until(lambda: box.processes("ipykernel"), "the kernel")
    assert kernel.environ()[variables.DASHBOARD_LINK] == "/user/me/proxy/{port}/status"
    box.cli("stop").exits(0)
    job.exits(0)


@pytest.mark.extras
def test_a_job_with_a_base_url_still_ends_when_idle(box):
    box.write("config/jupyter_config.py", "c.ServerApp.base_url = '/x/'")
    box.cli("run", "--workers", 1, "--idle-timeout", 2, env={"JUPYTER_CONFIG_DIR": box.dir / "config"}).exits(0)


def test_native_thread_pools_are_capped_unless_the_user_has_set_them(box):
    box.use(environments.build("rapids-25.4"))  # it has Numba
    script = """
        def threads():
            import numba
            return [numba.config.NUMBA_NUM_THREADS, os.environ["RAYON_NUM_THREADS"], os.environ["POLARS_MAX_THREADS"]]
        print(json.dumps(Client().submit(threads).result()))
    """
    assert box.run(script, "--workers", 1, env={"POLARS_MAX_THREADS": 3}).json() == [1, "1", "3"]
    show = "echo $NUMBA_NUM_THREADS"
    ranks = box.cli("run", "--mode", "per-gpu", "--gpus", 2, "--command", show, env={"OMP_NUM_THREADS": 5})
    assert ranks.exits(0).stdout.count("5\n") == 2


def test_a_live_jobs_scheduler_file_is_left_alone(box):
    flags = ["--workers", 1, "--scheduler-file", "shared.json"]
    first = box.run(HOLDING, *flags).says("holding")
    before = (box.dir / "shared.json").read_text()
    own = "print(Client(scheduler_file=os.environ['SCHEDULER_FILE']).submit(abs, -1).result())"
    assert box.run(own, *flags).exits(0).says("another live job uses").stdout == "1\n"
    assert (box.dir / "shared.json").read_text() == before
    box.release()
    first.exits(0)
    assert not (box.dir / "shared.json").exists()


def test_a_stock_schedulers_file_is_left_alone_while_it_listens(box):
    with socket.create_server(("127.0.0.1", 0)) as stock:
        file = box.write("shared.json", json.dumps({"address": f"tcp://127.0.0.1:{stock.getsockname()[1]}"}))
        box.run("", "--workers", 1, "--scheduler-file", file).exits(0).says("another live job uses")
        assert "tcp://" in file.read_text()
    box.run("", "--workers", 1, "--scheduler-file", file).exits(0)
    assert not file.exists()


def test_a_range_that_is_too_small_says_how_many_ports_it_takes(box):
    box.run("", "--ports", "20000-20004", "--workers", 2).exits(2).says("has 5 ports, but").says("needs 6")
