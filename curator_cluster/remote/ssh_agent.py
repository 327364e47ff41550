"""The far end of an SSH connection. It comes from the submitter, and needs only the standard library.

It answers one JSON request a line: each method of `Agent` is one. Once it has started the node it
stays until that ends. While attached, end of input or a long silence means that the launcher is
gone, and then it ends the node.
"""

from __future__ import annotations

import base64
import contextlib
import ctypes
import fcntl
import importlib.util
import json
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
from curator_cluster.control import channel
from curator_cluster.control.messages import StopRequest
from curator_cluster.errors import Problem
from curator_cluster.files import Json
from curator_cluster.machine import gpus
from curator_cluster.remote import reaching, shaping

SILENCE = 45  # seconds; a dropped network sends no end of input
UNASKED = 900  # seconds that a host waits for the others to be checked and supplied
MOST_BYTES = 2**22  # of logs in one reply
PR_SET_PDEATHSIG = 1


class Agent:
    def __init__(self, package: str) -> None:
        self.package = package
        self.node: subprocess.Popen[bytes] | None = None
        self.attached = True
        self.cleanup = contextlib.ExitStack()
        self.listener = self.cleanup.enter_context(contextlib.ExitStack())
        self.archive = self.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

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
                for request in map(json.loads, lines):
                    try:
                        reply = getattr(self, request["op"])(request)
                    except (Problem, OSError, tarfile.TarError, subprocess.SubprocessError) as error:
                        reply = {"error": str(error)}
                    text.write_all(1, channel.encode("reply", **reply))
                heard = time.monotonic()
            if self.node:
                if self.attached:
                    self.node.terminate()
                self.node.wait()  # its guard has deadlines of its own

    def check(self, request: Json) -> Json:
        missing = [name for module, name in request["needs"].items() if not importlib.util.find_spec(module)]
        if missing:
            install = " ".join(f"'{name}'" for name in missing)
            raise Problem(
                f"it lacks packages: run there `{sys.executable} -m pip install {install}`, or set ssh.python."
            )
        for name in (request["directory"], *request["targets"]):
            path = Path(name).expanduser().absolute()
            nearest = next(folder for folder in (path, *path.parents) if folder.exists())
            if not os.access(nearest, os.W_OK):
                raise Problem(f"it cannot write {path}: choose another path.")
        granted = len(gpus.granted(os.environ)) if gpus.has_driver() or "CUDA_VISIBLE_DEVICES" in os.environ else None
        return {"gpus": granted}

    def listen(self, request: Json) -> Json:
        """Until `prepare`."""
        port = self.listener.enter_context(reaching.listening(request["ports"], request["token"]))
        is_named_own = bool(request["named"]) and reaching.is_own(request["named"])
        return {"port": port, "addresses": reaching.own_addresses(), "is_named_own": is_named_own}

    def reach(self, request: Json) -> Json:
        with ThreadPoolExecutor(64) as pool:
            return {"reached": list(pool.map(lambda target: reaching.first_to_answer(*target), request["targets"]))}

    def check_links(self, request: Json) -> Json:
        shaping.check(_resolved(request["links"]))
        return {}

    def receive(self, request: Json) -> Json:
        self.archive.write(base64.b64decode(request["data"]))
        return {}

    def prepare(self, request: Json) -> Json:
        self.listener.close()
        home = Path(request["directory"]).expanduser().absolute()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as unpacked:
            self.archive.seek(0)
            with tarfile.open(fileobj=self.archive) as archive:
                archive.extraction_filter = lambda member, _: member  # it is the user's own
                archive.extractall(unpacked)
            Path(unpacked, "work").mkdir(exist_ok=True)
            with contextlib.suppress(OSError):  # a host that shares this disk was first
                os.rename(f"{unpacked}/work", home / "work")
            for index, name in enumerate(request["targets"]):
                source, target = Path(unpacked, str(index)), home / "work" / Path(name).expanduser()
                target.parent.mkdir(parents=True, exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, target, dirs_exist_ok=True)
                else:
                    shutil.copy2(source, target)
        self.archive.close()
        if request["links"]:
            self.cleanup.enter_context(shaping.applied(_resolved(request["links"])))
        return {}

    def start(self, request: Json) -> Json:
        logs = _logs(request)
        logs.mkdir()
        alive = self.cleanup.enter_context((logs / "alive").open("w"))
        fcntl.flock(alive, fcntl.LOCK_EX)
        places = {"JOB_DIR": logs.parent, "LOG_DIR": logs, "WORKDIR": logs.parent / "work"}
        environ = {**os.environ, **request["variables"], **{f"CURATOR_CLUSTER_{n}": str(p) for n, p in places.items()}}
        # The command's `python` is then ours, as if its environment had been activated.
        environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environ.get("PATH", os.defpath)])
        activated = request["wrapper"] and "CURATOR_CLUSTER_PYTHON" not in request["variables"]
        words = [*request["wrapper"], "python3" if activated else sys.executable, self.package, "run"]
        with (logs / f"output_{request['rank']}.log").open("ab") as output:
            self.node = subprocess.Popen(
                words, env=environ, stdin=subprocess.DEVNULL,
                stdout=output, stderr=output, start_new_session=True, preexec_fn=_end_with_parent,
            )  # fmt: skip
        print(self.node.pid, file=alive, flush=True)
        return {}

    def detach(self, request: Json) -> Json:
        self.attached = False
        return {}

    def sync(self, request: Json) -> Json:
        """What has been added to the logs since `sizes`, and the small files whole."""
        logs, room = _logs(request), MOST_BYTES
        running = bool(_running(logs))  # asked first, so that a "no" comes with the last of the logs
        pieces = []
        for path in sorted(logs.rglob("*")):
            name = str(path.relative_to(logs))
            whole = path.name in ("state.json", "done.json", "done.txt")
            if whole or path.suffix in (".log", ".jsonl"):
                start = 0 if whole else request["sizes"].get(name, 0)
                with contextlib.suppress(OSError), path.open("rb") as file:
                    file.seek(start)
                    if data := file.read(-1 if whole else room):
                        room -= 0 if whole else len(data)
                        pieces.append([name, None if whole else start, base64.b64encode(data).decode()])
        return {"running": running or not room, "pieces": pieces}

    def stop(self, request: Json) -> Json:
        logs = _logs(request)
        if not request["force"] and _ask_to_stop(logs):
            return {"orderly": True}
        if pid := _running(logs):
            os.kill(pid, signal.SIGTERM)
        return {}


def _ask_to_stop(logs: Path) -> bool:
    for state in logs.glob("attempts/*/state.json"):
        with contextlib.suppress(OSError, KeyError):
            host, port = files.read_json(state)["control"]
            channel.ask((host, port), state.with_name("key.pem"), StopRequest())
            return True
    return False


def _logs(request: Json) -> Path:
    return Path(request["directory"]).expanduser().absolute() / f"logs-{request['rank']}"


def _running(logs: Path) -> int:
    """The node's process id, while the agent that started it holds the lock."""
    with contextlib.suppress(FileNotFoundError), (logs / "alive").open() as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(alive.read() or 0)
    return 0


def _resolved(links: shaping.Links) -> shaping.Links:
    try:
        return {socket.gethostbyname(peer): link for peer, link in links.items()}
    except OSError as error:
        raise Problem(f"it cannot look up its peers ({error}): give each host an `address`.") from None


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


def main(package: str) -> None:
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: number == signal.SIGTERM and sys.exit(143))
    try:
        Agent(package).serve()
    finally:
        shutil.rmtree(os.path.dirname(package), ignore_errors=True)
