"""SSH fleets, over the testbed's real sshd. Each host's /scratch is its own."""

import json
import re
import signal
from collections import Counter

import pytest

from support import environments
from support.harness import HOLDING, ROOT, LoginSandbox, kill_at_once, until, until_exists

# Sends to the other rank for three seconds, over the job's network and over the other one.
RATE = """
    import socket
    peer = os.environ["SKYPILOT_NODE_IPS"].split()[1]
    if os.environ["RANK"] == "1":
        server = socket.create_server(("", 5001))
        open(sys.argv[1], "w")
        for _ in range(2):
            connection, total, began = server.accept()[0], 0, time.monotonic()
            while data := connection.recv(2**20):
                total += len(data)
            print("measured", total * 8 / (time.monotonic() - began))
    else:
        hold(sys.argv[1])
        for address in (peer, peer.replace("10.78", "10.77")):
            with socket.create_connection((address, 5001)) as connection:
                connection.sendall(bytes(6_000_000))
"""


@pytest.fixture
def fleet(testbed):
    """As root, who may shape. The hosts' Python has the libraries but not our package."""
    sandbox = LoginSandbox(testbed, environments.build("bare"), "run")
    yield sandbox
    sandbox.close()


def job_file(sandbox, hosts=("n1", "n2"), ssh=(), python="dependencies", envs=(), **content):
    section = {
        "python": str(environments.build(python) / "python"),
        "directory": f"/scratch/{sandbox.dir.name}",
        **dict(ssh),
    }
    section |= {} if "hosts_file" in section else {"hosts": list(hosts)}
    tagged = {name: sandbox.environ[name] for name in ("TEST_TAG", "TMPDIR")}
    return sandbox.write("job.yaml", json.dumps({**content, "envs": {**tagged, **dict(envs)}, "ssh": section}))


def nothing_is_left(testbed):
    until(lambda: not testbed("leftovers"), lambda: testbed("leftovers"))
    for host in ("n1", "n2", "n3"):
        assert "htb" not in testbed("on", host, "tc", "qdisc", "show")


def test_a_dask_job_runs_on_three_hosts_that_share_nothing_and_lack_our_package(slurm, testbed):
    slurm.copy("examples")
    slurm.write("examples/.git/large", "")
    slurm.write("stop words.txt", "copied")
    run = 'python count_unique.py && cat "/scratch/data/a b.txt" && ls -a'
    mounts = {"/scratch/data/a b.txt": "stop words.txt"}
    file = job_file(
        slurm,
        ["n1", "hpcuser@n2:22", "n3"],
        {"jump": "login"},
        workdir="examples",
        run=run,
        cluster={},
        file_mounts=mounts,
    )
    job = slurm.cli("submit", file, "--wait").exits(0)
    assert "\ncopied" in job.stdout.partition("8450 unique documents, from 3 nodes")[2]
    assert ".git" not in job.stdout
    assert all("Registered to" in (slurm.job / f"logs/worker_{rank}-0.log").read_text() for rank in range(3))
    assert not list(slurm.job.rglob("key.pem"))
    slurm.ended("succeeded", 0)
    slurm.cli("report").exits(0)
    nothing_is_left(testbed)


def test_stages_run_on_hosts_that_share_nothing(fleet, testbed):
    count = "python -c 'import distributed as d; print(\"workers:\", len(d.Client().nthreads()))'"
    stages = [
        {"name": "wide", "run": count, "cluster": {"workers": 2}},
        {"name": "ranks", "run": "echo rank $RANK of $WORLD_SIZE"},
        {"name": "thin", "run": f"{count}; exit 4", "cluster": {"workers": 1}},
        {"name": "never", "run": "true"},
    ]
    said = fleet.cli("submit", job_file(fleet, stages=stages), "--wait").exits(4).stdout
    assert (re.findall(r"workers: (\d)", said), "rank 0 of 2" in said) == (["4", "2"], True)
    shown = [stage["state"] for stage in fleet.cli("status", "--json").json()["stages"]]
    assert shown == ["succeeded", "succeeded", "failed", "not run"]
    nothing_is_left(testbed)


def test_a_shuffled_per_gpu_job_on_uneven_hosts_completes_an_all_reduce(fleet):
    fleet.copy("examples")
    fleet.write("examples/train.sh", 'echo "args $* on $(hostname)"; exec python all_reduce.py')
    hosts = [{"host": "n1", "gpus": 1, "address": "10.78.0.1"}, {"host": "n2", "gpus": 3, "address": "10.78.0.2"}]
    run = "bash train.sh $MASTER_ADDR $WORLD_SIZE $RANK $LOCAL_RANK"
    file = job_file(
        fleet, hosts, python="torch", workdir="examples", run=run, cluster={"mode": "per-gpu", "rank_map": 7}
    )
    table = re.findall(r"^(\d) +(n\d) +(\d)", fleet.cli("submit", file, "--dry-run").exits(0).stdout, re.MULTILINE)
    assert table == [("0", "n1", "0"), ("1", "n2", "1"), ("2", "n2", "0"), ("3", "n2", "2")]
    fleet.cli("submit", file, "--wait").exits(0)
    for rank, host, gpu in table:
        log = (fleet.job / f"logs/rank_{rank}.log").read_text()
        assert f"args 10.78.0.1 4 {rank} {gpu} on {host}" in log
        assert "the sum is 6" in log


def test_all_bad_hosts_are_named_together_and_nothing_starts(slurm, testbed):
    hosts = ["n1", {"host": "n2", "port": 2200}, "nobody@n3", {"host": "login", "gpus": 1}]
    job = slurm.cli("submit", job_file(slurm, hosts, run="touch /scratch/ran", cluster={"mode": "per-gpu"})).exits(2)
    assert "3 of 4 hosts cannot run the job: n1, n2, n3" in job.stderr
    for words in ("n1: it has no GPU", "n2: ssh: connect to host n2 port 2200: Connection refused", "n3: "):
        assert words in job.stderr
    slurm.cli("submit", job_file(slurm, python="empty", run="true", cluster={})).exits(2).says(
        "-m pip install 'click' 'cryptography' 'psutil' 'dask[distributed]'"
    )
    slurm.cli("submit", job_file(slurm, ssh={"python": "python9"}, run="true")).exits(2).says("Set ssh.python")
    assert not list(testbed.state.glob("*/scratch/ran"))
    nothing_is_left(testbed)


@pytest.mark.parametrize(
    ("error", "code", "calls"),
    [
        ("kex_exchange_identification: closed", 0, 3),
        ("Connection closed by 10.77.0.3 port 22", 0, 3),  # all that OpenSSH says from 9.6 on
        ("Permission denied", 2, 1),
    ],
)
def test_only_dropped_handshakes_are_retried_and_secrets_stay_off_the_command_line(fleet, error, code, calls):
    wrapper = f"""\
        #!/bin/sh
        printf '%s\\n' "$*" >> calls
        if [ $(wc -l < calls) -le 2 ]; then echo '{error}' >&2; exit 255; fi
        exec /usr/bin/ssh "$@"
    """
    fleet.write("bin/ssh", wrapper).chmod(0o755)
    fleet.use(fleet.dir / "bin")
    fleet.write("config", f"Host alias\n  HostName n3\nInclude {fleet.testbed.state}/ssh_config\n")
    section = {"config": "config", "key": str(fleet.testbed.state / "user_key"), "user": "hpcuser"}
    file = job_file(
        fleet,
        ["alias"],
        section,
        run='test "$TOKEN $(hostname) $USER" = "s3cret n3 hpcuser"',
        secrets={"TOKEN": "s3cret"},
    )
    fleet.cli("submit", file, "--wait").exits(code)
    made = (fleet.dir / "calls").read_text()
    assert (made.count("\n"), "s3cret" in made) == (calls, False)


def test_hosts_behind_tunnels_get_addresses_that_their_peers_reach(fleet, testbed):
    tunnels = "".join(f"Host t{n}\n  HostName 127.0.0.1\n  ProxyJump n{n}\n" for n in (1, 2))
    fleet.write("config", f"{tunnels}Host *\nInclude {testbed.state}/ssh_config\n")
    run = "python3 -c 'import distributed as d; print(sorted(a.split(\":\")[1] for a in d.Client().nthreads()))'"
    content = {"setup": "echo $SKYPILOT_SETUP_NODE_IPS", "run": run, "cluster": {"workers": 1}}
    job = fleet.cli("submit", job_file(fleet, ["t1", "t2"], {"config": "config"}, **content), "--wait").exits(0)
    job.says("[setup t2] 10.77.0.1 10.77.0.2\n").says("['//10.77.0.1', '//10.77.0.2']")


def test_a_host_behind_nat_is_reached_at_the_address_that_we_log_in_to(fleet, testbed):
    """n1's sshd sees 10.79.0.1, which only n1 can reach. Its control port is open at 10.77.0.101 alone."""
    testbed.damaged = True
    testbed("on", "n1", "ip", "address", "add", "10.79.0.1/32", "dev", "lo")
    for rule in (
        "-t nat -A PREROUTING -d 10.77.0.101 -j DNAT --to-destination 10.79.0.1",
        "-A INPUT ! -i lo ! -d 10.79.0.1 -p tcp --dport 25000 -j REJECT",
    ):
        testbed("on", "n1", "iptables", *rule.split())
    for host in ("login", "n2"):
        testbed("on", host, "ip", "route", "add", "10.77.0.101", "via", "10.77.0.1")
    file = job_file(fleet, ["10.77.0.101", "n2"], {"control_port": 25000}, run="echo master $MASTER_ADDR")
    fleet.cli("submit", file, "--wait").exits(0).says("master 10.77.0.101")
    refusal = fleet.cli("submit", file, "--set", "cluster.workers=1").exits(2)
    refusal.says("n2 cannot reach port 25000 of 10.77.0.101 at 10.79.0.1, 10.77.0.1, 10.78.0.1: open that port")
    nothing_is_left(testbed)


def test_without_wait_the_job_outlives_the_launcher_and_is_found_again(fleet, testbed):
    file = job_file(fleet, run=f"python {fleet.script(HOLDING)}", cluster={"workers": 1})
    fleet.cli("submit", file).exits(0)
    assert "ssh " not in testbed("run", "ps", "-eo", "args")
    until(lambda: "holding" in fleet.cli("logs", "--role", "output").exits(0).stdout, "the command")
    seen = fleet.cli("status", "--json").json()
    assert (seen["state"], [node["name"] for node in seen["nodes"]]) == ("running", ["n1", "n2"])
    fleet.cli("exec", "--", "python", fleet.script("sys.exit(Client().submit(abs, -5).result())")).exits(5)
    fleet.cli("stop").exits(0)
    fleet.ended("interrupted", 143, "stop")
    nothing_is_left(testbed)


def test_ctrl_c_detaches(fleet, testbed):
    run = f"echo going; {until_exists(fleet.dir / 'release')}"
    job = fleet.cli("submit", job_file(fleet, run=run), "--wait").says("going")
    fleet.processes("curator-cluster submit")[-1].send_signal(signal.SIGINT)
    job.exits(130).says("To end it")
    fleet.release()
    fleet.cli("logs", "-f").exits(0)
    fleet.ended("succeeded", 0)


@pytest.mark.parametrize("victim", ["launcher", "agents"])
def test_a_kill_leaves_no_process_and_no_shaping(fleet, testbed, victim):
    file = job_file(fleet, ssh={"network": {"rate_gbit": 1}}, run="echo going; sleep 999")
    fleet.cli("submit", file, "--wait").says("[rank 1] going")
    assert "htb cc1:" in testbed("on", "n2", "tc", "qdisc", "show")

    def agents():
        ancestors = {parent for process in fleet.processes("sleep 999") for parent in process.parents()}
        return [process for process in ancestors if "ssh_agent" in " ".join(process.cmdline())]

    until(lambda: len(agents()) == 2, "the command on both hosts")
    kill_at_once(fleet.processes("curator-cluster submit") if victim == "launcher" else agents())
    nothing_is_left(testbed)
    assert fleet.cli("status", "--json").json()["state"] == "interrupted"


def test_a_lost_host_ends_the_job_everywhere(fleet, testbed):
    file = job_file(fleet, run="echo going; sleep 999", cluster={"mode": "per-node", "silence_timeout": 8})
    job = fleet.cli("submit", file, "--wait").says("[rank 1] going")
    testbed("cut", "n2")
    job.exits(125)
    fleet.ended("failed", 125, "n2 (rank 1) fell silent")


def test_a_fault_on_rank_0_reaches_hosts_that_are_on_their_own(fleet, testbed):
    fleet.cli("submit", job_file(fleet, run="true", cluster={"interface": "ib9"})).exits(0)
    nothing_is_left(testbed)
    assert fleet.cli("status", "--json").json()["exit_code"] == 2


def test_only_the_link_between_two_sites_is_shaped(fleet, testbed):
    """The rate itself is measured in benchmarks/fleet.py. Here the kernel's own counters bear witness."""
    hosts = [{"host": f"n{n}", "address": f"10.78.0.{n}", "site": site} for n, site in ((1, "Tokyo"), (2, "ohio"))]
    network = {"links": [{"sites": ["tokyo", "Ohio"], "rate_gbit": 0.05}]}
    run = f"python {fleet.script(RATE)} {fleet.dir}/up"
    run += " && /usr/sbin/tc -s class show dev ib0 && /usr/sbin/tc qdisc show dev eth0"
    fleet.cli("submit", job_file(fleet, hosts, {"network": network}, run=run), "--wait").exits(0)
    shown = (fleet.job / "logs/rank_0.log").read_text()
    assert "rate 50Mbit ceil 50Mbit" in shown
    assert 6_000_000 < int(re.search(r"Sent (\d+) bytes", shown)[1]) < 7_000_000
    assert "htb" not in shown.splitlines()[-1]
    slow = float(re.search(r"measured (\S+)", (fleet.job / "logs/rank_1.log").read_text())[1])
    assert slow < 0.05e9 * 2  # a busy machine can only make it slower
    nothing_is_left(testbed)


def test_shaping_is_refused_before_the_job_where_it_cannot_be_done(fleet, testbed):
    def submit(network, **ssh):
        return fleet.cli("submit", job_file(fleet, ssh={"network": network, **ssh}, run="touch /scratch/ran"), "--wait")

    submit({"rate_gbit": 1}, user="hpcuser").exits(2).says("shaping needs root, or sudo")
    if "netem" not in testbed("run", "sh", "-c", "unshare -n sh -c 'tc qdisc add dev lo root netem; tc qdisc' 2>&1"):
        submit({"delay_ms": 10}).exits(2).says("its kernel has no netem")
    testbed.damaged = True
    testbed(
        "on",
        "n2",
        *[
            "tc",
            "qdisc",
            "add",
            "dev",
            "eth0",
            "root",
            "handle",
            "1:",
            "tbf",
            "rate",
            "1gbit",
            "burst",
            "1mb",
            "latency",
            "1s",
        ],
    )
    submit({"rate_gbit": 1}).exits(2).says("n2: eth0 already has a tbf qdisc from another program")
    assert "tbf" in testbed("on", "n2", "tc", "qdisc", "show")
    assert not list(testbed.state.glob("*/scratch/ran"))


@pytest.mark.parametrize(("name", "sizes"), [("8x8", {8: 8}), ("40-hosts", {1: 32, 4: 8}), ("8-regions", {8: 8})])
def test_the_example_fleets_give_64_ranks(box, name, sizes):
    box.copy("examples")
    shown = box.cli("submit", ROOT / f"examples/jobs/ssh-{name}.yaml", "--dry-run").exits(0).stdout
    rows = re.findall(r"^(\d+) +(\S+) +\d", shown, re.MULTILINE)
    assert [int(rank) for rank, _ in rows] == list(range(64))
    assert Counter(Counter(host for _, host in rows).values()) == sizes
    if name == "8-regions":
        assert len(re.findall(r"^[a-z]+ +[a-z]+ +\d+ +[\d.]+$", shown, re.MULTILINE)) == 28
        assert re.search(r"^oregon +tokyo +96 +0.523$", shown, re.MULTILINE)
