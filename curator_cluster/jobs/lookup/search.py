"""Finding jobs: the one that a name stands for, and the newest ones here."""

from __future__ import annotations

import heapq
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from curator_cluster import files, text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import INSIDE, Attempt, JobDirectory, absolute
from curator_cluster.jobdir.state import JobRecord, slurm_ids
from curator_cluster.jobs.lookup.job_ref import SLURM_NAME, USUAL_BASES, JobRef, Listings, changed, job_dir_of
from curator_cluster.jobs.status.facts import Scope
from curator_cluster.settings import resolve, values
from curator_cluster.slurm import commands, queue

MAX_NAMED = 8  # candidates in a message


class Search:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ, self.settings = environ, resolve({}, environ).expanded(environ, ["job_dir", "base_job_dir"])
        self.bases = list(dict.fromkeys(map(absolute, (self.settings.base_job_dir, *USUAL_BASES))))
        self.inside = environ.get("SLURM_JOB_ID")

    def directories(self) -> list[Path]:
        return [base / name for base in self.bases for name in files.names_in(base)]

    def newest_first(self) -> Iterator[JobRef]:
        """A directory is opened only once it may hold the next job, so the first come at once."""
        opened: list[tuple[float, int, JobRef]] = []
        for index, (latest, path) in enumerate(sorted(((changed(p), p) for p in self.directories()), reverse=True)):
            while opened and -opened[0][0] >= latest:
                yield heapq.heappop(opened)[2]
            if (job := JobDirectory(path)).exists():
                ref = JobRef.of_directory(job, self.inside)
                heapq.heappush(opened, (-ref.created, index, ref))
        yield from (ref for *_, ref in sorted(opened))

    def find(self, name: str | None) -> JobRef:
        """`name` is a directory, a scheduler file, a name or an id. With none: the job around us, else the newest."""
        name = values.clean(name or "")
        ref = self._named(name) if name else self._default()
        if ref:
            return ref
        known = [ref.name for ref in itertools.islice(self.newest_first(), MAX_NAMED)]
        if known:
            raise BadInput(
                f"there is no job {name!r}: give a job directory, a scheduler file or one of {text.some(known)}."
            )
        raise BadInput(
            f"there is no job {f'{name!r} ' if name else ''}here: give a job directory or a scheduler file, "
            "or set BASE_JOB_DIR to where the jobs are."
        )

    def _default(self) -> JobRef | None:
        if self.environ.get(INSIDE):
            job, attempt = JobDirectory(Path(self.environ.get("JOB_DIR", ""))), Attempt(Path(self.environ[INSIDE]))
            ref = JobRef(job.directory.name, job, Scope.CLUSTER, attempt=attempt)
            for own in ref.read(job):
                ref.job_id, ref.is_on_slurm = own.label, bool(own.step)
                ref.created = own.started
            return ref
        given = self.settings.job_dir and self._at(absolute(self.settings.job_dir))
        return given or next(self.newest_first(), None)

    def _named(self, name: str) -> JobRef | None:
        places = [absolute(name), *(base / name for base in self.bases if "/" not in name)]
        direct = next(filter(None, map(self._at, places)), None)
        slurm_name = SLURM_NAME.fullmatch(name)
        if not slurm_name or (direct and not direct.is_on_slurm):
            return direct or self._called(name)

        job_id, step = slurm_name["job"], slurm_name["step"]
        array = "{}_{}".format(*map(self.environ.get, ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")))
        scope = Scope.CLUSTER if step or job_id in (self.inside, array) else Scope.ALLOCATION
        job = direct.job if direct else JobDirectory(self.bases[0] / name)
        bases = list(dict.fromkeys([job.directory.parent, *self.bases]))
        ref = JobRef(name, job, scope, job_id, is_on_slurm=True, is_named_by_id=True, step=step, bases=bases)
        found = ref.find_attempts([], Listings(), search=False)
        if not found and direct and direct.job_id != job_id:
            return direct  # a JOB_DIR that only looks like an id
        if not found and not direct:
            if called := self._called(name):
                return called
            listed = _ask_slurm(job_id)
            for output in (path for one in listed[:1] for path in one.outputs()):
                if name in slurm_ids(_record(JobDirectory(output.parent))):  # `submit` sent it
                    return self._at(output.parent)
            found = ref.find_attempts(listed, Listings(), search=True)
            if not listed or (step and not found):
                return None
            ref.job = JobDirectory(Path(listed[0].workdir, USUAL_BASES[0], listed[0].id))
        if found:
            ref.job, ref.created = direct.job if direct else found[0].job, found[0].started
            if not SLURM_NAME.fullmatch(ref.job.directory.name) and found[0].job_id == job_id and not step:
                ref.name = ref.job.directory.name
        return ref

    def _called(self, name: str) -> JobRef | None:
        """Finds a job by the name in its file or by an id, for which every directory has to be opened."""
        matches = []
        for path in self.directories():
            if SLURM_NAME.fullmatch(name) and SLURM_NAME.fullmatch(path.name):
                continue  # its name has told
            job = JobDirectory(path)
            record = _record(job)
            if name in (*slurm_ids(record), record.get("name")):
                matches.append(JobRef.of_directory(job, self.inside))
            elif not record.get("id") or "." in name:
                ref = JobRef(path.name, job, Scope.CLUSTER)
                if fitting := [one for one in ref.read(job) if name in (one.job_id, one.name, one.element)]:
                    ref = JobRef.of_directory(job, self.inside)
                    if ref.scope is not Scope.SUBMITTED:  # other jobs may have used this JOB_DIR since
                        ref.job_id = fitting[-1].label
                    matches.append(ref)
        matches.sort(key=lambda ref: -ref.created)
        if len({(ref.job_id, ref.submitted) for ref in matches}) > 1:
            raise BadInput(f"{name!r} fits several jobs: name one of {text.some(one.name for one in matches)}.")
        if len(matches) > 1:  # steps of one Slurm job, each with a JOB_DIR of its own
            matches[-1].include(ref.job.directory for ref in matches)
        return matches[-1] if matches else None

    def _at(self, path: Path) -> JobRef | None:
        """The job that a directory or a scheduler file belongs to."""
        if os.path.isdir(path):
            folders = [job_dir_of(path), path]
        else:
            named = files.read_json(path).get("job_dir") if os.path.isfile(path) else None
            # The file may be gone with its job, and the path in it may be a container's.
            beside = [path.parent.parent, path.parent] if path.suffix == ".json" else []
            folders = [Path(named), *beside] if isinstance(named, str) else beside
        job = next((job for job in map(JobDirectory, folders) if job.exists()), None)
        return JobRef.of_directory(job, self.inside) if job else None


def _record(job: JobDirectory) -> JobRecord:
    try:
        return job.read_record()
    except files.Damaged:
        return {}


def _ask_slurm(job_id: str) -> list[queue.SlurmJob]:
    """A job that came by plain sbatch has no directory while it is queued, and may have it anywhere later."""
    try:
        return queue.with_id(queue.list_jobs([job_id]), job_id) or queue.history(job_id, None)
    except commands.NoSlurm:
        return []
    except Problem as trouble:
        raise Problem(f"job {job_id} has no directory here, and {trouble}.") from None
