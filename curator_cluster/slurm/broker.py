"""Rank 0's calls to Slurm, each a verb of platforms/slurm/broker.sh. All of them block.

A container has no sbatch or scontrol, so the batch script answers them, through files. With no batch script of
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
from importlib import resources
from pathlib import Path

from curator_cluster import files, text
from curator_cluster.coordinator.rules import actions, events
from curator_cluster.jobdir.job import Layout
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import timeouts
from curator_cluster.settings.variables import BROKER
from curator_cluster.slurm import commands, hostlist, scontrol

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.5  # seconds


class Refused(Exception):
    """Slurm said no, or nothing."""


def _functions(name: str) -> str:
    return (resources.files("curator_cluster") / "platforms" / "slurm" / name).read_text()


class SlurmCalls:
    def __init__(self, placement: Placement, layout: Layout) -> None:
        self.placement, self.layout = placement, layout
        self._broker = layout.log_dir / os.environ[BROKER] if os.environ.get(BROKER) else None
        self._numbers = itertools.count()
        self._resizing = threading.Lock()  # each new list of nodes must follow from the one before
        self._has_queued = False

    def carry_out(self, action: actions.ForSlurm) -> events.FromSlurm | None:
        try:
            return self._carry_out(action)
        except Refused as refusal:
            match action:
                case actions.CheckSite():
                    return events.SiteChecked(can_shrink=True)  # the first try will tell
                case actions.QueueNode():
                    return events.NodeQueued("", str(refusal))
                case actions.ListQueue():
                    return events.QueueListed(None)
                case actions.CheckNodes():
                    return events.NodesChecked(None)
                case actions.GiveBack(node):
                    return events.GivenBack(node, str(refusal))
            return None

    def _carry_out(self, action: actions.ForSlurm) -> events.FromSlurm | None:
        match action:
            case actions.CheckSite():
                return events.SiteChecked("disable_job_shrink" not in self._call("site"), self._field("BatchHost"))
            case actions.QueueNode():
                self._has_queued = True
                said = self._call("queue", str(self.layout.attempt.directory))
                if not (found := re.search(r"^(\d+)(;\S+)?$", said, re.MULTILINE)):
                    raise Refused(f"sbatch gave no id: {text.short(said, 200)}")
                return events.NodeQueued(found[1])
            case actions.ListQueue():
                return events.QueueListed(dict(re.findall(r"^(\d+) (\w+)$", self._call("list"), re.MULTILINE)))
            case actions.CancelJoiner(slurm_id):
                self._call("cancel", slurm_id)
            case actions.CheckNodes():
                return events.NodesChecked(self._nodes(timeouts.SCONTROL))
            case actions.GiveBack(node, name):
                with self._resizing:
                    if name in (held := self._nodes()):
                        self._call("keep", ",".join(other for other in held if other != name))
                return events.GivenBack(node)
        return None

    def deadline(self, otherwise: int | None) -> int | None:
        """The job's time limit as it is now."""
        with contextlib.suppress(Refused):
            job = self._show(timeouts.SCONTROL)
            return None if " TimeLimit=UNLIMITED " in job else scontrol.end_time(job) or otherwise
        return otherwise

    def end_joiners(self) -> None:
        """The batch script does so too, for a rank 0 that is killed."""
        with contextlib.suppress(Refused):
            if self._has_queued and not self._broker:
                self._call("end", timeout=timeouts.SCONTROL)

    def _show(self, timeout: float) -> str:
        return scontrol.line_on(self.placement.job_id, self._call("show", timeout=timeout))

    def _field(self, name: str, timeout: float = timeouts.SLURM_CALL) -> str:
        if found := re.search(rf" {name}=([^\s(]\S*)", self._show(timeout)):
            return found[1]
        raise Refused(f"scontrol shows no {name}")

    def _nodes(self, timeout: float = timeouts.SLURM_CALL) -> list[str]:
        try:
            return hostlist.expand(self._field("NodeList", timeout))
        except ValueError as error:
            raise Refused(str(error)) from None

    def _call(self, verb: str, argument: str = "", timeout: float = timeouts.SLURM_CALL) -> str:
        try:
            ask = self._ask_batch_script if self._broker else self._ask_directly
            said, _, code = ask(verb, argument, timeout).rstrip().rpartition("\n")
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Refused(getattr(error, "strerror", None) or "no answer in time") from None
        if code != "0":
            raise Refused(text.short(" ".join(re.sub(r"\w+: error: ", "", said).split()), 300) or "no answer")
        return said

    def _ask_batch_script(self, verb: str, argument: str, timeout: float) -> str:
        assert self._broker
        name, deadline, pause = f"{os.getpid()}-{next(self._numbers)}", time.monotonic() + timeout, FIRST_PAUSE
        question, answer = self._broker / f"{name}.ask", self._broker / f"{name}.answer"
        files.publish(question, os.fsencode(f"{verb}\n{argument}\n"))
        try:
            while not files.is_listed(answer):
                if time.monotonic() > deadline:
                    raise TimeoutError
                pause = min(LONGEST_PAUSE, 1.1 * pause)
                time.sleep(pause)
            return answer.read_text(errors="replace")
        finally:
            files.remove(question)
            files.remove(answer)

    def _ask_directly(self, verb: str, argument: str, timeout: float) -> str:
        folder = self.layout.attempt.directory
        if verb == "queue":
            files.publish(folder / "joiner.sbatch", os.fsencode(_joiner_script()))
        program = f'{_functions("broker.sh")}\nbroker=$1 broker_logs=$2 joiner_name=$3; answer "$4" "$5"'
        name = f"curator-joiner-{self.placement.attempt}"
        argv = ["bash", "--norc", "-c", program, "broker", str(folder), str(self.layout.log_dir), name, verb, argument]
        environ = commands.environment(os.environ)
        done = subprocess.run(argv, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
        return done.stdout.decode(errors="replace")


def _joiner_script() -> str:
    """It runs this very Python on this very package."""
    package = Path(__file__).parents[__name__.count(".")]
    program = [str(package)] if package.is_file() else ["-m", "curator_cluster"]
    run = [sys.executable, *program, "run"]
    steps = ["exit_if_too_late", "prepare_step ''", f'exec "${{srun[@]}}" "${{before[@]}}" {shlex.join(run)}']
    return "\n".join(["#!/bin/bash", _functions("step.sh"), _functions("broker.sh"), *steps, ""])
