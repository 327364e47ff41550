"""The example pipeline from one bucket to another, on hosts that share no folder, and then on Slurm."""

import json
import shutil

import pytest

from support import environments
from support.harness import LONG_PATIENCE, ROOT, LoginSandbox, until
from support.stores import command_of, variables_for

STORE = "http://10.77.0.254:9000"  # on the login host

# It lets the scorer publish four outputs, and holds back the rest until the hosts are killed.
PROXY = """
    import proxy
    server = proxy.Proxy(9001, 9000, host="10.77.0.254")
    def fault(request):
        if request.method == "COPY" and "/scored/shard" in request.path and not os.path.exists("killed"):
            if len(server.paths("COPY", "/scored/shard")) > 4:
                open("reached", "w"), hold("killed")
                return proxy.HANG_UP
    server.fault = fault
    hold()
"""

# `put FOLDER` uploads the corpus. `show FOLDER` prints the digest of each output in a folder or a bucket.
TOOL = """
    import fsspec, hashlib
    if sys.argv[1] == "put":
        s3 = fsspec.filesystem("s3")
        s3.mkdir("work"), s3.mkdir("corpora"), s3.put(sys.argv[2], "corpora/raw", recursive=True)
    else:
        files, top = fsspec.url_to_fs(sys.argv[2])
        data = [name for name in files.find(top) if name.endswith(".parquet") and "/.shards/" not in name]
        print(json.dumps({name[len(top) :]: hashlib.sha256(files.cat_file(name)).hexdigest() for name in data}))
"""


@pytest.fixture
def login(testbed):
    """A sandbox of the ordinary user's, with MinIO on the login host."""
    sandbox = LoginSandbox(testbed, environments.build("buckets"))
    words, variables = command_of("MinIO", 9001, f"/scratch/{sandbox.dir.name}")
    sandbox.start("env", *(f"{name}={value}" for name, value in variables.items()), *words)
    sandbox.write("proxy.py", (ROOT / "tests/support/proxy.py").read_bytes())
    sandbox.start("python", sandbox.script(PROXY))
    until(lambda: sandbox.start("curl", "--silent", "--fail", f"{STORE}/minio/health/cluster").code == 0, "MinIO")
    yield sandbox
    sandbox.close()


@pytest.mark.waits
def test_the_example_is_killed_on_ssh_hosts_and_finished_on_slurm_with_the_bytes_of_a_local_run(login, testbed):
    variables, tool, programs = variables_for(STORE), login.script(TOOL), environments.build("buckets")

    def digests(folder):
        return login.start("python", tool, "show", folder, env=variables).json()

    def submit(section):
        secret = variables["AWS_SECRET_ACCESS_KEY"]
        envs = {name: value for name, value in variables.items() if value != secret}
        envs |= {"INPUT": "s3://corpora/raw", "WORK": "s3://work/first", "TEST_TAG": login.environ["TEST_TAG"]}
        job = (login.dir / "examples/jobs/pipeline.yaml").read_text()
        login.write("job.yaml", f"{job}workdir: project\nsecrets: {{AWS_SECRET_ACCESS_KEY: {secret}}}\n{section}\n")
        options = [f"--env={name}={value}" for name, value in {**envs, "PATH": f"{programs}:/usr/bin:/bin"}.items()]
        own = ["--set=cluster.workers=1", "--set=cluster.scratch_dir=/scratch"]
        return login.cli("submit", "job.yaml", *options, *own, "--wait")

    login.copy("examples"), shutil.copytree(login.dir / "examples", login.dir / "project/examples")
    local = ["run", "--workers", 2, "--", "python", "examples/pipeline.py", "--work", "local", "--shards", 12]
    login.cli(*local).exits(0, LONG_PATIENCE)
    login.start("python", tool, "put", "local/corpus", env=variables).exits(0)
    right = digests("local")

    hosts = {"hosts": ["n1", "n2"], "directory": f"/scratch/{login.dir.name}", "python": f"{programs}/python"}
    first = submit(f"ssh: {json.dumps(hosts)}")
    until(lambda: (login.dir / "reached").exists() or first.popen.poll(), lambda: first.output, LONG_PATIENCE)
    assert first.popen.poll() is None, first.output
    copies = "scratch/curator-*/dask-scratch-space/worker-*/shards-*"  # not **, as the folders below come and go
    assert all(list(testbed.state.glob(f"{host}/{copies}")) for host in ("n1", "n2"))
    testbed("kill", "n1"), testbed("kill", "n2"), login.write("killed", "")
    assert digests("s3://work/first").items() < right.items()

    second = submit("slurm: {options: [--nodelist=n3]}").exits(0, LONG_PATIENCE)
    assert second.output.count("12 of 12 shards already done") == 2
    assert (digests("s3://work/first"), len(right)) == (right, 36)
    shown = login.cli("shards", "s3://work/first/scored", "--json", env=variables).json()
    assert (shown["done"], shown["outdated"], shown["unfinished"]) == (12, 0, 0)
