"""The far end of an SSH connection. It comes from the submitter, and needs only the standard library.

It answers the requests of `ssh_messages`, one a line. Once it has started the node it
stays until that ends. While attached, end of input or a long silence means that the launcher is
gone, and then it ends the node.
"""

from __future__ import annotations

import base64
import contextlib
import ctypes
import fcntl
import importlib.util
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from curator_cluster import files, text
from curator_cluster.errors import Problem
from curator_cluster.jobdir import log_file
from curator_cluster.machine import gpus
from curator_cluster.protocol import channel
from curator_cluster.protocol.messages import StopRequest
from curator_cluster.remote import reaching, shaping
from curator_cluster.remote import ssh_messages as messages
from curator_cluster.settings import paths

SILENCE = 45  # seconds; a dropped network sends no end of input
UNASKED = 900  # seconds that a host waits for the others to be checked and supplied
MAX_BYTES = 2**22  # of logs in one reply
PR_SET_PDEATHSIG = 1


class Agent:
    def __init__(self, package: str) -> None:
        self.package = package
        self.home, self.rank = Path(), 0  # until `OpenJob`
        self.node: subprocess.Popen[bytes] | None = None
        self.is_attached = True
        self.cleanup = contextlib.ExitStack()
        self.listener = self.cleanup.enter_context(contextlib.ExitStack())
        self.archive = self.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    @property
    def logs(self) -> Path:
        return self.home / f"logs-{self.rank}"

    def serve(self) -> None:
        with self.cleanup:
            pending, heard = b"", time.monotonic()
            while time.monotonic() - heard < (SILENCE if self.node else UNASKED):
                if self.node and self.node.poll() is not None:
                    self.cleanup.close()
                if not select.select([0], [], [], 1)[0]:
                    continue
                if not (chunk := os.read(0, 2**20)):
                    break
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    try:
                        reply = self.answer(channel.unpack(line, messages.Request))
                    except (Problem, OSError, tarfile.TarError, subprocess.SubprocessError) as error:
                        reply = messages.Refusal(str(error))
                    text.write_all(1, channel.pack(reply))
                heard = time.monotonic()
            if self.node:
                if self.is_attached:
                    self.node.terminate()
                self.node.wait()  # its guard has deadlines of its own

    def answer(self, request: messages.Request) -> object:
        match request:
            case messages.OpenJob(directory, rank):
                try:
                    self.home, self.rank = Path(paths.expand(directory, os.environ)).expanduser().absolute(), rank
                except ValueError as allowed:
                    raise Problem(f"ssh.directory is not valid there: {allowed}.") from None
            case messages.Check():
                return self._check(request)
            case messages.Listen(ports, token, named):
                port = self.listener.enter_context(reaching.listening(ports, token))
                return messages.Listening(port, reaching.own_addresses(), named is not None and reaching.is_own(named))
            case messages.Reach(peers):
                with ThreadPoolExecutor(64) as pool:
                    return messages.Reached(list(pool.map(reaching.first_to_answer, peers)))
            case messages.CheckLinks(links):
                shaping.check(_resolved(links))
            case messages.Receive(data):
                self.archive.write(base64.b64decode(data))
            case messages.Prepare():
                self._prepare(request)
            case messages.Start():
                self._start(request)
            case messages.Detach():
                self.is_attached = False
            case messages.Sync():
                return self._sync(request)
            case messages.Stop(is_forced):
                return self._stop(is_forced)
        return channel.Done()

    def _check(self, request: messages.Check) -> messages.Checked:
        missing = [name for module, name in request.needs.items() if not importlib.util.find_spec(module)]
        if missing:
            install = " ".join(f"'{name}'" for name in missing)
            raise Problem(
                f"it lacks packages: run there `{sys.executable} -m pip install {install}`, or set ssh.python."
            )
        if self.logs.exists():  # its copy of the workdir would run in place of today's
            raise Problem(f"an earlier job has used {self.home} there: remove that, or choose another job_dir.")
        for name in (str(self.home), *request.targets):
            path = Path(name).expanduser().absolute()
            nearest = next(folder for folder in (path, *path.parents) if folder.exists())
            if not os.access(nearest, os.W_OK):
                raise Problem(f"it cannot write {path}: choose another path.")
        can_tell = gpus.has_driver() or "CUDA_VISIBLE_DEVICES" in os.environ
        return messages.Checked(len(gpus.granted(os.environ)) if can_tell else None)

    def _prepare(self, request: messages.Prepare) -> None:
        self.listener.close()
        work = self.home / "work"
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.home) as unpacked:
            self.archive.seek(0)
            with tarfile.open(fileobj=self.archive) as archive:
                archive.extraction_filter = lambda member, _: member  # it is the user's own
                archive.extractall(unpacked)
            Path(unpacked, "work").mkdir(exist_ok=True)
            with contextlib.suppress(OSError):  # a host that shares this disk was first
                os.rename(f"{unpacked}/work", work)
            for index, name in enumerate(request.targets):
                source, target = Path(unpacked, str(index)), work / Path(name).expanduser()
                target.parent.mkdir(parents=True, exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, target, dirs_exist_ok=True)
                else:
                    shutil.copy2(source, target)
        self.archive.close()
        if request.links:
            self.cleanup.enter_context(shaping.applied(_resolved(request.links)))

    def _start(self, request: messages.Start) -> None:
        self.logs.mkdir()
        alive = self.cleanup.enter_context((self.logs / "alive").open("w"))
        with contextlib.suppress(OSError):  # `_running` can do without
            fcntl.flock(alive, fcntl.LOCK_EX)
        places = {"JOB_DIR": self.home, "LOG_DIR": self.logs, "WORKDIR": self.home / "work"}
        environ = {**os.environ, **request.variables}
        environ.update({f"CURATOR_CLUSTER_{name}": paths.literal(path) for name, path in places.items()})
        # The command's `python` is then ours, as if its environment had been activated.
        environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environ.get("PATH", os.defpath)])
        is_activated = request.wrapper and "CURATOR_CLUSTER_PYTHON" not in request.variables
        argv = [*request.wrapper, "python3" if is_activated else sys.executable, self.package, "run"]
        with (self.logs / f"output_{self.rank}.log").open("ab") as output:
            self.node = subprocess.Popen(
                argv, env=environ, stdin=subprocess.DEVNULL,
                stdout=output, stderr=output, start_new_session=True, preexec_fn=_end_with_parent,
            )  # fmt: skip
        print(self.node.pid, file=alive, flush=True)

    def _sync(self, known: messages.Sync) -> messages.Synced:
        """What has been added to the logs, and the small files whole."""
        is_running = bool(_running(self.logs))  # asked first, so that a "no" comes with the last of the logs
        pieces, room = [], MAX_BYTES
        for path in sorted(self.logs.rglob("*")):
            name, offset, data, is_cut = str(path.relative_to(self.logs)), None, b"", False
            with contextlib.suppress(OSError):
                if path.name in ("state.json", "done.json", "done.txt") or path.match("record/stage-*.json"):
                    data = path.read_bytes()
                elif path.suffix in (".log", ".jsonl"):
                    with path.open("rb") as file:
                        shift, size = log_file.shift_of(file.fileno()), known.sizes.get(name, 0)
                        is_cut = shift != known.shifts.get(name, 0) and size > log_file.START
                        offset = file.seek(log_file.START if is_cut else size)
                        data = file.read(room)
                        data = data if log_file.shift_of(file.fileno()) == shift else b""  # it was cut meanwhile
                    room -= len(data)
            if data:
                pieces.append(messages.Piece(name, offset, base64.b64encode(data).decode(), is_cut))
        return messages.Synced(is_running or not room, pieces)

    def _stop(self, is_forced: bool) -> messages.Stopped:
        if not is_forced and _ask_to_stop(self.logs):
            return messages.Stopped(is_orderly=True)
        if pid := _running(self.logs):
            os.kill(pid, signal.SIGTERM)
        return messages.Stopped(is_orderly=False)


def _ask_to_stop(logs: Path) -> bool:
    for state in logs.glob("attempts/*/state.json"):
        with contextlib.suppress(OSError, KeyError):
            host, port = files.read_json(state)["control"]
            channel.ask((host, port), state.with_name("key.pem"), StopRequest(), channel.Done)
            return True
    return False


def _running(logs: Path) -> int:
    """The node's process id, while the agent that started it holds the lock."""
    with contextlib.suppress(FileNotFoundError), (logs / "alive").open() as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(alive.read() or 0)
        except OSError:  # Lustre may be mounted with no locks. The process's variables then show whose the id is.
            pid, own = int(alive.read() or 0), os.fsencode(f"CURATOR_CLUSTER_LOG_DIR={paths.literal(logs)}")
            with contextlib.suppress(OSError):
                return pid if own in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") else 0
    return 0


def _resolved(links: messages.Links) -> messages.Links:
    try:
        return {socket.gethostbyname(peer): link for peer, link in links.items()}
    except OSError as error:
        raise Problem(f"it cannot look up its peers ({error}): give each host an `address`.") from None


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


def main(package: str) -> None:
    signal.signal(signal.SIGHUP, lambda *_: None)  # the node would inherit SIG_IGN
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        Agent(package).serve()
    finally:
        shutil.rmtree(os.path.dirname(package), ignore_errors=True)
