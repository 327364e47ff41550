"""Scripts and helpers for jobs with real Ray, which runs only on the testbed."""

import json

from support.harness import until

CONNECT = """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    ray.init()
    def on(host, function, **options):
        (node,) = [node for node in ray.nodes() if node["NodeName"] == host and node["Alive"]]
        strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        return ray.remote(function).options(scheduling_strategy=strategy, **options).remote()
    def everywhere(function):
        names = sorted(node["NodeName"] for node in ray.nodes() if node["Alive"])
        return ray.get([on(name, function) for name in names])
    def host():
        return os.uname()[1]
"""
# Runs a task on each node, says so, and keeps its cluster until the test makes the file `release`.
HOLDING = (
    CONNECT
    + """
    print("holding", *everywhere(host), flush=True)
    hold()
    print("still", *everywhere(host), flush=True)
"""
)


def start(sandbox, script, *flags, nodes=2, srun=(), **options):
    """Nodes of one CPU and 2 GB, so that two jobs fit beside each other."""
    launcher = ["srun", f"-N{nodes}", "--mem=2G", *srun]
    return sandbox.run(script, "--engine", "ray", *flags, launcher=launcher, **options)


def submit(sandbox, script, nodes, **cluster):
    content = {"num_nodes": nodes, "cluster": {"engine": "ray", "workers": 1, **cluster}, "slurm": {}}
    content |= {"run": f"python {sandbox.script(script)}"} if script else {}
    sandbox.main = sandbox.cli("submit", sandbox.job_file(**content), "--json").json()["job_id"]


def server(sandbox, name, rank):
    """Ray's raylet or gcs_server."""
    (only,) = sandbox.titled(name, SLURM_NODEID=str(rank))
    return only


def printed(job, label):
    """The JSON that a script has printed behind this word."""
    return json.loads(next(line for line in job.stdout.splitlines() if line.startswith(f"{label} "))[len(label) :])


def assert_nothing_left(sandbox):
    """Ray's workers write their titles over their variables, so the sandbox cannot know them by its tag."""
    until(lambda: not sandbox.testbed("leftovers"), lambda: f"the end of:\n{sandbox.testbed('leftovers')}", 30)
    sandbox.assert_clean()


def ended(sandbox, state, code, *words):
    assert_nothing_left(sandbox)
    sandbox.ended(state, code, *words)
