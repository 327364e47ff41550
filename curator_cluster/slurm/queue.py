"""Asking Slurm about jobs, and cancelling them. No variable of the user's reaches these commands."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from curator_cluster.errors import Problem
from curator_cluster.slurm.commands import ANSWER_TIMEOUT, NoSlurm, ask, call

WAITING = (
    *("PENDING", "CONFIGURING", "RESV_DEL_HOLD"),
    *("REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "EXPEDITING"),
)
PAUSED = ("SUSPENDED", "STOPPED")
STOPPED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
ENDED = (*STOPPED, "COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL")
FEW_IDS = 4  # that are asked for one by one
MAX_IDS = 5000  # in one call, because an argument holds 128 KiB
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
        """Expands a "filename pattern", as sbatch(1) describes it."""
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


def list_jobs(ids: Collection[str], cluster: str | None = None) -> list[SlurmJob]:
    """Asks the controller, which knows a job until a few minutes after its end. An array's id gives its elements."""
    # For two ids or more, squeue fetches all the jobs of the site. For one id or one user, it fetches only those.
    own = [job for job in jobs_of(os.getuid(), cluster) if not job.names.isdisjoint(ids)] if len(ids) > 1 else []
    others = sorted(set(ids).difference(*(job.names for job in own)))  # a colleague's, or forgotten
    size = 1 if len(others) <= FEW_IDS else MAX_IDS
    batches = [others[start : start + size] for start in range(0, len(others), size)]
    return own + [job for batch in batches for job in _squeue(f"--jobs={','.join(batch)}", cluster)]


def with_id(jobs: Iterable[SlurmJob], job_id: str) -> list[SlurmJob]:
    """The job or element with this id, or all the elements of the array with it."""
    return [job for job in jobs if job_id in job.names]


def jobs_of(user_id: int, cluster: str | None) -> list[SlurmJob]:
    return _squeue(f"--user={user_id}", cluster)


def _squeue(which: str, cluster: str | None) -> list[SlurmJob]:
    columns = ",".join(f"{name}:{ROW if name == SQUEUE_FIELDS[-1] else FIELD}" for name in SQUEUE_FIELDS)
    argv = ["squeue", "--noheader", "--all", "--array", "--states=all", which, f"--Format={columns}"]
    return parse_squeue(ask(argv, cluster))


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
        answer = ask([*argv, f"--jobs={job_id}", f"--format={','.join(SACCT_FIELDS)}"], cluster)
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
    listed = ask(["squeue", "--noheader", "--all", "--steps", f"--jobs={job_id}", "--format=%i"], cluster)
    return {name.rpartition(".")[2] for name in listed.split()}


def cancel(label: str, cluster: str | None) -> None:
    done = call(["scancel", label], cluster, 2 * ANSWER_TIMEOUT)
    complaint = done.stderr if done.returncode or "error" in done.stderr else ""
    if complaint and not re.search("Invalid job id|already complet|already finished", complaint):
        raise Problem("Slurm refused to cancel the job.", complaint)


def own_cluster_in_federation() -> str | None:
    """The name of this machine's cluster, if sbatch would offer a job to other clusters too."""
    found = re.search(r"(?m)^Self: +([^:\s]+):", ask(["scontrol", "show", "federation"], None))
    return found[1] if found else None


@dataclass(frozen=True)
class NodeKind:
    """The nodes of one size in one partition."""

    cpus: int
    mib: int
    hosts: str
    partition: str
    is_default: bool  # that partition


def node_kinds(cluster: str | None) -> list[NodeKind]:
    listed = ask(["sinfo", "--all", "--noheader", "--exact", "--format=%c %m %N %P"], cluster)
    rows = re.findall(r"(?m)^(\d+) (\d+) (\S+) (\S+?)(\*?)$", listed)
    return [NodeKind(int(cpus), int(mib), hosts, name, bool(star)) for cpus, mib, hosts, name, star in rows]


def is_login_host(environ: Mapping[str, str]) -> bool:
    """Whether this machine has a Slurm to submit to, and this process runs in none of its jobs."""
    if "SLURMD_NODENAME" in environ:
        return False
    try:
        ask(["sinfo", "--noheader", "--summarize"], None)
    except Problem as problem:
        return not isinstance(problem, NoSlurm)
    return True


def _number(cell: str) -> int:
    return int(cell) if cell.isdecimal() else 0


def _status(cell: str) -> int:
    """An exit status from CODE:SIGNAL, or from the status word of wait(2), which older releases of squeue print."""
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
