"""One job file on Slurm: its command sees what it sees on any other platform."""

import os
import re


def test_floors_on_real_slurm_give_the_whole_node(slurm):
    run = 'echo "got $SLURM_CPUS_ON_NODE $(scontrol show job $SLURM_JOB_ID | grep -o "MinMemoryNode=[^ ]*")"'
    file = slurm.job_file(run=run, resources={"cpus": "1+", "memory": "1+"}, slurm={})
    slurm.cli("submit", file, "--wait").exits(0).says(f"got {os.cpu_count()} MinMemoryNode=0")
    slurm.cli("submit", file, "--set", "resources.memory=64+").exits(2).says("no node has the memory")


def test_skypilots_variables_are_set_in_setup_and_run_on_slurm(slurm):
    setup = "echo seen $SKYPILOT_TASK_ID $SKYPILOT_SETUP_NODE_RANK $SKYPILOT_SETUP_NUM_GPUS_PER_NODE "
    content = {"setup": setup + "$SKYPILOT_SETUP_NODE_IPS", "run": "echo seen $SKYPILOT_TASK_ID $SKYPILOT_NODE_IPS"}
    said = slurm.cli("submit", slurm.job_file(**content, num_nodes=2, slurm={"gpus": 2}), "--wait").exits(0).stdout
    expected = [f"{slurm.job.name} {middle}10.77.0.1 10.77.0.2" for middle in ("0 2 ", "1 2 ", "", "")]
    assert sorted(re.findall("seen (.*)", said)) == expected
