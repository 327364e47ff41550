"""The user's own surroundings: their directories, their Dask and Jupyter configuration, their site's network."""

import json
import re
import socket

import environments
import pytest
from harness import HOLDING, until
from test_gpu import rig
from test_security import listening_on

from curator_cluster.engines.dask import variables
from curator_cluster.machine import network
from curator_cluster.node.scratch import GIB, Disk
from curator_cluster.plan import environment
from curator_cluster.platforms import detect
from curator_cluster.protocol import credentials
from curator_cluster.settings import resolve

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


def test_workers_on_every_node_follow_one_script_after_another(slurm):
    slurm.use(environments.build("oldest"))
    script = slurm.script("print(*sorted({os.path.basename(path) for path in Client().run(os.getcwd).values()}))")
    slurm.write("a/x", "")
    command = f"(cd a && python {script}) && python {script}"
    job = slurm.start("srun", "-N2", "curator-cluster", "run", "--command", command).exits(0)
    assert job.stdout.split() == ["a", slurm.dir.name]


@pytest.mark.parametrize(
    ("most_nodes", "own", "expected"), [(1, None, "120s"), (2500, None, "625s"), (2500, "9s", "9s")]
)
def test_workers_wait_longer_for_a_connection_in_a_job_that_may_grow_large(slurm, most_nodes, own, expected):
    script = "import dask; print(*set(Client().run(dask.config.get, 'distributed.comm.timeouts.connect').values()))"
    flags, environ = ["--workers", 2, "--max-nodes", most_nodes], {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": own}
    job = slurm.run(script, *flags, launcher=["srun", "-N1"], env=environ).exits(0)
    assert job.stdout == expected + "\n"
    assert ("more than one scheduler serves well" in job.stderr) == (most_nodes > 1)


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


@pytest.mark.parametrize(
    ("free", "total", "warned"), [(0.5, 1, True), (9, 200, True), (30, 9000, False), (2, 8, False)]
)
def test_nearly_full_scratch_gets_a_warning(tmp_path, free, total, warned):
    assert ("nearly full" in str(Disk(free * GIB, total * GIB, False).warnings(tmp_path, "n1"))) == warned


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


@pytest.mark.extras
def test_the_dashboard_link_opens_or_says_how(slurm, testbed):
    script = "print('link', Client().dashboard_link, flush=True); hold()"
    job = slurm.run(script, "--dashboard", launcher=["srun"]).says("link ")
    link = re.search(r"link (http://localhost:(\d+)/status)", job.stdout)
    for output in (job.stderr, slurm.cli("status").exits(0).stdout):
        assert f"ssh -N -L {link[2]}:127.0.0.1:{link[2]} -J hpcuser@login hpcuser@n1" in output
    assert "Dask" in testbed("on", "n1", "runuser", "-u", "hpcuser", "--", "curl", "-fs", "--noproxy", "*", link[1])
    slurm.release()
    job.exits(0)
    slurm.run(script).exits(0).says("start the job with --dashboard")


def test_the_users_own_dashboard_link_stays():
    own = {variables.DASHBOARD_LINK: "/hub/proxy/{port}/status"}
    assert variables.for_dashboard(8787, own) == own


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


def test_caches_move_only_from_a_home_that_cannot_be_written(tmp_path):
    assert environment.for_caches({"HOME": str(tmp_path)}, tmp_path) == {}
    moved = environment.for_caches({"HOME": "/no/home", "NUMBA_CACHE_DIR": "/mine"}, tmp_path)
    assert moved["CUPY_CACHE_DIR"].startswith(str(tmp_path))
    assert "NUMBA_CACHE_DIR" not in moved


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


KNOWN = {"lo": ["127.0.0.1"], "eth0": ["10.0.0.5"], "ibp2": ["10.9.0.5", "10.8.0.5", "fd00::5"], "ibp1": ["10.7.0.5"]}


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("ETH0", "10.0.0.5"),
        ("ib0, eth0", "10.0.0.5"),
        ("'ib*' eth0\r", "10.7.0.5"),
        ("mlx*,ibp[2-3]", "10.9.0.5"),
        ("10.8.0.0/16", "10.8.0.5"),
        ("192.168.0.0/24,10.0.0.77/24", "10.0.0.5"),
        ("fd00::/8", "fd00::5"),
        ("ib0,hsn*", None),
    ],
)
def test_an_interface_is_chosen_by_name_pattern_or_subnet(typed, address):
    assert network.first_match(resolve({}, {"INTERFACE": typed}).interface, KNOWN) == address


@pytest.mark.parametrize(
    ("flags", "words"),
    [({"interface": "10.0.0/33"}, "not a subnet"), ({"ports": "9000"}, "such as"), ({"ports": "9-1"}, "low to high")],
)
def test_a_bad_subnet_or_range_is_refused(flags, words):
    assert words in resolve(flags, {}).errors[0]


def test_a_range_that_is_too_small_says_how_many_ports_it_takes(box):
    box.run("", "--ports", "20000-20004", "--workers", 2).exits(2).says("has 5 ports, but").says("needs 6")


@pytest.mark.parametrize("way", ["slurm", "gpu", "ssh"])
def test_mixed_nodes_behind_a_firewall(slurm, testbed, way):
    testbed.damaged = True
    testbed("on", "n2", "sh", "-c", "ip link set ib0 down; ip link set ib0 name ibp9; ip link set ibp9 up")
    cluster = {"interface": ["hsn0", "ib*"], "ports": "21000-21005", "workers": 2}
    section = {"slurm": {}}
    if way == "gpu":
        rig(slurm)
    elif way == "ssh":
        python = str(environments.build("bare") / "python")
        section = {"ssh": {"hosts": ["n1", "n2"], "python": python, "directory": str(slurm.dir / "hosts")}}
    script = slurm.script(HOLDING.replace("hold()", f"hold('{slurm.dir}/release')"))
    file = slurm.job_file(num_nodes=2, run=f"python {script}", cluster=cluster, **section)
    job = slurm.cli("submit", file, "--wait").says("holding")
    first, second = (listening_on(testbed, node) for node in ("n1", "n2"))
    assert sorted(port for _, port in first) == list(range(21000, 21006))
    assert [(host, 21000 <= port <= 21005) for host, port in second] == [("10.78.0.2", True)] * 4
    slurm.release()
    job.exits(0)


def test_rank_0s_port_on_skypilot_lies_in_the_range():
    placement = detect.locate({"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "a\nb"})
    assert detect.refine(placement, resolve({"ports": "30000-30099"}, {}), {}).leader == ("a", 30000)
