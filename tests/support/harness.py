"""Starts the product as users do, and checks that it leaves nothing behind."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

from curator_cluster.node.scratch import Scratch
from curator_cluster.slurm import library

ROOT = Path(__file__).parents[2]
PATIENCE = int(os.environ.get("TEST_PATIENCE", 180))  # seconds: generous, as no test measures speed
LONG_PATIENCE = 5 * PATIENCE  # for an install, or a job of many attempts
KEPT = ("PATH", "HOME", "LANG", "USER", "LOGNAME")
# Whatever a test gets wrong, no store's library looks for a cloud, for a metadata server or for the user's credentials.
NOWHERE = "http://127.0.0.1:9"
NO_CLOUD = {
    **dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT"), NOWHERE),
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
    **dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "HF_HUB_DISABLE_TELEMETRY"), "true"),
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which asks another service than the emulator's
}
# No test calls a public host, and every process of Dask would parse the certificates of all authorities.
ONE_AUTHORITY = str(min(Path("/etc/ssl/certs").glob("*.pem"), default="/etc/ssl/cert.pem"))

# What every script of the tests begins with.
HEAD = """
    import gc, json, os, pathlib, signal, subprocess, sys, time
    def hold(name="release"):
        while not pathlib.Path(name).exists():
            time.sleep(0.05)
"""
# What follows if it names `Client`. The garbage collector would double the time that the import takes.
CLIENT = """
    gc.disable()
    from distributed import Client
    gc.freeze()
    gc.enable()
"""
# Runs a task, says so, and keeps its cluster until the test makes the file `release`.
HOLDING = """
    client = Client()
    assert client.submit(sum, [1, 2]).result() == 3
    print("holding", flush=True)
    hold()
"""


def until(condition, what="the condition", patience=PATIENCE):
    """A condition that is slow to ask, such as a command's output, is asked less often: the job needs the CPU."""
    began = time.monotonic()
    while True:
        asked = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        assert now < began + patience, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(min(0.05 + (now - asked) * (2 + now - began), 2))


def until_exists(path):
    """A line of shell that holds a job until the test makes this file."""
    return f"until [ -e {path} ]; do sleep 0.2; done"


def kill_at_once(processes):
    """None gets to react to another's death. Whatever watches them may still end some first."""
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_programs(*names):
    """`testbed install` has the one list of what the tests need."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    for name in names:
        require(shutil.which(name, path=path), f"{name}: run `tests/testbed/testbed install`")


class Process:
    def __init__(self, words, folder, environ, stdin=None, **options):
        self.files = [tempfile.TemporaryFile(), tempfile.TemporaryFile()]  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(word) for word in words],
            cwd=folder,
            env=environ,
            stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
            stdout=self.files[0],
            stderr=self.files[1],
            start_new_session=True,
            **options,
        )
        if stdin is not None:
            with self.popen.stdin as pipe:
                pipe.write(stdin.encode())

    def _read(self, index):
        return os.pread(self.files[index].fileno(), 2**24, 0).decode(errors="replace")

    stdout = property(lambda self: self._read(0))
    stderr = property(lambda self: self._read(1))
    output = property(lambda self: self.stdout + self.stderr)

    @property
    def code(self):
        return self.wait(PATIENCE)

    def wait(self, patience):
        until(lambda: self.popen.poll() is not None, lambda: f"the end of:\n{self.output}", patience)
        return self.popen.returncode

    def exits(self, code, patience=PATIENCE):
        assert self.wait(patience) == code, self.output
        return self

    def says_or_ends(self, words, patience=PATIENCE):
        until(
            lambda: words in self.output or self.popen.poll() is not None,
            lambda: f"{words!r} in:\n{self.output}",
            patience,
        )

    def says(self, words):
        self.says_or_ends(words)
        assert words in self.output, self.output
        return self

    def json(self):
        return json.loads(self.exits(0).stdout)


class Sandbox:
    """A folder that any user can write, with an environment that marks every process started in it."""

    def __init__(self, bin_dir, prefix=()):
        self.dir = Path(tempfile.mkdtemp(prefix="cc-", dir="/var/tmp")).resolve()
        self.tmp = self.dir / "tmp"
        self.tmp.mkdir()
        for folder in (self.dir, self.tmp):
            folder.chmod(0o777)
        self.prefix, self.started = list(prefix), []
        self.environ = {name: os.environ[name] for name in KEPT if name in os.environ}
        self.environ.update(TMPDIR=str(self.tmp), TEST_TAG=uuid.uuid4().hex)
        self.environ["SLURM_CONF"] = os.devnull  # or Slurm's commands look for a controller; the testbed sets its own
        self.environ["SSL_CERT_FILE"] = ONE_AUTHORITY
        self.use(bin_dir)

    def use(self, bin_dir):
        self.environ["PATH"] = f"{bin_dir}:{self.environ['PATH']}"

    def start(self, *words, env=None, **options):
        environ = {name: str(v) for name, v in {**self.environ, **(env or {})}.items() if v is not None}
        self.started.append(Process([*self.prefix, *words], self.dir, environ, **options))
        return self.started[-1]

    def cli(self, *words, **options):
        return self.start("curator-cluster", *words, **options)

    def run(self, script, *flags, launcher=(), **options):
        """Start `run` on a Python script, which is given the usual imports."""
        words = ["curator-cluster", "run", *flags, "--", "python", self.script(script)]
        return self.start(*launcher, *words, **options)

    def script(self, body, name=None):
        parts = [HEAD, CLIENT, body] if "Client" in body else [HEAD, body]
        return self.write(name or f"script_{uuid.uuid4().hex[:6]}.py", "".join(map(textwrap.dedent, parts)))

    def write(self, name, content):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def copy(self, *folders):
        for folder in folders:
            shutil.copytree(ROOT / folder, self.dir / folder)
        if "scripts" in folders:  # as `curator-cluster scripts` does
            shutil.copy(library.FILE, self.dir / "scripts")

    def release(self):
        (self.dir / "release").touch()

    @property
    def job(self):
        (only,) = (self.dir / "curator-jobs").iterdir()
        return only

    def state(self, job=None):
        (only,) = (job or self.job).glob("logs/attempts/*/state.json")
        return json.loads(only.read_text())

    def status(self, *job):
        return self.cli("status", *job, "--json").json()

    def job_file(self, **content):
        return self.write("job.yaml", json.dumps(content))

    def marker(self, job=None):
        return json.loads(((job or self.job) / "logs/done.txt").read_text())

    def ended(self, state, code, *words, job=None):
        marker = self.marker(job)
        assert (marker["format"], marker["state"], marker["exit_code"]) == (1, state, code), marker
        for word in words:
            assert word in marker["reason"], marker
        self.assert_clean()

    def logs(self):
        return "".join(path.read_text() for path in self.dir.rglob("*.log"))

    def processes(self, word="", **variables):
        """Live processes of this sandbox, parents first, on whichever testbed host. `words` outlasts each."""
        found, wanted = [], {"TEST_TAG": self.environ["TEST_TAG"], **variables}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                with open(f"/proc/{pid}/environ", "rb", buffering=0) as raw:  # psutil takes ten times as long to say no
                    if wanted["TEST_TAG"].encode() not in raw.read():
                        continue
                process = psutil.Process(pid)
                process.words = process.cmdline()
                if process.words and word in " ".join(process.words) and wanted.items() <= process.environ().items():
                    found.append((len(process.parents()), process))
        return [process for _, process in sorted(found, key=lambda pair: pair[0])]

    def guard_and_node(self, **variables):
        ours = self.processes("curator-cluster run", **variables) + self.processes("curator_cluster run", **variables)
        return [process for process in ours if "python" in Path(process.words[0]).name]

    def titled(self, title, **variables):
        """dask-scheduler, dask-pool, dask-forks or dask-worker."""
        found = []
        for process in self.processes(**variables):
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.name() == title)
        return found

    def scheduler(self):
        (only,) = self.titled("dask-scheduler")
        return only

    def semaphores(self):
        """Those of this sandbox's jobs. Each is named after its node's scratch folder, which may be gone by now."""
        records = [path for name in ("state.json", "worker_*.log") for path in self.dir.rglob(name) if path.is_file()]
        said = [*(process.output for process in self.started), *(path.read_text("latin-1") for path in records)]
        tags = set(re.findall(r"/curator-(\w{8})\b", "\n".join(said)))
        return [path for tag in tags for path in Path("/dev/shm").glob(f"sem.mp-{tag}-*")]

    def assert_clean(self):
        def names():
            return [" ".join(process.words)[:150] for process in self.processes()]

        until(lambda: not self.processes(), lambda: f"the end of {names()}", 20)
        assert [path for path in self.tmp.rglob("*") if path.name.startswith(("curator-", "pymp", "dask"))] == []
        assert not self.semaphores(), self.semaphores()

    def close(self, show_output=True):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in self.started:
            process.popen.kill()
            process.popen.wait()
            if show_output:
                print(process.popen.args, process.output[-6000:], sep="\n")  # pytest shows it after a failure
            for file in process.files:
                file.close()
        for scratch in self.tmp.glob("curator-*"):  # of a job that was killed whole, and could not clean up
            Scratch(scratch, scratch).remove()
        shutil.rmtree(self.dir, ignore_errors=True)


class Testbed:
    """Real Slurm and sshd on hosts login, n1, n2, ...: see testbed/README.md."""

    __test__ = False
    damaged = False
    program = ROOT / "tests/testbed/testbed"

    def __init__(self, name):
        self.environ = {"TESTBED_NAME": name, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        self.environ["TESTBED_SLURM"] = os.environ.get("TESTBED_SLURM", "")
        self.state = Path(f"/var/tmp/testbed-{name}")

    def become(self, **site):
        """Start again as another kind of site, for this test only."""
        plain = self.environ
        self.environ = {**plain, **{f"TESTBED_{name.upper()}": str(value) for name, value in site.items()}}
        try:
            self("up", 3)
        finally:
            self.environ, self.damaged = plain, True

    def __call__(self, *words, check=True):
        self.damaged = words[0] != "up" and (self.damaged or words[0] in ("cut", "kill"))
        words = [self.program, *map(str, words)]
        done = subprocess.run(words, env=self.environ, cwd="/", capture_output=True, text=True, timeout=PATIENCE)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def as_second_user(self, host, *words, check=True):
        """A colleague on that host, who is not the job's owner."""
        nobody = ["setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"]
        return self("on", host, *nobody, *words, check=check)

    def ended_job(self, job_id):
        """Slurm's own verdict on a job: its state and exit code."""

        def last():
            log = self.state / "jobs.log"
            lines = [line for line in log.read_text().splitlines() if line.startswith(f"JobId={job_id} ")]
            lines = [line for line in lines if "JobState=RESIZING" not in line]
            return lines and re.search(r"JobState=(\w+).*ExitCode=(\d+)", lines[-1])

        found = until(lambda: (self.state / "jobs.log").exists() and last(), f"the end of job {job_id}")
        return found[1], int(found[2])


class LoginSandbox(Sandbox):
    """Its commands run on the testbed's login host, as the ordinary user unless `who` is "run"."""

    def __init__(self, testbed, bin_dir, who="user"):
        super().__init__(bin_dir, [testbed.program, who])
        self.testbed = testbed
        self.environ["TESTBED_NAME"] = testbed.environ["TESTBED_NAME"]
        self.environ["PATH"] = f"{bin_dir}:/usr/bin:/bin:/usr/sbin:/sbin:/opt/apptainer/bin"

    def queue(self, *words, **options):
        return self.start("sbatch", "--parsable", "--output=out.txt", *words, **options).exits(0).stdout.strip()

    @property
    def batch_output(self):
        return (self.dir / "out.txt").read_text() if (self.dir / "out.txt").exists() else ""

    def batch_says(self, words):
        until(lambda: words in self.batch_output, lambda: f"{words!r} in:\n{self.batch_output}")

    def sbatch(self, *words, **options):
        """Not `sbatch --wait`, which polls up to half a minute apart."""
        job_id = self.queue(*words, **options)
        return self.testbed.ended_job(job_id)[1], job_id, self.batch_output
