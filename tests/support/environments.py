"""Further Python environments for the tests, built on first use and kept for the next run.

They lie outside the checkout, on the system's Python, so that the testbed's ordinary user can read them.
Each holds this checkout as a user would install it: from a wheel.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support.harness import ROOT, require

CACHE = Path(os.environ.get("CURATOR_CLUSTER_TEST_CACHE", f"/var/tmp/curator-cluster-tests-{os.getuid()}"))
SYSTEM_PYTHON = "/usr/bin/python3" if os.getuid() == 0 else sys.executable
OWN_BIN = Path(sys.executable).parent
RELEASE = "607eb1c"  # 0.2.0
OLDEST_DASK = re.search(r'"dask.distributed.>=(.*)"', (ROOT / "pyproject.toml").read_text())[1]
OLDEST_RAY = re.search(r'"ray.default.>=(.*)"', (ROOT / "pyproject.toml").read_text())[1]
NEMO_NEEDS = (
    f"dask[complete]=={OLDEST_DASK} numpy<2 pandas<2.3 pyarrow<20 datasets<4 regex ftfy fasttext-wheel sentencepiece "
    "beautifulsoup4 comment_parser platformdirs transformers openai"
)
# For text on CPUs. With all that it declares, NeMo Curator 1.4 brings several GB of CUDA.
CURATOR_NEEDS = "ray[data] cosmos-xenna==0.2.0 loguru regex tqdm"
# name: (extras of ours, or None for none of our package; other packages; packages without their dependencies)
RECIPES = {
    "local": ("", "", ""),  # on the Python that runs the tests, which only their own user need be able to read
    "bare": ("", "", ""),
    "oldest": ("", f"dask=={OLDEST_DASK}", ""),
    "site": ("examples,notebook", "dask-jobqueue", ""),
    "nemo": ("", NEMO_NEEDS, "nemo-curator==0.9.0"),
    "datatrove": ("", "datatrove==0.10.1 regex", ""),
    "ray": ("ray", "", ""),
    "oldest-ray": ("ray", f"ray=={OLDEST_RAY}.*", ""),
    "curator": ("ray,notebook", CURATOR_NEEDS, "nemo-curator==1.4.0"),
    "rapids": ("", "dask-cuda rmm-cu13", ""),
    "rapids-25.4": ("", "dask-cuda==25.4.* rmm-cu12==25.4.* pandas<2.3 pyarrow<20", ""),
    "skypilot": ("", "skypilot==0.14.3", ""),  # test_meaning.py has a value for each key of its schema
    "buckets": ("examples,s3", "", ""),
    "stores": (None, "moto[s3] flask flask-cors gcp-storage-emulator", ""),
    "torch": ("", "dask-cuda rmm-cu13 transformers", ""),
    "dependencies": (None, "click cryptography dask[distributed] psutil", ""),
    "dependencies-s3": (None, "click cryptography dask[distributed] psutil s3fs", ""),
    "dependencies-ray": (None, "click cryptography psutil ray[default]", ""),
    "empty": (None, "", ""),
}

# The testbed's user cannot write bytecode, and compiling whole environments is slow. So we import these, if there.
MUCH_USED = (
    "click cryptography.x509 dask.dataframe dask_cuda distributed nemo_curator torch.distributed.run "
    "transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto "
    "transformers.models.gpt2.modeling_gpt2"
)
IMPORT_EACH = """
import contextlib, importlib, sys
for name in sys.argv[1:]:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
"""


def write_bytecode(home):
    subprocess.run([home / "bin/python", "-I", "-c", IMPORT_EACH, *MUCH_USED.split()], check=True, umask=0o022)


def collect_garbage_seldom(home):
    """At Python's own rate, collections take a third of the time of a large import, which each spawned worker makes."""
    (packages,) = home.glob("lib/*/site-packages")
    (file := packages / "seldom.pth").write_text("import gc; gc.set_threshold(20_000)\n")
    file.chmod(0o644)


def compile_our_package(home):
    (installed,) = home.glob("lib/*/site-packages/curator_cluster")
    subprocess.run([home / "bin/python", "-m", "compileall", "-q", installed], check=True, umask=0o022)


def uv(*words):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, words)], check=True, umask=0o022)


@contextlib.contextmanager
def locked(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    CACHE.chmod(0o755)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def digest(*patterns):
    files = sorted(path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file())
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()[:16]


def source_digest():
    package = [f"curator_cluster/**/*.{suffix}" for suffix in ("py", "sh", "html")]
    return digest("pyproject.toml", *package, "scripts/*", "container/*")


@contextlib.contextmanager
def stale(stamp, content):
    """Yields whether the thing behind `stamp` has to be built, and records it if that succeeds."""
    needed = not stamp.exists() or stamp.read_text() != content
    yield needed
    stamp.write_text(content)


def wheel():
    folder = CACHE / "wheel"
    with locked("wheel"), stale(CACHE / "wheel.stamp", source_digest()) as needed:
        if needed:
            shutil.rmtree(folder, ignore_errors=True)
            uv("build", "--wheel", "--out-dir", folder, ROOT)
        return next(folder.glob("*.whl"))


def from_conda_forge(package):
    """The bin directory of a package, which may have `=` and a version."""
    require(shutil.which("micromamba"), f"micromamba, to get {package}")
    home = CACHE / package.replace("=", "-")
    with locked(home.name), stale(CACHE / f"{home.name}.stamp", package.rpartition("=")[2]) as needed:
        if needed:
            shutil.rmtree(home, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", home, "--channel", "conda-forge"]
            subprocess.run([*create, package], check=True, umask=0o022)
    return home / "bin"


def python(version):
    return from_conda_forge(f"python={version}") / "python"


def azurite():
    """Microsoft's emulator of Azure's storage."""
    require(shutil.which("npm"), "Node.js and npm, to get Azurite")
    home, package = CACHE / "azurite", "azurite@3.37.0"
    with locked(home.name), stale(CACHE / f"{home.name}.stamp", package) as needed:
        if needed:
            subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", home, package], check=True)
    return home / "node_modules/.bin/azurite-blob"


@functools.cache
def build(name):
    """Returns the environment's bin directory."""
    extras, packages, without_dependencies = RECIPES[name]
    home, package = CACHE / name, wheel()
    install = ["pip", "install", "--python", home]
    python = sys.executable if name == "local" else SYSTEM_PYTHON
    if name in ("bare", "site", "curator") or "ray" in name:  # most jobs on Slurm run in these, and so do the peers
        install.append("--compile-bytecode")
    with locked(name):
        with stale(
            CACHE / f"{name}.stamp", repr((RECIPES[name], os.path.realpath(python), digest("pyproject.toml")))
        ) as needed:
            if needed:
                uv("venv", "--clear", "--seed", "--python", python, home)
                ours = [] if extras is None else [f"{package}[{extras}]" if extras else package]
                if ours or packages:
                    uv(*install, *ours, *packages.split())
                if without_dependencies:
                    uv(*install, "--no-deps", *without_dependencies.split())
                if name == "torch":  # pip, as it may be set up with a CPU build, which is far smaller
                    pip = [home / "bin/pip", "install", "--quiet", "--no-compile", "torch==2.13.0"]
                    subprocess.run(pip, check=True, umask=0o022)
                if name not in ("site", "curator"):
                    collect_garbage_seldom(home)
                write_bytecode(home)
        with stale(home / "source.stamp", source_digest()) as needed:
            if needed and extras is not None:
                uv("pip", "install", "--python", home, "--no-deps", "--reinstall", package)
                compile_our_package(home)
    return home / "bin"


def released_source():
    home = CACHE / "released-source"
    has_history = subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode == 0
    require(has_history, f"a clone that has commit {RELEASE}")
    with locked(home.name), stale(CACHE / f"{home.name}.stamp", RELEASE) as needed:
        if needed:
            home.mkdir(exist_ok=True)
            archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
            subprocess.run(["tar", "-xC", home], input=archive, check=True)
    return home


def released():
    """The bin directory of an environment with the last release."""
    source, home = released_source(), CACHE / "released"
    with locked(home.name), stale(CACHE / f"{home.name}.stamp", f"{RELEASE} with extras") as needed:
        if needed:
            uv("venv", "--clear", "--python", SYSTEM_PYTHON, home)
            uv("pip", "install", "--python", home, f"{source}[{RECIPES['site'][0]}]")
            write_bytecode(home)
            compile_our_package(home)
    return home / "bin"
