"""A node's scratch, caches, interface and ports."""

import psutil
import pytest

from curator_cluster.engines.dask import variables
from curator_cluster.machine import network, resources
from curator_cluster.machine.placement import Placement
from curator_cluster.node.scratch import GIB, Disk
from curator_cluster.plan import environment
from curator_cluster.platforms import detect
from curator_cluster.settings import resolve
from curator_cluster.settings.values import Ports


@pytest.mark.parametrize(
    ("free", "total", "warned"), [(0.5, 1, True), (9, 200, True), (30, 9000, False), (2, 8, False)]
)
def test_nearly_full_scratch_gets_a_warning(tmp_path, free, total, warned):
    assert ("nearly full" in str(Disk(free * GIB, total * GIB, False).warnings(tmp_path, "n1"))) == warned


def test_the_users_own_dashboard_link_stays():
    own = {variables.DASHBOARD_LINK: "/hub/proxy/{port}/status"}
    assert variables.for_dashboard(8787, own) == own


def test_caches_move_only_from_a_home_that_cannot_be_written(tmp_path):
    assert environment.for_caches({"HOME": str(tmp_path)}, tmp_path) == {}
    moved = environment.for_caches({"HOME": "/no/home", "NUMBA_CACHE_DIR": "/mine"}, tmp_path)
    assert moved["CUPY_CACHE_DIR"].startswith(str(tmp_path))
    assert "NUMBA_CACHE_DIR" not in moved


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


def test_rank_0s_port_on_skypilot_lies_in_the_range():
    placement = detect.locate({"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "a\nb"})
    assert detect.refine(placement, resolve({"ports": "30000-30099"}, {}), {}).leader == ("a", 30000)


def test_a_job_that_is_submitted_from_inside_another_keeps_the_way_to_slurm():
    kept = {"SLURM_CONF": "/c", "SLURM_CONF_SERVER": "ctl:6817", "SLURM_JWT": "token"}
    assert environment.outside_any_job({"SLURM_JOB_ID": "7", **kept}) == kept


def test_the_memory_of_gpus_that_are_numa_nodes_is_not_the_hosts(tmp_path):
    for number, (cpus, kilobytes) in enumerate([("0-71", 4096), ("", 1024), ("", 0)]):
        (node := tmp_path / f"sys/devices/system/node/node{number}").mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
        (node / "meminfo").write_text(f"Node {number} MemTotal:  {kilobytes} kB\nNode {number} MemFree:  9 kB\n")
    granted = resources.granted(Placement("local", "j", "a"), tmp_path)
    assert granted.memory == psutil.virtual_memory().total - 2**20


def test_jobs_that_share_a_range_get_different_ports():
    assert len(network.claim_share(Ports(23100, 23199), 10, 12)) == 12
    shares = [network.claim_share(Ports(23000, 23059), needed, 100) for needed in (20, 10, 30, 1)]
    assert len(shares[0]) == 40 and len(shares[1]) >= 10 and shares[3] == []
    assert sorted(port for share in shares for port in share) == list(range(23000, 23060))
