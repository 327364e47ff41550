"""What a new user does first: install it outside the checkout, or clone it and type the README's commands."""

import json
import os
import re
import shutil
import subprocess

import pytest

from support import environments
from support.environments import OLDEST_DASK
from support.harness import LONG_PATIENCE, ROOT, require

OLDEST, NEWEST = "3.10", "3.15"
NETWORK = {
    name: value
    for name, value in os.environ.items()
    if name.startswith(("PIP_", "UV_", "SSL_")) and not name.endswith("_CACHE_DIR")  # another user cannot write to ours
}


@pytest.fixture
def user(box):
    """An ordinary user, with none of our environments on the PATH, and a repository that they can clone."""
    if os.getuid() == 0:
        box.prefix = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    box.environ.update({"SSL_CERT_FILE": None, **NETWORK}, HOME=box.dir, PATH="/usr/bin:/bin")
    tracked = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(tracked, cwd=ROOT, capture_output=True, text=True)
    require(listed.returncode == 0, "a git checkout")
    for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.split("\0")):
        box.write(f"files/{name}", (ROOT / name).read_bytes()).chmod((ROOT / name).stat().st_mode | 0o044)
    git = "git -c user.name=test -c user.email=test@example.com"
    box.start("sh", "-ec", f"cp -r files origin; cd origin; git init -q; git add .; {git} commit -qm all").exits(0)
    return box


@pytest.mark.parametrize(("version", "dask", "source"), [(OLDEST, OLDEST_DASK, "git"), (NEWEST, "", "wheel")])
def test_the_bare_package_works_on_the_oldest_and_newest_python_and_dask(user, version, dask, source):
    package = f"git+file://{user.dir}/origin" if source == "git" else shutil.copy(environments.wheel(), user.dir)
    python = environments.python(version)
    user.start(python, "-m", "venv", "--without-pip", "env").exits(0)
    install = [python, "-m", "pip", "--python", "env", "install", "--quiet", "--no-compile"]
    user.start(*install, package, f"dask=={dask}" if dask else "dask").exits(0, LONG_PATIENCE)
    user.use(user.dir / "env/bin")
    for source_tree in ("origin", "files"):
        shutil.rmtree(user.dir / source_tree)

    script = """
        import multiprocessing
        def task():
            with multiprocessing.Pool(1) as pool:
                return [pool.apply(abs, [-3]), open("/proc/self/comm").read(), "%d.%d" % sys.version_info[:2]]
        client = Client()
        client.restart()
        print(json.dumps(client.submit(task).result()))
    """
    user.cli("scripts").exits(0)
    job = user.start("scripts/container-entrypoint.sh", "python", user.script(script))
    assert job.json() == [3, "dask-worker\n", version]
    assert "Traceback" not in job.output + user.logs()
    assert "Warning" not in job.output + user.logs()
    seen = user.status()
    assert seen["state"] == "succeeded"
    assert seen["nodes"][0]["versions"]["distributed"].startswith(dask)
    user.cli("report").exits(0)
    user.ended("succeeded", 0)

    user.cli("run", "--idle-timeout", 1).exits(0).says("pip install 'curator-cluster[notebook]'")
    user.cli("run", "--device", "gpu", "true", env={"CUDA_VISIBLE_DEVICES": 0}).exits(2).says("cluster[cuda12]'")
    file = user.write("job.yaml", "run: x\nvertex: {image: i, project: p, endpoint: 'http://127.0.0.1:9'}")
    user.cli("submit", file).exits(2).says("pip install 'curator-cluster[vertex]'")


def test_make_demo_sets_itself_up_in_a_fresh_clone(user):
    require(all(shutil.which(name, path="/usr/bin") for name in ("make", "python3")), "make and the system's Python")
    user.start("git", "clone", "--quiet", "origin", "my clone").exits(0)
    user.start("make", "-C", "my clone", "demo").exits(0, LONG_PATIENCE).says("8450 are unique")
    user.write("my clone/shards/a.jsonl", (json.dumps({"text": "one two three four five six"}) + "\n") * 2)
    again = user.start("make", "-C", "my clone", "demo", "ARGS=--input shards --min-words 5")
    assert "pip install" not in again.exits(0).says("read 2 documents; 2 passed the filter; 1 are unique").output
    assert user.start("git", "-C", "my clone", "status", "--short").exits(0).stdout == "?? shards/\n"


@pytest.mark.parametrize(("extra", "version"), [("cuda12", "3.14"), ("cuda13", "3.12")])
def test_uv_resolves_a_gpu_extra_to_a_numba_under_which_cudf_can_be_imported(tmp_path, extra, version):
    target = ["--python-version", version, "--python-platform", "x86_64-manylinux_2_28"]
    (tmp_path / "own.in").write_text("numpy")  # uv then chooses the newest NumPy first, and Numba to fit
    sources = [tmp_path / "own.in", ROOT / "pyproject.toml"]
    environments.uv("pip", "compile", *sources, "--extra", extra, *target, "-o", tmp_path / "pins.txt")
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (tmp_path / "pins.txt").read_text()))
    assert re.fullmatch(r"[\d.]+", pins["numba"]), "a beta, which does not say what NumPy it needs"
    assert tuple(map(int, pins["numpy"].split("."))) < (2, 5), "numba-cuda calls np.row_stack"
