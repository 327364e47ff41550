"""The Python API, with a job on SSH hosts."""

from support.api import run


def test_a_job_on_ssh_hosts_is_followed_from_two_threads_and_leaves_no_connection(slurm):
    body = """
        import psutil
        from concurrent.futures import ThreadPoolExecutor
        ssh = {"hosts": ["n1", "n2"], "python": sys.executable, "directory": "/scratch/api"}
        job = cc.submit({"run": "seq 20000; exit 7", "ssh": ssh})
        with ThreadPoolExecutor(3) as pool:
            print(list(pool.map(lambda _: job.wait().exit_code, range(3))), psutil.Process().children())
    """
    assert run(slurm, body).output == "[7, 7, 7] []\n"
