import gc
import os
import signal
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from support import environments
from support.container import image  # noqa: F401
from support.fakes.vertex import Vertex
from support.harness import NO_CLOUD, ROOT, LoginSandbox, Sandbox, Testbed, require, require_programs
from support.stores import bucket, servers  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
os.environ.update(NO_CLOUD, SLURM_CONF=os.devnull)  # or Slurm's commands look for a controller
gc.set_threshold(20_000)  # with pandas, Dask and Google's client loaded, each full collection is slow

# Under nohup, or in a script's background, these are ignored, and all that the tests start would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Tests that wait for minutes go first, so that the run does not end with one of them on an idle machine."""
    items.sort(key=lambda item: item.get_closest_marker("waits") is None)


@pytest.fixture
def needs_extras(request):
    """Jobs run on a plain install unless the test has this mark: NumPy and pandas add a third to a job's cost."""
    return request.node.get_closest_marker("extras") is not None


@pytest.fixture
def box(needs_extras):
    sandbox = Sandbox(environments.OWN_BIN if needs_extras else environments.build("local"))
    yield sandbox
    sandbox.close()


@pytest.fixture(params=["newest Dask", "oldest Dask"])
def any_dask(request, box, needs_extras):
    """The sandbox, once on each. NeMo Curator's environment has the oldest Dask with NumPy and pandas."""
    if request.param == "oldest Dask":
        box.use(environments.build("nemo" if needs_extras else "oldest"))
    return box


@pytest.fixture
def tmpfs(box):
    """Mounts a file system of a given size, in memory, on a new folder of the sandbox."""
    require(os.getuid() == 0, "root, to mount a file system")
    mounted = []

    def mount(name, size):
        (folder := box.dir / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
        mounted.append(folder)
        return folder

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="session")
def machines():
    require(os.getuid() == 0, "root, to make the testbed's hosts")
    require_programs("slurmctld", "sshd", "iptables", "curl")
    bed = Testbed(f"t{os.getpid()}")
    bed("up", 3)
    yield bed
    bed("down")


@pytest.fixture
def testbed(machines):
    """Three idle nodes, whatever the last test did to them."""
    yield machines
    idle = machines("run", "sinfo", "--noheader", "--format=%t").split() == ["idle"]
    if machines.damaged or not idle or machines("run", "squeue", "--noheader"):
        machines("up", 3)


@pytest.fixture
def slurm(testbed, needs_extras):
    """A sandbox whose commands run as an ordinary user on the login host."""
    sandbox = LoginSandbox(testbed, environments.build("site" if needs_extras else "bare"))
    yield sandbox
    sandbox.close()


@pytest.fixture
def ray(testbed):
    """Like `slurm`, with Ray. Ray runs only on the testbed, from which no route leads to a metadata address."""
    sandbox = LoginSandbox(testbed, environments.build("ray"))
    yield sandbox
    sandbox.close()


@pytest.fixture
def cloud(box):
    """The submitter has our package. The nodes have the libraries only."""
    require(os.getuid() == 0, "root, to give the fake nodes a /gcs")
    on_nodes = f"{environments.build('dependencies')}:/usr/bin:/bin"
    box.vertex = Vertex(box.dir / "vertex", {"PATH": on_nodes, "TEST_TAG": box.environ["TEST_TAG"]})
    program = (ROOT / "tests/support/fakes/sky.py").read_text()
    box.write("bin/sky", f"#!{environments.build('skypilot')}/python\n{program}").chmod(0o755)
    box.use(environments.OWN_BIN)  # it has Google's client
    box.use(box.dir / "bin")
    box.environ.update(
        FAKE_SKY=box.dir / "sky", FAKE_SKY_PATH=on_nodes, HOME=box.dir, SKYPILOT_DISABLE_USAGE_COLLECTION=1
    )
    box.environ["CURATOR_CLUSTER_VERTEX_ENDPOINT"] = box.vertex.url
    box.copy("examples")
    yield box
    box.vertex.shutdown()
    box.vertex.server_close()
