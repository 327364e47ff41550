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
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from curator_cluster import files, masking, pauses, text
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import timeouts
from curator_cluster.slurm import commands, hostlist, joiner_flags, library, pending, sbatch
from curator_cluster.slurm.scontrol import JobDescription

NO_NODE = "curator-cluster-trial"
NO_ANSWER = "no answer"
WILL_PASS = re.compile(
    f"{NO_ANSWER}|try again|temporarily|Unable to contact|backup controller|{sbatch.IN_DOUBT.pattern}"
)
TAIL, LAST_LINES = 8192, 2  # the bytes that are read of a joiner's output, and the lines that are quoted
SRUN_REMARK = re.compile(r"srun: error: \S+: task \d+: Exited")


class Refused(Exception):
    """Slurm said no, or nothing."""

    @property
    def will_pass(self) -> bool:
        """Whether Slurm is only busy or out of reach, as against a site's rule."""
        return bool(WILL_PASS.search(str(self)))

    @property
    def is_submit_limit(self) -> bool:
        """Whether the user or the account has too many jobs in the queue for now."""
        return "MaxSubmitJob" in str(self)

    @classmethod
    def with_words(cls, said: str) -> Refused:
        return cls(text.short(" ".join(re.sub(r"\w+: error: ", "", said).split()), 300) or NO_ANSWER)


class Broker:
    def __init__(self, placement: Placement, log_dir: Path, attempt: Path) -> None:
        self.placement, self.log_dir, self.attempt = placement, log_dir, attempt
        self._numbers = itertools.count()
        self._has_queued = False

    def job(self, timeout: float = timeouts.SLURM_CALL) -> JobDescription:
        return JobDescription(self.placement.job_id, self._call("show", timeout=timeout))

    def nodes(self, timeout: float = timeouts.SLURM_CALL) -> list[str]:
        """The nodes of the first allocation, as it is now."""
        return _nodes_of(self.job(timeout))

    def give_back(self, nodes: Collection[str]) -> str:
        """With no nodes, it only tries whether the job may be resized. Returns the host of the batch script."""
        job = self.job()
        held = _nodes_of(job)
        if not nodes:
            self._try_resizing()
        elif not set(held).isdisjoint(nodes):  # else an earlier call has worked, though its answer never came
            self._call("keep", ",".join(node for node in held if node not in nodes))
        return job["BatchHost"]

    def _try_resizing(self) -> None:
        """Slurm reads the list of nodes last of all. Even an unchanged one would count as a change."""
        try:
            self._call("keep", NO_NODE)
        except Refused as refusal:
            if "Invalid node name" not in str(refusal):
                raise

    def state_of(self, job_id: str) -> str:
        """Of another job. Empty if Slurm has forgotten that job."""
        try:
            return self._call("state", job_id, timeout=timeouts.SCONTROL).strip()
        except Refused as refusal:
            if "Invalid job id" in str(refusal):
                return ""
            raise

    def queue_joiner(self) -> str:
        """Returns its job's id."""
        job, cpus = self.job(), self.placement.job_holds.cpus or self.placement.cpus or 1
        features = re.split(r"[,\s]", self._call("features")) if "[" in job["Features"] else []
        self._has_queued = True
        flags = joiner_flags.of(job, cpus, features, self.placement.cluster, time.time())
        said = self._call("queue", str(self.attempt), *flags)
        if not (queued := commands.JOB_ID.search(said)):
            raise Refused(f"sbatch gave no id: {text.short(said, 200)}")
        return queued["id"]

    def list_joiners(self) -> tuple[dict[str, str], dict[str, str]]:
        """By the id of each one's job: its state; and, if Slurm has a reason to keep it queued, that reason."""
        rows = re.findall(r"^(\d+) (\w+) ?(.*)$", self._call("list"), re.MULTILINE)
        reasons = {job: reason for job, state, reason in rows if state == "PENDING" and reason not in ("", "None")}
        return {job: state for job, state, _ in rows}, reasons

    def never_starting(self, reasons: Mapping[str, str]) -> set[str]:
        """Those of the queued joiners that cannot start for as long as this job runs."""
        never = {job for job, reason in reasons.items() if pending.NEVER_PASSES.fullmatch(reason)}
        limited = {job for job, reason in reasons.items() if pending.PER_USER.fullmatch(reason)}
        is_only_job = limited and self._call("running").split() == [self.placement.job_id]
        return never | limited if is_only_job else never

    def last_words(self, job_id: str) -> str:
        """The end of a joiner's output, less srun's remarks on it."""
        lines = files.read_end(self.log_dir / f"joiner_{job_id}.log", TAIL).splitlines()
        own = [line.removeprefix(text.PREFIX) for line in lines if line.strip() and not SRUN_REMARK.match(line)]
        return text.short(masking.own().apply(" ".join(own[-LAST_LINES:])), 600).removesuffix(".")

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
            raise Refused(f"{NO_ANSWER} ({getattr(error, 'strerror', None) or 'not in time'})") from None
        if code != "0":
            raise Refused.with_words(said)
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


def _nodes_of(job: JobDescription) -> list[str]:
    with contextlib.suppress(ValueError):
        if job["NodeList"]:
            return hostlist.expand(job["NodeList"])
    raise Refused("scontrol shows no list of nodes")
