"""Rank 0's calls to Slurm, each a verb of the broker in the shell library. All of them block.

A container has no sbatch or scontrol, so the batch script relays them, through files. With no batch script of
ours, rank 0 runs the same shell functions itself.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

from curator_cluster import files, pauses, text
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import timeouts
from curator_cluster.slurm import commands, hostlist, joiner_flags, library
from curator_cluster.slurm.scontrol import JobDescription


class Refused(Exception):
    """Slurm said no, or nothing."""


class Broker:
    def __init__(self, placement: Placement, log_dir: Path, attempt: Path) -> None:
        self.placement, self.log_dir, self.attempt = placement, log_dir, attempt
        self._numbers = itertools.count()
        self._resizing = threading.Lock()  # each new list of nodes must follow from the one before
        self._has_queued = False

    def job(self, timeout: float = timeouts.SLURM_CALL) -> JobDescription:
        return JobDescription(self.placement.job_id, self._call("show", timeout=timeout))

    def nodes(self, timeout: float = timeouts.SLURM_CALL) -> list[str]:
        """The nodes of the first allocation, as it is now."""
        with contextlib.suppress(ValueError):
            if listed := self.job(timeout)["NodeList"]:
                return hostlist.expand(listed)
        raise Refused("scontrol shows no list of nodes")

    def allows_shrinking(self) -> bool:
        return "disable_job_shrink" not in self._call("site")

    def give_back(self, node: str) -> None:
        with self._resizing:
            if node in (held := self.nodes()):
                self._call("keep", ",".join(other for other in held if other != node))

    def queue_joiner(self) -> str:
        """Returns its job's id."""
        job, cpus = self.job(), self.placement.job_holds.cpus or self.placement.cpus or 1
        features = re.split(r"[,\s]", self._call("features")) if "[" in job["Features"] else []
        self._has_queued = True
        said = self._call("queue", str(self.attempt), *joiner_flags.of(job, cpus, features, time.time()))
        if not (queued := commands.JOB_ID.search(said)):
            raise Refused(f"sbatch gave no id: {text.short(said, 200)}")
        return queued["id"]

    def list_joiners(self) -> dict[str, str]:
        """The state of each one's job, by its id."""
        return dict(re.findall(r"^(\d+) (\w+)$", self._call("list"), re.MULTILINE))

    def cancel_joiner(self, job_id: str) -> None:
        self._call("cancel", job_id)

    def end_joiners(self) -> None:
        """A batch script does so by itself, even for a rank 0 that is killed."""
        with contextlib.suppress(Refused):
            if self._has_queued and not self.placement.batch_folder:
                self._call("end", timeout=timeouts.SCONTROL)

    def _call(self, *words: str, timeout: float = timeouts.SLURM_CALL) -> str:
        try:
            ask = self._ask_batch_script if self.placement.batch_folder else self._ask_directly
            said, _, code = ask(words, timeout).rstrip().rpartition("\n")
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Refused(getattr(error, "strerror", None) or "no answer in time") from None
        if code != "0":
            raise Refused(text.short(" ".join(re.sub(r"\w+: error: ", "", said).split()), 300) or "no answer")
        return said

    def _ask_batch_script(self, words: tuple[str, ...], timeout: float) -> str:
        name = self.log_dir / self.placement.batch_folder / f"{os.getpid()}-{next(self._numbers)}"
        question, answer = name.with_suffix(".ask"), name.with_suffix(".answer")
        verb, *arguments = words
        files.publish(question, os.fsencode("".join(f"{word}\n" for word in (verb, *(arguments or [""])))))
        try:
            for _ in pauses.polling(first=0.02, longest=0.5, timeout=timeout):
                if files.is_listed(answer):
                    return answer.read_text(errors="replace")
            raise TimeoutError
        finally:
            files.remove(question)
            files.remove(answer)

    def _ask_directly(self, words: tuple[str, ...], timeout: float) -> str:
        if words[0] == "queue":
            files.publish(self.attempt / library.NAME, library.FILE.read_bytes())
            files.publish(self.attempt / "joiner.sbatch", os.fsencode(self._joiner_script()))
        program = f'{library.FILE.read_text()}\nbroker=$1 broker_logs=$2 joiner_name=$3; answer "${{@:4}}"'
        name = f"curator-joiner-{self.placement.attempt}"
        argv = ["bash", "--norc", "-c", program, "broker", str(self.attempt), str(self.log_dir), name, *words]
        environ = commands.environment(os.environ)
        done = subprocess.run(argv, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
        return done.stdout.decode(errors="replace")

    def _joiner_script(self) -> str:
        """A batch script that runs the same Python and package as this process."""
        package = Path(__file__).parents[__name__.count(".")]
        program = [str(package)] if package.is_file() else ["-m", "curator_cluster"]
        run = shlex.join(["run_job", str(self.log_dir), sys.executable, *program, "run"])
        return f"#!/bin/bash\nset -eu\nsource {shlex.quote(str(self.attempt / library.NAME))}\n{run}\n"
