"""No secret stands in a file that a job writes."""

LEAKY = """
    import curator_cluster as cc, logging
    def leak(argument, *_):
        print("printed", os.environ["PIN"])
        logging.warning("logged %r", os.environ["PIN"])
        subprocess.run('echo "from a child $PIN" >&2', shell=True)
        # A message that is too long loses its middle, here or there.
        raise ValueError("x" * int(str(argument)[-3:]) + os.environ["PIN"] + "y" * 400)
    client, pin = Client(), os.environ["PIN"]
    client.run_on_scheduler(lambda: print("on the scheduler", pin))
    for name in ("in/125", "in/975"):
        pathlib.Path(name).parent.mkdir(exist_ok=True), pathlib.Path(name).touch()
    cc.map_shards(leak, "in", "out", retries=0, max_failed=2)
    print("the script prints", pin)
    client.submit(leak, f"{pin}135", key=f"leak-{pin}").result()
"""


def test_a_colleague_finds_no_secret_in_any_file_of_the_job(slurm, testbed):
    """The secret's name is plain, so only `secrets` can tell that it is one."""
    secret = "Zq7Xw9Lk2Vb8's\"Jm4Rt6Hy1Pd3"
    stages = [
        {"name": "ranks", "run": 'echo "rank $PIN"', "cluster": {"mode": "per-node"}},
        {"name": "tasks", "run": f"python {slurm.script(LEAKY)}"},
    ]
    file = slurm.job_file(
        num_nodes=2, secrets={"PIN": None}, setup='echo "setup $PIN"', stages=stages, cluster={"workers": 1}, slurm={}
    )
    slurm.cli("submit", file, "--wait", env={"PIN": secret}).exits(1)
    slurm.cli("report").exits(0)
    assert "<PIN>" in slurm.cli("tasks", "--errors").exits(0).stdout

    def found(pattern):
        return testbed.as_second_user("login", "grep", "-rlE", pattern, slurm.dir, check=False).split()

    assert found("Zq7X|Vb8|Jm4R|1Pd3") == []
    masked = {path.rpartition("/")[2] for path in found("(<|&lt;)PIN")}
    logs = {"output.log", "scheduler.log", "setup_0.log", "setup_1.log", "rank_0.log", "rank_1.log"}
    assert masked >= {*logs, "state.json", "done.txt", "report.html"}
    for words in ("printed <PIN>", "logged '<PIN>'", "from a child <PIN>"):
        assert words in slurm.logs()
