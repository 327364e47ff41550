"""Asking Slurm about jobs, and cancelling them. No variable of the user's reaches these commands."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from curator_cluster.errors import Outcome, Problem, State, cluster_failed, command_ended
from curator_cluster.plan import environment
from curator_cluster.platforms import base
from curator_cluster.platforms.base import PlatformState, PlatformStatus

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
PAUSED = ("SUSPENDED", "STOPPED")
STOPPED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
ENDED = (*STOPPED, "COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL")
OUT_OF_MEMORY = 253  # from srun, if the kernel killed any process of the step, even one that was replaced
ANSWER_TIMEOUT = 30
MOST_IDS = 5000  # in one call, because an argument holds 128 KiB
FIELD, ROW = "\x1f", "\x1e"  # names and paths may hold any printable character
SQUEUE_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "State", "Reason", "exit_code", "RestartCnt", "BatchFlag"),
    *("SubmitTime", "EndTime", "TimeLeft", "Cluster", "Name", "UserName", "BatchHost"),
    *("WorkDir", "StdOut", "StdErr", "Command", "Dependency"),
)
SACCT_FIELDS = (
    "JobIDRaw",
    "JobID",
    "State",
    "ExitCode",
    "Submit",
    "Start",
    "End",
    "Cluster",
    "User",
    "JobName",
    "WorkDir",
)


class NoSlurm(Problem):
    """This machine has no Slurm to ask, as against one that does not answer."""


@dataclass(frozen=True)
class SlurmJob:
    """One job, or one element of an array."""

    id: str
    state: str
    element: str = ""  # as in 4711_3
    reason: str = ""
    status: int = 0  # of the batch script: an exit code, or minus the number of a signal
    restarts: int = 0
    is_batch: bool = True
    submitted: int = 0  # a requeue sets it anew
    ended: int = 0
    time_left: int | None = None
    cluster: str = ""
    name: str = ""
    user: str = ""
    host: str = ""
    workdir: str = ""
    output: str = ""  # these two may hold patterns
    error: str = ""
    script: str = ""
    dependency: str = ""

    @property
    def label(self) -> str:
        """What names it alone. One element's `id` is also that of its whole array."""
        return self.element or self.id

    @property
    def names(self) -> set[str]:
        """The ids that lead to it: its own, and that of its array."""
        return {self.id, self.element, self.element.partition("_")[0]}

    def outputs(self, named: Sequence[str] = ()) -> list[Path]:
        """The files that its batch script writes to."""
        if not self.is_batch:
            return []
        usual = "slurm-%A_%a.out" if self.element else "slurm-%j.out"
        unnamed = os.path.join(self.workdir, f"slurm-{self.id}.out")  # squeue says so of an array too
        patterns = [usual if path == unnamed else path for path in named or (self.output or usual, self.error) if path]
        return list(dict.fromkeys(Path(self.workdir, self._expand(pattern)) for pattern in patterns))

    def _expand(self, pattern: str) -> str:
        """As "filename pattern" in sbatch(1) has it."""
        if "\\" in pattern:
            return pattern.replace("\\", "")
        array, _, index = self.element.partition("_")
        numbers = {"j": self.id, "J": self.id, "A": array or self.id, "a": index or "4294967294", "n": "0", "t": "0"}
        numbers["b"] = str(int(numbers["a"]) % 10)
        words = {"%": "%", "x": self.name, "u": self.user, "N": self.host, "s": "batch"}

        def value(found: re.Match[str]) -> str:
            width, letter = found.groups()
            return numbers[letter].zfill(min(int(width or 0), 10)) if letter in numbers else words.get(letter, found[0])

        return re.sub(r"%(\d*)(.)", value, pattern)

    def as_platform_status(self) -> PlatformStatus:
        known = PlatformStatus(PlatformState.RUNNING, self.state, restarts=self.restarts, may_requeue=True)
        if self.state in WAITING:
            why = f"{self.state} ({self.reason})" if self.reason else self.state
            return replace(known, state=PlatformState.QUEUED, reason=why)
        if self.state == "COMPLETING":  # which hides how it ended
            return replace(known, state=PlatformState.ENDING, script=self._script() if self.status else None)
        if self.state not in ENDED:
            state = PlatformState.SUSPENDED if self.state in PAUSED else PlatformState.RUNNING
            return replace(known, state=state, time_left=self.time_left)
        said = f"Slurm ended the job as {self.state} before it wrote a marker."
        return replace(
            known,
            state=PlatformState.ENDED,
            outcome=Outcome(State.INTERRUPTED, 143, said) if self.state in STOPPED else cluster_failed(said),
            script=self._script(),
            exit_code=self.status if self.state == "FAILED" and 0 < self.status < 128 else None,
            unmet=(self.dependency or "its dependency") if self.reason == "DependencyNeverSatisfied" else "",
            ended=self.ended or None,
        )

    def _script(self) -> Outcome | None:
        if not self.is_batch or self.state == "OUT_OF_MEMORY" or self.status == OUT_OF_MEMORY:
            return None
        if self.state in STOPPED or self.status == -signal.SIGTERM:
            how = f" as {self.state}" if self.state in STOPPED else ""
            return Outcome(State.INTERRUPTED, 143, f"Slurm ended the job{how}.")
        if self.state in ("NODE_FAIL", "BOOT_FAIL") or (self.state == "FAILED" and not self.status):
            return cluster_failed(f"Slurm ended the job as {self.state}.")
        return command_ended("the batch script", self.status)


def list_jobs(ids: Collection[str], cluster: str | None = None) -> list[SlurmJob]:
    """From the controller, which knows a job until a few minutes after its end. An array's id gives its elements."""
    ordered = sorted(ids)
    batches = [ordered[start : start + MOST_IDS] for start in range(0, len(ordered), MOST_IDS)]
    return [job for batch in batches for job in _squeue(f"--jobs={','.join(batch)}", cluster)]


def with_id(jobs: Iterable[SlurmJob], job_id: str) -> list[SlurmJob]:
    """That job or element, or all the elements of that array."""
    return [job for job in jobs if job_id in job.names]


def jobs_of(user_id: int, cluster: str | None) -> list[SlurmJob]:
    return _squeue(f"--user={user_id}", cluster)


def _squeue(which: str, cluster: str | None) -> list[SlurmJob]:
    columns = ",".join(f"{name}:{ROW if name == SQUEUE_FIELDS[-1] else FIELD}" for name in SQUEUE_FIELDS)
    argv = ["squeue", "--noheader", "--all", "--array", "--states=all", which, f"--Format={columns}"]
    return parse_squeue(_ask(argv, cluster))


def parse_squeue(answer: str) -> list[SlurmJob]:
    jobs = []
    for line in answer.split(ROW):
        cells = ["" if cell in ("N/A", "n/a", "(null)") else cell for cell in line.split(FIELD)]
        if len(cells) != len(SQUEUE_FIELDS):
            continue
        row = dict(zip(SQUEUE_FIELDS, cells, strict=True))
        jobs.append(
            SlurmJob(
                id=row["JobID"].split()[-1],  # with --clusters, a heading may come first
                state=row["State"],
                element=f"{row['ArrayJobID']}_{row['ArrayTaskID']}" if row["ArrayTaskID"].isdecimal() else "",
                reason="" if row["Reason"] == "None" else row["Reason"],
                status=_status(row["exit_code"]),
                restarts=_number(row["RestartCnt"]),
                is_batch=row["BatchFlag"] != "0",
                submitted=_number(row["SubmitTime"]),
                ended=_number(row["EndTime"]),
                time_left=_seconds(row["TimeLeft"]),
                cluster=row["Cluster"],
                name=row["Name"],
                user=row["UserName"],
                host=row["BatchHost"],
                workdir=row["WorkDir"],
                output=row["StdOut"],
                error=row["StdErr"],
                script=row["Command"],
                dependency=row["Dependency"],
            )
        )
    return jobs


def history(job_id: str, cluster: str | None) -> list[SlurmJob]:
    """Ended jobs, from the accounting database. A site need not have one."""
    argv = ["sacct", "--noheader", "--parsable2", f"--delimiter={FIELD}", "--duplicates", "--allusers"]
    try:
        answer = _ask([*argv, f"--jobs={job_id}", f"--format={','.join(SACCT_FIELDS)}"], cluster)
    except Problem:
        return []
    return with_id(parse_sacct(answer), job_id)


def parse_sacct(answer: str) -> list[SlurmJob]:
    """A job has a line for each time that it was queued, and each is followed by the lines of its steps."""
    jobs: dict[str, SlurmJob] = {}
    for cells in (line.split(FIELD) for line in answer.splitlines()):
        if len(cells) != len(SACCT_FIELDS):
            continue
        row = dict(zip(SACCT_FIELDS, cells, strict=True))
        job_id, _, step = row["JobIDRaw"].partition(".")
        earlier = jobs.get(job_id)
        if step == "batch" and earlier:
            jobs[job_id] = replace(earlier, is_batch=True)
        if step or "[" in row["JobID"]:  # the latter stands for several elements that never ran
            continue
        goes_on = earlier and earlier.state in ("REQUEUED", "NODE_FAIL", "PREEMPTED", "RESIZING")
        jobs[job_id] = SlurmJob(
            id=job_id,
            state=row["State"].partition(" ")[0],  # as in "CANCELLED by 1001"
            element=row["JobID"] if "_" in row["JobID"] else "",
            status=_status(row["ExitCode"]),
            restarts=earlier.restarts + (earlier.state != "RESIZING") if earlier and goes_on else 0,
            is_batch=bool(earlier and goes_on and earlier.is_batch),
            submitted=_number(row["Submit"]),
            ended=_number(row["End"]),
            cluster=row["Cluster"],
            name=row["JobName"],
            user=row["User"],
            workdir=row["WorkDir"],
        )
    return [job for job in jobs.values() if job.state in ENDED]


def live_steps(job_id: str, cluster: str | None) -> set[str]:
    listed = _ask(["squeue", "--noheader", "--all", "--steps", f"--jobs={job_id}", "--format=%i"], cluster)
    return {name.rpartition(".")[2] for name in listed.split()}


def cancel(label: str, cluster: str | None) -> None:
    done = _call(["scancel", label], cluster, 2 * ANSWER_TIMEOUT)
    complaint = done.stderr if done.returncode or "error" in done.stderr else ""
    if complaint and not re.search("Invalid job id|already complet|already finished", complaint):
        raise Problem("Slurm refused to cancel the job.", complaint)


def node_sizes(cluster: str | None) -> list[tuple[int, int, str]]:
    """For each kind of node: its CPUs, its MiB and the list of its hosts."""
    listed = _ask(["sinfo", "--all", "--noheader", "--exact", "--format=%c %m %N"], cluster)
    return [(int(cpus), int(mib), hosts) for cpus, mib, hosts in re.findall(r"(?m)^(\d+) (\d+) (\S+)$", listed)]


def _ask(argv: Sequence[str], cluster: str | None) -> str:
    done = _call(argv, cluster, ANSWER_TIMEOUT)
    if not done.returncode or "Invalid job id" in done.stderr:
        return done.stdout
    said = done.stderr.strip().rpartition("\n")[2] or f"`{argv[0]}` exited with code {done.returncode}"
    kind = NoSlurm if re.search("configuration (file|source)", done.stderr) else Problem
    raise kind(f"Slurm does not answer ({said})")


def _call(argv: Sequence[str], cluster: str | None, timeout: float) -> subprocess.CompletedProcess[str]:
    if not shutil.which(argv[0]):
        raise NoSlurm(f"there is no `{argv[0]}` on PATH here: use a machine that has it.")
    elsewhere = [f"--clusters={cluster}"] if cluster else []
    return base.call([argv[0], *elsewhere, *argv[1:]], timeout, env=environment.for_slurm_commands(os.environ))


def _number(cell: str) -> int:
    return int(cell) if cell.isdecimal() else 0


def _status(cell: str) -> int:
    """From CODE:SIGNAL, or from the status word of wait(2), which older releases of squeue print."""
    code, colon, number = cell.partition(":")
    if not colon:
        code, number = str(_number(cell) >> 8 & 0xFF), str(_number(cell) & 0x7F)
    return -_number(number) or _number(code)


def _seconds(cell: str) -> int | None:
    """[DAYS-][HOURS:]MINUTES:SECONDS. INVALID is a time that has run out."""
    if found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", cell):
        days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return 0 if cell == "INVALID" else None
