"""`cc.stage` in real jobs. The GPUs are those of the fake driver."""

import pytest

from support.harness import kill_at_once, until
from support.stage import START


def test_on_slurm_every_node_changes_and_one_that_cannot_leaves_all_as_they_were(slurm):
    slurm.write("picky.py", "import socket; assert socket.gethostname() != 'n3'")
    script = """
    import socket
    before = pids()
    print(refused("bad", warm_imports="picky"))
    assert pids() == before
    cc.stage("good", workers=2)
    print(sorted(client.run(socket.gethostname).values()))
    """
    said = slurm.run(START + script, "--workers", 1, launcher=["srun", "-N3"]).exits(0).stdout
    assert "picky failed to import on n3 (rank 2)" in said
    assert "['n1', 'n1', 'n2', 'n2', 'n3', 'n3']" in said
    slurm.ended("succeeded", 0)


@pytest.mark.parametrize("fault", ["cut", "kill"])
def test_a_node_that_is_cut_off_or_dies_during_a_change(slurm, testbed, fault):
    slurm.write(
        "slow.py", "import os, time\nopen('importing', 'w')\nwhile not os.path.exists('release'): time.sleep(0.05)"
    )
    script = START + "    cc.stage('next', warm_imports='slow'); print(len(pids()), 'workers')"
    job = slurm.run(script, "--workers", 1, "--min-nodes", 2, launcher=["srun", "-N3", "--kill-on-bad-exit=0"])
    until((slurm.dir / "importing").exists)
    if fault == "kill":
        kill_at_once(slurm.processes(SLURMD_NODENAME="n2"))
        slurm.release()
    else:
        testbed("cut", "n2"), slurm.release()
        until(lambda: "SYN-SENT" in testbed("on", "n2", "ss", "-tn"), "n2 to dial again")
        testbed("mend", "n2")
    job.says(f"{2 if fault == 'kill' else 3} workers\n").says("succeeded (exit code 0)")
