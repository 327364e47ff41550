"""The user's own surroundings: their directories, their Dask and Jupyter configuration, their site's network."""

import pytest

from support import environments
from support.gpu import rig
from support.harness import HOLDING
from support.security import listening_on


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
