"""dask-jobqueue's own tests of `SLURMCluster`, from its installed package, with only the import changed."""

import re
from importlib import resources

from support import environments
from support.harness import LONG_PATIENCE, ROOT, LoginSandbox

CONFTEST = "from distributed.utils_test import cleanup, loop, loop_in_thread\n"


def test_those_pass_that_the_manual_says(testbed):
    theirs = (resources.files("dask_jobqueue") / "tests/test_slurm.py").read_text()
    ours = theirs.replace("from dask_jobqueue import SLURMCluster", "from curator_cluster import SLURMCluster")
    assert ours != theirs
    box = LoginSandbox(testbed, environments.OWN_BIN, who="run")  # only root can read the Python that has pytest
    try:
        box.write("suite/test_slurm.py", ours)
        box.write("suite/__init__.py", "QUEUE_WAIT = 170\n")
        box.write("suite/conftest.py", CONFTEST)
        for host, number in (("login", 254), ("n1", 1), ("n2", 2), ("n3", 3)):  # as its own CI has them
            testbed.damaged = True
            for label, offset in (("scheduler", 1), ("worker", 2)):
                testbed(
                    "on",
                    host,
                    "ip",
                    "addr",
                    "add",
                    f"10.79.{offset}.{number}/16",
                    "dev",
                    "eth0",
                    "label",
                    f"eth0:{label}",
                )
        run = box.start("python", "-m", "pytest", "-v", "-p", "no:cacheprovider", "-k", "not runner", "suite")
        run.wait(LONG_PATIENCE)
        results = dict(re.findall(r"::(test_\w+) (PASSED|FAILED|ERROR|SKIPPED)", run.stdout))
    finally:
        box.close()
    rows = re.findall(r"(?m)^\| (`test_.*?) \| (passes)?", (ROOT / "docs/cluster.md").read_text())
    said = {name: "PASSED" if passes else "FAILED" for names, passes in rows for name in re.findall(r"`(\w+)`", names)}
    assert results == said
